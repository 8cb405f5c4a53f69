"""Symbolic integers: sizes, positions in tensors, their ranges and their values."""
