"""Every private name of TensorFlow or Keras that anygpu replaces, each with its reason.

Scripts would fail without those in `required`. Those in `speed` only make them faster.
"""
