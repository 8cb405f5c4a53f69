"""The op table on the device, against TensorFlow's CPU kernels.

Building kernels is nearly all of the cost, so the default run puts many rows into one function.
It leaves a row that repeats an op and a type to test_lowerings.py, and to the `slow` tests here.
"""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf
from op_runs.batches import FIRST_ROWS, TYPED_ROWS, batches, check_together, has_float64, together
from op_table import BAD_ROWS, ROWS

# TensorFlow's own kernels serve these without a launch.
FREE = """AssignVariableOp BroadcastArgs BroadcastGradientArgs ConcatOffset Const EnsureShape
    ExpandDims Identity IdentityN InvertPermutation PreventGradient ReadVariableOp Reshape Shape
    ShapeN Size GuaranteeConst Squeeze StopGradient VariableShape""".split()


def eagerly(row):
    return row.run()


def in_a_function(row):
    return together([row])[0]


def stays_on_the_host(row, results):
    """TensorFlow keeps int32 work there, comparisons too."""
    compares = all(getattr(x, "dtype", None) == np.int32 for x in row.inputs)
    return all(not x.size or x.dtype == np.int32 or (compares and x.dtype == bool) for x in results)


def updates_no_rows(row):
    return row.op.startswith("ResourceSparseApply") and any(
        not x.size for x in row.inputs if isinstance(x, np.ndarray)
    )


def check_eagerly(row, gpu, plugin):
    with tf.device("/CPU:0"):
        expected = row.run()
    device = plugin.devices[int(gpu[-1])]
    before = device.launches
    with tf.device(gpu):
        row.check(row.run(), expected)
    # Strictness cannot see an op that TensorFlow itself has moved to the CPU.
    if not (row.op in FREE or stays_on_the_host(row, expected) or updates_no_rows(row)):
        assert device.launches > before


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.id)


def within_reach(rows, plugin):
    """Without float64 on the device, such rows would fall back."""
    return rows if plugin.profiles[1].fp64 else [row for row in rows if not has_float64(row)]


def in_batches(rows):
    return pytest.mark.parametrize("rows", batches(rows), ids=lambda rows: rows[0].id)


@in_batches(TYPED_ROWS)
def test_every_op_and_type_under_the_cpu_schedule(rows, plugin):
    check_together(rows, "/GPU:0")


@in_batches(FIRST_ROWS)
def test_every_op_under_a_gpu_profile(rows, plugin):
    check_together(within_reach(rows, plugin), "/GPU:1")


@pytest.mark.parametrize(
    ("number", "row"), [*enumerate(FIRST_ROWS[::20])], ids=lambda x: getattr(x, "id", x)
)
def test_some_ops_eagerly(number, row, plugin):
    check_eagerly(row, f"/GPU:{number % 2}", plugin)


@pytest.mark.slow
@in_batches(ROWS)
def test_every_row_in_a_function(rows, gpu, plugin):
    check_together(within_reach(rows, plugin), gpu)


@pytest.mark.slow
@each(ROWS)
def test_every_row_eagerly(row, gpu, plugin):
    check_eagerly(row, gpu, plugin)


@pytest.mark.parametrize("run", [eagerly, pytest.param(in_a_function, marks=pytest.mark.slow)])
@each(BAD_ROWS)
def test_bad_input_raises_what_the_cpu_raises(row, run, plugin):
    with tf.device("/CPU:0"), pytest.raises((tf.errors.OpError, ValueError)) as expected:
        run(row)
    with tf.device("/GPU:0"), pytest.raises(expected.type):
        run(row)
