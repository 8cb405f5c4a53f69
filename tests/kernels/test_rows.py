"""Softmax, layer norm and their kin in one kernel, against NumPy."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir.compose import exp, iota, where
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import apply
from anygpu.runtime.execution import standalone

PROFILES = ("cpu8", "gfx803", "minimal")


def masked_softmax(x):
    x = where(iota(x.shape[-2:], 1) <= iota(x.shape[-2:], 0), x, -1e9)
    weights = exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return centred * apply("rsqrt", (centred * centred).sum(-1, keepdims=True) / x.shape[-1] + 1e-3)


def numpy_softmax(x):
    weights = np.exp(x.astype(float)) * np.tri(*x.shape[-2:])
    return weights / weights.sum(-1, keepdims=True)


def numpy_layer_norm(x):
    return (x - x.mean(-1, float, keepdims=True)) / np.sqrt(x.var(-1, float, keepdims=True) + 1e-3)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    ("function", "reference", "shape", "symbolic"),
    [
        (masked_softmax, numpy_softmax, (3, 5, 19, 21), False),
        (masked_softmax, numpy_softmax, (2, 37, 67), True),
        (layer_norm, numpy_layer_norm, (1501, 3), False),
        (layer_norm, numpy_layer_norm, (3, 20011), False),
    ],
)
def test_one_kernel_gives_numpys_values(device_as, profile, function, reference, shape, symbolic):
    device, x = device_as(profile), whole(*shape)
    graph = graph_of(function, [x], Scope() if symbolic else None)
    (kernel,) = compile_graph(graph, device.profile).kernels
    assert kernel.name.startswith("rows_")
    (actual,) = computed(device, function, x, symbolic=symbolic)
    np.testing.assert_allclose(actual, reference(x), rtol=1e-5, atol=2e-6)


def reads_another_row(x):
    peaks = x.max(1, keepdims=True)
    return [x - peaks.transpose([1, 0]), peaks]


def keeps_every_phase(x):
    shifted = x - x.max(1, keepdims=True)
    is_top = shifted >= 0
    return [shifted, is_top, shifted * shifted.sum(1, keepdims=True), is_top.max(1)]


@pytest.mark.parametrize("profile", PROFILES[:2])
@pytest.mark.parametrize("function", [reads_another_row, keeps_every_phase])
def test_results_that_leave_the_row(device_as, profile, function):
    x = whole(67, 67, low=-900, high=900).astype(np.int32)
    expected = [y.astype(np.int32) if y.dtype == np.int64 else y for y in function(x)]
    assert_same(computed(device_as(profile), function, x), expected)


@pytest.mark.parametrize("profile", PROFILES[:2])
def test_a_variable_is_updated_by_its_own_rows(device_as, profile):
    x = whole(131, 33)
    graph = graph_of(lambda x: x - x.sum(1, keepdims=True), [x])
    updating = Graph(graph.parameters, (), {0: graph.outputs[0]})
    assert_same(standalone.run(device_as(profile), updating, [x]), [x - x.sum(1, keepdims=True)])


@pytest.mark.parametrize("negated", [lambda x: apply("negate", x), lambda x: x * -1.0])
def test_a_negated_total_outlives_the_next_reduction(device_as, negated):
    def function(x):
        shift = negated(x.max(-1, keepdims=True))
        largest = (x * x - x.max(-1, keepdims=True)).max(-1, keepdims=True)
        return [shift, largest, x + shift * largest]

    x = whole(2176, 64) + whole(2176, 1)
    shift = -x.max(-1, keepdims=True)
    largest = (x * x + shift).max(-1, keepdims=True)
    actual = computed(device_as("gfx803"), function, x)
    assert_same(actual, [shift, largest, x + shift * largest])
