"""Compiled programs on disk, so that a later process neither lowers nor schedules them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anygpu.compiler.program import Program
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.kernel import Kernel, Repeat
from anygpu.kernels.section import Span
from anygpu.kernels.work import Buffer
from anygpu.runtime import cache
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError
from anygpu.runtime.execution import records
from anygpu.runtime.execution.binding import Executable, Slot
from anygpu.runtime.measuring import tuning
from anygpu.settings import settings

_CLASSES = (Program, Kernel, Repeat, Span, Buffer, Slot)


def _stamps(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.is_file():
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _stamps(entry.path)


# Two checkouts have one version number, so the files stand for it. They are looked at on import,
# since a notebook may upgrade them while the old code runs on.
_COMPILER = cache.digest(np.__version__, sorted(_stamps(str(Path(__file__).parents[2]))))


@dataclass(frozen=True)
class Key:
    file: str
    may_tune: bool
    may_reorder: bool
    classes: Sequence[type]  # that the caller's interface is made of


def key(
    device: Device, request: object, classes: Sequence[type], *, may_tune: bool, may_reorder: bool
) -> Key | None:
    """`request` holds all that the graph depends on, as nested sequences. None without a cache."""
    if not settings().cache_limit:
        return None
    info, tunes = device.info, may_tune and tuning.seconds_allowed(device) > 0
    target = info.platform, info.name, info.driver, device.profile, tunes, may_reorder
    digest = hashlib.sha256()
    for piece in _pieces((_COMPILER, target, request)):
        digest.update(piece)
    return Key(f"programs/{digest.hexdigest()[:32]}.program", tunes, may_reorder, classes)


def _pieces(x: object) -> Iterator[bytes]:
    if isinstance(x, (tuple, list)):
        yield b"%d(" % len(x)
        for part in x:
            yield from _pieces(part)
    elif isinstance(x, bytes):
        yield from (b"%d:" % len(x), x)
    else:
        yield f"{x!r},".encode()


def store(device: Device, key: Key, interface: object, built: Executable, scope: Scope) -> None:
    """Not if the next process has more to do: to tune, or to say that the driver refuses."""
    program = built.program
    if device.retreats or (key.may_tune and tuning.ran_out_of_time(device, program)):
        return
    tunables = {x.tunable.key for kernel in program.kernels for x in kernel.sections if x.tunable}
    known = tuning.known(device, key.may_reorder) if tunables else {}
    choices = {name: known.get(name) for name in tunables}
    entry = interface, program, built.parameters, built.outputs, choices
    with contextlib.suppress(Invalid):
        data = records.dumps(entry, scope, (*_CLASSES, *key.classes))
        cache.write(key.file, zlib.compress(data, 1))


def load(device: Device, key: Key) -> tuple[Any, Executable] | None:
    """The caller's interface, and the program. None if it must be compiled."""
    if (data := cache.read(key.file)) is None:
        return None
    entry, scope = records.loads(zlib.decompress(data), (*_CLASSES, *key.classes))
    interface, program, parameters, outputs, choices = entry
    known = tuning.known(device, key.may_reorder) if choices else {}
    if any(known.get(name) != choice for name, choice in choices.items()):
        return None
    try:
        built = Executable(program, scope, device, parameters, outputs)
    except BuildError:
        return None
    counters.programs_loaded += 1
    return interface, built
