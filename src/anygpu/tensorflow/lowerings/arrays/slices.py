"""Slices, and the ops that put slices back."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.build import is_empty
from anygpu.ir.compose import (
    dilated,
    full,
    iota,
    maximum,
    minimum,
    narrow,
    pad,
    where,
    within,
)
from anygpu.ir.dtypes import BOOL, INT64
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, greatest, least, same
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, vector
from anygpu.tensorflow.lowerings.arrays.rearranging import flipped
from anygpu.tensorflow.lowerings.arrays.variables import read
from anygpu.tensorflow.lowerings.registry import Attributes, Static, Variable, lowers, require


@lowers("Slice")
def plain_slice(x: Value, begin: Static, size: Static) -> Value:
    pairs = zip(vector(begin, x.rank), vector(size, x.rank), strict=True)
    for axis, (start, length) in enumerate(pairs):
        x = narrow(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


@dataclass(frozen=True)
class Run:
    """The positions that a strided slice takes along one axis."""

    start: Size
    step: int
    length: Size


def _run(extent: Size, begin: Size | None, end: Size | None, step: int) -> Run:
    """Python's `slice.indices`, for sizes that may be symbolic."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        return max(low, position + extent) if position < 0 else min(high, position)

    start = clamped(begin, low if step > 0 else high)
    stop = clamped(end, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    return Run(start, step, ceil_div(max(distance, 0), abs(step)))


def _runs(
    shape: Shape, begin: Static, end: Static, strides: Static, attributes: Attributes
) -> tuple[list[Run], list[Size]]:
    """One run for each axis of `shape`, and the shape of the result."""
    kinds = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    count, masks = begin.size, [attributes[f"{kind}_mask"] for kind in kinds]
    entries = list(zip(vector(begin), vector(end, count), vector(strides, count), strict=True))
    open_begin, open_end, ellipses, added, dropped = (
        {k for k in range(count) if mask >> k & 1} for mask in masks
    )
    require(masks[2] >= 0 and masks[2].bit_count() <= 1, "a slice takes at most one ellipsis")
    require(count < 32, "a slice takes at most 31 entries")
    spare = len(shape) - (count - len(ellipses | added))
    require(spare >= 0, f"too many indices for shape {list(shape)}")
    if not ellipses:
        ellipses, entries = {count}, [*entries, (0, 0, 1)]
    runs: list[Run] = []
    result: list[Size] = []
    for k, (first, last, step) in enumerate(entries):
        if k in ellipses:
            whole = shape[len(runs) : len(runs) + spare]
            runs += [Run(0, 1, extent) for extent in whole]
            result += whole
        elif k in added:
            result.append(1)
        elif k in dropped:
            extent = shape[len(runs)]
            require(step > 0 and -extent <= first < extent, f"index {first} is out of bounds")
            runs.append(Run(first + extent if first < 0 else first, 1, 1))
        else:
            require(step != 0, "a stride must not be 0")
            bounds = None if k in open_begin else first, None if k in open_end else last
            runs.append(_run(shape[len(runs)], *bounds, int(step)))
            result.append(runs[-1].length)
    return runs, result


@lowers("StridedSlice")
def strided_slice(x: Value, begin: Static, end: Static, strides: Static, **masks: int) -> Value:
    runs, shape = _runs(x.shape, begin, end, strides, masks)
    return x.view(
        [run.length for run in runs],
        lambda *at: [run.start + i * run.step for run, i in zip(runs, at, strict=True)],
    ).reshape(shape)


def _among_zeros(x: Value, runs: list[Run], shape: Shape) -> Value:
    if is_empty(x.shape):
        return full(shape, 0, x.dtype)
    backwards = [axis for axis, run in enumerate(runs) if run.step < 0]
    x, widths = flipped(x.reshape([run.length for run in runs]), backwards), []
    for axis, run in enumerate(runs):
        x = dilated(x, axis, abs(run.step))
        before = run.start + (run.length - 1) * min(run.step, 0)
        widths.append((before, shape[axis] - before - x.shape[axis]))
    return pad(x, widths)


@lowers("StridedSliceGrad")
def strided_slice_grad(
    shape: Static, begin: Static, end: Static, strides: Static, dy: Value, **masks: int
) -> Value:
    whole = full(vector(shape), 0, dy.dtype).shape
    runs, sliced = _runs(whole, begin, end, strides, masks)
    require(list(dy.shape) == sliced, f"{dy} is not the gradient of a slice of shape {sliced}")
    return _among_zeros(dy, runs, whole)


@lowers("TensorStridedSliceUpdate")
def strided_update(
    x: Value, begin: Static, end: Static, strides: Static, update: Value, **masks: int
) -> Value:
    runs, sliced = _runs(x.shape, begin, end, strides, masks)
    if is_empty(tuple(sliced)):
        return x
    while update.rank > len(sliced) and update.shape[0] == 1:
        update = update.reshape(update.shape[1:])
    update, inside = update.broadcast(sliced), full([], True, BOOL)
    for axis, run in enumerate(runs):
        if not (same(run.length, x.shape[axis]) and abs(run.step) == 1):
            distance = (iota(x.shape, axis) - run.start) * (1 if run.step > 0 else -1)
            on_step = apply("remainder", distance, abs(run.step)).equal(0)
            inside = inside & on_step & within(distance, run.length * abs(run.step))

    def source(run: Run, i: Size) -> Size:
        distance = i - run.start if run.step > 0 else run.start - i
        return least(greatest(distance, 0) // abs(run.step), run.length - 1)

    spread = update.reshape([run.length for run in runs])
    return where(inside, spread.view(x.shape, lambda *at: list(map(source, runs, at))), x)


@lowers("ResourceStridedSliceAssign")
def strided_assign(
    variable: Variable, begin: Static, end: Static, strides: Static, update: Value, **masks: int
) -> None:
    x = read(variable, dtype=update.dtype)
    variable.assign(strided_update(x, begin, end, strides, update, **masks))


def _window_starts(x: Value, starts: Value, window: Shape) -> dict[int, Value]:
    """Where a window starts on the axes that it does not fill. XLA moves it to lie within `x`."""
    require(starts.shape == (x.rank,), f"{starts} is not a position in {x}")
    result = {}
    for axis, (extent, length) in enumerate(zip(x.shape, window, strict=True)):
        require(0 <= length <= extent, f"a window of {list(window)} does not fit in {x}")
        if length != extent:
            start = narrow(starts, 0, axis, 1).cast(INT64)
            result[axis] = minimum(maximum(start, 0), extent - length)
    return result


@lowers("XlaDynamicSlice")
def dynamic_slice(x: Value, starts: Value, sizes: Static) -> Value:
    window = tuple(vector(sizes, x.rank))
    for axis, start in _window_starts(x, starts, window).items():
        x = x.take(iota([window[axis]], 0) + start, axis)
    return x


@lowers("XlaDynamicUpdateSlice")
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Value:
    window, inside = of_rank(update, x.rank).shape, full([], True, BOOL)
    moved = _window_starts(x, starts, window)
    if is_empty(window):
        return x
    for axis, start in moved.items():
        update = update.take(iota([x.shape[axis]], 0) - start, axis)
        inside = inside & within(iota(x.shape, axis) - start, window[axis])
    return where(inside, update, x)
