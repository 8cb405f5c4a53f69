"""Chunked attention: work through the scores of a long attention a few rows at a time.

Scores are a product that is far larger than its operands, and that only other products or sums
read in the end. Each of those becomes a loop that computes a chunk of the scores and uses it up.
The gradient's loop computes them again, so memory grows with the length and not with its square.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anygpu.ir import build
from anygpu.ir.compose import from_position, where
from anygpu.ir.dtypes import FLOATS, INT64
from anygpu.ir.graph import ContractNode, Graph, Node, Op, ReduceNode, ViewNode
from anygpu.ir.loops import OpenLoop
from anygpu.ir.symbolic.positions import at, axes, ravel, unravel
from anygpu.ir.symbolic.sizes import (
    Iteration,
    Size,
    as_factor,
    ceil_div,
    hint,
    least,
    leaves,
    product,
    same,
)
from anygpu.ir.value import Value

LARGEST_WHOLE = 1 << 24  # elements
_GROWTH = 8  # each side of the scores is this many times the length that they are summed over
_ROWS = (64, 256)  # in a chunk: fewer slow the products down
_POINTWISE = (Op.APPLY, Op.CAST, Op.BITCAST)


class _NeededWhole(Exception):
    """A chunk depends on all of the scores."""


@dataclass(frozen=True)
class _Exit:
    """A node that reads the scores, with the axis of each operand to cut, or None."""

    node: ContractNode | ReduceNode
    cuts: tuple[int | None, ...]
    axis: int | None  # along which the chunks' results lie; None if they are added up

    @property
    def length(self) -> Size:
        pairs = zip(self.node.operands, self.cuts, strict=True)
        return next(x.shape[axis] for x, axis in pairs if axis is not None)


def chunk_attention(graph: Graph) -> Graph:
    nodes = graph.nodes()
    scores = _scores(nodes)
    if not scores:
        return graph
    spoiled = {seed for root in graph.roots for seed in scores.get(root, ())}
    exits: dict[Node, _Exit] = {}
    for node in nodes:
        if node not in scores and (seeds := _seeds(node, scores)):
            found = next((x for x in _ways_to_cut(node) if _can_cut(x, scores)), None)
            if found:
                exits[node] = found
            else:
                spoiled |= seeds

    levels: dict[Node, int] = {}  # exits on one level do not depend on each other
    loops: dict[tuple[int, str], list[_Exit]] = defaultdict(list)
    for node in nodes:
        levels[node] = max((levels[x] for x in node.operands), default=0) + (node in exits)
        if node in exits and spoiled.isdisjoint(_seeds(node, scores)):
            loops[levels[node], str(exits[node].length)].append(exits[node])
    # From the end, because replacing a node leaves those before it as they are.
    for level in sorted({level for level, _ in loops}, reverse=True):
        groups = (group for (own, _), group in loops.items() if own == level)
        graph = graph.replacing(dict(pair for x in groups for pair in _in_a_loop(x, scores)))
    return graph


def _is_seed(node: Node) -> bool:
    if node.op is not Op.CONTRACT or node.dtype not in FLOATS:
        return False
    shortest = _GROWTH * node.operands[0].shape[2]
    margins = [side - bound for side in node.shape[1:] for bound in (shortest, _ROWS[1])]
    # Fixed sizes go first, so that other products record no guard.
    if any(isinstance(x, int) and x < 0 for x in margins):
        return False
    return node.size > LARGEST_WHOLE and all(x >= 0 for x in margins)


def _seeds(node: Node, scores: dict[Node, frozenset[Node]]) -> frozenset[Node]:
    return frozenset(seed for x in node.operands for seed in scores.get(x, ()))


def _scores(nodes: Sequence[Node]) -> dict[Node, frozenset[Node]]:
    """The large nodes that follow from such products, and the small ones between them."""
    reached: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if seeds := _seeds(node, reached):
            if node.op in (*_POINTWISE, Op.VIEW, Op.RESHAPE, Op.REDUCE):
                reached[node] = seeds
        elif _is_seed(node):
            reached[node] = frozenset([node])
    kept: set[Node] = set()
    for node, seeds in reversed(reached.items()):
        if node in kept or hint(node.size) >= min(hint(seed.size) for seed in seeds):
            kept.update([node, *node.operands])
    return {node: seeds for node, seeds in reached.items() if node in kept}


def _ways_to_cut(node: Node) -> Iterator[_Exit]:
    ways: list[_Exit] = []
    if isinstance(node, ContractNode):
        ways = [_Exit(node, (1, None), 1), _Exit(node, (None, 2), 2), _Exit(node, (2, 1), None)]
    elif isinstance(node, ReduceNode):
        kept = [k for k in range(node.operands[0].rank) if k not in node.axes]
        ways = [_Exit(node, (source,), axis) for axis, source in enumerate(kept)]
        ways += [_Exit(node, (k,), None) for k in node.axes if node.function == "add"]
    return (way for way in ways if hint(way.length) >= _ROWS[1])


def _can_cut(way: _Exit, scores: dict[Node, frozenset[Node]]) -> bool:
    try:
        _Chunk(way.length, _ROWS[0], scores).of_exit(way)
    except _NeededWhole:
        return False
    return True


def _in_a_loop(
    exits: Sequence[_Exit], scores: dict[Node, frozenset[Node]]
) -> Iterator[tuple[Node, Node]]:
    length, rows = exits[0].length, _ROWS[0]
    largest = max(hint(seed.size) for x in exits for seed in _seeds(x.node, scores))
    while rows < _ROWS[1] and 8 * rows * largest <= LARGEST_WHOLE * hint(length):
        rows *= 2
    chunk = _Chunk(length, rows, scores)
    summed, placed = [x for x in exits if x.axis is None], [x for x in exits if x.axis is not None]
    totals = [build.parameter("total", x.node.shape, x.node.dtype) for x in summed]
    results = OpenLoop(
        chunk.iteration.extent,
        chunk.iteration,
        [build.constant(0, x.dtype, x.shape) for x in totals],
        totals,
        [build.apply("add", [t, chunk.of_exit(x)]) for t, x in zip(totals, summed, strict=True)],
        [chunk.of_exit(x) for x in placed],
    ).close(saves_memory=True)
    for x, result in zip([*summed, *placed], results, strict=True):
        yield x.node, result if x.axis is None else chunk.joined(result, x.node, x.axis)


class _Chunk:
    """One iteration's rows. The last chunk overlaps the one before, so that all have one shape."""

    def __init__(self, length: Size, rows: int, scores: dict[Node, frozenset[Node]]) -> None:
        if length < rows:
            raise _NeededWhole
        self._length, self._rows, self._scores = length, rows, scores
        self.iteration = Iteration("turn0", as_factor(ceil_div(length, rows)))
        self._start = self._start_of(self.iteration.expr())
        self._known: dict[tuple[Node, object], Node] = {}

    def _start_of(self, iteration: Size) -> Size:
        return least(iteration * self._rows, self._length - self._rows)

    def _shape(self, node: Node, axis: int) -> tuple[Size, ...]:
        return (*node.shape[:axis], self._rows, *node.shape[axis + 1 :])

    def _coordinates(self, node: Node, axis: int) -> list[Size]:
        return [x + self._start * (k == axis) for k, x in enumerate(axes(self._shape(node, axis)))]

    def joined(self, stack: Node, whole: Node, axis: int) -> Node:
        place = list(axes(whole.shape))
        iteration = place[axis] // self._rows
        fits = same(self._length % self._rows, 0)
        place[axis] = place[axis] % self._rows if fits else place[axis] - self._start_of(iteration)
        return build.view(stack, whole.shape, [iteration, *place])

    def of_exit(self, way: _Exit) -> Node:
        operands = self._operands(way.node, way.cuts)
        if way.axis is None and not same(self._length % self._rows, 0):
            last, axis = Value(operands[-1]), way.cuts[-1]
            assert axis is not None
            repeated = self.iteration.expr() * self._rows - self._start
            operands[-1] = where(
                from_position(last.shape, lambda *i: i[axis] - repeated, INT64) >= 0, last, 0
            ).node
        if isinstance(way.node, ContractNode):
            return build.contract(operands[0], operands[1], way.node.is_masked)
        return build.reduce(operands[0], way.node.function, way.node.axes)

    def _operands(self, node: Node, cuts: Sequence[int | None]) -> list[Node]:
        found = []
        for x, axis in zip(node.operands, cuts, strict=True):
            if axis is None:
                if x in self._scores:
                    raise _NeededWhole
                found.append(x)
            elif x in self._scores or node.op is not Op.CONTRACT:
                found.append(self._cut(x, axis))
            else:
                found.append(build.view(x, self._shape(x, axis), self._coordinates(x, axis)))
        return found

    def _cut(self, node: Node, axis: int) -> Node:
        if node not in self._scores:
            return self._computed_at(node, self._shape(node, axis), self._coordinates(node, axis))
        if (node, axis) not in self._known:
            self._known[node, axis] = self._cut_scores(node, axis)
        return self._known[node, axis]

    def _cut_scores(self, node: Node, axis: int) -> Node:
        shape, source = self._shape(node, axis), node.operands[0]
        if node.op in _POINTWISE:
            operands = tuple(self._operands(node, [axis] * len(node.operands)))
            return replace(node, operands=operands, shape=shape)
        if isinstance(node, ContractNode) and axis:
            a, b = self._operands(node, (1, None) if axis == 1 else (None, 2))
            return build.contract(a, b, node.is_masked)
        if isinstance(node, ReduceNode):
            kept = [k for k in range(source.rank) if k not in node.axes]
            return build.reduce(self._cut(source, kept[axis]), node.function, node.axes)
        found = [k for k, size in enumerate(source.shape) if same(size, self._length)]
        if node.op is Op.RESHAPE:
            for k in found:
                if same(product(source.shape[k:]), product(node.shape[axis:])):
                    return build.reshape(self._cut(source, k), shape)
        if isinstance(node, ViewNode):
            position = axes(node.shape)[axis]
            users = [
                k for k, x in enumerate(node.coordinates) if {*leaves(position)} & {*leaves(x)}
            ]
            if len(users) == 1 and users[0] in found and same(node.coordinates[users[0]], position):
                coordinates = at(node.coordinates, node.shape, axes(shape))
                return build.view(self._cut(source, users[0]), shape, coordinates)
        raise _NeededWhole

    def _computed_at(self, node: Node, shape: tuple[Size, ...], place: Sequence[Size]) -> Node:
        """A mask or a dropout's noise is as large as the scores, so it is made chunk by chunk."""
        key = (node, str((shape, place)))
        if key in self._known:
            return self._known[key]
        if isinstance(node, ViewNode):
            found = self._computed_at(
                node.operands[0], shape, at(node.coordinates, node.shape, place)
            )
        elif node.op is Op.RESHAPE:
            inner = unravel(ravel(place, node.shape), node.operands[0].shape)
            found = self._computed_at(node.operands[0], shape, inner)
        elif node.op in _POINTWISE and hint(node.size) >= _ROWS[1] * hint(self._length):
            operands = tuple(self._computed_at(x, shape, place) for x in node.operands)
            found = replace(node, operands=operands, shape=shape)
        else:
            found = build.view(node, shape, place)
        return self._known.setdefault(key, found)
