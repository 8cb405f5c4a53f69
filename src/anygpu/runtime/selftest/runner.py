"""Running the probe's short test, and the checks of the table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from anygpu.ir import compose, evaluate
from anygpu.ir.dtypes import FLOAT32, FLOAT64
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.execution.standalone import run
from anygpu.runtime.selftest.checks import Check
from anygpu.runtime.selftest.comparison import difference


def self_test(device: Device) -> None:
    a = compose.parameter("a", (37, 70), FLOAT32)
    b = compose.parameter("b", (70, 45), FLOAT32)
    product = compose.matmul(a, b)
    results = (product, compose.exp(a), product.max(axis=1), b.sum())
    graph = Graph((a.node, b.node), tuple(x.node for x in results))
    random = np.random.default_rng(0)
    arrays = [random.random([int(n) for n in x.shape], np.float32) for x in (a, b)]
    for actual, expected in zip(
        run(device, graph, arrays), evaluate.run(graph, arrays), strict=True
    ):
        if not np.allclose(actual, expected, rtol=1e-4):
            raise DeviceError("it computed a wrong result")


@dataclass(frozen=True)
class Outcome:
    family: str
    name: str
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""


def perform(check: Check, device: Device) -> Outcome:
    if not device.profile.fp64 and any(x.dtype == FLOAT64 for x in check.inputs):
        return Outcome(check.family, check.name, "skipped", "there is no float64")
    arrays, scope = check.arrays(), Scope()
    expected = evaluate.run(check.graph(), arrays)
    try:
        pairs = zip(run(device, check.graph(scope), arrays, scope), expected, strict=True)
        faults = [fault for pair in pairs if (fault := difference(*pair, check.tolerance))]
    except Exception as error:  # whatever a driver does, the other checks still have their say
        faults = [" ".join(f"{type(error).__name__}: {error}".split())[:400]]
    return Outcome(check.family, check.name, "failed" if faults else "passed", "; ".join(faults))
