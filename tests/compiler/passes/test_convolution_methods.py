"""Each method of convolution against a sum over the taps, and the choice between them."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
from graphs import computed, graph_of, whole

from anygpu.compiler.program import optimize
from anygpu.ir import compose, evaluate, saved
from anygpu.ir.dtypes import FLOAT16, FLOAT32
from anygpu.ir.graph import Graph, Op
from anygpu.ir.library import convolution, winograd
from anygpu.ir.library.convolution import Geometry
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import PROFILES, cpu_profile
from anygpu.runtime.execution import standalone


def by_taps(x, filters, dy, geometry):
    """The convolution and its two gradients."""
    y, dx, dw = (np.zeros(a.shape) for a in (dy, x, filters))
    for at, tap in itertools.product(np.ndindex(geometry.outputs), np.ndindex(geometry.window)):
        i, j = np.array(geometry.positions(at, tap)) - geometry.before
        if 0 <= i < x.shape[1] and 0 <= j < x.shape[2]:
            y[:, at[0], at[1]] += x[:, i, j] @ filters[tap]
            dx[:, i, j] += dy[:, at[0], at[1]] @ filters[tap].T
            dw[tap] += x[:, i, j].T @ dy[:, at[0], at[1]]
    return y, dx, dw


def all_three(method, geometry):
    return lambda x, filters, dy: [
        method.convolve(x, filters, geometry),
        method.input_gradient(dy, filters, geometry),
        method.filter_gradient(x, dy, geometry),
    ]


def plain(inputs, before=(1, 1), after=(1, 1)):
    outputs = tuple(n + a + b - 2 for n, a, b in zip(inputs, before, after, strict=True))
    return Geometry(inputs, outputs, (3, 3), (1, 1), (1, 1), before)


def arrays_for(geometry, channels, count):
    shapes = (2, *geometry.inputs, channels), (*geometry.window, channels, count)
    return [whole(*shape) for shape in (*shapes, (2, *geometry.outputs, count))]


def assert_close(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


PADDINGS = [((1, 1), (1, 1)), ((0, 0), (0, 0)), ((2, 0), (0, 3)), ((6, 5), (1, 7))]


@pytest.mark.parametrize("inputs", [(3, 4), (8, 7), (9, 10)])
@pytest.mark.parametrize(("before", "after"), PADDINGS)
def test_winograd_with_any_padding(inputs, before, after):
    geometry = plain(inputs, before, after)
    arrays = arrays_for(geometry, 3, 2)
    graph = graph_of(all_three(winograd.WINOGRAD, geometry), arrays)
    assert_close(evaluate.run(graph, arrays), by_taps(*arrays, geometry))


def test_an_open_choice_is_saved_and_evaluated():
    geometry = plain((4, 5), (0, 2))
    arrays = arrays_for(geometry, 48, 50)
    graph = graph_of(all_three(winograd.method_for(48, 50, geometry, FLOAT32), geometry), arrays)
    graph, _ = saved.decode(saved.encode(graph, Scope()))
    assert [x.op for x in graph.outputs] == [Op.CONVOLVE] * 3
    assert_close(evaluate.run(graph, arrays), by_taps(*arrays, geometry))


def test_a_convolution_in_a_loop(device_as):
    geometry = plain((3, 3))
    x, filters, _ = arrays_for(geometry, 48, 48)
    convolve = winograd.method_for(48, 48, geometry, FLOAT32).convolve

    def twice(x, filters):
        return loop(2, [x], lambda _, state: ([convolve(state[0], filters, geometry)], []))[0]

    expected = by_taps(by_taps(x, filters, x, geometry)[0], filters, x, geometry)[:1]
    assert_close(computed(device_as("cpu16"), twice, x, filters), expected)


@pytest.mark.parametrize(
    ("profile", "dtype", "size", "channels", "transforms"),
    [
        ("cpu", FLOAT32, 56, 64, True),
        ("gfx803", FLOAT32, 56, 64, True),
        ("sm86", FLOAT32, 56, 64, False),
        ("sm86", FLOAT32, 28, 128, True),
        ("sm86", FLOAT16, 28, 128, False),
        ("gfx803", FLOAT16, 28, 128, True),
        ("gfx803", FLOAT32, 5, 512, False),
    ],
)
def test_the_method_follows_the_card(profile, dtype, size, channels, transforms):
    geometry, image = plain((size, size)), (32, size, size, channels)
    shapes = image, (3, 3, channels, channels), image
    inputs = [compose.parameter(f"x{k}", shape, dtype) for k, shape in enumerate(shapes)]
    results = all_three(winograd.method_for(channels, channels, geometry, dtype), geometry)(*inputs)
    graph = Graph(tuple(x.node for x in inputs), tuple(x.node for x in results))
    nodes = optimize(graph, PROFILES.get(profile) or cpu_profile(2, 16)).nodes()
    assert sum(x.op is Op.MIX for x in nodes) == 8 * transforms  # the gradients share one


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize(
    ("window", "strides", "dilations", "before"),
    [
        ((3, 3), (2, 2), (1, 1), (0, 1)),
        ((5, 4), (3, 3), (1, 1), (4, 0)),
        ((5, 5), (2, 2), (1, 1), (1, 1)),
        ((4, 5), (3, 3), (1, 1), (2, 1)),
        ((1, 7), (2, 2), (1, 1), (0, 3)),
        ((2, 3), (3, 1), (1, 2), (1, 2)),
        ((3, 2), (2, 2), (2, 3), (2, 0)),
    ],
)
def test_the_phases_of_a_stride(window, strides, dilations, before, splits, monkeypatch):
    if splits:
        monkeypatch.setattr(convolution, "_FEWEST_COLUMNS", 0)
        monkeypatch.setattr(convolution, "_WORTH_A_LAUNCH", 0)
    geometry = Geometry((9, 8), (4, 3), window, strides, dilations, before)
    arrays = arrays_for(geometry, 3, 2)
    graph = graph_of(all_three(convolution.DIRECT, geometry), arrays)
    assert_close(evaluate.run(graph, arrays), by_taps(*arrays, geometry))


@pytest.mark.parametrize("profile", ["cpu16", pytest.param("gfx803", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("side", "before"), [(3, 0), (5, 1)])
def test_a_transposed_convolution_multiplies_no_zeros(device_as, profile, side, before):
    geometry = Geometry((32, 32), (16, 16), (side, side), (2, 2), (1, 1), (before, before))
    x, filters, dy = arrays_for(geometry, 96, 128)
    graph = graph_of(lambda *given: convolution.input_gradient(*given, geometry), [dy, filters])
    products = [node for node in graph.nodes() if node.op is Op.CONTRACT]
    volume = sum(node.size * node.operands[0].shape[2] for node in products)
    assert volume == dy.size * side * side * 96
    actual = standalone.run(device_as(profile), graph, [dy, filters])
    assert_close(actual, by_taps(x, filters, dy, geometry)[1:2])


@pytest.mark.parametrize("profile", ["cpu16", "gfx803"])
@pytest.mark.parametrize(
    ("window", "strides", "dilations", "before", "channels", "count"),
    [
        ((5, 5), (1, 1), (1, 1), (2, 2), 8, 3),
        ((3, 2), (2, 1), (1, 3), (0, 4), 5, 1),
        ((1, 4), (1, 1), (1, 1), (0, 0), 64, 8),
        ((3, 3), (1, 1), (2, 1), (1, 0), 2, 16),  # in the input gradient
    ],
)
def test_taps_fill_the_tile_of_a_few_filters(
    device_as, profile, window, strides, dilations, before, channels, count, monkeypatch
):
    monkeypatch.setattr(convolution, "_WORTH_A_LAUNCH", 0)
    geometry = Geometry((7, 13), (4, 11), window, strides, dilations, before)
    arrays = arrays_for(geometry, channels, count)
    graph = graph_of(all_three(convolution.DIRECT, geometry), arrays)
    columns = [node.shape[2] for node in graph.nodes() if node.op is Op.CONTRACT]
    assert min(channels, count) not in columns
    assert_close(standalone.run(device_as(profile), graph, arrays), by_taps(*arrays, geometry))
