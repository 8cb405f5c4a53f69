"""Compose the nodes of a group into elements: views become index arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from anygpu.ir.dtypes import BOOL, INT64, DType
from anygpu.ir.graph import (
    ApplyNode,
    ConstantNode,
    IndexNode,
    LiteralNode,
    Node,
    Op,
    ReshapeNode,
    TakeNode,
    ViewNode,
)
from anygpu.ir.loops import LoopNode
from anygpu.ir.symbolic.positions import Place, at
from anygpu.ir.symbolic.sizes import Expr, Size, as_factor, never_negative, product
from anygpu.kernels.work import (
    Apply,
    Bitcast,
    Buffer,
    Cast,
    Constant,
    Element,
    Lookup,
    Position,
    load,
    lookups_in,
)


@dataclass(frozen=True)
class Memory:
    """Where nodes are stored. The last two fields serve the bodies of loops."""

    buffers: Mapping[Node, Buffer]
    outer: Mapping[Node, Node] = field(default_factory=dict)  # what each invariant stands for
    windows: Mapping[Buffer, tuple[Buffer, Size]] = field(default_factory=dict)  # into results

    def place(self, node: Node, offset: Size) -> tuple[Buffer, Size]:
        buffer, start = self.windows.get(self.buffers[node], (self.buffers[node], 0))
        return buffer, start + offset

    def within(
        self,
        node: LoopNode,
        buffers: Mapping[Node, Buffer],
        windows: Mapping[Buffer, tuple[Buffer, Size]],
    ) -> Memory:
        pairs = list(zip(node.loop.body.parameters, node.operands, strict=True))
        outer = {**self.outer, **dict(pairs[node.loop.carried :])}
        return Memory({**self.buffers, **buffers}, outer, {**self.windows, **windows})


def source_place(view: ViewNode, place: Place) -> Place:
    """Where an element of a view is in its operand."""
    return Place(at(view.coordinates, view.shape, place.within(view.shape)), view.operands[0].shape)


def index_place(take: TakeNode, place: Place) -> Place:
    """Where the index is that chooses an element."""
    indices = take.operands[1]
    return Place(place.within(take.shape)[take.axis : take.axis + indices.rank], indices.shape)


def taken_place(take: TakeNode, place: Place, chosen: Size) -> Place:
    """Where an element is in the table, if its index is `chosen`."""
    (table, indices), coordinates = take.operands, place.within(take.shape)
    before, after = coordinates[: take.axis], coordinates[take.axis + indices.rank :]
    return Place((*before, chosen, *after), table.shape)


class Inliner:
    def __init__(self, memory: Memory, prefix: str = "lookup") -> None:
        """Two inliners whose offsets meet need different prefixes for their lookups' names."""
        self._memory, self._prefix = memory, prefix
        self._elements: dict[tuple[Node, str], Element] = {}
        self._lookups = 0
        self._indexing: dict[tuple[object, ...], Element] = {}
        self._is_indexing: set[Element] = set()

    def provide(self, node: Node, offset: Size, element: Element) -> None:
        """Later members of the group use this element, not the node's memory."""
        self._elements[node, str(offset)] = element

    def read(self, node: Node, offset: Size) -> Element:
        """The element at a row-major offset."""
        return self.read_at(node, Place.flat(offset))

    def read_at(self, node: Node, place: Place) -> Element:
        while node in self._memory.outer:
            node = self._memory.outer[node]
        key = (node, str(offset := place.offset))
        if key not in self._elements:
            if node in self._memory.buffers:
                self._elements[key] = load(*self._memory.place(node, offset))
            else:
                self._elements[key] = self._shared(_decided(self.compute(node, place)))
        return self._elements[key]

    def _shared(self, element: Element) -> Element:
        """Neighbouring reads of a padded tensor test the same positions. Each is tested once."""
        if element.kind in ("load", "total") or not self._is_indexing.issuperset(element.operands):
            return element
        own = element.function if isinstance(element, Apply) else str(element.offset)
        own = repr(element.number) if isinstance(element, Constant) else own
        found = self._indexing.setdefault(
            (element.kind, element.dtype, element.operands, own), element
        )
        self._is_indexing.add(found)
        return found

    def compute(self, node: Node, place: Place) -> Element:
        match node:
            case ConstantNode():
                return _number(node.number.item(), node.dtype)
            case LiteralNode():
                return _choice(node, place.offset)
            case IndexNode():
                return _position(at([node.position], node.shape, place.within(node.shape))[0])
            case ReshapeNode():
                return self.read_at(node.operands[0], place)
            case ViewNode():
                return self.read_at(node.operands[0], source_place(node, place))
            case TakeNode():
                return self._take(node, place)
        operands = tuple(self.read_at(operand, place) for operand in node.operands)
        if isinstance(node, ApplyNode):
            # TensorFlow orders these by their names, which would give like layers unlike kernels.
            if node.function in ("add", "multiply") and isinstance(operands[0], Constant):
                operands = operands[::-1]
            return Apply(node.dtype, operands, function=node.function)
        assert node.op in (Op.CAST, Op.BITCAST), f"{node.op} cannot be inlined"
        return (Cast if node.op is Op.CAST else Bitcast)(node.dtype, operands)

    def _take(self, node: TakeNode, place: Place) -> Element:
        table, indices = node.operands
        chosen = self.read_at(indices, index_place(node, place))
        self._lookups += 1
        name = f"{self._prefix}{self._lookups}"
        lookup = Lookup(name, as_factor(table.shape[node.axis]), chosen).expr()
        return self.read_at(table, taken_place(node, place, lookup))


def _size_of(element: Element) -> Size | None:
    if isinstance(element, Constant) and element.dtype == INT64:
        return int(element.number)
    return element.offset if isinstance(element, Position) else None


def _decided(element: Element) -> Element:
    """Without a test of positions that always passes."""
    match element:
        case Apply(function="less" | "less_equal", operands=(a, b)):
            low, high, gap = _size_of(a), _size_of(b), int(element.function == "less")
            if low is not None and high is not None and never_negative(high - low - gap):
                return Constant(BOOL, number=True)
        case Apply(function="and", operands=(a, b)) if element.dtype == BOOL:
            return b if _is_true(a) else a if _is_true(b) else element
        case Apply(function="select", operands=(condition, chosen, _)) if _is_true(condition):
            return chosen
    return element


def _is_true(element: Element) -> bool:
    return isinstance(element, Constant) and bool(element.number)


def _position(value: Size) -> Element:
    return Position(INT64, lookups_in(value), value)


def _number(number: float | Expr, dtype: DType) -> Element:
    if isinstance(number, Expr):
        return Cast(dtype, (_position(number),))
    return Constant(dtype, number=number)


def _choice(literal: LiteralNode, offset: Size) -> Element:
    numbers = [_number(number, literal.dtype) for number in literal.elements]
    if isinstance(offset, int):
        return numbers[offset]
    position, result = _position(offset), numbers[-1]
    for k in range(int(product(literal.shape)) - 1):
        here = Apply(BOOL, (position, _number(k, INT64)), function="equal")
        result = Apply(literal.dtype, (here, numbers[k], result), function="select")
    return result
