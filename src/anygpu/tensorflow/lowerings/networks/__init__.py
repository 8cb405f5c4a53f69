"""The layers, losses and optimizers of neural networks."""
