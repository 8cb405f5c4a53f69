"""Reductions under every profile."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, whole

from anygpu.ir.dtypes import BFLOAT16, FLOAT16

CASES = {
    "short rows": ((1001, 7), (1,)),
    "medium rows": ((37, 301), (1,)),
    "long rows": ((3, 70_001), (1,)),
    "rows beyond the cache": ((1001, 531), (1,)),
    "all": ((301, 503), (0, 1)),
    "columns": ((45, 1031), (0,)),
    "long columns": ((5003, 19), (0,)),
    "columns beyond the cache": ((1003, 531), (0,)),
    "wide columns beyond the cache": ((2, 39, 7001), (1,)),
    "the middle": ((5, 131, 21), (1,)),
    "around the middle": ((41, 5, 1703), (0, 2)),
    "every other axis": ((67, 3, 29, 18), (0, 2)),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["concrete", "symbolic"])
@pytest.mark.parametrize("profile", ["cpu8", "cpu16", "gfx803", "minimal"])
@pytest.mark.parametrize(("shape", "axes"), CASES.values(), ids=CASES)
def test_a_sum(device_as, profile, shape, axes, symbolic):
    x = whole(*shape)
    actual = computed(device_as(profile), lambda x: x.sum(axes) * 2, x, symbolic=symbolic)
    assert_same(actual, [x.sum(axes) * 2])


@pytest.mark.parametrize("axis", [0, 1])
def test_each_function_and_kind_of_type(each_device, axis):
    def reduced(real, integer, flag):
        return [real.max(axis), real.min(axis), integer.prod(axis), flag.min(axis), flag.max(axis)]

    real, integer = whole(67, 131, low=-99, high=0), whole(67, 131, dtype=np.int64) * 2 + 1
    real[5, 130] = real[66, 0] = np.nan
    flag = whole(67, 131, low=0, high=99) > 0
    flag[7] = flag[:, 9] = False
    arrays = real, integer, flag
    assert_same(computed(each_device, reduced, *arrays), reduced(*arrays))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("profile", ["cpu16", "gfx803"])
def test_halves_add_up_in_float32(device_as, profile, dtype):
    actual = computed(device_as(profile), lambda x: x.sum(0), np.ones((8192, 3), dtype))
    assert_same(actual, [np.full(3, 8192, dtype)])


def test_a_long_sum_stays_accurate(each_device):
    x = np.full(3_000_000, 0.1, np.float32)  # added in order, these are off by 1.5%
    (total,) = computed(each_device, lambda x: x.sum(), x)
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=1e-4)
