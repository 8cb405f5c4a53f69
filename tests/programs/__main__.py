"""Compare generated programs with stock TensorFlow. Exits with 1 if any differs."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from programs import labels
from programs.checking import Checker
from programs.grammar import generate
from programs.source import text_of
from programs.workers import CPU

_PROGRESS = 100  # seeds between two lines


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def _options():
    parser = argparse.ArgumentParser("python -m programs", description=__doc__)
    add = parser.add_argument
    add("seeds", nargs="*", type=_seeds, help="a seed, or FIRST:END without the end")
    add("--profile", nargs="+", default=[CPU], help="cpu, or the profiles of GPUs")
    add("--replay", nargs="+", type=Path, default=[], help="files with printed programs")
    add("--jobs", type=int, default=1, help="sets of workers")
    add("--minutes", type=float, default=math.inf, help="start no program after this long")
    add("--no-bad-indices", action="store_true", help="leave out what is meant to raise")
    add("--no-shrink", action="store_true", help="print failing programs as they are")
    add("--patience", type=float, default=120, help="seconds until a program counts as hung")
    options = parser.parse_args()
    if not any(options.seeds) and not options.replay:
        parser.error("give some seeds, or files to replay")
    return options


def _work(options, cases):
    end = time.monotonic() + 60 * options.minutes
    with contextlib.closing(Checker(options.profile, options.patience)) as checker:
        for case in cases:
            if time.monotonic() > end:
                break
            if isinstance(case, Path):
                for profile, fault in checker.check(case.read_text()).items():
                    print(f"# {case}, {profile}: {fault}", flush=True)
                continue
            program = generate(case, not options.no_bad_indices)
            if faults := checker.check(text_of(program)):
                profile, fault = next(iter(faults.items()))
                if not options.no_shrink:
                    program, fault = checker.shrink(program, profile, fault)
                heading = f"seed {case}, {' and '.join(faults)}: {fault}".replace("\n", "\n# ")
                print(f"# {heading}\n{text_of(program)}", flush=True)
            if case % _PROGRESS == _PROGRESS - 1:
                print(f"at seed {case}", file=sys.stderr, flush=True)
        return checker.counts


def main():
    options = _options()
    cases = iter([*options.replay, *(seed for seeds in options.seeds for seed in seeds)])
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = list(pool.map(lambda _: _work(options, cases), range(options.jobs)))
    totals = {x: sum((counts[x] for counts in jobs), Counter()) for x in options.profile}
    for profile, counts in totals.items():
        print(f"Programs under {profile}:")
        for name, label in vars(labels).items():
            if name.isupper():
                print(f"{counts[label]:7} {label}")
    return int(any(x[labels.FAILED] or not x[labels.KERNELS] for x in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
