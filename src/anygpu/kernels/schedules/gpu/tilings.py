"""How a GPU's work-groups share a contraction: the tile, and the parts into which k is split."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.ir.dtypes import FLOAT16, HALVES, DType
from anygpu.ir.symbolic.expected import assumes, is_general, usual
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, greatest, hint, least
from anygpu.kernels.language import UINT, Type, register_type
from anygpu.kernels.language.matrix import STEP, Instruction, MatrixTile, Panel, instruction_for
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import packs, packs_if_guarded
from anygpu.kernels.schedules.shared.halves import common_half
from anygpu.kernels.work import (
    Contraction,
    Element,
    favours_within,
    is_affine,
    roughly_within,
    runs_along,
)

PADDING = 4  # shifts each line of a tile to other banks, and keeps vectors aligned
DEEPEST = 32  # parts of k are multiples of this, so the order of a sum is the same at any depth
_SHORTEST_PART = 128

# What other work costs, in the multiply-adds that a compute unit does meanwhile.
_PER_RESULT = 24  # starting a tile and storing it
_PER_PARTIAL = 100  # writing a partial sum and reading it again
_PER_LAUNCH = 500_000

_MATRIX_SPEED = 4  # of a matrix unit over plain multiply-adds; cards have from 2 to 8
_MATRIX_WORDS = 16  # of a slab's line


def inner_axis(operand: Element, axis: Axis, k: Axis) -> Axis:
    """The one along which its memory runs."""
    return k if runs_along(operand, k) > runs_along(operand, axis) else axis


def halves_per_load(operand: Element, inner: Axis) -> int:
    if packs_if_guarded(inner, (), operand, width=8):
        return 8
    return next((x for x in (4, 2) if packs(inner, (), operand, width=x)), 1)


class Arithmetic(NamedTuple):
    dtype: DType  # of the operands in local memory
    instruction: Instruction | None = None
    per_register: tuple[int, int] = (1, 1)  # elements of each operand, as they are fetched

    @staticmethod
    def of(work: Contraction, profile: Profile) -> Arithmetic:
        """Halves stay halves where an instruction takes them. Elsewhere each would be widened by
        every work-item that reads it, and not just once."""
        half = common_half(work.a, work.b)
        a, b = (
            1 + (half is not None and halves_per_load(x, inner_axis(x, axis, work.k)) > 1)
            for x, axis in ((work.a, work.m), (work.b, work.n))
        )
        if instruction := instruction_for(profile, work.a.dtype if half is None else half):
            return Arithmetic(instruction.dtype, instruction, (a, b))
        is_packed = half is not None and half == FLOAT16 and profile.dot2
        return Arithmetic(FLOAT16 if is_packed else work.a.dtype, None, (a, b))


@dataclass(frozen=True)
class Tiling:
    """A work-group is `down` by `across` work-items, and each has `tall` by `wide` blocks of 4x4.
    On a matrix unit they are waves, and the blocks are the instruction's."""

    down: int
    across: int
    tall: int
    wide: int
    depth: int
    arithmetic: Arithmetic

    @property
    def shape(self) -> tuple[int, ...]:
        return self.down, self.across, self.tall, self.wide, self.depth

    def reshaped(self, shape: Sequence[int]) -> Tiling:
        down, across, tall, wide, depth = shape
        return Tiling(down, across, tall, wide, depth, self.arithmetic)

    @property
    def matrix(self) -> MatrixTile | None:
        instruction = self.arithmetic.instruction
        return MatrixTile(instruction, self.tall, self.wide) if instruction else None

    @property
    def group(self) -> int:
        instruction = self.arithmetic.instruction
        return self.down * self.across * (instruction.lanes if instruction else 1)

    @property
    def rows(self) -> int:
        instruction = self.arithmetic.instruction
        return self.down * self.tall * (instruction.rows if instruction else 4)

    @property
    def columns(self) -> int:
        instruction = self.arithmetic.instruction
        return self.across * self.wide * (instruction.columns if instruction else 4)

    @property
    def pack(self) -> int:
        """The elements in a word of local memory."""
        return 2 if self.arithmetic.dtype in HALVES else 1

    @property
    def word(self) -> Type:
        return UINT if self.matrix or self.pack > 1 else register_type(self.arithmetic.dtype)

    @property
    def slab_words(self) -> tuple[int, int]:
        words = self.depth // self.pack
        if tile := self.matrix:
            left, right = (tile.left, self.rows), (tile.right, self.columns)
            return Panel.size(*left, words), Panel.size(*right, words)
        return words * (self.rows + PADDING), words * (self.columns + PADDING)

    @property
    def local_words(self) -> int:
        """The epilogue may pass a row of each work-item's totals through them."""
        own_rows = tile.own.rows if (tile := self.matrix) else 4 * self.tall
        return max(sum(self.slab_words), self.rows // own_rows * self.columns)

    @property
    def local_bytes(self) -> int:
        return self.local_words * self.pack * self.arithmetic.dtype.itemsize

    @property
    def words_in_flight(self) -> int:
        """For each work-item."""
        a, b = self.arithmetic.per_register
        return self.depth * (self.rows // a + self.columns // b) // self.group

    def tiles(self, work: Contraction) -> Size:
        tiles = ceil_div(work.m.extent, self.rows) * ceil_div(work.n.extent, self.columns)
        return work.batch.extent * tiles


def part_length(k: Size, parts: Size) -> Size:
    return ceil_div(greatest(ceil_div(k, parts), _SHORTEST_PART), DEEPEST) * DEEPEST


def choose(work: Contraction, profile: Profile) -> tuple[Tiling, Size | None]:
    """The tiling, and the length of each part of k if that is split."""
    k, arithmetic = work.k.extent, Arithmetic.of(work, profile)
    if all(usual(x.extent) for x in (work.batch, work.m, work.n, work.k)):
        tilings = tuple(_usual(work, arithmetic, profile))
        tiling, parts = _cheapest(_sizes(work), tilings, profile.compute_units)
        return _deepened(tiling, work, profile), part_length(k, parts) if parts > 1 else None
    tiling, busy = _for_similar_sizes(work, arithmetic, profile), 2 * profile.compute_units
    if is_general(work.volume):
        # Two halves in a word are added to each other first, and slabs decide which two.
        tiling = replace(tiling, depth=16) if tiling.pack > 1 and not tiling.matrix else tiling
        return tiling, _general_part(work, busy)
    if roughly_within(k, 4 * _SHORTEST_PART) or not roughly_within(tiling.tiles(work), busy // 2):
        return tiling, None
    return tiling, part_length(k, ceil_div(busy, tiling.tiles(work)))


def _general_part(work: Contraction, busy: int) -> Size | None:
    """A formula of the sizes alone, so that one program serves them all, and in any tile."""
    k = work.k.extent
    tiles = work.batch.extent * ceil_div(work.m.extent, 64) * ceil_div(work.n.extent, 64)
    parts = greatest(busy // tiles * least((k - 1) // (4 * _SHORTEST_PART), 1), 1)
    return None if assumes(1 - parts) else part_length(k, parts)


@functools.lru_cache(1024)
def _cheapest(sizes: _Sizes, tilings: tuple[Tiling, ...], units: int) -> tuple[Tiling, int]:
    options = ((x, parts) for x in tilings for parts in _splits(sizes, x, units))
    return min(options, key=lambda x: _cost(sizes, x[0], x[1], units))


def _shaped(down: int, across: int, block: tuple[int, int], arithmetic: Arithmetic) -> Tiling:
    depth = 8 if block == (2, 2) and arithmetic.per_register != (2, 2) else 16
    return Tiling(down, across, *block, depth, arithmetic)


def _square(group: int) -> int:
    return 1 << group.bit_length() // 2


def _fitted(tiling: Tiling, profile: Profile) -> Tiling:
    while tiling.local_bytes > profile.local_bytes and tiling.depth > 4:
        tiling = replace(tiling, depth=tiling.depth // 2)
    is_crowded = tiling.words_in_flight > profile.registers // 4 and tiling.depth > 8
    return replace(tiling, depth=tiling.depth // 2) if is_crowded and tiling.pack == 1 else tiling


def _deepened(tiling: Tiling, work: Contraction, profile: Profile) -> Tiling:
    """Finding a value of k among a convolution's windows takes divisions, once for each slab."""
    deep = replace(tiling, depth=DEEPEST)
    is_short_of_work = tiling.tall * tiling.wide == 1 and not is_affine(work.a, work.k)
    is_long = hint(work.k.extent) >= 16 * DEEPEST
    gains = is_short_of_work and is_long and not tiling.matrix
    return deep if gains and _has_room(deep, profile) else tiling


def _has_room(tiling: Tiling, profile: Profile) -> bool:
    in_flight = profile.registers // 4
    if tile := tiling.matrix:  # a block's operands take registers too
        totals = tiling.tall * tiling.wide * tile.instruction.totals.width
        in_flight -= 4 * (1 in tiling.arithmetic.per_register)  # single loads need more addresses
        in_flight = min(in_flight, 24 if totals <= 32 else 16)
    return tiling.local_bytes <= profile.local_bytes and tiling.words_in_flight <= in_flight


def _blocks(arithmetic: Arithmetic, profile: Profile) -> list[tuple[int, int]]:
    """Half of the registers may hold totals."""
    most = max(profile.registers // 32, 1) if arithmetic.dtype.itemsize <= 4 else 1
    return [x for x in ((1, 1), (2, 1), (1, 2), (2, 2)) if x[0] * x[1] <= most]


def _usual(work: Contraction, arithmetic: Arithmetic, profile: Profile) -> list[Tiling]:
    if arithmetic.instruction:
        return _on_matrix_unit(arithmetic, profile)
    group, square = profile.group_size, _square(profile.group_size)
    blocks = _blocks(arithmetic, profile)
    found = [_shaped(group // square, square, block, arithmetic) for block in blocks]
    narrow = dict.fromkeys((square // 2, 2 * square, 4, group // 4))
    found += [_shaped(group // x, x, (1, 1), arithmetic) for x in narrow if x <= group]
    # Three quarters of a group fit sizes such as 24, 48 and 96, which no power of two does.
    thirds = [(group // 4 // x, 3 * x) for x in (1, 2, 4) if group >= 64]
    sides = thirds * _has_thirds(work.n) + [x[::-1] for x in thirds] * _has_thirds(work.m)
    if _has_thirds(work.m) and _has_thirds(work.n) and group >= 144:
        sides.append((12, 12))
    fitting = (_shaped(*pair, block, arithmetic) for pair in sides for block in blocks)
    found += [x for x in fitting if _has_room(x, profile)]
    return [_fitted(tiling, profile) for tiling in found]


def _has_thirds(axis: Axis) -> bool:
    return (extent := usual(axis.extent)) is not None and extent % 12 == 0 and extent < 512


@functools.lru_cache(64)
def _on_matrix_unit(arithmetic: Arithmetic, profile: Profile) -> list[Tiling]:
    instruction = arithmetic.instruction
    assert instruction is not None
    depth = _MATRIX_WORDS * instruction.depth // STEP
    groups = {max(profile.group_size // x, instruction.lanes) for x in (1, 2)}
    tilings = [
        Tiling(waves // across, across, tall, wide, depth, arithmetic)
        for waves in sorted((x // instruction.lanes for x in groups), reverse=True)
        for across in (1, 2, 4, 8, 16)
        for tall in (1, 2, 3, 4)
        for wide in (1, 2, 3, 4, 6)
        if across <= waves and tall * wide * instruction.totals.width <= profile.registers // 2
    ]
    smallest = min(tilings, key=lambda x: (x.words_in_flight, x.local_bytes))
    return [x for x in tilings if _has_room(x, profile)] or [smallest]


def _for_similar_sizes(work: Contraction, arithmetic: Arithmetic, profile: Profile) -> Tiling:
    """Symbolic sizes get a choice that stays fair while they wander."""
    if arithmetic.instruction:
        m, n = (_rounded(x.extent) for x in (work.m, work.n))
        sizes = _Sizes(_rounded(work.batch.extent), m, n, _SHORTEST_PART)
        return _cheapest(sizes, tuple(_usual(work, arithmetic, profile)), profile.compute_units)[0]
    group, blocks = profile.group_size, _blocks(arithmetic, profile)
    across = _square(group)
    tiling, large = (
        _shaped(group // across, across, x, arithmetic) for x in (blocks[0], max(blocks))
    )
    if favours_within(work.n.extent, 16, slack=2):
        tiling = _shaped(group // 4, 4, (1, 1), arithmetic)
    elif favours_within(work.m.extent, 16, slack=2):
        tiling = _shaped(4, group // 4, (1, 1), arithmetic)
    elif _has_thirds(work.n) and hint(work.n.extent) in (24, 48, 96) and group >= 64:
        across = hint(work.n.extent) // 4
        tiling = _shaped(3 * group // 4 // across, across, (1, 1), arithmetic)
    elif len(blocks) > 1 and not favours_within(work.m.extent, tiling.rows, slack=2):
        fills = not favours_within(large.tiles(work), 2 * profile.compute_units, slack=2)
        is_wide = not favours_within(work.n.extent, tiling.columns, slack=2)
        tiling = large if fills and is_wide else replace(tiling, tall=2)
    return _fitted(tiling, profile)


def _rounded(size: Size) -> int:
    """A size that stands for all those near a symbolic one."""
    if isinstance(size, int):
        return size
    return next((x for x in (32, 512) if favours_within(size, x)), 8192)


class _Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    def tiles(self, tiling: Tiling) -> int:
        return self.batch * -(-self.m // tiling.rows) * -(-self.n // tiling.columns)


def _sizes(work: Contraction) -> _Sizes:
    return _Sizes(*(hint(x.extent) for x in (work.batch, work.m, work.n, work.k)))


def splits(work: Contraction, tiling: Tiling, profile: Profile) -> list[int]:
    """The numbers of parts that give each compute unit a few whole tiles."""
    return _splits(_sizes(work), tiling, profile.compute_units)


def _splits(sizes: _Sizes, tiling: Tiling, units: int) -> list[int]:
    wanted = (each * units // sizes.tiles(tiling) for each in (1, 2, 3, 4, 6, 8))
    return sorted({1, *(max(min(parts, sizes.k // _SHORTEST_PART), 1) for parts in wanted)})


def cost(work: Contraction, tiling: Tiling, parts: int, profile: Profile) -> float:
    """Of the busiest compute unit, in multiply-adds, for the example's sizes."""
    return _cost(_sizes(work), tiling, parts, profile.compute_units)


def _cost(sizes: _Sizes, tiling: Tiling, parts: int, units: int) -> float:
    k, results = sizes.k, sizes.batch * sizes.m * sizes.n
    length = int(part_length(k, parts)) if parts > 1 else k
    parts = -(-k // length)
    each = -(-sizes.tiles(tiling) * parts // units)
    multiplying, reading = 1.0, 0.3 * (1 / tiling.tall + 1 / tiling.wide)  # from local memory
    fetching = 8 * (1 / tiling.rows + 1 / tiling.columns)
    waiting = 0.4 / each**2  # at barriers, while no other group has the unit
    storing = float(_PER_RESULT)
    if tile := tiling.matrix:
        left, right = tile.left.operand.registers, tile.right.operand.registers
        multiply_adds = tile.instruction.totals.width * tile.instruction.depth
        multiplying = 1 / _MATRIX_SPEED
        reading = 1.2 * (left / tiling.wide + right / tiling.tall) / multiply_adds
        storing *= 0.75 + 1 / tile.own.type.width
        waiting *= 256 / tiling.group / _MATRIX_SPEED
    lines = -(-length // tiling.depth) * tiling.depth
    lines_cost = lines * (multiplying + reading + fetching + waiting)
    adding = _PER_LAUNCH + _PER_PARTIAL * parts * results / units
    return each * tiling.rows * tiling.columns * (lines_cost + storing) + adding * (parts > 1)


def every(work: Contraction, profile: Profile) -> Iterator[Tiling]:
    """All that tuning may try."""
    arithmetic = Arithmetic.of(work, profile)
    if arithmetic.instruction:
        yield from _on_matrix_unit(arithmetic, profile)
        return
    for group in (x for x in (256, 192, 128, 64) if x <= profile.group_size):
        acrosses = (3, 6, 12, 24) * _has_thirds(work.n) if group == 192 else (4, 8, 16, 32, 64)
        for across in (x for x in acrosses if 4 * x <= group):
            for block in _blocks(arithmetic, profile):
                for depth in (16, 8, DEEPEST):
                    tiling = Tiling(group // across, across, *block, depth, arithmetic)
                    if _has_room(tiling, profile):
                        yield tiling
