"""How a GPU's work-groups share a contraction: the tile, and the parts into which k is split."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu.ir.symbolic.sizes import Size, ceil_div, greatest, hint
from anygpu.kernels.profile import Profile
from anygpu.kernels.work import Contraction, is_affine, roughly_within

PADDING = 4  # shifts each line of a tile to other banks, and keeps vectors aligned
DEEPEST = 32  # parts of k are multiples of this, so the order of a sum is the same at any depth
_SHORTEST_PART = 128

# What other work costs, in the multiply-adds that a compute unit does meanwhile.
_PER_RESULT = 24  # starting a tile and storing it
_PER_PARTIAL = 100  # writing a partial sum and reading it again
_PER_LAUNCH = 500_000


@dataclass(frozen=True)
class Tiling:
    """A work-group is `down` by `across` work-items. Each has `tall` by `wide` blocks of 4x4."""

    down: int
    across: int
    tall: int
    wide: int
    depth: int

    @property
    def group(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return 4 * self.down * self.tall

    @property
    def columns(self) -> int:
        return 4 * self.across * self.wide

    @property
    def local_elements(self) -> int:
        slabs = self.depth * (self.rows + self.columns + 2 * PADDING)
        return max(slabs, self.down * self.columns)

    def tiles(self, work: Contraction) -> Size:
        tiles = ceil_div(work.m.extent, self.rows) * ceil_div(work.n.extent, self.columns)
        return work.batch.extent * tiles


def part_length(k: Size, parts: Size) -> Size:
    return ceil_div(greatest(ceil_div(k, parts), _SHORTEST_PART), DEEPEST) * DEEPEST


def choose(work: Contraction, profile: Profile) -> tuple[Tiling, Size | None]:
    """The tiling, and the length of each part of k if that is split."""
    k = work.k.extent
    if all(isinstance(x.extent, int) for x in (work.batch, work.m, work.n, work.k)):
        options = ((x, parts) for x in _usual(work, profile) for parts in splits(work, x, profile))
        tiling, parts = min(options, key=lambda x: cost(work, x[0], x[1], profile))
        return _deepened(tiling, work, profile), part_length(k, parts) if parts > 1 else None
    tiling, busy = _for_similar_sizes(work, profile), 2 * profile.compute_units
    if roughly_within(k, 4 * _SHORTEST_PART) or not roughly_within(tiling.tiles(work), busy // 2):
        return tiling, None
    return tiling, part_length(k, ceil_div(busy, tiling.tiles(work)))


def _shaped(group: int, across: int, tall: int, wide: int) -> Tiling:
    return Tiling(group // across, across, tall, wide, 8 if tall * wide == 4 else 16)


def _square(group: int) -> int:
    return 1 << group.bit_length() // 2


def _fitted(tiling: Tiling, work: Contraction, profile: Profile) -> Tiling:
    while tiling.local_elements * work.a.dtype.itemsize > profile.local_bytes and tiling.depth > 4:
        tiling = replace(tiling, depth=tiling.depth // 2)
    return tiling


def _deepened(tiling: Tiling, work: Contraction, profile: Profile) -> Tiling:
    """Finding a value of k among a convolution's windows takes divisions, once for each slab."""
    deep = replace(tiling, depth=DEEPEST)
    is_short_of_work = tiling.tall * tiling.wide == 1 and not is_affine(work.a, work.k)
    is_long = hint(work.k.extent) >= 16 * DEEPEST
    return deep if is_short_of_work and is_long and _has_room(deep, work, profile) else tiling


def _has_room(tiling: Tiling, work: Contraction, profile: Profile) -> bool:
    in_flight = tiling.depth * (tiling.rows + tiling.columns) // tiling.group
    nbytes = tiling.local_elements * work.a.dtype.itemsize
    return nbytes <= profile.local_bytes and in_flight <= profile.registers // 4


def _blocks(work: Contraction, profile: Profile) -> list[tuple[int, int]]:
    """Half of the registers may hold totals."""
    most = max(profile.registers // 32, 1) if work.a.dtype.itemsize == 4 else 1
    return [x for x in ((1, 1), (2, 1), (1, 2), (2, 2)) if x[0] * x[1] <= most]


def _usual(work: Contraction, profile: Profile) -> list[Tiling]:
    group, square = profile.group_size, _square(profile.group_size)
    found = [_shaped(group, square, *block) for block in _blocks(work, profile)]
    narrow = dict.fromkeys((square // 2, 2 * square, 4, group // 4))
    found += [_shaped(group, across, 1, 1) for across in narrow if across <= group]
    return [_fitted(tiling, work, profile) for tiling in found]


def _for_similar_sizes(work: Contraction, profile: Profile) -> Tiling:
    """Symbolic sizes get a choice that stays fair while they wander."""
    group, blocks = profile.group_size, _blocks(work, profile)
    tiling, large = (_shaped(group, _square(group), *x) for x in (blocks[0], max(blocks)))
    if roughly_within(work.n.extent, 16, slack=2):
        tiling = _shaped(group, 4, 1, 1)
    elif roughly_within(work.m.extent, 16, slack=2):
        tiling = _shaped(group, group // 4, 1, 1)
    elif len(blocks) > 1 and not roughly_within(work.m.extent, tiling.rows, slack=2):
        fills = not roughly_within(large.tiles(work), 2 * profile.compute_units, slack=2)
        is_wide = not roughly_within(work.n.extent, tiling.columns, slack=2)
        tiling = large if fills and is_wide else replace(tiling, tall=2)
    return _fitted(tiling, work, profile)


def splits(work: Contraction, tiling: Tiling, profile: Profile) -> list[int]:
    """The numbers of parts that give each compute unit a few whole tiles."""
    tiles, most = hint(tiling.tiles(work)), hint(work.k.extent) // _SHORTEST_PART
    wanted = (each * profile.compute_units // tiles for each in (1, 2, 3, 4, 6, 8))
    return sorted({1, *(max(min(parts, most), 1) for parts in wanted)})


def cost(work: Contraction, tiling: Tiling, parts: int, profile: Profile) -> float:
    """Of the busiest compute unit, in multiply-adds, for the example's sizes."""
    k, results = hint(work.k.extent), hint(work.batch.extent * work.m.extent * work.n.extent)
    length = int(part_length(k, parts)) if parts > 1 else k
    parts = -(-k // length)
    each = -(-hint(tiling.tiles(work)) * parts // profile.compute_units)
    reading = 0.3 * (1 / tiling.tall + 1 / tiling.wide)  # from local memory
    fetching = 8 * (1 / tiling.rows + 1 / tiling.columns)
    waiting = 0.4 / each**2  # at barriers, while no other group has the unit
    lines = -(-length // tiling.depth) * tiling.depth * (1 + reading + fetching + waiting)
    adding = _PER_LAUNCH + _PER_PARTIAL * parts * results / profile.compute_units
    return each * tiling.rows * tiling.columns * (lines + _PER_RESULT) + adding * (parts > 1)


def every(work: Contraction, profile: Profile) -> Iterator[Tiling]:
    """All that tuning may try."""
    for group in (x for x in (256, 128, 64) if x <= profile.group_size):
        for across in (x for x in (4, 8, 16, 32, 64) if 4 * x <= group):
            for block in _blocks(work, profile):
                for depth in (16, 8, DEEPEST):
                    tiling = Tiling(group // across, across, *block, depth)
                    if _has_room(tiling, work, profile):
                        yield tiling
