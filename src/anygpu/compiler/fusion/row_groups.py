"""Join a reduction along rows with the neighbouring groups that keep those rows apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.compiler.fusion.fuse import Fusion
from anygpu.compiler.fusion.generate import phase_of
from anygpu.compiler.fusion.inline import Memory
from anygpu.compiler.fusion.stages import FAMILIES
from anygpu.ir.graph import DEVIATIONS, Node, Op, ReduceNode
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Shape, Size, hint, leaves, same
from anygpu.kernels.schedules.shared.rows import Phase, Rows, length_of, loads_of, row_number
from anygpu.kernels.work import Buffer, Reduction, loops_of, runs_along

SMALLEST = 1 << 12  # elements; less work than this shares a launch with its neighbours anyway
_LONGEST_ROW = 1 << 15  # beyond this, a sum needs stages to stay accurate
_MOST_PHASES = 12
_MOST_BUFFERS = 32


@dataclass(frozen=True)
class RowGroup:
    numbers: tuple[int, ...]  # of the groups, in order
    work: Rows


def join_rows(fusion: Fusion, memory: Memory) -> dict[int, RowGroup]:
    """The fusion's order is updated: each result's number stands for all its groups."""
    found: dict[int, RowGroup] = {}
    taken: set[int] = set()
    for number, members in fusion.groups.items():
        if number not in taken and (shape := _rows_of(members[0])):
            home, phases = _grow(number, shape, fusion, memory, taken)
            if len(phases) > 1:
                taken.update(phases)
                inside = dict.fromkeys(x for k in phases for x in fusion.groups[k])
                own = (x for x in inside if x in fusion.scratch)
                held = [fusion.buffers[x] for x in own if inside.keys() >= {*fusion.scratch[x]}]
                work = Rows(shape, tuple(phases.values()), tuple(held))
                found[home] = RowGroup(tuple(phases), work)
    return found


def _rows_of(head: Node) -> Shape | None:
    if not isinstance(head, ReduceNode):
        return None
    if hint(size := head.operands[0].size) < SMALLEST and not is_general(size):
        return None
    over, rank = head.axes, head.operands[0].rank
    is_trailing = sorted(over) == list(range(rank - len(over), rank))
    return tuple(x for x in head.shape if not same(x, 1)) if is_trailing else None


def _grow(
    home: int, shape: Shape, fusion: Fusion, memory: Memory, taken: set[int]
) -> tuple[int, dict[int, Phase]]:
    order, known = fusion.order, dict[int, Phase | None]()

    def phase(number: int) -> Phase | None:
        if number not in known:
            known[number] = (
                None if number in taken else _phase(fusion.groups[number], memory, shape)
            )
        return known[number]

    if not (seed := phase(home)):
        return home, {}
    phases = {home: seed}
    while len(phases) < _MOST_PHASES:
        earlier = [(x, home) for x in order.before[home]]
        for first, second in (*((home, x) for x in sorted(order.after[home])), *earlier):
            other = first + second - home
            if order.is_only_path(first, second) and (new := phase(other)):
                joined = {**phases, other: new} if first == home else {other: new, **phases}
                if _keeps_rows_apart(Rows(shape, tuple(joined.values()))):
                    order.merge(first, second)
                    home, phases = first, joined
                    break
        else:
            break
    return home, phases


def _phase(members: Sequence[Node], memory: Memory, shape: Shape) -> Phase | None:
    if members[0].op in FAMILIES and members[0].op is not Op.REDUCE:
        return None
    if any(isinstance(x, ReduceNode) and x.function in DEVIATIONS for x in members):
        return None
    phase = phase_of(members, memory, shape)
    if phase is None or hint(length := length_of(phase)) > _LONGEST_ROW:
        return None
    if isinstance(phase, Reduction) and (
        phase.axes or runs_along(phase.operand, phase.reduced[-1]) < 0
    ):
        return None
    return phase if length <= 4 * _LONGEST_ROW else None


def _keeps_rows_apart(work: Rows) -> bool:
    """Whether a row reaches only its own part of each buffer that passes between phases."""
    offsets: dict[Buffer, list[Size]] = {}
    users: dict[Buffer, set[int]] = {}
    for k, phase in enumerate(work.phases):
        loads = [(x.buffer, x.offset) for x in loads_of(phase)]
        for buffer, offset in (*loads, *((x.buffer, x.offset) for x in phase.stores)):
            offsets.setdefault(buffer, []).append(offset)
            users.setdefault(buffer, set()).add(k)
    shared = {x.buffer for phase in work.phases for x in phase.stores if len(users[x.buffer]) > 1}
    row, outer = row_number(work.shape), {*loops_of(axes(work.shape, "row"))}
    return len(offsets) <= _MOST_BUFFERS and all(
        outer.isdisjoint(leaves(offset - row * work.width(buffer)))
        for buffer in shared
        for offset in offsets[buffer]
    )
