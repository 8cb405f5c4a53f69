"""Figures for kernels: benchmark cases, their timing, offline compilers and the cost model."""
