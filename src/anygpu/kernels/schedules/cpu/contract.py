"""The contraction's CPU schedule: packed panels, and a tile of vector accumulators in registers.

A task owns a block of the result and walks k in slabs. It packs each slab of `b` so that it stays
in the second-level cache, and runs all its rows of `a` past it. The stores run on each finished
strip of rows while that is still in the first-level cache. Meanwhile, what comes next is fetched.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from anygpu.ir.symbolic.expected import expected, is_general, usual
from anygpu.ir.symbolic.positions import unravel
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, greatest, hint, least, same, substitute
from anygpu.kernels.language import (
    INDEX,
    Builder,
    Fragment,
    Operands,
    Pointer,
    Tile,
    Unroll,
    Value,
    index,
    register_type,
    select,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.columns import Part
from anygpu.kernels.schedules.cpu.left_operands import (
    BAND,
    ByTable,
    InBands,
    InPlace,
    Slab,
    Widened,
)
from anygpu.kernels.schedules.cpu.lookahead import Lookahead, far_loads
from anygpu.kernels.schedules.cpu.panels import Panels, is_transposed
from anygpu.kernels.schedules.cpu.strips import Listing, Strips
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Contraction,
    PartialSums,
    effort,
    favours_within,
    is_affine,
    load,
    roughly_within,
)

_MOST_ROWS = 11 * BAND  # in one task
_WORTH_A_THREAD = 1 << 19  # multiply-adds
_SMALL_RESULT = 1 << 17  # elements; up to this, threads may each have a copy
_WIDE = 1024  # columns
_FEW_ROWS = _MOST_ROWS // 2
_FETCHING_STRIPS = 32
_GENERAL_DEPTH = 256
_WHOLE = Axis("part", 1)

Span: TypeAlias = tuple[Size, Size]  # a start and a stop


class _Block(NamedTuple):
    """A part of the product."""

    batch: Size
    rows: Span
    columns: Span
    lines: Span


@dataclass(frozen=True)
class Blocking:
    width: int  # lanes in a vector
    rows: int  # the register tile has this many rows
    vectors: int  # of this many vectors
    deepest: int
    depth: Size  # of one slab
    block_rows: Size
    block_columns: Size
    fetches_slabs: bool  # whether the cache has room for the next slab too

    @property
    def columns(self) -> int:
        return self.width * self.vectors


def _round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


def _threads(work: Contraction, profile: Profile) -> Size:
    return least(greatest(work.volume // _WORTH_A_THREAD, 1), profile.compute_units)


def choose_blocking(
    work: Contraction, k: Size, threads: Size, profile: Profile, is_direct: bool = True
) -> Blocking:
    batch, m, n = (axis.extent for axis in (work.batch, work.m, work.n))
    width = vector_width(profile, profile.simd_width, work.a.dtype)
    vectors = profile.registers // 8
    while vectors > 1 and favours_within(n, width * vectors // 2, slack=2):
        vectors //= 2
    rows = 6 if vectors == profile.registers // 8 else 12
    if isinstance(n, int) and 2 * width < n < _WIDE // 4:  # such as 48 or 96 channels
        waste = _round_up(n, width * max(vectors, profile.registers // 8)) - n
        if _round_up(n, 3 * width) - n < waste:
            vectors, rows = 3, profile.registers // 4
    if favours_within(m, 4, slack=2):
        rows = 4
    elif rows > 8 and _reads_by_table(work, width):
        options = (16, 12, 8) if 16 * vectors < profile.registers - 2 else (12, 8)
        rows = next((x for x in options if ByTable.distances(work, x)), 8)
    deepest, room = 512 if profile.registers > 16 else 256, profile.local_bytes
    # Few rows soon use up a slab, so packing it must not wait for memory.
    has_few_rows = bool(far_loads([work.b], work.n)) and favours_within(m, _FEW_ROWS, slack=2)
    if fetches_slabs := has_few_rows or (is_direct and InBands.takes(work)):
        has_few_totals = expected(m) * min(expected(n), 512) * work.a.dtype.itemsize <= 2 * room
        deepest, room = 128 if has_few_totals else 256, room // 2
    if is_general(work.volume):  # slabs decide the order of sums
        deepest = _GENERAL_DEPTH
    depth = _round_up(ceil_div(k, ceil_div(k, deepest)), width)
    lines = max(usual(depth) or deepest, deepest // 4)
    widest = room // (lines * work.a.dtype.itemsize)
    # Threads that share rows each read all of `a`; those that share columns each pack all of `b`.
    shares, is_tall = ceil_div(threads, batch), expected(m) >= 4 * expected(n)
    across = _round_up(ceil_div(n, widest), 1 if is_tall else shares)
    block_columns = _round_up(ceil_div(n, across), width * vectors)
    down = _round_up(
        ceil_div(m, _MOST_ROWS), ceil_div(shares, 1 if is_tall else ceil_div(n, block_columns))
    )
    return Blocking(
        width,
        rows,
        vectors,
        deepest,
        depth,
        _round_up(ceil_div(m, down), rows),
        block_columns,
        fetches_slabs,
    )


def part_length(work: Contraction, profile: Profile) -> Size | None:
    """Of each thread's part of k, if that is split."""
    m, n, k = work.m.extent, work.n.extent, work.k.extent
    if (
        profile.compute_units > 1
        and hint(k) >= 4 * max(hint(m), hint(n), 256)
        and roughly_within(work.batch.extent * m * n, _SMALL_RESULT)
    ):
        return _round_up(ceil_div(k, _threads(work, profile)), profile.simd_width)
    return None


def schedule_parts(
    work: Contraction, part: Axis, length: Size, title: str, profile: Profile
) -> Section:
    blocking = choose_blocking(work, length, 1, profile)
    return _Multiply(work, blocking, None, profile).write(title, part, length)


def schedule(work: Contraction, title: str, profile: Profile) -> list[Section]:
    m, n, k = work.m.extent, work.n.extent, work.k.extent
    # Preparing all of `a` first pays only if many tiles use it.
    is_direct = (
        favours_within(n, _WIDE, slack=2)
        or not is_affine(work.a, work.k)
        or favours_within(m, 128)
        or favours_within(k, 32)
    )
    blocking = choose_blocking(work, k, _threads(work, profile), profile, is_direct)
    if is_direct:
        return [_Multiply(work, blocking, None, profile).write(title, _WHOLE, k)]
    strips = Strips(work, blocking.rows, blocking.depth)
    prepare = strips.prepare(f"{title}_strips", blocking.width)
    return [prepare, _Multiply(work, blocking, strips, profile).write(title, _WHOLE, k)]


def _reads_by_table(work: Contraction, width: int) -> bool:
    if not ByTable.takes(work):
        return False
    has_windows = not is_affine(work.a, work.k)
    if InBands.takes(work):
        return InBands.gathers(work) or (has_windows and work.a.kind == "load")
    return has_windows and not Widened.takes(work, width)


def _left_operand(work: Contraction, blocking: Blocking) -> InPlace:
    if _reads_by_table(work, blocking.width):
        return ByTable(work, blocking.rows, blocking.deepest, blocking.width)
    if InBands.takes(work):
        return InBands(work, blocking.rows, blocking.depth)
    if Widened.takes(work, blocking.width):
        return Widened(work, blocking.rows, blocking.depth, blocking.width)
    return InPlace(work, blocking.rows)


class _Multiply:
    def __init__(
        self, work: Contraction, blocking: Blocking, strips: Strips | None, profile: Profile
    ) -> None:
        self.profile, self.strips, self.kernel = profile, strips, Builder()
        work = replace(work, skips_zero_rows=work.skips_zero_rows and not is_transposed(work))
        self.left = strips if strips and strips.copy else _left_operand(work, blocking)
        if isinstance(self.left, InBands):
            blocking = replace(blocking, block_rows=_round_up(blocking.block_rows, BAND))
        self.work, self.blocking = work, blocking
        self._width = vector_width(profile, work.n.extent, work.a.dtype)
        vector = register_type(work.a.dtype, blocking.width)
        self.tile = Tile(blocking.rows, blocking.vectors, vector, "fma")

    def write(self, title: str, part: Axis, length: Size) -> Section:
        work, blocking, kernel = self.work, self.blocking, self.kernel
        m, n, k = work.m.extent, work.n.extent, work.k.extent
        down = Axis("down", ceil_div(m, blocking.block_rows))
        across = Axis("across", ceil_div(n, blocking.block_columns))
        tasks = part.extent * work.batch.extent * down.extent * across.extent
        # A work-item can fetch ahead only for its own tasks.
        items = least(tasks, (4 if blocking.fetches_slabs else 8) * self.profile.compute_units)
        # With one slab, a strip of totals is finished at once, and all strips share one place.
        keeps_totals = least(ceil_div(length, blocking.depth) - 1, 1)
        total_rows = blocking.rows + keeps_totals * (blocking.block_rows - blocking.rows)
        # A work-item's scratch memory holds the panels, the totals, and a band of `a`.
        before_band = (blocking.depth + total_rows) * blocking.block_columns
        each, item = before_band + self.left.scratch, kernel.item(items)
        scratch = kernel.buffer(Buffer(work.a.dtype, items * each), written=True)
        own = kernel.pointer("panels", scratch + item * each)
        band = own if same(self.left.scratch, 0) else kernel.pointer("band", own + before_band)
        panels = Panels(kernel, work, own, self.tile, blocking.depth)
        drops_zero_rows = isinstance(self.left, InBands) and work.skips_zero_rows
        partials = PartialSums.of(work.sample, down.extent, n) if work.sample else None
        self._ahead = Lookahead(kernel, own) if self._looks_ahead() else None

        def block_at(task: Size) -> _Block:
            extents = (part.extent, work.batch.extent, down.extent, across.extent)
            share, batch, row, column = unravel(task, extents)
            top, left = row * blocking.block_rows, column * blocking.block_columns
            return _Block(
                batch,
                (top, least(top + blocking.block_rows, m)),
                (left, least(left + blocking.block_columns, n)),
                (share * length, least(share * length + length, k)),
            )

        def slab_after(task: Size, back: Size, end: Size) -> _Block:
            """In this task, or else in the work-item's next one."""
            is_last = index(back).equals(end)
            number = select(is_last, least(task + items, tasks - 1), task)
            block = block_at(kernel.define(Axis("next_task", tasks), number))
            front = kernel.define(Axis("next_front", k), select(is_last, block.lines[0], back))
            return block._replace(lines=(front, least(front + blocking.depth, block.lines[1])))

        with kernel.loop(Axis("task", tasks), item, tasks, items) as task:
            kernel.decode([part, work.batch, down, across], task)
            block = block_at(task)
            first, last = kernel.define(Axis("first_row", m), block.rows[0]), block.rows[1]
            left = kernel.define(Axis("left", n), block.columns[0])
            right = kernel.define(Axis("right", n + 1), block.columns[1])
            start = kernel.define(Axis("start", k), block.lines[0])
            end = kernel.define(Axis("end", k + 1), block.lines[1])
            sums = None
            if partials:
                sums = Part(kernel, partials, down.expr(), work.n, (left, right), self._width)
            with kernel.loop(Axis("front", k), start, end, blocking.depth) as front:
                back = kernel.define(Axis("back", k + 1), least(front + blocking.depth, end))
                room = blocking.deepest if drops_zero_rows else 0
                depth, used = panels.pack(left, right, front, back, room)
                slab = Slab(kernel, band, first, front, depth, used)
                self.left.begin_slab(slab)
                following = slab_after(task, back, end) if self._fetches_slabs() else None
                if self.strips:
                    self.strips.forget_finiteness(kernel)
                with kernel.loop(Axis("top", m), first, last, blocking.rows) as top:
                    at = (blocking.depth + keeps_totals * (top - first)) * blocking.block_columns
                    totals = kernel.pointer("totals", own + at)
                    self.left.begin_strip(slab, top)
                    listing = None
                    if self.strips:
                        listing = self.strips.listing(slab, top, panels, right - left)
                    if ahead := self._ahead:
                        lines = listing.lines(depth) if listing else index(depth)
                        with ahead.listing(ceil_div(right - left, blocking.columns), lines):
                            self._list(ahead, slab, (top, last), (left, right), (back, end))
                            if following:
                                self._list_slab(ahead, following, (first, last), top)
                            if self._has_far_totals(length):
                                count = keeps_totals * blocking.rows * blocking.block_columns
                                ahead.add_stretch(totals + count, count)
                    with kernel.loop(Axis("edge", n), left, right, blocking.columns) as edge:
                        loads = self._loads(slab, top, panels.panel(edge - left), listing)
                        self._add_tile(loads, totals + (edge - left), front, start)
                    with kernel.when(index(back).equals(end)):
                        self._finish(totals, top, left, right, sums)
            if sums:
                sums.keep_count()
        total = work.batch.extent * m * n * (k // 2 + effort(work.stores, *work.sampled))
        return replace(kernel.finish(title, items, total), partials=partials)

    def _far(self) -> list[tuple[Buffer, Size]]:
        """What the epilogue reads, and what it writes through the cache."""
        work = self.work
        loads = far_loads([*work.sampled, *(store.element for store in work.stores)], work.n)
        written = [load(x.buffer, x.offset) for x in work.stores]
        loads += [x for x in far_loads(written, work.n) if not self.kernel.streams(x.buffer)]
        return [(x.buffer, x.offset) for x in loads]

    def _has_far_totals(self, length: Size) -> bool:
        blocking, itemsize = self.blocking, self.work.a.dtype.itemsize
        nbytes = expected(blocking.block_rows * blocking.block_columns) * itemsize
        return expected(length) > expected(blocking.depth) and nbytes > self.profile.local_bytes

    def _fetches_slabs(self) -> bool:
        return self.blocking.fetches_slabs and bool(far_loads([self.work.b], self.work.n))

    def _looks_ahead(self) -> bool:
        return self.left.is_far() or self._fetches_slabs() or bool(self._far())

    def _list(self, ahead: Lookahead, slab: Slab, rows: Span, columns: Span, rest: Span) -> None:
        """What is needed after a strip. `rows` start with it, and `rest` is k after this slab."""
        work, blocking, (top, last), (back, end) = self.work, self.blocking, rows, rest
        with self.kernel.when(index(back).equals(end)):
            strip = (work.m, top, least(top + blocking.rows, last))
            ahead.add_block(self._far(), strip, (work.n, *columns))
        if self.left.is_far():
            self.left.look_ahead(ahead, slab, top, last)

    def _list_slab(self, ahead: Lookahead, block: _Block, rows: Span, top: Size) -> None:
        """The last strips of the rows each take a share of the next slab's operands."""
        work, blocking, kernel = self.work, self.blocking, self.kernel
        strips = least(ceil_div(rows[1] - rows[0], blocking.rows), _FETCHING_STRIPS)
        later = (rows[1] - 1 - top) // blocking.rows
        operands = [(work.b, (work.n, *block.columns))]
        nbytes = expected(blocking.block_rows * blocking.depth) * work.a.dtype.itemsize
        if InBands.takes(work) and 3 * nbytes <= self.profile.local_bytes:
            operands.append((work.a, (work.m, *block.rows)))
        with kernel.when(index(later) < strips):
            start, stop = block.lines
            share = ceil_div(stop - start, strips)
            first = start + (strips - 1 - later) * share
            for operand, along in operands:
                places = [
                    (x.buffer, substitute(x.offset, {work.batch: block.batch}))
                    for x in far_loads([operand], along[0])
                ]
                ahead.add_block(places, (work.k, first, least(first + share, stop)), along)

    def _counting(self, count: Value, unroll: Unroll) -> AbstractContextManager[Value]:
        if self._ahead:
            return self._ahead.counting(count, unroll)
        return self.kernel.count("entry", INDEX, 0, count, unroll=unroll)

    def _loads(
        self, slab: Slab, top: Size, panel: Pointer, listing: Listing | None
    ) -> Iterator[Operands]:
        kernel, vectors, line = self.kernel, self.tile.vectors, Axis("line", self.work.k.extent)
        read = self.left.reader(slab, top)

        def operands(at: Size) -> Operands:
            right = [kernel.let((panel + at * vectors)[v]) for v in range(vectors)]
            return Operands(read(at), right.__getitem__)

        if listing:
            with kernel.when(listing.applies), self._counting(listing.length, None) as entry:
                yield operands(kernel.define(line, listing.line(entry)))
        with (
            kernel.otherwise() if listing else kernel.scope(),
            self._counting(index(slab.depth), 2) as entry,
        ):
            yield operands(kernel.define(line, entry))

    def _add_tile(
        self, loads: Iterator[Operands], totals: Pointer, front: Size, start: Size
    ) -> None:
        kernel, stride = self.kernel, self.blocking.block_columns

        def epilogue(fragment: Fragment) -> None:
            with kernel.when(index(front).equals(start)):
                fragment.store(lambda row: totals + row * stride)
            with kernel.otherwise():
                fragment.store(lambda row: totals + row * stride, add=True)

        tiled_product(kernel, self.tile, loads, epilogue)

    def _finish(
        self, totals: Pointer, top: Size, left: Size, right: Size, sums: Part | None
    ) -> None:
        work, blocking, kernel = self.work, self.blocking, self.kernel
        at = (work.m.expr() - top) * blocking.block_columns + work.n.expr() - left
        with (
            kernel.loop(work.m, top, least(top + blocking.rows, work.m.extent)),
            sums.row() if sums else nullcontext(),
        ):
            for emitter in sweep(kernel, {}, work.n, (left, right), self._width):
                emitter.run(work.stores, kernel.let(totals.load(at, emitter.width)))
                if sums and work.sample:
                    sums.add(emitter, [work.sample])
