"""The contraction's CPU schedule: packed panels, and a tile of vector accumulators in registers.

A task owns a block of the result and walks k in slabs. It packs each slab of `b` so that it stays
in the second-level cache, and runs all its rows of `a` past it. The stores run on each finished
strip of rows while that is still in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, greatest, hint, least, same
from anygpu.kernels.language import Builder, Fragment, Operands, Pointer, Tile, index, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.left_operands import (
    BAND,
    ByTable,
    InBands,
    InPlace,
    Slab,
    Widened,
)
from anygpu.kernels.schedules.cpu.panels import Panels, is_transposed
from anygpu.kernels.schedules.cpu.strips import Listing, Strips
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, effort, is_affine, roughly_within, runs_along

_MOST_ROWS = 11 * BAND  # in one task
_WORTH_A_THREAD = 1 << 19  # multiply-adds
_SMALL_RESULT = 1 << 17  # elements; up to this, threads may each have a copy
_WIDE = 1024  # columns
_WHOLE = Axis("part", 1)


@dataclass(frozen=True)
class Blocking:
    width: int  # lanes in a vector
    rows: int  # the register tile has this many rows
    vectors: int  # of this many vectors
    deepest: int
    depth: Size  # of one slab
    block_rows: Size
    block_columns: Size

    @property
    def columns(self) -> int:
        return self.width * self.vectors


def _round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


def _threads(work: Contraction, profile: Profile) -> Size:
    volume = work.batch.extent * work.m.extent * work.n.extent * work.k.extent
    return least(greatest(volume // _WORTH_A_THREAD, 1), profile.compute_units)


def choose_blocking(work: Contraction, k: Size, threads: Size, profile: Profile) -> Blocking:
    batch, m, n = (axis.extent for axis in (work.batch, work.m, work.n))
    width = vector_width(profile, profile.simd_width, work.a.dtype)
    vectors = profile.registers // 8
    while vectors > 1 and roughly_within(n, width * vectors // 2, slack=2):
        vectors //= 2
    rows = 6 if vectors == profile.registers // 8 else 12
    if roughly_within(m, 4, slack=2):
        rows = 4
    deepest = 512 if profile.registers > 16 else 256
    depth = _round_up(ceil_div(k, ceil_div(k, deepest)), width)
    lines = max(depth, deepest // 4) if isinstance(depth, int) else deepest
    widest = profile.local_bytes // (lines * work.a.dtype.itemsize)
    # Threads that share rows each read all of `a`; those that share columns each pack all of `b`.
    shares, is_tall = ceil_div(threads, batch), hint(m) >= 4 * hint(n)
    across = _round_up(ceil_div(n, widest), 1 if is_tall else shares)
    block_columns = _round_up(ceil_div(n, across), width * vectors)
    down = _round_up(
        ceil_div(m, _MOST_ROWS), ceil_div(shares, 1 if is_tall else ceil_div(n, block_columns))
    )
    return Blocking(
        width, rows, vectors, deepest, depth, _round_up(ceil_div(m, down), rows), block_columns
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
    blocking = choose_blocking(work, k, _threads(work, profile), profile)
    # Preparing all of `a` first pays only if many tiles use it.
    is_narrow = roughly_within(n, _WIDE, slack=2)
    if (
        is_narrow
        or not is_affine(work.a, work.k)
        or roughly_within(m, 128)
        or roughly_within(k, 32)
    ):
        return [_Multiply(work, blocking, None, profile).write(title, _WHOLE, k)]
    strips = Strips(work, blocking.rows, blocking.depth)
    prepare = strips.prepare(f"{title}_strips", blocking.width)
    return [prepare, _Multiply(work, blocking, strips, profile).write(title, _WHOLE, k)]


def _left_operand(work: Contraction, blocking: Blocking) -> InPlace:
    if runs_along(work.a, work.m) > max(runs_along(work.a, work.k), 0):
        return InBands(work, blocking.rows, blocking.depth)
    if Widened.takes(work, blocking.width):
        return Widened(work, blocking.rows, blocking.depth, blocking.width)
    if not is_affine(work.a, work.k) and ByTable.takes(work):
        return ByTable(work, blocking.rows, blocking.deepest)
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
        vector = register_type(work.a.dtype, blocking.width)
        self.tile = Tile(blocking.rows, blocking.vectors, vector, "fma")

    def write(self, title: str, part: Axis, length: Size) -> Section:
        work, blocking, kernel = self.work, self.blocking, self.kernel
        m, n, k = work.m.extent, work.n.extent, work.k.extent
        down = Axis("down", ceil_div(m, blocking.block_rows))
        across = Axis("across", ceil_div(n, blocking.block_columns))
        tasks = part.extent * work.batch.extent * down.extent * across.extent
        items = least(tasks, 8 * self.profile.compute_units)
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

        with kernel.loop(Axis("task", tasks), item, tasks, items) as task:
            kernel.decode([part, work.batch, down, across], task)
            first = kernel.define(Axis("first_row", m), down.expr() * blocking.block_rows)
            last = least(first + blocking.block_rows, m)
            left = kernel.define(Axis("left", n), across.expr() * blocking.block_columns)
            right = kernel.define(Axis("right", n + 1), least(left + blocking.block_columns, n))
            start = 0 if same(part.extent, 1) else part.expr() * length
            start = kernel.define(Axis("start", k), start)
            end = kernel.define(Axis("end", k + 1), least(start + length, k))
            with kernel.loop(Axis("front", k), start, end, blocking.depth) as front:
                back = kernel.define(Axis("back", k + 1), least(front + blocking.depth, end))
                room = blocking.deepest if drops_zero_rows else 0
                depth, used = panels.pack(left, right, front, back, room)
                slab = Slab(kernel, band, first, front, depth, used)
                self.left.begin_slab(slab)
                if self.strips:
                    self.strips.forget_finiteness(kernel)
                with kernel.loop(Axis("top", m), first, last, blocking.rows) as top:
                    at = (blocking.depth + keeps_totals * (top - first)) * blocking.block_columns
                    totals = kernel.pointer("totals", own + at)
                    self.left.begin_strip(slab, top)
                    listing = None
                    if self.strips:
                        listing = self.strips.listing(slab, top, panels, right - left)
                    with kernel.loop(Axis("edge", n), left, right, blocking.columns) as edge:
                        loads = self._loads(slab, top, panels.panel(edge - left), listing)
                        self._add_tile(loads, totals + (edge - left), front, start)
                    with kernel.when(index(back).equals(end)):
                        self._finish(totals, top, left, right)
        total = work.batch.extent * m * n * (k // 2 + effort(work.stores))
        return kernel.finish(title, items, total)

    def _loads(
        self, slab: Slab, top: Size, panel: Pointer, listing: Listing | None
    ) -> Iterator[Operands]:
        kernel, vectors, line = self.kernel, self.tile.vectors, Axis("line", self.work.k.extent)
        read = self.left.reader(slab, top)

        def operands(at: Size) -> Operands:
            right = [kernel.let((panel + at * vectors)[v]) for v in range(vectors)]
            return Operands(read(at), right.__getitem__)

        if listing:
            with kernel.when(listing.applies), listing.lines(kernel, line) as at:
                yield operands(at)
        with (
            kernel.otherwise() if listing else kernel.scope(),
            kernel.loop(line, 0, slab.depth, unroll=2) as at,
        ):
            yield operands(at)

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

    def _finish(self, totals: Pointer, top: Size, left: Size, right: Size) -> None:
        work, blocking, kernel = self.work, self.blocking, self.kernel
        at = (work.m.expr() - top) * blocking.block_columns + work.n.expr() - left
        with kernel.loop(work.m, top, least(top + blocking.rows, work.m.extent)):
            width = vector_width(self.profile, work.n.extent, work.a.dtype)
            for emitter in sweep(kernel, {}, work.n, (left, right), width):
                emitter.run(work.stores, kernel.let(totals.load(at, emitter.width)))
