"""From a model, or any images, to scores."""
