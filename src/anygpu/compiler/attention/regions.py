"""Find each softmax of a product, with all that is computed from it score by score.

Such a *region* has nodes with one element for each (batch, query, key). Their shapes may differ,
but their elements lie in that order, or in the order (batch, key, query) if they are *turned*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from anygpu.compiler.attention.softmax import Softmax, softmax_of
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.graph import Graph, Node, Op, ReduceNode, ViewNode, in_order
from anygpu.ir.symbolic.expected import wanders
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Shape, Size, hint, product, same, same_shape
from anygpu.kernels.profile import Profile

POINTWISE = (Op.APPLY, Op.CAST, Op.BITCAST)
_MOST_SOURCES = 5  # a softmax and its products
_MOST_MEMBERS = 200
_SHORTEST = 32  # queries, and keys; fewer would leave most of a tile empty
_WIDE = 128  # channels; a GPU computes the scores again for each such part of a head
_LARGE = 1 << 24  # scores, from which their memory matters more than the speed


class Unsuited(Exception):
    """The scores are better stored, or must be."""


@dataclass
class Region:
    softmax: Softmax
    grid: Shape  # batch, queries, keys
    members: dict[Node, bool] = field(default_factory=dict)  # whether each is turned
    readers: list[Node] = field(default_factory=list)  # products and sums of a member, in order
    wanted: list[Node] = field(default_factory=list)  # members that something needs whole
    gradients: set[Node] = field(default_factory=set)  # members that need more than the softmax

    def shape(self, turned: bool) -> Shape:
        batch, queries, keys = self.grid
        return (batch, keys, queries) if turned else self.grid


def regions_of(graph: Graph, profile: Profile) -> Iterator[tuple[Region, Uses]]:
    nodes = graph.nodes()
    softmaxes = [x for x in map(softmax_of, nodes) if x]
    if softmaxes:
        uses = Uses(graph, nodes, softmaxes)
        for softmax in softmaxes:
            try:
                region = _grown(softmax, uses)
                _check_sizes(region, profile)
            except Unsuited:
                continue
            yield region, uses


def _turns(node: Node) -> bool | None:
    """Whether a node swaps its operands' rows and columns. None if it moves elements otherwise."""
    count = _swapped(node)
    return None if count is None else count > 0


def _swapped(node: Node) -> int | None:
    """How many last axes change places with as many before them. Axes of size 1 do not count."""
    if node.op in POINTWISE or node.op is Op.RESHAPE:
        return 0
    if not isinstance(node, ViewNode) or hint(node.size) != hint(node.operands[0].size):
        return None
    own = tuple(x for x in axes(node.shape) if not same(x, 0))
    pairs = zip(node.coordinates, node.operands[0].shape, strict=True)
    read = tuple(x for x, size in pairs if not same(size, 1))
    if same_shape(own, read):
        return 0
    for n in range(1, len(own) // 2 + 1):
        if same_shape((*own[: -2 * n], *own[-n:], *own[-2 * n : -n]), read):
            return n
    return None


class Uses:
    """What reads each node, and the products and softmaxes that it follows from, score by score."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], softmaxes: Sequence[Softmax]) -> None:
        self.roots, self.softmaxes = set(graph.roots), {x.weights for x in softmaxes}
        self.numbers = {node: number for number, node in enumerate(nodes)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.sources: dict[Node, frozenset[Node]] = {}
        for node in nodes:
            for operand in dict.fromkeys(node.operands):
                self.readers[operand].append(node)
            found = [self.sources[x] for x in node.operands if x in self.sources]
            if node.op is Op.CONTRACT and node.dtype == FLOAT32:
                self.sources[node] = frozenset([node])
            elif found and _turns(node) is not None:
                longest = max(found, key=len)
                joined = longest if len(longest) > _MOST_SOURCES else longest.union(*found)
                self.sources[node] = joined | {node} if node in self.softmaxes else joined

    def need(self, nodes: Sequence[Node], source: Node) -> bool:
        """Whether any of the nodes is computed from this one."""
        first = self.numbers[source]
        return source in in_order(nodes, lambda x: self.numbers.get(x, first + 1) <= first)


def _grid(scores: Node, uses: Uses) -> Shape:
    node, turned = scores, False
    while node.op is not Op.CONTRACT:
        turned ^= bool(_turns(node))
        node = next(x for x in node.operands if x in uses.sources)
    batch, rows, columns = node.shape
    return (batch, columns, rows) if turned else node.shape


def _grown(softmax: Softmax, uses: Uses) -> Region:
    def belongs(node: Node) -> bool:
        sources = uses.sources.get(node, ())
        is_alone = all(x is softmax.weights or x not in uses.softmaxes for x in sources)
        return 0 < len(sources) <= _MOST_SOURCES and is_alone

    if not belongs(softmax.weights) or softmax.scores not in uses.sources:
        raise Unsuited
    region = Region(softmax, _grid(softmax.scores, uses))
    members, pending = region.members, [(softmax.scores, False)]
    while pending:
        node, turned = pending.pop()
        if node in members:
            _require(members[node] == turned)
            continue
        members[node] = turned
        _require(len(members) <= _MOST_MEMBERS)
        if node.op is not Op.CONTRACT:
            operands = (x for x in node.operands if x in uses.sources)
            pending += [(x, turned ^ bool(_turns(node))) for x in operands]
        for reader in uses.readers[node]:
            if reader.op is Op.CONTRACT or _is_sum(reader):
                region.readers.append(reader)
            elif belongs(reader):
                pending.append((reader, turned ^ bool(_turns(reader))))
            elif reader is not softmax.maximum:
                region.wanted.append(node)
    region.wanted = list(dict.fromkeys([*region.wanted, *filter(uses.roots.__contains__, members)]))
    region.readers = sorted({*region.readers} - {softmax.total}, key=uses.numbers.__getitem__)
    region.gradients = {x for x in members if uses.sources[x] > uses.sources[softmax.weights]}
    _require(any(x.op is Op.CONTRACT for x in region.readers))
    _require(region.gradients.issuperset(region.wanted))
    _require(members.keys().isdisjoint(region.readers))
    statistics = [softmax.maximum, *[softmax.total] * bool(softmax.logsumexp)]
    _require(all(_stays_inside(x, region, uses) for x in statistics))
    return region


def _is_sum(node: Node) -> bool:
    return isinstance(node, ReduceNode) and node.function == "add"


def _require(condition: bool) -> None:
    if not condition:
        raise Unsuited


def _stays_inside(node: Node, region: Region, uses: Uses) -> bool:
    """A kernel keeps an infinite maximum as NaN, which only the softmax cannot tell."""
    if node in region.members:
        return True
    is_statistic = node in (region.softmax.maximum, region.softmax.total)
    is_passed_on = is_statistic or node.op in (*POINTWISE, Op.VIEW, Op.RESHAPE)
    return (
        is_passed_on
        and node not in uses.roots
        and all(_stays_inside(x, region, uses) for x in uses.readers[node])
    )


def _is_long(side: Size) -> bool:
    """Padded lengths cross the limit all the time, and compiling again costs more than it saves."""
    return side > 1 if wanders(side) and hint(side) >= _SHORTEST // 4 else side >= _SHORTEST


def _check_sizes(region: Region, profile: Profile) -> None:
    """These record guards, so they come after all that needs none."""
    batch, queries, keys = region.grid
    sides: list[Size] = sorted([queries, keys], key=lambda x: not isinstance(x, int))
    _require(all(map(_is_long, sides)))
    _require(product(region.softmax.scores.shape[region.softmax.total.rank :]) == keys)
    widths = []
    for node, turned in region.members.items():
        if node.op is Op.CONTRACT:
            _require(node.shape == region.shape(turned))
            widths.append(node.operands[0].shape[2])
        elif node.op is Op.VIEW:
            _require(node.size == node.operands[0].size)
            if n := _swapped(node):
                sizes = [x for x in node.shape if not same(x, 1)]
                last = product(sizes[-2 * n : -n]), product(sizes[-n:])
                _require(last == region.shape(turned)[1:])
    for node in region.readers:
        if node.op is Op.CONTRACT:
            (member, *others) = (x for x in node.operands if x in region.members)
            _require(not others and member.shape == region.shape(region.members[member]))
            widths.append(node.shape[2 if member is node.operands[0] else 1])
    is_narrow = all(x <= _WIDE for x in widths)
    # Only a pass's rows are shared out, so one along a very short side would leave units idle.
    shorter, longer = sorted(map(hint, sides))
    is_starved = longer >= 8 * shorter and hint(batch) * shorter < 64 * profile.compute_units
    _require((is_narrow and not is_starved) or batch * queries * keys > _LARGE)
