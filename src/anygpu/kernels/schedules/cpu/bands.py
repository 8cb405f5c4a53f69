"""Sharing out rows on a CPU: each work-item takes a band of neighbouring ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, greatest, least
from anygpu.kernels.language import Builder


@contextmanager
def each_row(kernel: Builder, axes: Sequence[Axis], rows: Size, wanted: Size) -> Iterator[Size]:
    """A loop over a band of `wanted` rows, or of one if that is 0, which defines the axes.

    It gives the number of work-items.
    """
    height = greatest(wanted, 1)
    items = ceil_div(rows, height)
    first = kernel.item(items) * height
    with kernel.loop(Axis("row", rows), first, least(first + height, rows)) as row:
        kernel.decode(axes, row)
        yield items
