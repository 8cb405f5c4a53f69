"""A loop of products and element-wise work, as one launch for each product of an iteration.

Phase p is the pth product with all that waits for no later one. Where the first product's operand
takes arithmetic, as in a gradient's loop, that is phase 0, and the loop is software-pipelined:
phase 0 of each iteration runs in the last epilogue of the one before.

A launch never writes what it reads, so the state may be read at any position. For that,
values that are not emitted take turns in the slots of a ring.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.loops.gates import replayed_body
from anygpu.compiler.loops.rows import width
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import ConcatNode, Node, Op, is_widening
from anygpu.ir.loops import LoopNode, dependents, node_at_iteration
from anygpu.ir.symbolic.positions import Place
from anygpu.ir.symbolic.sizes import Axis, Iteration, Size, as_factor, never_negative, same
from anygpu.kernels.schedules.shared.cell import Cell
from anygpu.kernels.work import Buffer, Contraction, Element, Map, Store, Total, load

_SLOTS = 3  # a pipelined launch reads the state of one iteration, and writes that of the next two
_FEWEST_UNITS = 16
_MOST_GATES = 8
_LONGEST_CHAIN = 80  # of nodes; inlining recurses along it
_INLINED = frozenset(
    (Op.PARAMETER, Op.CONSTANT, Op.LITERAL, Op.INDEX, Op.APPLY, Op.CAST, Op.BITCAST)
) | {Op.RESHAPE, Op.VIEW, Op.TAKE, Op.CONCAT}


class NotACell(Exception):
    """The body has other work, or an epilogue needs totals of another row or unit."""


@dataclass(frozen=True)
class Cells:
    """`start` runs once, then `repeated` for each `iteration`, then `finish` once."""

    start: Map
    iteration: Iteration
    repeated: tuple[Cell, ...]
    finish: tuple[Cell, ...]


class _Target(NamedTuple):
    """Where a node's value goes in each iteration."""

    node: Node
    buffer: Buffer
    slot: Callable[[Size], Size]
    start: Size = 0

    def place(self, iteration: Size, offset: Size) -> tuple[Buffer, Size]:
        return self.buffer, self.start + self.slot(iteration) * self.node.size + offset


def _rings(nodes: Sequence[Node]) -> dict[Node, _Target]:
    """Those of one type share a buffer, since each buffer takes scalar registers."""
    found = {}
    for dtype in dict.fromkeys(x.dtype for x in nodes):
        alike = [x for x in nodes if x.dtype == dtype]
        *starts, end = itertools.accumulate((_SLOTS * x.size for x in alike), initial=0)
        buffer = Buffer(dtype, end)
        for x, start in zip(alike, starts, strict=True):
            found[x] = _Target(x, buffer, lambda t: t % _SLOTS, start)
    return found


def _source(node: Node) -> Node:
    """What must be in memory for a node to be read at no cost."""
    while node.op in (Op.VIEW, Op.RESHAPE) or is_widening(node):
        node = node.operands[0]
    return node


def cells_of(
    node: LoopNode, results: Sequence[Buffer], wanted: Collection[int], memory: Memory
) -> Cells:
    """Only the `wanted` results are written. Raises `NotACell` if the loop has no such form."""
    loop = node.loop
    phases = _Phases(node, memory.within(node, {}, {}))
    phases.place(results, wanted)
    numbers = range(1, len(phases.products) + 1)
    if not phases.is_pipelined:
        repeated = tuple(phases.cell(p, loop.iteration.expr()) for p in numbers)
        return Cells(phases.start(), loop.iteration, repeated, ())
    if not loop.trip_count > 1:
        raise NotACell
    iteration = Iteration(loop.iteration.name, as_factor(loop.trip_count - 1))
    repeated = tuple(phases.cell(p, iteration.expr(), p == numbers[-1]) for p in numbers)
    # The last products of a gradient's loop often give only the first state's unused gradient.
    needed = max((phases.of[phases.body.outputs[k]] for k in wanted), default=0)
    finish = tuple(phases.cell(p, loop.trip_count - 1) for p in numbers[:needed])
    return Cells(phases.start(), iteration, repeated, finish)


class _Phases:
    def __init__(self, node: LoopNode, memory: Memory) -> None:
        self.loop, self.memory, self.body = node.loop, memory, replayed_body(node.loop)
        self.nodes = self.body.nodes()
        state = self.body.parameters[: node.loop.carried]
        self.first = dict(zip(state, node.operands, strict=False))
        self.following = dict(zip(state, self.body.outputs, strict=False))
        self.products = [x for x in self.nodes if x.op is Op.CONTRACT]
        if not self.products:
            raise NotACell
        self.rows = self.products[0].shape[1]
        self.m = Axis("m", as_factor(self.rows))
        self.row = 0 if same(self.rows, 1) else self.m.expr()
        self._check()
        self._varying = dependents(self.nodes, [*state, *self.products])
        self.is_pipelined = self._is_computed(_source(self.products[0].operands[0]))
        self.of: dict[Node, int] = {}  # each node's phase
        for x in self.nodes:
            own = self.products.index(x) + 1 if x.op is Op.CONTRACT else int(not self.is_pipelined)
            self.of[x] = max([own, *(self.of[y] for y in x.operands)])
        self.homes: dict[Node, _Target] = {}  # of the state, and of what a later phase reads
        self.targets: list[_Target] = []

    def _check(self) -> None:
        invariants, chain = set(self.body.parameters[self.loop.carried :]), dict[Node, int]()
        for x in self.nodes:
            chain[x] = 1 + max((chain[y] for y in x.operands), default=0)
            is_product = (
                x.op is Op.CONTRACT
                and x.dtype in FLOATS
                and x.operands[1] in invariants
                and same(x.shape[0], 1)
                and same(x.shape[1], self.rows)
                and isinstance(x.operands[1].size, int)
            )
            if chain[x] > _LONGEST_CHAIN or not (is_product or x.op in _INLINED):
                raise NotACell

    def _is_computed(self, node: Node) -> bool:
        return node in self._varying and node not in self.first

    def place(self, results: Sequence[Buffer], wanted: Collection[int]) -> None:
        """Decide what is stored, and where."""
        stacks: dict[Node, _Target] = {}
        for k in sorted(wanted):
            x = self.body.outputs[k]
            if k < self.loop.carried:
                self.targets.append(_Target(x, results[k], lambda _: 0))
            else:
                self.targets.append(_Target(x, results[k], lambda t: t))
                stacks[x.operands[0] if x.op is Op.RESHAPE else x] = self.targets[-1]
        reads = [(_source(x), self.of[y]) for y in self.nodes if self.of[y] for x in y.operands]
        passed = dict.fromkeys(
            x for x, later in reads if self._is_computed(x) and self.of[x] < later
        )
        read = {x for x, _ in reads}
        state = [x for x in self.first if x in read or (x in self.of and not self.is_forwarded(x))]
        rings = _rings([*state, *(x for x in passed if x not in stacks)])
        self.homes = rings | {x: stacks[x] for x in passed if x in stacks}
        for x, ring in rings.items():
            if x in self.first:
                ring = ring._replace(node=self.following[x], slot=lambda t: (t + 1) % _SLOTS)
            self.targets.append(ring)

    def is_forwarded(self, state: Node) -> bool:
        """Whether phase 0 gets this state from the epilogue that it runs in."""
        return self.is_pipelined and self.of[self.following[state]] == len(self.products)

    def _width(self, node: Node) -> int:
        if not (found := width(node.size, self.rows)):
            raise NotACell
        return found

    def _unit(self, phases: Collection[int], others: Sequence[Node] = ()) -> Axis:
        """The widest columns into which all that these phases compute can be cut."""
        nodes = [x for x in self.nodes if x in self._varying and self.of[x] in phases]
        parts = (y for x in nodes if x.op is Op.CONCAT for y in x.operands)
        stored = [*others, *(x.node for x in self.targets if self.of[x.node] in phases)]
        totals = (x for x in nodes if x.op is Op.CONTRACT)
        widths = list(map(self._width, [*stored, *totals]))
        views = (x for x in nodes if x.op is Op.VIEW and self._is_computed(_source(x)))
        units = math.gcd(*widths, *map(self._width, [*parts, *views]))
        if units < _FEWEST_UNITS or max(widths) > _MOST_GATES * units:
            raise NotACell
        return Axis("unit", units)

    def _offsets(self, node: Node, unit: Axis) -> list[Size]:
        whole = self._width(node)
        return [self.row * whole + at + unit.expr() for at in range(0, whole, int(unit.extent))]

    def _stores(self, reader: _Reader, unit: Axis) -> list[Store]:
        return [
            Store(*target.place(reader.iteration, offset), reader.read(target.node, offset))
            for target in self.targets
            if self.of[target.node] == reader.phase
            for offset in self._offsets(target.node, unit)
        ]

    def start(self) -> Map:
        """The first state, and phase 0 of the first iteration."""
        state = [x for x in self.first if x in self.homes]
        if not state and not self.is_pipelined:
            raise NotACell
        unit, outer = self._unit([0], state), Inliner(self.memory)

        def first(x: Node, offset: Size) -> Element:
            return outer.read(self.first[x], offset)

        stores = [
            Store(*self.homes[x].place(0, offset), first(x, offset))
            for x in state
            for offset in self._offsets(x, unit)
        ]
        stores += self._stores(_Reader(self, 0, 0, first), unit)
        return Map((self.m, unit) if not same(self.rows, 1) else (unit,), tuple(stores))

    def cell(self, phase: int, iteration: Size, starts_next: bool = False) -> Cell:
        product = self.products[phase - 1]
        (left, right), unit = product.operands, self._unit([phase, *[0] * starts_next])
        n, k = Axis("n", product.shape[2]), Axis("k", left.shape[2])
        reader = _Reader(self, phase, iteration, lambda x, at: self.loaded(x, iteration, at))
        for gate, offset in enumerate(self._offsets(product, unit)):
            reader.provide(product, offset, Total(product.dtype, index=gate))
        stores = self._stores(reader, unit)

        def next_state(x: Node, offset: Size) -> Element:
            if self.is_forwarded(x):
                return reader.read(self.following[x], offset)
            return self.loaded(x, iteration + 1, offset)

        if starts_next:
            stores += self._stores(_Reader(self, 0, iteration + 1, next_state), unit)
        a = reader.read(left, self.row * k.extent + k.expr())
        b = reader.read(right, k.expr() * n.extent + n.expr())
        return Cell(Contraction(Axis("g", 1), self.m, n, k, a, b, tuple(stores)), unit)

    def loaded(self, node: Node, iteration: Size, offset: Size) -> Element:
        return load(*self.homes[node].place(iteration, offset))


class _Reader(Inliner):
    """The body's elements, as one phase of one iteration sees them."""

    def __init__(
        self, phases: _Phases, phase: int, iteration: Size, state: Callable[[Node, Size], Element]
    ) -> None:
        super().__init__(phases.memory, f"lookup{phase}_")
        self._phases, self.phase, self.iteration, self._state = phases, phase, iteration, state

    def compute(self, node: Node, place: Place) -> Element:
        phases = self._phases
        if node not in phases.of:
            return super().compute(node, place)
        if node in phases.first:
            return self._state(node, place.offset)
        if node in phases.homes and phases.of[node] < self.phase:
            return phases.loaded(node, self.iteration, place.offset)
        if node.op is Op.CONTRACT:
            raise NotACell
        if isinstance(node, ConcatNode):
            return self._piece(node, place)
        moved = node_at_iteration(node, phases.loop.iteration, self.iteration)
        return super().compute(moved, place)

    def _piece(self, node: ConcatNode, place: Place) -> Element:
        at = list(place.within(node.shape))
        for piece in node.operands:
            length = piece.shape[node.axis]
            if never_negative(at[node.axis]) and never_negative(length - 1 - at[node.axis]):
                return self.read_at(piece, Place(tuple(at), piece.shape))
            at[node.axis] -= length
        raise NotACell
