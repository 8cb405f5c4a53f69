"""Which schedule a contraction gets: the default, one that tuning has found, or the plainest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.positions import ravel
from anygpu.ir.symbolic.sizes import Axis, Size, as_factor, ceil_div, hint, product
from anygpu.kernels.profile import Choice, Profile
from anygpu.kernels.schedules import columns, reduce
from anygpu.kernels.schedules.cpu import contract as contract_cpu
from anygpu.kernels.schedules.cpu import few_rows
from anygpu.kernels.schedules.gpu import contract as contract_gpu
from anygpu.kernels.schedules.gpu import tilings
from anygpu.kernels.schedules.gpu.row_order import RowOrder
from anygpu.kernels.section import Section, Tunable
from anygpu.kernels.work import (
    Apply,
    Buffer,
    ColumnSums,
    Constant,
    Contraction,
    Element,
    Reduction,
    Store,
    Total,
    elements_of,
    load,
)


def schedule(work: Contraction, title: str, profile: Profile) -> list[Section]:
    if profile.is_plain:
        term = Apply(work.a.dtype, (work.a, work.b), function="multiply")
        sums = Reduction((work.batch, work.m, work.n), work.stores, (work.k,), "add", term)
        return _finished(sums, work, title, profile)
    if is_general(work.volume):
        return with_choice(_without_negative_zeros(work), title, profile, ())
    sections = with_choice(work, title, profile, ())
    # Tuning times all rows, since its made-up inputs are no mask.
    tunable = Tunable(_key(work, sections), replace(work, is_wanted=None), title)
    if choice := profile.choices.get(tunable.key):
        sections = with_choice(work, title, profile, choice)
    main = sections[1 if profile.is_gpu and RowOrder.of(work) else 0]
    return [replace(x, tunable=tunable) if x is main else x for x in sections]


def _without_negative_zeros(work: Contraction) -> Contraction:
    """A sum that underflows keeps its sign only until a zero is added, and some schedules add zeros
    that others leave out."""
    new: dict[Element, Element] = {}
    for x in elements_of(store.element for store in work.stores):
        if isinstance(x, Total):
            new[x] = Apply(x.dtype, (x, Constant(x.dtype, number=0)), function="add")
        elif any(operand in new for operand in x.operands):
            new[x] = replace(x, operands=tuple(new.get(y, y) for y in x.operands))
    stores = (replace(x, element=new.get(x.element, x.element)) for x in work.stores)
    return replace(work, stores=tuple(stores))


def _key(work: Contraction, sections: Sequence[Section]) -> str:
    """A choice lapses when the default's code changes. Symbolic sizes count to a factor of two."""
    scale = [hint(axis.extent).bit_length() for axis in (work.batch, work.m, work.n, work.k)]
    texts = [
        (section.body, [buffer.dtype.name for buffer in section.buffers]) for section in sections
    ]
    return hashlib.sha256(repr((scale, texts)).encode()).hexdigest()[:24]


def with_choice(work: Contraction, title: str, profile: Profile, choice: Choice) -> list[Section]:
    """A GPU's choice is a tiling's shape, then the parts of k, or 0 for the default's parts.
    A CPU's is the bytes of cache to block for, and the number of shares. The default is empty."""
    if not profile.is_gpu:
        if choice:
            profile = replace(profile, local_bytes=choice[0], compute_units=choice[1])
        if few_rows.takes(work, profile):
            return [few_rows.schedule(work, title, profile)]
        if (length := contract_cpu.part_length(work, profile)) is None:
            return contract_cpu.schedule(work, title, profile)
        split, part, finish = _in_parts(work, length)
        first = contract_cpu.schedule_parts(split, part, length, f"{title}_part", profile)
        return [first, *_finished(finish, work, title, profile)]
    tiling, length = tilings.choose(work, profile)
    if choice:
        tiling, parts = tiling.reshaped(choice[:-1]), choice[-1]
        if parts:
            length = tilings.part_length(work.k.extent, parts) if parts > 1 else None
    if length is None and work.sample and tiling.columns > tiling.group:
        length = work.k.extent  # the epilogue needs a work-item for each column's sums
    order = RowOrder.of(work)
    before = [order.section(profile)] if order else []
    if length is None:
        whole = contract_gpu.schedule(work, tiling, Axis("part", 1), work.k.extent, title, order)
        return [*before, whole]
    split, part, finish = _in_parts(work, length)
    first = contract_gpu.schedule(split, tiling, part, length, f"{title}_part", order)
    return [*before, first, *_finished(finish, work, title, profile)]


def _finished(finish: Reduction, work: Contraction, title: str, profile: Profile) -> list[Section]:
    if work.sample:
        return [columns.in_parts(ColumnSums(finish, (work.sample,)), title, profile)]
    if profile.is_gpu and not profile.is_plain and is_general(work.volume):
        return [reduce.in_sequence(finish, title, profile)]
    return reduce.schedule(finish, title, profile)


def _in_parts(work: Contraction, length: Size) -> tuple[Contraction, Axis, Reduction]:
    """For a result too small to give every compute unit work: a contraction that sums each part
    of k, the parts' axis, and the reduction that adds them and runs the stores."""
    part = Axis("part", as_factor(ceil_div(work.k.extent, length)))
    kept, parts = (work.batch, work.m, work.n), Axis("r0", part.extent)
    shape = (part.extent, *(axis.extent for axis in kept))
    partials = Buffer(work.a.dtype, product(shape))
    place, again = (ravel([x.expr() for x in (first, *kept)], shape) for first in (part, parts))
    split = replace(work, stores=(Store(partials, place, Total(partials.dtype)),), sample=None)
    return split, part, Reduction(kept, work.stores, (parts,), "add", load(partials, again))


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
                # The order of column sums follows the tile.
                is_alike = not work.sample or tiling.shape[:4] == default.shape[:4]
                choice = (*tiling.shape, 0 if parts == usual and is_alike else parts)
                costs[choice] = tilings.cost(work, tiling, parts, profile)
    # The model cannot tell depths apart, so each block shape is tried before any comes again.
    ranks: dict[Choice, int] = {}
    seen: dict[object, int] = {}
    for choice in sorted(costs, key=costs.__getitem__):
        kind = (*choice[2:5], choice[-1] > 0)
        ranks[choice] = seen[kind] = seen.get(kind, 0) + 1
    return sorted(ranks, key=lambda choice: costs[choice] * 1.1 ** ranks[choice])
