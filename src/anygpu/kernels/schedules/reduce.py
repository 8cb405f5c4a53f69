"""The reduce family. A long reduction runs in stages, which keeps sums accurate and cores busy.

There are no atomics: the order of a sum depends only on the sizes and the profile.
"""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.symbolic.positions import ravel, unravel
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Size,
    as_factor,
    ceil_div,
    greatest,
    hint,
    least,
    product,
    substitute,
)
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu import reduce as cpu
from anygpu.kernels.schedules.gpu import reduce as gpu
from anygpu.kernels.schedules.shared.totals import Stage
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Reduction,
    Store,
    Total,
    heavily_within,
    load,
    merge_axes,
    offsets_of,
    roughly_within,
    runs_along,
)


def _whole(work: Reduction) -> Stage:
    offsets = offsets_of(work.stores, *work.operands)
    kept, renamed = merge_axes(work.axes, offsets)
    reduced, renamed_reduced = merge_axes(work.reduced, offsets)
    merged = replace(work, axes=tuple(kept), reduced=tuple(reduced))
    length = product(axis.extent for axis in reduced)
    return Stage(merged, renamed | renamed_reduced, (0, reduced[0].extent), length)


def in_sequence(work: Reduction, title: str, profile: Profile) -> Section:
    """Each total's elements one after the other, on a GPU."""
    return gpu.by_columns(_whole(work), title, profile)


def schedule(work: Reduction, title: str, profile: Profile) -> list[Section]:
    whole = _whole(work)
    merged, renamed, length = whole.work, whole.renamed, whole.length
    kept, reduced = merged.axes, list(merged.reduced)
    by_rows = not kept or (
        runs_along(work.operand, reduced[-1], renamed) > runs_along(work.operand, kept[-1], renamed)
    )
    choose = gpu.choose if profile.is_gpu else cpu.choose
    limit, write = choose(whole, by_rows, profile)
    if hint(length) > 2 * limit:
        is_short = heavily_within(length, 2 * limit, whole.elements, False)
    else:  # however light, a much longer sum needs stages to stay accurate
        is_short = roughly_within(length, 2 * limit)
    if is_short:
        return [write(whole, title, profile)]

    rest = product(axis.extent for axis in reduced[1:])
    if len(reduced) > 2 and hint(rest) > 2 * limit:  # parts of the first axis would be too long
        flat = Axis("r_flat", as_factor(product(axis.extent for axis in reduced[:-1])))
        coordinates = unravel(flat.expr(), tuple(axis.extent for axis in reduced[:-1]))
        places: dict[Atom, Size] = dict(zip(reduced, coordinates, strict=False))
        renamed = {axis: substitute(position, places) for axis, position in renamed.items()}
        reduced, rest = [flat, reduced[-1]], reduced[-1].extent
    chunk = greatest(limit // rest, 1)
    part = Axis("part", as_factor(ceil_div(reduced[0].extent, chunk)))
    partials = [Buffer(whole.dtype, part.extent * whole.outputs) for _ in work.operands]

    def place(axes: tuple[Axis, ...], which: Axis) -> Size:
        order = (*axes, which) if by_rows else (which, *axes)
        return ravel([axis.expr() for axis in order], tuple(axis.extent for axis in order))

    stores = tuple(
        Store(buffer, place(merged.axes, part), Total(whole.dtype, index=k))
        for k, buffer in enumerate(partials)
    )
    start = part.expr() * chunk
    first = replace(
        whole,
        work=replace(merged, axes=(part, *kept), reduced=tuple(reduced), stores=stores),
        renamed=renamed,
        bounds=(start, least(start + chunk, reduced[0].extent)),
        length=chunk * rest,
    )
    parts = Axis("r0", part.extent)
    operand, *others = (load(buffer, place(work.axes, parts)) for buffer in partials)
    second = replace(work, reduced=(parts,), operand=operand, others=tuple(others))
    return [write(first, f"{title}_part", profile), *schedule(second, title, profile)]
