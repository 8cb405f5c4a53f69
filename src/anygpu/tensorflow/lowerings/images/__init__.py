"""Resizing, warping, colours and detection."""
