"""Compositions over the order of elements: running totals, sorting, searching and selecting."""

from __future__ import annotations

import numpy as np

from anygpu.ir import build
from anygpu.ir.compose import full, iota, narrow, scatter, where
from anygpu.ir.dtypes import BOOL, FLOATS, INT64, UINT8
from anygpu.ir.symbolic.sizes import Size, greatest, product
from anygpu.ir.value import Value

_WAYS = 8  # of each step of a search, which is a pass over memory


def running(x: Value, function: str, axis: int, exclusive: bool = False) -> Value:
    """Each element combined with those before it. If `exclusive`, only those before it."""
    axis = x.axis(axis)
    totals = Value(build.scan(x.node, function, axis))
    if not exclusive:
        return totals
    shifted = totals.view(
        x.shape, lambda *at: [greatest(i - 1, 0) if k == axis else i for k, i in enumerate(at)]
    )
    return where(iota(x.shape, axis) > 0, shifted, build.neutral(function, x.dtype))


def sort_keys(x: Value) -> Value:
    """Unsigned integers in the order of the elements. NaN is the largest, and -0 equals 0."""
    if x.dtype == BOOL:
        return x.cast(UINT8)
    if x.dtype.kind == "u":
        return x
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits, sign = x.bitcast(unsigned), 1 << (8 * x.dtype.itemsize - 1)
    if x.dtype not in FLOATS:
        return bits ^ sign
    magnitude, infinity = bits & (sign - 1), int(np.array(np.inf, x.dtype).view(unsigned))
    ordered = where(bits < sign, magnitude + sign, sign - magnitude)
    return where(magnitude > infinity, 2 * sign - 1, ordered)


def argsort(x: Value, descending: bool = False, count: Size | None = None) -> Value:
    """The first `count` positions that sort the last axis. Equal elements keep their order."""
    keys = ~sort_keys(x) if descending else sort_keys(x)
    return Value(build.sort(keys.node, x.shape[-1] if count is None else count))


def take_in_rows(x: Value, positions: Value) -> Value:
    """From each row of `x`, the elements that the same row of `positions` names."""
    rows, lead = product(x.shape[:-1]), x.shape[:-1]
    starts = (iota([rows], 0) * x.shape[-1]).reshape([*lead, 1])
    return x.reshape([x.size]).take(positions.cast(INT64) + starts, 0)


def search(ordered: Value, values: Value, after_equals: bool = False) -> Value:
    """For each value, how many elements of its sorted row go before it."""
    length = ordered.shape[-1]
    found = full(values.shape, 0, build.position_type(length * _WAYS))
    step = 1
    while step * _WAYS <= length:
        step *= _WAYS
    while step and length != 0 and values.size != 0:
        passed = full(values.shape, 0, found.dtype)
        for k in range(1, _WAYS):
            probe = found + (k * step - 1)
            element = take_in_rows(ordered, probe)
            is_before = ~(values < element) if after_equals else element < values
            passed += (is_before & (probe < length)).cast(found.dtype)
        found, step = found + passed * step, step // _WAYS
    return found


def placed(values: Value, places: Value, length: Size) -> Value:
    """A vector with each value at its place. Places are distinct, or out of range."""
    column = values.reshape([values.size, 1])
    return scatter(full([length, 1], 0, values.dtype), places, column, "place").reshape([length])


def numbered(flags: Value) -> tuple[Value, Value]:
    """How many of a vector's flags are set, and each one's number among those, or -1."""
    counts = running(flags.cast(build.position_type(flags.size)), "add", 0)
    total = narrow(counts, 0, flags.size - 1, 1) if flags.size != 0 else full([1], 0, counts.dtype)
    return total.reshape([]), where(flags, counts - 1, -1)
