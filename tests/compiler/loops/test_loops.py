"""Loops on the device, against the same iterations written out and evaluated by NumPy."""

from __future__ import annotations

import functools
import shutil
from unittest import mock

import numpy as np
import pytest
from graphs import assert_same, graph_of, whole
from hypothesis import given, settings
from hypothesis import strategies as st

from anygpu.analysis import offline
from anygpu.analysis.cases.recurrent import Recurrent
from anygpu.compiler import memory
from anygpu.compiler.loops import blocks
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir import evaluate
from anygpu.ir.compose import concat, full, item, matmul, narrow, parameter, scatter, where
from anygpu.ir.graph import Graph, Invalid, Op
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import apply
from anygpu.kernels.kernel import Repeat, kernels_in
from anygpu.kernels.profile import PROFILES
from anygpu.kernels.schedules.cpu import recurrence as recurrence_cpu
from anygpu.kernels.schedules.gpu import recurrence as recurrence_gpu
from anygpu.runtime.execution import records, standalone

tanh = functools.partial(apply, "tanh")


@pytest.fixture(scope="module", params=["cpu16", "gfx803"])
def either(request, device_as):
    return device_as(request.param)


def noise(*shape):
    scale = max(shape[-1], 1) ** -0.5
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def holes(length, rows):
    flags = np.random.default_rng(rows).random((length, rows)) < 0.6
    flags[:, 1:2] = False
    return flags


def written_out(length, state, iterate):
    emitted = []
    for t in range(length):
        state, values = iterate(t, list(state))
        emitted.append([x.reshape([1, *x.shape]) for x in values])
    return list(state), [concat(items, 0) for items in zip(*emitted, strict=True)]


def graph_with(run, function, arrays, scope=None):
    def results(*inputs):
        last, stacks = function(run, *inputs)
        return [*last, *stacks]

    return graph_of(results, arrays, scope)


def assert_right(actual, function, arrays):
    expected = evaluate.run(graph_with(written_out, function, arrays), arrays)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def checked(device, function, *arrays):
    """The graph, once its results have been compared."""
    graph = graph_with(loop, function, arrays)
    assert_right(standalone.run(device, graph, arrays), function, arrays)
    return graph


def recurrences(program):
    """Small ones share a kernel with their neighbours."""
    return sum(
        x.source.count("// recurrence") or x.name.startswith("recurrence") for x in program.kernels
    )


def fused_loops(graph, device):
    return recurrences(compile_graph(graph, device.profile))


def loops_in(graph, device):
    return [x.loop for x in optimize(graph, device.profile).nodes() if x.op is Op.LOOP]


def column(flags, t):
    return item(flags, t).reshape([flags.shape[1], 1])


def lstm(run, x, h, w, u, flags=None):
    units = h.shape[1]

    def iterate(t, state):
        z = matmul(item(x, t), w) + matmul(state[0], u)
        i, f, g, o = (tanh(narrow(z, 1, k * units, units)) for k in range(4))
        c = f * state[1] + i * g
        new = [o * tanh(c), c]
        if flags is not None:
            new = [where(column(flags, t), a, b) for a, b in zip(new, state, strict=True)]
        return new, new[:1]

    return run(x.shape[0], [h, -h], iterate)


def lstm_inputs(length, rows, units):
    return noise(length, rows, 3), noise(rows, units), noise(3, 4 * units), noise(units, 4 * units)


@pytest.mark.parametrize("is_masked", [False, True])
def test_an_lstm_is_one_kernel(each_device, is_masked):
    graph = checked(each_device, lstm, *lstm_inputs(6, 11, 13), *[holes(6, 11)] * is_masked)
    assert fused_loops(graph, each_device) == 1
    assert [x.gate is not None for x in loops_in(graph, each_device)] == [is_masked]


@pytest.mark.parametrize(
    ("length", "rows", "units"), [(1, 3, 4), (5, 1, 50), (4, 3, 1), (3, 151, 9), (2, 2, 130)]
)
def test_sizes_at_the_edges(either, length, rows, units):
    checked(either, lstm, *lstm_inputs(length, rows, units), holes(length, rows))


def test_no_iterations_and_no_rows(either):
    def function(run, x, h):
        return run(x.shape[0], [h], lambda _, state: ([tanh(state[0])], state))

    for length, rows in [(0, 3), (4, 0)]:
        arrays = noise(length), noise(rows, 5)
        h, stack = standalone.run(either, graph_with(loop, function, arrays), arrays)
        np.testing.assert_array_equal(h, arrays[1], strict=True)
        assert stack.shape == (length, rows, 5)


def test_one_program_serves_any_batch_and_length(either):
    scope = Scope(sizes_change=True)
    length, rows = scope.symbol(9), scope.symbol(6)
    arrays = (*lstm_inputs(9, 6, 7), holes(9, 6))
    shapes = [(length, rows, 3), (rows, 7), (3, 28), (7, 28), (length, rows)]
    inputs = [parameter("x", s, x.dtype) for s, x in zip(shapes, arrays, strict=True)]
    last, stacks = lstm(loop, *inputs)
    graph = Graph(tuple(x.node for x in inputs), tuple(x.node for x in (*last, *stacks)))
    executable = standalone.build(either, graph, scope)
    assert recurrences(executable.program) == 1
    for sizes in [(9, 6), (2, 2), (40, 5), (3, 53)]:
        arrays = (*lstm_inputs(*sizes, 7), holes(*sizes))
        with standalone.loaded(either, graph, executable, sizes, arrays) as ready:
            ready.launch()
            assert_right(ready.results(), lstm, arrays)


def test_a_state_too_large_for_a_work_group_is_not_fused(either):
    graph = checked(either, lstm, *lstm_inputs(3, 2, 520), holes(3, 2))
    assert fused_loops(graph, either) == 0


def pieces_of(device, *arrays):
    """The launches beyond the program's kernels."""
    before = device.launches
    graph = checked(device, lstm, *arrays)
    return device.launches - before - len(compile_graph(graph, device.profile).kernels) + 1


def test_a_long_loop_is_cut_until_it_has_been_timed(device_as):
    """Its rows are in one round of work-groups, so only a cut between iterations is possible."""
    assert pieces_of(device_as("gfx803"), *lstm_inputs(700, 2, 47)) > 1


@pytest.mark.parametrize("rows", [3, 150])
def test_a_masked_loop_is_cut_however_fast_it_was(device_as, monkeypatch, rows):
    monkeypatch.setattr(recurrence_gpu, "_MASKED_EFFORT", 1 << 17)
    assert 1 < pieces_of(device_as("gfx803"), *lstm_inputs(23, rows, 8), holes(23, rows)) < 23


def test_rows_share_the_weights_that_stream(device_as):
    gpu = device_as("gfx803")
    graph = checked(gpu, lstm, *lstm_inputs(3, 63, 75), holes(3, 63))
    (kernel,) = (x for x in compile_graph(graph, gpu.profile).kernels if x.span)
    assert kernel.items // kernel.group == 32


def both_ways(run, x, h, w, u, flags):
    def back(y):
        return y.view(y.shape, lambda t, *rest: [y.shape[0] - 1 - t, *rest])

    one, other = lstm(run, x, h, w, u, flags), lstm(run, back(x), h, w, u * 0.5, back(flags))
    return [*one[0], *other[0]], [*one[1], *other[1]]


@pytest.mark.parametrize("units", [9, 200])
def test_two_directions_share_their_launches(device_as, monkeypatch, units):
    monkeypatch.setattr(recurrence_gpu, "_MASKED_EFFORT", 1 << 17)
    gpu = device_as("gfx803")
    graph = checked(gpu, both_ways, *lstm_inputs(7, 5, units), holes(7, 5))
    titles = [[x.title for x in y.sections] for y in compile_graph(graph, gpu.profile).kernels]
    form = "cell" if units > 100 else "recurrence"
    assert [x for x in titles if form in x] == [[form, form]]


def simple(change):
    def function(run, x, h, u):
        def iterate(t, state):
            new = change(tanh(item(x, t) + matmul(state[0], u)), state[0])
            return [new], [new * state[0]]

        return run(x.shape[0], [h], iterate)

    return function


CHANGES = {
    "layer norm": lambda new, _: new / (1 + (new * new).sum(1, True)),
    "columns reversed": lambda new, old: new + old.view(old.shape, lambda i, j: [i, 5 - j]) / 2,
    "halves swapped": lambda new, old: concat([narrow(old, 1, 4, 2), narrow(new, 1, 0, 4)], 1),
    "batch norm": lambda new, _: new - new.sum(0, True) / 6,
    "rows reversed": lambda new, old: new + old.view(old.shape, lambda i, j: [5 - i, j]) / 2,
    "transposed": lambda _, old: old.transpose([1, 0]),
    "squared": lambda new, old: tanh(matmul(new, old)),
    "rows shifted": lambda new, old: concat([narrow(old, 0, 1, 5), narrow(new, 0, 0, 1)], 0),
    "scattered": lambda new, old: scatter(new, (old.sum(1) > 0).cast(np.dtype("i4")), old, "add"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_iterations_that_move_elements(either, name):
    checked(either, simple(CHANGES[name]), noise(4, 6, 6), noise(6, 6) * 2, noise(6, 6))


def test_rows_that_meet_in_a_large_state_are_replayed(either):
    function = simple(lambda new, _: new - new.sum(0, True) / 300)
    graph = checked(either, function, noise(3, 300, 64), noise(300, 64), noise(64, 64))
    assert fused_loops(graph, either) == 0


def test_states_that_trade_places(either):
    def function(run, a, b):
        return run(5, [a, b, a], lambda _, s: ([s[1], s[0] + s[2], s[0]], [s[1]]))

    checked(either, function, whole(4, 3), whole(4, 3) + 1)


def nested(run, x, h, u):
    def outer(t, state):
        def inner(second, own):
            new = tanh(matmul(own[0], u) + item(item(x, t), second) + state[0])
            return [new], [new]

        (last,), (stack,) = run(x.shape[1], [state[0] * 2], inner)
        return [last + stack.sum(0) / 4], [stack]

    return run(x.shape[0], [h], outer)


def test_nested_loops(either):
    checked(either, nested, noise(3, 4, 5, 6), noise(5, 6), noise(6, 6))


def test_what_enters_a_repeat_stays_live_to_its_end(device_as):
    arrays = noise(3, 4, 5, 6), noise(5, 6), noise(6, 6)
    program = compile_graph(graph_with(loop, nested, arrays), device_as("gfx803").profile)
    spans = {x.buffer: x for x in memory.lifetimes(program, set())}
    (repeat,) = (x for x in program.launches if isinstance(x, Repeat))
    inside = list(kernels_in(repeat.launches))
    end = program.kernels.index(inside[-1])
    only_read = {b for x in inside for b in x.buffers} - {b for x in inside for b in x.written}
    assert only_read - set(inside[-1].buffers)
    assert all(spans[buffer].last >= end for buffer in only_read)


def products_in(loops):
    return [sum(x.op is Op.CONTRACT for x in each.body.nodes()) for each in loops]


def test_only_the_recurrent_product_stays_in_the_loop(either):
    def function(run, ids, table, w, h, u):
        def iterate(t, state):
            x = table.take(item(ids, ids.shape[0] - 1 - t), 0)
            new = tanh(matmul(x, narrow(w, 1, 2, 9)) + matmul(state[0], u))
            gradient = matmul(x.transpose([1, 0]), new)
            return [new, state[1] + gradient, state[2] + new.sum(0)], [matmul(new, u)]

        return run(5, [h, full([4, 9], 1, h.dtype), full([9], 0, h.dtype)], iterate)

    arrays = whole(5, 7, dtype="i4", low=0), noise(4, 4), noise(4, 12), noise(7, 9), noise(9, 9)
    loops = loops_in(checked(either, function, *arrays), either)
    assert (products_in(loops), loops[0].carried) == ([1], 1)


def with_gradients(run, x, h, w, u, flags):
    def iterate(t, state):
        on = column(flags, t)
        z = where(on, tanh(matmul(item(x, t), w) + matmul(state[0], u)), 0)
        dw, du = (matmul(y.transpose([1, 0]), z) * 0.0625 for y in (item(x, t), state[0]))
        totals = [state[1] + dw, state[2] + du, state[3] + z.sum(0) * 0.0625]
        return [where(on, narrow(z, 1, 0, h.shape[1]), state[0]), *totals], []

    return run(x.shape[0], [h, w, u, item(w, 0)], iterate)


@pytest.mark.parametrize(
    ("profile", "rows", "units"),
    [("cpu16", 37, 13), pytest.param("cpu8", 500, 20, marks=pytest.mark.slow)],
)
def test_a_cpu_adds_up_weight_gradients_in_the_loop(device_as, profile, rows, units):
    cpu = device_as(profile)
    graph = checked(cpu, with_gradients, *lstm_inputs(9, rows, units), holes(9, rows))
    (only,) = loops_in(graph, cpu)
    assert (products_in([only]), only.gate is not None, fused_loops(graph, cpu)) == ([4], True, 1)


@pytest.mark.parametrize(
    ("profile", "dtype", "symbolic"),
    [
        ("gfx803", np.float32, False),
        pytest.param("gfx803", np.float32, True, marks=pytest.mark.slow),
        pytest.param("sm86", np.float16, False, marks=pytest.mark.slow),
    ],
)
def test_a_gpu_leaves_padding_out_of_a_weight_gradient(device_as, profile, dtype, symbolic):
    """A NaN deep in the padding would spread if it were multiplied by its zero."""

    def function(x, y, flags):
        def iterate(t, state):
            z = where(column(flags, t), item(y, t) - state[0], 0)
            total = state[1] + matmul(item(x, t).transpose([1, 0]), z).widened()
            return [where(column(flags, t), item(y, t), state[0]), total], []

        total = full([x.shape[2], y.shape[2]], 0, np.dtype("f4"))
        return loop(x.shape[0], [item(y, 0), total], iterate)[0]

    x, y = whole(150, 5, 12, dtype=dtype), whole(150, 5, 20, dtype=dtype)
    flags = np.arange(150)[:, None] < np.array([150, 3, 0, 77, 31])
    expected = evaluate.run(graph_of(function, [x, y, flags]), [x, y, flags])
    x[75, 2] = np.nan
    scope, arrays = Scope(), [x, y, flags]
    sizes = [scope.symbol(150), scope.symbol(5)] if symbolic else [150, 5]
    inputs = [parameter("x", [*sizes, *a.shape[2:]], a.dtype) for a in arrays]
    graph = Graph(tuple(a.node for a in inputs), tuple(a.node for a in function(*inputs)))
    assert_same(standalone.run(device_as(profile), graph, arrays, scope), expected)


def test_such_a_loop_is_still_right_if_it_cannot_be_fused(device_as, monkeypatch):
    monkeypatch.setattr(recurrence_cpu, "_STACK_BYTES", 0)
    cpu = device_as("cpu16")
    graph = checked(cpu, with_gradients, *lstm_inputs(4, 9, 5), holes(4, 9))
    assert (products_in(loops_in(graph, cpu)), fused_loops(graph, cpu)) == ([4], 0)


def test_weights_and_tables_that_differ_between_iterations(either):
    def function(run, x, weights, ids, h):
        def iterate(t, state):
            w, chosen = item(weights, t), item(ids, t)
            early = matmul(item(x, t), w).take(chosen, 1)
            new = tanh(early + matmul(state[0], w) + state[0].take(chosen, 1))
            return [new], [matmul(new, w).take(chosen, 1), item(x, t).take(chosen, 0)]

        return run(4, [h], iterate)

    ids = whole(4, 5, dtype="i4", low=-1, high=7)
    checked(either, function, noise(4, 3, 5), noise(4, 5, 5), ids, noise(3, 5))


def test_a_sum_that_an_iteration_reads_is_not_hoisted(either):
    def function(run, x, u):
        def iterate(t, state):
            return [state[0] + matmul(item(x, t), u)], [tanh(state[0])]

        return run(4, [item(x, 0)], iterate)

    checked(either, function, noise(4, 3, 5), noise(5, 5))


def masked(finish):
    def function(run, x, h, u, flags):
        def iterate(t, state):
            new = tanh(item(x, t) + matmul(state[0], u))
            return finish(column(flags, t), new, state[0])

        return run(x.shape[0], [h], iterate)

    return function


MASKED = {
    "kept": (True, lambda on, new, old: ([where(on, new, old)], [where(on, new, 0)])),
    "reset": (True, lambda on, new, old: ([where(on, new, old / 2)], [old])),
    "observed": (False, lambda on, new, old: ([where(on, new, old)], [new])),
    "inverted": (False, lambda on, new, old: ([where(on, old, new)], [old])),
    "mixed": (False, lambda on, new, old: ([where(on, new - new.sum(0, True) / 4, old)], [old])),
    "by column": (False, lambda on, new, old: ([where(on.reshape([1, 6]), new, old)], [old])),
}


@pytest.mark.parametrize("name", MASKED)
def test_masked_iterations_are_skipped_only_if_nothing_sees_them(either, name):
    is_gated, finish = MASKED[name]
    arrays = noise(5, 6, 6), noise(6, 6) * 2, noise(6, 6), holes(5, 6)
    graph = checked(either, masked(finish), *arrays)
    assert [x.gate is not None for x in loops_in(graph, either)] == [is_gated]


def there_and_back(read_at):
    """The second loop divides by what the first one saves, as the gradient of a logarithm does."""

    def function(run, x, h, u, wide, flags):
        def there(t, state):
            saved = 2 + tanh(item(x, t) + matmul(state[0], u))
            return [where(column(flags, t), apply("log", saved), state[0])], [saved]

        def back(t, state):
            on = column(flags, 4 - t)
            inner = where(on, state[0], 0) / item(stack, read_at(t))
            passed = matmul(tanh(matmul(inner, wide)), wide.transpose([1, 0]))
            return [where(on, passed, state[0])], [inner]

        last, (stack,) = run(5, [h], there)
        return run(5, last, back)

    return function


@pytest.mark.parametrize(
    ("read_at", "width", "gates", "fused"),
    [(lambda t: 4 - t, 8, 2, 2), (lambda t: t, 8, 1, 2), (lambda t: 4 - t, 40_000, 2, 1)],
    ids=["same mask", "other iterations", "replayed reader"],
)
def test_a_loop_saves_nothing_at_the_iterations_that_its_reader_skips(
    either, read_at, width, gates, fused
):
    arrays = noise(5, 4, 16), noise(4, 16), noise(16, 16), noise(16, width), holes(5, 4)
    graph = checked(either, there_and_back(read_at), *arrays)
    assert sum(x.gate is not None for x in loops_in(graph, either)) == gates
    assert fused_loops(graph, either) == fused


def test_a_state_cannot_change_its_shape():
    with pytest.raises(Invalid, match="state changes"):
        graph_of(lambda x: loop(3, [x], lambda _, s: ([concat(s * 2, 0)], []))[0], [noise(2, 2)])


MOVES = [
    lambda a, b, on, u: tanh(a + b),
    lambda a, b, on, u: a * tanh(b),
    lambda a, b, on, u: matmul(a, u),
    lambda a, b, on, u: a + matmul(b, u),
    lambda a, b, on, u: where(on, a, b),
    lambda a, b, on, u: where(on, a, 0),
    lambda a, b, on, u: a - b.max(1, True),
    lambda a, b, on, u: a - b.sum(0, True) / 8,
    lambda a, b, on, u: concat([narrow(a, 1, 1, 4), narrow(b, 1, 0, 1)], 1),
]
picks = st.integers(0, 20)


@settings(max_examples=25)
@given(
    moves=st.lists(st.tuples(st.sampled_from(MOVES), picks, picks), min_size=3, max_size=7),
    kept=st.tuples(picks, picks),
    rows=st.sampled_from([9, 5, 1]),
)
def test_random_bodies(either, moves, kept, rows):
    def function(run, x, h, u, flags):
        def iterate(t, state):
            values = [h, item(x, t), *state]
            for move, a, b in moves:
                operands = (values[-1 - k % len(values)] for k in (a, b))
                values.append(move(*operands, column(flags, t), u))
            other, emitted = (values[-1 - k % len(values)] for k in kept)
            return [values[-1], other], [emitted]

        return run(4, [h, tanh(h)], iterate)

    checked(either, function, noise(4, rows, 5), noise(rows, 5), noise(5, 5), holes(4, rows))


@settings(max_examples=60)
@given(
    moves=st.lists(st.tuples(st.sampled_from(MOVES), picks, picks), min_size=2, max_size=6),
    kept=st.tuples(picks, picks, picks),
    length=st.integers(1, 11),
    budget=st.sampled_from([100, 600, 1200, 2500]),
)
def test_random_bodies_in_blocks(moves, kept, length, budget):
    """The passes alone: NumPy evaluates what they give."""

    def function(run, x, h, u, flags):
        def iterate(t, state):
            values = [h, state[0], item(x, t), matmul(item(x, length - 1 - t), u)]
            for move, a, b in moves:
                operands = (values[-1 - k % len(values)] for k in (a, b))
                values.append(move(*operands, column(flags, t), u))
            left, right, emitted = (values[-1 - k % len(values)] for k in kept)
            total = state[1] + matmul(left.transpose([1, 0]), right) * 0.125
            return [tanh(values[-1]), total + matmul(h.transpose([1, 0]), tanh(right))], [emitted]

        return run(length, [h, u], iterate)

    arrays = noise(length, 3, 5), noise(3, 5), noise(5, 5), holes(length, 3)
    with mock.patch.multiple(blocks, BUDGET=budget, CELL_BUDGET=budget):
        graph = optimize(graph_with(loop, function, arrays), PROFILES["gfx803"])
    assert_right(evaluate.run(graph, arrays), function, arrays)


@pytest.mark.skipif(not shutil.which("clang-19"), reason="needs clang-19")
@pytest.mark.parametrize("units", [50, 64, 128])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_no_recurrence_spills(cell, units):
    graph = Recurrent(cell, 50, 32, units, backward=True).graph()
    kernels = compile_graph(graph, PROFILES["gfx803"]).kernels
    reports = [offline.report(x, "gfx803") for x in kernels if x.name.startswith("recurrence")]
    assert [x.spills for x in reports] == [0, 0]


@pytest.mark.parametrize("symbolic", [False, True])
def test_two_directions_share_a_kernel_on_a_cpu(device_as, symbolic):
    cpu, scope = device_as("cpu16"), Scope(sizes_change=True)
    arrays = [*lstm_inputs(40, 20, 32), holes(40, 20)]
    sizes = {n: scope.symbol(n) for n in (40, 20) if symbolic}
    inputs = [
        parameter(f"x{k}", [sizes.get(n, n) for n in x.shape], x.dtype)
        for k, x in enumerate(arrays)
    ]
    last, stacks = both_ways(loop, *inputs)
    graph = Graph(tuple(x.node for x in inputs), tuple(x.node for x in (*last, *stacks)))
    assert_right(standalone.run(cpu, graph, arrays, scope), both_ways, arrays)
    kernels = [x for x in compile_graph(graph, cpu.profile).kernels if "recurrence" in x.name]
    assert len(kernels) == 2 and kernels[0].source == kernels[1].source

    sizes = tuple(x.sizes for x in kernels)
    loaded, _ = records.loads(records.dumps(sizes, scope, ()), ())
    assert str(loaded) == str(sizes) and str(sizes[0]) != str(sizes[1])
