"""What the schedule needs from a work-group's way of multiplying tiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least, same
from anygpu.kernels.language import Builder, Fragment, Tile, Value
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.tilings import Tiling
from anygpu.kernels.schedules.shared.attention import Pass

Change: TypeAlias = Callable[[Value, Value], Value]  # of a total, by its row's value


class Products(ABC):
    """The work-items form a grid, `across` wide, and those on a line of it share their rows."""

    tiling: Tiling  # of the scores
    own: Tile  # a work-item's share of them
    across: int
    channels: int  # of an output, that one group takes at the most
    spans: list[int]  # and for each output

    def __init__(self, kernel: Builder, work: Pass, tiling: Tiling, across: int) -> None:
        self.kernel, self.work, self.tiling, self.across = kernel, work, tiling, across
        self.slot = kernel.slot().as_axis(tiling.group).expr()
        self.y = kernel.define(Axis("y", tiling.group // across), self.slot // across)
        self.x = kernel.define(Axis("x", across), self.slot % across)

    @abstractmethod
    def row(self, own_row: Size) -> Size:
        """In the tile."""

    @abstractmethod
    def column(self, own_vector: int, lane: int) -> Size:
        """In the tile."""

    @abstractmethod
    def begin(self, top: Size) -> None:
        """For the rows from `top` on, of the batch that is now defined."""

    @abstractmethod
    def multiply(self, product: int, top: Size, front: Size) -> Fragment:
        """The tile whose first column is `front`."""

    @abstractmethod
    def accumulate(self, output: int, weights: Fragment, front: Size, first_channel: Size) -> None:
        """This may spoil the weights."""

    @abstractmethod
    def rescale(self, change: Change, by: Value) -> None:
        """All totals. `by` has a lane for each of the work-item's rows."""

    @abstractmethod
    def totals(self, output: int) -> Fragment:
        """A work-item's vectors are each `across`th one, from its `x` on."""

    @contextmanager
    def slabs(
        self, axis: Axis, start: Size, length: int, depth: int
    ) -> Iterator[tuple[Size, Size | None]]:
        """A loop along `length` positions: each slab's first, and how many it has if it varies."""
        count: Size = ceil_div(length, depth)
        if not same(axis.extent % length, 0):
            count = least(count, ceil_div(axis.extent - start, depth))
        with self.kernel.loop(Axis("slab", ceil_div(length, depth)), 0, count, unroll=1) as slab:
            front = start + slab * depth
            yield front, filled(axis, front, depth)


def filled(axis: Axis, front: Size, depth: int) -> Size | None:
    return None if same(axis.extent % depth, 0) else least(axis.extent - front, depth)


def rows_for(work: Pass, profile: Profile, most: int, fewest: int) -> int:
    """The tallest block that is not half empty, and that leaves work for each compute unit."""
    rows, stacks = hint(work.row.extent), hint(work.stacks.extent)
    while most > fewest and not work.summed:
        if rows > most // 2 and stacks * -(-rows // most) >= 2 * profile.compute_units:
            break
        most //= 2
    return most
