"""Diagonals and bands of matrices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anygpu.ir.build import is_empty
from anygpu.ir.compose import from_position, full, where
from anygpu.ir.dtypes import INT64
from anygpu.ir.symbolic.sizes import Shape, Size, greatest, least
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.networks.windows import clamped
from anygpu.tensorflow.lowerings.registry import Static, lowers, require

_MAIN, _UNKNOWN = np.array(0, object), np.array(-1, object)


def _matrix_shape(x: Value) -> tuple[Size, Size]:
    require(x.rank >= 2, f"{x} is not a stack of matrices")
    return x.shape[-2], x.shape[-1]


def _diagonal_numbers(rows: Size, columns: Size) -> Value:
    return from_position([rows, columns], lambda i, j: j - i, INT64)


def _numbers(k: Static) -> tuple[int, int]:
    require(k.shape in ((), (1,), (2,)) and k.flat[0] <= k.flat[-1], f"{k} is not a band")
    return int(k.flat[0]), int(k.flat[-1])


@dataclass(frozen=True)
class _Band:
    """Diagonals `low` to `high`, packed into rows of one length, the highest first."""

    low: int
    high: int
    rows: Size
    columns: Size
    align: str  # of those above the main diagonal, then of those below

    @staticmethod
    def of(x: Value, k: Static, align: str) -> _Band:
        (rows, columns), numbers = _matrix_shape(x), _numbers(k)
        require(all(n == 0 or -rows < n < columns for n in numbers), f"{x} has no diagonals {k}")
        return _Band(*numbers, rows, columns, align)

    @property
    def packed(self) -> Shape:
        longest = min(self.rows + min(self.high, 0), self.columns - max(self.low, 0))
        return (longest,) if self.low == self.high else (self.high - self.low + 1, longest)

    def length(self, number: Size) -> Size:
        return least(self.rows + least(number, 0), self.columns - greatest(number, 0))

    def indent(self, number: Size) -> Size:
        above, below = (side == "RIGHT" and self.low != self.high for side in self.align.split("_"))
        sides = [greatest(number, 0)] * (above and self.high > 0)
        sides += [least(number, 0)] * (below and self.low < 0)
        return sum(self.packed[-1] - self.length(x) for x in sides)

    def read(self, x: Value, filler: Value) -> Value:
        lead = x.rank - 2

        def place(*at: Size) -> tuple[Size, Size]:
            number = self.high - (at[-2] if self.low != self.high else 0)
            return number, at[-1] - self.indent(number)

        def source(*at: Size) -> list[Size]:
            number, i = place(*at)
            row, column = i + greatest(-number, 0), i + greatest(number, 0)
            return [*at[:lead], clamped(row, self.rows), clamped(column, self.columns)]

        def margin(*at: Size) -> Size:
            number, i = place(*at)
            return least(i, self.length(number) - 1 - i)

        taken = x.view([*x.shape[:-2], *self.packed], source)
        if self.low == self.high:
            return taken
        return where(from_position(self.packed, margin, INT64) >= 0, taken, filler)

    def written(self, x: Value, diagonals: Value) -> Value:
        require_shape("the diagonal", diagonals, (*x.shape[:-2], *self.packed))
        if is_empty(diagonals.shape):
            return x

        def source(*at: Size) -> list[Size]:
            row, column = at[-2:]
            if self.low == self.high:
                return [*at[:-2], least(row if self.low > 0 else column, self.packed[0] - 1)]
            i = clamped(least(row, column) + self.indent(column - row), self.packed[1])
            return [*at[:-2], clamped(self.high - column + row, self.packed[0]), i]

        numbers = _diagonal_numbers(self.rows, self.columns)
        inside = (numbers >= self.low) & (numbers <= self.high)
        return where(inside, diagonals.view(x.shape, source), x)


@lowers("MatrixBandPart")
def band_part(x: Value, lower: Static, upper: Static) -> Value:
    (rows, columns), below, above = _matrix_shape(x), scalar(lower), scalar(upper)
    require(below <= rows and above <= columns, f"the band is wider than {x}")
    numbers = _diagonal_numbers(rows, columns)
    x = x if below < 0 else where(numbers >= -below, x, 0)
    return x if above < 0 else where(numbers <= above, x, 0)


@lowers("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(
    diagonals: Value,
    k: Static,
    num_rows: Static,
    num_columns: Static,
    filler: Value,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    (low, high), length = _numbers(k), diagonals.shape[diagonals.axis(-1)]
    rows, columns = scalar(num_rows), scalar(num_columns)
    fewest_rows, fewest_columns = length - min(high, 0), length + max(low, 0)
    if rows == -1 and columns == -1:
        rows = columns = max(fewest_rows, fewest_columns)
    rows, columns = (
        fewest_rows if rows == -1 else rows,
        fewest_columns if columns == -1 else columns,
    )
    shape = [*diagonals.shape[: -1 if low == high else -2], rows, columns]
    band = _Band(low, high, rows, columns, align)
    return band.written(of_rank(filler, 0).broadcast(shape), diagonals)


@lowers("MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(x: Value, diagonals: Value, k: Static, *, align: str = "LEFT_LEFT") -> Value:
    return _Band.of(x, k, align).written(x, diagonals)


@lowers("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(x: Value, k: Static, filler: Value, *, align: str = "LEFT_LEFT") -> Value:
    return _Band.of(x, k, align).read(x, of_rank(filler, 0))


@lowers("MatrixDiag")
def main_diag(diagonal: Value) -> Value:
    return matrix_diag(diagonal, _MAIN, _UNKNOWN, _UNKNOWN, full([], 0, diagonal.dtype))


@lowers("MatrixSetDiag")
def set_main_diag(x: Value, diagonal: Value) -> Value:
    return matrix_set_diag(x, diagonal, _MAIN)


@lowers("MatrixDiagPart")
def main_diag_part(x: Value) -> Value:
    return matrix_diag_part(x, _MAIN, full([], 0, x.dtype))


@lowers("Diag")
def diag(diagonal: Value) -> Value:
    require(diagonal.rank, "a scalar is not a diagonal")
    return main_diag(diagonal.reshape([diagonal.size])).reshape(diagonal.shape * 2)


@lowers("DiagPart")
def diag_part(x: Value) -> Value:
    half = x.shape[: x.rank // 2]
    require(half and x.shape == half * 2, f"{x} is not square")
    return x.view(half, lambda *at: at * 2)
