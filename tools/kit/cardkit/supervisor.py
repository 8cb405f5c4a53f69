"""Running the parts in worker processes, so that a crash or a hang costs one item and no more.

A worker appends lines of JSON to a file: first the names of its part's items, then a result for
each. It ends after an item that went wrong, since a driver may not recover, and a new worker takes
the rest.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

Result: TypeAlias = dict[str, Any]  # "status", perhaps "reason" and "log", and any figures

GOOD = ("passed", "skipped")
NO_TIME = "out of time"
START = "start"  # the item that stands for a part whose worker never named any
_START_SECONDS = 90  # the search for devices allows each driver 30
_POLL_SECONDS = 0.05
_LOG_LINES = 30


@dataclass
class Part:
    name: str
    command: Sequence[str]  # gets the file to write and the number of the first item
    weight: float  # its claim on the time
    item_seconds: float  # after which an item counts as hung
    results: dict[str, Result] = field(default_factory=lambda: {START: {"status": NO_TIME}})
    done: int = 0  # items with a final result

    @property
    def is_finished(self) -> bool:
        return self.done == len(self.results)

    def record(self, result: Result) -> str:
        """Settles the current item, and returns its name."""
        name = list(self.results)[self.done]
        self.results[name] = result
        self.done += 1
        return name


Listener: TypeAlias = Callable[[Part, str], None]  # hears of each item that is settled


def run_all(
    parts: Sequence[Part], deadline: float, variables: Mapping[str, str], listener: Listener
) -> None:
    """Each part gets its share of the time that is left. What they spare goes to the unfinished."""
    for _ in range(2):
        waiting = [part for part in parts if not part.is_finished]
        for number, part in enumerate(waiting):
            now, weights = time.monotonic(), sum(x.weight for x in waiting[number:])
            end = now + (deadline - now) * part.weight / weights
            while not part.is_finished and time.monotonic() < end:
                _run_worker(part, end, variables, listener)


def _run_worker(part: Part, end: float, variables: Mapping[str, str], listener: Listener) -> None:
    # Files, not pipes: a driver's helper process could keep a pipe open for ever.
    with tempfile.TemporaryDirectory() as folder:
        lines, log = Path(folder, "lines"), Path(folder, "log")
        lines.touch()
        with log.open("wb") as output:
            worker = subprocess.Popen(
                [*part.command, str(lines), str(part.done)],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            fault = _follow(part, worker, lines, end, listener)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(2)  # a process that is stuck inside a driver cannot even be killed
        if fault:
            tail = log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
            listener(part, part.record(fault | {"log": tail}))


def _follow(
    part: Part, worker: subprocess.Popen[bytes], lines: Path, end: float, listener: Listener
) -> Result | None:
    """Records results as they come. Returns one for the current item if the worker is lost."""
    seen, since, patience = 0, time.monotonic(), float(_START_SECONDS)
    while True:
        status = worker.poll()  # before reading, so that its last lines are not missed
        for line in lines.read_bytes().split(b"\n")[seen:-1]:
            message = json.loads(line)
            seen, since, patience = seen + 1, time.monotonic(), part.item_seconds
            if isinstance(message, list):
                part.results = {x: part.results.get(x, {"status": NO_TIME}) for x in message}
                continue
            listener(part, part.record(message))
            if message["status"] not in GOOD or part.is_finished:
                return None
        if part.is_finished:
            return None
        if status is not None:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return {"status": "crashed", "reason": how}
        if time.monotonic() > since + patience:
            worker.send_signal(signal.SIGUSR1)  # it logs where it is
            time.sleep(0.3)
            return {"status": "hung", "reason": f"no answer in {patience:.0f} s"}
        if time.monotonic() > end:
            return None
        time.sleep(_POLL_SECONDS)
