"""Algorithms written in the primitives, and the reference of the random generator."""
