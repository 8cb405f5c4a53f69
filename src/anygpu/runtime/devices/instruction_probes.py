"""Finding out which special instructions work on a card, in children that may crash or hang."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import TypeAlias

from anygpu.runtime.devices.children import marked, run_python, tell
from anygpu.runtime.devices.info import DeviceInfo, profile_for

SECONDS = 30
_PROGRAM = "from anygpu.runtime.devices.instruction_probes import main; main(*sys.argv[1:])"
_PROBING, _PROBED = "anygpu-probing ", "anygpu-probed "

Faults: TypeAlias = dict[str, str]  # by instruction, in the order tried; empty for one that passed


def probe(info: DeviceInfo) -> Faults:
    """When a child dies on an instruction, another goes on without it. Raises `OSError` if one
    cannot get as far as an instruction, since that says nothing about any."""
    faults: Faults = {}
    while True:
        child = run_python(_PROGRAM, json.dumps(asdict(info)), json.dumps(faults), seconds=SECONDS)
        probed = dict(marked(child.output, _PROBED))
        faults |= probed
        if child.status == 0:
            return faults
        if not (begun := marked(child.output, _PROBING)):
            raise OSError(f"its driver {child.problem(SECONDS)}")
        if child.status is None and probed and begun[-1] not in probed:
            continue  # those before it may have used the time
        faults[begun[-1]] = f"its driver {child.problem(SECONDS)}"


def with_results(info: DeviceInfo, faults: Faults) -> DeviceInfo:
    passed = " ".join(name for name, fault in faults.items() if not fault)
    failed = "\n".join(f"{name} failed its probe: {x}" for name, x in faults.items() if x)
    return replace(info, instructions=passed, instruction_faults=failed)


def main(facts: str, settled: str) -> None:
    """The child. Each probe opens the device anew, since a fault may end a context."""
    from anygpu.runtime.device import Device
    from anygpu.runtime.selftest.instructions import INSTRUCTIONS

    info, faults = DeviceInfo(**json.loads(facts)), json.loads(settled)
    for instruction in INSTRUCTIONS:
        kinds = {x.kind for x in INSTRUCTIONS if faults.get(x.name) == ""}
        if instruction.name in faults or instruction.kind in kinds or not instruction.suits(info):
            continue
        tell(_PROBING, instruction.name)
        faults[instruction.name] = ""
        trusting = with_results(info, faults)
        try:
            instruction.probe(Device(trusting, profile_for(trusting)))
        except Exception as error:
            faults[instruction.name] = " ".join(str(error).split())[:300] or repr(error)
        tell(_PROBED, [instruction.name, faults[instruction.name]])
