"""`anygpu inspect`: what the GPUs' compilers make of the schedules, and how long they may take."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from anygpu.analysis import cases, estimate
from anygpu.cli.common import print_table
from anygpu.cli.step import read
from anygpu.cli.summary import declare_json
from anygpu.compiler.program import compile_graph
from anygpu.ir.graph import Graph
from anygpu.kernels.kernel import program_source
from anygpu.messages import counted, size_text, time_text
from anygpu.runtime.execution.step_file import SUFFIX
from anygpu.tensorflow.benchmark import tracing


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        help=f"saved steps, models ({', '.join(tracing.TRAININGS)}), "
        "or the benchmark's cases whose names hold one of these",
    )
    parser.add_argument("--target", choices=(*estimate.CARDS, "all"), default="gfx803")
    parser.add_argument("--brief", action="store_true", help="leave out the table of kernels")
    parser.add_argument("--source", action="store_true", help="print the OpenCL C too")
    declare_json(parser)


def _graphs(words: Sequence[str]) -> dict[str, Graph]:
    files = [word for word in words if word.endswith(SUFFIX)]
    named = [word for word in words if word in tracing.TRAININGS]
    rest = [word for word in words if word not in (*files, *named)]
    graphs = {x.name: x.graph() for x in (cases.matching(rest) if rest or not words else [])}
    graphs |= {file: read(Path(file)).graph for file in files}
    steps = tracing.traced([tracing.TRAININGS[name] for name in named]) if named else []
    return graphs | {name: step.graph for name, step in zip(named, steps, strict=True)}


def _result(name: str, graph: Graph, target: str, with_source: bool) -> dict[str, Any]:
    program = compile_graph(graph, estimate.profile_of(target))
    found = sorted(estimate.figures(program, target), key=lambda x: -x.seconds)
    kernels = [
        {"name": x.kernel.name, "launches": x.launches, **asdict(x.report)}
        | {"bytes_moved": x.traffic.moved, "coalescing": x.traffic.coalescing, "fill": x.fill}
        | {"estimated_seconds": x.seconds, "bound": max(x.bounds, key=x.bounds.__getitem__)}
        | {"shortfalls": list(x.shortfalls())}
        | ({"source": program_source([x.kernel])} if with_source else {})
        for x in found
    ]
    head = {"name": name, "target": target, **estimate.totals(program, found)}
    head["matrix_share"] = estimate.matrix_share(found)
    return head | {"estimated_seconds": estimate.parts(found), "kernels": kernels}


def _row(x: dict[str, Any]) -> list[object]:
    share = x["multiply_add_share"]
    return [
        x["name"].rpartition("_")[0],
        *(x[key] for key in ("launches", "registers", "spills", "local_bytes", "waves")),
        "" if share is None else f"{share:.0%}",
        size_text(x["bytes_moved"]),
        f"{x['coalescing']:.0%}",
        time_text(x["estimated_seconds"]),
        x["bound"],
    ]


def _print(result: dict[str, Any], is_brief: bool) -> None:
    parts, kernels = result["estimated_seconds"], result["kernels"]
    print(f"{result['name']} for {result['target']}")
    for source in (x["source"] for x in kernels if "source" in x):
        print(source)
    if not is_brief:
        headings = "Kernel >Launches >Registers >Spills >Local >Waves >Multiply-adds >Moved"
        print_table([*headings.split(), ">Coalesced", ">Estimate", "Bound"], map(_row, kernels))
    for x in kernels:
        for shortfall in x["shortfalls"]:
            print(f"  {x['name']} {shortfall}")
    print(
        f"  {counted(result['launches'], 'launch')}, {size_text(result['bytes_moved'])} moved, "
        f"{size_text(result['peak_memory'])} of memory, "
        f"{result['matrix_share']:.0%} of the multiply-adds on matrix units\n"
        f"  Estimate for the {estimate.CARDS[result['target']].name}: "
        f"{time_text(sum(parts.values()))} "
        f"({', '.join(f'{name} {time_text(seconds)}' for name, seconds in parts.items())})\n",
        flush=True,
    )


def run(options: argparse.Namespace) -> int:
    results = []
    for name, graph in _graphs(options.words).items():
        for target in estimate.CARDS if options.target == "all" else [options.target]:
            results.append(_result(name, graph, target, options.source))
            if not options.json:
                _print(results[-1], options.brief)
    if options.json:
        print(json.dumps(results, indent=1))
    return 0
