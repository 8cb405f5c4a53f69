"""Large cells, which take a launch for each product, against NumPy's evaluation of the loop."""

from __future__ import annotations

import functools
import itertools
import shutil

import numpy as np
import pytest
from graphs import graph_of

from anygpu.analysis import estimate, offline, traffic
from anygpu.analysis.cases.recurrent import Recurrent
from anygpu.compiler.loops import specialized
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir import evaluate
from anygpu.ir.compose import concat, full, item, matmul, narrow, parameter, where
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anygpu.ir.graph import Graph, Op
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope, hint
from anygpu.ir.value import apply
from anygpu.kernels.kernel import Repeat
from anygpu.kernels.profile import PROFILES
from anygpu.kernels.schedules.gpu import cell as cell_gpu
from anygpu.kernels.schedules.gpu import recurrence as recurrence_gpu
from anygpu.runtime.execution import standalone

tanh = functools.partial(apply, "tanh")


@pytest.fixture
def as_cells(monkeypatch):
    """So that small sizes test this form."""
    monkeypatch.setattr(specialized, "_are_faster", lambda *_: True)


@pytest.fixture(scope="module", params=["cpu16", "gfx803"])
def either(request, device_as):
    return device_as(request.param)


def split(x, count):
    units = x.shape[1] // count
    return [narrow(x, 1, k * units, units) for k in range(count)]


def lstm(x, on, h, c, u):
    i, f, g, o = map(tanh, split(x + matmul(h, u), 4))
    c = f * c + i * g
    return [o * tanh(c), c], [h, i]


def masked(x, on, h, c, u):
    new, emitted = lstm(x, on, h, c, u)
    return [where(on, a, b) for a, b in zip(new, (h, c), strict=True)], emitted[:1]


def three_gates(x, on, h, c, u):
    both = matmul(h, narrow(u, 1, 0, 3 * h.shape[1]))
    (z, r, n), (a, b, d, _) = split(both, 3), split(x, 4)
    return [tanh(z + a) * h + tanh(d + tanh(r + b) * n) / 2, c], [both]


def two_products(x, on, h, c, u):
    units = h.shape[1]
    z, r = map(tanh, split(narrow(x, 1, 0, 2 * units) + matmul(h, narrow(u, 1, 0, 2 * units)), 2))
    return [z * h + tanh(matmul(r * h, narrow(u, 1, 3 * units, units)) + c), z], [r]


def gradient(x, on, h, c, u):
    c = tanh(c + h)
    gates = concat([a * b for a, b in zip(split(x, 4), (c, h, -c, h * c), strict=True)], 1)
    return [matmul(gates, u.transpose([1, 0])) + c / 2, c], [gates]


def masked_gradient(x, on, h, c, u):
    new, (gates,) = gradient(x, on, h, c, u)
    return [where(on, a, b) for a, b in zip(new, (h, c), strict=True)], [where(on, gates, 0)]


def gradient_of_two(x, on, h, c, u):
    first = matmul(tanh(h + c) * split(x, 4)[0], split(u, 4)[1])
    second = matmul(concat([first * c, h], 1), split(u, 2)[0].transpose([1, 0]))
    return [second + h / 2, tanh(first)], [first, second]


def state_reversed(x, on, h, c, u):
    """Each work-item reads state that another one writes."""
    rows, units = h.shape
    new, emitted = lstm(x, on, h, c.view(c.shape, lambda i, j: [rows - 1 - i, units - 1 - j]), u)
    return new, emitted


def states_trade_places(x, on, h, c, u):
    return [c, tanh(matmul(h * c + split(x, 4)[2], split(u, 4)[0]))], [c]


def totals_reversed(x, on, h, c, u):
    z = matmul(h, u) + x
    return [tanh(z.view(h.shape, lambda i, j: [i, h.shape[1] - 1 - j])), c], [h]


def normalized(x, on, h, c, u):
    z = matmul(h, u) + x
    return [split(z / (1 + (z * z).sum(1, True)), 4)[0], c], [h]


PRODUCTS = {  # the cells in the repeat
    lstm: 1,
    masked: 1,
    three_gates: 1,
    two_products: 2,
    gradient: 1,
    masked_gradient: 1,
    gradient_of_two: 2,
    state_reversed: 1,
    states_trade_places: 1,
    totals_reversed: 0,
    normalized: 0,
}


def layer(body, x, flags, h, u):
    def iterate(t, state):
        t = x.shape[0] - 1 - t
        return body(item(x, t), item(flags, t), *state, u)

    last, stacks = loop(x.shape[0], [h, -h], iterate)
    return [*last, *stacks]


def inputs(length, rows, units, dtype=FLOAT32):
    random = np.random.default_rng([length, rows, units])
    x, h = random.normal(0, 0.5, (length, rows, 4 * units)), random.normal(0, 0.5, (rows, units))
    u, flags = random.normal(0, units**-0.5, (units, 4 * units)), random.random((length, rows, 1))
    return x.astype(dtype), flags < 0.6, h.astype(dtype), u.astype(dtype)


def assert_right(actual, graph, arrays, tolerance=1e-4):
    for got, want in zip(actual, evaluate.run(graph, arrays), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance / 10)


def cells_in(launches):
    repeats = [x for x in launches if isinstance(x, Repeat)]
    return [x for repeat in repeats for x in repeat.launches if x.name.startswith("cell")]


def checked(device, function, arrays, tolerance=1e-4):
    graph = graph_of(function, arrays)
    assert_right(standalone.run(device, graph, arrays), graph, arrays, tolerance)
    return compile_graph(graph, device.profile).launches


QUICK = {"cpu16": [masked, gradient_of_two, totals_reversed], "gfx803": [two_products]}


@pytest.mark.parametrize(
    ("profile", "body"),
    [
        pytest.param(
            name, x, id=f"{name}-{x.__name__}", marks=[pytest.mark.slow] * (x not in quick)
        )
        for name, quick in QUICK.items()
        for x in PRODUCTS
    ],
)
def test_each_product_is_one_launch(device_as, as_cells, profile, body):
    launches = checked(device_as(profile), functools.partial(layer, body), inputs(5, 7, 20))
    assert len(cells_in(launches)) == PRODUCTS[body]


@pytest.mark.slow
@pytest.mark.parametrize("body", [masked, three_gates, gradient], ids=lambda x: x.__name__)
@pytest.mark.parametrize("sizes", [(2, 1, 67), (4, 70, 48), (3, 33, 131)], ids=str)
def test_odd_sizes_under_every_profile(each_device, as_cells, body, sizes):
    assert len(cells_in(checked(each_device, functools.partial(layer, body), inputs(*sizes)))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("body", [lstm, gradient], ids=lambda x: x.__name__)
def test_one_iteration_of_one_row(either, as_cells, body):
    checked(either, functools.partial(layer, body), inputs(1, 1, 37))


@pytest.mark.parametrize(
    ("profile", "dtype", "tolerance"),
    [
        ("sm86", FLOAT16, 2**-5),
        pytest.param("cpu16", BFLOAT16, 2**-2, marks=pytest.mark.slow),
        pytest.param("gfx1100", BFLOAT16, 2**-2, marks=pytest.mark.slow),
        pytest.param("gfx1201", FLOAT16, 2**-5, marks=pytest.mark.slow),
        pytest.param("gfx1030", FLOAT16, 2**-5, marks=pytest.mark.slow),
        pytest.param("dg2", FLOAT16, 2**-5, marks=pytest.mark.slow),
        pytest.param("gfx803", FLOAT16, 2**-5, marks=pytest.mark.slow),
        pytest.param("gfx803", FLOAT64, 1e-10, marks=pytest.mark.slow),
        pytest.param("cpu8", FLOAT64, 1e-10, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("body", [three_gates, pytest.param(gradient, marks=pytest.mark.slow)])
def test_other_types(device_as, as_cells, body, profile, dtype, tolerance):
    device, arrays = device_as(profile), inputs(3, 9, 72, dtype)
    (cell,) = cells_in(checked(device, functools.partial(layer, body), arrays, tolerance))
    assert cell.sections[0].on_matrix_unit == device.profile.has_matrix_unit(dtype)


def test_an_unused_last_product_is_left_out(device_as, as_cells):
    launches = checked(device_as("cpu16"), lambda *x: layer(gradient, *x)[2:], inputs(4, 3, 16))
    assert launches[-1].iteration.extent == 3


@pytest.mark.parametrize("body", [pytest.param(masked, marks=pytest.mark.slow), gradient])
def test_one_program_serves_any_batch_and_length(either, as_cells, body):
    scope = Scope(sizes_change=True)
    length, rows = scope.symbol(5), scope.symbol(6)
    shapes = [(length, rows, 96), (length, rows, 1), (rows, 24), (24, 96)]
    given = [parameter("x", s, x.dtype) for s, x in zip(shapes, inputs(5, 6, 24), strict=True)]
    graph = Graph(tuple(x.node for x in given), tuple(x.node for x in layer(body, *given)))
    executable = standalone.build(either, graph, scope)
    assert len(cells_in(executable.program.launches)) == 1
    for sizes in [(2, 2), (7, 5), (3, 83)]:
        arrays = inputs(*sizes, 24)
        with standalone.loaded(either, graph, executable, sizes, arrays) as ready:
            ready.launch()
            assert_right(ready.results(), graph_of(functools.partial(layer, body), arrays), arrays)


@pytest.mark.parametrize("total", [FLOAT32, BFLOAT16], ids=str)
def test_a_weight_gradient_in_mixed_precision_leaves_the_loop(total):
    def function(x, flags, h, u):
        def iterate(t, state):
            new = tanh(matmul(state[0], split(u, 4)[0]))
            return [new, state[1] + matmul(new.transpose([1, 0]), item(x, t)).cast(total)], []

        return loop(x.shape[0], [h, full(u.shape, 1, total)], iterate)[0]

    arrays = inputs(4, 5, 8, BFLOAT16)
    graph = graph_of(function, arrays)
    hoisted = optimize(graph, PROFILES["gfx803"])
    assert_right(evaluate.run(hoisted, arrays), graph, arrays, 2**-2)
    assert [x.loop.carried for x in hoisted.nodes() if x.op is Op.LOOP] == [1]


def launches_of(program):
    return sum(
        hint(x.iteration.extent) * len(x.launches) if isinstance(x, Repeat) else 1
        for x in program.launches
    )


@pytest.mark.parametrize("profile", ["gfx803", "sm86"])
@pytest.mark.parametrize("units", [512, 1024])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_large_layer_takes_two_launches_for_each_time_step(cell, units, profile):
    graph = Recurrent(cell, 100, 64, units, backward=True).graph()
    assert 200 <= launches_of(compile_graph(graph, PROFILES[profile])) <= 220


def test_the_estimated_time_has_no_cliff(monkeypatch):
    """The weights grow by a quarter at most from one size to the next."""
    profile, costs = PROFILES["gfx803"], []

    def noted(cells, whole, profile):
        costs[-1] = min(costs[-1], recurrence_gpu.cost(whole, profile))
        return are_faster(cells, whole, profile)

    def cells_noted(*arguments):
        cells = cells_of(*arguments)
        costs.append(cell_gpu.cost(cells.repeated[0], profile))
        return cells

    are_faster, cells_of = specialized._are_faster, specialized.cells_of
    monkeypatch.setattr(specialized, "_are_faster", noted)
    monkeypatch.setattr(specialized, "cells_of", cells_noted)
    for units in range(160, 513, 16):
        compile_graph(Recurrent("lstm", 4, 64, units, backward=False).graph(), profile)
    assert max(b / a for a, b in itertools.pairwise(costs)) < 1.5


@pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")
@pytest.mark.parametrize(
    ("cell", "units", "target"),
    [
        ("lstm", 512, "gfx803"),
        pytest.param("gru", 1024, "gfx803", marks=pytest.mark.slow),
        pytest.param("gru", 512, "sm86", marks=pytest.mark.slow),
    ],
)
def test_cells_meet_the_aims_of_the_offline_report(cell, units, target):
    graph = Recurrent(cell, 100, 64, units, backward=True).graph()
    cells = cells_in(compile_graph(graph, PROFILES[target]).launches)
    assert len(cells) == 2
    for x in cells:
        figures = estimate.Figures(x, target, 1, offline.report(x, target), traffic.of(x))
        assert not [*figures.shortfalls()]
