"""Vector accesses in a GPU's maps, reductions and rows, and the barriers that rows do without."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import PROFILES
from anygpu.runtime.execution import standalone


def first_kernel(function, *arrays, profile="sm86", scope=None):
    return compile_graph(graph_of(function, arrays, scope), PROFILES[profile]).kernels[0]


@pytest.mark.parametrize(
    ("dtype", "columns", "each"),
    [
        (FLOAT32, 64, 4),
        (FLOAT32, 66, 2),
        (FLOAT32, 65, 1),
        (FLOAT16, 64, 8),
        (BFLOAT16, 68, 4),
        (FLOAT64, 64, 2),
        (UINT8, 64, 8),
    ],
    ids=str,
)
def test_a_map_moves_up_to_16_bytes_at_once(device_as, dtype, columns, each):
    def function(x, row, column):
        return [x * row + column, x < row]

    arrays = [whole(*shape, dtype=dtype, low=0) for shape in ((37, columns), (columns,), (37, 1))]
    assert first_kernel(function, *arrays).sections[0].items == 37 * columns // each
    assert_same(computed(device_as("sm86"), function, *arrays), function(*arrays))


def test_only_a_gather_of_whole_rows_is_packed(device_as):
    x, places = whole(64, 64), whole(64, dtype=np.int64, low=0, high=64)
    for axis, each in ((0, 4), (1, 1)):

        def function(x, places, axis=axis):
            return [x.take(places, axis)]

        assert first_kernel(function, x, places).items == x.size // each
        assert_same(computed(device_as("sm86"), function, x, places), function(x, places))


def test_a_slice_that_is_not_aligned_is_not_packed():
    x = whole(64, 72)
    for start, each in ((4, 4), (2, 2), (1, 1)):
        kernel = first_kernel(lambda x, start=start: -compose.narrow(x, 1, start, 64), x)
        assert kernel.items == 64 * 64 // each


def test_a_symbolic_alignment_is_guarded_unless_the_size_keeps_changing(device_as):
    device, scope, arrays = device_as("sm86"), Scope(), [whole(33, 64), whole(64)]
    graph = graph_of(lambda x, y: x * y, arrays, scope)
    executable = standalone.build(device, graph, scope)
    assert "float4" in executable.program.kernels[0].source
    assert executable.sizes([33, 66]) is None
    x, y = whole(35, 100), whole(100)
    with standalone.loaded(device, graph, executable, [35, 100], [x, y]) as ready:
        ready.launch()
        assert_same(ready.results(), [x * y])
    changing = first_kernel(lambda x, y: x * y, *arrays, scope=Scope(sizes_change=True))
    assert "float4" not in changing.source


SUMS = {
    "short rows": ((301, 8), (1,)),
    "medium rows": ((37, 300), (1,)),
    "rows in stages": ((3, 70_004), (1,)),
    "around the middle": ((41, 5, 1704), (0, 2)),
    "many columns": ((3, 80_000), (0,)),
    "shared columns": ((523, 20), (0,)),
}
_SLOW = [pytest.param(x, True, marks=pytest.mark.slow) for x in ("gfx803", "gen9", "minimal")]


@pytest.mark.parametrize(("profile", "symbolic"), [("sm86", False), *_SLOW])
@pytest.mark.parametrize(("shape", "axes"), SUMS.values(), ids=SUMS)
def test_a_packed_reduction(device_as, profile, symbolic, shape, axes):
    def function(x):
        return [x.sum(axes) * 2, (x > 2).max(axes)]

    x = whole(*shape)
    assert "float4*" in first_kernel(lambda x: x.sum(axes), x, profile=profile).source
    assert_same(computed(device_as(profile), function, x, symbolic=symbolic), function(x))


def softmax(x):
    weights = compose.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("profile", [name for name, x in PROFILES.items() if x.subgroups])
def test_a_softmax_row_of_128_takes_no_barrier(profile):
    source = first_kernel(softmax, whole(4096, 128), profile=profile).source
    assert "barrier" not in source and "float4*" in source


@pytest.mark.parametrize("profile", ["gen9", "minimal"])
@pytest.mark.parametrize("shape", [(67, 64), (3, 2052)])
def test_rows_whose_lanes_read_each_others_elements(device_as, profile, shape):
    """The row is overwritten with its mirror image, which other work-items have read."""

    def mirrored(x, flip):
        shifted = x - x.max(1, keepdims=True)
        return flip(shifted) * shifted.sum(1, keepdims=True)

    x, last = whole(*shape), shape[1] - 1
    graph = graph_of(
        lambda x: mirrored(x, lambda y: y.view(shape, lambda i, j: [i, last - j])), [x]
    )
    updating = Graph(graph.parameters, (), {0: graph.outputs[0]})
    assert_same(standalone.run(device_as(profile), updating, [x]), [mirrored(x, np.fliplr)])
