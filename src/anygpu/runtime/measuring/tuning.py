"""Trying other schedules for the largest products on the device, and keeping the winners."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from anygpu.compiler.program import Program
from anygpu.ir.dtypes import FLOATS, HALVES, Array
from anygpu.ir.symbolic.sizes import Scope, hint, varies
from anygpu.kernels.kernel import Kernel, assemble
from anygpu.kernels.profile import Choice
from anygpu.kernels.schedules import choices
from anygpu.kernels.section import Tunable
from anygpu.kernels.work import Buffer, Contraction, Load, elements_of
from anygpu.messages import counted, say
from anygpu.runtime import cache
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError
from anygpu.runtime.execution.standalone import Loaded
from anygpu.runtime.measuring import timing
from anygpu.runtime.selftest.comparison import difference
from anygpu.settings import Log, settings

HOT = 1 << 27  # multiply-adds; in less, a launch takes as long as any gain
_GPU_SECONDS = 5.0  # for each process, unless ANYGPU_TUNE says otherwise
_FEW = 4  # candidates of a brief search
_MARGIN = 0.95  # of the best time so far, which a winner must beat twice
_ROUNDS, _ROUND_SECONDS = 3, 0.004
_MEMORY_SHARE = 8  # one copy of a product's tensors may take this part of the device's memory


@dataclass(frozen=True)
class Outcome:
    in_order: Choice  # the fastest whose results have the default's bits
    fastest: Choice
    speedup: float  # of the fastest over the default
    rejected: int  # candidates that the driver refused, or whose results were wrong


def _file(device: Device) -> str:
    info = device.info
    return f"tuning/{cache.digest(info.platform, info.name, info.driver, device.profile)}"


def _stored(device: Device) -> dict[str, list[list[int]]]:
    return dict(json.loads(cache.read(_file(device)) or b"{}"))


def known(device: Device, may_reorder: bool) -> dict[str, Choice]:
    """By `Tunable.key`. Where the default has won, the choice is empty."""
    return {key: tuple(pair[may_reorder]) for key, pair in _stored(device).items()}


def keep(device: Device, tunable: Tunable, outcome: Outcome) -> None:
    entries = {**_stored(device), tunable.key: [outcome.in_order, outcome.fastest]}
    cache.write(_file(device), json.dumps(entries).encode())


def volume(work: Contraction) -> int:
    return hint(work.batch.extent * work.m.extent * work.n.extent * work.k.extent)


def hottest(program: Program) -> list[Tunable]:
    """Each once, by its share of the work. A kernel that takes an iteration cannot run alone."""
    found: dict[str, Tunable] = {}
    totals = Counter[str]()
    for step in (step for kernel in program.kernels for step in kernel.sections):
        if step.tunable and volume(step.tunable.work) >= HOT and not any(map(varies, step.sizes)):
            found[step.tunable.key] = step.tunable
            totals[step.tunable.key] += volume(step.tunable.work)
    return [found[key] for key, _ in totals.most_common()]


def seconds_allowed(device: Device) -> float:
    """For the brief searches of one process."""
    chosen = settings().tune_seconds
    return _GPU_SECONDS * device.info.is_gpu if chosen is None else chosen


def ran_out_of_time(device: Device, program: Program) -> bool:
    """Whether the next process would go on tuning this program."""
    if not 0 < seconds_allowed(device) <= device.tuning_seconds:
        return False
    return not {x.key for x in hottest(program)} <= _stored(device).keys()


def tune_briefly(device: Device, program: Program, scope: Scope) -> bool:
    """Whether any default lost. What the time does not reach is left for the next process."""
    budget = seconds_allowed(device)
    if device.tuning_seconds >= budget or not (hot := hottest(program)):
        return False
    start, done, outcomes = time.monotonic(), _stored(device), []
    deadline = start + budget - device.tuning_seconds
    for tunable in (x for x in hot if x.key not in done):
        if time.monotonic() >= deadline:
            break
        device.builder.wait()  # a build would disturb the timing
        every = choices.candidates(tunable.work, device.profile)
        few = [x for x in every if not choices.reorders(x, device.profile)][:_FEW]
        if few and (outcome := search(device, tunable, scope, few, deadline)):
            keep(device, tunable, outcome)
            outcomes.append(outcome)
    seconds = time.monotonic() - start
    device.tuning_seconds += seconds
    if outcomes:
        say(f"tuned {counted(len(outcomes), 'product')} in {seconds:.1f} s", Log.BUILDS)
    return any(x.in_order for x in outcomes)


def search(
    device: Device,
    tunable: Tunable,
    scope: Scope,
    candidates: Sequence[Choice],
    deadline: float,
    advance: Callable[[], object] = lambda: None,
) -> Outcome | None:
    """None if the product cannot be tried. One candidate runs even after the deadline."""
    work, profile = tunable.work, device.profile
    buffers = _buffers(work)
    if sum(hint(x.nbytes) for x in buffers) > device.info.memory // _MEMORY_SHARE:
        return None

    def kernels(choice: Choice) -> list[Kernel]:
        steps = choices.with_choice(work, tunable.title, profile, choice)
        return [assemble([step], profile) for step in steps]

    data, usual = _samples(buffers, hint(work.k.extent)), kernels(())
    ratios: dict[Choice, float] = {(): 1}
    rejected = 0
    with suppress(MemoryError, BuildError), timing.loaded_kernels(device, usual, data, scope) as a:
        a.launch()
        expected = a.results()
        for number, choice in enumerate(candidates):
            if number and time.monotonic() >= deadline:
                break
            advance()
            reorders, others = choices.reorders(choice, profile), kernels(choice)
            if not profile.is_gpu and _titles(others) != _titles(usual):
                continue  # another method, whose speed may depend on data that is not like ours
            rivals = [x for x in ratios if reorders or not choices.reorders(x, profile)]
            try:
                with timing.loaded_kernels(device, others, data, scope) as b:
                    b.launch()
                    if not _agree(b.results(), expected, reorders):
                        rejected += 1
                    elif ratio := _if_faster(b, a, min(ratios[x] for x in rivals)):
                        ratios[choice] = ratio
            except BuildError:
                rejected += 1
        order = sorted(ratios, key=ratios.__getitem__)
        in_order = next(x for x in order if not choices.reorders(x, profile))
        return Outcome(in_order, order[0], 1 / ratios[order[0]], rejected)
    return None


def _titles(kernels: Iterable[Kernel]) -> list[str]:
    return [step.title for kernel in kernels for step in kernel.sections]


def _buffers(work: Contraction) -> list[Buffer]:
    elements = elements_of(
        [work.a, work.b, *work.sampled, *(store.element for store in work.stores)]
    )
    read = [x.buffer for x in elements if isinstance(x, Load)]
    return list(dict.fromkeys([*read, *(store.buffer for store in work.stores)]))


def _samples(buffers: Iterable[Buffer], k: int) -> Mapping[Buffer, Array]:
    """Positive, with sums near 1, so that no root is NaN and no activation hides a difference."""
    random, data = np.random.default_rng(0), {}
    for buffer in buffers:
        block = random.random(65521) * (2 / k**0.5 if buffer.dtype in FLOATS else 2)
        typed = (block if buffer.dtype in FLOATS else block.astype(int)).astype(buffer.dtype)
        data[buffer] = np.resize(typed, hint(buffer.count))
    return data


def _agree(actual: Sequence[Array], expected: Sequence[Array], reorders: bool) -> bool:
    return all(
        np.array_equal(x.view(np.uint8), y.view(np.uint8))
        or (reorders and not difference(x, y, 2**-6 if y.dtype in HALVES else 1e-4))
        for x, y in zip(actual, expected, strict=True)
    )


def _if_faster(candidate: Loaded, default: Loaded, best: float) -> float | None:
    """Its time as a share of the default's. They take turns, since a card's clock drifts."""
    worst = 0.0
    for _ in range(2):
        ours, theirs = (
            timing.best_seconds(x.launch, x.device.finish, _ROUNDS, _ROUND_SECONDS)
            for x in (candidate, default)
        )
        if (worst := max(worst, ours / theirs)) > _MARGIN * best:
            return None
    return worst
