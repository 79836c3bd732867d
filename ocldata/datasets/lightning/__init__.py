"""Exact resuming and evaluation under a Lightning Trainer of either namespace."""
