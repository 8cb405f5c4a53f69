"""The scatter family's schedules against NumPy's unbuffered `ufunc.at`."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.analysis import offline
from anygpu.analysis.errors import AnalysisError
from anygpu.compiler.program import compile_graph
from anygpu.ir.compose import scatter
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope, hint
from anygpu.kernels.profile import PROFILES
from anygpu.runtime.execution import standalone


@pytest.fixture(params=["cpu8", "gfx803"])
def either_device(request, device_as):
    return device_as(request.param)


def case(rows, columns, updates, dtype=np.float32):
    """Half of the updates go to one row, as padding's do, and some go to none."""
    random = np.random.default_rng([rows, updates])
    indices = np.where(random.random(updates) < 0.5, 0, random.integers(-2, rows + 2, updates))
    indices[1::97], indices[2::97] = 2**32, -(2**32)  # these are 0 if cut to 32 bits
    values = whole(updates, columns, dtype=dtype, low=-2)
    return whole(rows, columns, dtype=dtype), indices, values


def expected(table, indices, values, function="add"):
    result, valid = table.copy(), (indices >= 0) & (indices < len(table))
    if function == "replace":
        for index, row in zip(indices[valid], values[valid], strict=True):
            result[index] = row
    else:
        getattr(np, function).at(result, indices[valid], values[valid])
    return result


def added(table, indices, values):
    return scatter(table, indices, values, "add")


def test_every_profile_adds(each_device):
    arrays = case(50, 77, 2500)
    assert_same(computed(each_device, added, *arrays), [expected(*arrays)])


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 40, 300), (300, 1, 129), (9, 3, 1)])
def test_sizes_of_one(either_device, sizes):
    arrays = case(*sizes)
    assert_same(computed(either_device, added, *arrays), [expected(*arrays)])


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        ("multiply", np.int32),
        ("minimum", np.float64),
        ("maximum", np.int8),
        ("maximum", np.bool_),
        ("replace", np.float16),
        ("replace", np.bool_),
    ],
)
def test_each_function(either_device, function, dtype):
    arrays = case(200, 19, 600, dtype)
    actual = computed(either_device, lambda *xs: scatter(*xs, function), *arrays)
    assert_same(actual, [expected(*arrays, function)])


def test_operands_are_computed_on_the_way(either_device):
    table, indices, values = case(40, 33, 400)

    def function(table, indices, values):
        return added(table * 2, indices - 1, values.transpose([1, 0]) + 1) - 1

    actual = computed(either_device, function, table, indices, values.T.copy())
    assert_same(actual, [expected(table * 2, indices - 1, values + 1) - 1])


def test_one_program_serves_all_sizes(either_device):
    scope = Scope()
    graph = graph_of(added, case(1000, 64, 25000), scope)
    executable = standalone.build(either_device, graph, scope)
    for sizes in [(2, 2, 2), (7, 130, 128), (100000, 5, 2049), (3, 17, 140000)]:
        arrays = case(*sizes)
        with standalone.loaded(either_device, graph, executable, sizes, arrays) as ready:
            ready.launch()
            assert_same(ready.results(), [expected(*arrays)])


def updating(function, arrays):
    graph = graph_of(function, arrays)
    return Graph(graph.parameters, (), {0: graph.outputs[0]})


def test_a_variable_costs_only_its_updates_on_a_cpu(device):
    arrays = case(100000, 16, 10)
    kernels = compile_graph(updating(added, arrays), device.profile).kernels
    assert sum(kernel.effort for kernel in kernels) < len(arrays[0])


def test_a_variable_is_updated(either_device):
    arrays = case(300, 20, 300)
    assert_same(standalone.run(either_device, updating(added, arrays), arrays), [expected(*arrays)])


def test_updates_may_read_their_variable(either_device):
    table, indices, values = arrays = case(300, 20, 300)
    graph = updating(lambda x, indices, values: added(x, indices, x + values), arrays)
    actual = standalone.run(either_device, graph, arrays)
    assert_same(actual, [expected(table, indices, table + values)])


def test_sums_repeat_bit_for_bit(either_device):
    table, indices, values = case(30, 16, 5000)
    values = np.random.default_rng(0).standard_normal(values.shape, np.float32)
    first, second = (computed(either_device, added, table, indices, values) for _ in range(2))
    assert_same(first, second)
    np.testing.assert_allclose(first[0], expected(table.astype(float), indices, values), atol=1e-3)


def gpu_kernels(*sizes):
    graph = graph_of(added, case(*sizes), Scope())
    return compile_graph(graph, PROFILES["gfx803"]).kernels


def test_gpu_work_does_not_grow_as_rows_times_updates():
    effort = sum(hint(kernel.effort) for kernel in gpu_kernels(100000, 64, 25000))
    assert effort < 32 * (100000 + 25000) * 64


def test_gpu_kernels_do_not_spill():
    try:
        reports = [offline.report(kernel, "gfx803") for kernel in gpu_kernels(1000, 64, 25000)]
    except AnalysisError as error:
        if "this needs clang" not in str(error):
            raise
        pytest.skip(str(error))
    assert [report.spills for report in reports] == [0] * len(reports)
