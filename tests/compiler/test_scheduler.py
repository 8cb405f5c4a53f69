"""Work of one form is scheduled once, and large kernels are announced as they are scheduled."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler import scheduler
from anygpu.compiler.program import compile_graph
from anygpu.ir import compose, evaluate
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import PROFILES, cpu_profile

TARGETS = {"cpu": cpu_profile(2, 16), **{x: PROFILES[x] for x in ("gfx803", "sm86")}}


def layers(x, *weights):
    """Each has a product with scratch memory, column sums, and a reduction along rows."""
    for w in weights:
        y = compose.matmul(x, w)
        y = y - y.sum(0, keepdims=True)
        x = y - y.max(-1, keepdims=True)
    return x


def layer_arrays(count):
    return [whole(1024, 256), *[whole(256, 256)] * count]


def wiring(program):
    """All of a program, with numbers for its buffers."""
    numbers = {x: k for k, x in enumerate((*program.parameters, *program.outputs))}
    return [
        (
            kernel.source,
            kernel.origins,
            [
                (numbers.setdefault(x, len(numbers)), str(x.count), x in kernel.written)
                for x in kernel.buffers
            ],
        )
        for kernel in program.kernels
    ]


class Unequal(scheduler.Form):
    def __init__(self, work):
        super().__init__(work)
        self.key = object()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_a_reused_schedule_is_what_a_new_one_would_be(target, symbolic, monkeypatch):
    def compiled():
        scope = Scope(sizes_change=True)
        graph = graph_of(layers, layer_arrays(4), scope if symbolic else None)
        return wiring(compile_graph(graph, TARGETS[target])), set(scope.guards)

    reused = compiled()
    monkeypatch.setattr(scheduler, "Form", Unequal)
    assert compiled() == reused


@pytest.mark.parametrize("target", TARGETS)
def test_more_layers_of_one_form_need_no_more_schedules(target, monkeypatch):
    calls, schedule = [], scheduler.families.schedule
    monkeypatch.setattr(scheduler.families, "schedule", lambda *x: calls.append(x) or schedule(*x))
    compile_graph(graph_of(layers, layer_arrays(3)), TARGETS[target])
    few = len(calls)
    compile_graph(graph_of(layers, layer_arrays(9)), TARGETS[target])
    assert len(calls) == 2 * few


NEARLY_ALIKE = {
    "zeros": lambda x, y: [x * 0.0, y * -0.0],
    "numbers": lambda x, y: [x + 1, y + 2],
    "functions": lambda x, y: [x + x.max(), y + y.min()],
    "one buffer or two": lambda x, y: [compose.matmul(x, x), compose.matmul(x, y)],
    "axes": lambda x, y: [x.sum(0), y.sum(1)],
}


@pytest.mark.parametrize("name", NEARLY_ALIKE)
def test_work_that_differs_in_one_detail_has_its_own_schedule(device, name):
    arrays = whole(8, 8), whole(8, 8, low=-2)
    graph = graph_of(NEARLY_ALIKE[name], arrays)
    expected = evaluate.evaluate(graph.outputs, dict(zip(graph.parameters, arrays, strict=True)))
    actual = computed(device, NEARLY_ALIKE[name], *arrays)
    assert_same(actual, expected)
    if name == "zeros":
        assert_same(map(np.signbit, actual), map(np.signbit, expected))


@pytest.mark.parametrize("target", TARGETS)
def test_each_announced_kernel_is_in_the_program(target):
    announced = []
    program = compile_graph(graph_of(layers, layer_arrays(3)), TARGETS[target], announced.append)
    assert announced and {x.source for x in announced} <= {x.source for x in program.kernels}
