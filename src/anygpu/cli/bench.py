"""`anygpu bench`: our kernels against the device's own peaks, and beside other libraries."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict

from anygpu.analysis import bench, cases, clblast
from anygpu.cli import summary
from anygpu.cli.common import best_device, print_table
from anygpu.cli.main import positive
from anygpu.messages import progress
from anygpu.runtime.measuring import peaks
from anygpu.tensorflow.loading import startup

_CLBLAST, _STOCK = "CLBlast", "TensorFlow CPU"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="the cases whose names hold one of these")
    parser.add_argument("--all", action="store_true", help="every case, not a few of each family")
    parser.add_argument("--rounds", type=positive, default=7, help="the best of this many counts")
    parser.add_argument("--alone", action="store_true", help="leave out CLBlast and TensorFlow")
    summary.declare_json(parser)


def _print(results: Sequence[bench.Result], best: peaks.Peaks) -> None:
    print(
        f"Measured peaks: {best.flops / 1e9:.0f} GFLOP/s in float32, "
        f"{best.bandwidth / 1e9:.1f} GB/s, {best.launch * 1e6:.1f} us for a launch\n"
    )
    others = [x for x in (_CLBLAST, _STOCK) if any(x in result.seconds for result in results)]
    rows = []
    for x in results:
        ours, arithmetic = x.seconds[bench.OURS], [f"{x.flops / 1e9:.1f}", f"{x.share_of_peak:.0%}"]
        rows.append(
            [
                x.name,
                f"{ours * 1e3:.3f}",
                *(arithmetic if x.flops else ["", ""]),
                f"{x.bandwidth / 1e9:.1f}",
                f"{x.share_of_bandwidth:.0%}",
                *(f"{x.seconds[name] / ours:.2f}x" if name in x.seconds else "" for name in others),
            ]
        )
    own = ["Case", ">ms", ">GFLOP/s", ">Of peak", ">GB/s", ">Of bandwidth"]
    print_table([*own, *(f">Against {name}" for name in others)], rows)


def _stock_tensorflow() -> bench.Peer:
    startup.keep_stock()
    importlib.import_module("tensorflow").config.set_visible_devices([], "GPU")
    from anygpu.tensorflow.benchmark import peers

    return peers.prepare


def run(options: argparse.Namespace) -> int:
    chosen = cases.matching(options.words) if options.words or options.all else cases.OVERVIEW
    best_device()  # a mistake in the choice shows before TensorFlow's long import
    peers: dict[str, bench.Peer] = {}
    if not options.alone and importlib.util.find_spec("tensorflow"):
        peers[_STOCK] = _stock_tensorflow()
    device, results = summary.open_device(), []
    if not options.alone and (library := clblast.library()):
        peers[_CLBLAST] = functools.partial(clblast.prepare, library, device)
    if not options.json:
        print(summary.heading(device), flush=True)
    best = peaks.measure(device, options.rounds)
    with progress("timing", len(chosen)) as advance:
        for case in chosen:
            results.append(bench.measure(case, device, peers, best, options.rounds))
            advance(1)
    if options.json:
        figures = {"peaks": asdict(best), "cases": list(map(asdict, results))}
        print(json.dumps(summary.facts(device) | figures, indent=1))
    else:
        _print(results, best)
    return 0
