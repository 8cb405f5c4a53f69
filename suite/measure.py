"""One program on one back end, in this process: `python measure.py NAME FOLDER`.

It saves its results and answers with its figures. Then each line of input asks for so many seconds
of steps, and the answer is their median time.
"""

from __future__ import annotations

import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import anygpu
from catalog import PROGRAMS, Step

_COMPARED_STEPS = 2  # rounding differences grow as training goes on


def _median_time(step: Step, seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main(name: str, folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the programs print goes to the log
    program = PROGRAMS[name]
    module, function = program.function.split(".")
    set_up = getattr(importlib.import_module(module), function)
    tf.keras.utils.set_random_seed(0)
    began = time.perf_counter()
    with anygpu.profile() as report:
        step = set_up(*program.arguments)
        results = [step() for _ in range(_COMPARED_STEPS)]
    start = time.perf_counter() - began
    np.savez(folder / "results.npz", *map(np.asarray, tf.nest.flatten(results)))
    fallbacks = [x.op for x in report.fallbacks]
    figures = {"start": start, "launches": report.launches, "fallbacks": fallbacks}
    print(json.dumps(figures), file=answers)
    for line in sys.stdin:
        print(_median_time(step, float(line)), file=answers)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
