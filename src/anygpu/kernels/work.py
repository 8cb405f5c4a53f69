"""What a kernel must compute, in terms of single elements and before any schedule is chosen."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from anygpu.ir.dtypes import FLOAT32, DType
from anygpu.ir.symbolic.expected import (
    assumes,
    changes_between_calls,
    expected,
    is_general,
    wanders,
)
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Call,
    Size,
    as_factor,
    by_position,
    hint,
    least,
    leaves,
    product,
    same,
    substitute,
)

_HEADROOM = 64
_LIGHT = 1 << 19  # elements, which take less time under any schedule than a build does


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    count: Size

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Element:
    """One scalar of a computation. Each kind has a subclass.

    The operands of a load or a position are the values of the `Lookup`s in its offset.
    """

    kind: ClassVar[Literal["constant", "position", "load", "apply", "cast", "bitcast", "total"]]
    dtype: DType
    operands: tuple[Element, ...] = ()
    offset: Size = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Element):
    kind = "constant"
    number: float


class Position(Element):
    kind = "position"


@dataclass(frozen=True, eq=False, kw_only=True)
class Load(Element):
    kind = "load"
    buffer: Buffer


@dataclass(frozen=True, eq=False, kw_only=True)
class Apply(Element):
    kind = "apply"
    function: str


class Cast(Element):
    kind = "cast"


class Bitcast(Element):
    kind = "bitcast"


@dataclass(frozen=True, eq=False, kw_only=True)
class Total(Element):
    """A finished sum of the reduction or contraction."""

    kind = "total"
    index: int = 0  # among the totals of one pass


class Lookup(Axis):
    """A position that comes from data. It is clamped to its extent."""

    def __init__(self, name: str, extent: Size, element: Element) -> None:
        super().__init__(name, extent)
        self.element, self.memo = element, None


def lookups_in(offset: Size) -> tuple[Element, ...]:
    return tuple(atom.element for atom in leaves(offset) if isinstance(atom, Lookup))


def load(buffer: Buffer, offset: Size) -> Load:
    return Load(buffer.dtype, lookups_in(offset), offset, buffer=buffer)


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Size
    element: Element


@dataclass(frozen=True)
class Map:
    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Reduction:
    """For each position in `axes`: combine `operand` over `reduced`, then run the stores."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    reduced: tuple[Axis, ...]
    function: str
    operand: Element
    others: tuple[Element, ...] = ()  # of the same type; each has a total of its own

    @property
    def operands(self) -> tuple[Element, ...]:
        return (self.operand, *self.others)


@dataclass(frozen=True)
class Spread:
    """Of one number, or of several that are summed up already."""

    term: int  # of the sample, that is their sum
    pivot: Element  # near them, so that differences from it lose no digits
    mean: Element | None = None  # less the pivot
    squares: Element | None = None  # of their deviations from the mean


@dataclass(frozen=True)
class Sample:
    """What one position adds to the sums of its column. All of it is float32."""

    terms: tuple[Element, ...]
    spreads: tuple[Spread, ...] = ()
    count: Element | None = None  # of the numbers that a spread stands for, if that is not 1

    @property
    def elements(self) -> list[Element]:
        more = (x for spread in self.spreads for x in (spread.pivot, spread.mean, spread.squares))
        return [*self.terms, *filter(None, (*more, self.count))]


@dataclass(frozen=True)
class ColumnSums:
    """Do the work, and add its samples over all axes but the last, which numbers the columns."""

    work: Map | Reduction
    samples: tuple[Sample, ...]

    @property
    def elements(self) -> list[Element]:
        operands = self.work.operands if isinstance(self.work, Reduction) else ()
        return [*operands, *(x for sample in self.samples for x in sample.elements)]


@dataclass(frozen=True)
class PartialSums:
    """The column sums of each part of the rows, for a later launch to join."""

    parts: Size
    columns: Size
    terms: int
    spreads: tuple[int, ...]  # the term of each
    values: Buffer  # [each term, then each spread's pivot, mean and squares; part; column]
    counts: Buffer  # [part]; only spreads need it

    @staticmethod
    def of(sample: Sample, parts: Size, columns: Size) -> PartialSums:
        parts, columns, terms = as_factor(parts), as_factor(columns), len(sample.terms)
        values = Buffer(FLOAT32, (terms + 3 * len(sample.spreads)) * parts * columns)
        spreads = tuple(x.term for x in sample.spreads)
        return PartialSums(parts, columns, terms, spreads, values, Buffer(FLOAT32, parts))

    def offsets(self, part: Size, column: Size) -> list[Size]:
        fields = range(self.terms + 3 * len(self.spreads))
        return [(field * self.parts + part) * self.columns + column for field in fields]

    def sample(self, part: Size, column: Size) -> Sample:
        fields = iter([load(self.values, at) for at in self.offsets(part, column)])
        terms = tuple(next(fields) for _ in range(self.terms))
        spreads = tuple(Spread(k, next(fields), next(fields), next(fields)) for k in self.spreads)
        return Sample(terms, spreads, load(self.counts, part) if spreads else None)


@dataclass(frozen=True)
class JoinedSums:
    """Join the parts, then run the stores for each column. The totals are those of the terms,
    then each spread's sums of deviations and of their squares."""

    partials: PartialSums
    rows: Size
    column: Axis
    stores: tuple[Store, ...]


@dataclass(frozen=True)
class Contraction:
    """For each (batch, m, n): sum `a * b` over k, then run the stores."""

    batch: Axis
    m: Axis
    n: Axis
    k: Axis
    a: Element
    b: Element
    stores: tuple[Store, ...]
    skips_zero_rows: bool = False  # whether those of `b` may be left out
    sample: Sample | None = None  # to sum over m, as `ColumnSums` does; the batch is then 1
    iterations: Size = 1  # of a masked loop, if k walks those and within each its rows
    is_wanted: Element | None = None  # by m; where it is false, the totals may be zeros instead

    @property
    def volume(self) -> Size:
        return product(axis.extent for axis in (self.batch, self.m, self.n, self.k))

    @property
    def sampled(self) -> list[Element]:
        return self.sample.elements if self.sample else []


class Mix(Map):
    """A map that computes a whole tile at each position."""


@dataclass(frozen=True)
class Scatter:
    """Fill `target` [row, column] with `first`. Then, in the order of `update`, combine `value`
    [update, column] into the row that `index` [update] names, if there is such a row."""

    row: Axis
    column: Axis
    update: Axis
    first: Element
    index: Element
    value: Element
    function: str  # "replace", "place", or one that a reduction can have
    target: Buffer

    @property
    def offset(self) -> Size:
        return self.row.expr() * self.column.extent + self.column.expr()

    @property
    def is_in_place(self) -> bool:
        return isinstance(self.first, Load) and self.first.buffer is self.target

    @property
    def update_effort(self) -> Size:
        return self.update.extent * self.column.extent * (effort((), self.value) + 3)


@dataclass(frozen=True)
class Scan:
    """Fill `target` [*outer, along, *inner] with the running totals of `operand`."""

    outer: tuple[Axis, ...]
    along: Axis
    inner: tuple[Axis, ...]
    function: str
    operand: Element
    target: Buffer


@dataclass(frozen=True)
class Sort:
    """Fill `target` [*rows, count] with the positions `along` each row of its least keys."""

    rows: tuple[Axis, ...]
    along: Axis
    count: Size
    key: Element
    target: Buffer

    @property
    def row_count(self) -> Size:
        return as_factor(product(axis.extent for axis in self.rows))


Work = Map | Reduction | ColumnSums | JoinedSums | Contraction | Scatter | Scan | Sort


def loops_of(coordinates: Sequence[Size]) -> tuple[Axis, ...]:
    return tuple(atom for x in coordinates for atom in leaves(x) if isinstance(atom, Axis))


def with_offsets(root: Element, change: Callable[[Size], Size]) -> Element:
    """The same computation at other positions. It must have no `Lookup`."""
    new: dict[Element, Element] = {}
    for x in elements_of([root]):
        new[x] = replace(x, operands=tuple(new[y] for y in x.operands), offset=change(x.offset))
    return new[root]


def elements_of(roots: Iterable[Element], known: Container[Element] = ()) -> list[Element]:
    """All that the roots need beyond what is known, operands first."""
    done: dict[Element, None] = {}
    stack = list(roots)[::-1]
    while stack:
        element = stack[-1]
        if element in done or element in known:
            stack.pop()
            continue
        for operand in element.operands:
            if operand not in done and operand not in known:
                stack.append(operand)
                break
        else:
            done[stack.pop()] = None
    return list(done)


def offsets_of(stores: Sequence[Store], *roots: Element) -> list[Size]:
    elements = elements_of([*roots, *(store.element for store in stores)])
    return [store.offset for store in stores] + [element.offset for element in elements]


def effort(stores: Sequence[Store], *roots: Element) -> int:
    """Roughly the instructions for one position."""
    return len(offsets_of(stores, *roots))


def stride(offset: Size, axis: Axis) -> Size | None:
    """How far an offset moves from one position on an axis to the next. None if that varies."""
    found: Size = 0
    if axis.key in str(offset):  # text is quicker to search than atoms
        for varying, factor in by_position(offset).items():
            for atom in varying:
                if atom.key == axis.key and len(varying) == 1:
                    found = factor
                elif axis.key in atom.key and axis in leaves(atom.expr()):
                    return None
    return found


def _usual_stride(offset: Size, axis: Axis) -> Size | None:
    """The stride between the places where a remainder wraps around. None if that shows no move."""

    def slope(position: Size) -> Size:
        total: Size = 0
        for varying, factor in by_position(position).items():
            if varying == (axis,):
                total += factor
            elif (
                len(varying) == 1 and isinstance(call := varying[0], Call) and call.function != "//"
            ):
                total += factor * slope(call.operands[0])
        return total

    found = slope(offset)
    return None if same(found, 0) and axis in leaves(offset) else found


def is_affine(element: Element, axis: Axis) -> bool:
    return all(stride(x.offset, axis) is not None for x in elements_of([element]))


def runs_along(element: Element, axis: Axis, renamed: dict[Atom, Size] | None = None) -> int:
    """Loads that are contiguous along an axis, less those that jump along it."""
    loads = [
        substitute(x.offset, renamed or {}) for x in elements_of([element]) if x.kind == "load"
    ]
    strides = [_usual_stride(offset, axis) for offset in loads if axis.key in str(offset)]
    return sum(-1 if x is None else {"0": 0, "1": 1}.get(str(x), -1) for x in strides)


def merge_axes(
    axes: Sequence[Axis], offsets: Sequence[Size]
) -> tuple[list[Axis], dict[Atom, Size]]:
    """Join neighbours that every offset walks as one axis. Also returns the renaming to apply."""
    distinct = list({str(offset): offset for offset in offsets}.values())
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(_continues(offset, runs[-1][-1], axis) for offset in distinct):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = [
        Axis(f"{run[0].name[0]}{k}_", product(axis.extent for axis in run))
        for k, run in enumerate(runs)
    ]
    renamed: dict[Atom, Size] = dict.fromkeys(axes, 0)
    renamed.update({run[-1]: axis.expr() for run, axis in zip(runs, merged, strict=True)})
    return merged, renamed


def _continues(offset: Size, outer: Axis, inner: Axis) -> bool:
    long, short = stride(offset, outer), stride(offset, inner)
    return long is not None and short is not None and same(long, short * inner.extent)


def looks_within(size: Size, limit: int) -> bool:
    """`size <= limit` for the calls that are expected. A size that wanders gets room to grow."""
    return expected(size) * (_HEADROOM if wanders(size) else 1) <= limit


def roughly_within(size: Size, limit: int, slack: int = 4) -> bool:
    """`size <= limit`, for choices that affect only speed.

    The guard holds until the size is off by the factor `slack`, so sizes that wander around
    a limit do not each compile a program. A size that changes keeps the choice for large sizes
    however small it gets: small work is soon done under any schedule.
    """
    if hint(size) * (_HEADROOM if wanders(size) else 1) <= limit:
        return size <= limit * slack
    return not changes_between_calls(size) and not size > limit // slack


def favours_within(size: Size, limit: int, slack: int = 4) -> bool:
    """`roughly_within`, for choices that change no bit. A general program needs no guard."""
    if not is_general(size):
        return roughly_within(size, limit, slack)
    is_within = expected(size) <= limit
    assumes(limit * slack - size if is_within else size - limit // slack - 1)
    return is_within


def heavily_within(size: Size, limit: int, elements: Size, if_light: bool) -> bool:
    """`roughly_within`, for choices that decide the order of sums. A general program keeps its
    choice for all calls on few `elements`, and if its first is such a call, that is `if_light`."""
    if not is_general(size):
        return roughly_within(size, limit)
    is_within = hint(size) <= limit if hint(elements) > _LIGHT else if_light
    excess = size - 4 * limit if is_within else limit // 4 + 1 - size
    is_served = least(excess, elements - _LIGHT) <= 0
    assert is_served, "the example is"
    return is_within
