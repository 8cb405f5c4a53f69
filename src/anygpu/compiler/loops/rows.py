"""Whether a loop treats the rows of its state independently.

A tensor with `rows * width` elements has row r at the offsets from `r * width` on, whatever its
shape is.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from anygpu.ir.graph import ConcatNode, ContractNode, Node, Op, ReduceNode, TakeNode, ViewNode
from anygpu.ir.loops import OpenLoop
from anygpu.ir.symbolic.positions import MOST_ATOMS, at, atom_count, axes, ravel, unravel
from anygpu.ir.symbolic.sizes import Axis, Shape, Size, as_factor, product, same


def width(size: Size, rows: Size) -> int | None:
    """None unless the size is a fixed multiple of the rows."""
    quotient = size // as_factor(rows) if not same(size, rows) else 1
    return quotient if isinstance(quotient, int) and same(quotient * rows, size) else None


def row_of(rows: Size) -> Size:
    return 0 if same(rows, 1) else Axis("row", as_factor(rows)).expr()


def in_row(shape: Shape, rows: Size, prefix: str = "i") -> tuple[Size, tuple[Size, ...]]:
    """The offset of an element of row `row_of(rows)`, and its coordinates within that row."""
    lead, *rest = [size for size in shape if not same(size, 1)] or [1]
    whole, part = width(product(shape), rows), width(lead, rows)
    assert whole is not None
    own: Shape = (whole,) if part is None else (part, *rest)
    coordinates = axes(own, prefix)
    return row_of(rows) * whole + ravel(coordinates, own), coordinates


def behind_views(node: Node, offset: Size) -> tuple[Node, Size]:
    """Where an element really is, as far as a position of moderate length can tell."""
    while node.op in (Op.VIEW, Op.RESHAPE) and atom_count(offset) <= MOST_ATOMS:
        ((node, offset),) = _reads(node, offset)
    return node, offset


def _reads(node: Node, offset: Size) -> Iterator[tuple[Node, Size]]:
    """The elements that one element is computed from. New axes stand for "any position"."""
    if node.op is Op.RESHAPE:
        yield node.operands[0], offset
        return
    where = unravel(offset, node.shape)
    match node:
        case ViewNode():
            coordinates = [at(node.coordinates, node.shape, where)]
        case ReduceNode():
            kept, anywhere = iter(where), axes(node.operands[0].shape, "any")
            over = node.axes
            coordinates = [tuple(x if k in over else next(kept) for k, x in enumerate(anywhere))]
        case ContractNode():
            k = axes(node.operands[0].shape, "any")[2]
            coordinates = [(where[0], where[1], k), (where[0], k, where[2])]
            coordinates += [unravel(where[1], flags.shape) for flags in node.operands[2:]]
        case ConcatNode():
            before, after = where[: node.axis], where[node.axis + 1 :]
            coordinates = [
                (*before, axes(x.shape, "any")[node.axis], *after) for x in node.operands
            ]
        case _:
            assert isinstance(node, TakeNode)
            axis, end = node.axis, node.axis + node.operands[1].rank
            chosen = axes(node.operands[0].shape, "any")[axis]
            coordinates = [(*where[:axis], chosen, *where[end:]), where[axis:end]]
    for x, position in zip(node.operands, coordinates, strict=True):
        yield x, ravel(position, x.shape)


def keeps_rows_apart(loop: OpenLoop, rows: Size, sources: Collection[Node]) -> bool:
    """Whether each row of the sources reaches only the same row of whatever depends on them."""
    reached = set(sources)
    for node in loop.nodes():
        if node not in reached and reached.isdisjoint(node.operands):
            continue
        reached.add(node)
        if node.op in (Op.LOOP, Op.MIX, Op.SCATTER, Op.SCAN, Op.SORT) or not width(node.size, rows):
            return False
        if not node.operands or node.op in (Op.APPLY, Op.CAST, Op.BITCAST, Op.RESHAPE):
            continue
        for operand, offset in _reads(node, in_row(node.shape, rows)[0]):
            each = width(operand.size, rows)
            if operand in reached and not (each and same(offset // each, row_of(rows))):
                return False
    return all(width(x.size, rows) for x in loop.state)


def independent_rows(loop: OpenLoop) -> Size:
    """The length of the state's first axis if its rows are independent, and otherwise 1."""
    leads = (next((x for x in node.shape if not same(x, 1)), 1) for node in loop.state)
    rows = next((x for x in leads if not same(x, 1)), 1)
    return rows if keeps_rows_apart(loop, rows, loop.state) else 1
