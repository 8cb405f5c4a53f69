"""Find where a chain of views must be stored, because inlining it would make offsets too long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from anygpu.compiler.fusion.inline import index_place, source_place, taken_place
from anygpu.ir.graph import Node, Op, TakeNode, ViewNode
from anygpu.ir.symbolic.positions import MOST_ATOMS, Place, atom_count, axes

_MOVES = (Op.VIEW, Op.TAKE)
_IN_PLACE = (Op.APPLY, Op.CAST, Op.BITCAST, Op.RESHAPE)
_FEW_MOVES = 2  # so short a chain is not worth following


def chain_breaks(nodes: Sequence[Node], stages: Container[Node]) -> list[Node]:
    """The nodes that would be inlined at a long offset, and would pass it to another view."""
    moves: dict[Node, int] = {}  # the most on a way from each node to memory
    for node in nodes:
        below = max((moves[x] for x in node.operands if x not in stages), default=0)
        moves[node] = below + (node.op in _MOVES)
    breaks = []
    places: dict[Node, dict[str, Place]] = defaultdict(dict)  # at which each node is inlined
    for node in reversed(nodes):
        own = list(places.pop(node, {}).values())
        is_long = any(atom_count(x.offset) > MOST_ATOMS for x in own)
        if is_long:
            breaks.append(node)
        if is_long or node in stages:
            own = [_anywhere(node)] if moves[node] > _FEW_MOVES else []
        for k, operand in enumerate(node.operands if own else ()):
            if moves[operand] and operand not in stages:
                passed = (_passed_on(node, k, place) for place in own)
                places[operand] |= {str(x.offset): x for x in passed}
    return breaks


def _anywhere(node: Node) -> Place:
    return Place(axes(node.shape, "i"), node.shape)


def _passed_on(node: Node, operand: int, place: Place) -> Place:
    if isinstance(node, ViewNode):
        return source_place(node, place)
    if isinstance(node, TakeNode):
        chosen = axes(node.operands[0].shape, "any")[node.axis]
        return index_place(node, place) if operand else taken_place(node, place, chosen)
    return place if node.op in _IN_PLACE else _anywhere(node.operands[operand])
