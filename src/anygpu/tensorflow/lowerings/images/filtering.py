"""Resizing with wider filters: bicubic, area, and the kernels of ScaleAndTranslate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from anygpu.ir.compose import full, iota, item, maximum, minimum, narrow, scatter, where, within
from anygpu.ir.dtypes import FLOAT32, INT32
from anygpu.ir.symbolic.sizes import Size, ceil_div, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, vector
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.images.resizing import Stretch, stretches_of
from anygpu.tensorflow.lowerings.registry import Attributes, Shaped, Static, lowers, require

_MOST_UNROLLED = 8  # taps; more become the axis of a reduction
_CUBIC_STEPS = 1024  # the CPU takes its weights from a table with this many for each pixel
_LEAST_TOTAL = 1000 * 2.0**-126  # of the weights that the CPU normalises


@dataclass(frozen=True)
class _Filter:
    """Along one axis, each new position is a weighted sum. Both tables are [new, taps]."""

    axis: int
    old: Size
    sources: Value
    weights: Value

    def _weighed(self, terms: Value, weights: Value) -> Value:
        """A pixel with no weight adds nothing, even if it is not finite."""
        weights = weights.reshape([*weights.shape, *[1] * (3 - self.axis)])
        return where(weights.equal(0), 0, terms * weights)

    def of(self, x: Value) -> Value:
        new, taps = self.sources.shape
        if not isinstance(taps, int) or taps > _MOST_UNROLLED:
            return self._weighed(x.take(self.sources, self.axis), self.weights).sum(self.axis + 1)

        def term(tap: int) -> Value:
            at, weights = (
                narrow(t, 1, tap, 1).reshape([new]) for t in (self.sources, self.weights)
            )
            return self._weighed(x.take(at, self.axis), weights)

        return reduce(operator.add, map(term, range(taps)))

    def gradient(self, dy: Value) -> Value:
        before, after = dy.shape[: self.axis], dy.shape[self.axis + 1 :]
        terms = self._weighed(dy.reshape([*before, dy.shape[self.axis], 1, *after]), self.weights)
        count, outer, inner = self.sources.size, product(before), product(after)
        rows = terms.reshape([outer, count, inner]).transpose([1, 0, 2])
        totals = scatter(
            full([self.old, outer * inner], 0, dy.dtype),
            minimum(maximum(self.sources, 0), self.old - 1).reshape([count]),
            rows.reshape([count, outer * inner]),
            "add",
        )
        moved = totals.reshape([self.old, outer, inner]).transpose([1, 0, 2])
        return moved.reshape([*before, self.old, *after])


def _normalised(weights: Value) -> Value:
    total = weights.sum(1, keepdims=True)
    return where(abs(total) >= _LEAST_TOTAL, weights * (1 / total), 0)


def _cubic(distance: Value, b: float, c: float) -> Value:
    """The family of Mitchell and Netravali."""

    def polynomial(*sixfold: float) -> Value:
        first, *others = (x / 6 for x in sixfold)
        return reduce(lambda total, x: total * distance + x, others, full([], first, FLOAT32))

    near = polynomial(12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b)
    far = polynomial(-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c)
    return where(distance < 1, near, where(distance < 2, far, 0))


def _bicubic(stretch: Stretch) -> _Filter:
    source = stretch.scaled(iota([stretch.new, 1], 0)) - 0.5 * stretch.centres
    below, offsets = apply("floor", source), iota([4], 0, INT32) - 1
    fraction = apply("rint", (source - below) * _CUBIC_STEPS) * (1 / _CUBIC_STEPS)
    sources, distance = below.cast(INT32) + offsets, abs(fraction - offsets.cast(FLOAT32))
    if stretch.centres:
        weights = _normalised(where(within(sources, stretch.old), _cubic(distance, 0, 0.5), 0))
    else:  # pixels past the edge repeat it
        weights = _cubic(distance, 0, 0.75)
    return _Filter(stretch.axis, stretch.old, sources, weights)


@lowers("ResizeBicubic")
def bicubic(x: Value, size: Static, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    for stretch in reversed(stretches_of(x, vector(size, 2), align_corners, half_pixel_centers)):
        x = _bicubic(stretch).of(x.cast(FLOAT32))
    return x


def _require_gradient_of(x: Value, dy: Value) -> None:
    ends = [(y.shape[0], y.shape[3]) for y in (of_rank(x, 4), of_rank(dy, 4))]
    require(ends[0] == ends[1], f"{dy} does not fit {x}")


@lowers("ResizeBicubicGrad")
def bicubic_grad(dy: Value, x: Shaped, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    _require_gradient_of(x, dy)
    for stretch in stretches_of(x, list(dy.shape[1:3]), align_corners, half_pixel_centers):
        dy = _bicubic(stretch).gradient(dy)
    return dy.cast(x.dtype)


@lowers("ResizeArea")
def area(x: Value, size: Static, *, align_corners: bool) -> Value:
    for stretch in reversed(stretches_of(x, vector(size, 2), align_corners, False)):
        start, end = (stretch.scaled(iota([stretch.new, 1], 0) + k) for k in range(2))
        taps = ceil_div(*stretch.ratio) + 2  # one for each end, with its rounding
        sources = start.cast(INT32) + iota([taps], 0, INT32)
        left, scale = sources.cast(FLOAT32), stretch.scaled(full([], 1, INT32))
        is_inside = (left < start) & (left + 1 > end)
        covered = where(is_inside, scale, maximum(minimum(left + 1, end) - maximum(left, start), 0))
        x = _Filter(stretch.axis, stretch.old, sources, covered / scale).of(x.cast(FLOAT32))
    return x


def _lanczos(distance: Value, radius: int) -> Value:
    angle = math.pi * distance
    wave = radius * apply("sin", angle) * apply("sin", angle / radius) / (angle * angle)
    return where(distance > radius, 0, where(distance <= 1e-3, 1, wave))


# Each with its radius.
_KERNELS: dict[str, tuple[float, Callable[[Value], Value]]] = {
    **{f"lanczos{k}": (k, partial(_lanczos, radius=k)) for k in (1, 3, 5)},
    "gaussian": (1.5, lambda x: where(x < 1.5, apply("exp", -2 * x * x), 0)),
    "box": (1, lambda x: where(x.equal(0.5), 0.5, (x < 0.5).cast(FLOAT32))),
    "triangle": (1, lambda x: maximum(1 - x, 0)),
    "keyscubic": (2, partial(_cubic, b=0, c=0.5)),
    "mitchellcubic": (2, partial(_cubic, b=1 / 3, c=1 / 3)),
}


def _has_known_kernel(attributes: Attributes) -> bool:
    return attributes["kernel_type"].lower() in _KERNELS


def _with_filters(
    x: Value,
    size: list[Size],
    scale: Value,
    shift: Value,
    attributes: Attributes,
    fill: Callable[[_Filter, _Filter], Value],
) -> list[Value]:
    """The scale is data, and with `antialias` it decides how many pixels a filter covers."""
    stretches_of(x, size, False, False)
    require_shape("scale", scale, (2,))
    require_shape("translation", shift, (2,))
    radius, kernel = _KERNELS[attributes["kernel_type"].lower()]
    step = 1 / scale
    spread = maximum(step, 1) if attributes["antialias"] else full([2], 1, FLOAT32)
    reach = radius * spread

    def filter_along(k: int, taps: Size) -> _Filter:
        old, own = x.shape[k + 1], item(step, k)
        centre = (iota([size[k], 1], 0, FLOAT32) + 0.5) * own - own * item(shift, k)
        first = minimum(maximum(apply("ceil", centre - item(reach, k) - 0.5), 0), old - 1)
        sources = first.cast(INT32) + iota([taps], 0, INT32)
        distance = abs((sources.cast(FLOAT32) + 0.5 - centre) * (1 / item(spread, k)))
        counts = (sources < old) & (centre >= 0) & (centre <= old)
        return _Filter(k + 1, old, sources, _normalised(where(counts, kernel(distance), 0)))

    def filled(rows: Size, columns: Size) -> list[Value]:
        return [fill(filter_along(0, rows), filter_along(1, columns))]

    check_elements(scale, scale > 0, "scale", "must be positive")
    spans = 2 * apply("ceil", reach) + 1
    return with_sizes([minimum(item(spans, k), x.shape[k + 1]) for k in range(2)], filled)


@sized_by_data("ScaleAndTranslate", when=_has_known_kernel)
def scale_and_translate(
    x: Value, size: Static, scale: Value, shift: Value, **attributes: object
) -> list[Value]:
    def fill(rows: _Filter, columns: _Filter) -> Value:
        return columns.of(rows.of(x.cast(FLOAT32)))

    return _with_filters(x, vector(size, 2), scale, shift, attributes, fill)


@sized_by_data("ScaleAndTranslateGrad", when=_has_known_kernel)
def scale_and_translate_grad(
    dy: Value, x: Shaped, scale: Value, shift: Value, **attributes: object
) -> list[Value]:
    def fill(rows: _Filter, columns: _Filter) -> Value:
        return rows.gradient(columns.gradient(dy))

    _require_gradient_of(x, dy)
    return _with_filters(x, list(dy.shape[1:3]), scale, shift, attributes, fill)
