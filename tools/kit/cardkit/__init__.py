"""The kit's code. Only the workers import anygpu, a driver or PyTorch."""
