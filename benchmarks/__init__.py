"""Measurements that the docs quote. Run them from the checkout with `python -m`."""
