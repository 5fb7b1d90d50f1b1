"""Recipes, requests and plug-ins. Nothing here imports torch."""
