"""Self-conditioned diffusion."""
