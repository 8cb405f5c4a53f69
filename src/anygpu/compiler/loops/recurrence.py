"""A loop whose rows are independent, as the work of one recurrence kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.chains import sequence
from anygpu.compiler.fusion.fuse import fuse_body
from anygpu.compiler.fusion.generate import works_of
from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.loops.accumulators import accumulators, factors, without
from anygpu.compiler.loops.rows import in_row, independent_rows, row_of, width
from anygpu.compiler.passes.thin_products import as_sum_of_products
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import Graph, Node, Op
from anygpu.ir.loops import Gate, LoopNode, OpenLoop
from anygpu.ir.symbolic.sizes import Axis, Size, same
from anygpu.kernels.schedules.shared.recurrence import Body, CrossRowDependence, Recurrence, Sum
from anygpu.kernels.work import Buffer, Map, Store, loops_of


def recurrence_of(node: LoopNode, results: Sequence[Buffer], memory: Memory) -> Recurrence:
    """Raises `CrossRowDependence` if the loop has no such form."""
    loop = node.loop
    if summed := accumulators(loop.body, loop.carried):
        return _with_sums(node, summed, results, memory)
    rows = independent_rows(OpenLoop.of(node))
    start = []
    for first, result in zip(node.operands[: loop.carried], results, strict=False):
        if not width(first.size, rows):
            raise CrossRowDependence
        offset, coordinates = in_row((first.size,), rows)
        store = Store(result, offset, Inliner(memory).read(first, offset))
        start.append(Map(loops_of(coordinates), (store,)))
    work = Recurrence(
        rows,
        loop.iteration,
        tuple(start),
        _body(node, loop.gate.active if loop.gate else loop.body, rows, results, memory),
    )
    if loop.gate is None:
        return work
    flag = Inliner(memory.within(node, {}, {})).read(loop.gate.flags, row_of(rows))
    kept = [k for k in range(len(results)) if k not in loop.gate.unread]
    idle = replace(loop.gate.idle, outputs=tuple(loop.gate.idle.outputs[k] for k in kept))
    return replace(
        work, flag=flag, idle=_body(node, idle, rows, [results[k] for k in kept], memory)
    )


def _with_sums(
    node: LoopNode, summed: Sequence[int], results: Sequence[Buffer], memory: Memory
) -> Recurrence:
    """The rest of the loop emits the factors, into stacks that a schedule never holds whole."""
    loop, gate = node.loop, node.loop.gate
    active = gate.active if gate else loop.body
    pairs = [factors(active.outputs[k].operands[1]) for k in summed]
    stacks = {x: Buffer(x.dtype, loop.trip_count * x.size) for pair in pairs for x in pair}
    kept = [k for k in range(len(results)) if k not in summed]

    def rest(body: Graph) -> Graph:
        return Graph(without(body.parameters, summed), (*without(body.outputs, summed), *stacks))

    if gate:
        unread = {*map(kept.index, gate.unread), *range(len(kept), len(kept) + len(stacks))}
        gate = Gate(gate.flags, rest(gate.active), rest(gate.idle), frozenset(unread))
    plain = replace(loop, body=rest(loop.body), carried=loop.carried - len(summed), gate=gate)
    work = recurrence_of(
        replace(node, operands=without(node.operands, summed), loop=plain),
        [*(results[k] for k in kept), *stacks.values()],
        memory,
    )
    if not all(same(x.shape[1], work.rows) for x in stacks):
        raise CrossRowDependence
    sums = []
    for k, (left, right) in zip(summed, pairs, strict=True):
        m, n = Axis("i", left.shape[2]), Axis("j", right.shape[2])
        first = Inliner(memory).read(node.operands[k], m.expr() * n.extent + n.expr())
        sums.append(Sum(m, n, stacks[left], stacks[right], first, results[k]))
    return replace(work, sums=tuple(sums))


def _body(
    node: LoopNode, body: Graph, rows: Size, results: Sequence[Buffer], memory: Memory
) -> Body:
    invariants = set(body.parameters[node.loop.carried :])

    def rule(x: Node) -> Node:
        if x.op in (Op.LOOP, Op.MIX, Op.SCATTER, Op.SCAN, Op.SORT):
            raise CrossRowDependence
        if x.op is not Op.CONTRACT:
            return x
        has_weights = x.operands[1] in invariants and x.dtype in FLOATS and same(x.shape[1], rows)
        return (
            x
            if has_weights and same(x.shape[0], 1) and not same(x.shape[2], 1)
            else as_sum_of_products(x)
        )

    fusion, inner = fuse_body(node, body.rewrite(rule), results, memory)
    groups = [fusion.groups[number] for number in sequence(fusion.order, {})]
    if not all(width(x.size, rows) for members in groups for x in members):
        raise CrossRowDependence
    computed = {x for members in groups for x in members}
    temporaries = [b for x, b in fusion.buffers.items() if x in computed and b not in inner.windows]
    phases = [work for members in groups for work in works_of(members, inner, rows)]
    return Body(tuple(phases), tuple(temporaries))
