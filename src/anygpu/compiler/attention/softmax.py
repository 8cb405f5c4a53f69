"""Recognise a softmax over a tensor's last axes, in the two ways that it is written."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anygpu.ir.dtypes import FLOAT32, DType
from anygpu.ir.graph import (
    ConstantNode,
    Node,
    Op,
    ReduceNode,
    ViewNode,
    function_of,
    is_widening,
    is_zero,
)
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import same_shape


@dataclass(frozen=True)
class LogSumExp:
    """Each row's numbers in `exp(scores - logsumexp(scores))`.

    The logarithm is rounded, so the weights are the softmax only up to a factor for each row. Where
    a mask makes a whole row -1e9, the logarithm is -1e9 too, and every weight is 1.
    """

    shift: Node  # the maximum, or 0 if that is not finite
    logarithm: Node


@dataclass(frozen=True)
class Softmax:
    scores: Node
    maximum: Node
    powers: Node
    total: Node
    weights: Node
    logsumexp: LogSumExp | None = None


def softmax_of(weights: Node) -> Softmax | None:
    if weights.dtype != FLOAT32:
        return None
    if function_of(weights) == "divide":
        return _by_division(weights)
    return _by_logarithm(weights) if function_of(weights) == "exp" else None


def _by_division(weights: Node) -> Softmax | None:
    powers, totals = weights.operands
    if function_of(powers) != "exp" or function_of(powers.operands[0]) != "subtract":
        return None
    scores, maxima = powers.operands[0].operands
    maximum, total = _repeated(maxima, FLOAT32), _repeated(totals, FLOAT32)
    if not maximum or not total or not _is_row_total(maximum, "maximum", scores):
        return None
    is_softmax = _is_row_total(total, "add", powers) and total.rank == maximum.rank
    if is_softmax and _keeps_rows(maxima, total) and _keeps_rows(totals, total):
        return Softmax(scores, maximum, powers, total, weights)
    return None


def _by_logarithm(weights: Node) -> Softmax | None:
    """As `tf.reduce_logsumexp` writes it. 16-bit scores have each step rounded to their type."""
    difference = weights.operands[0]
    narrow = difference.operands[0].dtype if is_widening(difference) else FLOAT32

    def operands(node: Node, function: str) -> list[Node]:
        node = _behind_rounding(node, narrow)
        return list(node.operands) if function_of(node) == function else []

    def source(node: Node) -> Node:
        return _behind_rounding(node, narrow)

    if not operands(difference, "subtract"):
        return None
    scores, logarithms = operands(difference, "subtract")
    logarithm = _repeated(logarithms, narrow)
    terms = operands(logarithm, "add") if logarithm else []
    terms.sort(key=lambda x: not operands(x, "log"))
    if not terms or not operands(terms[0], "log"):
        return None
    total, shift = source(operands(terms[0], "log")[0]), source(terms[1])
    if total.op is not Op.REDUCE or function_of(shift) != "select":
        return None
    powers, maximum = source(total.operands[0]), source(shift.operands[1])
    lowered = operands(powers.operands[0], "subtract") if function_of(powers) == "exp" else []
    bounds = operands(shift.operands[0], "less")
    is_softmax = (
        lowered
        and narrow in (FLOAT32, _unwidened(scores).dtype)
        and _unwidened(lowered[0]) is _unwidened(scores)
        and _repeated(lowered[1], narrow) is shift
        and all(same_shape(x.shape, scores.shape) for x in (weights, powers, total.operands[0]))
        and _is_row_total(maximum, "maximum", scores)
        and _is_row_total(total, "add", total.operands[0])
        and total.rank == maximum.rank
        and all(_keeps_rows(x, total) for x in (logarithms, lowered[1]))
        and is_zero(shift.operands[2])
        and bounds
        and [source(x) for x in operands(bounds[0], "abs")] == [maximum]
        and isinstance(bounds[1], ConstantNode)
        and bounds[1].number == np.inf
    )
    if not is_softmax:
        return None
    rounded = _unwidened(logarithms).operands[0]
    return Softmax(scores, maximum, powers, total, weights, LogSumExp(shift, rounded))


def _unwidened(node: Node) -> Node:
    return node.operands[0] if is_widening(node) else node


def _behind_rounding(node: Node, narrow: DType) -> Node:
    """The node before any reshapes, and casts between float32 and this type."""
    while node.op is Op.RESHAPE or (
        node.op is Op.CAST and {node.dtype, node.operands[0].dtype} == {FLOAT32, narrow}
    ):
        node = node.operands[0]
    return node


def _repeated(node: Node, narrow: DType) -> Node | None:
    """What a view reads, which `_keeps_rows` must then check."""
    view = _unwidened(node)
    return _behind_rounding(view.operands[0], narrow) if view.op is Op.VIEW else None


def _keeps_rows(node: Node, total: Node) -> bool:
    """Whether a view repeats one number for each row of this reduction along that row."""
    view, rank = _unwidened(node), total.rank
    ones = view.rank - rank
    return (
        isinstance(view, ViewNode)
        and same_shape(view.operands[0].shape, (*view.shape[:rank], *[1] * ones))
        and same_shape(view.coordinates, (*axes(view.shape)[:rank], *[0] * ones))
    )


def _is_row_total(node: Node, function: str, of: Node) -> bool:
    return (
        isinstance(node, ReduceNode)
        and node.function == function
        and node.axes == tuple(range(node.rank, of.rank))
        and _is_again(node.operands[0], of)
    )


def _is_again(a: Node, b: Node) -> bool:
    """Equal casts are not merged yet."""
    return a is b or (a.op is b.op is Op.CAST and (a.operands, a.dtype) == (b.operands, b.dtype))
