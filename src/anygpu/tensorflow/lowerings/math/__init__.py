"""Arithmetic, products, reductions and random numbers."""
