"""A GPU leaves masked iterations out of the products before and after a loop."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import graph_of

from anygpu.compiler.loops import blocks, masked_rows, specialized
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir.compose import full, item, matmul, narrow, parameter, where
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anygpu.ir.graph import Graph, Op
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES
from anygpu.runtime.execution import standalone

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(masked_rows, "_SMALL", 0)


def layer(x, flags, w, u, v, backwards=False):
    """The states, and a product of what is zero at masked iterations, as an input's gradient is."""
    length, rows, _ = x.shape

    def iterate(t, state):
        t = length - 1 - t if backwards else t
        on = flags.view([rows, 1], lambda row, _: [row, t])
        new = apply("tanh", matmul(item(x, t), w) + matmul(state[0], u))
        kept = where(on, new, state[0])
        return [kept], [kept, matmul(where(on, new, 0), v)]

    return loop(length, [full([rows, u.shape[0]], 0, x.dtype)], iterate)[1]


def both_ways(*given):
    return [*layer(*given), *layer(*given, backwards=True)]


def reference(x, flags, w, u, v):
    x, w, u, v = (a.astype(float) for a in (x, w, u, v))
    results = []
    for times in (range(len(x)), range(len(x))[::-1]):
        state, states, products = np.zeros((x.shape[1], len(u))), [], []
        for t in times:
            on, new = flags[:, t, None], np.tanh(x[t] @ w + state @ u)
            state = np.where(on, new, state)
            states.append(state)
            products.append(np.where(on, new, 0) @ v)
        results += [np.array(states), np.array(products)]
    return results


def inputs(length, rows, features=24, units=20, dtype=FLOAT32):
    """With padding on both sides, holes and an empty row. The padding is NaN."""
    random = np.random.default_rng([length, rows])
    shapes = (length, rows, features), (features, units), (units, units), (units, features)
    x, w, u, v = (random.normal(0, 0.7 * s[-2] ** -0.5, s).astype(dtype) for s in shapes)
    first, last = np.sort(random.integers(0, length + 1, (2, rows, 1)), axis=0)
    flags = (first <= np.arange(length)) & (np.arange(length) < last)
    flags &= random.random(flags.shape) < 0.8
    flags[0], flags[1:2] = True, False
    x[~flags.T] = np.nan
    return [x, flags, w, u, v]


def assert_right(actual, arrays, tolerance=1e-5):
    for got, want in zip(actual, reference(*arrays), strict=False):
        np.testing.assert_allclose(got.astype(float), want, 0, tolerance, equal_nan=False)


def orderings(graph, profile):
    kernels = compile_graph(graph, profile).kernels
    return sum(x.title == "order_rows" for kernel in kernels for x in kernel.sections)


def test_masked_rows_are_not_multiplied(device_as):
    """An infinite weight makes a NaN of each zero that it meets, so it shows the rows computed."""
    gpu, arrays = device_as("gfx803"), inputs(90, 11)
    graph = graph_of(layer, arrays)
    assert orderings(graph, gpu.profile) == 2
    assert_right(standalone.run(gpu, graph, arrays), arrays)
    arrays[4][0, 0] = np.inf
    computed = ~np.isfinite(standalone.run(gpu, graph, arrays)[1][..., 0].T)
    assert computed[arrays[1]].all()
    assert computed.sum() < arrays[1].sum() + 128 < computed.size / 2


@slow
@pytest.mark.parametrize(
    ("profile", "dtype", "tolerance", "sizes", "as_cells"),
    [
        ("gfx803", FLOAT32, 1e-5, (37, 9, 23, 33), True),
        ("gfx803", FLOAT32, 1e-4, (12, 6, 2051, 16), False),  # k is summed in parts
        ("gfx803", FLOAT32, 1e-5, (300, 1, 8, 8), False),
        ("minimal", FLOAT32, 1e-5, (37, 9, 23, 17), False),
        ("sm86", FLOAT16, 2**-7, (37, 9, 40, 32), True),
        ("gfx1100", BFLOAT16, 2**-4, (37, 9, 23, 17), False),
    ],
    ids=str,
)
def test_both_directions(device_as, monkeypatch, profile, dtype, tolerance, sizes, as_cells):
    monkeypatch.setattr(specialized, "_are_faster", lambda *_: as_cells)
    gpu, arrays = device_as(profile), inputs(*sizes, dtype)
    graph = graph_of(both_ways, arrays)
    assert orderings(graph, gpu.profile) == 4
    assert_right(standalone.run(gpu, graph, arrays), arrays, tolerance)


@slow
def test_one_program_serves_any_sizes_and_mask(device_as):
    gpu, scope, arrays = device_as("gfx803"), Scope(sizes_change=True), inputs(30, 7)
    length, rows = scope.symbol(30), scope.symbol(7)
    shapes = [(length, rows, 24), (rows, length), *(x.shape for x in arrays[2:])]
    given = [parameter("x", s, x.dtype) for s, x in zip(shapes, arrays, strict=True)]
    graph = Graph(tuple(x.node for x in given), tuple(x.node for x in both_ways(*given)))
    executable = standalone.build(gpu, graph, scope)
    assert orderings(graph, gpu.profile) == 4
    for sizes, flag in [((2, 2), None), ((61, 13), None), ((32, 8), False), ((33, 8), True)]:
        arrays = inputs(*sizes)
        if flag is not None:
            arrays[0], arrays[1][:] = np.nan_to_num(arrays[0], nan=0.5), flag
        with standalone.loaded(gpu, graph, executable, sizes, arrays) as ready:
            ready.launch()
            assert_right(ready.results(), arrays)


@slow
def test_each_block_of_iterations_has_its_own_rows(device_as, monkeypatch):
    monkeypatch.setattr(blocks, "BUDGET", 100_000)
    monkeypatch.setattr(blocks, "CELL_BUDGET", -(1 << 30))
    gpu, arrays = device_as("gfx803"), inputs(101, 11)
    graph = graph_of(both_ways, arrays)
    assert orderings(graph, gpu.profile) == 8  # the last block is shorter
    assert_right(standalone.run(gpu, graph, arrays), arrays)


def test_a_gradient_may_read_the_last_columns_of_what_was_saved():
    """As a GRU's does. Unless that is seen to be masked too, the first loop skips nothing."""

    def function(x, flags, w, u, v):
        (length, rows, _), half = x.shape, u.shape[0] // 2

        def on(t):
            return flags.view([rows, 1], lambda row, _: [row, t])

        def forth(t, state):
            z = matmul(item(x, t), w) + matmul(state[0], u)
            return [where(on(t), z, state[0])], [z]

        def back(t, state):
            later = narrow(item(saved, length - 1 - t), 1, half, half)
            return [where(on(length - 1 - t), later * state[0], state[0])], []

        _, (saved,) = loop(length, [full([rows, 2 * half], 0, x.dtype)], forth)
        return loop(length, [full([rows, half], 1, x.dtype)], back)[0]

    assert orderings(graph_of(function, inputs(9, 7)), PROFILES["gfx803"]) == 1


def reading(read=item, idle=lambda z, h: h, padding=0, also=lambda z, run: []):
    def function(x, flags, w, u, v):
        z = matmul(x, w)

        def run(change):
            mask = change(flags)

            def iterate(t, state):
                on, given = mask.view([x.shape[1], 1], lambda row, _: [row, t]), read(z, t)
                new = apply("tanh", given + matmul(state[0], u))
                return [where(on, new, idle(given, state[0]))], [where(on, new, padding)]

            return loop(x.shape[0], [full(z.shape[1:], 0, x.dtype)], iterate)[1][0]

        return [matmul(run(lambda same: same), v), *also(z, run)]

    return function


def mirrored(x):
    return x.view(x.shape, lambda i, j: [x.shape[0] - 1 - i, j])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(reading(), [True, True], id="both"),
        pytest.param(reading(padding=1), [True, False], id="padded with ones"),
        pytest.param(reading(idle=lambda z, h: z), [False, True], id="read when masked"),
        pytest.param(reading(lambda z, t: item(z, 8 - t)), [False, True], id="other iteration"),
        pytest.param(reading(lambda z, t: mirrored(item(z, t))), [False, True], id="other row"),
        pytest.param(reading(also=lambda z, run: [z]), [False, True], id="returned"),
        pytest.param(reading(also=lambda z, run: [z.sum(0)]), [False, True], id="summed"),
        pytest.param(reading(also=lambda z, run: [run(mirrored)]), [False, True], id="two masks"),
    ],
)
def test_only_rows_that_cannot_matter_are_flagged(function, expected):
    graph = optimize(graph_of(function, inputs(9, 7)), PROFILES["gfx803"])
    assert [len(x.operands) == 3 for x in graph.nodes() if x.op is Op.CONTRACT] == expected
