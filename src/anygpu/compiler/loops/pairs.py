"""Let two independent loops of one form share their launches, as a bidirectional layer's do.

An iteration is too little work to keep a GPU busy, so two take hardly longer than one.
"""

from __future__ import annotations

import itertools
from collections.abc import MutableMapping, Sequence
from dataclasses import replace

from anygpu.compiler.fusion.order import Order
from anygpu.ir.symbolic.sizes import same
from anygpu.kernels.kernel import Kernel, Repeat, fit_side_by_side, side_by_side
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section

Listed = Sequence[Section | Repeat]


def pair_loops(sections: MutableMapping[int, Listed], order: Order, profile: Profile) -> None:
    """Each pair of groups becomes one."""
    single = {k for k, listed in sections.items() if any(map(is_loop, listed))}
    for first, second in itertools.combinations(sorted(single), 2) if profile.is_gpu else ():
        is_free = {first, second} <= single and order.are_unrelated(first, second)
        if is_free and (both := _paired(sections[first], sections[second], profile)):
            order.merge(first, second)
            single -= {first, second}
            sections[first] = both
            del sections[second]


def is_loop(x: Section | Repeat) -> bool:
    return isinstance(x, Repeat) or x.span is not None


def _paired(first: Listed, second: Listed, profile: Profile) -> Listed | None:
    """Two recurrence kernels only become neighbours here, and `bundles` joins them."""
    i, j = (next(k for k, x in enumerate(listed) if is_loop(x)) for listed in (first, second))
    a, b = first[i], second[j]
    if isinstance(a, Section) and isinstance(b, Section) and _are_alike(a, b, profile):
        middle: Listed = [a, b]
    elif isinstance(a, Repeat) and isinstance(b, Repeat) and (both := _repeat(a, b, profile)):
        middle = [both]
    else:
        return None
    return [*first[:i], *second[:j], *middle, *first[i + 1 :], *second[j + 1 :]]


def _are_alike(a: Section, b: Section, profile: Profile) -> bool:
    return same(a.items, b.items) and fit_side_by_side([[a], [b]], profile)


def _repeat(a: Repeat, b: Repeat, profile: Profile) -> Repeat | None:
    ours, theirs = (list(map(_cell, x.launches)) for x in (a, b))
    if a.iteration != b.iteration or len(ours) != len(theirs):
        return None
    kernels = []
    for x, y in zip(ours, theirs, strict=True):
        if not (x and y and _are_alike(x, y, profile)):
            return None
        kernels.append(side_by_side([[x], [y]], profile))
    return replace(a, launches=tuple(kernels))


def _cell(launch: Kernel | Repeat) -> Section | None:
    """Other bodies may be large, and their scratch memory would then be needed twice."""
    sections = launch.sections if isinstance(launch, Kernel) else ()
    return sections[0] if [x.title for x in sections] == ["cell"] else None
