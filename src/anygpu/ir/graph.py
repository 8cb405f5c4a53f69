"""The IR: immutable values that point at their operands, and graphs of them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from anygpu.ir import origins
from anygpu.ir.dtypes import FLOAT32, HALVES, DType
from anygpu.ir.symbolic.sizes import Expr, Shape, Size, product


class Invalid(ValueError):
    """The operands' shapes, types or values do not fit the operation."""


class Op(enum.Enum):
    """The primitives. Each has a subclass of `Node`, with its attributes."""

    PARAMETER = enum.auto()
    CONSTANT = enum.auto()
    LITERAL = enum.auto()
    INDEX = enum.auto()
    APPLY = enum.auto()
    CAST = enum.auto()
    BITCAST = enum.auto()
    RESHAPE = enum.auto()
    VIEW = enum.auto()
    TAKE = enum.auto()
    CONCAT = enum.auto()
    REDUCE = enum.auto()
    CONTRACT = enum.auto()
    CONVOLVE = enum.auto()
    MIX = enum.auto()
    SCATTER = enum.auto()
    SCAN = enum.auto()
    SORT = enum.auto()
    LOOP = enum.auto()
    RESULT = enum.auto()
    ATTENTION = enum.auto()


WITH_RESULTS = (Op.LOOP, Op.ATTENTION)  # they have no elements of their own; see `ResultNode`


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: ClassVar[Op]
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    origin: int | None = field(default_factory=origins.current.get, kw_only=True)

    @property
    def attributes(self) -> tuple[object, ...]:
        """The fields that the primitive's class adds, for code that treats all of them alike."""
        names: tuple[str, ...] = self.__match_args__
        return tuple([getattr(self, name) for name in names[3:]])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class ParameterNode(Node):
    op = Op.PARAMETER
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class ConstantNode(Node):
    op = Op.CONSTANT
    number: np.generic  # that every element equals


@dataclass(frozen=True, eq=False, repr=False)
class LiteralNode(Node):
    op = Op.LITERAL
    elements: tuple[float | Expr, ...]  # flattened; integers may be symbolic


@dataclass(frozen=True, eq=False, repr=False)
class IndexNode(Node):
    op = Op.INDEX
    position: Size  # each element's value, over `axes(shape)`


@dataclass(frozen=True, eq=False, repr=False)
class ApplyNode(Node):
    op = Op.APPLY
    function: str  # in `functions.FUNCTIONS`


class CastNode(Node):
    op = Op.CAST


class BitcastNode(Node):
    op = Op.BITCAST


class ReshapeNode(Node):
    op = Op.RESHAPE


@dataclass(frozen=True, eq=False, repr=False)
class ViewNode(Node):
    op = Op.VIEW
    coordinates: Shape  # in the operand, over `axes(shape)`


@dataclass(frozen=True, eq=False, repr=False)
class TakeNode(Node):
    op = Op.TAKE
    axis: int  # of the first operand, which the second one indexes


@dataclass(frozen=True, eq=False, repr=False)
class ConcatNode(Node):
    op = Op.CONCAT
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class ReduceNode(Node):
    """Two functions come only from the compiler's passes: see `DEVIATIONS`."""

    op = Op.REDUCE
    function: str
    axes: tuple[int, ...]  # ascending


# The sums of `x - mean` and of its square, where `mean` is the rounded `sum(x) / count`.
DEVIATIONS = ("deviations", "squared_deviations")


@dataclass(frozen=True, eq=False, repr=False)
class ContractNode(Node):
    """[batch, m, k] times [batch, k, n]; see `build.contract`.

    The compiler's last pass may add a third operand, with a flag for each of the m rows. Where
    that is false, the row of the result may be zeros instead.
    """

    op = Op.CONTRACT
    is_masked: bool


@dataclass(frozen=True, eq=False, repr=False)
class ConvolveNode(Node):
    """A 3x3 convolution of stride 1, or a gradient of one, whose method depends on the device.

    The compiler's first pass writes it out. See `library.convolution.Method` for the operands.
    """

    op = Op.CONVOLVE
    kind: str  # a field of `Method`
    before: tuple[int, ...]  # the padding in front


@dataclass(frozen=True, eq=False, repr=False)
class MixNode(Node):
    """See `build.mix`."""

    op = Op.MIX
    matrix: tuple[tuple[float, ...], ...]
    axes: tuple[int, int]
    purpose: str

    @property
    def is_assembled(self) -> bool:
        """See `build.mix_tiles`."""
        return self.rank < self.operands[0].rank


@dataclass(frozen=True, eq=False, repr=False)
class ScatterNode(Node):
    """See `build.scatter`."""

    op = Op.SCATTER
    function: str  # that combines rows


@dataclass(frozen=True, eq=False, repr=False)
class ScanNode(Node):
    """See `build.scan`."""

    op = Op.SCAN
    function: str
    axis: int


class SortNode(Node):
    """See `build.sort`."""

    op = Op.SORT


@dataclass(frozen=True, eq=False, repr=False)
class ResultNode(Node):
    """Its operand is a `LoopNode` or an `AttentionNode`, which nothing else reads."""

    op = Op.RESULT
    index: int  # among its results


def function_of(node: Node) -> str | None:
    """The element-wise function that a node applies, if it applies one."""
    return node.function if isinstance(node, ApplyNode) else None


def sizes_in(node: Node) -> Shape:
    """The attributes that may depend on symbols, or on a loop's iteration."""
    match node:
        case IndexNode():
            return (node.position,)
        case ViewNode():
            return node.coordinates
        case LiteralNode():
            return tuple(x for x in node.elements if isinstance(x, Expr))
    return ()


def is_widening(node: Node) -> bool:
    """Whether a node is a 16-bit float, converted to the type in which it is computed."""
    return node.op is Op.CAST and node.dtype == FLOAT32 and node.operands[0].dtype in HALVES


def is_zero(node: Node) -> bool:
    return isinstance(node, ConstantNode) and not node.number


@dataclass(frozen=True)
class Graph:
    """A function of `parameters`. `updates` overwrites some of them, by position, at the end."""

    parameters: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: Mapping[int, Node] = field(default_factory=dict)

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.updates.values())

    @property
    def changes(self) -> dict[int, Node]:
        """The updates, but for those that leave their parameter as it is."""
        return {k: x for k, x in self.updates.items() if x is not self.parameters[k]}

    def nodes(self) -> list[Node]:
        return in_order(self.roots)

    def rewrite(self, rule: Callable[[Node], Node]) -> Graph:
        """Replace each node by `rule(node)`. The rule sees operands that are already replaced."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            operands = tuple(new[operand] for operand in node.operands)
            same = node if operands == node.operands else replace(node, operands=operands)
            new[node] = origins.call(node.origin, rule, same)
        updates = {position: new[node] for position, node in self.updates.items()}
        return Graph(self.parameters, tuple(new[node] for node in self.outputs), updates)

    def replacing(self, replacements: Mapping[Node, Node]) -> Graph:
        new = dict(replacements)
        for node in in_order(self.roots, lambda x: x in replacements):
            operands = node.operands if node in new else tuple(new[x] for x in node.operands)
            new.setdefault(
                node, node if operands == node.operands else replace(node, operands=operands)
            )
        updates = {position: new[node] for position, node in self.updates.items()}
        return Graph(self.parameters, tuple(new[node] for node in self.outputs), updates)


def in_order(
    roots: Iterable[Node], is_leaf: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """All that the roots need, operands first. Graphs can be deeper than Python's stack."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            if not is_leaf(node):
                stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)
