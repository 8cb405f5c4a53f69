"""A tile's totals on their way to global memory, through the work that is fused with them.

Loads and stores are vectors where the layout allows. Otherwise the totals leave through local
memory, so that the stores are still coalesced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from anygpu.ir.dtypes import HALVES, UINT16
from anygpu.ir.symbolic.sizes import Axis, Size, least, leaves, never_negative
from anygpu.kernels.language import (
    FLOAT,
    Builder,
    Condition,
    Fragment,
    Pointer,
    Value,
    Variable,
    all_of,
    functions,
    index,
    register_type,
)
from anygpu.kernels.schedules.gpu.columns import Grid
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs, packs_if_guarded
from anygpu.kernels.schedules.gpu.row_order import RowOrder
from anygpu.kernels.schedules.shared.columns import RunningSums
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.work import (
    Apply,
    Contraction,
    Element,
    Load,
    PartialSums,
    Sample,
    effort,
    elements_of,
)

_MOST_IN_FLIGHT = 16  # registers that wait for loads
_LONG_FUNCTIONS = ("erf", "erfc")
_LONGEST = 256  # operations on vectors in one iteration


@dataclass(frozen=True)
class Share:
    """Which of a tile's totals a work-item has. Those with one `y` have the same rows."""

    y: Size
    row: Callable[[Size, Size], Size]  # in the tile, from a `y` and a row of the fragment
    columns: Sequence[Size]  # in the tile, where each vector of such a row starts


@dataclass(frozen=True)
class Epilogue:
    """For the tile of `rows` by `columns` whose corner is at (top, left)."""

    kernel: Builder
    work: Contraction
    top: Size
    left: Size
    rows: int
    columns: int
    share: Share
    slot: Size
    group: int
    words: Pointer  # local memory, which is free by now
    partials: PartialSums | None = None  # for the work's sample; each tile's rows are a part
    order: RowOrder | None = None  # if `top` and the tile's rows are places in that

    def __call__(self, totals: Fragment) -> None:
        if self.partials and self.work.sample:
            self._with_sums(totals, self.work.sample, self.partials)
        elif self._packs(totals.tile.type.width):
            self._in_vectors(totals)
        else:
            self._singly(totals)

    def _packs(self, width: int) -> bool:
        """Single halves would be slow enough to make a second program worth its build."""
        stores = self.work.stores
        test = packs_if_guarded if any(x.buffer.dtype in HALVES for x in stores) else packs
        return test(self.work.n, stores, width=width)

    @contextmanager
    def _each_band(self, totals: Fragment, height: int) -> Iterator[Size]:
        """Each iteration deals with the fragment's first rows and moves the others up, so that the
        code of the stores is written once."""
        count = totals.tile.rows // height
        with self.kernel.loop(Axis("band", count), 0, count, unroll=1) as band:
            yield band * height
            totals.shift_up(height)

    def _is_inside(self, row: Size | None, column: Size) -> Condition:
        sides = [(self.work.n, self.left + column, self.columns)]
        if row is not None:
            sides.append((self.work.m, self.top + row, self.rows))
        tests = [
            index(at) < x.extent for x, at, span in sides if not never_negative(-(x.extent % span))
        ]
        return all_of(*tests) if tests else True

    @contextmanager
    def _at(self, row: Size | None, column: Size, width: int) -> Iterator[Emitter]:
        kernel, work = self.kernel, self.work
        with kernel.when(self._is_inside(row, column)):
            if row is not None:
                place = self.top + row
                kernel.define(work.m, self.order.row(kernel, place) if self.order else place)
            if width == 1:
                kernel.define(work.n, self.left + column)
                yield Emitter(kernel)
            else:
                yield Packed(kernel, work.n, (self.left + column) // width, width=width)

    def _loaded(
        self, loads: Sequence[Load], row: Size | None, column: Size, width: int
    ) -> dict[Load, Variable]:
        """A 16-bit float stays as its bits, since converting it would wait for it."""
        raw = {x: replace(x, dtype=UINT16) if x.dtype in HALVES else x for x in loads}
        kept = {x: self.kernel.variable("ahead", register_type(raw[x].dtype, width)) for x in loads}
        if loads:
            with self._at(row, column, width) as emitter:
                for load, variable in kept.items():
                    variable.set(emitter.value(raw[load]))
        return kept

    def _in_vectors(self, totals: Fragment) -> None:
        """All loads of a band of rows are under way before the first is used."""
        work, share, (rows, vectors, (_, width, _), _) = self.work, self.share, totals.tile
        direct = _loads_to_start_early([store.element for store in work.stores])
        loads = [x for x in direct if work.n in leaves(x.offset)]
        by_row = [x for x in loads if work.m in leaves(x.offset)]
        by_column = [x for x in loads if x not in by_row]
        if _registers(by_column) * vectors * width > _MOST_IN_FLIGHT:
            by_column = []
        in_flight = _registers(by_row) * vectors * width
        if in_flight > 2 * _MOST_IN_FLIGHT:
            by_row = []
        most = (
            min(_MOST_IN_FLIGHT / in_flight, _LONGEST / vectors / effort(work.stores))
            if by_row
            else 1
        )
        height = max(x for x in (1, 2, 4) if x == 1 or (x <= most and rows % x == 0))

        constant = [self._loaded(by_column, None, column, width) for column in share.columns]
        with self._each_band(totals, height) as first:
            places = [
                (share.row(share.y, first + row), column, totals.rows[row][v], constant[v])
                for row in range(height)
                for v, column in enumerate(share.columns)
            ]
            ahead = [self._loaded(by_row, row, column, width) for row, column, *_ in places]
            for (row, column, total, common), own in zip(places, ahead, strict=True):
                with self._at(row, column, width) as emitter:
                    for load, raw in (common | own).items():
                        emitter.provide(load, self.kernel.let(_widened(raw, load)))
                    emitter.run(work.stores, total)

    def _pass_on(self, totals: Fragment) -> None:
        """Each work-item's first row, into local memory."""
        share, width = self.share, totals.tile.type.width
        vectors, word = self.words.as_vectors(width), self.words.element
        for column, total in zip(share.columns, totals.rows[0], strict=True):
            vectors[(share.y * self.columns + column) // width] = total.reinterpret(word)
        self.kernel.barrier()

    def _with_sums(self, totals: Fragment, sample: Sample, partials: PartialSums) -> None:
        """The totals are dealt out again, so that a work-item has sums for only a few columns."""
        kernel, work, lines = self.kernel, self.work, self.rows // totals.tile.rows
        width = WIDTH if packs(work.n, work.stores, *work.sampled) else 1
        across = self.columns // width
        down = max(x for x in range(1, self.group // across + 1) if lines % x == 0)
        grid = Grid(kernel, self.slot, down, across, width, self.left, self.words)
        takes_part: Condition = down * across == self.group or index(self.slot) < down * across
        sums, turns = RunningSums(kernel, sample, width), lines // down
        loads = _loads_to_start_early([*work.sampled, *(store.element for store in work.stores)])
        early = [x for x in loads if {work.m, work.n} <= {*leaves(x.offset)}]

        def finish(row: Size, line: Size, ahead: Mapping[Load, Variable]) -> None:
            with (
                kernel.when(takes_part),
                self._at(self.share.row(line, row), grid.x, width) as emitter,
            ):
                for load, raw in ahead.items():
                    emitter.provide(load, kernel.let(_widened(raw, load)))
                passed = self.words.as_vectors(width)[(line * self.columns + grid.x) // width]
                emitter.run(work.stores, kernel.let(passed.reinterpret(FLOAT), "total"))
                sums.add(emitter, sample)

        with self._each_band(totals, 1) as row:
            if takes_part is True and turns <= 2 and _registers(early) <= 4:
                own = [grid.y + turn * down for turn in range(turns)]
                rows = (self.share.row(line, row) for line in own)
                loaded = [self._loaded(early, at, grid.x, width) for at in rows]
                self._pass_on(totals)
                for line, ahead in zip(own, loaded, strict=True):
                    finish(row, line, ahead)
            else:
                self._pass_on(totals)
                with kernel.loop(Axis("tile_line", lines), grid.y, lines, down, unroll=1) as line:
                    finish(row, line, {})
            kernel.barrier()
        count = least(work.m.extent - self.top, self.rows)
        grid.keep(sums, partials, self.top // self.rows, count)

    def _singly(self, totals: Fragment) -> None:
        kernel, share, columns, type_ = self.kernel, self.share, self.columns, totals.tile.type
        places = Axis("place", self.rows // totals.tile.rows * columns)
        with self._each_band(totals, 1) as row:
            self._pass_on(totals)
            with (
                kernel.loop(places, self.slot, places.extent, self.group, unroll=1) as place,
                self._at(share.row(place // columns, row), place % columns, 1) as emitter,
            ):
                passed = kernel.let(self.words[place].reinterpret(type_), "total")
                emitter.run(self.work.stores, passed)
            kernel.barrier()


def _loads_to_start_early(roots: Sequence[Element]) -> list[Load]:
    """No gathers, and none beside a function that needs the registers and outlasts a load."""
    elements = list(elements_of(roots))
    if any(isinstance(x, Apply) and x.function in _LONG_FUNCTIONS for x in elements):
        return []
    return [x for x in elements if isinstance(x, Load) and not x.operands]


def _registers(loads: Sequence[Load]) -> int:
    """Compilers widen all that has arrived at once."""
    return sum(max(x.dtype.itemsize // 4, 1) for x in loads)


def _widened(raw: Value, load: Load) -> Value:
    return functions.from_memory(raw, load.dtype) if load.dtype in HALVES else raw
