"""Hoisting within the memory budget: planned scratch bytes, and values against NumPy."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import graph_of

from anygpu.compiler import memory
from anygpu.compiler.loops import blocks
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir import evaluate
from anygpu.ir.compose import full, item, matmul, maximum, narrow, parameter, where
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.graph import Graph, Op
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope, hint
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES, cpu_profile
from anygpu.runtime.execution import standalone

T = [1, 0]
BOTH = pytest.mark.parametrize(
    "profile", [cpu_profile(2, 16), PROFILES["gfx803"]], ids=lambda x: x.name
)


def tanh(x):
    return apply("tanh", x)


def zeros(*shape):
    return full(shape, 0, FLOAT32)


# Each takes x [iterations, rows, features] and w [features, wide], and works on [rows, wide].
def nearest(x, w):
    return loop(x.shape[0], [], lambda t, _: ([], [matmul(item(x, t), w).max(1)]))[1]


def first_columns(x, w):
    return loop(x.shape[0], [], lambda t, _: ([], [narrow(matmul(item(x, t), w), 1, 0, 2)]))[1]


def elementwise(x, w):
    def iterate(t, _):
        wide = tanh(narrow(item(x, t), 1, 0, 1) + item(w, 0))
        return [], [wide.max(1) - wide.sum(1) / w.shape[1] + wide.min()]

    return loop(x.shape[0], [], iterate)[1]


def gradient(x, w):
    def iterate(t, state):
        hidden = tanh(matmul(item(x, t), w))
        back = hidden * (1 - hidden * hidden)
        return [state[0] + matmul(item(x, t).transpose(T), back), state[1] + hidden.sum(0)], []

    return loop(x.shape[0], [w, zeros(w.shape[1])], iterate)[0]


def running_maximum(x, w):
    def iterate(t, state):
        return [maximum(state[0] / 2, matmul(item(x, t), w))], []

    return loop(x.shape[0], [zeros(x.shape[1], w.shape[1])], iterate)[0]


def sunk(x, w):
    def iterate(t, state):
        new = tanh(state[0] + item(x, t))
        return [new], [matmul(new, w).max(1)]

    last, stacks = loop(x.shape[0], [zeros(*x.shape[1:])], iterate)
    return [*last, *stacks]


def masked_cell(x, w):
    def iterate(t, state):
        new = tanh(matmul(tanh(matmul(item(x, t), w)), w.transpose(T)) + matmul(state[0], u))
        return [where(narrow(item(flags, t), 1, 0, 1), new, state[0])], [state[0]]

    u, flags = narrow(w, 1, 0, w.shape[0]), x > -0.2
    last, stacks = loop(x.shape[0], [zeros(*x.shape[1:])], iterate)
    return [*last, *stacks]


def long_inner(x, w):
    def iterate(t, state):
        (found,) = nearest(x + t, w * state[0])
        return [tanh(found.max())], [found]

    return loop(2, [full([], 1, FLOAT32)], iterate)[1]


def long_outer(x, w):
    def iterate(t, _):
        return [], nearest(item(x, t).reshape([2, x.shape[1] // 2, x.shape[2]]), w)

    return loop(x.shape[0], [], iterate)[1]


LOOPS = pytest.mark.parametrize(
    "function",
    [
        nearest,
        first_columns,
        elementwise,
        gradient,
        running_maximum,
        sunk,
        masked_cell,
        long_inner,
        long_outer,
    ],
)


def sized(function, iterations, rows, features, wide):
    x = parameter("x", [iterations, rows, features], FLOAT32)
    w = parameter("w", [features, wide], FLOAT32)
    return Graph((x.node, w.node), tuple(y.node for y in function(x, w)))


def inputs(iterations, rows, features, wide):
    noise = np.random.default_rng(iterations).normal
    shapes = (iterations, rows, features), (features, wide)
    return [noise(0, 0.3, shape).astype(np.float32) for shape in shapes]


def scratch_bytes(program, value=hint):
    spans = memory.lifetimes(program, {*program.parameters, *program.outputs})
    return sum(memory.place(spans, [value(x.buffer.nbytes) for x in spans], 1 << 40)[0])


def own_bytes(program, value=hint):
    return sum(value(x.nbytes) for x in (*program.parameters, *program.outputs))


def trip_counts(graph):
    loops = [x.loop for x in graph.nodes() if x.op is Op.LOOP]
    return [count for x in loops for count in (hint(x.trip_count), *trip_counts(x.body))]


def assert_right(actual, graph, arrays):
    for got, want in zip(actual, evaluate.run(graph, arrays), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(blocks, "BUDGET", 24 << 10)
    monkeypatch.setattr(blocks, "CELL_BUDGET", 24 << 10)


@BOTH
@LOOPS
def test_scratch_memory_does_not_grow_with_the_trip_count(function, profile):
    for iterations in (100, 809):  # all at once, the wide values would take 0.25 and 2 GB
        program = compile_graph(sized(function, iterations, 64, 16, 10_000), profile)
        assert scratch_bytes(program) <= 1.5 * blocks.BUDGET + own_bytes(program)


@pytest.mark.parametrize(("profile", "iterations"), [("cpu16", 23), ("gfx803", 24)])
@LOOPS
def test_blocks_give_the_values_of_the_loop(device_as, small_budget, function, profile, iterations):
    sizes = iterations, 6, 5, 70
    graph, arrays = sized(function, *sizes), inputs(*sizes)
    assert_right(standalone.run(device_as(profile), graph, arrays), graph, arrays)


@BOTH
@pytest.mark.parametrize(
    ("iterations", "wide", "expected"),
    [(6, 10_000, []), (100, 10_000, [25]), (809, 10_000, [202]), (9, 50_000, [9])],
    ids=["all at once", "even blocks", "a shorter last block", "one at a time"],
)
def test_blocks_are_as_long_as_the_budget_allows(profile, iterations, wide, expected):
    assert trip_counts(optimize(sized(nearest, iterations, 64, 16, wide), profile)) == expected


@pytest.mark.parametrize(
    ("function", "profile"), [(nearest, "cpu16"), (gradient, "gfx803"), (masked_cell, "gfx803")]
)
def test_one_program_serves_all_long_trip_counts(device_as, small_budget, function, profile):
    device, scope = device_as(profile), Scope(sizes_change=True)
    graph = sized(function, scope.symbol(39), 6, 5, 70)
    executable = standalone.build(device, graph, scope)
    for iterations in (39, 40, 41, 42, 64, 65):
        arrays = inputs(iterations, 6, 5, 70)
        with standalone.loaded(device, graph, executable, [iterations], arrays) as ready:
            ready.launch()
            assert_right(ready.results(), sized(function, iterations, 6, 5, 70), arrays)
    assert executable.sizes([2]) is None


@pytest.mark.parametrize("function", [nearest, gradient])
@pytest.mark.parametrize("example", [(2, 16), (100, 16)], ids=["all at once", "in blocks"])
def test_guards_keep_a_symbolic_program_within_the_budget(device, function, example):
    scope = Scope()
    graph = sized(function, *map(scope.symbol, example), 16, 10_000)
    executable = standalone.build(device, graph, scope)
    tried = [(iterations, rows) for iterations in (2, 3, 100, 5000) for rows in (16, 17, 64, 900)]
    served = list(filter(None, map(executable.sizes, tried)))
    assert 1 < len(served) < len(tried)
    for value in served:
        program = executable.program
        assert scratch_bytes(program, value) <= 1.5 * blocks.BUDGET + own_bytes(program, value)


def cell(x, w, u):
    def iterate(t, state):
        z = matmul(item(x, t), w) + matmul(state[0], u)
        return [tanh(z.reshape([x.shape[1], 4, u.shape[0]]).sum(1))], []

    return loop(x.shape[0], [zeros(x.shape[1], u.shape[0])], iterate)[0]


@BOTH
@pytest.mark.parametrize(("length", "expected"), [(1000, [1000]), (16_384, [64, 256])])
def test_a_cell_is_split_only_for_a_very_long_sequence(profile, length, expected):
    """A CPU does not hoist out of so small a cell, and stores nothing."""
    arrays = [np.empty(x, np.float32) for x in [(length, 64, 8), (8, 256), (64, 256)]]
    expected = expected if profile.is_gpu else [length]
    assert trip_counts(optimize(graph_of(cell, arrays), profile)) == expected


def test_a_masked_cell_keeps_its_shortcut_in_blocks():
    graph = optimize(sized(masked_cell, 100, 64, 16, 10_000), PROFILES["gfx803"])
    (outer,) = (x.loop for x in graph.nodes() if x.op is Op.LOOP)
    (inner,) = (x.loop for x in outer.body.nodes() if x.op is Op.LOOP)
    assert inner.gate is not None


def test_a_loop_that_is_nested_deeply_reads_the_outer_iteration():
    def nest(x, depth, outer):
        def iterate(t, state):
            if depth == 10:
                return [state[0] + item(x, outer)], []
            return [state[0] + nest(x, depth + 1, t)], []

        return loop(2 if depth == 9 else 1, [zeros()], iterate)[0][0]

    x = np.array([3, 4], np.float32)
    assert evaluate.run(graph_of(lambda x: nest(x, 0, 0), [x]), [x]) == [7]
