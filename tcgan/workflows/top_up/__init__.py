"""Synthetic images for a classifier's rare classes, and whether they help it."""
