"""Holds the models' training steps to the figures in baseline.json.

None of them depends on timing. It fails if one got worse. After a change that is meant to move
them, `--write` records the new ones.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from anygpu.analysis import estimate
from anygpu.compiler.program import compile_graph
from anygpu.tensorflow.benchmark import models, tracing

FILE = Path(__file__).with_name("baseline.json")
# Models with their targets. `anygpu inspect` takes the other targets too.
QUICK = [(name, "gfx803") for name in models.MODELS]
OTHERS = [
    *((name, x) for x in ("gfx900", "gfx1010", "sm61", "sm86", "gen9") for name in models.MODELS),
    *(("resnet50_mixed", x) for x in ("sm86", "rtx3090", "gfx1100", "dg2")),
]
# A release of Keras moves these a little. Spills and shortfalls get no allowance.
ALLOWANCES = {"launches": 0.02, "bytes_moved": 0.02, "peak_memory": 0.02}


def regressions(old: Mapping[str, int] | None, new: Mapping[str, int]) -> Iterator[str]:
    if old is None:
        yield "has no baseline"
        return
    for name, figure in new.items():
        if figure > old[name] * (1 + ALLOWANCES.get(name, 0)):
            yield f"{name} rose from {old[name]:,} to {figure:,}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="the other targets too, not only gfx803")
    parser.add_argument("--write", action="store_true", help="record the figures")
    options = parser.parse_args()
    baseline, faults = json.loads(FILE.read_text()), []
    pairs = QUICK + OTHERS * options.all
    names = list(dict(pairs))
    steps = dict(zip(names, tracing.traced([tracing.TRAININGS[x] for x in names]), strict=True))
    for name, target in pairs:
        program = compile_graph(steps[name].graph, estimate.profile_of(target))
        found, key = estimate.figures(program, target), f"{name} for {target}"
        totals, seconds = estimate.totals(program, found), sum(x.seconds for x in found)
        share = f"{estimate.matrix_share(found):.0%} on matrix units"
        print(f"{key}: {totals}, {share}, estimated {seconds * 1e3:.1f} ms", flush=True)
        for x in found:
            for shortfall in x.shortfalls():
                print(f"  {x.kernel.name} {shortfall}")
        faults += [f"{key}: {fault}" for fault in regressions(baseline.get(key), totals)]
        baseline[key] = totals
        if options.write:
            lines = (f"  {json.dumps(x)}: {json.dumps(baseline[x])}" for x in sorted(baseline))
            FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if options.write:
        return 0
    print("\n".join(faults) or "No figure got worse.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
