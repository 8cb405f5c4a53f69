"""The rows family on a GPU: a team of work-items strides along each row, held in local memory.

Every work-item of a team keeps the row's totals in registers, and meets the same elements in each
phase. So a team that is one wave usually needs no barrier.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, ceil_div, hint, least, same, substitute
from anygpu.kernels.language import (
    INT,
    Pointer,
    Variable,
    all_of,
    functions,
    index,
    register_type,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import best_width, emitter_at, pack_count
from anygpu.kernels.schedules.gpu.teams import Team, join
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.rows import Phase, Rows, RowsBuilder, loads_of, merged
from anygpu.kernels.schedules.shared.totals import accumulate, folded, new_totals
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Element, Load, Reduction, Store, elements_of, heavily_within

_HELD_BYTES = 12 << 10  # more would leave room for few work-groups on a compute unit
_EACH_LANE = 4  # elements of a row, until the row has a whole work-group
_MOST_EACH_LANE = 16  # where that keeps a row within one wave


class _Walk(NamedTuple):
    """How a team goes along the axes of a phase."""

    along: Sequence[Axis]
    renamed: dict[Atom, Size]
    width: int


def schedule(work: Rows, title: str, profile: Profile) -> list[Section]:
    walks = [_walk(work, phase, profile) for phase in work.phases]
    writer = _Writer(work, _lanes(work, max(x.width for x in walks), profile), profile)
    for phase, walk in zip(work.phases, walks, strict=True):
        if isinstance(phase, Reduction):
            writer.reduce(phase, walk)
        elif walk.along:
            with writer.strided(walk, _elements(phase.stores), phase.stores) as emitter:
                emitter.run(phase.stores)
        else:
            writer.once(phase.stores)
    return [writer.kernel.finish(title, writer.items, work.effort, profile.group_size)]


def _walk(work: Rows, phase: Phase, profile: Profile) -> _Walk:
    along, renamed = merged(phase)
    if not along or is_general(work.count * work.longest):  # packs change the order of sums
        return _Walk(along, renamed, 1)
    stores, roots = ((), phase.operands) if isinstance(phase, Reduction) else (phase.stores, ())
    count = work.count * work.longest
    width = best_width(along[-1], count, stores, *roots, renamed=renamed, profile=profile)
    return _Walk(along, renamed, width)


def _room(profile: Profile) -> int:
    return min(_HELD_BYTES, profile.local_bytes // 2)


def _lanes(work: Rows, width: int, profile: Profile) -> int:
    group, wave, longest = profile.group_size, profile.wave, hint(work.longest)
    if is_general(work.longest):
        elements = work.count * work.longest
        if heavily_within(work.longest, 8, elements, False):
            return 4
        return (
            min(max(wave, 32), group)
            if heavily_within(work.longest, 2048, elements, True)
            else group
        )
    lanes = min(1 << ((longest - 1) // max(_EACH_LANE, width)).bit_length(), group)
    held = sum(hint(work.width(x)) * x.dtype.itemsize for x in work.temporaries)
    suits_a_wave = (
        profile.subgroups
        and longest <= _MOST_EACH_LANE * wave
        and held * (group // wave) <= _room(profile)
        and hint(work.count) * wave >= group * profile.compute_units
    )
    return min(lanes, wave) if suits_a_wave else lanes


def _elements(stores: Iterable[Store]) -> list[Element]:
    return [store.element for store in stores]


def _place(access: Load | Store) -> tuple[Buffer, str]:
    return access.buffer, str(access.offset)


class _Use(NamedTuple):
    """Of a buffer. In two uses with the same owner, one work-item meets each element."""

    buffer: Buffer
    is_write: bool
    owner: object


class _Writer:
    def __init__(self, work: Rows, lanes: int, profile: Profile) -> None:
        group = profile.group_size
        self.items = ceil_div(work.count * lanes, group) * group
        self.kernel = kernel = RowsBuilder(work, group // lanes, "local", _room(profile))
        item, slot = kernel.item(self.items), kernel.slot()
        kernel.define(kernel.own, slot // lanes, INT)
        self._lane = kernel.define(Axis("lane", lanes), slot.as_axis(group).expr() % lanes)
        self._team = Team(profile, lanes, index(self._lane), slot)
        # Work-items past the last row only meet the barriers and the shuffles.
        self._is_real = kernel.let(index(item) // lanes < work.count, "is_real")
        row = kernel.define(Axis("row", work.count), least(item // lanes, work.count - 1))
        kernel.decode(work.axes, row)
        self._work = work
        self._uses: list[_Use] = []  # since the last barrier
        self._scalars: dict[tuple[Buffer, str], Variable] = {}  # stored, and known to every lane
        self._partials: dict[DType, list[Pointer]] = {}
        self._busy: set[DType] = set()  # the partials that were read since the last barrier

    def _barrier(self) -> None:
        self.kernel.barrier(orders_global_memory=True)
        self._uses.clear()
        self._busy.clear()

    def _order(self, uses: Sequence[_Use]) -> None:
        """Puts a barrier before these uses if another work-item's may come in their way."""
        if any(
            a.buffer is b.buffer and (a.is_write or b.is_write) and a.owner != b.owner
            for a in self._uses
            for b in uses
        ):
            self._barrier()
        self._uses += uses

    def _loads(self, roots: Sequence[Element]) -> tuple[list[Load], dict[Load, Variable]]:
        """Those that go to memory, and the variables that stand for the others."""
        loads = [x for x in elements_of(roots) if isinstance(x, Load)]
        known = {x: self._scalars[_place(x)] for x in loads if _place(x) in self._scalars}
        return [x for x in loads if x not in known], known

    def _forget(self, stores: Sequence[Store]) -> None:
        written = {store.buffer for store in stores}
        self._scalars = {key: x for key, x in self._scalars.items() if key[0] not in written}

    @contextmanager
    def strided(
        self, walk: _Walk, roots: Sequence[Element], stores: Sequence[Store] = ()
    ) -> Iterator[Emitter]:
        kernel, (along, renamed, width) = self.kernel, walk

        def use(x: Load | Store) -> _Use:
            offset = substitute(x.offset, renamed)
            names: dict[Atom, Size] = {
                axis: Axis(f"along{k}", axis.extent).expr() for k, axis in enumerate(along)
            }
            owner = (str(substitute(offset, names)), *map(str, names.values()), width)
            return _Use(x.buffer, isinstance(x, Store), owner)

        loads, known = self._loads(roots)
        self._order([*map(use, loads), *map(use, stores)])
        places, lanes = Axis("place", pack_count(along, width)), self._team.size
        with (
            kernel.when(self._is_real),
            kernel.loop(places, self._lane, places.extent, lanes) as place,
        ):
            emitter = emitter_at(kernel, along, place, renamed, width)
            for load, value in known.items():
                emitter.provide(load, value)
            yield emitter
        self._forget(stores)

    def reduce(self, phase: Reduction, walk: _Walk) -> None:
        kernel, dtype, arrays = self.kernel, phase.operand.dtype, list[Pointer]()
        totals = new_totals(kernel, phase, walk.width)
        with self.strided(walk, phase.operands) as emitter:
            accumulate(emitter, phase, totals)
        totals = [folded(kernel, phase, total) for total in totals]
        if self._team.needs_arrays:
            if dtype in self._busy:
                self._barrier()
            self._busy.add(dtype)
            arrays, group = self._partials.setdefault(dtype, []), self._team.profile.group_size
            while len(arrays) < len(totals):
                arrays.append(kernel.array("partials", register_type(dtype), group, "local"))
        join(kernel, phase, totals, arrays[: len(totals)], self._team, in_every_lane=True)
        self.once(phase.stores, *totals)

    def once(self, stores: Sequence[Store], *totals: Variable) -> None:
        """For what a row has one of. Every lane computes it, and the first stores it."""
        kernel, (loads, known) = self.kernel, self._loads(_elements(stores))
        self._order([_Use(x.buffer, False, "every lane") for x in loads])
        values = [kernel.variable("of_row", register_type(x.buffer.dtype), 0) for x in stores]
        with kernel.when(self._is_real):
            emitter = Emitter(kernel, totals=totals)
            for load, value in known.items():
                emitter.provide(load, value)
            for value, store in zip(values, stores, strict=True):
                value.set(functions.as_stored(emitter.value(store.element), store.buffer.dtype))
        self._forget(stores)
        self._scalars |= {_place(x): value for x, value in zip(stores, values, strict=True)}
        if kept := [pair for pair in zip(stores, values, strict=True) if self._is_needed(pair[0])]:
            self._order([_Use(x.buffer, True, "first lane") for x, _ in kept])
            with kernel.when(all_of(self._is_real, self._team.lane.equals(0))):
                for store, value in kept:
                    target, offset = kernel.address(store.buffer, store.offset, written=True)
                    target[offset] = functions.to_memory(value, store.buffer.dtype)

    def _is_needed(self, store: Store) -> bool:
        """In memory, as well as in a variable."""
        phases = self._work.phases
        others = [x for phase in phases for x in phase.stores if x is not store]
        loads = [x for phase in phases for x in loads_of(phase) if x.buffer is store.buffer]
        return (
            store.buffer not in self._work.temporaries
            or any(x.buffer is store.buffer for x in others)
            or not all(same(x.offset, store.offset) for x in loads)
        )
