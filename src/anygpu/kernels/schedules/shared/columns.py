"""Running sums of columns, with variances in the same pass.

The mean of squares less the squared mean would cancel when the mean is large. So the mean and the
squared deviations from it are updated together (Welford, 1962; Chan, Golub and LeVeque, 1979), and
on differences from the first number, which keeps the digits that a rounded mean would lose.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.symbolic.sizes import Atom, Axis, Size, as_factor, product
from anygpu.kernels.language import FLOAT, Builder, Value, Variable, index, select
from anygpu.kernels.language.values import binary
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.totals import reduce_serially
from anygpu.kernels.work import (
    ColumnSums,
    JoinedSums,
    Reduction,
    Sample,
    effort,
    merge_axes,
    offsets_of,
)


class Moments(NamedTuple):
    """As `work.Spread` has them."""

    term: int
    pivot: Variable
    mean: Variable
    squares: Variable

    def about(self, kernel: Builder, centre: Value, count: Value) -> list[Value]:
        """The sums of the deviations from another number, and of their squares."""
        apart = kernel.let(self.pivot - centre + self.mean, "apart")
        deviations = kernel.let(apart * count.splat(apart.type.width), "deviations")
        return [deviations, self.squares + deviations * apart]


class RunningSums:
    """For `width` neighbouring columns, in registers. They start at zero."""

    def __init__(self, kernel: Builder, sample: Sample, width: int) -> None:
        def zero(name: str) -> Variable:
            return kernel.variable(name, FLOAT.wide(width), 0)

        self.kernel, self.width = kernel, width
        self.terms = [zero("sum") for _ in sample.terms]
        self.moments = [
            Moments(x.term, zero("pivot"), zero("mean"), zero("squares")) for x in sample.spreads
        ]
        self.count = kernel.variable("counted", FLOAT, 0)

    @property
    def fields(self) -> list[Variable]:
        """In the order of `PartialSums.values`."""
        return [*self.terms, *(x for moments in self.moments for x in moments[1:])]

    def add(self, emitter: Emitter, sample: Sample) -> None:
        """The first sample of all must count."""
        kernel, width = self.kernel, self.width
        for total, term in zip(self.terms, sample.terms, strict=True):
            total += emitter.value(term)
        if not self.moments:
            return
        before = kernel.let(self.count, "before")
        added = emitter.value(sample.count).lane(0) if sample.count else 1
        self.count += added
        share = kernel.let(binary("/", added, self.count), "share")
        for (_, pivot, mean, squares), spread in zip(self.moments, sample.spreads, strict=True):
            new = emitter.value(spread.pivot)
            pivot.set(select(before.equals(0), new, pivot))
            shifted = new - pivot + emitter.value(spread.mean) if spread.mean else new - pivot
            apart = kernel.let(shifted - mean, "apart")
            mean += apart * share.splat(width)
            squares += apart * (before * share).splat(width) * apart
            if spread.squares:
                squares += emitter.value(spread.squares)


def as_float(size: Size) -> Value:
    return index(size).convert(FLOAT)


@dataclass(frozen=True)
class Pass:
    """Column sums with the rows' axes merged. With `joined`, all rows are one part."""

    sums: ColumnSums
    axes: Sequence[Axis]  # of the rows
    renamed: dict[Atom, Size]
    joined: JoinedSums | None

    @staticmethod
    def of(sums: ColumnSums, joined: JoinedSums | None = None) -> Pass:
        offsets = offsets_of(sums.work.stores, *sums.elements)
        return Pass(sums, *merge_axes(sums.work.axes[:-1], offsets), joined)

    @property
    def rows(self) -> Size:
        return as_factor(product(axis.extent for axis in self.axes))

    @property
    def column(self) -> Axis:
        return self.sums.work.axes[-1]

    @property
    def each(self) -> int:
        """Roughly the instructions for one position."""
        updates = sum(len(x.terms) + 3 * len(x.spreads) for x in self.sums.samples)
        return effort(self.sums.work.stores, *self.sums.elements) + updates

    @property
    def effort(self) -> Size:
        work = self.sums.work
        inner = product(x.extent for x in work.reduced) if isinstance(work, Reduction) else 0
        return self.rows * self.column.extent * (self.each + 2 * inner)

    def run(self, emitter: Emitter) -> None:
        """The work at one position. The emitter then knows the samples."""
        work = self.sums.work
        if isinstance(work, Reduction):
            reduce_serially(emitter, work)
            return
        for element in self.sums.elements:  # their loads need not wait for the stores
            emitter.value(element)
        emitter.run(work.stores)
