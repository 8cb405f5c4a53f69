"""Convolution and its two gradients, in any number of dimensions.

Images are [batch, *space, channels] and filters [*window, channels of a group, filters]. The
windows are a view of the padded image, so no kernel stores them. 16-bit operands are padded as they
are, and widened where they are multiplied.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.ir.compose import dilated, from_position, matmul, narrow, pad, where
from anygpu.ir.dtypes import HALVES, INT64
from anygpu.ir.graph import ConvolveNode, Node
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, greatest, hint, least, product, same
from anygpu.ir.value import Value

_MOST_TAPS = 49  # of a depthwise window that is written out
_FEWEST_COLUMNS = 32  # that fill a product's tile
_FEW_FILTERS = 8  # that leave half of a vector idle
_WORTH_A_LAUNCH = 1 << 23  # multiply-adds


@dataclass(frozen=True)
class Geometry:
    """Each tuple has an entry for each dimension of space."""

    inputs: Shape
    outputs: Shape
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape  # the padding in front
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.window)

    @property
    def reach(self) -> Shape:
        """How much of the padded input the windows cover."""
        sizes = zip(self.outputs, self.strides, self.window, self.dilations, strict=True)
        return tuple((n - 1) * stride + (k - 1) * dilation + 1 for n, stride, k, dilation in sizes)

    def positions(self, outputs: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
        terms = zip(outputs, self.strides, taps, self.dilations, strict=True)
        return [i * stride + tap * dilation for i, stride, tap, dilation in terms]


def _framed(x: Value, before: Sequence[Size], space: Sequence[Size]) -> Value:
    """`x` moved by `before` along the axes that follow its first, then cut or padded to `space`."""
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis, (shift, size) in enumerate(zip(before, space, strict=True), 1):
        start = min(max(-shift, 0), x.shape[axis])
        front = min(max(shift, 0), size)
        x = narrow(x, axis, start, min(x.shape[axis] - start, size - front))
        widths[axis] = (front, size - front - x.shape[axis])
    return pad(x, widths)


def _windows(x: Value, geometry: Geometry) -> Value:
    """[group, batch * outputs, window * channels of a group]"""
    padded, rank = _framed(x, geometry.before, geometry.reach), geometry.rank
    batch, groups, each = x.shape[0], geometry.groups, x.shape[-1] // geometry.groups

    def source(group: Size, image: Size, *at: Size) -> list[Size]:
        return [image, *geometry.positions(at[:rank], at[rank:-1]), group * each + at[-1]]

    windows = padded.view([groups, batch, *geometry.outputs, *geometry.window, each], source)
    return windows.reshape(
        [groups, batch * product(geometry.outputs), product(geometry.window) * each]
    )


def _by_group(x: Value, groups: int) -> Value:
    """[group, all but the last axis, the group's share of the last axis]"""
    return x.reshape([product(x.shape[:-1]), groups, x.shape[-1] // groups]).transpose([1, 0, 2])


def convolve(x: Value, filters: Value, geometry: Geometry) -> Value:
    shape, groups = [x.shape[0], *geometry.outputs, filters.shape[-1]], geometry.groups
    if groups > 1 and same(filters.shape[-2], 1) and product(geometry.window) <= _MOST_TAPS:
        return _depthwise(x, filters, geometry).reshape(shape).cast(x.dtype)
    if _taps_become_filters(x, filters.shape[-1], geometry):
        return _by_columns(x, filters, geometry)
    result = matmul(_windows(x, geometry), _by_group(filters, groups))
    return result.transpose([1, 0, 2]).reshape(shape)


def _taps_become_filters(x: Value, count: Size, geometry: Geometry) -> bool:
    """A few filters, as in a layer that gives an image, leave most of a product's tile idle. The
    taps of the last axis can fill it. A 16-bit product would round each tap's sum."""
    taps, depth = geometry.window[-1], product(geometry.window[:-1]) * x.shape[-1]
    return (
        isinstance(count, int)
        and count <= _FEW_FILTERS
        and geometry.groups == geometry.strides[-1] == 1
        and x.dtype not in HALVES
        and taps > 1
        and taps * count <= min(_FEWEST_COLUMNS, hint(depth) // 2)
        and 2 * hint(geometry.reach[-1]) <= 3 * hint(geometry.outputs[-1])
        and hint(x.shape[0] * product(geometry.outputs) * depth) * taps * count >= _WORTH_A_LAUNCH
    )


def _column_windows(x: Value, geometry: Geometry) -> Value:
    """[1, batch * outputs, window * channels] for windows one tap wide, on all padded columns."""
    outputs, window = (*geometry.outputs[:-1], geometry.reach[-1]), (*geometry.window[:-1], 1)
    return _windows(x, replace(geometry, outputs=outputs, window=window))


def _taps_swapped(filters: Value) -> Value:
    """The last axis of the window and the channels change places."""
    *rest, taps, channels, count = range(filters.rank)
    return filters.transpose([*rest, channels, taps, count])


def _by_columns(x: Value, filters: Value, geometry: Geometry) -> Value:
    """Each column of the filters meets each column of the image, and a map adds those up."""
    taps, count, dilation = geometry.window[-1], filters.shape[-1], geometry.dilations[-1]
    used, rows = taps * int(count), [x.shape[0], *geometry.outputs[:-1]]
    stored = 1 << (used - 1).bit_length()  # whole vectors
    matrix = _taps_swapped(filters).reshape([filters.size // used, used])
    sums = matmul(_column_windows(x, geometry), pad(matrix, [(0, 0), (0, stored - used)]))
    sums = sums.reshape([*rows, geometry.reach[-1], stored])

    def term(tap: int) -> Value:
        return sums.view(
            [*rows, geometry.outputs[-1], count],
            lambda *at: [*at[:-2], at[-2] + tap * dilation, tap * count + at[-1]],
        )

    return functools.reduce(operator.add, map(term, range(taps)))


def _filter_gradient_by_columns(x: Value, dy: Value, geometry: Geometry) -> Value:
    """The transpose of `_by_columns`: `dy` is moved once for each tap."""
    taps, count, dilation = geometry.window[-1], dy.shape[-1], geometry.dilations[-1]
    margin, columns = (taps - 1) * dilation, [*dy.shape[:-2], geometry.reach[-1]]
    padded = pad(dy, [*[(0, 0)] * geometry.rank, (margin, margin), (0, 0)])
    moved = padded.view(
        [*columns, taps, count], lambda *at: [*at[:-3], at[-3] + margin - at[-2] * dilation, at[-1]]
    )
    windows = _column_windows(x, geometry).transpose([0, 2, 1])
    sums = matmul(windows, moved.reshape([product(columns), taps * count]))
    return _taps_swapped(sums.reshape([*geometry.window[:-1], x.shape[-1], taps, count]))


def _depthwise(x: Value, filters: Value, geometry: Geometry) -> Value:
    """A sum of shifted images: a map, so its neighbours fuse with it."""
    padded, channels = _framed(x, geometry.before, geometry.reach), x.shape[-1]
    each = filters.shape[-1] // channels
    shape = [x.shape[0], *geometry.outputs, channels, each]

    def term(tap: tuple[int, ...]) -> Value:
        shifted = padded.view(
            shape, lambda image, *at: [image, *geometry.positions(at[:-2], tap), at[-2]]
        )
        weights = filters.view(shape, lambda *at: [*tap, 0, at[-2] * each + at[-1]])
        return shifted.widened() * weights.widened()

    return functools.reduce(
        operator.add, map(term, itertools.product(*map(range, geometry.window)))
    )


def filter_gradient(x: Value, dy: Value, geometry: Geometry) -> Value:
    rank, groups = geometry.rank, geometry.groups
    shape = [*geometry.window, x.shape[-1] // groups, dy.shape[-1]]
    if _taps_become_filters(x, dy.shape[-1], geometry):
        return _filter_gradient_by_columns(x, dy, geometry)
    if groups == 1 or not same(shape[-2], 1):
        sums = matmul(_windows(x, geometry).transpose([0, 2, 1]), _by_group(dy, groups))
        return sums.transpose([1, 0, 2]).reshape(shape)
    # Depthwise. Summing a few lines at a time lets all the taps find them in the cache.
    padded, each = _framed(x, geometry.before, geometry.reach), dy.shape[-1] // groups
    every = [*dy.shape[:-1], *geometry.window, groups, each]
    shifted = padded.view(
        every, lambda image, *at: [image, *geometry.positions(at[:rank], at[rank:-2]), at[-2]]
    )
    slopes = dy.view(every, lambda *at: [*at[: rank + 1], at[-2] * each + at[-1]])
    terms = shifted.widened() * slopes.widened()
    kept = rank if hint(geometry.outputs[-1]) >= 4 * product(geometry.window) else 1
    return terms.sum(range(kept, rank + 1)).sum(range(kept)).reshape(shape).cast(x.dtype)


class _Phases(NamedTuple):
    """Those of one axis that share a product."""

    first: int
    number: int
    taps: int  # of each, the zeros that fill them up included


def _phase_groups(dy: Value, filters: Value, geometry: Geometry) -> list[list[_Phases]]:
    """For each axis. Where the stride does not divide the window, the later phases have a tap
    less. They get a product of their own, while that leaves it wide and large enough."""
    axes = [(int(k), s) for k, s in zip(filters.shape, geometry.strides, strict=False)]
    found = [[_Phases(0, min(k, stride), -(-k // stride))] for k, stride in axes]
    columns = hint(filters.shape[-2]) * math.prod(x.number for (x,) in found)
    volume = hint(dy.size) * columns * math.prod(x.taps for (x,) in found)
    for axis, (k, stride) in enumerate(axes):
        (whole,), full = found[axis], k % stride
        if k > stride and full:
            columns = columns // stride * min(full, stride - full)
            saved = volume * (stride - full) // (stride * whole.taps)
            if columns < _FEWEST_COLUMNS or saved < _WORTH_A_LAUNCH:
                break
            found[axis] = [
                whole._replace(number=full),
                _Phases(full, stride - full, whole.taps - 1),
            ]
            volume = (volume - saved) // 2
    return found


def _turned(filters: Value, phases: Sequence[_Phases], geometry: Geometry) -> Value:
    """The flipped filters of these phases, side by side."""
    rank, groups, each = geometry.rank, geometry.groups, filters.shape[-2]
    share, axes = filters.shape[-1] // groups, list(zip(phases, geometry.strides, strict=True))
    reaches = ((x.taps - 1) * stride + x.first + x.number for x, stride in axes)
    widths = [(0, max(n - int(k), 0)) for n, k in zip(reaches, filters.shape, strict=False)]
    taps, numbers = [x.taps for x in phases], [x.number for x in phases]

    def source(*at: Size) -> list[Size]:
        tap, (output, group), phase = at[:rank], at[rank : rank + 2], at[rank + 2 : -1]
        places = (
            (x.taps - 1 - i) * stride + x.first + r
            for (x, stride), i, r in zip(axes, tap, phase, strict=True)
        )
        return [*places, at[-1], group * share + output]

    padded = pad(filters, [*widths, (0, 0), (0, 0)])
    turned = padded.view([*taps, share, groups, *numbers, each], source)
    return turned.reshape([*taps, share, groups * product(numbers) * each])


def _span(phases: _Phases, axis: int, geometry: Geometry) -> tuple[int, int] | None:
    """The first of the input's strides that holds one of these phases, and how many do. The padding
    can take them from the first and the last, which is much of a small image."""
    size, before, stride = geometry.inputs[axis], geometry.before[axis], geometry.strides[axis]
    if not (isinstance(size, int) and isinstance(before, int)):
        return None
    start = int(before % stride >= phases.first + phases.number)
    stop = -(-(size + before % stride - phases.first) // stride)
    return (start, stop - start) if stop > start else None


def _clamped(position: Size, count: Size) -> Size:
    return 0 if same(count, 1) else least(greatest(position, 0), count - 1)


def input_gradient(dy: Value, filters: Value, geometry: Geometry) -> Value:
    """Convolutions of `dy` with stride 1. With a stride s, each of the s phases of the input meets
    its own taps, and the phases are more filters."""
    rank, batch, each = geometry.rank, dy.shape[0], filters.shape[-2]
    strides, dilations, groups = geometry.strides, list(geometry.dilations), geometry.groups
    for axis, stride in enumerate(strides):
        if stride > 1:
            filters, dilations[axis] = dilated(filters, axis, dilations[axis]), 1
    grouped = _phase_groups(dy, filters, geometry)
    taps = tuple(listed[0].taps for listed in grouped)
    first = [shift // stride for shift, stride in zip(geometry.before, strides, strict=True)]
    ends = (
        ceil_div(n + shift, stride)
        for n, shift, stride in zip(geometry.inputs, geometry.before, strides, strict=True)
    )
    coarse = tuple(end - start for end, start in zip(ends, first, strict=True))
    before = tuple((j - 1) * d - start for j, d, start in zip(taps, dilations, first, strict=True))
    inner = Geometry(geometry.outputs, coarse, taps, (1,) * rank, tuple(dilations), before, groups)
    padded, shape = _framed(dy, before, inner.reach), [batch, *geometry.inputs, groups, each]

    def moved(axis: int, *at: Size) -> Size:
        return at[1 + axis] + geometry.before[axis] % strides[axis]

    def spread(phases: Sequence[_Phases]) -> Value:
        """Right at the places of these phases."""
        window, numbers = tuple(x.taps for x in phases), [x.number for x in phases]
        spans = (_span(x, k, geometry) or (0, coarse[k]) for k, x in enumerate(phases))
        skipped, counts = zip(*spans, strict=True)
        shifts = tuple(window[k] - taps[k] - skipped[k] for k in range(rank))
        own = replace(inner, inputs=inner.reach, outputs=counts, window=window, before=shifts)
        result = convolve(padded, _turned(filters, phases, geometry), own)

        def interleaved(*at: Size) -> list[Size]:
            places = (moved(k, *at) // s for k, s in enumerate(strides))
            rows = (
                i if same(counts[k], coarse[k]) else _clamped(i - skipped[k], counts[k])
                for k, i in enumerate(places)
            )
            nearest = (
                _clamped(moved(k, *at) % strides[k] - x.first, x.number)
                for k, x in enumerate(phases)
            )
            return [at[0], *rows, at[-2], *nearest, at[-1]]

        return result.reshape([batch, *counts, groups, *numbers, each]).view(shape, interleaved)

    def chosen(phases: Sequence[_Phases]) -> Value:
        """Among the groups of the axes that follow these. A phase without taps gets zeros."""
        if (axis := len(phases)) == rank:
            return spread(phases)
        early, *late = grouped[axis]
        if early.number == strides[axis]:
            return chosen([*phases, early])
        phase = from_position(shape, lambda *at: moved(axis, *at) % strides[axis], INT64)
        otherwise = chosen([*phases, *late]) if late else 0
        return where(phase < early.number, chosen([*phases, early]), otherwise)

    return chosen([]).reshape([batch, *geometry.inputs, groups * each])


class Method(NamedTuple):
    """They take (x, filters), (dy, filters) and (x, dy), and give the operands' type."""

    convolve: Callable[[Value, Value, Geometry], Value]
    input_gradient: Callable[[Value, Value, Geometry], Value]
    filter_gradient: Callable[[Value, Value, Geometry], Value]


DIRECT = Method(convolve, input_gradient, filter_gradient)


def geometry_of(node: ConvolveNode) -> tuple[Shape, Shape, Geometry]:
    """The shapes of the convolution's input and output, and its geometry."""
    (first, second), own = (x.shape for x in node.operands), node.shape
    x, y = {"convolve": (first, own), "input_gradient": (own, first)}.get(
        node.kind, (first, second)
    )
    return x, y, Geometry(x[1:3], y[1:3], (3, 3), (1, 1), (1, 1), node.before)


def written_out(node: ConvolveNode, method: Method) -> Node:
    result: Value = getattr(method, node.kind)(*map(Value, node.operands), geometry_of(node)[2])
    return result.node
