"""Run other people's programs beside stock TensorFlow, and print the manual's table.

anygpu takes the OpenCL CPU device unless ANYGPU_VISIBLE_DEVICES is set, and runs in strict mode.
It fails if a program fails, gives other results than on stock TensorFlow, or is slower.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from catalog import PROGRAMS

TOLERANCE = 2e-3  # of a float result's norm; other results must be equal
_TURNS = 5


class Failure(Exception):
    pass


class Run:
    """A process that has run a program's first steps, and waits to time more."""

    def __init__(self, name: str, variables: Mapping[str, str], stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        legacy = {"TF_USE_LEGACY_KERAS": str(int(PROGRAMS[name].uses_tf_keras))}
        self._log, self._variables = folder / "log", variables
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("measure.py"), name, folder],
                env={**os.environ, **legacy, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        stack.callback(self._end)
        figures = self._answer()
        self.start: float = figures["start"]
        self.launches: int = figures["launches"]
        self.fallbacks: list[str] = figures["fallbacks"]
        with np.load(folder / "results.npz") as results:
            self.results: list[np.ndarray] = list(results.values())

    def step_time(self, seconds: float) -> float:
        print(seconds, file=self._process.stdin, flush=True)
        return float(self._answer())

    def _answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise self._failure()

    def _end(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()
            if self._process.returncode:
                raise self._failure()

    def _failure(self) -> Failure:
        status, log = self._process.wait(), self._log.read_text(errors="replace")
        return Failure(f"exit status {status} with {self._variables}\n{log}")


def speed_up(own: Run, stock: Run, seconds: float) -> float:
    """The two take turns, because a shared machine's speed drifts by more than they may differ."""
    each, ratios, deadline = seconds / _TURNS, list[float](), time.monotonic() + _TURNS * seconds
    while len(ratios) < _TURNS and time.monotonic() < deadline:  # long steps get fewer turns
        ratios.append(stock.step_time(each) / own.step_time(each))
    return statistics.median(ratios)


def difference(ours: Sequence[np.ndarray], stock: Sequence[np.ndarray], norm: float) -> str:
    """The first result that does not agree, if there is one."""
    if [x.shape for x in ours] != [x.shape for x in stock]:
        return "the results' shapes differ"
    for number, (actual, expected) in enumerate(zip(ours, stock, strict=True)):
        if expected.dtype.kind != "f":
            if not np.array_equal(actual, expected):
                return f"result {number} differs"
            continue
        wide = expected.astype(np.float64).ravel()  # the squares of tiny gradients would vanish
        error, size = (np.linalg.norm(x, norm) for x in (actual.ravel() - wide, wide))
        if not size:
            return f"result {number} is all zeros on stock, which proves nothing"
        if not error <= TOLERANCE * size:  # a NaN fails too
            return f"result {number} is off by {error:.2g} of {size:.2g}"
    return ""


def _row(name: str, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The table's cells, and the faults."""
    ours = {"ANYGPU_VISIBLE_DEVICES": os.environ.get("ANYGPU_VISIBLE_DEVICES", "cpu")}
    ours["ANYGPU_STRICT"] = "1"
    program, theirs = PROGRAMS[name], {"ANYGPU_VISIBLE_DEVICES": "-1"}
    if program.forces_onednn:
        theirs["TF_ENABLE_ONEDNN_OPTS"] = "1"
    with ExitStack() as stack:
        stock, own = Run(name, theirs, stack), Run(name, ours, stack)
        speed = speed_up(own, stock, options.seconds) if options.seconds else None
    reference = stock
    if not program.forces_onednn:  # stock's own choice depends on the processor
        with ExitStack() as stack:
            reference = Run(name, theirs | {"TF_ENABLE_ONEDNN_OPTS": "0"}, stack)
    expected, runs = reference.results, {"its own profile": own}
    for profile in options.profiles:
        with ExitStack() as stack:
            runs[profile] = Run(name, ours | {"ANYGPU_PROFILE": profile}, stack)
    differences = {k: difference(x.results, expected, program.norm) for k, x in runs.items()}
    faults = [f"under {k}, {x}" for k, x in differences.items() if x]
    agrees = "no" if faults else "yes"
    faults += [f"under {k}, nothing ran on the device" for k in runs if not runs[k].launches]
    if speed and speed < 1:
        faults.append("it is slower than stock")
    version = f"{program.package} {metadata.version(program.package)}"
    fallbacks = ", ".join(sorted({op for x in runs.values() for op in x.fallbacks})) or "none"
    start = f"{own.start:.0f} ({stock.start:.0f})"
    return [
        program.title,
        version,
        agrees,
        fallbacks,
        f"{speed:.2f}" if speed else "",
        start,
    ], faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {' '.join(PROGRAMS)}")
    parser.add_argument("--profiles", nargs="*", default=["gfx803"], help="to check results under")
    parser.add_argument("--seconds", type=float, default=2, help="of timed steps; 0 times none")
    options = parser.parse_args()
    if unknown := [x for x in options.names if x not in PROGRAMS]:
        parser.error(f"no such program: {', '.join(unknown)}")
    print("| Program | Version | Agrees | Fallbacks | Speed-up | Start in s (stock's) |")
    print("|---|---|---|---|--:|--:|")
    has_failed = False
    for name in options.names or PROGRAMS:
        try:
            cells, faults = _row(name, options)
            print(f"| {' | '.join(cells)} |", flush=True)
        except Failure as failure:
            faults = [str(failure)]
        for fault in faults:
            print(f"{name}: {fault}", file=sys.stderr)
        has_failed |= bool(faults)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
