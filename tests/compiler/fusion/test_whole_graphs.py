"""Whole graphs through the compiler and onto the device, against the IR's NumPy evaluator."""

from __future__ import annotations

import random

import numpy as np
import pytest
from graphs import assert_same, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose, evaluate
from anygpu.ir.dtypes import FLOAT32, INT32
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES, cpu_profile
from anygpu.runtime.execution import standalone

NAMES = ["cpu8", "cpu16", *PROFILES]
SIZES = [2, 3, 5, 16, 17, 33, 64, 70, 150]


def small(x):
    return apply("remainder", x, 7)


def rolled(x):
    rows = x.shape[0]
    return compose.concat([compose.narrow(x, 0, 1, rows - 1), compose.narrow(x, 0, 0, 1)], 0)


def shifted(x):
    return compose.narrow(compose.pad(x, [(0, 0), (1, 0)], 2), 1, 0, x.shape[1])


def flipped(x):
    return x.view(x.shape, lambda i, j: (i, x.shape[1] - 1 - j))


def transposed(x):
    return x.transpose([1, 0])


# Each keeps the shape of its operands, and their elements small whole numbers.
OPERATIONS = [
    lambda x, y: small(x + y),
    lambda x, y: small(x * y),
    lambda x, y: compose.where(x < y, x, -y),
    lambda x, y: small(x.sum(0, keepdims=True) + y),
    lambda x, y: small(y - x.sum(1, keepdims=True)),
    lambda x, y: compose.minimum(x.max() - 2, y),
    lambda x, y: (x.cast(INT32) ^ 1).cast(FLOAT32),
    lambda x, y: x.take(abs(y).max(1).cast(INT32) - 3, 0),
    lambda x, y: transposed(x).reshape(y.shape),
    lambda x, y: rolled(x),
    lambda x, y: shifted(x),
    lambda x, y: flipped(x),
    lambda x, y: x,
]


def random_graph(seed, sizes):
    """Matrices whose sides are among three sizes. The structure depends on the seed alone."""
    choose = random.Random(seed)
    sides = [(0, 1), (0, 1), (1, 2), (2, 0), (1, 1)]
    inputs = [
        compose.parameter(f"x{k}", [sizes[i], sizes[j]], FLOAT32) for k, (i, j) in enumerate(sides)
    ]
    pool = list(zip(inputs, sides, strict=True))

    def pick(rows=None, columns=None):
        both = [entry for x, (i, j) in pool for entry in ((x, (i, j)), (transposed(x), (j, i)))]
        found = [(x, (i, j)) for x, (i, j) in both if rows in (None, i) and columns in (None, j)]
        return choose.choices(found, range(1, len(found) + 1))[0] if found else (None, None)

    for _ in range(choose.randint(4, 16)):
        x, (i, j) = pick()
        if choose.random() < 0.2:
            y, (_, k) = pick(rows=j)
            pool.append((small(compose.matmul(x, y)), (i, k)))
        else:
            pool.append((choose.choice(OPERATIONS)(x, pick(i, j)[0]), (i, j)))
    outputs = [pool[-1][0], *(pick()[0] for _ in range(choose.randint(0, 2)))]
    updated = choose.sample(range(len(inputs)), choose.randint(0, 3))
    return Graph(
        tuple(x.node for x in inputs),
        tuple(x.node for x in outputs),
        {k: pick(*sides[k])[0].node for k in updated},
    )


def arrays_for(graph):
    return [whole(*x.shape, low=-3 - k % 2) for k, x in enumerate(graph.parameters)]


@pytest.mark.parametrize("seed", range(48))
def test_a_random_graph(device_as, seed):
    graph = random_graph(seed, random.Random(seed).choices([1, *SIZES], k=3))
    arrays = arrays_for(graph)
    device = device_as(NAMES[seed // 2 % len(NAMES)] if seed % 2 else "cpu16")
    assert_same(standalone.run(device, graph, arrays), evaluate.run(graph, arrays))


@pytest.mark.parametrize("seed", range(100, 124))
def test_a_random_symbolic_graph_is_right_wherever_its_guards_hold(device_as, seed):
    device, scope, choose = device_as(NAMES[seed % len(NAMES)]), Scope(), random.Random(seed)
    example = choose.choices(SIZES, k=3)
    graph = random_graph(seed, [scope.symbol(size) for size in example])
    executable = standalone.build(device, graph, scope)
    others = [[max(size + choose.randint(-4, 9), 1) for size in example] for _ in range(8)]
    others.append([size + 8 for size in example])  # as aligned as the example
    served = [sizes for sizes in others if executable.sizes(sizes)]
    assert served
    for sizes in (example, *served):
        concrete = random_graph(seed, sizes)
        arrays = arrays_for(concrete)
        with standalone.loaded(device, graph, executable, sizes, arrays) as ready:
            ready.launch()
            assert_same(ready.results(), evaluate.run(concrete, arrays))


# From two square matrices to an output and their new values.
HAZARDS = {
    "swap": lambda a, b: [a + b, b, a],
    "transpose": lambda a, b: [b, transposed(a), transposed(b) + b],
    "neighbours": lambda a, b: [a, flipped(a) + a, rolled(b)],
    "own sum": lambda a, b: [a * 2, a - a.sum(0, keepdims=True), b - b.max(1, keepdims=True)],
    "own product": lambda a, b: [b, compose.matmul(a, a), b + compose.matmul(transposed(a), b)],
    "read late": lambda a, b: [compose.matmul(compose.matmul(a + 1, b), a), a + 1, b * 2],
    "one new value": lambda a, b: [(c := a * b), c, c],
}


@pytest.mark.parametrize("size", [5, 150])
@pytest.mark.parametrize("profile", ["cpu16", "gfx803"])
@pytest.mark.parametrize("name", HAZARDS)
def test_updates_in_place_read_the_old_values(device_as, name, profile, size):
    arrays = [whole(size, size), whole(size, size, low=-2)]
    pure = graph_of(HAZARDS[name], arrays)
    graph = Graph(pure.parameters, pure.outputs[:1], dict(enumerate(pure.outputs[1:])))
    assert_same(standalone.run(device_as(profile), graph, arrays), evaluate.run(pure, arrays))


@pytest.mark.parametrize("profile", [cpu_profile(2, 16), PROFILES["gfx803"]], ids=["cpu", "gpu"])
def test_a_dense_layer_is_one_kernel(profile):
    def layer(x, w, bias):
        return compose.maximum(compose.matmul(x, w) + bias, 0)

    graph = graph_of(layer, [whole(100, 200), whole(200, 300), whole(300)])
    assert len(compile_graph(graph, profile).kernels) == 1


@pytest.mark.parametrize("size", [3, 40_000])
@pytest.mark.parametrize("profile", ["cpu16", "gfx803"])
def test_more_tensors_than_a_kernel_takes_arguments(device_as, profile, size):
    arrays = [whole(size, low=-k) for k in range(100)]
    graph = graph_of(lambda *x: sum(x[1:], x[0]), arrays)
    device = device_as(profile)
    kernels = compile_graph(graph, device.profile).kernels
    assert max(16 * len(x.buffers) + 8 * len(x.sizes) for x in kernels) <= 1024
    assert_same(standalone.run(device, graph, arrays), [np.sum(arrays, 0)])
