"""Fragments on matrix units: a wave multiplies blocks whose elements are spread over its lanes.

    core = MatrixCore(kernel, instruction_for(profile, dtype), slot, group)
    tile = MatrixTile(core.instruction, tall, wide)
    a, b = Panel(words, tile.left, depth), Panel(more_words, tile.right, depth)
    totals = MatrixFragment(core, tile)
    totals.multiply_add(Operands(a.reader(core, y, step), b.reader(core, x, step)))

Emulation uses barriers, so every work-item of the group must reach each `multiply_add`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Axis, Size, same
from anygpu.kernels.language import matrix_instructions
from anygpu.kernels.language.builder import Builder
from anygpu.kernels.language.fragment import Fragment, Operands, Tile
from anygpu.kernels.language.storage import Pointer
from anygpu.kernels.language.types import FLOAT, UINT, Type
from anygpu.kernels.language.values import (
    Call,
    Operation,
    Value,
    index,
    require,
    select,
    typed,
    vector,
)
from anygpu.kernels.profile import MatrixUnit, Profile

STEP = 8  # the words along k that one instruction takes from each line
_Place: TypeAlias = Callable[[Size, int], tuple[Size, Size]]


class _Operand(NamedTuple):
    """A block of the left matrix, whose lines are rows, or of the right one."""

    lines: int
    registers: int  # of each lane
    place: _Place  # the line and the word of a lane's register
    is_by_word: bool = False  # whether a lane's registers run across the lines


class _Shape(NamedTuple):
    lanes: int
    left: _Operand
    right: _Operand
    own_rows: int  # of a lane's totals, which are row-major
    own_columns: int  # they are neighbours
    row: Callable[[Size, Size], Size]  # from the lane's place down the wave, and its own row
    loads_whole_blocks: bool = False  # Intel's compiler would copy the parts of one together


_MMA = _Shape(
    32,
    _Operand(16, 4, lambda lane, r: (lane // 4 + r % 2 * 8, lane % 4 + r // 2 * 4)),
    _Operand(8, 2, lambda lane, r: (lane // 4, lane % 4 + r * 4)),
    2,
    2,
    lambda y, r: y + 8 * r,
)
_WMMA11 = _Operand(16, 8, lambda lane, r: (lane % 16, r))
# Both operands may take k in any one order. This one gives a lane neighbouring words.
_WMMA12 = _Operand(16, 4, lambda lane, r: (lane % 16, lane // 16 * 4 + r))
_SHAPES: dict[MatrixUnit, _Shape] = {
    "mma75": _MMA,
    "mma80": _MMA,
    "wmma11": _Shape(32, _WMMA11, _WMMA11, 8, 1, lambda y, r: 2 * r + y),
    "wmma12": _Shape(32, _WMMA12, _WMMA12, 8, 1, lambda y, r: 8 * y + r),
    "dpas8": _Shape(
        8,
        _Operand(8, 8, lambda lane, r: (r, lane), is_by_word=True),
        _Operand(8, 8, lambda lane, r: (lane, r)),
        8,
        1,
        lambda _, r: r,
        loads_whole_blocks=True,
    ),
    "dpas16": _Shape(
        16,
        _Operand(8, 8, lambda lane, r: (r, lane // 2), is_by_word=True),
        _Operand(16, 8, lambda lane, r: (lane, r)),
        8,
        1,
        lambda _, r: r,
        loads_whole_blocks=True,
    ),
}


@dataclass(frozen=True)
class Instruction:
    """It adds a product of `rows` by `depth` and `depth` by `columns` to totals in float32."""

    unit: MatrixUnit
    dtype: DType  # of the operands; float32 stands for TF32

    @property
    def shape(self) -> _Shape:
        return _SHAPES[self.unit]

    @property
    def lanes(self) -> int:
        return self.shape.lanes

    @property
    def rows(self) -> int:
        return self.shape.left.lines

    @property
    def columns(self) -> int:
        return self.shape.right.lines

    @property
    def depth(self) -> int:
        return STEP * 4 // self.dtype.itemsize

    @property
    def per_lane(self) -> int:
        """The multiply-adds of one machine instruction."""
        return self.totals.width * self.depth // (2 if self.unit == "mma75" else 1)

    @property
    def totals(self) -> Type:
        return FLOAT.wide(self.shape.own_rows * self.shape.own_columns)


def instruction_for(profile: Profile, dtype: DType) -> Instruction | None:
    if profile.matrix is None or not profile.has_matrix_unit(dtype):
        return None
    instruction = Instruction(profile.matrix, dtype)
    return instruction if profile.group_size >= instruction.lanes else None


class Side(NamedTuple):
    """A wave's blocks of one operand. Neighbouring lines go to `interleaved` blocks in turn, so
    that a lane's totals are neighbours in the result."""

    operand: _Operand
    blocks: int
    interleaved: int

    @property
    def lines(self) -> int:
        return self.blocks * self.operand.lines

    def line(self, block: Size, within: Size) -> Size:
        turn = self.interleaved
        return (block // turn * self.operand.lines + within) * turn + block % turn

    def place(self, line: Size) -> tuple[Size, Size]:
        """The block, and the line within it."""
        turn, size = self.interleaved, self.operand.lines
        return line // (turn * size) * turn + line % turn, line // turn % size


@dataclass(frozen=True)
class MatrixTile:
    """A wave's `tall` by `wide` blocks of totals.

    The wave's lanes form a grid that is `across` wide. The lane at (y, x) has the totals in the
    rows `row(y, ...)` and the columns `column(x, ...)`, and `own` is their shape.
    """

    instruction: Instruction
    tall: int
    wide: int

    @property
    def left(self) -> Side:
        return Side(self.instruction.shape.left, self.tall, math.gcd(self.tall, 4))

    @property
    def right(self) -> Side:
        shape = self.instruction.shape
        return Side(shape.right, self.wide, math.gcd(self.wide, 4 // shape.own_columns))

    @property
    def across(self) -> int:
        return self.instruction.columns // self.instruction.shape.own_columns

    @property
    def own(self) -> Tile:
        shape, turn = self.instruction.shape, self.right.interleaved
        neighbours = FLOAT.wide(turn * shape.own_columns)
        return Tile(self.tall * shape.own_rows, self.wide // turn, neighbours, "mad")

    def row(self, y: Size, own_row: Size) -> Size:
        shape = self.instruction.shape
        return self.left.line(own_row // shape.own_rows, shape.row(y, own_row % shape.own_rows))

    def column(self, x: Size, own_vector: int) -> Size:
        """Of the vector's first element."""
        return (own_vector * self.across + x) * self.own.type.width


class MatrixCore:
    """A work-group's use of an instruction. Make it once, outside all loops and branches."""

    def __init__(self, kernel: Builder, instruction: Instruction, slot: Size, group: int) -> None:
        self.kernel, self.instruction, shape = kernel, instruction, instruction.shape
        kernel.use_waves(shape.lanes)
        self.lane = kernel.define(Axis("matrix_lane", shape.lanes), slot % shape.lanes)
        self._widths = (shape.left.registers, shape.right.registers, instruction.totals.width)
        # Only the emulation touches this, and otherwise a compiler drops it.
        self._registers = kernel.array("registers", UINT, group * sum(self._widths[:2]), "local")

    def multiply_add(self, left: Value, right: Value, totals: Value) -> Value:
        unit, dtype = self.instruction.unit, self.instruction.dtype
        left = typed(left, UINT.wide(self._widths[0]), "a left block")
        right = typed(right, UINT.wide(self._widths[1]), "a right block")
        if unit == "dpas16":  # two lanes share each word
            shift = index(self.lane % 2 * 16).cast(UINT).splat(left.type.width)
            left = (left >> shift).convert(Type("ushort"))
        name = f"{unit}_{dtype.name}"
        text = matrix_instructions.definition(
            name, unit, dtype, self.instruction.lanes, self._widths
        )
        return Call(totals.type, name, (left, right, totals, self._registers.address), [text])


@dataclass(frozen=True)
class Panel:
    """Lines of an operand in local memory, each of `depth` words. A word holds neighbours along k.

    `words` is aligned to 16 bytes. The waves take `side.lines` lines each. Padding spreads the
    lines over the banks, and between blocks it suits the way in which they are written.
    """

    words: Pointer
    side: Side
    depth: int
    is_written_along_k: bool = True

    @staticmethod
    def size(side: Side, lines: int, depth: int) -> int:
        """The most words that so many lines take."""
        return lines // side.operand.lines * (side.operand.lines * (depth + 4) + 16)

    def offset(self, line: Size, word: Size) -> Size:
        return self._offset(*self.side.place(line), word)

    def _offset(self, block: Size, within: Size, word: Size) -> Size:
        lines = self.side.operand.lines
        if self.side.operand.is_by_word:
            return block * (lines * self.depth + 8) + word * lines + within
        pitch, gap = self.depth + 4, 16 if self.is_written_along_k else 4
        return block * (lines * pitch + gap) + within * pitch + word

    def reader(self, core: MatrixCore, wave: Size, step: Size) -> Callable[[int], Value]:
        """The blocks of the `wave`th share of the lines, from word `step * STEP` on."""
        places = [self.side.operand.place(core.lane, r) for r in range(self.side.operand.registers)]

        def offsets(block: int) -> list[Size]:
            number = wave * self.side.blocks + block
            return [self._offset(number, line, step * STEP + word) for line, word in places]

        start, width = offsets(0)[0], run_width(offsets(0))
        if core.instruction.shape.loads_whole_blocks:
            words = core.kernel.pointer("blocks", self.words + start)
            return lambda block: words.load(offsets(block)[0] - start, len(places))
        vectors = core.kernel.pointer("blocks", (self.words + start).as_vectors(width))

        def read(block: int) -> Value:
            return vector([vectors[(at - start) // width] for at in offsets(block)[::width]])

        return read


def as_words(bits: Value) -> Value:
    """The bits of 16-bit floats, two in each word."""
    require(bits.type.scalar == "ushort" and bits.type.width % 2 == 0, "words", bits)
    return Operation(UINT.wide(bits.type.width // 2), "reinterpret", (bits,))


def from_words(words: Value) -> Value:
    require(words.type.scalar == "uint", "halves", words)
    return Operation(Type("ushort", 2 * words.type.width), "reinterpret", (words,))


def as_tf32(x: Value) -> Value:
    """The words of floats. The instruction ignores 13 bits, so adding half of them rounds."""
    bits = typed(x, FLOAT.wide(x.type.width), "TF32").reinterpret(UINT)
    return select(x.differs(x), 0x7FC00000, bits + 0x1000)


def run_width(offsets: Sequence[Size]) -> int:
    """The widest aligned vectors that cover these offsets in their order."""

    def covers(width: int) -> bool:
        return len(offsets) % width == 0 and all(
            same(at - offsets[k - k % width], k % width) and (k % width or same(at % width, 0))
            for k, at in enumerate(offsets)
        )

    return next(width for width in (4, 2, 1) if covers(width))


class MatrixFragment:
    """A wave's totals, which start as zeros."""

    def __init__(self, core: MatrixCore, tile: MatrixTile) -> None:
        self._core, self.tile = core, tile
        type_ = tile.instruction.totals
        self._blocks = [
            [core.kernel.variable(f"block{i}_{j}", type_, 0) for j in range(tile.wide)]
            for i in range(tile.tall)
        ]

    def multiply_add(self, operands: Operands) -> None:
        """The operands give blocks. The side that needs fewer registers stays in them."""
        core, tile = self._core, self.tile
        left: dict[int, Value] = {}
        right: dict[int, Value] = {}
        places = [(i, j) for i in range(tile.tall) for j in range(tile.wide)]
        if tile.tall * tile.left.operand.registers < tile.wide * tile.right.operand.registers:
            places.sort(key=lambda place: place[1])
        for i, j in places:
            if i not in left:
                left[i] = core.kernel.let(operands.left(i), f"x{i}")
            if j not in right:
                right[j] = core.kernel.let(operands.right(j), f"y{j}")
            block = self._blocks[i][j]
            block.set(core.multiply_add(left[i], right[j], block))

    def change_rows(self, change: Callable[[Value, Value], Value], by: Value) -> None:
        """Each total becomes `change(total, its row's lane of by)`."""
        shape = self.tile.instruction.shape
        for i, blocks in enumerate(self._blocks):
            own = range(i * shape.own_rows, (i + 1) * shape.own_rows)
            factors = vector([by.lane(row) for row in own for _ in range(shape.own_columns)])
            for block in blocks:
                block.set(change(block, factors))

    def by_rows(self) -> Fragment:
        """A copy of the lane's totals, in the shape `tile.own`."""
        shape, turn = self.tile.instruction.shape, self.tile.right.interleaved
        copy = Fragment(self._core.kernel, self.tile.own)
        for row, totals in enumerate(copy.rows):
            i, r = divmod(row, shape.own_rows)
            lanes = range(r * shape.own_columns, (r + 1) * shape.own_columns)
            for v, total in enumerate(totals):
                blocks = self._blocks[i][v * turn : (v + 1) * turn]
                total.set(vector([block.lane(lane) for lane in lanes for block in blocks]))
        return copy
