"""How each process of a script leaves its report for `anygpu run`: a file in ANYGPU_REPORT_DIR."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path

from anygpu.reports.figures import restored
from anygpu.reports.report import Report
from anygpu.settings import SettingError, settings

_STARTED = time.time_ns()  # a later process may get the same id


def write(report: Report) -> None:
    """Replaces this process's earlier one. The script goes on whatever becomes of it."""
    with contextlib.suppress(OSError, SettingError):
        if folder := settings().report_dir:
            partial = folder / f"{_STARTED}-{os.getpid()}.partial"
            partial.write_text(json.dumps(report, default=vars), encoding="utf-8")
            partial.replace(partial.with_suffix(".json"))


def read(folder: Path) -> list[Report]:
    """The busiest first. A process that used no device counts only if none did."""
    files = sorted(folder.glob("*.json"))
    reports: list[Report] = [restored(Report, json.loads(x.read_bytes())) for x in files]
    busy = [x for x in reports if x.launches or x.fallbacks]
    return sorted(busy, key=lambda x: -x.times["kernels"]) or reports[:1]
