"""Choose which nodes are computed on their own. All others are inlined into what reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from anygpu.compiler.fusion.long_offsets import chain_breaks
from anygpu.ir.build import splits
from anygpu.ir.dtypes import BOOL
from anygpu.ir.graph import WITH_RESULTS, LiteralNode, Node, Op, function_of, sizes_in
from anygpu.ir.symbolic.sizes import hint, same_shape, varies

# Each node that a stage reads, and whether it reads it only at the position that it computes.
Reads: TypeAlias = dict[Node, bool]

# No map joins these.
ALONE = (Op.CONCAT, Op.SCATTER, Op.SCAN, Op.SORT, *WITH_RESULTS, Op.RESULT)
FAMILIES = (Op.REDUCE, Op.CONTRACT, Op.MIX, *ALONE)
INLINE_LITERAL = 8  # a literal of up to this many elements is written into the source
_MOST_READS = 12  # twice this, and the sizes, must fit a kernel's arguments
_DEEPEST = 64
_TILE_RANK = 6  # see `build.mix_tiles`
LARGE = 1 << 16  # elements, from which a tensor's memory counts
LIGHT = frozenset("add subtract multiply negate minimum maximum select less less_equal and".split())
_MOST_RECOMPUTED = 12  # light operations


def is_given(node: Node) -> bool:
    """Whether the node is in memory before the program starts."""
    if isinstance(node, LiteralNode):
        return len(node.elements) > INLINE_LITERAL and not any(map(varies, sizes_in(node)))
    return node.op is Op.PARAMETER


def find_stages(nodes: Sequence[Node], required: Collection[Node]) -> dict[Node, Reads]:
    """The stages in order, each with its reads."""
    stages = _with_reads(nodes, _worth_storing(nodes, required))
    while breaks := chain_breaks(nodes, stages):
        stages = _with_reads(nodes, {*stages, *breaks})
    return stages


def _with_reads(nodes: Sequence[Node], stages: set[Node]) -> dict[Node, Reads]:
    """A node that reads too much, or ends too long a computation, becomes a stage too."""
    reads: dict[Node, Reads] = {}
    depth: dict[Node, int] = {}
    for node in nodes:
        inlined = [x for x in node.operands if x not in stages and not is_given(x)]
        found: Reads = {}
        reads[node] = found
        for k, operand in enumerate(node.operands):
            is_table = node.op is Op.SCATTER and k == 0  # so a variable is updated in place
            keeps_position = is_table or node.op not in (*FAMILIES, Op.VIEW, Op.TAKE)
            for source, aligned in (
                reads[operand] if operand in inlined else {operand: True}
            ).items():
                found[source] = found.get(source, True) and aligned and keeps_position
        depth[node] = 1 + max((depth[x] for x in inlined), default=0)
        if len(found) > _MOST_READS or depth[node] > _DEEPEST:
            stages.add(node)
    return {node: reads[node] for node in nodes if node in stages}


def _worth_storing(nodes: Sequence[Node], required: Collection[Node]) -> set[Node]:
    """Those that must be stored, and those whose elements would otherwise be computed twice."""
    cheap, tiles = _cheap(nodes), _tiles(nodes)
    stages: set[Node] = set()
    # A use is a stage with the views that lead to it from the node; None stands for many uses.
    uses: dict[Node, set[object]] = {node: set() for node in nodes}
    for node in reversed(nodes):
        own = uses[node]
        repeated = len(own) > 1 or None in own
        if node in tiles:  # a mix cuts its own overlapping tiles, which are too large to store
            repeated = False
        if node in required or node.op in FAMILIES or (repeated and node not in cheap):
            stages.add(node)
            own, repeated = {node}, False
        for position, operand in enumerate(node.operands):
            moves = node.op in (Op.VIEW, Op.TAKE, Op.CONCAT)
            spreads = (
                moves and node.op is not Op.CONCAT and hint(node.size) >= 2 * hint(operand.size)
            )
            is_index = node.op is Op.SCATTER and position == 1  # each CPU thread reads them all
            if spreads and node in tiles and node not in stages:  # worth only light arithmetic
                uses[operand].update((use, node, k) for use in own for k in range(2))
            elif repeated and _skips(node) and _has_few_uses(own):
                uses[operand].update((use, node, position) for use in own)
            elif repeated or spreads or is_index or node.op in (Op.CONTRACT, *WITH_RESULTS):
                uses[operand].add(None)
            else:
                uses[operand].update({(use, node, position) for use in own} if moves else own)
    return stages - _recomputed(nodes, stages - {*required}, stages, uses)


def _tiles(nodes: Sequence[Node]) -> set[Node]:
    """What lies between a mix and the image that it reads."""
    found: set[Node] = set()
    pending = [node.operands[0] for node in nodes if node.op is Op.MIX]
    while pending:
        node = pending.pop()
        if node.rank == _TILE_RANK and node.op not in FAMILIES and node not in found:
            found.add(node)
            pending += node.operands
    return found


def _recomputed(
    nodes: Sequence[Node], optional: set[Node], stages: set[Node], uses: Mapping[Node, set[object]]
) -> set[Node]:
    """Large stages that are a little arithmetic on one tensor that is stored for others anyway.

    Each reader loads that tensor instead, which saves a pass over memory and the memory itself.
    """
    found: set[Node] = set()
    cost: dict[Node, tuple[set[Node], int]] = {}  # the large tensors read, and the operations
    for node in nodes:
        if hint(node.size) < LARGE:
            cost[node] = (set(), 0)
            continue
        sources = {x for operand in node.operands for x in cost[operand][0]}
        function = function_of(node)
        own = 0 if not function or not sources else 1 if function in LIGHT else 4
        cost[node] = (sources, own + sum(cost[x][1] for x in node.operands))
        if node in optional and node.op not in FAMILIES and _has_few_uses(uses[node]):
            is_shared = all(len(uses[x]) > 1 or None in uses[x] or x.op in ALONE for x in sources)
            if len(sources) <= 1 and is_shared and cost[node][1] <= _MOST_RECOMPUTED:
                found.add(node)
        if is_given(node) or (node in stages and node not in found):
            cost[node] = ({node}, 0)
    return found


def _skips(node: Node) -> bool:
    """Whether it is a view of a small share of the elements, as a strided pool's tap is."""
    return node.op is Op.VIEW and 4 * hint(node.size) <= hint(node.operands[0].size)


def _has_few_uses(uses: set[object]) -> bool:
    shares = (0.25 if isinstance(use, tuple) and _skips(use[1]) else 1 for use in uses)
    return None not in uses and sum(shares) <= 6


def _cheap(nodes: Sequence[Node]) -> set[Node]:
    """Nodes that cost no more to compute again than to load."""
    cheap: set[Node] = set()
    arithmetic: dict[Node, int] = {}  # for nodes that read no memory: how many operations
    for node in nodes:
        if node.op not in FAMILIES and not is_given(node):
            count = sum(arithmetic.get(x, 99) for x in node.operands) + (node.op is Op.APPLY)
            if count <= (12 if node.dtype == BOOL else 4):
                arithmetic[node] = count
        widens = node.op is Op.CAST and node.dtype.itemsize >= node.operands[0].dtype.itemsize
        if (
            widens
            or node in arithmetic
            or is_given(node)
            or (node.op in (Op.VIEW, Op.RESHAPE, Op.BITCAST) and not _scrambles(node))
        ):
            cheap.add(node)
    return cheap


def _scrambles(node: Node) -> bool:
    """Whether this joins axes that are apart in memory, so that each read needs a division."""
    if node.op is not Op.RESHAPE or (view := node.operands[0]).op is not Op.VIEW:
        return False
    if node.rank == 3 and same_shape(node.shape[1:], view.shape[-2:]):
        return False  # a stack of matrices divides once for each matrix
    return hint(view.size) <= hint(view.operands[0].size) and not splits(view, node)
