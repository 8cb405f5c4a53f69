"""What ran where, and whether it agrees with the CPU."""
