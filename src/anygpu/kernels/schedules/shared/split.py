"""Splitting a contraction's k, where the result is too small to give every compute unit work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from anygpu.ir.positions import ravel
from anygpu.ir.sizes import Axis, Size, as_factor, ceil_div, product
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import reduce
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, Element, Reduction, Store, load


def in_parts(
    work: Contraction,
    length: Size,
    multiply: Callable[[Contraction, Axis], Section],
    title: str,
    profile: Profile,
) -> list[Section]:
    """`multiply` sums each part of this length. A reduction adds the parts and runs the stores."""
    part = Axis("part", as_factor(ceil_div(work.k.extent, length)))
    kept, parts = (work.batch, work.m, work.n), Axis("r0", part.extent)
    shape = (part.extent, *(axis.extent for axis in kept))
    partials = Buffer(work.a.dtype, product(shape))
    place, again = (ravel([x.expr() for x in (first, *kept)], shape) for first in (part, parts))
    split = replace(work, stores=(Store(partials, place, Element("total", partials.dtype)),))
    finish = Reduction(kept, work.stores, (parts,), "add", load(partials, again))
    return [multiply(split, part), *reduce.schedule(finish, title, profile)]
