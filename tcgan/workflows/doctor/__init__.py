"""Checking that this machine trains as a CPU does, and how fast."""
