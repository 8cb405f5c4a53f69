"""Whole programs, generated from seeds and compared with stock TensorFlow.

`grammar` makes a program and `source` prints it. `harness` runs that text in a process of
`workers`, `outcomes` compares two runs, and `shrinking` makes a failing program small.
"""
