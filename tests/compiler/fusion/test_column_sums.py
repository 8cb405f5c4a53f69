"""Column sums and batch statistics, taken by the kernel that computes their terms."""

from __future__ import annotations

import functools

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole
from profiles import SLOW_PROFILES

from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir import compose, evaluate
from anygpu.ir.dtypes import FLOAT16, FLOAT32
from anygpu.ir.graph import function_of
from anygpu.ir.library import winograd
from anygpu.ir.library.convolution import Geometry
from anygpu.ir.symbolic.sizes import Scope, product
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES, cpu_profile, plainer
from anygpu.kernels.schedules.cpu import columns as cpu_columns
from anygpu.kernels.schedules.gpu import columns as gpu_columns
from anygpu.runtime.execution import standalone


def slow(*values):
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


BOTH = ["cpu16", "gfx803"]
EVERY = [*BOTH, *slow("cpu8", "minimal", "gen9", "dg2", "sm61", "gfx1100", *SLOW_PROFILES)]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def column_sums(x):
    return x.sum(range(x.rank - 1))


def moments(x):
    """As TensorFlow writes them."""
    count = product(x.shape[:-1])
    mean = column_sums(x) / count
    deviations = x - mean
    error = column_sums(deviations) / count
    return [mean, column_sums(deviations * deviations) / count - error * error]


def assert_moments(actual, x):
    x = x.reshape(-1, x.shape[-1]).astype(float)
    np.testing.assert_allclose(actual[0], x.mean(0), rtol=0, atol=2e-6 * np.abs(x).max())
    np.testing.assert_allclose(actual[1], x.var(0), rtol=3e-6)


def convolved(x, filters):
    return winograd.convolve(
        x, filters, Geometry(x.shape[1:3], x.shape[1:3], (3, 3), (1, 1), (1, 1), (1, 1))
    )


def halves(a, b):
    return compose.matmul(a.cast(FLOAT16), b.cast(FLOAT16)).cast(FLOAT32)


# Each with the shapes of its operands, and the launches that it takes with its statistics.
PRODUCERS = {
    "map": (lambda x, y: x * y, [(2101, 36), (36,)], 2),
    "product": (compose.matmul, [(2101, 9), (9, 132)], 2),
    "tiles": (convolved, [(9, 13, 15, 2), (3, 3, 2, 43)], 5),
    "odd map": (lambda x, y: x * y, [(3, 700, 37), (37,)], 2),
    "odd product": (compose.matmul, [(2101, 9), (9, 35)], 2),
    "24 columns": (compose.matmul, [(2901, 27), (27, 24)], 2),
    "96 columns of halves": (halves, [(1001, 16), (16, 96)], 4),
    "whole tiles": (convolved, [(9, 12, 16, 2), (3, 3, 2, 40)], 5),
    "long product": (compose.matmul, [(257, 4100), (4100, 256)], 3),
    "product of halves": (halves, [(601, 16), (16, 128)], 4),
}


def with_moments(name):
    function, shapes, _ = PRODUCERS[name]
    return lambda *x: [y := function(*x) + 3, *moments(y)], [noise(*x) for x in shapes]


@pytest.mark.parametrize("profile", EVERY)
@pytest.mark.parametrize("name", ["tiles", *slow(*(x for x in PRODUCERS if x != "tiles"))])
def test_statistics_come_with_what_they_describe(device_as, profile, name):
    function, arrays = with_moments(name)
    graph, device = graph_of(function, arrays), device_as(profile)
    y, *statistics = standalone.run(device, graph, arrays)
    expected = evaluate.run(graph, arrays)[0]
    tolerance = 2**-10 if "halves" in name else 1e-5
    np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    assert_moments(statistics, y)
    assert len(compile_graph(graph, device.profile).kernels) <= PRODUCERS[name][2]


@pytest.mark.slow
@pytest.mark.parametrize("plainness", [0, 1])
@pytest.mark.parametrize("name", PRODUCERS)
def test_statistics_under_the_plainest_schedules(device_as, plainness, name):
    (function, arrays), device = with_moments(name), device_as("gfx803")
    device.profile = plainer(device.profile)[plainness]
    y, *statistics = computed(device, function, *arrays)
    assert_moments(statistics, y)


@pytest.mark.parametrize("profile", BOTH)
@pytest.mark.parametrize("name", slow("map", "product", "tiles"))
def test_a_symbolic_program_serves_other_sizes(device_as, profile, name):
    (function, arrays), device, scope = with_moments(name), device_as(profile), Scope()
    shapes = [x.shape for x in arrays]
    graph = graph_of(function, arrays, scope)
    executable, served = standalone.build(device, graph, scope), 0
    for change in (0, 1, 2, -1, -4):
        sizes = {x.example: x.example + change * (x.example > 8) for x in scope.symbols}
        if executable.sizes([*sizes.values()]):
            arrays, served = [noise(*map(sizes.get, shape)) for shape in shapes], served + 1
            with standalone.loaded(device, graph, executable, [*sizes.values()], arrays) as ready:
                ready.launch()
                y, *statistics = ready.results()
            assert_moments(statistics, y)
    assert served > 1


def awkward_columns(rows):
    x = noise(rows, 16)
    x[:, 0] += 1e4  # a mean far larger than the spread
    x[:, 1] = x[:, 1] * 1e-3 + 1e4  # and a spread of about one rounding
    x[0, 2] = 1e5  # an outlier where a sum starts
    x[:, 3] += np.linspace(0, 1e3, rows)
    x[: rows // 50, 4] += 1e3
    x[:, 5] *= 1e-12
    x[:, 6] = x[:, 6] * 1e12 + 1e20  # the square of the mean overflows
    x[:, 6] += noise(rows) * 1e15
    return x


@pytest.mark.parametrize("profile", EVERY)
def test_one_pass_is_as_accurate_as_two(device_as, profile):
    x = awkward_columns(9001)
    mean, variance = computed(device_as(profile), moments, x)
    assert (np.abs(mean - x.astype(float).mean(0)) <= 1e-5 * np.abs(x).mean(0)).all()
    np.testing.assert_allclose(variance, x.astype(float).var(0), rtol=1e-5)


@pytest.mark.parametrize("profile", BOTH)
def test_constant_and_infinite_columns(device_as, profile):
    x = noise(9001, 16)
    x[:, 0], x[0, 1], x[5000, 2], x[9000, 3] = 0.1, np.inf, -np.inf, np.nan
    mean, variance = computed(device_as(profile), moments, x)
    np.testing.assert_allclose(mean[:4], [0.1, np.inf, -np.inf, np.nan], rtol=1e-5)
    np.testing.assert_allclose(variance[:4], [0, np.nan, np.nan, np.nan], atol=1e-17)
    assert_moments([mean[4:], variance[4:]], x[:, 4:])


@pytest.mark.slow
@pytest.mark.parametrize("profile", BOTH)
def test_many_parts_are_joined_in_stages(device_as, profile, monkeypatch):
    monkeypatch.setattr(cpu_columns, "MOST_PARTS", 4)
    monkeypatch.setattr(gpu_columns, "most_parts", lambda _: 4)
    x, device = awkward_columns(9001), device_as(profile)
    kernels = compile_graph(graph_of(moments, [x]), device.profile).kernels
    assert sum(len(kernel.sections) for kernel in kernels) == 3
    np.testing.assert_allclose(computed(device, moments, x)[1], x.astype(float).var(0), rtol=1e-5)


@pytest.mark.parametrize("profile", BOTH)
def test_sums_wait_for_all_that_they_read(device_as, profile):
    def function(x, w):
        y = compose.matmul(x, w)
        flipped = y.view(y.shape, lambda i, j: (y.shape[0] - 1 - i, j))
        z = y + 1
        return [z, column_sums(y * flipped), column_sums(z * (z - y.max()))]

    arrays = [whole(2101, 4, low=-1, high=2), whole(4, 32, low=-1, high=2)]
    expected = evaluate.run(graph_of(function, arrays), arrays)
    assert_same(computed(device_as(profile), function, *arrays), expected)


def normalised_layer(x, w, bias, scale, dy):
    """A product, batch normalisation and ReLU, with the gradients as TensorFlow writes them."""
    y, count = compose.matmul(x, w) + bias, x.shape[0]
    mean, variance = moments(y)
    inverse = apply("rsqrt", variance + 1e-3)
    active = compose.maximum(y * (inverse * scale) - mean * inverse * scale, 0)
    slope = compose.matmul(dy, w) * (active > 0).cast(x.dtype)
    d_offset = column_sums(slope)
    d_factor = column_sums(slope * y) - mean * d_offset
    d_variance = (d_factor * scale * inverse * inverse * inverse * -0.5).broadcast(y.shape)
    d_mean = (-d_offset * inverse * scale).broadcast(y.shape)
    dx = (y - mean) * 2 * (d_variance / count) + slope * (inverse * scale) + d_mean / count
    return [active, dx, d_offset, d_factor * inverse, column_sums(dx)]


LAYER = [noise(2100, 8), noise(8, 32), noise(32), noise(1, 32)[0], noise(1, 2100, 8)[0]]


@pytest.mark.parametrize("profile", BOTH)
def test_a_normalised_layer_and_its_gradients(device_as, profile):
    graph = graph_of(normalised_layer, LAYER)
    *actual, d_bias = standalone.run(device_as(profile), graph, LAYER)
    wide = [x.astype(float) for x in LAYER]
    *expected, _ = evaluate.run(graph_of(normalised_layer, wide), wide)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())
    assert (np.abs(d_bias) <= 1e-6 * np.abs(expected[1]).sum(0)).all()


@pytest.mark.parametrize("profile", [cpu_profile(2, 16), PROFILES["gfx803"]], ids=["cpu", "gpu"])
def test_a_normalised_layer_reads_nothing_just_to_sum_it(profile):
    graph = graph_of(normalised_layer, LAYER)
    titles = [x.title for kernel in compile_graph(graph, profile).kernels for x in kernel.sections]
    sums = [x for x in titles if x.startswith("reduce")]
    assert len(sums) == 2 and all(x.startswith("reduce_joined") for x in sums)
    divisions = [x for x in optimize(graph, profile).nodes() if function_of(x) == "divide"]
    assert max(x.size for x in divisions) == 32


def test_a_derived_sum_that_is_not_zero():
    def function(x, slope, factor):
        mean, variance = moments(x)
        return [variance, column_sums(slope), column_sums(slope * factor - (x - mean) * 3 + factor)]

    arrays = [noise(2100, 32), noise(1, 2100, 32)[0], noise(32)]
    graph = graph_of(function, arrays)
    actual = evaluate.run(optimize(graph, PROFILES["gfx803"]), arrays)[-1]
    np.testing.assert_allclose(actual, evaluate.run(graph, arrays)[-1], rtol=1e-4, atol=1e-2)


def test_a_strided_pool_normalises_what_it_reads():
    def function(x):
        mean, variance = moments(x)
        padded = compose.pad(
            compose.maximum(x * variance - mean, 0), [(0, 0), (1, 1), (1, 1), (0, 0)]
        )
        taps = [
            padded.view([4, 16, 16, 32], lambda b, i, j, c, t=t: (b, 2 * i + t[0], 2 * j + t[1], c))
            for t in np.ndindex(3, 3)
        ]
        return [functools.reduce(compose.maximum, taps), sum(taps[1:], taps[0])]

    kernels = compile_graph(graph_of(function, [noise(4, 32, 32, 32)]), PROFILES["gfx803"]).kernels
    assert max(x.count for kernel in kernels for x in kernel.written) == 4 * 16 * 16 * 32


@pytest.mark.slow
@pytest.mark.parametrize("profile", BOTH)
def test_an_image_smaller_than_a_tile(device_as, profile):
    def function(x, filters, other):
        return [compose.maximum(convolved(x, filters), 0) + other]

    arrays = [whole(2, 3, 2, 2), whole(3, 3, 2, 5), whole(2, 3, 2, 5)]
    (expected,) = evaluate.run(graph_of(function, arrays), arrays)
    np.testing.assert_allclose(
        *computed(device_as(profile), function, *arrays), expected, atol=1e-3
    )
