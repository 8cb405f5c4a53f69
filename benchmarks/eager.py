"""Time small eager work on anygpu and on stock TensorFlow, and print a table.

Each column runs in new processes, which take turns. anygpu takes the OpenCL CPU device unless
ANYGPU_VISIBLE_DEVICES is set. It fails if the columns' results disagree.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rows import COLUMNS

CASES = {
    "op": "An eager op, `a * b` on 16 numbers",
    "constant": "`tf.constant` of 16 numbers",
    "read": "An eager sum, and `float` of it",
    "function": "A call of a small `tf.function`",
    "stack": "`tf.stack` of a list that grows by one",
    "actor_critic": "An actor-critic loop on CartPole, for each step of the environment",
}
_CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
_COMPARED = ("stock", "anygpu")
Figures = Mapping[str, Mapping[str, Any]]  # by case: "samples" in seconds, and the first "result"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=1, help="for a case in each process")
    parser.add_argument("--rounds", type=int, default=2, help="processes for each column")
    parser.add_argument("--clock", choices=_CLOCKS, default="wall", help="cpu counts all threads")
    parser.add_argument("--column", choices=_COMPARED, help=argparse.SUPPRESS)
    return parser.parse_args()


def _timed(
    case: Callable[[], tuple[int, float]], clock: Callable[[], float], seconds: float
) -> Any:
    samples, (_, result) = [], case()
    case()
    end = time.monotonic() + seconds
    while len(samples) < 3 or time.monotonic() < end:
        start = clock()
        count, _ = case()
        samples.append((clock() - start) / count)
    return {"samples": samples, "result": result}


def _in_this_process(options: argparse.Namespace) -> Figures:
    import eager_cases
    from anygpu.tensorflow.loading.startup import plugin

    if (plugin is None) != (options.column == "stock"):
        sys.exit("TensorFlow did not take the device; `anygpu doctor` says why")
    # A growing list must reach the same length in both columns.
    seconds = {name: options.seconds * (name != "stack") for name in options.cases}
    clock = _CLOCKS[options.clock]
    return {name: _timed(getattr(eager_cases, name)(), clock, x) for name, x in seconds.items()}


def _in_a_new_process(column: str) -> Figures:
    variables = {"ANYGPU_VISIBLE_DEVICES": "cpu", **os.environ, **COLUMNS[column].variables}
    command = [sys.executable, "-B", __file__, *sys.argv[1:], "--column", column]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{ended.stderr[-2000:]}\nFAILED {column}: exit status {ended.returncode}")
    return dict(json.loads(ended.stdout.splitlines()[-1]))


def table(stock: Sequence[Figures], ours: Sequence[Figures]) -> Iterator[str]:
    yield "| Work | Stock, µs | anygpu, µs | anygpu's time, as a multiple |"
    yield "|---|--:|--:|--:|"
    for name in stock[0]:
        theirs, own = (
            statistics.median(x for run in runs for x in run[name]["samples"]) * 1e6
            for runs in (stock, ours)
        )
        yield f"| {CASES[name]} | {theirs:.1f} | {own:.1f} | {own / theirs:.2f} |"


def faults(stock: Figures, ours: Figures) -> Iterator[str]:
    for name in stock:
        expected, actual = stock[name]["result"], ours[name]["result"]
        if not math.isclose(actual, expected, rel_tol=1e-4):
            yield f"FAILED {name}: the result is {actual}, against {expected}"


def main() -> int:
    options = _options()
    if options.column:
        print(json.dumps(_in_this_process(options)))
        return 0
    runs = [_in_a_new_process(column) for _ in range(options.rounds) for column in _COMPARED]
    found = list(faults(runs[0], runs[1]))
    print(*table(runs[::2], runs[1::2]), *found, sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
