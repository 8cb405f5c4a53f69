"""Finding drivers and their devices, describing them, and choosing among them."""
