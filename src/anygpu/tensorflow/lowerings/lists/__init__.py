"""TensorLists and Optionals."""
