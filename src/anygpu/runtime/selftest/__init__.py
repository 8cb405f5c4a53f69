"""Checking a device against NumPy: briefly before it is offered, and in full on request."""
