"""The recurrence's GPU schedule. A work-group owns a few rows, whose state is in local memory.

Weights stay in registers if they fit. Otherwise they stream from the second-level cache in vectors,
and the group's rows share each. Where the shim cuts a long sequence into several launches, the
state waits in global memory between them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from anygpu.ir.symbolic.expected import usual
from anygpu.ir.symbolic.sizes import (
    Axis,
    Size,
    ceil_div,
    hint,
    least,
    product,
    same,
)
from anygpu.kernels.language import (
    INT,
    Condition,
    Fragment,
    Operands,
    Pointer,
    Tile,
    Unroll,
    Value,
    all_of,
    index,
    not_,
    register_type,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu import map as map_family
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.schedules.shared.recurrence import (
    Recurrence,
    RecurrenceBuilder,
    TooLarge,
    checked,
    packing,
)
from anygpu.kernels.schedules.shared.totals import reduce_serially
from anygpu.kernels.section import Section, Span
from anygpu.kernels.work import (
    Buffer,
    Contraction,
    Element,
    Load,
    Map,
    Reduction,
    Work,
    elements_of,
    roughly_within,
)

# Masked iterations are quick, and their time says nothing about the others'. So a launch also has
# at most this effort for a work-group, which takes the slowest cards an eighth of a second.
_MASKED_EFFORT = 1 << 28
_STREAMED = 4  # weights in one load

# Costs, in the multiply-adds that a compute unit does meanwhile.
_PER_PHASE = 1 << 13  # the wait at a barrier
_PER_STREAMED_WEIGHT = 10  # 4 bytes, while every compute unit asks the cache for them
_PER_MULTIPLY_ADD = 1.3  # with reading its input from local memory


def schedule(work: Recurrence, profile: Profile) -> list[Section]:
    lanes = _lanes(work, profile)
    while True:
        try:
            return _Writer(work, lanes, profile).write()
        except TooLarge:
            if lanes == 1:
                raise
            lanes //= 2


def cost(work: Recurrence, profile: Profile) -> float:
    """Of an iteration on the busiest compute unit, for the example's sizes."""
    return _cost(work, _lanes(work, profile), profile)


def _cost(work: Recurrence, lanes: int, profile: Profile) -> float:
    splits = zip(work.products, _splits(work, profile), strict=True)
    streamed = sum(hint(x.n.extent * x.k.extent) for x, split in splits if split.is_streamed)
    each = _PER_STREAMED_WEIGHT * streamed + _PER_MULTIPLY_ADD * lanes * _effort(work)
    rounds = -(-hint(work.rows) // (lanes * profile.compute_units))
    return rounds * each + _PER_PHASE * len(work.active.phases)


def _effort(work: Recurrence) -> int:
    if work.sums:
        raise TooLarge
    return work.effort(1 << 19, 1 << 18)


def _lanes(work: Recurrence, profile: Profile) -> int:
    """The rows of a work-group."""
    _effort(work)
    if same(work.rows, 1):
        return 1
    if not work.products and not work.flag:
        widest = max(map(work.width, [*work.state, *work.active.temporaries]), default=1)
        return 1 << (max(profile.group_size // widest, 1).bit_length() - 1)
    # With weights in registers, rows share a group only once every compute unit has several.
    streams = any(x.is_streamed for x in _splits(work, profile))
    if streams and usual(work.rows):
        return min((1, 2, 4, 8), key=lambda lanes: _cost(work, lanes, profile))
    return 1 if roughly_within(work.rows, (1 if streams else 4) * profile.compute_units) else 4


@dataclass(frozen=True)
class _Split:
    """A product's share for each work-item: `rounds` vectors, and one of `parts` pieces of k."""

    width: int  # of a vector
    columns: int  # vectors in one round
    rounds: int
    parts: int
    depth: int  # of a piece

    @property
    def is_streamed(self) -> bool:
        return self.width > 1

    @staticmethod
    def of(work: Contraction, group: int, width: int) -> _Split:
        n, k = -(-int(work.n.extent) // width), int(work.k.extent)
        columns = min(1 << (n - 1).bit_length(), group)
        depth = -(-k // min(group // columns, -(-k // 8)))
        return _Split(width, columns, -(-n // columns), -(-k // depth), depth)


def _splits(work: Recurrence, profile: Profile) -> list[_Split]:
    """Half of the registers may hold weights."""
    registers, found = profile.registers // 2, []
    for phase in work.products:
        split = _Split.of(phase, profile.group_size, 1)
        needed = split.rounds * split.depth * phase.b.dtype.itemsize // 4
        found.append(
            split if needed <= registers else _Split.of(phase, profile.group_size, _STREAMED)
        )
        registers -= needed * (needed <= registers)
    return found


class _Share(NamedTuple):
    """What a work-item has in one round: a vector of columns, and a part of k."""

    round: Value
    part: Value
    column: Value  # within the round
    n: Value  # its number among all


class _Product(NamedTuple):
    work: Contraction
    split: _Split
    packed: Buffer  # the weights, as [round][k][column]
    registers: Pointer | None  # the work-item's own weights, as [round][line], if they fit
    totals: Pointer  # in local memory, as [part][lane][n]
    pitch: int  # n, in whole vectors


class _Writer:
    def __init__(self, work: Recurrence, lanes: int, profile: Profile) -> None:
        self.work, self.lanes, self.profile, self.group = work, lanes, profile, profile.group_size
        self.effort = _effort(work)
        self.items = ceil_div(work.rows, lanes) * self.group
        self.kernel = kernel = RecurrenceBuilder(work, lanes, "local")
        kernel.hold([*work.state, *work.active.temporaries, *work.idle.temporaries])
        self.slot = kernel.slot()
        first = kernel.item(self.items) // self.group * lanes
        self.first = kernel.define(Axis("first", work.rows), first)
        self.products: dict[int, _Product] = {}
        self._read: set[Buffer] = set()  # local memory in use since the last barrier
        self._written: set[Buffer] = set()

    def write(self) -> list[Section]:
        work, kernel, sections = self.work, self.kernel, list[Section]()
        for phase, split in zip(work.products, _splits(work, self.profile), strict=True):
            packed, filling = packing(phase, split.columns * split.width)
            sections += map_family.schedule(filling, "pack_weights", self.profile)
            self.products[id(phase)] = self._prepare(phase, split, packed)

        count = work.iteration.extent
        each = self.effort * self.lanes + _PER_PHASE * len(work.active.phases)
        span = Span(count, max(_MASKED_EFFORT // max(each, 1), 1) if work.flag else 2**62)
        before, after = span.left_out
        with kernel.when(index(before).equals(0)):
            for start in work.start:
                self._pointwise(start, True)
        with kernel.otherwise():
            self._copy_state(restores=True)
        self._barrier()
        with kernel.loop(work.iteration, before, count - after, unroll=1):
            self._iteration()
        self._copy_state(restores=False)
        if kernel.reserved_bytes > self.profile.local_bytes:
            raise TooLarge
        total = self.effort * work.rows * count
        section = kernel.finish("recurrence", self.items, total, self.group)
        return [*sections, checked(replace(section, span=span))]

    def _iteration(self) -> None:
        work, kernel = self.work, self.kernel
        any_is_active: Condition = True
        is_active: Condition = True
        if work.flag:
            any_is_active = flags = kernel.variable("active", INT, 0)  # a bit for each lane
            for lane in range(self.lanes):
                with self._lane(lane):
                    flags |= Emitter(kernel).value(work.flag) << lane
            is_active = (flags >> kernel.lane.expr()) & 1
        for phase in work.active.phases:
            if isinstance(phase, Contraction):
                self._contract(self.products[id(phase)], any_is_active, is_active)
            else:
                self._order(phase)
                self._pointwise(phase, is_active)
        self._read, self._written = set(), set()  # the rest touches only the other rows
        if is_active is not True:
            for phase in work.idle.phases:
                self._order(phase)
                self._pointwise(phase, not_(is_active))
        self._barrier()

    def _barrier(self) -> None:
        self.kernel.barrier()
        self._read, self._written = set(), set()

    def _order(self, phase: Work) -> None:
        assert isinstance(phase, (Map, Reduction))
        operands = [phase.operand] if isinstance(phase, Reduction) else []
        self._access(
            [*operands, *(x.element for x in phase.stores)], [x.buffer for x in phase.stores]
        )

    def _access(self, roots: Sequence[Element], targets: Sequence[Buffer]) -> None:
        """Wait, if this touches local memory that others may still be using."""
        read = {
            x.buffer for x in elements_of(roots) if isinstance(x, Load)
        } & self.kernel.held.keys()
        written = {*targets} & self.kernel.held.keys()
        if read & self._written or written & self._read:
            self._barrier()
        self._read |= read
        self._written |= written

    @contextmanager
    def _lane(self, lane: int) -> Iterator[None]:
        """Surplus lanes repeat the last row."""
        kernel = self.kernel
        with kernel.scope():
            kernel.define(kernel.lane, lane, INT)
            kernel.define(self.work.row, least(self.first + lane, self.work.rows - 1))
            yield

    @contextmanager
    def _spread(self, axes: Sequence[Axis], condition: Condition) -> Iterator[Size]:
        """Over the lanes and these axes. Neighbouring work-items take neighbouring elements."""
        kernel, count = self.kernel, self.lanes * product(axis.extent for axis in axes)
        slot = self.slot.as_axis(self.group).expr()
        with kernel.loop(Axis("place", count), slot, count, self.group) as place:
            kernel.decode([kernel.lane, *axes], place)
            row = kernel.define(self.work.row, index(self.first + kernel.lane.expr()))
            with kernel.when(all_of(index(row) < self.work.rows, condition)):
                yield place

    def _pointwise(self, phase: Work, condition: Condition) -> None:
        assert isinstance(phase, (Map, Reduction))
        with self._spread(phase.axes, condition):
            if isinstance(phase, Reduction):
                reduce_serially(Emitter(self.kernel), phase)
            else:
                Emitter(self.kernel).run(phase.stores)

    def _copy_state(self, restores: bool) -> None:
        """From global memory to local memory, or back."""
        kernel, row = self.kernel, self.work.row.expr()
        for buffer in self.work.state:
            column = Axis("j", self.work.width(buffer))
            held, kept = kernel.held[buffer], kernel.buffer(buffer, written=True)
            with self._spread([column], True) as place:
                at = row * column.extent + column.expr()
                if restores:
                    held[place] = kept[at]
                else:
                    kept[at] = held[place]

    def _prepare(self, work: Contraction, split: _Split, packed: Buffer) -> _Product:
        kernel, scalar, registers = self.kernel, register_type(work.a.dtype), None
        pitch = -(-int(work.n.extent) // split.width) * split.width
        totals = kernel.reserve("partials", scalar, split.parts * self.lanes * pitch)
        if not split.is_streamed:
            registers = kernel.array("weights", scalar, split.rounds * split.depth)
        found = _Product(work, split, packed, registers, totals, pitch)
        if registers:
            with self._rounds(found) as share, self._lines(found, share) as line:
                registers[share.round * split.depth + line] = self._packed_weight(found, share)
        return found

    @contextmanager
    def _rounds(self, product: _Product) -> Iterator[_Share]:
        kernel, split, columns = self.kernel, product.split, product.split.columns
        # An array stays in registers only if its subscripts become constants.
        unroll: Unroll = "fully" if product.registers else 1
        with kernel.count("round", INT, 0, split.rounds, unroll=unroll) as round_:
            part = kernel.let(self.slot // columns, "part")
            column = kernel.let(self.slot % columns, "column")
            n = kernel.let(round_ * columns + column, "own_n")
            with kernel.when(all_of(part < split.parts, n < product.pitch // split.width)):
                yield _Share(round_, part, column, n)

    @contextmanager
    def _lines(self, product: _Product, share: _Share) -> Iterator[Value]:
        """Along the work-item's part of k."""
        kernel, split, axis = self.kernel, product.split, product.work.k
        unroll: Unroll = "fully" if product.registers else 8
        with kernel.count("line", INT, 0, split.depth, unroll=unroll) as line:
            k = kernel.define(
                axis, share.part * split.depth + line if split.parts > 1 else line, INT
            )
            with kernel.when(split.parts * split.depth == axis.extent or index(k) < axis.extent):
                yield line

    def _packed_weight(self, product: _Product, share: _Share) -> Value:
        k = product.work.k
        at = (share.round * k.extent + k.expr()) * product.split.columns + share.column
        return self.kernel.buffer(product.packed).as_vectors(product.split.width)[at]

    def _contract(self, product: _Product, any_is_active: Condition, is_active: Condition) -> None:
        kernel, (work, split, _, registers, totals, pitch) = self.kernel, product
        scalar = register_type(work.a.dtype)
        tile = Tile(self.lanes, 1, scalar.wide(split.width), "mad")

        def left(lane: int) -> Value:
            value = kernel.variable("input", scalar)
            with self._lane(lane):
                value.set(Emitter(kernel).value(work.a))
            return value

        self._access([work.a], [])
        with kernel.when(any_is_active), self._rounds(product) as share:

            def loads() -> Iterator[Operands]:
                with self._lines(product, share) as line:
                    if registers:
                        weight = registers[share.round * split.depth + line]
                    else:
                        weight = self._packed_weight(product, share)
                    yield Operands(left, lambda _: weight)

            def epilogue(fragment: Fragment) -> None:
                own = totals + share.n * split.width
                fragment.store(lambda lane: own + (share.part * self.lanes + lane) * pitch)

            tiled_product(kernel, tile, loads(), epilogue)
        self._barrier()
        self._order(Map((work.n,), work.stores))
        with self._spread([work.n], is_active):
            place = kernel.lane.expr() * pitch + work.n.expr()
            total = kernel.variable("total", scalar, totals[place])
            for part in range(1, split.parts):
                total += totals[place + part * self.lanes * pitch]
            Emitter(kernel).run(work.stores, total)
