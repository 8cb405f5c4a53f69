"""Running compositions on a device without TensorFlow.

Inputs are small whole numbers, so every order of a sum gives the same bits and results must be
equal to NumPy's, not just close.
"""

from __future__ import annotations

import numpy as np

from anygpu.ir import compose
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.runtime.execution import standalone


def whole(*shape, dtype=np.float32, low=-3, high=4):
    return np.random.default_rng([low % 256, *shape]).integers(low, high, shape).astype(dtype)


def graph_of(function, arrays, scope=None):
    """With a scope, each size above 1 is a symbol, and equal sizes share theirs."""
    sizes = dict.fromkeys(size for array in arrays for size in array.shape if size > 1)
    symbols = {size: scope.symbol(size) for size in sizes} if scope else {}
    inputs = [
        compose.parameter(f"x{k}", [symbols.get(size, size) for size in x.shape], x.dtype)
        for k, x in enumerate(arrays)
    ]
    results = function(*inputs)
    outputs = results if isinstance(results, list) else [results]
    return Graph(tuple(x.node for x in inputs), tuple(x.node for x in outputs))


def computed(device, function, *arrays, symbolic=False):
    scope = Scope() if symbolic else None
    return standalone.run(device, graph_of(function, arrays, scope), arrays, scope)


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
