"""Put the steps in order, and run neighbours that are small in a single launch.

A launch costs several microseconds on any device, which is more than such a step's own work.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

from anygpu.compiler.order import Order
from anygpu.kernels.kernel import ARGUMENT_BYTES, Launches, Repeat, argument_bytes, assemble
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import looks_within

_LONGEST_CHAIN = 48  # steps; build time grows faster than a kernel's length
_SLACK = 16  # a chained step stays chained until it has grown by this factor


def chains(
    steps: Mapping[int, Sequence[Section | Repeat]], order: Order, profile: Profile
) -> Launches:
    # A GPU runs a chain on one compute unit, and a CPU on one core.
    limit = 128 * profile.group_size if profile.is_gpu else 1 << 20

    def is_small(step: Section | Repeat) -> bool:
        return isinstance(step, Section) and not step.group and looks_within(step.effort, limit)

    def joins(chain: list[Section], step: Section) -> bool:
        return (
            len(chain) < _LONGEST_CHAIN
            and all(is_small(x) and x.effort <= limit * _SLACK for x in (chain[-1], step))
            and argument_bytes([*chain, step]) <= ARGUMENT_BYTES
        )

    found: list[list[Section] | Repeat] = []
    small = {group: all(map(is_small, listed)) for group, listed in steps.items()}
    for group in sequence(order, small):
        for step in steps[group]:
            if isinstance(step, Repeat):
                found.append(step)
            elif found and isinstance(found[-1], list) and joins(found[-1], step):
                found[-1].append(step)
            else:
                found.append([step])
    return tuple(x if isinstance(x, Repeat) else assemble(x, profile) for x in found)


def sequence(order: Order, small: Mapping[int, bool]) -> Iterator[int]:
    """Small groups as soon as they can run, and the others in an order that frees memory early."""
    waiting = {group: len(earlier) for group, earlier in order.before.items()}
    keys = {group: (not small.get(group), rank, group) for group, rank in order.ranks().items()}
    ready = sorted(keys[group] for group, count in waiting.items() if not count)
    while ready:
        *_, group = heapq.heappop(ready)
        yield group
        for later in order.after[group]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, keys[later])
