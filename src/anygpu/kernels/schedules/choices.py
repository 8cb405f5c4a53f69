"""Which schedule a contraction gets: the default, one that tuning has found, or the plainest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import astuple, replace

from anygpu.ir.sizes import hint
from anygpu.kernels.profile import Choice, Profile
from anygpu.kernels.schedules import reduce
from anygpu.kernels.schedules.cpu import contract as contract_cpu
from anygpu.kernels.schedules.gpu import contract as contract_gpu
from anygpu.kernels.schedules.gpu import tilings
from anygpu.kernels.schedules.gpu.tilings import Tiling
from anygpu.kernels.section import Section, Tunable
from anygpu.kernels.work import Contraction, Element, Reduction


def schedule(work: Contraction, title: str, profile: Profile) -> list[Section]:
    if profile.is_plain:
        term = Element("apply", work.a.dtype, (work.a, work.b), "multiply")
        sums = Reduction((work.batch, work.m, work.n), work.stores, (work.k,), "add", term)
        return reduce.schedule(sums, title, profile)
    steps = with_choice(work, title, profile, ())
    tunable = Tunable(_key(work, steps), work, title)
    if choice := profile.choices.get(tunable.key):
        steps = with_choice(work, title, profile, choice)
    return [replace(steps[0], tunable=tunable), *steps[1:]]


def _key(work: Contraction, steps: Sequence[Section]) -> str:
    """A choice lapses when the default's code changes. Symbolic sizes count to a factor of two."""
    scale = [hint(axis.extent).bit_length() for axis in (work.batch, work.m, work.n, work.k)]
    texts = [(step.body, [buffer.dtype.name for buffer in step.buffers]) for step in steps]
    return hashlib.sha256(repr((scale, texts)).encode()).hexdigest()[:24]


def with_choice(work: Contraction, title: str, profile: Profile, choice: Choice) -> list[Section]:
    """A GPU's choice is a tiling's fields, then the parts of k, or 0 for the default's parts.
    A CPU's is the bytes of cache to block for, and the number of shares. The default is empty."""
    if not profile.is_gpu:
        if choice:
            profile = replace(profile, local_bytes=choice[0], compute_units=choice[1])
        return contract_cpu.schedule(work, title, profile)
    tiling, length = tilings.choose(work, profile)
    if choice:
        tiling, parts = Tiling(*choice[:-1]), choice[-1]
        if parts:
            length = tilings.part_length(work.k.extent, parts) if parts > 1 else None
    return contract_gpu.schedule(work, title, profile, tiling, length)


def reorders(choice: Choice, profile: Profile) -> bool:
    """Whether sums may run in another order than the default's."""
    return bool(choice) and (not profile.is_gpu or choice[-1] > 0)


def candidates(work: Contraction, profile: Profile) -> list[Choice]:
    """The likeliest first. The default is not among them."""
    if not profile.is_gpu:
        cache, cores = profile.local_bytes, profile.compute_units
        return [(cache // 2, cores), (2 * cache, cores), (cache, 2 * cores)]
    default, length = tilings.choose(work, profile)
    usual = 1 if length is None else -(-hint(work.k.extent) // hint(length))
    costs: dict[Choice, float] = {}
    for tiling in tilings.every(work, profile):
        for parts in {usual, *tilings.splits(work, tiling, profile)}:
            if (tiling, parts) != (default, usual):
                choice = (*astuple(tiling), 0 if parts == usual else parts)
                costs[choice] = tilings.cost(work, tiling, parts, profile)
    # The model cannot tell depths apart, so each block shape gets a turn before any has another.
    turns: dict[Choice, int] = {}
    seen: dict[object, int] = {}
    for choice in sorted(costs, key=costs.__getitem__):
        kind = (*choice[2:5], choice[-1] > 0)
        turns[choice] = seen[kind] = seen.get(kind, 0) + 1
    return sorted(turns, key=lambda choice: costs[choice] * 1.1 ** turns[choice])
