"""The transitional GAN and its baselines."""
