"""Passes from a graph to a graph. `program.optimize` lists them in order."""
