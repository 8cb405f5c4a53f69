"""A loop whose rows are independent, as the work of one recurrence kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.chains import sequence
from anygpu.compiler.fusion.fuse import fuse_body
from anygpu.compiler.fusion.generate import works_of
from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.loops.rows import in_row, independent_rows, row_of, width
from anygpu.compiler.passes.thin_products import as_sum_of_products
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import Graph, Node, Op
from anygpu.ir.loops import LoopNode, OpenLoop
from anygpu.ir.symbolic.sizes import Size, same
from anygpu.kernels.schedules.shared.recurrence import Body, CrossRowDependence, Recurrence
from anygpu.kernels.work import Buffer, Map, Store, loops_of


def recurrence_of(node: LoopNode, results: Sequence[Buffer], memory: Memory) -> Recurrence:
    """Raises `CrossRowDependence` if the loop has no such form."""
    loop = node.loop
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
