"""What one kernel runs, where its tensors live, and the graph around it."""
