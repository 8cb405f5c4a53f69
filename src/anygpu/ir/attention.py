"""The attention primitive: one pass over a grid of scores, [batch, rows, columns], that is never
stored. Only `compiler/attention` makes it, so no saved step holds one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from anygpu.ir.graph import Graph, Node, Op
from anygpu.ir.symbolic.sizes import Shape, Size

_T = TypeVar("_T")
BAND = 16  # queries that share an entry of the reach


@dataclass(frozen=True, eq=False)
class Diagonal:
    """From column `slope * row + offset` on, every score is `score`. The slope is not negative."""

    slope: int
    offset: Size
    score: float


@dataclass(frozen=True, eq=False)
class Forward:
    """The body's first output is a score. It takes one more parameter after the products, the
    score's softmax along the row, and its other outputs are proportional to that.

    Three results come first: each row's maximum, the inverse of its sum of exponentials, and the
    *reach* of each band of rows, a column from which on their softmax is 0.
    """

    diagonal: Diagonal | None


@dataclass(frozen=True, eq=False)
class Backward:
    """With a reach, which is the last operand, every output of the body is 0 beyond it."""

    has_reach: bool
    rows_are_keys: bool


@dataclass(frozen=True, eq=False)
class BiasGradient(Backward):
    """It has no values. With the batch as [outer, `repeats`, `inner`], the one result is the
    body's output summed over the repeats."""

    repeats: Size
    inner: Size


@dataclass(frozen=True)
class Operands(Generic[_T]):
    factors: Sequence[tuple[_T, _T]]  # [batch, rows, depth] and [batch, columns, depth]
    values: Sequence[_T]  # [batch, columns, channels]
    extras: Sequence[_T]  # of the grid's shape
    reach: _T | None


@dataclass(frozen=True, eq=False, repr=False)
class Attention:
    """The body is element-wise over the grid. It maps the factors' products, then the extras, to a
    weight for each of the values. Each result is the product of such weights and values, laid out
    as [batch / heads, rows, heads, channels].
    """

    body: Graph
    grid: Shape
    products: int
    heads: tuple[Size, ...]  # for each of the values
    role: Forward | Backward

    def split(self, operands: Sequence[_T]) -> Operands[_T]:
        values, extras = 2 * self.products, 2 * self.products + len(self.heads)
        factors = list(zip(operands[:values:2], operands[1:values:2], strict=True))
        if isinstance(self.role, Backward) and self.role.has_reach:
            return Operands(factors, operands[values:extras], operands[extras:-1], operands[-1])
        return Operands(factors, operands[values:extras], operands[extras:], None)


@dataclass(frozen=True, eq=False, repr=False)
class AttentionNode(Node):
    op = Op.ATTENTION
    attention: Attention
