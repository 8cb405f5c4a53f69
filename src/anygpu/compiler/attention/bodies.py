"""Write a region's nodes again as an element-wise function over one grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.attention.regions import POINTWISE, Region
from anygpu.ir import build
from anygpu.ir.dtypes import BOOL, INTEGERS
from anygpu.ir.graph import (
    ConstantNode,
    Graph,
    IndexNode,
    Node,
    Op,
    ViewNode,
    function_of,
    in_order,
)
from anygpu.ir.symbolic.positions import MOST_ATOMS, at, atom_count, axes, ravel, unravel
from anygpu.ir.symbolic.sizes import Shape, Size, hint, leaves, product, same
from anygpu.ir.value import Value
from anygpu.kernels.work import roughly_within

_MOVES = (Op.VIEW, Op.RESHAPE)
_DEEPEST = 48  # operations on the way to a mask
_MOST_RANDOM_BITS = 1 << 22  # of a dropout's mask that is stored; with slack, 4 times as many


class Body:
    """Equal nodes are made only once. What it reads from outside becomes a parameter.

    Without `inverses`, which turn each row's powers into weights, the softmax is a parameter too.
    """

    def __init__(self, region: Region, turned: bool, inverses: Node | None = None) -> None:
        self.region, self.turned, self._inverses = region, turned, inverses
        self.grid = region.shape(turned)
        self.softmax = build.parameter("softmax", self.grid, region.softmax.weights.dtype)
        self.products: dict[Node, Node] = {}  # what each parameter stands for
        self._extras: dict[Node, Node] = {}
        self._known: dict[object, Node] = {}

    def of(self, member: Node) -> Node:
        if member not in self._known:
            self._known[member] = self._member(member)
        return self._known[member]

    def factors(self, parameter: Node) -> tuple[Node, Node]:
        """Of a product: the one with the grid's rows, and the one with its columns."""
        node = self.products[parameter]
        left, right = node.operands[0], Value(node.operands[1]).transpose([0, 2, 1]).node
        return (left, right) if self.region.members[node] == self.turned else (right, left)

    def closed(self, outputs: Sequence[Node]) -> tuple[Graph, list[Node], list[Node]]:
        """The function, with the factors and the extras that it takes."""
        nodes = in_order(outputs)
        products = [x for x in nodes if x in self.products]
        extras = [x for x in nodes if x in self._extras]
        parameters = (*products, *[self.softmax] * (self._inverses is None), *extras)
        factors = [x for parameter in products for x in self.factors(parameter)]
        return Graph(parameters, tuple(outputs)), factors, [self._extras[x] for x in extras]

    def _place(self, turned: bool) -> Shape:
        batch, row, column = axes(self.grid)
        return (batch, row, column) if turned == self.turned else (batch, column, row)

    def _member(self, node: Node) -> Node:
        region = self.region
        if node is region.softmax.weights:
            if self._inverses is None:
                return self.softmax
            inverses = self._extra(self._inverses, self._place(False)[:2])
            return build.apply("multiply", [self.of(region.softmax.powers), inverses])
        if node.op is Op.CONTRACT:
            parameter = build.parameter("product", self.grid, node.dtype)
            self.products[parameter] = node
            return parameter
        if node.op in _MOVES:
            return self.of(node.operands[0])
        turned = region.members[node]
        place = reshaped(self._place(turned), region.shape(turned), node.shape)
        operands = [
            self.of(x) if x in region.members else self._at(x, place) for x in node.operands
        ]
        return self._applied(node, operands)

    def _applied(self, node: Node, operands: Sequence[Node]) -> Node:
        new = replace(node, operands=tuple(operands), shape=self.grid)
        return self._known.setdefault((new.op, new.operands, new.dtype, new.attributes), new)

    def _at(self, node: Node, place: Shape, depth: int = 0) -> Node:
        """A mask or a bias that is as large as the scores is computed where it is used."""
        node, place = behind_moves(node, place)
        if isinstance(node, ConstantNode):
            new = build.constant(node.number, node.dtype, self.grid)
            return self._known.setdefault((node.dtype, node.number.tobytes()), new)
        key = (node, str(place))
        if key not in self._known:
            if isinstance(node, IndexNode):
                new = build.index(self.grid, at([node.position], node.shape, place)[0])
            elif depth < _DEEPEST and self._is_computed(node, place):
                new = self._applied(node, [self._at(x, place, depth + 1) for x in node.operands])
            else:
                new = self._extra(node, place)
            self._known[key] = new
        return self._known[key]

    def _is_computed(self, node: Node, place: Shape) -> bool:
        if node.op not in POINTWISE:
            return False
        used = {atom for x in place for atom in leaves(x)}
        if not all(x in used for own in axes(self.grid)[1:] for x in leaves(own)):
            return _is_position(node)
        return not (_is_random(node) and roughly_within(product(self.grid), _MOST_RANDOM_BITS))

    def _extra(self, node: Node, place: Sequence[Size]) -> Node:
        parameter = build.parameter("extra", self.grid, node.dtype)
        self._extras[parameter] = build.view(node, self.grid, place)
        return parameter


def _is_position(node: Node) -> bool:
    if node.op in (Op.INDEX, Op.CONSTANT):
        return True
    is_plain = node.op in (Op.CAST, *_MOVES) or function_of(node) in ("add", "subtract")
    if not is_plain or node.dtype not in INTEGERS:
        return False
    return all(x.op in (Op.INDEX, Op.CONSTANT, Op.CAST, *_MOVES) for x in node.operands) and all(
        map(_is_position, node.operands)
    )


def _is_random(node: Node) -> bool:
    """Drawing a dropout's mask in each pass takes longer than loading it."""
    if node.dtype != BOOL:
        return False
    steps = in_order([node], lambda x: x.op not in POINTWISE and x.op is not Op.RESHAPE)
    return any(function_of(x) == "philox" for x in steps)


def behind_moves(node: Node, place: Shape) -> tuple[Node, Shape]:
    """The node that views and reshapes take an element from, and its coordinates there."""
    while node.op in _MOVES and atom_count(*place) <= MOST_ATOMS:
        source = node.operands[0]
        if isinstance(node, ViewNode):
            place = at(node.coordinates, node.shape, place)
        else:
            place = reshaped(place, node.shape, source.shape)
        node = source
    return node, place


def last_axes_of(shape: Shape, size: Size) -> int:
    """How many last axes have this many elements, or 0."""
    for n in range(1, len(shape) + 1):
        if hint(elements := product(shape[-n:])) == hint(size) and elements == size:
            return n
    return 0


def reshaped(place: Shape, old: Shape, new: Shape) -> Shape:
    """Last axes of equal sizes keep their coordinates, also where a symbol stands for a number."""
    if old and same(old[-1], 1):
        return reshaped(place[:-1], old[:-1], new)
    if new and same(new[-1], 1):
        return (*reshaped(place, old, new[:-1]), 0)
    if old and (n := last_axes_of(new, old[-1])):
        return (*reshaped(place[:-1], old[:-1], new[:-n]), *unravel(place[-1], new[-n:]))
    return unravel(ravel(place, old), new)


def substituted(graph: Graph, replacements: Mapping[Node, Node]) -> Graph | None:
    """Unlike `Graph.replacing`, this goes on into the replacements. None if that makes a cycle."""
    new: dict[Node, Node] = {}
    opened: set[Node] = set()
    stack = [(root, False) for root in graph.roots]
    while stack:
        node, is_ready = stack.pop()
        needed = (replacements[node],) if node in replacements else node.operands
        if is_ready:
            operands = tuple(new[x] for x in needed)
            if node in replacements:
                new[node] = operands[0]
            else:
                new[node] = node if operands == needed else replace(node, operands=operands)
        elif node not in opened:
            opened.add(node)
            stack += [(node, True), *((x, False) for x in needed)]
        elif node not in new:
            return None
    updates = {position: new[node] for position, node in graph.updates.items()}
    return Graph(graph.parameters, tuple(new[x] for x in graph.outputs), updates)
