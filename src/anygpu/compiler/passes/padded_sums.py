"""Add joined tensors piece by piece.

The gradients of a tensor's slices are each padded with zeros and then added. Piece by piece, that
is just their join. Leaving out a zero can only turn a sum of +0 into -0.
"""

from __future__ import annotations

import itertools

from anygpu.ir import build
from anygpu.ir.compose import narrow
from anygpu.ir.graph import ConcatNode, Node, function_of, is_zero
from anygpu.ir.value import Value


def _starts(node: ConcatNode) -> list[int] | None:
    """Of a join's pieces, and its end."""
    lengths = [n for x in node.operands if isinstance(n := x.shape[node.axis], int)]
    is_fixed = len(lengths) == len(node.operands)
    return list(itertools.accumulate(lengths, initial=0)) if is_fixed else None


def added_in_pieces(node: Node) -> Node:
    if function_of(node) != "add":
        return node
    a, b = node.operands
    if not isinstance(a, ConcatNode) or not isinstance(b, ConcatNode) or a.axis != b.axis:
        return node
    axis, of_a, of_b = a.axis, _starts(a), _starts(b)
    if not of_a or not of_b or not any(map(is_zero, (*a.operands, *b.operands))):
        return node

    def piece(join: Node, starts: list[int], start: int, end: int) -> Value:
        k = max(k for k, first in enumerate(starts) if first <= start)
        return narrow(Value(join.operands[k]), axis, start - starts[k], end - start)

    sums = []
    for start, end in itertools.pairwise(sorted({*of_a, *of_b})):
        x, y = piece(a, of_a, start, end), piece(b, of_b, start, end)
        sums.append((y if is_zero(x.node) else x if is_zero(y.node) else x + y).node)
    return build.concat(sums, axis)
