"""Leaving the masked iterations out of a loop's weight gradient, whose rows of `b` are zeros there.

A work-group can skip only whole slabs. Padding comes in runs of iterations, so k walks all
iterations of one row of the batch before the next row.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from anygpu.ir.symbolic.sizes import Atom, Size, same, substitute
from anygpu.kernels.language import INDEX, Builder, index
from anygpu.kernels.schedules.gpu.slabs import Slab
from anygpu.kernels.schedules.gpu.tilings import Tiling, inner_axis
from anygpu.kernels.work import Contraction, elements_of, with_offsets


def skips_slabs(work: Contraction, tiling: Tiling) -> bool:
    """The vote needs a word of local memory, of which cards have a multiple of 16 KiB."""
    return (
        work.skips_zero_rows
        and not same(work.iterations, 1)
        and inner_axis(work.a, work.m, work.k) is work.m
        and inner_axis(work.b, work.n, work.k) is work.n
        and not any(x.kind == "load" and x.operands for x in elements_of([work.a, work.b]))
        and -tiling.local_bytes % (16 << 10) >= 16
    )


def row_by_row(work: Contraction) -> Contraction:
    """The same sum in that order."""
    k, count = work.k.expr(), work.iterations
    moved: dict[Atom, Size] = {work.k: k % count * (work.k.extent // count) + k // count}
    a, b = (with_offsets(x, lambda offset: substitute(offset, moved)) for x in (work.a, work.b))
    return replace(work, a=a, b=b)


class Vote:
    """Whether any work-item has fetched something other than zero. Those that have, all write the
    slab's position into one word, which therefore never needs to be cleared again."""

    def __init__(self, kernel: Builder, slot: Size) -> None:
        self._kernel, self._word = kernel, kernel.array("last_filled", INDEX, 1, "local")
        with kernel.when(index(slot).equals(0)):
            self._word[0] = -1
        kernel.barrier()

    def cast(self, slab: Slab, position: Size) -> None:
        """Before the barrier that follows placing the slab."""
        with self._kernel.when(slab.is_filled()):
            self._word[0] = position

    @contextmanager
    def if_filled(self, position: Size) -> Iterator[None]:
        with self._kernel.when(self._word[0].equals(position)):
            yield
