"""Put the sections in order, and run neighbours that are small in a single launch.

A launch costs several microseconds on any device, which is more than such a section's own work.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

from anygpu.compiler.bundles import bundles, may_be_bundled
from anygpu.compiler.fusion.order import Order
from anygpu.ir.symbolic.expected import assumes
from anygpu.kernels.kernel import ARGUMENT_BYTES, Launches, Repeat, argument_bytes, side_by_side
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import looks_within

_LONGEST_CHAIN = 48  # sections; build time grows faster than a kernel's length
_SLACK = 16  # a chained section stays chained until it has grown by this factor


def _limit(profile: Profile) -> int:
    """A GPU runs a chain on one compute unit, and a CPU on one core."""
    return 128 * profile.group_size if profile.is_gpu else 1 << 20


def _may_be_chained(section: Section, limit: int) -> bool:
    return not section.group and looks_within(section.effort, limit)


def runs_alone(section: Section, profile: Profile) -> bool:
    """Whether it will be a kernel of its own, whatever its neighbours are."""
    return not _may_be_chained(section, _limit(profile)) and not may_be_bundled(section, profile)


def chains(
    sections: Mapping[int, Sequence[Section | Repeat]], order: Order, profile: Profile
) -> Launches:
    limit = _limit(profile)

    def is_small(section: Section | Repeat) -> bool:
        return isinstance(section, Section) and _may_be_chained(section, limit)

    def urgency(listed: Sequence[Section | Repeat]) -> int:
        """A small reduction, such as a check on an input, goes before the chain it would cut."""
        if all(map(is_small, listed)):
            return 1
        return 2 * all(isinstance(x, Section) and looks_within(x.effort, limit) for x in listed)

    def joins(chain: list[Section], section: Section) -> bool:
        return (
            len(chain) < _LONGEST_CHAIN
            and all(
                is_small(x) and assumes(limit * _SLACK - x.effort) for x in (chain[-1], section)
            )
            and argument_bytes([*chain, section]) <= ARGUMENT_BYTES
        )

    found: list[list[Section] | Repeat] = []
    for group in sequence(order, {group: urgency(listed) for group, listed in sections.items()}):
        for section in sections[group]:
            if isinstance(section, Repeat):
                found.append(section)
            elif found and isinstance(found[-1], list) and joins(found[-1], section):
                found[-1].append(section)
            else:
                found.append([section])
    merged = bundles(found, profile)
    return tuple(x if isinstance(x, Repeat) else side_by_side(x, profile) for x in merged)


def sequence(order: Order, urgency: Mapping[int, int]) -> Iterator[int]:
    """Urgent groups as soon as they can run, and the others in an order that frees memory early."""
    waiting = {group: len(earlier) for group, earlier in order.before.items()}
    ranks = order.ranks({group for group, urgent in urgency.items() if urgent})
    keys = {group: (-urgency.get(group, 0), rank, group) for group, rank in ranks.items()}
    ready = sorted(keys[group] for group, count in waiting.items() if not count)
    while ready:
        *_, group = heapq.heappop(ready)
        yield group
        for later in order.after[group]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, keys[later])
