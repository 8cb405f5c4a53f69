"""The sort family: for each row, the positions of its smallest unsigned keys, in a stable order.

A CPU sorts a row by its keys' bytes, or by insertion if few positions are wanted. A GPU sorts tiles
in local memory and then merges them: each key counts those that go before it, so none waits for
another. Keys that are already too far back in their run are dropped on the way.
"""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.sizes import Axis, Size, as_factor, ceil_div, least, product
from anygpu.kernels.language.code import Code
from anygpu.kernels.language.functions import memory_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Sort, effort, roughly_within

_WAYS = 4  # runs that one merge joins
_MOST_INSERTED = 32


def schedule(work: Sort, title: str, profile: Profile) -> list[Section]:
    return _gpu(work, title, profile) if profile.is_gpu else [_cpu(work, title, profile)]


def _rows(work: Sort) -> Size:
    return as_factor(product(axis.extent for axis in work.rows))


@dataclass(frozen=True)
class _Listing:
    """Keys, with the positions that they came from."""

    keys: Buffer
    positions: Buffer

    @staticmethod
    def new(work: Sort, count: Size) -> _Listing:
        return _Listing(Buffer(work.key.dtype, count), Buffer(work.target.dtype, count))


def _cpu(work: Sort, title: str, profile: Profile) -> Section:
    code, rows = Code(), _rows(work)
    items = least(rows, 4 * profile.compute_units)
    inserts = roughly_within(work.count, _MOST_INSERTED)
    room = work.count if inserts else 2 * work.along.extent
    scratch, item = _Listing.new(work, items * room), Axis("item", items).expr()
    code.pointer(memory_type(work.key.dtype), "keys", code.buffer(scratch.keys, True), item * room)
    c_type, share = memory_type(work.target.dtype), ceil_div(rows, items)
    if not inserts:
        code.pointer(c_type, "positions", code.buffer(scratch.positions, True), item * room)
    code.line(f"const index wanted = {code.index(work.count)};")
    with code.loop(Axis("row", rows), item * share, least(item * share + share, rows)) as row:
        code.decode(work.rows, row)
        code.pointer(c_type, "sorted", code.buffer(work.target, True), row * work.count)
        (_insert if inserts else _by_bytes)(code, work)
    total = rows * work.along.extent * (effort((), work.key) + 8 * work.key.dtype.itemsize)
    return code.finish(title, items, total)


def _insert(code: Code, work: Sort) -> None:
    position = work.along.name
    with code.loop(work.along, 0, work.along.extent):
        key = Emitter(code).value(work.key)
        code.line(f"if ({position} >= wanted && {key} >= keys[wanted - 1]) continue;")
        code.line(f"index place = min({position}, wanted - 1);")
        with code.block(f"for (; place > 0 && keys[place - 1] > {key}; place--)"):
            code.line("keys[place] = keys[place - 1];")
            code.line("sorted[place] = sorted[place - 1];")
        code.line(f"keys[place] = {key};")
        code.line(f"sorted[place] = {position};")


def _by_bytes(code: Code, work: Sort) -> None:
    """The lowest byte first, to and fro between the halves of the scratch memory."""
    position, c_type = work.along.name, memory_type(work.key.dtype)
    code.line(f"const index length = {code.index(work.along.extent)};")
    code.line(f"{c_type} differing = 0;")
    with code.loop(work.along, 0, work.along.extent):
        key = Emitter(code).value(work.key)
        code.line(f"keys[{position}] = {key};")
        code.line(f"positions[{position}] = {position};")
        code.line(f"differing |= {key} ^ keys[0];")
    code.line("index from = 0, starts[256];")
    with code.block(f"for (int shift = 0; shift < {8 * work.key.dtype.itemsize}; shift += 8)"):
        code.line("if (!((differing >> shift) & 255)) continue;")
        code.line("for (int digit = 0; digit < 256; digit++) starts[digit] = 0;")
        code.line(
            "for (index k = from; k < from + length; k++) starts[(keys[k] >> shift) & 255]++;"
        )
        with code.block("for (index digit = 0, next = length - from; digit < 256; digit++)"):
            code.line("const index found = starts[digit];")
            code.line("starts[digit] = next;")
            code.line("next += found;")
        with code.block("for (index k = from; k < from + length; k++)"):
            code.line("const index place = starts[(keys[k] >> shift) & 255]++;")
            code.line("keys[place] = keys[k];")
            code.line("positions[place] = positions[k];")
        code.line("from = length - from;")
    code.line("for (index k = 0; k < wanted; k++) sorted[k] = positions[from + k];")


def _gpu(work: Sort, title: str, profile: Profile) -> list[Section]:
    length = work.along.extent
    run = min(32, profile.group_size) if length <= 32 else profile.group_size

    def unless_done(run: int) -> _Listing | None:
        return None if length <= run else _Listing.new(work, _rows(work) * length)

    listing = unless_done(run)
    steps = [_sort_tiles(work, run, listing, f"{title}_tiles", profile.group_size)]
    while listing:
        source, listing = listing, unless_done(run * _WAYS)
        steps.append(_merge(work, source, run, listing, f"{title}_merge"))
        run *= _WAYS
    return steps


def _put(code: Code, work: Sort, listing: _Listing | None, position: str) -> None:
    """Store `key` at `place` of the run from `first`. Without a listing, the run is a whole row."""
    with code.block(f"if (place < {code.index(work.count)})"):
        if listing:
            code.line(f"const index to = row * ({code.index(work.along.extent)}) + first + place;")
            code.line(f"{code.buffer(listing.keys, True)}[to] = key;")
        else:
            code.line(f"const index to = row * ({code.index(work.count)}) + place;")
        code.line(
            f"{code.buffer(listing.positions if listing else work.target, True)}[to] = {position};"
        )


def _sort_tiles(
    work: Sort, lanes: int, listing: _Listing | None, title: str, group: int
) -> Section:
    code, length, c_type = Code(), work.along.extent, memory_type(work.key.dtype)
    row = Axis("row", _rows(work))
    tile = Axis("tile", as_factor(ceil_div(length, lanes)) if listing else 1)
    tiles = row.extent * tile.extent
    items = ceil_div(tiles * lanes, group) * group
    item = Axis("item", items).expr()
    code.line(f"__local {c_type} keys[{group}];")
    code.line("const int slot = get_local_id(0);")
    lane = code.define(Axis("lane", lanes), item % lanes)
    # Surplus work-items repeat the last key, because all must reach the barrier.
    code.decode([row, tile], code.define(Axis("own", tiles), least(item // lanes, tiles - 1)))
    code.decode(work.rows, row.expr())
    first = code.define(Axis("first", length), tile.expr() * lanes)
    code.define(work.along, least(first + lane, length - 1))
    code.line(f"const {c_type} key = {Emitter(code).value(work.key)};")
    code.line("keys[slot] = key;")
    code.line("barrier(CLK_LOCAL_MEM_FENCE);")
    code.line(f"const int filled = {code.index(least(length - first, lanes))};")
    with code.block(f"if (lane < filled && item / {lanes} == own)"):
        code.line("int place = 0;")
        with code.block("for (int other = 0; other < filled; other++)"):
            code.line(f"const {c_type} rival = keys[slot - lane + other];")
            code.line("place += other < lane ? rival <= key : rival < key;")
        _put(code, work, listing, work.along.name)
    return code.finish(title, items, items * (effort((), work.key) + 4 * lanes), group)


def _merge(work: Sort, source: _Listing, run: int, listing: _Listing | None, title: str) -> Section:
    code, items, c_type = Code(), source.keys.count, memory_type(work.key.dtype)
    row, at = Axis("row", _rows(work)), Axis("at", work.along.extent)
    code.decode([row, at], Axis("item", items).expr())
    length, keys = code.index(at.extent), code.buffer(source.keys)
    code.line(f"const index kept = {code.index(least(work.count, run))};")
    code.line(f"index place = at % {run};")
    with code.block("if (place < kept)"):
        code.line(f"const {c_type} key = {keys}[item];")
        first = f"at - at % {run * _WAYS}" if listing else "0"
        code.line(f"const index own = at - place, first = {first};")
        code.line(
            f"const index runs = min((index){_WAYS}, (index)({length} - first - 1) / {run} + 1);"
        )
        with code.block("for (index k = 0; k < runs; k++)"):
            code.line(f"const index other = first + k * {run};")
            code.line(
                f"index low = 0, high = other == own ? 0 : min(kept, (index)({length} - other));"
            )
            with code.block("while (low < high)"):
                code.line("const index middle = low + (high - low) / 2;")
                code.line(f"const {c_type} rival = {keys}[item - at + other + middle];")
                code.line("if (other < own ? rival <= key : rival < key) low = middle + 1;")
                code.line("else high = middle;")
            code.line("place += low;")
        _put(code, work, listing, f"{code.buffer(source.positions)}[item]")
    return code.finish(title, items, items * 8 * _WAYS * run.bit_length())
