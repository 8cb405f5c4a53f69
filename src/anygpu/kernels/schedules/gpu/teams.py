"""Teams: the work-items of a group that share a total, and how they combine their parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.kernels.language import INT, Builder, Pointer, Value, Variable
from anygpu.kernels.language.subgroups import Wave
from anygpu.kernels.language.values import number
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.totals import combined
from anygpu.kernels.work import Reduction


@dataclass(frozen=True)
class Team:
    profile: Profile
    size: int
    lane: Value  # this work-item's number among them
    slot: Value  # and in its group
    apart: int = 1  # slots from one to the next; those between have the neighbouring totals

    @property
    def in_one_wave(self) -> int:
        """How many of them can shuffle with each other."""
        return min(max(self.profile.wave // self.apart, 1), self.size)

    @property
    def needs_arrays(self) -> bool:
        return self.in_one_wave < self.size


def join(
    kernel: Builder,
    work: Reduction,
    totals: Sequence[Variable],
    arrays: Sequence[Pointer],
    team: Team,
    in_every_lane: bool = False,
) -> None:
    """Leaves a team's totals in its lane 0. If it needs arrays, each has a place for each slot."""
    if team.in_one_wave > 1:
        _join_by_shuffles(kernel, work, totals, team, in_every_lane and not team.needs_arrays)
    if not team.needs_arrays:
        return
    pairs = list(zip(arrays, totals, strict=True))
    for array, total in pairs:
        array[team.slot] = total
    if not team.profile.subgroups:
        _join_in_a_tree(kernel, work, pairs, team)
        if not in_every_lane:
            return
    kernel.barrier()
    with kernel.when(in_every_lane or team.lane.equals(0)):
        first = kernel.let(team.slot - team.lane * team.apart, "first")
        for array, total in pairs:
            total.set(array[first])
        if team.profile.subgroups:
            with kernel.count("other", INT, team.in_one_wave, team.size, team.in_one_wave) as other:
                for array, total in pairs:
                    total.set(combined(work, total, kernel.let(array[first + other * team.apart])))


def _join_by_shuffles(
    kernel: Builder, work: Reduction, totals: Sequence[Variable], team: Team, in_every_lane: bool
) -> None:
    wave = Wave(kernel, team.profile.wave)
    with kernel.count("step", INT, 0, team.in_one_wave.bit_length() - 1) as step:
        partner = kernel.let(wave.lane ^ (number(team.apart, INT) << step), "partner")
        for total in totals:
            total.set(combined(work, total, wave.shuffle(total, partner)))
    # Every lane now has a total, but which of 0 and -0 is the extreme depends on the order.
    if in_every_lane and work.function in ("minimum", "maximum") and totals[0].type.is_float:
        for total in totals:
            total.set(wave.shuffle(total, wave.lane & ~((team.size - 1) * team.apart)))


def _join_in_a_tree(
    kernel: Builder, work: Reduction, pairs: Sequence[tuple[Pointer, Variable]], team: Team
) -> None:
    reach = kernel.variable("reach", INT, team.size // 2)
    with kernel.while_(reach > 0):
        kernel.barrier()
        for array, total in pairs:
            with kernel.when(team.lane < reach):
                total.set(combined(work, total, array[team.slot + reach * team.apart]))
                array[team.slot] = total
        reach //= 2
