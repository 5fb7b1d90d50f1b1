"""The latents of a pretrained autoencoder, as a space to train in."""
