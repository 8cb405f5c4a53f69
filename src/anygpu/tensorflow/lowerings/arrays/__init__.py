"""Shapes, slices, indexing, sorting and variables."""
