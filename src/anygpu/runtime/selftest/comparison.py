"""Comparing a result with the expected one."""

from __future__ import annotations

import numpy as np

from anygpu.ir.dtypes import FLOATS, Array


def differing(actual: Array, expected: Array, tolerance: float = 0) -> Array:
    """Which elements do. The tolerance is a share of the largest expected element."""
    wrong = actual != expected
    if expected.dtype in FLOATS:
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(got, wanted, 0, tolerance * scale, equal_nan=True)
    return np.asarray(wrong)


def difference(actual: Array, expected: Array, tolerance: float = 0) -> str:
    """In words; empty if there is none."""
    if not (wrong := differing(actual, expected, tolerance)).any():
        return ""
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{wrong.sum()} of {wrong.size} elements are wrong, "
        f"such as {list(first)}: {actual[first]} instead of {expected[first]}"
    )
