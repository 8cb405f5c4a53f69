"""Bilinear and nearest-neighbour resizing, one axis at a time. The gradients are gathers."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

from anygpu.ir.compose import full, iota, maximum, minimum, where, within
from anygpu.ir.dtypes import FLOAT32, INT32, INT64
from anygpu.ir.symbolic.sizes import Size, ceil_div, hint, least
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, vector
from anygpu.tensorflow.lowerings.registry import Shaped, Static, lowers, require

_MOST_UNROLLED = 8  # outputs that read one input; more become the axis of a reduction
_DIGITS = 24  # of a float32
_MOST_BITS = _DIGITS + 30


def _quotient(a: Size, b: Size) -> Value:
    """`a / b` in float32. OpenCL may round a division either way, which would move a pixel."""
    below = (b * 2 ** (_DIGITS - 1) - 1) // a
    # The least power of two above that, with which the quotient has all its digits.
    power = full([], 1 + sum(least(below // 2**k, 1) * 2**k for k in range(_MOST_BITS)), INT64)
    digits: Value = (power * a * 2 + b) / (2 * b)
    inverse: Value = 2**_MOST_BITS / power
    return digits.cast(FLOAT32) * inverse.cast(FLOAT32) * 2.0**-_MOST_BITS


@dataclass(frozen=True)
class Stretch:
    """How the `new` positions along one axis fall among the `old` ones."""

    axis: int
    old: Size
    new: Size
    corners: bool
    centres: bool

    @property
    def ratio(self) -> tuple[Size, Size]:
        aligned = self.corners and self.new > 1
        return (self.old - 1, self.new - 1) if aligned else (self.old, self.new)

    def scaled(self, positions: Value, factor: int = 1) -> Value:
        a, b = self.ratio
        scale = _quotient(a, b) * factor if a != 0 else full([], 0, FLOAT32)
        return (positions.cast(FLOAT32) + 0.5 * self.centres) * scale

    def nearest(self, positions: Value) -> Value:
        if self.corners:  # rounded through integers, so that no fused multiply-add changes it
            return minimum((self.scaled(positions, 2).cast(INT32) + 1) / 2, self.old - 1)
        return minimum(self.scaled(positions).cast(INT32), self.old - 1)

    def neighbours(self, positions: Value) -> tuple[Value, Value, Value]:
        """The old positions below and above, and the weight of the second."""
        source = self.scaled(positions) - 0.5 * self.centres
        below, above = apply("floor", source), apply("ceil", source)
        return (
            maximum(below.cast(INT32), 0),
            minimum(above.cast(INT32), self.old - 1),
            source - below,
        )

    def along(self, x: Value, rank: int) -> Value:
        """Line up a table over this axis, and maybe one more, with a tensor of that rank."""
        return x.reshape([*x.shape, *[1] * (rank - self.axis - x.rank)])

    def readers(self, slack: int) -> list[Value]:
        """For each old position, the new ones less than 1 away, and `slack` more on each side."""
        (a, b), half = self.ratio, int(self.centres)
        count = int(self.new if a == 0 else ceil_div(2 * b, a)) + 2 * slack
        first = full([self.old], 0, INT64)
        if a != 0:  # whole multiples are added first, because `/` rounds towards zero
            scaled = (2 * iota([self.old], 0) - 2 + half) * b - half * a + 2 * a * count
            first = scaled / (2 * a) - count + 1 - slack
        if count > _MOST_UNROLLED:
            return [(first.reshape([self.old, 1]) + iota([count], 0)).cast(INT32)]
        return [(first + k).cast(INT32) for k in range(count)]

    def total(self, terms: list[Value]) -> Value:
        return terms[0].sum(self.axis + 1) if terms[0].rank > 4 else reduce(operator.add, terms)

    @property
    def repeats(self) -> int | None:
        """How often each element recurs, if that is all that nearest neighbours come to."""
        times = hint(self.new) // hint(self.old)
        is_exact = times.bit_count() == 1 and (times == 1 or not self.corners)
        return times if is_exact and self.new == self.old * times else None


def stretches_of(old: Value, new: list[Size], corners: bool, centres: bool) -> list[Stretch]:
    sizes = of_rank(old, 4).shape[1:3]
    require(not (corners and centres), "corners cannot be aligned when centres are")
    require(all(0 < x < 2**_DIGITS for x in (*sizes, *new)), f"cannot resize {old} to {new}")
    require(old.shape[3] > 0, f"{old} has no channels")
    return [Stretch(k, sizes[k - 1], new[k - 1], corners, centres) for k in (2, 1)]


@lowers("ResizeBilinear")
def bilinear(x: Value, size: Static, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    stretches = stretches_of(x, vector(size, 2), align_corners, half_pixel_centers)
    x = x.cast(FLOAT32)
    for stretch in stretches:
        if stretch.old != stretch.new:
            *ends, weight = stretch.neighbours(iota([stretch.new], 0))
            below, above = (x.take(end, stretch.axis) for end in ends)
            x = below + (above - below) * stretch.along(weight, 4)
    return x


@lowers("ResizeBilinearGrad")
def bilinear_grad(dy: Value, x: Shaped, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    size = list(of_rank(dy, 4).shape[1:3])
    stretches = stretches_of(x, size, align_corners, half_pixel_centers)
    require((dy.shape[0], dy.shape[3]) == (x.shape[0], x.shape[3]), f"{dy} does not fit {x}")
    for stretch in reversed(stretches):
        terms = []
        for readers in stretch.readers(0):
            own, taken = iota(readers.shape, 0, INT32), dy.take(readers, stretch.axis)
            below, above, weight = stretch.neighbours(readers)
            weight = where(below.equal(own), 1 - weight, 0) + where(above.equal(own), weight, 0)
            weight = stretch.along(where(within(readers, stretch.new), weight, 0), taken.rank)
            terms.append(where(weight > 0, taken * weight, 0))
        dy = stretch.total(terms)
    return dy.cast(x.dtype)


def _repeated(x: Value, axis: int, times: int) -> Value:
    shape = [size * times if k == axis else size for k, size in enumerate(x.shape)]
    return x.view(shape, lambda *at: [i // times if k == axis else i for k, i in enumerate(at)])


@lowers("ResizeNearestNeighbor")
def nearest(x: Value, size: Static, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    for stretch in stretches_of(x, vector(size, 2), align_corners, half_pixel_centers):
        if times := stretch.repeats:
            x = _repeated(x, stretch.axis, times)
        else:
            x = x.take(stretch.nearest(iota([stretch.new], 0)), stretch.axis)
    return x


@lowers("ResizeNearestNeighborGrad")
def nearest_grad(
    dy: Value, size: Static, *, align_corners: bool, half_pixel_centers: bool
) -> Value:
    batch, rows, columns, channels = of_rank(dy, 4).shape
    x, wide = full([batch, *vector(size, 2), channels], 0, dy.dtype), dy.widened()
    for stretch in reversed(stretches_of(x, [rows, columns], align_corners, half_pixel_centers)):
        axis, terms = stretch.axis, []
        if times := stretch.repeats:
            split = [*wide.shape[:axis], stretch.old, times, *wide.shape[axis + 1 :]]
            wide = wide.reshape(split).sum(axis + 1)
            continue
        for readers in stretch.readers(1):
            reads = stretch.nearest(readers).equal(iota(readers.shape, 0, INT32))
            taken = wide.take(readers, axis)
            terms.append(
                where(stretch.along(reads & within(readers, stretch.new), taken.rank), taken, 0)
            )
        wide = stretch.total(terms)
    return wide
