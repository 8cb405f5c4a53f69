"""Running totals under CPU and GPU schedules."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.ir.compose import full
from anygpu.ir.dtypes import FLOAT16, INT32
from anygpu.ir.graph import Op
from anygpu.ir.library.ordering import running

CASES = {
    "short rows": ((301, 7), 1),
    "medium rows": ((13, 301), 1),
    "rows in parts": ((3, 9001), 1),
    "columns": ((45, 531), 0),
    "columns in parts": ((2, 8300, 3), 1),
}
schedules = pytest.mark.parametrize("profile", ["cpu16", "gfx803", "minimal"])


@pytest.mark.parametrize("symbolic", [False, True], ids=["concrete", "symbolic"])
@schedules
def test_running_sums(device_as, profile, symbolic):
    arrays, axes = [whole(*shape) for shape, _ in CASES.values()], [x[1] for x in CASES.values()]

    def sums(*xs):
        return [running(x * 2, "add", axis) for x, axis in zip(xs, axes, strict=True)]

    expected = [np.cumsum(x * 2, axis) for x, axis in zip(arrays, axes, strict=True)]
    assert_same(computed(device_as(profile), sums, *arrays, symbolic=symbolic), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_each_function(each_device, axis):
    real, odd = whole(37, 131, low=-9, high=9), whole(37, 131, dtype=np.int64) * 2 + 1
    real[:2, :2], real[5, 100], real[30, 7] = -np.inf, np.nan, np.inf

    def scans(real, odd):
        return [
            running(real, "logaddexp", axis),
            running(real, "maximum", axis),
            running(odd, "multiply", axis),
            running(odd, "add", axis, exclusive=True),
        ]

    logs, *exact = computed(each_device, scans, real, odd)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(logs, np.logaddexp.accumulate(real, axis), 1e-5, 1e-5)
    expected = np.maximum.accumulate(real, axis), odd.cumprod(axis), odd.cumsum(axis) - odd
    assert_same(exact, expected)


@schedules
def test_halves_add_up_in_float32(device_as, profile):
    actual = computed(device_as(profile), lambda x: running(x, "add", 0), np.ones(4096, FLOAT16))
    assert_same(actual, [np.arange(1, 4097).astype(FLOAT16)])


def test_sums_of_a_constant_are_index_arithmetic(device):
    def masked(x):
        rows, columns = (running(full(x.shape, 1, INT32), "add", axis) for axis in range(2))
        return x * (rows >= columns).cast(x.dtype)

    x = whole(5, 7)
    assert all(node.op is not Op.SCAN for node in graph_of(masked, [x]).nodes())
    assert_same(computed(device, masked, x, symbolic=True), [np.tril(x)])
