"""Which devices there are, and which of them to use. This process loads no driver to find out."""

from __future__ import annotations

import json
import os
import re
import time
from dataclasses import asdict, dataclass, replace
from importlib import metadata

from anygpu.runtime import cache
from anygpu.runtime.devices import drivers, instruction_probes
from anygpu.runtime.devices.children import marked, run_python
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.runtime.devices.ranking import ranked
from anygpu.settings import is_set, unquoted

PROBE_SECONDS = 30
TESTING, TESTED, TOO_OLD = "anygpu-testing ", "anygpu-tested ", "anygpu-too-old "
_GOOD_SECONDS, _BAD_SECONDS = 24 * 3600, 600  # how long an answer is trusted
_DRIVER_VARIABLES = (
    "OCL",
    "OPENCL_",
    "POCL_",
    "CL_CONFIG",
    "RUSTICL",
    "CUDA_VIS",
    "NVIDIA_VIS",
    "GPU_",
    "ROC",
    "HSA_",
    "LD_LIB",
)


class NoDevice(Exception):
    """Nothing can be offered. The message says why, and what to do."""

    def __init__(self, cause: str, *advice: str) -> None:
        super().__init__("; ".join([cause, *advice]))
        self.cause = cause


@dataclass(frozen=True)
class Survey:
    devices: tuple[DeviceInfo, ...]  # those that work: GPUs, fastest first, then CPUs
    problems: tuple[str, ...]
    twins: tuple[tuple[DeviceInfo, DeviceInfo], ...] = ()  # another driver's view, and the device
    too_old: tuple[str, ...] = ()  # why each device below OpenCL 1.2 is left out
    idle: tuple[str, ...] = ()  # the libraries of the drivers that list no device


@dataclass(frozen=True)
class Answer:
    """Of one driver."""

    devices: tuple[DeviceInfo, ...] = ()
    problem: str = ""  # of the driver as a whole, which then has no devices
    too_old: tuple[str, ...] = ()


def survey(fresh: bool = False) -> Survey:
    answers = {library: _answer(library, fresh) for library in drivers.installed()}
    listed = [device for answer in answers.values() for device in answer.devices]
    problems = [f"{x.title} failed its self-test: {x.fault}" for x in listed if x.fault]
    problems += [f"the OpenCL driver {k} {x.problem}" for k, x in answers.items() if x.problem]
    too_old = dict.fromkeys(reason for answer in answers.values() for reason in answer.too_old)
    idle = [library for library, answer in answers.items() if answer == Answer()]
    cards, twins = ranked(device for device in listed if not device.fault)
    return Survey(tuple(cards), tuple(problems), tuple(twins), tuple(too_old), tuple(idle))


def _answer(library: str, fresh: bool) -> Answer:
    """An answer with a fault or with no device is soon asked again: the user may have mended it."""
    name = f"drivers/{_fingerprint(library)}"
    if not fresh and (stored := cache.read(name)):
        expires, listed, problem, too_old = json.loads(stored)
        if time.time() < expires:
            return Answer(tuple(DeviceInfo(**fields) for fields in listed), problem, tuple(too_old))
    answer = _probe(library)
    answer = replace(answer, devices=tuple(_with_instructions(x, fresh) for x in answer.devices))
    is_good = (answer.devices or answer.too_old) and not any(x.fault for x in answer.devices)
    expires = time.time() + (_GOOD_SECONDS if is_good else _BAD_SECONDS)
    cache.write(name, json.dumps([expires, *asdict(answer).values()]).encode())
    return answer


def _with_instructions(info: DeviceInfo, fresh: bool) -> DeviceInfo:
    """These results do not expire, since a probe that hangs may freeze the screen."""
    if info.fault or not info.is_gpu or info.architecture.profile == "minimal":
        return info
    facts = (drivers.stamp(info.library), metadata.version("anygpu"), info.driver, key_of(info))
    name = f"drivers/{cache.digest(*facts, info.largest_group, info.extensions)}"
    if not fresh and (stored := cache.read(name)):
        return instruction_probes.with_results(info, json.loads(stored))
    try:
        faults = instruction_probes.probe(info)
    except OSError as error:
        return replace(info, instruction_faults=f"no special instruction was probed: {error}")
    cache.write(name, json.dumps(faults).encode())
    return instruction_probes.with_results(info, faults)


def _fingerprint(library: str) -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DRIVER_VARIABLES))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    version, facts = metadata.version("anygpu"), list(DeviceInfo.__annotations__)
    return cache.digest(library, drivers.stamp(library), variables, cores, version, facts)


def key_of(info: DeviceInfo) -> str:
    """All that tells one driver's devices apart when one of them is opened."""
    return json.dumps([info.platform, info.position, info.name])


def _probe(library: str) -> Answer:
    """A device on which the child dies is left out, and another child goes on without it.

    So a driver offers devices only if a child has loaded it, listed them and ended cleanly.
    """
    program = "from anygpu.runtime.devices.probe import main; main(*sys.argv[1:])"
    devices: list[DeviceInfo] = []
    while True:
        try:
            child = run_python(program, library, *map(key_of, devices), seconds=PROBE_SECONDS)
        except OSError as error:
            return Answer(problem=f"could not be tested: {error}")
        tested = [DeviceInfo(**fields) for fields in marked(child.output, TESTED)]
        devices += tested
        if child.status == 0:
            return Answer(tuple(devices), "", tuple(marked(child.output, TOO_OLD)))
        problem = child.problem(PROBE_SECONDS)
        if not (unfinished := marked(child.output, TESTING)[len(tested) :]):
            return Answer(problem=problem)
        if child.status or not tested:  # otherwise, the devices before it may have used the time
            devices.append(replace(DeviceInfo(**unfinished[0]), fault=f"its driver {problem}"))


def variable() -> str:
    """The one that chooses the devices."""
    is_old = is_set("DML_VISIBLE_DEVICES") and not is_set("ANYGPU_VISIBLE_DEVICES")
    return "DML_VISIBLE_DEVICES" if is_old else "ANYGPU_VISIBLE_DEVICES"


def select(found: Survey, wanted: str | None) -> list[DeviceInfo]:
    """The devices that a value of ANYGPU_VISIBLE_DEVICES names, in its order."""
    if wanted is None:
        if gpus := [device for device in found.devices if device.is_gpu]:
            return gpus
        advice = ["`anygpu doctor` says what your GPU needs"]
        if found.devices:
            advice += ["or set ANYGPU_VISIBLE_DEVICES=cpu to use the OpenCL CPU device"]
        raise NoDevice("no working OpenCL GPU was found", *found.problems, *found.too_old, *advice)
    chosen: list[DeviceInfo] = []
    for word in words_of(wanted):
        if not (matches := _matches(found, word)):
            choices = ", ".join(f"{k} ({device.title})" for k, device in enumerate(found.devices))
            listed = f"the choices are {choices}" if choices else "there is no OpenCL device"
            advice = [f"`{drivers.GET_CPU_RUNTIME}` brings one"] if word == "cpu" else []
            advice += ["`anygpu doctor` says what to do"] * (not choices and not advice)
            cause = f"no device matches {word!r} in {variable()}; {listed}"
            raise NoDevice(cause, *found.problems, *found.too_old, *advice)
        chosen += [device for device in matches if word == "cpu" or device not in chosen]
    return chosen


def _matches(found: Survey, word: str) -> list[DeviceInfo]:
    if word == "cpu":
        return [device for device in found.devices if not device.is_gpu][:1]
    if word.isdecimal() and len(word) < 3:  # longer numbers are models, such as 580
        return list(found.devices[int(word) :][:1])

    def squeezed(text: str) -> str:
        return re.sub(r"\(r\)|\(tm\)|\s", "", text.lower())

    def is_named(x: DeviceInfo) -> bool:
        texts = (x.name, x.board, x.vendor, x.maker, x.platform)
        return any(squeezed(word) in squeezed(text) for text in texts)

    twins = (twin for twin, _ in found.twins)
    matches = list(filter(is_named, found.devices)) or list(filter(is_named, twins))
    # "intel" means the graphics, and not the processor beside it.
    return [device for device in matches if device.is_gpu] or matches


def words_of(wanted: str) -> list[str]:
    """As with CUDA's variable, -1 ends the list, and an empty one hides every device."""
    words = [word for part in wanted.split(",") if (word := unquoted(part).lower())]
    return words[: words.index("-1")] if "-1" in words else words
