"""Add joined tensors piece by piece.

The gradients of a tensor's slices are each padded with zeros and then added. Piece by piece, that
is just their join. Leaving out a zero can only turn a sum of +0 into -0.
"""

from __future__ import annotations

import itertools

from anygpu.ir import build
from anygpu.ir.compose import narrow
from anygpu.ir.graph import Node, Op
from anygpu.ir.value import Value


def _is_zero(node: Node) -> bool:
    return node.op is Op.CONSTANT and not node.detail


def _starts(node: Node) -> list[int] | None:
    """Of a join's pieces, and its end."""
    if node.op is not Op.CONCAT:
        return None
    lengths = [n for x in node.operands if isinstance(n := x.shape[node.detail], int)]
    is_fixed = len(lengths) == len(node.operands)
    return list(itertools.accumulate(lengths, initial=0)) if is_fixed else None


def added_in_pieces(node: Node) -> Node:
    if node.op is not Op.APPLY or node.detail != "add":
        return node
    (a, b), axis = node.operands, node.operands[0].detail
    of_a, of_b = _starts(a), _starts(b)
    if (
        not of_a
        or not of_b
        or b.detail != axis
        or not any(map(_is_zero, (*a.operands, *b.operands)))
    ):
        return node

    def piece(join: Node, starts: list[int], start: int, end: int) -> Value:
        k = max(k for k, first in enumerate(starts) if first <= start)
        return narrow(Value(join.operands[k]), axis, start - starts[k], end - start)

    sums = []
    for start, end in itertools.pairwise(sorted({*of_a, *of_b})):
        x, y = piece(a, of_a, start, end), piece(b, of_b, start, end)
        sums.append((y if _is_zero(x.node) else x if _is_zero(y.node) else x + y).node)
    return build.concat(sums, axis)
