"""Finding attention in a graph, and computing it by tiles so that its scores are never stored."""
