"""How each family of work is spread over a device. A file here picks from `gpu/` or `cpu/`."""
