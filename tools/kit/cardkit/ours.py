"""The parts that run anygpu."""

from __future__ import annotations

import functools
import time
from dataclasses import asdict

import numpy as np

from anygpu.analysis import steps as saved_steps
from anygpu.analysis.cases.case import Case
from anygpu.cli import summary
from anygpu.ir.symbolic.sizes import Scope
from anygpu.runtime.device import Device
from anygpu.runtime.devices import discovery
from anygpu.runtime.execution import step_file
from anygpu.runtime.measuring import peaks
from anygpu.runtime.selftest.checks import CHECKS, Check
from anygpu.runtime.selftest.runner import perform
from anygpu.settings import settings
from cardkit import kernels as shared
from cardkit import steps
from cardkit.manifest import PRECISIONS, ROOT, Manifest, Step
from cardkit.report import item_name
from cardkit.supervisor import Result
from cardkit.worker import Items


def _open() -> Device:
    """Without a GPU the commands would take the CPU device, which the kit does only if told to."""
    discovery.select(discovery.survey(), settings().visible_devices)
    return summary.open_device()


def device() -> Items:
    opened = _open()
    facts = summary.facts(opened) | {"numpy": np.__version__, "info": asdict(opened.info)}
    return {
        "facts": lambda: {"status": "passed", **facts},
        "peaks": lambda: {"status": "passed", **asdict(peaks.measure(opened, 3))},
    }


def selftest() -> Items:
    opened, checks = _open(), CHECKS
    if Manifest.read().is_small:
        checks = tuple({x.family: x for x in CHECKS if x.is_small}.values())

    def run(check: Check) -> Result:
        outcome = perform(check, opened)
        return {"status": outcome.status, "reason": outcome.reason}

    return {check.title: functools.partial(run, check) for check in checks}


def kernels() -> Items:
    opened, manifest = _open(), Manifest.read()

    def run(case: Case, precision: str) -> Result:
        arrays, dtype = case.arrays(), np.dtype(precision)
        step = step_file.SavedStep(case.graph(dtype), Scope(), ())
        _renew(opened)
        with saved_steps.loaded(opened, step, [x.astype(dtype) for x in arrays], True) as ready:
            ready.launch()
            if fault := shared.fault_in(ready.results(), case, arrays, precision):
                return {"status": "failed", "reason": fault}
            times = shared.timed(ready.launch, opened.finish, manifest)
        return times | {"flop": case.flop, "plainer_schedules": sorted(opened.retreats)}

    return {
        item_name(case.name, precision): functools.partial(run, case, precision)
        for precision in PRECISIONS
        for case in shared.chosen(manifest)
    }


def _renew(opened: Device) -> None:
    """Each item gets the time for tuning that a script's process has, and a clean record."""
    opened.tuning_seconds = 0
    opened.retreats.clear()


def training_steps() -> Items:
    opened, manifest = _open(), Manifest.read()
    return {
        item_name(x.title, x.precision): functools.partial(_train, opened, manifest, x)
        for x in manifest.steps
    }


def _train(opened: Device, manifest: Manifest, wanted: Step) -> Result:
    step = step_file.read(ROOT / wanted.file)
    arrays, start = step.arrays(), time.monotonic()
    _renew(opened)
    with saved_steps.loaded(opened, step, arrays, may_tune=True) as ready:
        before = opened.launches
        ready.launch()
        opened.finish()
        facts: Result = {"first_step": time.monotonic() - start}
        facts |= {"launches": opened.launches - before, "reserved": opened.reserved}
        facts |= {"plainer_schedules": sorted(opened.retreats)}
        norms = steps.norms(step.graph, arrays, ready.results())
        times = shared.timed(ready.launch, opened.finish, manifest)
        is_finite = np.isfinite(steps.norms(step.graph, arrays, ready.results())).all()
    fault = "" if is_finite else "training reached an infinity or a NaN"
    if steps.digest(arrays) == wanted.inputs_digest:
        facts |= {"deviation": steps.deviation(norms, wanted.norms), "norms": norms}
        fault = steps.fault_in(norms, wanted.norms, wanted.precision) or fault
    else:
        facts["unchecked"] = "this NumPy draws other inputs than the builder's"
    # The rounds stay in the JSON: a borrowed card may be gone by the time the fault is understood.
    return facts | (
        {"status": "failed", "reason": fault, "rounds": times["rounds"]} if fault else times
    )
