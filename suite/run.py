"""Run other people's programs beside stock TensorFlow, and print the manual's table.

anygpu takes the OpenCL CPU device unless ANYGPU_VISIBLE_DEVICES is set, and runs in strict mode.
It fails if a program fails, gives other results than on stock TensorFlow, or is slower.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from catalog import PROGRAMS

TOLERANCE = 2e-3  # of a float result's largest element; other results must be equal
_STOCK = {"ANYGPU_VISIBLE_DEVICES": "-1", "TF_ENABLE_ONEDNN_OPTS": "1"}


class Failure(Exception):
    pass


@dataclass
class Run:
    results: list[np.ndarray]
    start: float
    step: float | None
    launches: int
    fallbacks: dict[str, str]


def _run(name: str, seconds: float, variables: Mapping[str, str]) -> Run:
    legacy = {"TF_USE_LEGACY_KERAS": str(int(PROGRAMS[name].uses_tf_keras))}
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run(
            [sys.executable, Path(__file__).with_name("measure.py"), name, str(seconds), folder],
            env={**os.environ, **legacy, **variables},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise Failure(f"exit status {process.returncode} with {variables}\n{process.stderr}")
        with np.load(Path(folder, "results.npz")) as results:
            figures = json.loads(Path(folder, "figures.json").read_text())
            return Run(list(results.values()), **figures)


def difference(ours: Sequence[np.ndarray], stock: Sequence[np.ndarray]) -> str:
    """The first result that does not agree, if there is one."""
    if [x.shape for x in ours] != [x.shape for x in stock]:
        return "the results' shapes differ"
    for number, (actual, expected) in enumerate(zip(ours, stock, strict=True)):
        if expected.dtype.kind != "f":
            if not np.array_equal(actual, expected):
                return f"result {number} differs"
            continue
        error, largest = (np.abs(x).max(initial=0) for x in (actual - expected, expected))
        if not error <= TOLERANCE * largest:  # a NaN fails too
            return f"result {number} is off by {error:.2g} of {largest:.2g}"
    return ""


def _row(name: str, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The table's cells, and the faults."""
    ours = {"ANYGPU_VISIBLE_DEVICES": os.environ.get("ANYGPU_VISIBLE_DEVICES", "cpu")}
    ours["ANYGPU_STRICT"] = "1"
    stock = _run(name, options.seconds, _STOCK)
    runs = {"its own profile": (own := _run(name, options.seconds, ours))}
    runs |= {x: _run(name, 0, ours | {"ANYGPU_PROFILE": x}) for x in options.profiles}
    faults = [f"under {k}, {x}" for k in runs if (x := difference(runs[k].results, stock.results))]
    agrees = "no" if faults else "yes"
    faults += [f"under {k}, nothing ran on the device" for k in runs if not runs[k].launches]
    speed = ""
    if stock.step and own.step:
        speed = f"{stock.step / own.step:.1f}"
        faults += ["it is slower than stock"] * (own.step > stock.step)
    program = PROGRAMS[name]
    version = f"{program.package} {metadata.version(program.package)}"
    fallbacks = ", ".join(sorted({op for x in runs.values() for op in x.fallbacks})) or "none"
    start = f"{own.start:.0f} ({stock.start:.0f})"
    return [program.title, version, agrees, fallbacks, speed, start], faults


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
