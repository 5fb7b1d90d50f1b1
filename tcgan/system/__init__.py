"""Devices, processes, files and text. Nothing here knows of models."""
