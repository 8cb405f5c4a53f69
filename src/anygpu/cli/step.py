"""`anygpu step`: time a saved step, and check it against NumPy. It needs no TensorFlow."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from anygpu.analysis import steps
from anygpu.analysis.errors import AnalysisError
from anygpu.cli import summary
from anygpu.cli.common import print_table
from anygpu.cli.main import CommandError, positive
from anygpu.ir.graph import Invalid
from anygpu.runtime.execution import step_file
from anygpu.runtime.execution.step_file import SavedStep


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, help="written by ANYGPU_SAVE_STEPS=FOLDER")
    parser.add_argument("--rounds", type=positive, default=5, help="the best of this many counts")
    parser.add_argument(
        "--no-check", action="store_true", help="leave out NumPy, which needs much memory and time"
    )
    summary.declare_json(parser)


def read(path: Path) -> SavedStep:
    try:
        return step_file.read(path)
    except (Invalid, OSError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _row(path: Path, x: steps.Result) -> list[object]:
    verdict = "" if x.faults is None else "failed" if x.faults else "passed"
    return [path, x.updated_elements, x.launches, f"{x.seconds * 1e3:.2f}", verdict]


def run(options: argparse.Namespace) -> int:
    saved = [(path, read(path)) for path in options.files]  # a wrong name shows before long work
    device, check, results = summary.open_device(), not options.no_check, []
    for path, step in saved:
        try:
            results.append((path, steps.measure(device, step, options.rounds, check)))
        except AnalysisError as error:
            raise CommandError(f"cannot run {path}: {error}") from None
        except MemoryError as error:
            raise CommandError(f"out of memory: {error}") from None
    if options.json:
        listed = [{"file": str(path), **asdict(x)} for path, x in results]
        print(json.dumps(summary.facts(device) | {"steps": listed}, indent=1))
    else:
        print(summary.heading(device), end="\n\n")
        headings = ["Step", ">Updated elements", ">Launches", ">ms", "Check"]
        print_table(headings, (_row(path, x) for path, x in results))
        for path, x in results:
            for fault in x.faults or ():
                print(f"FAILED {path}: {fault}")
    return int(any(x.faults for _, x in results))
