"""Building in other processes, for a driver that builds only one program at a time."""
