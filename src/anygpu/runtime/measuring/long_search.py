"""Tuning the largest products of saved steps, within a time for the whole search."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence

from anygpu.compiler.program import compile_graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.schedules import choices
from anygpu.kernels.section import Tunable
from anygpu.messages import counted, say
from anygpu.runtime.device import Device
from anygpu.runtime.execution.step_file import SavedStep
from anygpu.runtime.measuring import tuning

_MOST_CANDIDATES = 48


def products_of(device: Device, steps: Sequence[SavedStep]) -> list[tuple[Tunable, Scope]]:
    """Those that are worth tuning, the largest first."""
    hot: dict[str, tuple[Tunable, Scope]] = {}
    for step in steps:
        program = compile_graph(step.graph, device.profile)
        hot |= {x.key: (x, step.scope) for x in tuning.hottest(program)}
    return sorted(hot.values(), key=lambda pair: -tuning.volume(pair[0].work))


def search(
    device: Device,
    products: Sequence[tuple[Tunable, Scope]],
    seconds: int,
    advance: Callable[[float], None],
) -> Iterator[tuple[Tunable, tuning.Outcome | None]]:
    """Each product gets an equal share of the time that is left, and is kept when it is done.

    `advance` hears of the progress, in products. One that had no room has no outcome.
    """
    end = time.monotonic() + seconds
    for number, (tunable, scope) in enumerate(products):
        now, left = time.monotonic(), len(products) - number
        if number and now >= end:
            say(f"the time ran out before {counted(left, 'smaller product')}")
            return
        # Earlier winners go first, so that a shorter search cannot lose them.
        earlier = (tuning.known(device, x).get(tunable.key) for x in (True, False))
        fresh = choices.candidates(tunable.work, device.profile)[:_MOST_CANDIDATES]
        every = list(dict.fromkeys([*filter(None, earlier), *fresh]))
        tried = functools.partial(advance, 1 / max(len(every), 1))
        outcome = tuning.search(device, tunable, scope, every, now + (end - now) / left, tried)
        if outcome is not None:
            tuning.keep(device, tunable, outcome)
        yield tunable, outcome
