"""`anygpu selftest`: every kernel family against NumPy, on the chosen device."""

from __future__ import annotations

import argparse
import json
import time
from collections import Counter
from dataclasses import asdict

from anygpu.cli import summary
from anygpu.cli.common import print_table
from anygpu.cli.main import CommandError
from anygpu.messages import progress, say
from anygpu.runtime.selftest.checks import CHECKS
from anygpu.runtime.selftest.runner import perform


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="only the checks whose names hold one of these")
    parser.add_argument("--small", action="store_true", help="leave out the large sizes")
    parser.add_argument(
        "--verbose", action="store_true", help="name each check first, to find one that crashes"
    )
    summary.declare_json(parser)


def run(options: argparse.Namespace) -> int:
    allowed = [x for x in CHECKS if x.is_small or not options.small]
    chosen = [x for x in allowed if any(word in x.title for word in options.words or [""])]
    if not chosen:
        raise CommandError(f"no check matches; they are {'; '.join(x.title for x in allowed)}")
    device, start, outcomes = summary.open_device(), time.monotonic(), []
    if not options.json:
        print(summary.heading(device), end="\n\n", flush=True)
    with progress("checking", len(chosen)) as advance:
        for check in chosen:
            if options.verbose:
                say(check.title)
            outcomes.append(perform(check, device))
            advance(1)
    failed, seconds = [x for x in outcomes if x.status == "failed"], time.monotonic() - start
    if options.json:
        result = {"passed": not failed, "seconds": seconds, "checks": list(map(asdict, outcomes))}
        print(json.dumps(summary.facts(device) | result, indent=1))
        return int(bool(failed))
    counts = Counter((x.family, x.status) for x in outcomes)
    print_table(
        ["Family", ">Passed", ">Failed", ">Skipped"],
        [
            [family, *(counts[family, status] for status in ("passed", "failed", "skipped"))]
            for family in dict.fromkeys(x.family for x in outcomes)
        ],
    )
    for x in failed:
        print(f"FAILED {x.family}: {x.name}: {x.reason}")
    verdict = (
        f"{len(failed)} of {len(outcomes)} checks failed" if failed else "The self-test passed"
    )
    print(f"\n{verdict} in {seconds:.0f} s.")
    return int(bool(failed))
