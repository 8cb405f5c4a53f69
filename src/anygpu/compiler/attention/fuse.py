"""Replace all that reads a region of scores by passes over its tiles.

The forward pass keeps a running softmax and leaves two numbers for each row. From those, the passes
of the gradient compute the softmax again (Dao, "FlashAttention-2", arXiv 2307.08691). Each pass
owns the rows of its results, so no sum depends on timing.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.compiler.attention.algebra import diagonal_of, factors_of
from anygpu.compiler.attention.bodies import Body, behind_moves, last_axes_of, substituted
from anygpu.compiler.attention.regions import Region, Unsuited, Uses, regions_of
from anygpu.compiler.passes.simplify import simplify
from anygpu.ir import origins
from anygpu.ir.attention import BAND, Attention, AttentionNode, Backward, BiasGradient, Forward
from anygpu.ir.compose import exp, full, where
from anygpu.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64
from anygpu.ir.graph import Graph, Node, Op, ReduceNode, ResultNode, ViewNode, in_order
from anygpu.ir.symbolic.positions import axes, ravel
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, hint, product, same
from anygpu.ir.value import Value
from anygpu.kernels.profile import Profile

_MOST_VALUES = 2  # in one pass
_MOST_OPERANDS = 32
_MOST_STORED = 2


@dataclass(frozen=True)
class _Product:
    """A reader as a member times values, in a pass over the grid or over the turned grid."""

    node: Node
    member: Node
    turned: bool
    values: Value
    heads: Size
    finish: Callable[[Value], Value]  # from [batch / heads, heads, rows, channels] to the node


def fuse_attention(graph: Graph, profile: Profile) -> Graph:
    if profile.is_plain or not any(regions_of(graph, profile)):
        return graph
    graph, rewrites = simplify(graph), []  # the gradient may compute a scale or a mask again
    for region, uses in regions_of(graph, profile):
        with contextlib.suppress(Unsuited):
            rewrites.append(origins.call(region.softmax.weights.origin, _Rewrite, region, uses))
    if not rewrites:
        return graph
    pending = {x.node for rewrite in rewrites for x in rewrite.pending}
    levels: dict[Node, int] = {}  # readers on one level do not depend on each other
    for node in graph.nodes():
        levels[node] = max((levels[x] for x in node.operands), default=0) + (node in pending)
    replacements: dict[Node, Node] = {}
    for rewrite in rewrites:
        with contextlib.suppress(Unsuited):
            replacements |= rewrite.finished(levels, profile)
    return substituted(graph, replacements) or graph


class _Rewrite:
    """Making one writes the forward pass, and leaves the readers that share passes `pending`."""

    def __init__(self, region: Region, uses: Uses) -> None:
        self._region, self._uses, self._body = region, uses, Body(region, False)
        self._new: dict[Node, Node] = {}
        products = {x: self._as_product(x) for x in region.readers}
        self.pending = [x for x in products.values() if x]
        self._output = next(filter(self._is_output, self.pending), None)
        if not self._output and not region.gradients:
            raise Unsuited  # a classifier
        self._inverses, self._reach = self._forward()
        self.pending = [x for x in self.pending if x is not self._output and not self._by_output(x)]
        stored = [*(x for x, found in products.items() if not found), *region.wanted]
        if len(stored) > _MOST_STORED:
            raise Unsuited
        for node in stored:
            origins.call(node.origin, self._bias_gradient, node)

    def finished(self, levels: dict[Node, int], profile: Profile) -> dict[Node, Node]:
        groups: dict[tuple[int, bool], list[_Product]] = defaultdict(list)
        for x in self.pending:
            groups[levels[x.node], x.turned].append(x)
        for group in groups.values():
            # A GPU's work-item keeps a total for about each fourth channel of a pass.
            channels = sum(hint(x.values.shape[2]) for x in group)
            count = 1 if profile.is_gpu and channels > profile.registers else _MOST_VALUES
            for start in range(0, len(group), count):
                origins.call(group[start].node.origin, self._backward, group[start : start + count])
        return self._new

    def _as_product(self, node: Node) -> _Product | None:
        """A sum along the rows or the columns is a product with ones."""
        members, first = self._region.members, node.operands[0]
        if isinstance(node, ReduceNode):
            batch, rows, columns = self._region.shape(members[first])
            along = set(range(first.rank - last_axes_of(first.shape, columns), first.rank))
            if along and along.issubset(node.axes):
                length, turned = columns, members[first]
            elif first.rank - 2 in node.axes and first.shape[-2:] == (rows, columns):
                along, length, turned = {first.rank - 2}, rows, not members[first]
            else:
                return None
            kept = [1 if k in along else size for k, size in enumerate(first.shape)]
            ones, over = full([batch, length, 1], 1, FLOAT32), node.axes
            if node.dtype != FLOAT32:
                raise Unsuited
            return _Product(node, first, turned, ones, 1, lambda x: x.reshape(kept).sum(over))
        second, heads = node.operands[1], self._heads(node)
        if first in members:
            return _Product(node, first, members[first], Value(second), heads, lambda x: x)
        values = Value(first).transpose([0, 2, 1])
        turned = not members[second]
        return _Product(node, second, turned, values, heads, lambda x: x.transpose([0, 1, 3, 2]))

    def _heads(self, node: Node) -> Size:
        """How many matrices to interleave, so that a transpose after the product needs no copy."""
        while len(readers := self._uses.readers[node]) == 1:
            source, node = node, readers[0]
            if isinstance(node, ViewNode) and node.rank == source.rank == 4:
                is_moved = same(node.coordinates[1], axes(node.shape)[2])
                is_split = is_moved and product(source.shape[:2]) == self._region.grid[0]
                return source.shape[1] if is_split else 1
            if node.op not in (Op.RESHAPE, Op.CAST):
                break
        return 1

    def _is_output(self, reader: _Product) -> bool:
        """Whether its weights are the softmax, times what depends on no score."""
        body = self._body
        factors, softmax = factors_of(body.of(reader.member)), ("times", body.softmax)
        if reader.node.op is not Op.CONTRACT or reader.turned or factors[softmax] != 1:
            return False
        others = [node for kind, node in factors if (kind, node) != softmax]
        _, products, extras = body.closed(others)
        if products or body.softmax in in_order(others):
            return False
        return not self._uses.need([reader.values.node, *extras], self._region.softmax.maximum)

    def _by_output(self, reader: _Product) -> bool:
        """The gradient's sum over the keys of `weights * (gradient @ values)` needs no pass: it is
        the sum over the channels of `gradient * output`."""
        body, output = self._body, self._output
        if output is None or reader.turned or reader.node.op is not Op.REDUCE:
            return False
        factors, known = factors_of(body.of(reader.member)), factors_of(body.of(output.member))
        for parameter in body.products:
            gradient, values = body.factors(parameter)
            expected = known + Counter([("times", parameter)])
            signs = factors - expected
            is_sum = expected <= factors and all(kind == "sign" for kind, _ in signs)
            if is_sum and _are_equal(values, output.values.node):
                sums = (Value(gradient) * Value(output.node)).sum(2)
                sums = -sums if signs.total() % 2 else sums
                self._new[reader.node] = reader.finish(sums).node
                return True
        return False

    def _forward(self) -> tuple[Node, Node]:
        softmax, body = self._region.softmax, self._body
        batch, queries, _ = body.grid
        outputs = [self._output] if self._output else []
        score = body.of(softmax.scores)
        weights = [body.of(x.member) for x in outputs]
        node = _pass(body, [score, *weights], outputs, Forward(diagonal_of(score)))
        maxima, inverses = (ResultNode((node,), (batch, queries), FLOAT32, k) for k in (0, 1))
        self._new[softmax.maximum] = Value(maxima).reshape(softmax.maximum.shape).node
        self._new[softmax.total] = (1 / Value(inverses)).reshape(softmax.total.shape).node
        reach = ResultNode((node,), (batch, ceil_div(queries, BAND)), INT32, 2)
        if not (found := softmax.logsumexp):
            self._take_results(node, outputs, 3)
            return inverses, reach
        rows = [Value(x).widened().reshape(inverses.shape) for x in (found.shift, found.logarithm)]
        rounded = exp(rows[0] - rows[1])
        scales = rounded / Value(inverses)
        # A mask after the softmax makes zeros even of a row of NaNs.
        self._take_results(node, outputs, 3, where(scales.equal(scales), scales, 1))
        return rounded.node, reach

    def _reach_of(self, members: Sequence[Node]) -> list[Node]:
        softmax = ("times", self._body.softmax)
        vanish = all(factors_of(self._body.of(x))[softmax] for x in members)
        return [self._reach] if vanish and self._region.grid[2] < 2**31 else []

    def _backward(self, readers: Sequence[_Product]) -> None:
        body = Body(self._region, readers[0].turned, self._inverses)
        reach = self._reach_of([x.member for x in readers])
        role = Backward(bool(reach), body.turned)
        node = _pass(body, [body.of(x.member) for x in readers], readers, role, reach)
        self._take_results(node, readers, 0)

    def _take_results(
        self,
        node: AttentionNode,
        readers: Sequence[_Product],
        first: int,
        scales: Value | None = None,
    ) -> None:
        batch, rows, _ = node.attention.grid
        for k, x in enumerate(readers, first):
            shape = (batch // x.heads, rows, x.heads, x.values.shape[2])
            result = Value(ResultNode((node,), shape, FLOAT32, k)).transpose([0, 2, 1, 3])
            if scales is not None:
                result = result * scales.reshape([*result.shape[:3], 1])
            self._new[x.node] = x.finish(result).reshape(x.node.shape).node

    def _bias_gradient(self, node: Node) -> None:
        """A member, or its sum over some of the batch. The pass sums over neighbouring axes."""
        member = node if node in self._region.members else node.operands[0]
        if member not in self._region.gradients or member.dtype not in FLOATS - {FLOAT64}:
            raise Unsuited
        body = Body(self._region, self._region.members[member], self._inverses)
        over, (batch, rows, columns) = node.axes if isinstance(node, ReduceNode) else (), body.grid
        shape: Shape = member.shape
        repeats: Size = 1
        inner: Size = 1
        if over and over[-1] < member.rank - 2 and shape[-2:] == (rows, columns):
            end = next(k for k in range(over[0], member.rank) if k not in over)
            repeats, inner = product(shape[over[0] : end]), product(shape[end:-2])
            shape = tuple(1 if over[0] <= k < end else size for k, size in enumerate(shape))
            batch = product(shape[:-2])
        reach = self._reach_of([member])
        role = BiasGradient(bool(reach), body.turned, repeats, inner)
        summed = _pass(body, [Value(body.of(member)).widened().node], [], role, reach)
        result = Value(ResultNode((summed,), (batch, rows, columns), FLOAT32, 0))
        self._new[node] = result.reshape(shape).sum(over).cast(node.dtype).node


def _pass(
    body: Body,
    outputs: Sequence[Node],
    readers: Sequence[_Product],
    role: Forward | Backward,
    reach: Sequence[Node] = (),
) -> AttentionNode:
    function, factors, extras = body.closed(outputs)
    operands = (*factors, *(x.values.node for x in readers), *extras, *reach)
    if len(operands) > _MOST_OPERANDS:
        raise Unsuited
    heads = tuple(x.heads for x in readers)
    attention = Attention(function, body.grid, len(factors) // 2, heads, role)
    return AttentionNode(operands, (), INT64, attention)


def _are_equal(a: Node, b: Node) -> bool:
    """Whether two stacks are views and casts that lead to the same elements."""

    def source(node: Node, place: Shape) -> tuple[object, ...]:
        node, place = behind_moves(node, place)
        if node.op is Op.CAST:
            return (node.dtype, *source(node.operands[0], place))
        return node, str(ravel(place, node.shape))

    return a.shape == b.shape and source(a, axes(a.shape)) == source(b, axes(a.shape))
