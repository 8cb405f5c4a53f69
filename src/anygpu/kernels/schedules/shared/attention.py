"""The attention family: a pass over tiles of scores that stay in registers or in the cache.

Each block of rows walks along the columns. For a tile it computes some products, turns them into
weights element by element, and adds the weights times the values to its totals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anygpu.ir.attention import BAND, Diagonal
from anygpu.ir.symbolic.sizes import Axis, Size, as_factor, ceil_div, least
from anygpu.kernels.language import (
    INDEX,
    Builder,
    Condition,
    Value,
    call,
    index,
    not_,
    select,
)
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.work import Buffer, Element, Store, effort

_UNDERFLOW = -104.0  # float32's exponential of anything less is 0


@dataclass(frozen=True)
class Product:
    """`total` stands for the sum over the depth of `left` [row] times `right` [column]."""

    depth: Axis
    left: Element
    right: Element
    total: Element


@dataclass(frozen=True)
class Output:
    """The store takes the sum over the columns of `weight` times `values` [column, channel]."""

    channel: Axis
    weight: Element
    values: Element
    store: Store


@dataclass(frozen=True)
class Softmax:
    """The weights are proportional to `power`, and read no product. See `ir.attention.Forward`."""

    score: Element
    power: Element
    diagonal: Diagonal | None
    maxima: Buffer | None
    inverses: Buffer | None
    reach: Buffer | None


@dataclass(frozen=True)
class Reach:
    """For a band of queries, every weight is 0 from the key `first_empty` on."""

    band: Axis
    first_empty: Element
    rows_are_keys: bool


@dataclass(frozen=True)
class Summed:
    """Fill `target` [outer * inner, row, column]. See `ir.attention.BiasGradient`."""

    weight: Element
    repeats: Size
    inner: Size
    target: Buffer


@dataclass(frozen=True)
class Pass:
    """Every pass sums a product in the same order, so that all see the same scores."""

    batch: Axis
    row: Axis
    column: Axis
    products: tuple[Product, ...]
    outputs: tuple[Output, ...]
    softmax: Softmax | None
    reach: Reach | None
    summed: Summed | None

    @property
    def title(self) -> str:
        return "attention" + ("" if self.softmax else "_bias" if self.summed else "_gradient")

    @property
    def weights(self) -> list[Element]:
        return [self.summed.weight] if self.summed else [x.weight for x in self.outputs]

    @property
    def depth(self) -> int:
        """The multiply-adds for each score."""
        axes = [*(x.depth for x in self.products), *(x.channel for x in self.outputs)]
        return sum(int(axis.extent) for axis in axes)

    @property
    def operations(self) -> int:
        """The others for each score."""
        return effort((), *self.weights, *([self.softmax.score] if self.softmax else []))

    @property
    def effort(self) -> Size:
        scores = self.batch.extent * self.row.extent * self.column.extent
        return scores * (self.depth + self.operations)

    @property
    def stacks(self) -> Axis:
        """The matrices of the results."""
        count = self.batch.extent
        if self.summed:
            count = self.summed.target.count // (self.row.extent * self.column.extent)
        return Axis("stack", as_factor(count))

    @contextmanager
    def each_repeat(self, kernel: Builder) -> Iterator[None]:
        """A loop that defines the batch, over all that is summed into one of the `stacks`."""
        assert self.summed
        stack, repeats, inner = self.stacks.expr(), self.summed.repeats, self.summed.inner
        with kernel.loop(Axis("repeat", repeats), 0, repeats, unroll=1) as repeat:
            kernel.define(self.batch, (stack // inner * repeats + repeat) * inner + stack % inner)
            yield

    @property
    def summed_offset(self) -> Size:
        rows = self.stacks.expr() * self.row.extent + self.row.expr()
        return rows * self.column.extent + self.column.expr()

    def is_reached(
        self, kernel: Builder, top: Size, rows: int, front: Size, columns: int
    ) -> Condition:
        """Whether a tile can have a weight that is not 0."""
        if (reach := self.reach) is None:
            return True
        query, count, key = (front, columns, top) if reach.rows_are_keys else (top, rows, front)
        furthest = kernel.variable("furthest", INDEX, 0)
        for band in range(ceil_div(count, BAND)):
            with kernel.scope():
                kernel.define(reach.band, least(query // BAND + band, reach.band.extent - 1))
                furthest.set(call("max", furthest, Emitter(kernel).value(reach.first_empty)))
        return index(key) < furthest

    def first_hidden(self, diagonal: Diagonal, top: Size, rows: int) -> Size:
        """The column from which the diagonal hides all these rows."""
        return least(top + rows - 1, self.row.extent - 1) * diagonal.slope + diagonal.offset


# The running softmax, for rows in the lanes of a vector. It gives NaN wherever the plain softmax
# does: in a row with NaN or +infinity, and in one that is -infinity throughout.


def greater_of(greatest: Value, score: Value) -> Value:
    """NaN counts as +infinity. Each line is one instruction on a CPU."""
    bounded = select(score < math.inf, score, math.inf)
    return select(greatest > bounded, greatest, bounded)


def shift_of(greatest: Value) -> Value:
    """What the scores are lowered by."""
    return select(greatest < math.inf, greatest, math.nan)


def counts(score: Value, shift: Value) -> Value:
    """Whether a score's exponential may be other than 0."""
    return not_(score - shift < _UNDERFLOW)


def scale_of(kernel: Builder, old: Value, shift: Value, exp: Callable[[Value], Value]) -> Value:
    """For the totals, when the shift moves on from the maximum `old`. A NaN is left to the end."""
    scale = kernel.let(exp(old - shift))
    return kernel.let(select(scale.equals(scale), scale, 1), "scale")


def rescaled(total: Value, scale: Value) -> Value:
    """While a row has been -infinity, its totals are NaN. The first finite score clears them."""
    return select(scale.equals(0), 0, total * scale)


def normalized(total: Value, inverse: Value) -> Value:
    """A mask after the softmax makes zeros even of a row of NaNs."""
    return select(total.equals(0), 0, total * inverse)
