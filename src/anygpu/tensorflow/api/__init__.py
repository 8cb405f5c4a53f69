"""TensorFlow's C API, its private Python names, and its nodes and types as anygpu sees them."""
