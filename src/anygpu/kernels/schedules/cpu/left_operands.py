"""The ways in which the CPU's register tile reads a contraction's left operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from anygpu.ir.dtypes import HALVES
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Size,
    as_factor,
    by_position,
    ceil_div,
    least,
    leaves,
    same,
    substitute,
)
from anygpu.kernels.language import (
    LONG,
    Builder,
    Pointer,
    Value,
    functions,
    index,
    register_type,
    vector,
)
from anygpu.kernels.schedules.cpu.lookahead import Lookahead, far_loads, is_far
from anygpu.kernels.schedules.cpu.panels import AHEAD
from anygpu.kernels.schedules.cpu.vectors import aligned, prefetch
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.work import Contraction, Element, Load, elements_of, runs_along, stride

# Called with a line of the slab, it gives what loads the value for each row of the tile.
Reader: TypeAlias = Callable[[Size], Callable[[int], Value]]

BAND = 96  # rows; a multiple of every tile height and of the vector width
_PIECE, _VECTOR = 24, 8  # rows of a band that are copied together, and in one load
_CACHE_LINE = 16  # elements


class Slab(NamedTuple):
    """The stretch of k that a task is working on."""

    kernel: Builder
    band: Pointer  # the work-item's scratch memory for this operand
    first_row: Size  # of the task
    front: Size
    depth: Size  # the number of its lines
    used: Pointer | None  # where each line is, counted from the front, if some were dropped


def _is_contiguous(element: Element, axis: Axis, width: int) -> bool:
    """Whether it has loads, and each aligned vector along the axis is in one piece."""
    lane, chunk = Axis("lane", width), Axis("chunk", ceil_div(axis.extent, width))
    at: dict[Atom, Size] = {axis: chunk.expr() * width + lane.expr()}
    loads = [x for x in elements_of([element]) if x.kind == "load"]
    return {str(stride(substitute(x.offset, at), lane)) for x in loads} == {"1"}


class InPlace:
    """For an operand whose rows are contiguous."""

    scratch: Size = 0  # elements for each work-item

    def __init__(self, work: Contraction, rows: int) -> None:
        self.work, self.rows = work, rows

    def begin_slab(self, slab: Slab) -> None:
        pass

    def begin_strip(self, slab: Slab, top: Size) -> None:
        pass

    def is_far(self) -> bool:
        """Whether `look_ahead` has anything to list."""
        return bool(far_loads([self.work.a], self.work.k))

    def look_ahead(self, ahead: Lookahead, slab: Slab, top: Size, last: Size) -> None:
        """Lists what is read after the strip at `top`. The task's rows end at `last`."""
        work, following = self.work, top + self.rows
        places = [(x.buffer, x.offset) for x in far_loads([work.a], work.k)]
        rows = (work.m, following, least(following + self.rows, last))
        ahead.add_block(places, rows, (work.k, slab.front, slab.front + slab.depth))

    def _row(self, kernel: Builder, top: Size, row: int) -> Size:
        m = self.work.m.extent
        return kernel.define(Axis(f"m_{row}", m), least(top + row, m - 1))

    def reader(self, slab: Slab, top: Size) -> Reader:
        kernel, work = slab.kernel, self.work
        rows = [self._row(kernel, top, row) for row in range(self.rows)]

        def read(line: Size) -> Callable[[int], Value]:
            kernel.define(work.k, slab.front + line)
            return lambda row: Emitter(kernel, {work.m: rows[row]}).value(work.a)

        return read


class Widened(InPlace):
    """For rows that need work, such as 16-bit floats. It is done once for a strip, in vectors."""

    def __init__(self, work: Contraction, rows: int, depth: Size, width: int) -> None:
        super().__init__(work, rows)
        self._depth, self._width, self.scratch = depth, width, rows * depth

    @staticmethod
    def takes(work: Contraction, width: int) -> bool:
        return work.a.kind == "cast" and _is_contiguous(work.a, work.k, width)

    def begin_strip(self, slab: Slab, top: Size) -> None:
        kernel, work, width = slab.kernel, self.work, self._width
        chunks, whole = Axis("chunk", ceil_div(work.k.extent, width)), slab.depth // width
        with kernel.loop(Axis("own", self.rows), 0, self.rows) as own:
            kernel.define(work.m, least(top + own, work.m.extent - 1))
            to = kernel.pointer("to", slab.band + own * self._depth)
            with kernel.loop(Axis("piece", chunks.extent), 0, whole) as piece:
                chunk = kernel.define(chunks, slab.front // width + piece)
                to.store(piece * width, aligned(kernel, {}, work.k, chunk, width).value(work.a))
            lines = Axis("line", self._depth)
            with kernel.loop(lines, whole * width, slab.depth, unroll="rolled") as line:
                kernel.define(work.k, slab.front + line)
                to[line] = Emitter(kernel).value(work.a)

    def reader(self, slab: Slab, top: Size) -> Reader:
        return lambda line: lambda row: (slab.band + line)[row * self._depth]


class ByTable(InPlace):
    """For a convolution's windows: a pointer for each row, plus a shift for each line of k."""

    _shifts: Pointer

    def __init__(self, work: Contraction, rows: int, deepest: int, width: int) -> None:
        super().__init__(work, rows)
        load = self._loaded(work.a)
        assert isinstance(load, Load)  # see `takes`
        self._deepest, self._load = deepest, load
        self._start = substitute(self._load.offset, {work.k: 0})
        self._waits_for_memory = width >= _CACHE_LINE and is_far(load.buffer)

    @classmethod
    def distances(cls, work: Contraction, rows: int) -> list[int] | None:
        """From a strip's first row to each of its rows, if all strips are whole and alike. One
        pointer then serves them; a dozen would not fit in the processor's registers."""
        if not same(work.m.extent % rows, 0):
            return None
        offset = substitute(cls._loaded(work.a).offset, {work.k: 0})
        top = Axis("strip", as_factor(work.m.extent // rows)).expr() * rows
        starts = [substitute(offset, {work.m: top + row}) for row in range(rows)]
        found = [x for start in starts if isinstance(x := start - starts[0], int)]
        return found if len(found) == rows else None

    def is_far(self) -> bool:
        return False  # windows overlap, so most of what a strip reads is in the cache

    @staticmethod
    def _loaded(a: Element) -> Element:
        return a.operands[0] if a.kind == "cast" and a.operands[0].dtype in HALVES else a

    @classmethod
    def takes(cls, work: Contraction) -> bool:
        load = cls._loaded(work.a)
        terms = (
            {x for atom in term for x in leaves(atom.expr())} for term in by_position(load.offset)
        )
        return (
            load.kind == "load"
            and not load.operands
            and not any({work.m, work.k} <= x for x in terms)
        )

    def begin_slab(self, slab: Slab) -> None:
        kernel, work = slab.kernel, self.work
        self._shifts = kernel.array("shifts", LONG, self._deepest)
        with kernel.loop(Axis("line", self._deepest), 0, slab.depth) as line:
            kernel.define(work.k, slab.front + line)
            self._shifts[line] = substitute(self._load.offset - self._start, {work.m: 0})

    def reader(self, slab: Slab, top: Size) -> Reader:
        kernel, work, source = slab.kernel, self.work, slab.kernel.buffer(self._load.buffer)
        distances = self.distances(work, self.rows)
        rows = [self._row(kernel, top, row) for row in range(1 if distances else self.rows)]
        starts = [source + substitute(self._start, {work.m: row}) for row in rows]
        windows = [kernel.pointer("window", start) for start in starts]

        def value(stored: Value) -> Value:
            loaded = functions.from_memory(stored, self._load.dtype)
            return loaded.convert(register_type(work.a.dtype))

        def read(line: Size) -> Callable[[int], Value]:
            if not distances:
                return lambda row: value(windows[row][self._shifts[line]])
            first = kernel.pointer("first", windows[0] + self._shifts[line])
            if self._waits_for_memory and distances[1] >= _CACHE_LINE:
                # The lines of k that share a cache line each fetch it for one of the coming rows.
                first.prefetch((self.rows + line % _CACHE_LINE) * distances[1])
            return lambda row: value(first[distances[row]])

        return read


class InBands(InPlace):
    """For an operand whose columns are contiguous: a band of rows at a time is copied close, as
    [strip][line of k][row]."""

    def __init__(self, work: Contraction, rows: int, depth: Size) -> None:
        super().__init__(work, rows)
        # A strip's line is stored as a whole vector, whose surplus the next line overwrites.
        self._depth, self._pitch, self.scratch = depth, depth + 1, BAND * (depth + 1)

    @staticmethod
    def takes(work: Contraction) -> bool:
        return runs_along(work.a, work.m) > max(runs_along(work.a, work.k), 0)

    @staticmethod
    def gathers(work: Contraction) -> bool:
        """Whether its vectors would be loaded lane by lane, like a colour image's windows."""
        return not _is_contiguous(work.a, work.m, _VECTOR)

    def begin_strip(self, slab: Slab, top: Size) -> None:
        kernel, work, rows, pieces = slab.kernel, self.work, self.rows, BAND // _PIECE
        with (
            kernel.when(index((top - slab.first_row) % BAND).equals(0)),
            kernel.loop(Axis("line", self._depth), 0, slab.depth) as line,
        ):
            k = kernel.define(work.k, slab.front + (slab.used[line] if slab.used else line))
            with kernel.loop(Axis("piece", pieces), 0, pieces) as piece:
                start = top + piece * _PIECE
                to = kernel.pointer("to", slab.band + (piece * _PIECE * self._pitch + line * rows))
                # Where the rows fill whole vectors, the last piece repeats the last of those.
                is_even = same(work.m.extent % _VECTOR, 0)
                with kernel.when(index(start + (1 if is_even else _PIECE)) <= work.m.extent):
                    self._copy_piece(kernel, to, start // _VECTOR, k)
                if is_even:
                    return
                # The rows past the end stay as they are: their totals are never stored.
                lanes, rest = Axis("lane", _PIECE), work.m.extent - start
                with kernel.otherwise(), kernel.loop(lanes, 0, rest, unroll="rolled") as lane:
                    kernel.define(work.m, start + lane)
                    at = lane // rows * rows * self._pitch + lane % rows
                    to[at] = Emitter(kernel).value(work.a)

    def _copy_piece(self, kernel: Builder, to: Pointer, first_chunk: Size, k: Size) -> None:
        work, width, values = self.work, 1 << (self.rows - 1).bit_length(), list[Value]()
        for number in range(_PIECE // _VECTOR):
            chunks = Axis(f"chunk{number}", ceil_div(work.m.extent, _VECTOR))
            chunk = kernel.define(chunks, least(first_chunk + number, chunks.extent - 1))
            if number % 2 == 0:
                prefetch(kernel, work.a, {work.k: k + AHEAD, work.m: chunk * _VECTOR})
            loaded = aligned(kernel, {}, work.m, chunk, _VECTOR).value(work.a)
            values += map(loaded.lane, range(_VECTOR))
        for row in range(0, _PIECE, self.rows):
            to.store(row * self._pitch, vector((2 * values)[row : row + width]))

    def is_far(self) -> bool:
        return False  # the next band's lines lie so far apart that they would evict each other

    def reader(self, slab: Slab, top: Size) -> Reader:
        own = slab.kernel.define(Axis("in_band", BAND), (top - slab.first_row) % BAND)
        strip = slab.kernel.pointer("strip", slab.band + own * self._pitch)
        return lambda line: lambda row: (strip + line * self.rows)[row]
