"""Convolution and its two gradients, in any number of dimensions.

Images are [batch, *space, channels] and filters [*window, channels of a group, filters]. The
windows are a view of the padded image, so no kernel stores them. 16-bit operands are padded as they
are, and widened where they are multiplied.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.compose import dilated, matmul, narrow, pad
from anygpu.ir.graph import ConvolveNode, Node
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, hint, product, same
from anygpu.ir.value import Value

_MOST_TAPS = 49  # of a depthwise window that is written out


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
    result = matmul(_windows(x, geometry), _by_group(filters, groups))
    return result.transpose([1, 0, 2]).reshape(shape)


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


def input_gradient(dy: Value, filters: Value, geometry: Geometry) -> Value:
    """A convolution of `dy` with stride 1. With a stride s, each of the s phases of the input meets
    its own taps, and the phases are more filters."""
    rank, batch, each = geometry.rank, dy.shape[0], filters.shape[-2]
    strides, dilations, groups = geometry.strides, list(geometry.dilations), geometry.groups
    for axis, stride in enumerate(strides):
        if stride > 1:
            filters, dilations[axis] = dilated(filters, axis, dilations[axis]), 1
    window = [int(size) for size in filters.shape[:rank]]
    taps = tuple(-(-k // stride) for k, stride in zip(window, strides, strict=True))
    phases = list(map(min, window, strides))
    widths = [(0, j * p - k) for j, p, k in zip(taps, phases, window, strict=True)]
    share = filters.shape[-1] // groups

    def source(*at: Size) -> list[Size]:
        tap, (output, group), phase = at[:rank], at[rank : rank + 2], at[rank + 2 : -1]
        places = (
            (j - 1 - i) * stride + r
            for i, j, stride, r in zip(tap, taps, strides, phase, strict=True)
        )
        return [*places, at[-1], group * share + output]

    turned = pad(filters, [*widths, (0, 0), (0, 0)]).view(
        [*taps, share, groups, *phases, each], source
    )
    turned = turned.reshape([*taps, share, groups * product(phases) * each])
    first = [shift // stride for shift, stride in zip(geometry.before, strides, strict=True)]
    ends = (
        ceil_div(n + shift, stride)
        for n, shift, stride in zip(geometry.inputs, geometry.before, strides, strict=True)
    )
    coarse = tuple(end - start for end, start in zip(ends, first, strict=True))
    before = tuple((j - 1) * d - start for j, d, start in zip(taps, dilations, first, strict=True))
    inner = Geometry(geometry.outputs, coarse, taps, (1,) * rank, tuple(dilations), before, groups)
    result = convolve(dy, turned, inner).reshape([batch, *coarse, groups, *phases, each])

    gaps = [(0, stride - p) for stride, p in zip(strides, phases, strict=True)]
    result = pad(result, [*[(0, 0)] * (rank + 2), *gaps, (0, 0)])

    def interleaved(image: Size, *at: Size) -> list[Size]:
        moved = [i + shift % s for i, shift, s in zip(at, geometry.before, strides, strict=False)]
        pairs = list(zip(moved, strides, strict=True))
        return [image, *(i // s for i, s in pairs), at[-2], *(i % s for i, s in pairs), at[-1]]

    spread = result.view([batch, *geometry.inputs, groups, each], interleaved)
    return spread.reshape([batch, *geometry.inputs, groups * each])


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
