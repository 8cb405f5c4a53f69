"""Tell the products that left a masked loop which of their rows belong to masked iterations.

Before the loop, nothing reads those rows of the input projection. After a gradient's loop, they
are zeros in the left operand, and so in the product.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu.compiler.loops.masks import origin
from anygpu.compiler.loops.prune import in_bodies
from anygpu.compiler.loops.rows import keeps_rows_apart, row_of
from anygpu.ir import build
from anygpu.ir.graph import Graph, Node, Op, ResultNode, in_order, is_zero
from anygpu.ir.loops import LoopNode, OpenLoop
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, as_factor, same, substitute
from anygpu.kernels.work import roughly_within

_IN_PLACE = (Op.RESHAPE, Op.CAST)  # each element keeps its offset, and a zero stays a zero
_SMALL = 1 << 26  # multiply-adds, which take little longer than the launch that orders the rows


class _Flags(NamedTuple):
    """A loop's mask."""

    source: Node
    shape: tuple[Size, Size]  # iterations, rows
    offset: Size  # in the source, over `axes(shape)`


def flag_masked_rows(graph: Graph) -> Graph:
    """See `ContractNode`. Other passes know only two operands, so this one comes last."""
    graph = in_bodies(graph, flag_masked_rows)
    nodes, readers = graph.nodes(), defaultdict[Node, list[Node | None]](list)
    for root in graph.roots:
        readers[root].append(None)
    for node in nodes:
        for operand in node.operands:
            readers[operand].append(node)
    flagged: dict[Node, Node] = {}
    for node in nodes:
        if node.op is not Op.CONTRACT or not same(node.shape[0], 1):
            continue
        flags = _of_zeros(node) or _of_unread(node, node, readers)
        if flags and not roughly_within(node.size * node.operands[0].shape[2], _SMALL):
            flat = build.reshape(flags.source, [flags.source.size])
            flagged[node] = build.view(flat, flags.shape, [flags.offset])
    return _with_flags(graph, flagged) if flagged else graph


def _with_flags(graph: Graph, flags: Mapping[Node, Node]) -> Graph:
    """A mask may itself be computed from a product that gets flags, though never from its own."""
    new: dict[Node, Node] = {}
    pending = list(graph.roots)
    while pending:
        node = pending.pop()
        operands = (*node.operands, flags[node]) if node in flags else node.operands
        if missing := [x for x in operands if x not in new]:
            pending += [node, *missing]
        elif node not in new:
            operands = tuple(new[x] for x in operands)
            new[node] = node if operands == node.operands else replace(node, operands=operands)
    updates = {position: new[x] for position, x in graph.updates.items()}
    return Graph(graph.parameters, tuple(new[x] for x in graph.outputs), updates)


def _invariants(node: LoopNode) -> dict[Node, Node]:
    count = node.loop.carried
    return dict(zip(node.loop.body.parameters[count:], node.operands[count:], strict=True))


def _flags_of(node: LoopNode, product: Node) -> _Flags | None:
    """None unless the mask exists outside the loop, with a flag for each row of the product."""
    loop = node.loop
    if loop.gate is None:
        return None
    rows = loop.gate.flags.size
    source, offset = origin(loop.gate.flags, rows, _invariants(node))
    if source in in_order([loop.gate.flags]) or not same(product.shape[1], loop.trip_count * rows):
        return None
    shape = (loop.trip_count, rows)
    own: list[Atom] = [loop.iteration, Axis("row", as_factor(rows))]
    return _Flags(source, shape, substitute(offset, dict(zip(own, axes(shape), strict=True))))


def _of_zeros(product: Node) -> _Flags | None:
    """The mask of the loop that emits the left operand, if it emits zeros where it is masked."""
    stack = product.operands[0]
    while stack.op in _IN_PLACE:
        stack = stack.operands[0]
    if not isinstance(stack, ResultNode) or not isinstance(node := stack.operands[0], LoopNode):
        return None
    gate = node.loop.gate
    if gate and stack.index >= node.loop.carried and is_zero(gate.idle.outputs[stack.index]):
        return _flags_of(node, product)
    return None


def _of_unread(
    node: Node, product: Node, readers: Mapping[Node, Sequence[Node | None]]
) -> _Flags | None:
    """The one mask under which everything reads this form of the product. None is the caller."""
    found: dict[tuple[Node, str], _Flags] = {}
    for reader in readers[node]:
        flags = None
        if isinstance(reader, LoopNode) and _reads_only_unmasked(reader, node, product.shape[2]):
            flags = _flags_of(reader, product)
        elif reader and reader.op in _IN_PLACE:
            flags = _of_unread(reader, product, readers)
        if not flags:
            return None
        found[flags.source, str(flags[1:])] = flags
    return flags if len(found) == 1 else None


def _reads_only_unmasked(node: LoopNode, stack: Node, columns: Size) -> bool:
    """Whether each row of each iteration reads only its own part of a stack, and only unmasked."""
    loop, count, outer = node.loop, node.loop.carried, _invariants(node)
    given = {x for x, source in outer.items() if source is stack}
    if (gate := loop.gate) is None or stack in node.operands[:count]:
        return False
    outputs, rows = gate.active.outputs, gate.flags.size
    if not given.isdisjoint(in_order([gate.flags, *gate.idle.outputs])) or given & {*outputs}:
        return False
    active = replace(OpenLoop.of(node), following=outputs[:count], emitted=outputs[count:])
    reads = [x for x in active.nodes() if not given.isdisjoint(x.operands)]
    own = loop.iteration.expr() * rows + row_of(rows)
    return keeps_rows_apart(active, rows, reads) and all(
        x.op is Op.VIEW and same(origin(x, rows, outer)[1] // as_factor(columns), own)
        for x in reads
    )
