"""How each family of work is spread over a device. Start at `families`."""
