"""Flax Linen modules, shared between methods."""
