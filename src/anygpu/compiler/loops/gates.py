"""Give each masked loop a second body for its masked iterations, which has no matrix product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from anygpu.compiler.loops.accumulators import accumulators, by_rows, factors
from anygpu.compiler.loops.masks import Mask, assuming, find_mask, origin
from anygpu.compiler.loops.rows import independent_rows, keeps_rows_apart, row_of, width
from anygpu.compiler.passes.simplify import simplify
from anygpu.ir import build
from anygpu.ir.compose import matmul, where
from anygpu.ir.graph import Graph, Node, Op, ResultNode, in_order
from anygpu.ir.loops import Gate, Loop, LoopNode, OpenLoop, has_loops
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, leaves, same, substitute
from anygpu.ir.value import Value

_VIEWS = (Op.VIEW, Op.RESHAPE)


@dataclass
class _Masked:
    loop: OpenLoop  # over its body's own parameters
    outer: dict[Node, Node]
    rows: Size
    mask: Mask
    idle_reads: set[Node] = field(default_factory=set)


def gate_loops(graph: Graph) -> Graph:
    finder, gates = _Finder(graph), dict[Loop, Gate | None]()
    for node in reversed(graph.nodes()):
        if isinstance(node, LoopNode):
            gates[node.loop] = finder.gate(node)

    def rule(node: Node) -> Node:
        if not isinstance(node, LoopNode):
            return node
        loop = node.loop
        if gates[loop] is None and has_loops(loop.body):
            return replace(node, loop=replace(loop, body=gate_loops(loop.body)))
        return replace(node, loop=replace(loop, gate=gates[loop]))

    return graph.rewrite(rule) if gates else graph


def replayed_body(loop: Loop) -> Graph:
    """A masked iteration's inputs may be unwritten, so nothing may be computed from them."""
    if (gate := loop.gate) is None:
        return loop.body
    rows = gate.flags.size

    def chosen(active: Node, idle: Node) -> Node:
        flags = Value(gate.flags).reshape([rows, 1]).broadcast([rows, active.size // rows])
        return where(flags.reshape(active.shape), Value(active), Value(idle)).node

    def summed(active: Node) -> Node:
        state, product = active.operands
        a, b = (Value(chosen(x, build.constant(0, x.dtype, x.shape))) for x in factors(product))
        return (Value(state) + matmul(a.transpose([0, 2, 1]), b)).node

    sums = accumulators(loop.body, loop.carried)
    pairs = enumerate(zip(gate.active.outputs, gate.idle.outputs, strict=True))
    outputs = tuple(summed(x) if k in sums else chosen(x, y) for k, (x, y) in pairs)
    return simplify(replace(loop.body, outputs=outputs))


def _has_product(node: Node) -> bool:
    return any(x.op is Op.CONTRACT for x in in_order([node]))


def _stacked_row(offset: Size, each: int) -> Size:
    """`offset // each`, in a form that also simplifies for the later columns of a row."""
    first: dict[Atom, Size] = {x: 0 for x in leaves(offset) if isinstance(x, Axis)}
    whole = substitute(offset, first) // each
    return whole + (offset - whole * each) // each


class _Finder:
    """Takes the loops from last to first: a gradient's loop frees the loop that it follows."""

    def __init__(self, graph: Graph) -> None:
        self._roots, self._gated = set(graph.roots), dict[LoopNode, _Masked]()
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes():
            for operand in node.operands:
                self._readers[operand].append(node)

    def gate(self, node: LoopNode) -> Gate | None:
        body, count = node.loop.body, node.loop.carried
        outer = dict(zip(body.parameters[count:], node.operands[count:], strict=True))
        loop = replace(
            OpenLoop.of(node), following=body.outputs[:count], emitted=body.outputs[count:]
        )
        sums, loop = accumulators(body, count), by_rows(loop)
        rows = independent_rows(loop)
        if not all(same(body.outputs[k].operands[1].operands[1].shape[1], rows) for k in sums):
            return None
        mask = find_mask(loop, rows, outer)
        if not mask or not keeps_rows_apart(loop, rows, [*loop.state, *mask.conditions]):
            return None
        masked = _Masked(loop, outer, rows, mask)
        active, idle = (assuming(body, mask.conditions, flag) for flag in (True, False))
        outputs = list(idle.outputs)
        stacks = (x for x in self._readers[node] if isinstance(x, ResultNode) and x.index >= count)
        unread = frozenset(x.index for x in stacks if self._is_unread(x, x, masked))
        for k in unread:
            outputs[k] = build.constant(0, outputs[k].dtype, outputs[k].shape)
        adds = any(outputs[k] is not body.parameters[k] for k in sums)
        if adds or any(map(_has_product, outputs)):
            return None
        masked.idle_reads.update(in_order(outputs))
        self._gated[node] = masked
        table = build.reshape(mask.conditions[0], [rows, mask.conditions[0].size // rows])
        flags = build.view(table, [rows], [*axes((rows,)), 0])
        return Gate(flags, active, replace(idle, outputs=tuple(outputs)), unread)

    def _is_unread(self, node: Node, stack: Node, writer: _Masked) -> bool:
        """Whether nothing reads, through this view of a stack, what masked iterations put there."""
        return node not in self._roots and all(
            self._is_unread(reader, stack, writer)
            if reader.op in _VIEWS
            else isinstance(reader, LoopNode)
            and reader in self._gated
            and self._skips(reader, node, stack, writer)
            for reader in self._readers[node]
        )

    def _skips(self, node: LoopNode, view: Node, stack: Node, writer: _Masked) -> bool:
        reader, rows = self._gated[node], writer.rows
        given = {x for x, source in reader.outer.items() if source is view}
        reads = [x for x in reader.loop.nodes() if not given.isdisjoint(x.operands)]
        if (
            view in node.operands[: node.loop.carried]
            or not given.isdisjoint([*reader.idle_reads, *node.loop.body.outputs])
            or reader.mask.source is not writer.mask.source
            or not same(reader.rows, rows)
            or not keeps_rows_apart(reader.loop, rows, reads)
        ):
            return False
        each = width(stack.size, rows * writer.loop.trip_count)
        for read in reads:
            if read.op is not Op.VIEW or not each:
                return False
            place = _stacked_row(origin(read, rows, reader.outer)[1], each)
            flag = substitute(writer.mask.offset, {writer.loop.iteration: place // rows})
            if not same(place % rows, row_of(rows)) or not same(flag, reader.mask.offset):
                return False
        return True
