"""Independent kernels side by side in one launch."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir import evaluate
from anygpu.ir.graph import Graph
from anygpu.kernels.profile import PROFILES
from anygpu.runtime.execution import standalone


def clipped_updates(*tensors):
    """As an optimizer that looks at all gradients before it changes a weight."""
    weights, gradients = tensors[::2], tensors[1::2]
    largest = sum(x.max() for x in gradients)
    return [w - x * largest for w, x in zip(weights, gradients, strict=True)]


def as_updates(arrays):
    pure = graph_of(clipped_updates, arrays)
    return Graph(pure.parameters, (), {2 * k: x for k, x in enumerate(pure.outputs)})


def pairs(count):
    return [whole(20_001 + 999 * (k // 2), low=-3 - k % 2) for k in range(2 * count)]


def test_launches_do_not_grow_with_the_variables():
    assert len(compile_graph(as_updates(pairs(10)), PROFILES["gfx803"]).kernels) <= 4


def test_a_launch_keeps_to_the_limit_on_arguments():
    kernels = compile_graph(as_updates(pairs(80)), PROFILES["gfx803"]).kernels
    assert max(16 * len(x.buffers) + 8 * len(x.sizes) for x in kernels) <= 1024
    assert len(kernels) < 40


@pytest.mark.parametrize("profile", ["gfx803", pytest.param("minimal", marks=pytest.mark.slow)])
def test_updates_side_by_side(device_as, profile):
    graph = as_updates(arrays := pairs(3))
    assert_same(standalone.run(device_as(profile), graph, arrays), evaluate.run(graph, arrays))


def test_maps_and_sums_of_symbolic_sizes(device_as):
    def function(a, b, c):
        return [a + 1, b.sum(1), c.sum(0)]

    a, b, c = whole(40_003), whole(70, 600), whole(300, 130)
    graph = graph_of(function, [a, b, c])
    assert max(len(x.chains) for x in compile_graph(graph, PROFILES["sm86"]).kernels) > 1
    actual = computed(device_as("sm86"), function, a, b, c, symbolic=True)
    assert_same(actual, [a + np.float32(1), b.sum(1), c.sum(0)])
