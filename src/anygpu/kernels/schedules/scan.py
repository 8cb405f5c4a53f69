"""The scan family: running totals along one axis.

A CPU walks each line in order. A GPU cuts a long line into parts: it totals each part, scans those
totals, and then starts each part from the total of all before it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from anygpu.ir.build import neutral
from anygpu.ir.positions import ravel
from anygpu.ir.sizes import Axis, Size, as_factor, ceil_div, greatest, least, product, substitute
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.language.functions import Spelling
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Element,
    Scan,
    Store,
    effort,
    load,
    merge_axes,
    offsets_of,
    roughly_within,
)

_CPU_TASK = 32768  # elements for one work-item
_CPU_COLUMNS = 512
_TILES = 16  # in a part that a work-group scans


def schedule(work: Scan, title: str, profile: Profile) -> list[Section]:
    if profile.is_gpu:
        return _gpu(work, title, profile)
    return [_cpu_columns(work, title, profile) if work.inner else _cpu_rows(work, title)]


def _lines(work: Scan) -> Size:
    return product(axis.extent for axis in (*work.outer, *work.inner))


def _offset(work: Scan, along: Size, extent: Size) -> Size:
    coordinates = [*(x.expr() for x in work.outer), along, *(x.expr() for x in work.inner)]
    return ravel(
        coordinates, (*(x.extent for x in work.outer), extent, *(x.extent for x in work.inner))
    )


def _store(work: Scan, buffer: Buffer, along: Axis) -> list[Store]:
    offset = _offset(work, along.expr(), along.extent)
    return [Store(buffer, offset, Element("total", buffer.dtype))]


def _effort(work: Scan, extra: int) -> Size:
    combining = 40 if work.function == "logaddexp" else 1
    return work.target.count * (effort((), work.operand) + extra * combining)


def _neutral(work: Scan) -> str:
    return functions.constant(neutral(work.function, work.target.dtype), work.target.dtype)


def _combined(code: Code, work: Scan, a: str, b: str, width: int = 1) -> str:
    spelling, dtype = Spelling(width, code.helpers), work.target.dtype
    if work.function != "logaddexp":
        return spelling.apply(work.function, [a, b], dtype)
    high, low = (
        code.variable(spelling.type(dtype), spelling.apply(name, [a, b], dtype), name[:3])
        for name in ("maximum", "minimum")
    )
    twice = spelling.splat(functions.constant(math.log(2), dtype), dtype)  # infinities too
    return f"{high} + ({low} == {high} ? {twice} : log1p(exp({low} - {high})))"


def _walk(code: Code, work: Scan, start: Size, stop: Size, stores: bool) -> None:
    with code.loop(work.along, start, stop):
        code.line(f"total = {_combined(code, work, 'total', Emitter(code).value(work.operand))};")
        if stores:
            Emitter(code).run(_store(work, work.target, work.along), "total")


def _declare_total(code: Code, work: Scan) -> None:
    code.line(f"{functions.register_type(work.target.dtype)} total = {_neutral(work)};")


def _cpu_rows(work: Scan, title: str) -> Section:
    code, rows = Code(), _lines(work)
    rows_per_item = greatest(_CPU_TASK // work.along.extent, 1)
    items = ceil_div(rows, rows_per_item)
    first = Axis("item", items).expr() * rows_per_item
    with code.loop(Axis("row", rows), first, least(first + rows_per_item, rows)) as row:
        code.decode(work.outer, row)
        _declare_total(code, work)
        _walk(code, work, 0, work.along.extent, stores=True)
    return code.finish(title, items, _effort(work, 4))


def _cpu_columns(work: Scan, title: str, profile: Profile) -> Section:
    """A work-item takes a strip of columns, and combines each row with the one that it wrote."""
    code, stores = Code(), _store(work, work.target, work.along)
    (*middle, inner), renamed = merge_axes(work.inner, offsets_of(stores, work.operand))
    piece = Axis("piece", ceil_div(inner.extent, _CPU_COLUMNS))
    spread = [*work.outer, *middle, piece]
    items = product(axis.extent for axis in spread)
    code.decode(spread, Axis("item", items).expr())
    start = piece.expr() * _CPU_COLUMNS
    bounds = (start, least(start + _CPU_COLUMNS, inner.extent))
    width = vector_width(profile, inner.extent, work.target.dtype)
    before = load(work.target, substitute(stores[0].offset, {work.along: work.along.expr() - 1}))

    def begin(emitter: Emitter) -> None:
        emitter.run(stores, emitter.value(work.operand))

    def advance(emitter: Emitter) -> None:
        a, b = emitter.value(before), emitter.value(work.operand)
        total = _combined(code, work, a, b, emitter.width)
        emitter.run(stores, code.variable(emitter.spelling.type(work.target.dtype), total))

    sweep(code, {**renamed, work.along: 0}, inner, bounds, width, begin)
    with code.loop(work.along, 1, work.along.extent):
        sweep(code, renamed, inner, bounds, width, advance)
    return code.finish(title, items, _effort(work, 2))


@dataclass(frozen=True)
class _Pass:
    """One launch over parts of `chunk` elements."""

    work: Scan
    part: Axis
    chunk: Size
    totals: Buffer | None = None  # if given, each part's total is all that is stored
    carried: Buffer | None = None  # the scan of those totals
    code: Code = field(default_factory=Code)

    @property
    def start(self) -> Size:
        return self.part.expr() * self.chunk

    def begin(self, flat: Size) -> None:
        """Define the part's axes, and `total` as that of all the parts before it."""
        code, work = self.code, self.work
        code.decode([*work.outer, self.part, *work.inner], flat)
        _declare_total(code, work)
        if self.carried:
            with code.block("if (part > 0)"):
                before = load(self.carried, _offset(work, self.part.expr() - 1, self.part.extent))
                code.line(f"total = {Emitter(code).value(before)};")


def _gpu(work: Scan, title: str, profile: Profile) -> list[Section]:
    length, group = work.along.extent, profile.group_size
    by_rows = not work.inner and not roughly_within(length, 32)
    if by_rows:
        chunk, write = _TILES * group, _gpu_rows
    else:
        is_narrow = roughly_within(_lines(work), 4 * group * profile.compute_units)
        chunk, write = 64 if is_narrow else 1024, _gpu_columns
    if roughly_within(length, 2 * chunk):
        return [write(_Pass(work, Axis("part", 1), length), title, profile)]
    part = Axis("part", as_factor(ceil_div(length, chunk)))
    totals, carried = (Buffer(work.target.dtype, _lines(work) * part.extent) for _ in range(2))
    along = Axis("along", part.extent)
    operand = load(totals, _offset(work, along.expr(), along.extent))
    return [
        write(_Pass(work, part, chunk, totals=totals), f"{title}_part", profile),
        *_gpu(replace(work, along=along, operand=operand, target=carried), title, profile),
        write(_Pass(work, part, chunk, carried=carried), title, profile),
    ]


def _gpu_columns(stage: _Pass, title: str, profile: Profile) -> Section:
    """A work-item for each part of each line. Neighbours read neighbouring columns."""
    code, work = stage.code, stage.work
    items = _lines(work) * stage.part.extent
    stage.begin(Axis("item", items).expr())
    stop = least(stage.start + stage.chunk, work.along.extent)
    _walk(code, work, stage.start, stop, stores=not stage.totals)
    if stage.totals:
        Emitter(code).run(_store(work, stage.totals, stage.part), "total")
    return code.finish(title, items, _effort(work, 2))


def _gpu_rows(stage: _Pass, title: str, profile: Profile) -> Section:
    """Several work-items go through a part tile by tile, and scan each tile in local memory."""
    code, work, group = stage.code, stage.work, profile.group_size
    lanes = min(32, group) if roughly_within(stage.chunk, 512) else group
    rows, length = _lines(work) * stage.part.extent, work.along.extent
    items, c_type = (
        ceil_div(rows * lanes, group) * group,
        functions.register_type(work.target.dtype),
    )
    item = Axis("item", items).expr()
    code.line(f"__local {c_type} running[{group}];")
    code.line("const int slot = get_local_id(0);")
    lane = code.define(Axis("lane", lanes), item % lanes)
    # Surplus work-items repeat the last row, because all must reach the barriers.
    stage.begin(code.define(Axis("row", rows), least(item // lanes, rows - 1)))
    is_own = f"item / {lanes} == row"

    def scan_lanes(name: str) -> None:
        with code.block(f"for (int reach = 1; reach < {lanes}; reach *= 2)"):
            code.line(f"running[slot] = {name};")
            code.line("barrier(CLK_LOCAL_MEM_FENCE);")
            with code.block("if (lane >= reach)"):
                code.line(f"{name} = {_combined(code, work, 'running[slot - reach]', name)};")
            code.line("barrier(CLK_LOCAL_MEM_FENCE);")

    tiles = ceil_div(stage.chunk, lanes)
    with code.loop(Axis("tile", tiles), 0, tiles) as tile:
        code.define(work.along, stage.start + tile * lanes + lane)
        is_inside = f"{work.along.name} < {code.index(length)}"
        code.line(f"{c_type} value = {_neutral(work)};")
        with code.block(f"if ({is_inside})"):
            code.line(f"value = {Emitter(code).value(work.operand)};")
        if stage.totals:
            code.line(f"total = {_combined(code, work, 'total', 'value')};")
        else:
            scan_lanes("value")
            code.line(f"running[slot] = value = {_combined(code, work, 'total', 'value')};")
            code.line("barrier(CLK_LOCAL_MEM_FENCE);")
            code.line(f"total = running[slot - lane + {lanes - 1}];")
            code.line("barrier(CLK_LOCAL_MEM_FENCE);")
            with code.block(f"if ({is_inside} && {is_own})"):
                Emitter(code).run(_store(work, work.target, work.along), "value")
    if stage.totals:
        scan_lanes("total")
        with code.block(f"if (lane == {lanes - 1} && {is_own})"):
            Emitter(code).run(_store(work, stage.totals, stage.part), "total")
    return code.finish(title, items, _effort(work, 2 if stage.totals else 32), group)
