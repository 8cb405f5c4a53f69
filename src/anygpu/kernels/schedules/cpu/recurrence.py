"""The recurrence's CPU schedule. A thread owns some rows for all iterations.

At each iteration it gathers a register tile's height of rows that are not masked, and takes them
through the whole body. Their temporaries stay in the first-level cache, the weights in the second.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Size,
    ceil_div,
    greatest,
    least,
    leaves,
    same,
    substitute,
)
from anygpu.kernels.language import (
    INDEX,
    INT,
    LONG,
    Fragment,
    Operands,
    Pointer,
    Tile,
    Value,
    all_of,
    index,
    minimum,
    not_,
    register_type,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu import map as map_family
from anygpu.kernels.schedules.cpu.lookahead import Lookahead, far_loads, is_far
from anygpu.kernels.schedules.cpu.recurrent_sums import Sums
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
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
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Contraction,
    Load,
    Map,
    Reduction,
    Store,
    Work,
    merge_axes,
    offsets_of,
)

_HEIGHTS = (6, 3)  # of the register tiles
_MOST_ROWS = 48  # for one work-item, so that their state stays in the cache
_WORTH_A_THREAD = 1 << 20  # instructions
_STACK_BYTES = 512 << 10


def keeps(nbytes: int, profile: Profile) -> bool:
    """Whether a core's cache can hold so many weights, which are read again for every few rows."""
    return nbytes <= 2 * profile.local_bytes


def schedule(work: Recurrence, profile: Profile) -> list[Section]:
    return _Writer(work, profile).write()


class _Chosen(NamedTuple):
    """The rows in work, one for each lane."""

    rows: Pointer
    lanes: Value


class _Writer:
    def __init__(self, work: Recurrence, profile: Profile) -> None:
        self.work, self.profile = work, profile
        each = work.effort(1 << 20, 1 << 18) + sum(x.target.count for x in work.sums)
        self.effort = each * work.rows * work.iteration.extent
        self.heights = (1,) if same(work.rows, 1) else _HEIGHTS
        self.kernel = RecurrenceBuilder(work, self.heights[0], "private")
        self.packed: dict[int, Buffer] = {}
        self.far = [x for phase in work.active.phases for x in self._far_accesses(phase)]
        self.lookahead: Lookahead | None = None

    def _far_accesses(self, phase: Work) -> Iterator[tuple[Axis, Buffer, Size]]:
        """The runs that a phase reads from stacks, or writes to them through the cache."""
        assert isinstance(phase, (Map, Reduction, Contraction))
        axes = (phase.n,) if isinstance(phase, Contraction) else phase.axes
        if len(axes) != 1:
            return
        loads = far_loads([x.element for x in phase.stores], axes[0])
        factors = {x for y in self.work.sums for x in (y.left, y.right)}
        written = (x for x in phase.stores if is_far(x.buffer) and x.buffer not in factors)
        accesses: list[Load | Store] = [*loads]
        accesses += [x for x in written if not self.kernel.streams(x.buffer)]
        for x in accesses:
            if self.work.iteration in leaves(x.offset):
                yield axes[0], x.buffer, x.offset

    def _list_next_iteration(self, lookahead: Lookahead, chosen: _Chosen) -> None:
        """The products' tiles fetch what these rows will need."""
        work, kernel, iteration = self.work, self.kernel, self.work.iteration
        later: dict[Atom, Size] = {iteration: least(iteration.expr() + 1, iteration.extent - 1)}
        lines = sum(self.packed[id(x)].count // math.prod(self._vectors(x)) for x in work.products)
        with lookahead.listing(1, index(lines)), self._each_lane(chosen):
            for axis, buffer, offset in {(x[1], str(x[2])): x for x in self.far}.values():
                start = substitute(offset, later | {axis: 0})
                lookahead.add_stretch(kernel.buffer(buffer) + start, axis.extent)

    def _vectors(self, product: Contraction) -> tuple[int, int]:
        """The lanes of a vector, and the vectors in a row of the tile."""
        width = vector_width(self.profile, self.profile.simd_width, product.a.dtype)
        most = self.profile.registers // 8 if len(self.heights) > 1 else 8
        vectors = -(-int(product.n.extent) // width)
        return width, -(-vectors // -(-vectors // most))

    def write(self) -> list[Section]:
        work, kernel, sections = self.work, self.kernel, []
        for product in work.products:
            width, vectors = self._vectors(product)
            self.packed[id(product)], filling = packing(product, width * vectors)
            sections += map_family.schedule(filling, "pack_weights", self.profile)
        if self.far and work.products:
            self.lookahead = Lookahead(kernel, kernel.buffer(self.far[0][1]))
        kernel.hold([*work.active.temporaries, *work.idle.temporaries])
        threads = least(greatest(self.effort // _WORTH_A_THREAD, 1), self.profile.compute_units)
        share = least(ceil_div(work.rows, threads), _MOST_ROWS)
        items = tasks = ceil_div(work.rows, share)
        if work.sums:  # each work-item has totals of its own
            items = least(tasks, 4 * self.profile.compute_units)
        sums = Sums(kernel, work.sums, items, self.profile)
        with kernel.loop(Axis("task", tasks), kernel.item(items), tasks, items) as task:
            first = kernel.define(Axis("first", work.rows), task * share)
            end = kernel.define(Axis("end", work.rows + 1), least(first + share, work.rows))
            with kernel.loop(work.row, first, end):
                self._for_one_row(work.start)
            with kernel.loop(work.iteration, 0, work.iteration.extent):
                for chosen in self._active_rows(first, end):
                    with sums.collecting(chosen.lanes):
                        self._run_phases(chosen)
        sums.add_lines()
        if kernel.reserved_bytes > _STACK_BYTES:
            raise TooLarge
        section = checked(kernel.finish("recurrence", items, self.effort // 2))
        return [*sections, section, *sums.sections()]

    def _run_phases(self, chosen: _Chosen) -> None:
        if self.lookahead:
            self._list_next_iteration(self.lookahead, chosen)
        for phase in self.work.active.phases:
            if isinstance(phase, Contraction):
                self._contract(phase, chosen)
            else:
                with self._each_lane(chosen):
                    self._pointwise(phase)

    def _active_rows(self, first: Size, end: Size) -> Iterator[_Chosen]:
        """A tile's height of them at a time. The masked rows are dealt with on the way."""
        work, kernel, height = self.work, self.kernel, self.heights[0]
        following = kernel.variable("following", INDEX, first)
        with kernel.while_(following < end):
            rows, lanes = kernel.array("chosen", INDEX, height), kernel.variable("lanes", INT, 0)
            with kernel.while_(all_of(following < end, lanes < height)):
                row = kernel.define(work.row, following)
                following += 1
                if work.flag:
                    with kernel.when(not_(Emitter(kernel).value(work.flag))):
                        self._for_one_row(work.idle.phases)
                        kernel.continue_()
                rows[lanes] = row
                lanes += 1
            with kernel.when(lanes.equals(0)):
                kernel.break_()
            yield _Chosen(rows, lanes)

    def _for_one_row(self, phases: Sequence[Work]) -> None:
        self.kernel.define(self.kernel.lane, 0, INT)
        for phase in phases:
            self._pointwise(phase)

    @contextmanager
    def _each_lane(self, chosen: _Chosen) -> Iterator[None]:
        kernel = self.kernel
        with kernel.loop(kernel.lane, 0, chosen.lanes, unroll="rolled", type_=INT) as lane:
            kernel.define(self.work.row, chosen.rows[lane])
            yield

    def _pointwise(self, phase: Work) -> None:
        assert isinstance(phase, (Map, Reduction))
        kernel, operands = self.kernel, [phase.operand] if isinstance(phase, Reduction) else []
        axes, renamed = merge_axes(phase.axes, offsets_of(phase.stores, *operands))

        def run(emitter: Emitter) -> None:
            if isinstance(phase, Reduction):
                reduce_serially(emitter, phase)
            else:
                emitter.run(phase.stores)

        if not axes:
            run(Emitter(kernel, renamed))
            return
        *outer, inner = axes
        # Two vectors at once hide the long chains of an activation function.
        wide = replace(self.profile, simd_width=16)
        width = vector_width(wide, inner.extent, operands[0].dtype if operands else None)
        with kernel.loops(outer):
            for emitter in sweep(kernel, renamed, inner, (0, inner.extent), width):
                run(emitter)

    def _contract(self, product: Contraction, chosen: _Chosen) -> None:
        kernel, dtype, n = self.kernel, product.a.dtype, product.n
        pitch = int(self.packed[id(product)].count // product.k.extent)
        with kernel.scope():
            totals = kernel.reserve("totals", register_type(dtype), kernel.lane.extent * pitch)
            for height, lower in zip(self.heights, [*self.heights[1:], 0], strict=True):
                with kernel.when(all_of(chosen.lanes > lower, chosen.lanes <= height)):
                    self._tiles(product, chosen, height, totals, pitch)
            with self._each_lane(chosen):
                at, width = (
                    kernel.lane.expr() * pitch + n.expr(),
                    vector_width(self.profile, n.extent, dtype),
                )
                for emitter in sweep(kernel, {}, n, (0, n.extent), width):
                    emitter.run(product.stores, kernel.let(totals.load(at, emitter.width)))

    def _tiles(
        self, product: Contraction, chosen: _Chosen, height: int, totals: Pointer, pitch: int
    ) -> None:
        """Surplus lanes repeat the last row. A low tile spans two panels, to keep as many sums."""
        kernel, (width, count), k = self.kernel, self._vectors(product), product.k
        panel = count * int(k.extent)  # vectors
        panels = 2 if height < self.heights[0] and pitch % (2 * width * count) == 0 else 1
        places = [first + v for first in range(0, panels * panel, panel) for v in range(count)]
        tile = Tile(height, len(places), register_type(product.a.dtype, width), "fma")
        lanes = [kernel.let(minimum(row, chosen.lanes - 1), "tile_lane") for row in range(height)]
        rows = [kernel.let(chosen.rows[lane], "tile_row") for lane in lanes]
        packed = kernel.buffer(self.packed[id(product)])
        weights = kernel.pointer("weights", packed.as_vectors(width))

        def left(row: int) -> Value:
            value = kernel.variable("input", tile.type.wide(1))
            with kernel.scope():
                kernel.define(kernel.lane, lanes[row].cast(LONG), LONG)
                kernel.define(self.work.row, rows[row], LONG)
                value.set(Emitter(kernel).value(product.a))
            return value

        def loads() -> Iterator[Operands]:
            with (
                self.lookahead.counting(index(k.extent), 2)
                if self.lookahead
                else kernel.count("line", INDEX, 0, k.extent, unroll=2)
            ) as line:
                kernel.define(k, line.cast(LONG), LONG)
                yield Operands(left, lambda v: weights[places[v]])
                weights.advance(count)

        with kernel.count("column", INT, 0, pitch, width * len(places), "rolled") as column:

            def epilogue(fragment: Fragment) -> None:
                fragment.store(lambda row: totals + row * pitch + column)

            tiled_product(kernel, tile, loads(), epilogue)
            if panels > 1:
                weights.advance((panels - 1) * panel)
