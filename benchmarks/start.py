"""Time the start of training beside stock TensorFlow, and compiling against the graph's size.

A start is building the model and taking two steps, in a new process that has imported Keras. anygpu
starts twice: with an empty cache, and with what that run left. It takes the OpenCL CPU device
unless ANYGPU_VISIBLE_DEVICES is set. The driver's own cache, if it has one, is left as it is.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from rows import COLUMNS, ROWS

HERE = Path(__file__).resolve().parent


class Start(NamedTuple):
    seconds: float
    processor_seconds: float
    loss: float


def _processor_seconds() -> float:
    """With those of the children that build kernels."""
    own = psutil.Process()
    return sum(sum(x.cpu_times()[:4]) for x in (own, *own.children()))


def _start_here(row: str) -> Start:
    import keras

    import keras_models
    from anygpu.tensorflow.loading.startup import plugin

    if plugin is None and os.environ["ANYGPU_VISIBLE_DEVICES"] != "-1":
        sys.exit("TensorFlow did not take the device; `anygpu doctor` says why")
    began, used = time.perf_counter(), _processor_seconds()
    keras.utils.set_random_seed(0)
    workload = keras_models.MODELS[ROWS[row].model](ROWS[row].batch_size, False)
    loss, _ = map(workload.step, range(2))
    return Start(time.perf_counter() - began, _processor_seconds() - used, loss)


def _child(column: str, cache: str, script: str, *arguments: str) -> str:
    variables = {"ANYGPU_VISIBLE_DEVICES": "cpu", **os.environ, **COLUMNS[column].variables}
    variables |= {"ANYGPU_CACHE_DIR": cache, "KERAS_BACKEND": "tensorflow"}
    command = [sys.executable, "-B", HERE / script, *arguments]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{ended.stdout}{ended.stderr[-2000:]}\n{script} failed for {column}")
    return ended.stdout


def _line(row: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        outputs = [_child(x, cache, "start.py", "--one", row) for x in ("stock", *["anygpu"] * 2)]
    stock, *ours = starts = [Start(*json.loads(x.splitlines()[-1])) for x in outputs]
    if not all(math.isclose(x.loss, stock.loss, rel_tol=1e-3) for x in ours):
        sys.exit(f"{row}: the first losses differ: {[x.loss for x in starts]}")
    cells = [f"{x.seconds:.1f} ({x.processor_seconds:.1f})" for x in starts]
    cells += [f"{x.seconds / stock.seconds:.2f}" for x in ours]
    return f"| {ROWS[row].title} | {ROWS[row].batch_size} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, row in ROWS.items() if not row.is_long]
    parser.add_argument("--models", nargs="*", choices=ROWS, default=usual)
    parser.add_argument("--sizes", nargs="*", default=["1", "10"], help="in ResNet-50's blocks")
    parser.add_argument("--one", choices=ROWS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(_start_here(options.one)))
    if options.models:
        print("The start in seconds, and in brackets its processor time:\n")
        print("| Model | Batch | Stock | Empty cache | Warm cache | Empty / stock | Warm / stock |")
        print("|---|" + "--:|" * 6)
    for row in options.models:
        print(_line(row), flush=True)
    if options.sizes:
        print("\nCompiling a residual network's step, without the driver's builds:\n")
        with tempfile.TemporaryDirectory() as cache:
            print(_child("anygpu", cache, "compile_time.py", *options.sizes), end="")


if __name__ == "__main__":
    main()
