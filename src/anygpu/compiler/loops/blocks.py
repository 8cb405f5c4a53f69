"""Hoist within a memory budget, in blocks of iterations.

Hoisted work holds its values for all iterations at once, and a loop may have been written to avoid
just that. If they do not fit the budget, an outer loop takes a block of iterations at a time, and
the work is hoisted only out of the block. Each comparison of sizes here records a guard.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from anygpu.compiler.fusion.stages import find_stages
from anygpu.compiler.loops.hoisting import Hoisted, hoist
from anygpu.compiler.loops.prune import in_bodies, replace_loops
from anygpu.ir import build
from anygpu.ir.graph import Graph, Node, Op, in_order, is_widening
from anygpu.ir.loops import LoopNode, OpenLoop, at_iteration, dependents
from anygpu.ir.symbolic.sizes import Iteration, Size, as_factor, same
from anygpu.kernels.profile import Profile

BUDGET = 16 << 20  # bytes; so much work keeps any device busy for far longer than a launch takes
# A recurrent cell is a loop because it must be, and a block's end interrupts its one kernel. So it
# may hold this much more than the sequences that it reads and emits.
CELL_BUDGET = 64 << 20
_VIEWS = (Op.VIEW, Op.RESHAPE)


def hoist_out_of_loops(graph: Graph, profile: Profile) -> Graph:
    """Inner loops go first, so that what leaves them counts towards the outer loop's budget."""
    graph = in_bodies(graph, lambda body: hoist_out_of_loops(body, profile))
    return replace_loops(graph, lambda node: dict(enumerate(_within_budget(node, profile))))


def _within_budget(node: LoopNode, profile: Profile) -> Sequence[Node]:
    loop = OpenLoop.of(node)
    whole = hoist(loop, profile)
    needed = _stored_bytes(whole, loop)
    if needed <= (CELL_BUDGET + _sequence_bytes(loop) if _is_cell(loop) else BUDGET):
        return whole.results
    length = _block_length(loop.trip_count, needed)
    return loop.close() if length == 1 else _in_blocks(node, length, profile)


def _bytes(nodes: Iterable[Node]) -> Size:
    return sum(x.size * x.dtype.itemsize for x in nodes)


def _behind(node: Node, ops: Sequence[Op]) -> Node:
    while node.op in ops:
        node = node.operands[0]
    return node


def _as_stored(node: Node) -> Node:
    while node.op is Op.RESHAPE or is_widening(node):
        node = node.operands[0]
    return node


def _stored_bytes(hoisted: Hoisted, loop: OpenLoop) -> Size:
    """Of the stacks that hoisting would put in memory, other than the loop's own outputs."""
    old = {*loop.nodes(), *loop.first}
    reached = in_order(hoisted.stacks, old.__contains__)
    given = {x: build.parameter("given", x.shape, x.dtype) for x in reached if x in old}
    outputs = hoisted.results[len(loop.state) :]
    graph = Graph((), (*outputs, *hoisted.stacks)).replacing(given)
    nodes = graph.nodes()
    # A product may pack its operands, so they count even if they are only views.
    operands = [x for node in nodes if node.op is Op.CONTRACT for x in node.operands]
    stored = {*find_stages(nodes, ()), *operands, *graph.outputs[len(outputs) :]}
    stored = set(map(_as_stored, stored))
    for output in graph.outputs[: len(outputs)]:
        stored.discard(_as_stored(output))
        if same((source := _behind(output, _VIEWS)).size, output.size):
            stored.discard(source)
    return _bytes(x for x in stored if x.op not in (Op.PARAMETER, Op.CONSTANT, Op.LOOP))


def _is_cell(loop: OpenLoop) -> bool:
    """Whether the state passes through a matrix product on its way to the next iteration."""
    return any(x.op is Op.CONTRACT for x in dependents(in_order(loop.following), loop.state))


def _sequence_bytes(loop: OpenLoop) -> Size:
    """Of the tensors that each iteration reads a part of, and of those that the loop emits."""
    inside = loop.inside()
    inputs = {x.operands[0] for x in inside if x.op is Op.VIEW} - inside
    return _bytes(inputs) + loop.trip_count * _bytes(loop.emitted)


def _block_length(trip_count: Size, needed: Size) -> int:
    """Fewer iterations than the loop has. One that leaves no shorter block at the end is best."""
    length = 1
    while 2 * length * needed <= BUDGET * trip_count:
        length *= 2
    lengths = range(length, length // 2, -1) if isinstance(trip_count, int) else ()
    return next((x for x in lengths if trip_count % x == 0), length)


def _in_blocks(node: LoopNode, length: int, profile: Profile) -> list[Node]:
    loop = node.loop
    trip_count, carried = loop.trip_count, loop.carried
    is_even = same(trip_count % length, 0)
    # A last block is never empty, so that one program serves every trip count.
    count = trip_count // length if is_even else (trip_count - 1) // length
    block = Iteration(f"{loop.iteration.name}_block", as_factor(count))
    first = node.operands[:carried]
    state = [build.parameter(f"state{k}", x.shape, x.dtype) for k, x in enumerate(first)]
    inner = hoist(_part(node, state, block.expr() * length, length), profile).results
    results = OpenLoop(count, block, first, state, inner[:carried], inner[carried:]).close()
    last = results[:carried]
    stacks = [build.reshape(x, (count * length, *x.shape[2:])) for x in results[carried:]]
    if not is_even:
        rest = _part(node, last, count * length, (trip_count - 1) % length + 1)
        results = hoist(rest, profile).results
        last = results[:carried]
        stacks = [build.concat(pair, 0) for pair in zip(stacks, results[carried:], strict=True)]
    return [*last, *(build.reshape(x, (trip_count, *x.shape[1:])) for x in stacks)]


def _part(node: LoopNode, first: Sequence[Node], start: Size, length: Size) -> OpenLoop:
    """`length` iterations of the loop, from number `start` on and with `first` as their state."""
    loop = node.loop
    iteration = Iteration(loop.iteration.name, as_factor(length))
    body = at_iteration(loop.body, loop.iteration, start + iteration.expr())
    part = replace(loop, body=body, trip_count=length, iteration=iteration)
    return OpenLoop.of(replace(node, operands=(*first, *node.operands[loop.carried :]), loop=part))
