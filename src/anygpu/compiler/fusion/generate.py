"""Turn each group into the work of a kernel family, and hand that to the family."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anygpu.compiler.fusion.inline import Inliner, Memory
from anygpu.compiler.loops.rows import in_row, row_of, width
from anygpu.ir.graph import (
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
from anygpu.ir.symbolic.positions import axes, ravel, unravel
from anygpu.ir.symbolic.sizes import Axis, Shape, Size, as_factor, product, same
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import families
from anygpu.kernels.schedules.shared.recurrence import CrossRowDependence
from anygpu.kernels.schedules.shared.rows import Phase, Rows, row_number
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Apply,
    Contraction,
    Element,
    Map,
    Mix,
    Reduction,
    Scan,
    Scatter,
    Sort,
    Store,
    Total,
    Work,
    elements_of,
    loops_of,
)


def scheduled(work: Work, profile: Profile) -> list[Section]:
    match work:
        case Map():
            title = _title("map", work.stores)
        case Contraction():
            title = _title("matmul", work.stores)
        case Reduction():
            title = _title(f"reduce_{work.function}", work.stores, work.operand)
        case Mix():
            title = "mix"
        case Scatter():
            title = f"scatter_{work.function}"
        case Scan():
            title = f"scan_{work.function}"
        case Sort():
            title = "sort"
    return families.schedule(work, title, profile)


def _title(family: str, stores: Sequence[Store], *more: Element) -> str:
    elements = elements_of([*more, *(store.element for store in stores)])
    names = dict.fromkeys(x.function for x in elements if isinstance(x, Apply))
    return "_".join([family, *list(names)[:3]])


def works_of(members: Sequence[Node], memory: Memory, rows: Size | None = None) -> list[Work]:
    """With `rows`, the work covers only the row `row_of(rows)`."""
    group = _Group(members, memory, rows)
    match head := members[0]:
        case ConcatNode():
            return list(group.pieces(head))
        case MixNode():
            return [group.mix(head)]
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
    return [group.map()]


def phase_of(members: Sequence[Node], memory: Memory, rows: Shape) -> Phase | None:
    """A map or a reduction for one position in `rows`. None if it does not divide into them."""
    group, head = _RowGroup(members, memory, rows), members[0]
    try:
        return group.reduction(head) if isinstance(head, ReduceNode) else group.map()
    except CrossRowDependence:
        return None


def rows_title(work: Rows) -> str:
    totals = dict.fromkeys(x.function for x in work.phases if isinstance(x, Reduction))
    return _title("_".join(["rows", *totals]), [x for phase in work.phases for x in phase.stores])


def _finest_shape(node: Node) -> Shape:
    """A shape to loop over. Below a flattening, coordinates need no division."""
    while node.op in (Op.RESHAPE, Op.CAST) and node.operands[0].rank >= node.rank:
        node = node.operands[0]
    return node.shape


class _Group:
    def __init__(self, members: Sequence[Node], memory: Memory, rows: Size | None) -> None:
        self.members, self.memory, self.rows = members, memory, rows
        self.inliner = Inliner(memory)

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
        return self.inliner.read(node, ravel(coordinates, node.shape))

    def stores(self, offset: Size) -> tuple[Store, ...]:
        found = []
        for k, node in enumerate(self.members):
            if node.op in (Op.REDUCE, Op.CONTRACT):
                element: Element = Total(node.dtype, index=k)
            else:
                element = self.inliner.compute(node, offset)
            self.inliner.provide(node, offset, element)
            if node in self.memory.buffers:
                found.append(Store(*self.memory.place(node, offset), element))
        return tuple(found)

    def map(self) -> Map:
        offset, loops = self.positions(max(map(_finest_shape, self.members), key=len))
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
        source, matrix, over = head.operands[0], head.matrix, head.axes
        rest = axes(tuple(1 if k in over else size for k, size in enumerate(head.shape)), "i")

        def at(*pair: int) -> list[Size]:
            return [pair[over.index(k)] if k in over else i for k, i in enumerate(rest)]

        inputs, outputs = range(len(matrix[0])), range(len(matrix))
        tile = tuple(tuple(self.read(source, *at(i, j)) for j in inputs) for i in inputs)
        target, start = self.memory.place(head, 0)
        offsets = tuple(start + ravel(at(i, j), head.shape) for i in outputs for j in outputs)
        return Mix(loops_of(rest), matrix, tile, target, offsets)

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
        a, b = head.operands
        extents = (*head.shape, a.shape[2])
        loops = [Axis(name, as_factor(size)) for name, size in zip("gmnk", extents, strict=True)]
        batch, m, n, k = (0 if same(axis.extent, 1) else axis.expr() for axis in loops)
        m = m if self.rows is None else row_of(self.rows)
        left, right = self.read(a, batch, m, k), self.read(b, batch, k, n)
        stores = self.stores(ravel((batch, m, n), head.shape))
        return Contraction(
            loops[0], loops[1], loops[2], loops[3], left, right, stores, head.is_masked
        )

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
