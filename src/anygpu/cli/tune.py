"""`anygpu tune`: a long search for the schedules of a script's largest products."""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from anygpu.cli import summary
from anygpu.cli.common import best_device, print_table
from anygpu.cli.main import CommandError, positive
from anygpu.cli.step import read
from anygpu.ir.symbolic.sizes import Scope, hint
from anygpu.kernels.schedules import choices
from anygpu.kernels.section import Tunable
from anygpu.messages import counted, say
from anygpu.runtime.device import Device
from anygpu.runtime.execution.step_file import SUFFIX, SavedStep
from anygpu.runtime.measuring import long_search


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=positive, default=300, help="for the whole search")
    parser.add_argument(
        "--stop-after", type=positive, metavar="SECONDS", help="end the script after this long"
    )
    parser.add_argument("script", type=Path, help=f"a Python script, or saved steps (*{SUFFIX})")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def _steps_of(script: Path, arguments: Sequence[str], limit: int | None) -> list[SavedStep]:
    if script.suffix == SUFFIX:
        return [read(file) for file in (script, *map(Path, arguments))]
    if not script.is_file():
        raise CommandError(f"there is no script {script}")
    say(f"running {script} to see its steps. Press Ctrl-C once it is training, or let it end")
    with tempfile.TemporaryDirectory() as folder:
        ours = {"ANYGPU_SAVE_STEPS": folder, "ANYGPU_TUNE": "0"}
        variables = {**os.environ, **ours, "ANYGPU_VISIBLE_DEVICES": best_device()[1]}
        with subprocess.Popen([sys.executable, script, *arguments], env=variables) as child:
            try:
                status = child.wait(limit)
            except (KeyboardInterrupt, subprocess.TimeoutExpired):
                status = 0
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(10)
                child.kill()
        steps = [read(file) for file in sorted(Path(folder).glob(f"*{SUFFIX}"))]
    if not steps:
        ending = f"ended with status {status} and " * bool(status)
        raise CommandError(f"{script} {ending}ran no Keras step or tf.function on the device")
    return steps


def _search(device: Device, hot: Sequence[tuple[Tunable, Scope]], seconds: int) -> list[list[str]]:
    rows: list[list[str]] = []
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("tuning", total=len(hot))
        advance = functools.partial(bar.advance, task)
        for tunable, outcome in long_search.search(device, hot, seconds, advance):
            bar.update(task, completed=len(rows) + 1)
            work = tunable.work
            sizes = "x".join(str(hint(x.extent)) for x in (work.batch, work.m, work.k, work.n))
            if outcome is None:
                rows.append([tunable.title, sizes, "", "", "no room to try it"])
                continue
            order = "changed" if choices.reorders(outcome.fastest, device.profile) else "kept"
            figures = [f"{outcome.speedup:.2f}x", str(outcome.rejected)]
            rows.append([tunable.title, sizes, *figures, order])
    return rows


def run(options: argparse.Namespace) -> int:
    steps = _steps_of(options.script, options.arguments, options.stop_after)
    device = summary.open_device()
    hot = long_search.products_of(device, steps)
    print(summary.heading(device), end="\n\n", flush=True)
    if not hot:
        print(f"No product in {counted(len(steps), 'step')} is large enough to gain from tuning.")
        return 0
    rows = _search(device, hot, options.seconds)
    print_table(["Product", "Batch, m, k, n", ">Speed-up", ">Rejected", "Order of sums"], rows)
    print("\nLater runs on this device and driver use these schedules.")
    return 0
