"""Grey-scale dilation: each window's largest sum of a pixel and a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.ir.build import is_empty
from anygpu.ir.compose import from_position, full, iota, maximum, where
from anygpu.ir.dtypes import FLOATS, INT32, INT64, LARGEST, extremes
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape
from anygpu.tensorflow.lowerings.arrays.scatters import combined
from anygpu.tensorflow.lowerings.networks.windows import Slide
from anygpu.tensorflow.lowerings.registry import lowers, require


@dataclass(frozen=True)
class _Windows:
    x: Value
    weights: Value
    down: Slide
    across: Slide
    rates: Sequence[int]

    @staticmethod
    def of(x: Value, weights: Value, attributes: dict[str, Any]) -> _Windows:
        strides, rates = attributes["strides"], attributes["rates"]
        require(of_rank(x, 4).shape[3] == of_rank(weights, 3).shape[2], "the depths differ")
        for steps in (strides, rates):
            require(len(steps) == 4 and steps[0] == steps[3] == 1, f"{steps} is not spatial")
        spans = [(int(weights.shape[k - 1]) - 1) * rates[k] + 1 for k in (1, 2)]
        down, across = (
            Slide.of(x.shape[k], spans[k - 1], strides[k], attributes["padding"]) for k in (1, 2)
        )
        return _Windows(x, weights, down, across, rates[1:3])

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.x.shape[0], self.down.count, self.across.count, self.x.shape[3]

    def sums(self) -> Value:
        """[batch, row, column, the tap's row, the tap's column, channel]. NaN never wins."""
        x, (row_rate, column_rate) = self.x, self.rates
        shape = [*self.shape[:3], *self.weights.shape]

        def margin(n: Size, i: Size, j: Size, u: Size, v: Size, c: Size) -> Size:
            y, z = self.down.position(i, u * row_rate), self.across.position(j, v * column_rate)
            return least(least(y, x.shape[1] - 1 - y), least(z, x.shape[2] - 1 - z))

        def source(n: Size, i: Size, j: Size, u: Size, v: Size, c: Size) -> list[Size]:
            row = self.down.nearest(i, u * row_rate)
            return [n, row, self.across.nearest(j, v * column_rate), c]

        sums = (x.view(shape, source) + self.weights).widened()
        lowest = -LARGEST[x.dtype] if x.dtype in FLOATS else extremes(x.dtype)[0]
        return where((from_position(shape, margin, INT64) >= 0) & (sums > lowest), sums, lowest)

    def winners(self) -> tuple[Value, Value]:
        """The row and column of the first tap that has each window's maximum."""
        sums, width = self.sums(), self.weights.shape[1]
        number = from_position(sums.shape, lambda *at: at[3] * width + at[4], INT32)
        is_best = sums.equal(sums.max([3, 4], keepdims=True))
        tap = where(is_best, number, self.weights.size).min([3, 4]).cast(INT64)
        return tap / width, apply("remainder", tap, width)


@lowers("Dilation2D")
def dilation(x: Value, weights: Value, **attributes: Any) -> Value:
    windows = _Windows.of(x, weights, attributes)
    return full(windows.shape, 0, x.dtype) if is_empty(x.shape) else windows.sums().max([3, 4])


@lowers("Dilation2DBackpropInput")
def input_gradient(x: Value, weights: Value, dy: Value, **attributes: Any) -> Value:
    windows, zeros = _Windows.of(x, weights, attributes), full(x.shape, 0, x.dtype)
    require_shape("the gradient", dy, windows.shape)
    if is_empty(x.shape) or is_empty(dy.shape):
        return zeros
    offset = iota(dy.shape, 0)
    for axis, slide, rate, tap in zip(
        (1, 2), (windows.down, windows.across), windows.rates, windows.winners(), strict=True
    ):
        position = iota(dy.shape, axis) * slide.stride - slide.before + tap * rate
        offset = offset * slide.extent + maximum(position, 0)
    return combined(zeros, 4, offset * x.shape[3] + iota(dy.shape, 3), dy, "add")


@lowers("Dilation2DBackpropFilter")
def filter_gradient(x: Value, weights: Value, dy: Value, **attributes: Any) -> Value:
    windows, zeros = _Windows.of(x, weights, attributes), full(weights.shape, 0, x.dtype)
    require_shape("the gradient", dy, windows.shape)
    if is_empty(x.shape) or is_empty(dy.shape):
        return zeros
    row, column = windows.winners()
    offset = (row * weights.shape[1] + column) * x.shape[3] + iota(dy.shape, 3)
    return combined(zeros, 3, offset, dy, "add")
