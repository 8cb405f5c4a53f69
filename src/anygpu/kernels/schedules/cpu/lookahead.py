"""Fetching what a CPU's contraction needs next, while its register tiles are busy.

A core waits for only a dozen cache lines at once, so a burst of prefetches would stall it as the
loads do. The addresses are listed first, and the tiles' loops work through them at an even pace.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygpu.ir.symbolic.expected import expected
from anygpu.ir.symbolic.sizes import Axis, Size
from anygpu.kernels.language import (
    INDEX,
    INT,
    ULONG,
    Builder,
    Pointer,
    Unroll,
    Value,
    minimum,
)
from anygpu.kernels.work import Buffer, Element, Load, elements_of, runs_along

_LINES = 16  # of k, from one step to the next
_RUNS_EACH_STEP = 2
_CACHE_LINE, _RUN = 64, 256  # bytes; each entry of the list starts a run
_CAPACITY = 1024
_FRACTION = 12  # bits in a position on the list
_STAYS_CACHED = 512 << 10  # bytes


def is_far(buffer: Buffer) -> bool:
    """Whether it is too large to be in the core's own cache already."""
    return expected(buffer.nbytes) > _STAYS_CACHED


def far_loads(roots: Sequence[Element], along: Axis) -> list[Load]:
    loads = (x for x in elements_of(roots) if isinstance(x, Load) and not x.operands)
    return [x for x in loads if is_far(x.buffer) and runs_along(x, along) > 0]


class Lookahead:
    def __init__(self, kernel: Builder, anywhere: Pointer) -> None:
        self.kernel, self._anywhere = kernel, anywhere
        self._runs = kernel.array("runs", ULONG, _CAPACITY)
        self._last, self._place, self._pace = (
            kernel.variable(name, INT, 0) for name in ("last_run", "next_run", "pace")
        )

    @contextmanager
    def listing(self, tiles: Size, lines: Value) -> Iterator[None]:
        """Starts a new list, to be fetched while this many tiles run through their lines."""
        self._runs[0] = self._anywhere.as_number()
        self._last.set(0)
        yield
        steps = ((lines + (_LINES - 1)) // _LINES * tiles).cast(INT)
        even = (self._last << _FRACTION) // (steps * _RUNS_EACH_STEP + 1) + 1
        self._pace.set(minimum(even + even // 8, 1 << _FRACTION))
        self._place.set(0)

    def _add(self, start: Pointer) -> None:
        self._last.set(minimum(self._last + 1, _CAPACITY - 1))
        self._runs[self._last] = start.as_number()

    def add_stretch(self, start: Pointer, count: Size) -> None:
        each = _RUN // start.element.itemsize
        with self.kernel.count("run", INDEX, 0, count, each, unroll="rolled") as run:
            self._add(start + run)

    def add_block(
        self,
        places: list[tuple[Buffer, Size]],
        rows: tuple[Axis, Size, Size],
        columns: tuple[Axis, Size, Size],
    ) -> None:
        """Of each buffer at its offset, within the bounds of two axes. The second is contiguous."""
        if not places:
            return
        kernel, each = self.kernel, _RUN // max(x.dtype.itemsize for x, _ in places)
        with (
            kernel.loop(*rows, unroll="rolled"),
            kernel.loop(*columns, by=each, unroll="rolled"),
        ):
            for buffer, offset in {(x, str(at)): (x, at) for x, at in places}.values():
                self._add(kernel.buffer(buffer) + offset)

    def _step(self) -> None:
        kernel = self.kernel
        for _ in range(_RUNS_EACH_STEP):
            self._place += self._pace
            run = kernel.let(self._runs[minimum(self._place >> _FRACTION, self._last)], "run")
            for offset in range(0, _RUN, _CACHE_LINE):
                kernel.prefetch_far(run + offset)

    @contextmanager
    def counting(self, count: Value, unroll: Unroll) -> Iterator[Value]:
        """A tile's loop over its lines, which fetches as it goes."""
        kernel = self.kernel
        with kernel.count("share", INDEX, 0, count, _LINES, unroll="rolled") as first:
            self._step()
            stop = kernel.let(minimum(first + _LINES, count), "share_end")
            with kernel.count("entry", INDEX, first, stop, unroll=unroll) as entry:
                yield entry
