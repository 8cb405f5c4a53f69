"""One program on one back end, in this process: `python measure.py NAME SECONDS FOLDER`."""

from __future__ import annotations

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import anygpu
from catalog import PROGRAMS

_COMPARED_STEPS = 2  # rounding differences grow as training goes on


def main(name: str, seconds: float, folder: Path) -> None:
    program = PROGRAMS[name]
    module, function = program.function.split(".")
    set_up = getattr(importlib.import_module(module), function)
    tf.keras.utils.set_random_seed(0)
    began = time.perf_counter()
    step = set_up(*program.arguments)
    with anygpu.profile() as report:
        results = [step() for _ in range(_COMPARED_STEPS)]
    start = time.perf_counter() - began
    np.savez(folder / "results.npz", *map(np.asarray, tf.nest.flatten(results)))
    times: list[float] = []
    while sum(times) < seconds:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    figures = {
        "start": start,
        "step": statistics.median(times) if times else None,
        "launches": report.launches,
        "fallbacks": {x.op: x.reason for x in report.fallbacks},
    }
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]))
