"""Grids, plans and tensors, and how to build them."""
