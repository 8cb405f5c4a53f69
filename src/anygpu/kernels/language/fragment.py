"""A matrix fragment: a tile of totals that stays in registers while products are added to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from anygpu.kernels.language.builder import Builder
from anygpu.kernels.language.matrix_instructions import DOT2
from anygpu.kernels.language.storage import Pointer
from anygpu.kernels.language.types import FLOAT, UINT, Type
from anygpu.kernels.language.values import Call, Value, typed, vector


class Tile(NamedTuple):
    """The shape of a fragment, and the instruction that accumulates into it."""

    rows: int
    vectors: int  # in each row
    type: Type  # of each of those
    # A GPU takes `mad`, because `fma` runs at a quarter of its rate on AMD's cards before Vega.
    # The operands of `dot2` are words that hold two float16, which are neighbours along k.
    instruction: Literal["fma", "mad", "dot2"]


class Operands(NamedTuple):
    """A column of the left matrix and a row of the right one. They are loaded on demand, because
    all at once they would not fit in the registers that the tile leaves."""

    left: Callable[[int], Value]  # the scalar for a row
    right: Callable[[int], Value]  # one of the vectors


class Fragment:
    """It starts as zeros."""

    def __init__(self, kernel: Builder, tile: Tile) -> None:
        self._kernel, self.tile = kernel, tile
        self.rows = [
            [kernel.variable(f"c{row}_{v}", tile.type, 0) for v in range(tile.vectors)]
            for row in range(tile.rows)
        ]

    def multiply_add(self, operands: Operands) -> None:
        """Each operand is loaded at its first use, and the shorter side stays in registers."""
        kernel, (rows, vectors, type_, instruction) = self._kernel, self.tile
        left: dict[int, Value] = {}
        right: dict[int, Value] = {}
        factors = UINT.wide(type_.width) if instruction == "dot2" else type_
        places = list(itertools.product(range(rows), range(vectors)))
        for row, v in places if rows >= vectors else sorted(places, key=lambda place: place[1]):
            if v not in right:
                right[v] = kernel.let(typed(operands.right(v), factors, "a fragment"), f"y{v}")
            if row not in left:
                factor = operands.left(row).splat(type_.width)
                left[row] = kernel.let(typed(factor, factors, "a fragment"), f"x{row}")
            total = self.rows[row][v]
            terms = (left[row], right[v], total)
            total.set(_dot2(terms) if instruction == "dot2" else Call(type_, instruction, terms))

    def store(self, start_of: Callable[[int], Pointer], add: bool = False) -> None:
        """Write each row at its aligned start, or add it to what is there."""
        for row, totals in enumerate(self.rows):
            target = start_of(row).as_vectors(self.tile.type.width)
            for v, total in enumerate(totals):
                target[v] = target[v] + total if add else total

    def shift_up(self, by: int) -> None:
        """Each row takes the values of a later one, so that a loop can work on the first alone."""
        for upper, lower in zip(self.rows, self.rows[by:], strict=False):
            for target, source in zip(upper, lower, strict=True):
                target.set(source)


def _dot2(terms: Sequence[Value]) -> Value:
    lanes = ([x.lane(k) for x in terms] for k in range(terms[0].type.width))
    return vector([Call(FLOAT, "dot2", scalars, [DOT2]) for scalars in lanes])
