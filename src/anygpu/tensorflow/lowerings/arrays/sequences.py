"""Rows of a batch that end before the sequence does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir.build import known_scalar
from anygpu.ir.compose import iota, item, maximum, minimum, where
from anygpu.ir.dtypes import INT64
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Operand, Value
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
)


def checked_lengths(lengths: Value, most: Size, name: str) -> Value:
    """As int64. They are clamped as well, since the program runs on after a check has failed."""
    check_below(lengths, most + 1, name)
    return minimum(maximum(lengths.cast(INT64), 0), most)


@dataclass(frozen=True)
class Mask:
    flags: Value | None = None  # bool[steps, batch]; None if every row is whole

    @staticmethod
    def of(lengths: Value, steps: Size, batch: Size, name: str) -> Mask:
        """`lengths` has one element for each row, or is one scalar for all."""
        checked, uniform = checked_lengths(lengths, steps, name), known_scalar(lengths.node)
        if uniform is not None and uniform == steps:
            return Mask()
        return Mask(iota([steps, batch], 0) < checked)

    def at(self, time: Size) -> Callable[[Value, Operand], Value]:
        """What chooses, row by row, between a matrix for running rows and one for ended rows."""
        if self.flags is None:
            return lambda running, _: running
        column = item(self.flags, time).reshape([self.flags.shape[1], 1])
        return lambda running, ended: where(column, running, ended)
