"""Self-supervised encoders, whose features are clustered."""
