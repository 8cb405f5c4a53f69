"""Turn each group into the work of a kernel family."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.fusion.mixes import mixed
from anygpu.compiler.loops.rows import in_row, row_of, width
from anygpu.ir.dtypes import BOOL, FLOAT32, INT64
from anygpu.ir.graph import (
    DEVIATIONS,
    ConcatNode,
    ContractNode,
    MixNode,
    Node,
    Op,
    ReduceNode,
    ScanNode,
    ScatterNode,
    SortNode,
)
from anygpu.ir.symbolic.positions import Place, axes, ravel, unravel
from anygpu.ir.symbolic.sizes import Axis, Shape, Size, as_factor, least, product, same
from anygpu.kernels.schedules.shared.recurrence import CrossRowDependence
from anygpu.kernels.schedules.shared.rows import Phase, Rows, row_number
from anygpu.kernels.work import (
    Apply,
    Cast,
    ColumnSums,
    Constant,
    Contraction,
    Element,
    JoinedSums,
    Map,
    Mix,
    PartialSums,
    Position,
    Reduction,
    Sample,
    Scan,
    Scatter,
    Sort,
    Spread,
    Store,
    Total,
    Work,
    elements_of,
    loops_of,
)


def title_of(work: Work | Rows) -> str:
    match work:
        case Rows():
            totals = dict.fromkeys(x.function for x in work.phases if isinstance(x, Reduction))
            stores = [x for phase in work.phases for x in phase.stores]
            title = _title("_".join(["rows", *totals]), stores)
        case Mix():
            title = "mix"
        case Map():
            title = _title("map", work.stores)
        case ColumnSums():
            family = (
                "mix" if isinstance(work.work, Mix) else "map" if work.work.stores else "reduce"
            )
            title = _title(f"{family}_columns", work.work.stores, *work.elements)
        case JoinedSums():
            title = _title("reduce_joined", work.stores)
        case Contraction():
            title = _title("matmul", work.stores)
        case Reduction():
            title = _title(f"reduce_{work.function}", work.stores, work.operand)
        case Scatter():
            title = f"scatter_{work.function}"
        case Scan():
            title = f"scan_{work.function}"
        case Sort():
            title = "sort"
    return title


def _title(family: str, stores: Sequence[Store], *more: Element) -> str:
    elements = elements_of([*more, *(store.element for store in stores)])
    names = dict.fromkeys(x.function for x in elements if isinstance(x, Apply))
    return "_".join([family, *list(names)[:3]])


def works_of(
    members: Sequence[Node],
    memory: Memory,
    rows: Size | None = None,
    sums: Sequence[ReduceNode] = (),
) -> list[Work]:
    """With `rows`, the work covers only the row `row_of(rows)`. It also leaves the partial sums
    of `sums`, which are column sums of what it computes."""
    group = _Group(members, memory, rows, sums)
    match head := members[0]:
        case ConcatNode():
            return list(group.pieces(head))
        case MixNode():
            return [group.summed(group.mix(head))]
        case ScatterNode():
            return [group.scatter(head)]
        case ScanNode():
            return [group.scan(head)]
        case SortNode():
            return [group.sort(head)]
        case ContractNode():
            return [group.contraction(head)]
        case ReduceNode():
            return [group.reduction(head)]
    return [group.summed(group.map())]


def column_sums_of(sums: Sequence[ReduceNode], memory: Memory) -> Work:
    """A pass that only leaves their partial sums."""
    group = _Group((), memory, None, sums)
    return group.summed(group.map())


def joined_sums_of(members: Sequence[Node], memory: Memory, partials: PartialSums) -> JoinedSums:
    sums = [x for x in members if isinstance(x, ReduceNode)]
    (terms, spreads), totals = _summed(sums), dict[Node, Element]()
    for node in sums:
        place = terms.index(operand := node.operands[0])
        if node.function in DEVIATIONS:
            place = len(terms) + 2 * spreads.index(operand) + DEVIATIONS.index(node.function)
        totals[node] = Total(node.dtype, index=place)
    column, rows = Axis("column", partials.columns), product(terms[0].shape[:-1])
    stores = _Group(members, memory, None).stores(column.expr(), totals)
    return JoinedSums(partials, rows, column, stores)


def _summed(sums: Sequence[ReduceNode]) -> tuple[list[Node], list[Node]]:
    """The tensors that are added up, and those of them whose deviations are too."""
    spreads = dict.fromkeys(x.operands[0] for x in sums if x.function in DEVIATIONS)
    return list(dict.fromkeys(x.operands[0] for x in sums)), list(spreads)


def phase_of(members: Sequence[Node], memory: Memory, rows: Shape) -> Phase | None:
    """A map or a reduction for one position in `rows`. None if it does not divide into them."""
    group, head = _RowGroup(members, memory, rows), members[0]
    try:
        return group.reduction(head) if isinstance(head, ReduceNode) else group.map()
    except CrossRowDependence:
        return None


def _finest_shape(node: Node) -> Shape:
    """A shape to loop over. Below a flattening, coordinates need no division."""
    while node.op in (Op.RESHAPE, Op.CAST) and node.operands[0].rank >= node.rank:
        node = node.operands[0]
    return node.shape


def _either(condition: Element, chosen: Element, otherwise: Element) -> Element:
    return Apply(chosen.dtype, (condition, chosen, otherwise), function="select")


def _iterations(matrix: Node) -> Size:
    """The length of the stack whose items' rows are a matrix's rows, or 1."""
    stack = matrix
    while stack.op in (Op.RESHAPE, Op.CAST):
        stack = stack.operands[0]
    count, rows = as_factor(stack.shape[0]), as_factor(matrix.shape[1])
    return count if same(rows // count * count, rows) and same(rows % count, 0) else 1


class _Group:
    def __init__(
        self,
        members: Sequence[Node],
        memory: Memory,
        rows: Size | None,
        sums: Sequence[ReduceNode] = (),
    ) -> None:
        self.members, self.memory, self.rows, self.sums = members, memory, rows, sums
        self.inliner = Inliner(memory)
        self.samples: list[Sample] = []  # one for each call of `stores`

    def positions(self, shape: Shape) -> tuple[Size, tuple[Axis, ...]]:
        """An element's offset, and the loops that visit them all."""
        if self.rows is None:
            coordinates = axes(shape, "i")
            return ravel(coordinates, shape), loops_of(coordinates)
        if not width(product(shape), self.rows):
            raise CrossRowDependence
        offset, coordinates = in_row(shape, self.rows)
        return offset, loops_of(coordinates)

    def read(self, node: Node, *coordinates: Size) -> Element:
        return self.inliner.read_at(node, Place(coordinates, node.shape))

    def stores(
        self,
        offset: Size,
        given: Mapping[Node, Element] | None = None,
        counts: Element | None = None,
    ) -> tuple[Store, ...]:
        """`counts` tells whether the position counts towards the sums, if it may not."""
        found = []
        for k, node in enumerate(self.members):
            if given and node in given:
                element = given[node]
            elif node.op in (Op.REDUCE, Op.CONTRACT):
                element = Total(node.dtype, index=k)
            else:
                element = self.inliner.compute(node, Place.flat(offset))
            self.inliner.provide(node, offset, element)
            if node in self.memory.buffers:
                found.append(Store(*self.memory.place(node, offset), element))
        if self.sums:
            self.samples.append(self._sample(offset, counts))
        return tuple(found)

    def _sample(self, offset: Size, counts: Element | None) -> Sample:
        summed, spread = _summed(self.sums)
        terms = [self.inliner.read(node, offset) for node in summed]
        spreads = tuple(Spread(k, terms[k]) for k in map(summed.index, spread))
        if counts is None:
            return Sample(tuple(terms), spreads)
        zero = Constant(FLOAT32, number=0)
        counted = tuple(_either(counts, x, zero) for x in terms)
        return Sample(counted, spreads, Cast(FLOAT32, (counts,)) if spreads else None)

    def summed(self, work: Map) -> Work:
        return ColumnSums(work, tuple(self.samples)) if self.sums else work

    def map(self) -> Map:
        shapes = [x.operands[0].shape for x in self.sums] or map(_finest_shape, self.members)
        offset, loops = self.positions(max(shapes, key=len))
        return Map(loops, self.stores(offset))

    def pieces(self, head: ConcatNode) -> Iterator[Map]:
        start = list[Size]([0] * head.rank)
        for piece in head.operands:
            offset, loops = self.positions(piece.shape)
            shifted = [
                i + shift for i, shift in zip(unravel(offset, piece.shape), start, strict=True)
            ]
            place = self.memory.place(head, ravel(shifted, head.shape))
            yield Map(loops, (Store(*place, Inliner(self.memory).read(piece, offset)),))
            start[head.axis] += piece.shape[head.axis]

    def mix(self, head: MixNode) -> Mix:
        source, over, side = head.operands[0], head.axes, len(head.matrix)
        rest = axes(tuple(1 if k in over else size for k, size in enumerate(source.shape)), "i")

        def at(*pair: int) -> list[Size]:
            return [pair[over.index(k)] if k in over else i for k, i in enumerate(rest)]

        inputs = range(len(head.matrix[0]))
        tile = mixed(head.matrix, [[self.read(source, *at(i, j)) for j in inputs] for i in inputs])
        if head.is_assembled:
            return Mix(loops_of(rest), self._assembled(head, tile, rest))
        stores: list[Store] = []
        for i, j in itertools.product(range(side), repeat=2):
            stores += self.stores(ravel(at(i, j), head.shape), {head: tile[i][j]})
        return Mix(loops_of(rest), tuple(stores))

    def _assembled(self, head: Node, tile: list[list[Element]], at: Shape) -> tuple[Store, ...]:
        """A line past an edge repeats the last one within, both in its place and in its values."""
        side = len(tile)

        def lines(start: Size, extent: Size) -> Iterator[tuple[Size, Element | None]]:
            for k in range(side):
                if k == 0 or (isinstance(left := extent % side, int) and not 0 < left <= k):
                    yield start + k, None
                else:
                    ends = tuple(Position(INT64, (), x) for x in (start + k, extent))
                    yield least(start + k, extent - 1), Apply(BOOL, ends, function="less")

        rows, columns = (
            list(lines(at[k] * side, n)) for k, n in zip((1, 3), head.shape[1:3], strict=True)
        )
        stores: list[Store] = []
        for (i, (row, has_row)), (j, (column, has_column)) in itertools.product(
            enumerate(rows), enumerate(columns)
        ):
            if has_column:
                tile[i][j] = _either(has_column, tile[i][j], tile[i][j - 1])
            if has_row:
                tile[i][j] = _either(has_row, tile[i][j], tile[i - 1][j])
            counts = has_row or has_column
            if has_row and has_column:
                counts = Apply(BOOL, (has_row, has_column), function="and")
            offset = ravel((at[0], row, column, at[5]), head.shape)
            stores += self.stores(offset, {head: tile[i][j]}, counts)
        return tuple(stores)

    def scatter(self, head: ScatterNode) -> Scatter:
        first, indices, rows = head.operands
        extents = (*head.shape, indices.size)
        i, j, k = (Axis(name, as_factor(size)) for name, size in zip("ijk", extents, strict=True))
        old, value = self.read(first, i.expr(), j.expr()), self.read(rows, k.expr(), j.expr())
        target, _ = self.memory.place(head, 0)
        return Scatter(i, j, k, old, self.read(indices, k.expr()), value, head.function, target)

    def scan(self, head: ScanNode) -> Scan:
        function, axis, at = head.function, head.axis, axes(head.shape, "i")
        outer, (along,), inner = map(loops_of, (at[:axis], at[axis : axis + 1], at[axis + 1 :]))
        target, _ = self.memory.place(head, 0)
        return Scan(outer, along, inner, function, self.read(head.operands[0], *at), target)

    def sort(self, head: SortNode) -> Sort:
        at = axes(head.operands[0].shape, "i")
        (*rows, along), (target, _) = loops_of(at), self.memory.place(head, 0)
        return Sort(tuple(rows), along, head.shape[-1], self.read(head.operands[0], *at), target)

    def contraction(self, head: ContractNode) -> Contraction:
        a, b, *flags = head.operands
        extents = (*head.shape, a.shape[2])
        loops = [Axis(name, as_factor(size)) for name, size in zip("gmnk", extents, strict=True)]
        batch, m, n, k = (0 if same(axis.extent, 1) else axis.expr() for axis in loops)
        m = m if self.rows is None else row_of(self.rows)
        left, right = self.read(a, batch, m, k), self.read(b, batch, k, n)
        stores = self.stores(ravel((batch, m, n), head.shape))
        sample = self.samples[0] if self.sums else None
        work = Contraction(
            loops[0], loops[1], loops[2], loops[3], left, right, stores, head.is_masked, sample
        )
        if flags:
            work = replace(work, is_wanted=self.read(flags[0], *unravel(m, flags[0].shape)))
        return replace(work, iterations=_iterations(b)) if head.is_masked else work

    def reduction(self, head: ReduceNode) -> Reduction:
        function, over, source = head.function, head.axes, head.operands[0]
        offset, loops = self.positions(head.shape)
        reduced = axes(tuple(source.shape[k] for k in over), "r")
        inner, outer = iter(reduced), iter(unravel(offset, head.shape))
        at = [next(inner if k in over else outer) for k in range(source.rank)]
        first, *others = (self.read(x.operands[0], *at) for x in self.members if x.op is Op.REDUCE)
        return Reduction(
            loops, self.stores(offset), loops_of(reduced), function, first, tuple(others)
        )


class _RowGroup(_Group):
    def __init__(self, members: Sequence[Node], memory: Memory, rows: Shape) -> None:
        super().__init__(members, memory, None)
        self.shape = rows

    def positions(self, shape: Shape) -> tuple[Size, tuple[Axis, ...]]:
        count = product(self.shape)
        ends = (shape[k:] for k in range(len(shape) + 1) if same(product(shape[:k]), count))
        if (own := next(ends, None)) is None:
            raise CrossRowDependence
        coordinates = axes(own, "i")
        start = row_number(self.shape) * product(map(as_factor, own))
        return start + ravel(coordinates, own), loops_of(coordinates)
