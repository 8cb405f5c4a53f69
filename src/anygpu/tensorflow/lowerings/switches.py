"""ANYGPU_CPU_OPS: the ops that the user sends to the CPU."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Iterator

from anygpu.settings import settings
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY

SENT = "ANYGPU_CPU_OPS names it"


def is_sent_to_cpu(op: str) -> bool:
    named = any(fnmatch.fnmatchcase(op.lower(), pattern) for pattern in settings().cpu_ops)
    return named and not DEVICE_ONLY.fullmatch(op) and not op.startswith("_")


def mistakes(ops: Collection[str]) -> Iterator[str]:
    """A line for each pattern that sends none of these ops anywhere."""
    spelled = {op.lower(): op for op in ops}
    for pattern in settings().cpu_ops:
        matches = [spelled[x] for x in fnmatch.filter(spelled, pattern)]
        if not matches:
            near = [spelled[x] for x in difflib.get_close_matches(pattern, spelled)]
            guess = f"; the nearest are {', '.join(near)}" if near else ""
            yield f"ANYGPU_CPU_OPS: no op on the device matches {pattern!r}{guess}"
        elif not any(map(is_sent_to_cpu, matches)):
            yield f"ANYGPU_CPU_OPS: {matches[0]} stays on the device, as it has no CPU kernel"
