"""What the analysis needs TensorFlow for: traced models, and its CPU kernels as a peer."""
