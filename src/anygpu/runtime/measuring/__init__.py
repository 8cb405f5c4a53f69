"""Timing kernels, and tuning their schedules."""
