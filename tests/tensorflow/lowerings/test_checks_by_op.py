"""For unusual data in any op, the lowering fails exactly where the CPU's kernel does."""

from __future__ import annotations

import collections
import re

import pytest
import tensorflow as tf
from op_runs.evaluated import lowered
from op_runs.variations import spoiled
from op_table import ROWS

from anygpu.ir.graph import Invalid
from anygpu.tensorflow.api.status import Code, StatusError

# TensorFlow's own kernel hangs or crashes on these.
FATAL = re.compile(r"\w*(Poisson|Binomial|AdjustHue|CropAndResizeGrad)\S* with (nan|inf)")
BY_OP = collections.defaultdict(list)
for _row in ROWS:
    if not _row.reference and _row.op != "Const":
        BY_OP[_row.op].append(_row)


def cpu_code(row):
    try:
        with tf.device("/CPU:0"):
            row.run()
    except tf.errors.OpError as error:
        return error.error_code
    return None


def our_code(row):
    try:
        lowered(row, only_checks=True)
    except StatusError as error:
        return error.code
    except Invalid:  # the CPU's kernel then runs, and raises
        return cpu_code(row) or Code.UNIMPLEMENTED
    return None


@pytest.mark.parametrize("number", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_lowering_fails_where_the_cpu_does(number):
    differences, failures = [], 0
    for row in (rows[number] for rows in BY_OP.values() if number < len(rows)):
        has_checks = lowered(row, only_checks=True) > 0
        for variant in (x for x in spoiled(row) if not FATAL.match(x.id)):
            expected = cpu_code(variant)
            failures += expected is not None
            if (expected or has_checks) and (actual := our_code(variant)) != expected:
                differences.append(f"{variant.id}: {actual}, but {expected} on the CPU")
    assert not differences, "\n".join(differences)
    assert failures > 100
