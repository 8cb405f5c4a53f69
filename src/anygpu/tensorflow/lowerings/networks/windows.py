"""Windows that slide over a tensor, and terms that are computed at each of their taps."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from anygpu.ir.build import known_scalar
from anygpu.ir.compose import from_position, full
from anygpu.ir.dtypes import BOOL, INT64
from anygpu.ir.symbolic.sizes import Size, ceil_div, greatest, least, never_negative
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.registry import require

_MOST_UNROLLED = 16  # taps; more become the axes of a reduction


def clamped(position: Size, extent: Size) -> Size:
    return least(greatest(position, 0), extent - 1)


@dataclass(frozen=True)
class Slide:
    """How `count` windows of `size` taps lie along an axis of `extent` elements."""

    extent: Size
    size: int
    stride: int
    before: Size
    count: Size

    @staticmethod
    def of(
        extent: Size, size: int, stride: int, padding: str, pair: Sequence[int] = (0, 0)
    ) -> Slide:
        require(size > 0 and stride > 0, "windows and strides must be positive")
        if size == stride == 1 and not any(pair):
            return Slide(extent, 1, 1, 0, extent)
        if padding == "SAME":
            count = ceil_div(extent, stride)
            before = greatest((count - 1) * stride + size - extent, 0) // 2
            return Slide(extent, size, stride, before, count)
        require(all(0 <= x < size for x in pair), f"{pair} cannot pad a window of {size}")
        room = extent + sum(pair) - size + stride
        require(room > -stride, f"a window of {size} does not fit in {extent} elements")
        return Slide(extent, size, stride, pair[0], room // stride if room > 0 else 0)

    def position(self, window: Size, tap: Size) -> Size:
        """It may lie in the padding."""
        return window * self.stride + tap - self.before

    def nearest(self, window: Size, tap: Size) -> Size:
        return clamped(self.position(window, tap), self.extent)

    def filled(self, window: Size) -> Size:
        """How many of a window's taps are not padding."""
        start = self.position(window, 0)
        if never_negative(start) and never_negative(self.extent - self.size - start):
            return self.size
        return least(start + self.size, self.extent) - greatest(start, 0)

    @property
    def overlap(self) -> int:
        """The most windows that cover one element."""
        return -(-self.size // self.stride)

    def covering(self, position: Size, back: Size) -> Size:
        """One of the `overlap` windows that may cover a position. It may not exist."""
        return (position + self.before) // self.stride - back

    def tap_at(self, position: Size, back: Size) -> Size:
        """Where the position lies in that window. It may be past the end."""
        return (position + self.before) % self.stride + back * self.stride


Formula = Callable[[Slide, Size, Size], Size]  # from an axis's slide, position and tap


@dataclass(frozen=True)
class Taps:
    """Every position of `shape` with one tap. Without a `fixed` tap, the taps are further axes."""

    slides: Sequence[Slide]
    shape: tuple[Size, ...]
    fixed: tuple[int, ...] | None

    def _each(self, formula: Formula, at: Sequence[Size]) -> list[Size]:
        rank = len(self.slides)
        return list(map(formula, self.slides, at[:rank], self.fixed or at[rank:]))

    def read(self, x: Value, formula: Formula) -> Value:
        return x.view(self.shape, lambda *at: self._each(formula, at))

    def number(self, formula: Formula, combine: Callable[[list[Size]], Size]) -> Value:
        return from_position(self.shape, lambda *at: combine(self._each(formula, at)), INT64)

    def all_within(self, *ranges: tuple[Formula, Callable[[Slide], Size]]) -> Value:
        """Whether on every axis each formula gives at least 0, and less than its limit."""

        def margin(*at: Size) -> Size:
            margins = [
                room
                for formula, limit in ranges
                for slide, x in zip(self.slides, self._each(formula, at), strict=True)
                for room in (x, limit(slide) - 1 - x)
                if not never_negative(room)
            ]
            return reduce(least, margins) if margins else 0

        room = from_position(self.shape, margin, INT64)
        known = known_scalar(room.node)
        return full(self.shape, known >= 0, BOOL) if isinstance(known, int) else room >= 0


def taps_of(slides: Sequence[Slide], shape: Sequence[Size], counts: Sequence[int]) -> list[Taps]:
    """Few taps are listed one by one in row-major order, so that their terms fuse into one map."""
    if math.prod(counts) > _MOST_UNROLLED:
        return [Taps(slides, (*shape, *counts), None)]
    return [Taps(slides, tuple(shape), tap) for tap in itertools.product(*map(range, counts))]


def sum_over(taps: Sequence[Taps], term: Callable[[Taps], Value]) -> Value:
    total, rank = reduce(operator.add, map(term, taps)), len(taps[0].slides)
    return total.sum(list(range(rank, total.rank)))
