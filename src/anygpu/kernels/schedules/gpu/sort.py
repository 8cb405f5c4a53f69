"""The sort family on a GPU. It sorts tiles in local memory and then merges them: each key counts
those that go before it, so none waits for another. Keys that are already too far back in their run
are dropped on the way.
"""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import Axis, Size, as_factor, ceil_div, hint, least
from anygpu.kernels.language import (
    INDEX,
    INT,
    Builder,
    Operand,
    Value,
    all_of,
    index,
    memory_type,
    minimum,
    select,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.search import first_not_before
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Sort, effort, heavily_within

_WAYS = 4  # runs that one merge joins


@dataclass(frozen=True)
class _Listing:
    """Keys, with the positions that they came from."""

    keys: Buffer
    positions: Buffer


def schedule(work: Sort, title: str, profile: Profile) -> list[Section]:
    length, count = work.along.extent, work.row_count * work.along.extent
    run = profile.group_size
    if hint(length) <= 32 and (not is_general(length) or heavily_within(length, 32, count, False)):
        run = min(32, run)

    def unless_done(run: int) -> _Listing | None:
        if hint(length) <= run and length <= run:  # a merge too many does no harm
            return None
        return _Listing(Buffer(work.key.dtype, count), Buffer(work.target.dtype, count))

    listing = unless_done(run)
    sections = [_sort_tiles(work, run, listing, f"{title}_tiles", profile.group_size)]
    while listing:
        source, listing = listing, unless_done(run * _WAYS)
        sections.append(_merge(work, source, run, listing, f"{title}_merge"))
        run *= _WAYS
    return sections


def _goes_first(rival: Value, key: Value, was_first: Value) -> Value:
    """Equal keys keep their order."""
    return select(was_first, rival <= key, rival < key)


def _put(
    kernel: Builder,
    work: Sort,
    listing: _Listing | None,
    run: tuple[Size, Operand],
    place: Value,
    entry: tuple[Value, Value],
) -> None:
    """Store a key and its position at a place of a run, which is given by its row and its start.
    Without a listing, the run is a whole row of the result."""
    (row, first), (key, position) = run, entry
    with kernel.when(place < index(work.count)):
        if listing:
            to = kernel.let(index(row * work.along.extent) + first + place, "to")
            kernel.buffer(listing.keys, written=True)[to] = key
        else:
            to = kernel.let(index(row * work.count) + place, "to")
        positions = kernel.buffer(listing.positions if listing else work.target, written=True)
        positions[to] = position.cast(positions.element)


def _sort_tiles(
    work: Sort, lanes: int, listing: _Listing | None, title: str, group: int
) -> Section:
    kernel, length, row = Builder(), work.along.extent, Axis("row", work.row_count)
    tile = Axis("tile", as_factor(ceil_div(length, lanes)) if listing else 1)
    tiles = row.extent * tile.extent
    items = ceil_div(tiles * lanes, group) * group
    keys = kernel.array("keys", memory_type(work.key.dtype), group, "local")
    item, slot = kernel.item(items), kernel.slot()
    lane = kernel.define(Axis("lane", lanes), item % lanes)
    # Surplus work-items repeat the last key, because all must reach the barrier.
    own = kernel.define(Axis("own", tiles), least(item // lanes, tiles - 1))
    kernel.decode([row, tile], own)
    kernel.decode(work.rows, row.expr())
    first = kernel.define(Axis("first", length), tile.expr() * lanes)
    position = kernel.define(work.along, least(first + lane, length - 1))
    key = Emitter(kernel).value(work.key)
    keys[slot] = key
    kernel.barrier()
    filled = kernel.let(index(least(length - first, lanes)).cast(INT), "filled")
    with kernel.when(all_of(index(lane) < filled, (index(item) // lanes).equals(own))):
        place = kernel.variable("place", INT, 0)
        with kernel.count("other", INT, 0, filled) as other:
            rival = kernel.let(keys[slot - lane + other], "rival")
            place += _goes_first(rival, key, other < lane)
        _put(kernel, work, listing, (row.expr(), first), place, (key, index(position)))
    return kernel.finish(title, items, items * (effort((), work.key) + 4 * lanes), group)


def _merge(work: Sort, source: _Listing, run: int, listing: _Listing | None, title: str) -> Section:
    kernel, items = Builder(), source.keys.count
    row, along = Axis("row", work.row_count), Axis("at", work.along.extent)
    kernel.decode([row, along], kernel.item(items))
    item, at, length = index(kernel.item(items)), index(along.expr()), index(along.extent)
    keys, kept = kernel.buffer(source.keys), kernel.let(index(least(work.count, run)), "kept")
    place = kernel.variable("place", INDEX, at % run)
    with kernel.when(place < kept):
        key, own = kernel.let(keys[item], "key"), kernel.let(at - place, "own")
        first = kernel.let(at - at % (run * _WAYS) if listing else index(0), "first")
        runs = kernel.let(minimum(_WAYS, (length - first - 1) // run + 1), "runs")
        with kernel.count("way", INDEX, 0, runs) as way:
            other = kernel.let(first + way * run, "other")

            def is_before(middle: Value) -> Value:
                rival = kernel.let(keys[item - at + other + middle], "rival")
                return _goes_first(rival, key, other < own)

            stop = select(other.equals(own), 0, minimum(kept, length - other))
            place += first_not_before(kernel, 0, stop, is_before)
        position = kernel.buffer(source.positions)[item]
        _put(kernel, work, listing, (row.expr(), first), place, (key, position))
    return kernel.finish(title, items, items * 8 * _WAYS * run.bit_length())
