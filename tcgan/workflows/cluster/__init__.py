"""From a dataset's features to a label set."""
