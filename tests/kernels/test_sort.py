"""Sorting, searching and placing under CPU and GPU schedules."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, whole

from anygpu.ir.dtypes import FLOAT16
from anygpu.ir.library.ordering import argsort, numbered, placed, search

schedules = pytest.mark.parametrize("profile", ["cpu16", "gfx803", "minimal"])
sizes = pytest.mark.parametrize("symbolic", [False, True], ids=["concrete", "symbolic"])


def stable(x):
    return np.argsort(x, kind="stable").astype(np.int32)


@sizes
@schedules
def test_equal_keys_keep_their_order(device_as, profile, symbolic):
    arrays = [whole(*shape, low=-300, high=300) for shape in [(11, 3, 29), (5, 256), (2, 4099)]]
    actual = computed(
        device_as(profile), lambda *xs: [*map(argsort, xs)], *arrays, symbolic=symbolic
    )
    assert_same(actual, [*map(stable, arrays)])


@pytest.mark.parametrize("count", [3, 300])
def test_the_largest_few(each_device, count):
    x = whole(3, 1301, low=-99, high=99)
    actual = computed(each_device, lambda x: argsort(x, descending=True, count=count), x)
    assert_same(actual, [stable(-x)[:, :count]])


@schedules
def test_each_kind_of_type(device_as, profile):
    real = np.resize([np.nan, 0.0, -0.0, np.inf, 6e-8, -np.nan, -np.inf, -2, 2, -1e-40], 70)
    wide = np.random.default_rng(0).integers(-(2**63), 2**63, 70)
    arrays = [real.astype(np.float32), real.astype(FLOAT16), wide, wide.astype(np.int8), wide > 0]
    actual = computed(device_as(profile), lambda *xs: [*map(argsort, xs)], *arrays)
    assert_same(actual, [*map(stable, arrays)])


@sizes
@schedules
def test_a_search(device_as, profile, symbolic):
    ordered, values = np.sort(whole(3, 64, low=-20, high=20)), whole(3, 50, low=-25, high=25)

    def both(ordered, values):
        return [search(ordered, values), search(ordered, values, after_equals=True)]

    expected = [
        np.int32([np.searchsorted(*pair, side) for pair in zip(ordered, values, strict=True)])
        for side in ("left", "right")
    ]
    assert_same(computed(device_as(profile), both, ordered, values, symbolic=symbolic), expected)


def test_keeping_the_flagged_elements(each_device):
    x = whole(1001)
    kept = x[x > 0]

    def positive(x):
        total, numbers = numbered(x > 0)
        return [total, placed(x, numbers, len(kept))]

    assert_same(computed(each_device, positive, x), [np.int32(len(kept)), kept])
