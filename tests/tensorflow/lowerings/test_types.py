"""Each op in every type that `anygpu ops` lists, and without elements, against the CPU."""

from __future__ import annotations

import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf
from op_runs.batches import FIRST_ROWS, batches, check_together
from op_runs.evaluated import check_lowered
from op_runs.variations import accepted, emptied, in_types

from anygpu.tensorflow.diagnostics import coverage

# Where the CPU's result is no reference for the varied row.
LEFT_OUT = re.compile(
    r"""(InplaceAdd|DepthwiseConv2dNativeBackpropFilter|TanhGrad|SoftplusGrad)-1-b?float16  # rounds
    | Einsum-3-bfloat16  # it rounds every partial sum, so NumPy is the reference below
    | (CTCLoss|ResizeBi\w+Grad|CropAndResizeGradImage)-1-float64  # it works partly in float32
    | Erf-1-float64 | Unique-1-b?float16  # on special values it differs from its own float32
    | (\w+Bound|MaxPoolGradGrad\w*)-1-u?int\d+  # as integers, the row's inputs do not fit together
    | (I?RFFT3D|DepthwiseConv2dNativeBackpropFilter)-1-empty  # it leaves the result unwritten
    | (Dilation2D\w*|UniqueV2)-1-empty | ResourceScatterNdSub-1-bool  # these fall back""",
    re.VERBOSE,
)
GROUPS = [FIRST_ROWS[k : k + 12] for k in range(0, len(FIRST_ROWS), 12)]
groups = pytest.mark.parametrize("rows", GROUPS, ids=lambda rows: rows[0].op)


@pytest.fixture(scope="module")
def varied(plugin):
    types = coverage.supported()

    def of(row):
        others = (*in_types(row, types.get(row.op, ())), *emptied(row))
        return [x for x in others if not LEFT_OUT.fullmatch(x.id)]

    return of


def check_on_the_device(rows, gpu):
    for batch in batches([row for row, _ in accepted(rows)]):
        check_together(batch, gpu)


def test_a_sample_on_the_device(varied, gpu):
    choices = filter(None, map(varied, FIRST_ROWS[int(gpu[-1]) :: 16]))
    check_on_the_device([others[k % len(others)] for k, others in enumerate(choices)], gpu)


def test_einsum_in_bfloat16_rounds_once(gpu):
    random, bfloat16 = np.random.default_rng(0), tf.bfloat16.as_numpy_dtype
    # Sums of these products are exact in float32, and too long for a bfloat16.
    a, b = (random.integers(-99, 99, x).astype(bfloat16) for x in [(2, 3, 5), (5, 4, 19)])
    with tf.device(gpu):
        actual = tf.einsum("abc,cde->abde", a, b).numpy()
    exact = np.einsum("abc,cde->abde", a.astype("float32"), b.astype("float32"))
    np.testing.assert_array_equal(actual, exact.astype(bfloat16), strict=True)


@pytest.mark.slow
@groups
def test_every_type_in_the_evaluator(rows, varied):
    with tf.device("/CPU:0"):
        for row, expected in accepted(x for own in rows for x in varied(own)):
            with contextlib.suppress(pytest.skip.Exception):  # routines need a device
                check_lowered(row, expected, symbolic=False)


@pytest.mark.slow
@groups
def test_every_type_on_the_device(rows, varied, gpu):
    check_on_the_device([x for row in rows for x in varied(row)], gpu)
