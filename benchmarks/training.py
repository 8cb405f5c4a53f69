"""Time training steps on anygpu, stock TensorFlow, XLA and PyTorch, and print the manual's tables.

Each cell runs in a new process, and the cells of a row follow each other. anygpu takes the OpenCL
CPU device unless ANYGPU_VISIBLE_DEVICES is set. It fails if a cell fails, or if losses disagree.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import tables
from rows import COLUMNS, ROWS

HERE = Path(__file__).resolve().parent


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--all", action="store_true", help="every column for the largest models")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timed steps in a cell")
    parser.add_argument("--limit", type=float, default=90, help="seconds for a whole cell")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build/training.json")
    parser.add_argument("--resume", action="store_true", help="keep what --out has measured")
    options = parser.parse_args()
    if any(COLUMNS[name].is_pytorch for name in options.columns):
        probe = [options.torch_python, "-c", "import torch"]
        if not shutil.which(probe[0]) or subprocess.run(probe, capture_output=True).returncode:
            parser.error(f"{probe[0]} has no PyTorch; give --torch-python, or choose --columns")
    return options


def _machine() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        facts = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        if {"model name", "cpu family", "model"} <= facts.keys():  # clouds shorten the name
            name = f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} logical cores"


def _is_wanted(row: str, column: str, options: argparse.Namespace) -> bool:
    if ROWS[row].is_eager and COLUMNS[column].is_compiled:
        return False
    return options.all or not (ROWS[row].is_long and COLUMNS[column].is_long)


def _measure(row: str, column: str, caches: Path, options: argparse.Namespace) -> tables.Cell:
    variables = {"ANYGPU_VISIBLE_DEVICES": "cpu", **os.environ, **COLUMNS[column].variables}
    variables |= {"ANYGPU_CACHE_DIR": str(caches / "anygpu"), "KERAS_BACKEND": "tensorflow"}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    python = options.torch_python if COLUMNS[column].is_pytorch else sys.executable
    figures, log = caches / f"{column}.json", caches / f"{column}.log"
    command = [python, "-B", HERE / "cell.py", row, column, str(options.seconds), figures]
    with log.open("wb") as output:
        child = psutil.Popen(command, env=variables, stdout=output, stderr=output)
    try:
        status = child.wait(options.limit)
    except psutil.TimeoutExpired:
        for process in [*child.children(recursive=True), child]:  # a compiler would slow the next
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
        return {"over": options.limit}
    if status:
        lines = log.read_text(errors="replace").strip().splitlines()
        return {"error": f"exit status {status}: {' '.join(lines[-1:])[:300]}", "log": lines[-40:]}
    return dict(json.loads(figures.read_text()))


def main() -> int:
    options, start = _options(), time.monotonic()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    cells = json.loads(options.out.read_text()) if options.resume and options.out.exists() else {}
    for row in options.models:
        with tempfile.TemporaryDirectory() as caches:
            for column in (x for x in COLUMNS if x in options.columns):
                is_measured = "samples" in cells.get(row, {}).get(column, {})
                if is_measured or not _is_wanted(row, column, options):
                    continue
                cells.setdefault(row, {})[column] = _measure(row, column, Path(caches), options)
                partial = options.out.with_suffix(".partial")
                partial.write_text(json.dumps(cells))
                partial.replace(options.out)
                shown = tables.step_text(cells[row][column])
                print(
                    f"{time.monotonic() - start:4.0f} s  {row}, {column}: {shown}", file=sys.stderr
                )
    print(tables.markdown(cells, _machine()))
    faults = list(tables.faults(cells))
    print("", *(f"FAILED {fault}" for fault in faults), sep="\n")
    if not faults:
        print("In each row, the first three losses of TensorFlow's columns agree.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
