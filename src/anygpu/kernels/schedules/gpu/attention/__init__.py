"""Attention on a GPU: a work-group owns a block of rows, and its scores stay in registers."""
