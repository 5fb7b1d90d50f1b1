"""The one training loop, for any objective."""
