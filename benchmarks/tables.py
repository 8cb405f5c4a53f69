"""The cells' figures as Markdown, and the checks that they measure the same work."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rows import COLUMNS, ROWS

Cell: TypeAlias = Mapping[str, Any]  # what `cell.py` wrote; or "error", or "over" with a limit
Cells: TypeAlias = Mapping[str, Mapping[str, Cell]]  # by row, then by column

# Rounding grows from step to step, also between two back ends of stock TensorFlow.
_LOSS_TOLERANCES = (1e-3, 5e-3, 2e-2)
# PyTorch's recurrent layers have a second bias, which is 2% of the smallest model.
_WEIGHTS_TOLERANCE = 0.025


def faults(cells: Cells) -> Iterator[str]:
    """PyTorch starts from other weights, so only the size of its model is compared."""
    for row, found in cells.items():
        yield from (f"{row}, {name}: {x['error']}" for name, x in found.items() if "error" in x)
        measured = {name: x for name, x in found.items() if "samples" in x}
        keras = [name for name in ("stock", "xla", "anygpu", "unpatched") if name in measured]
        for name, cell in measured.items() if keras else ():
            base = measured[keras[0]]
            if not math.isclose(cell["weights"], base["weights"], rel_tol=_WEIGHTS_TOLERANCE):
                yield f"{row}, {name}: {cell['weights']} weights, against {base['weights']}"
            triples = zip(cell["losses"], base["losses"], _LOSS_TOLERANCES, strict=True)
            if name in keras and not all(math.isclose(a, b, rel_tol=x) for a, b, x in triples):
                yield f"{row}, {name}: losses {cell['losses']}, against {base['losses']}"


def _median(cell: Cell) -> float:
    return float(statistics.median(cell["samples"]))


def _step(cell: Cell) -> str:
    low, _, high = statistics.quantiles(cell["samples"], method="inclusive")
    milliseconds = _median(cell) * 1e3
    digits = 0 if milliseconds >= 100 else 1 if milliseconds >= 10 else 2
    return f"{milliseconds:.{digits}f} ±{(high - low) / 2 / _median(cell):.0%}"


def _text(cell: Cell | None, figure: Callable[[Cell], str]) -> str:
    if cell is None:
        return ""
    if "samples" in cell:
        return figure(cell)
    return f"timed out ({cell['over']:.0f} s)" if "over" in cell else "failed"


def step_text(cell: Cell | None) -> str:
    return _text(cell, _step)


def _ratio(found: Mapping[str, Cell], others: Sequence[str]) -> str:
    """Against the fastest of the others."""
    times = [_median(found[name]) for name in others if "samples" in found.get(name, {})]
    if not times or "samples" not in found.get("anygpu", {}):
        return ""
    return f"{min(times) / _median(found['anygpu']):.2f}"


def _table(headings: Sequence[str], lines: Sequence[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|---|" + "--:|" * (len(headings) - 1)
    yield from (f"| {' | '.join(map(str, line))} |" for line in lines)


def markdown(cells: Cells, machine: str) -> str:
    columns = [name for name in COLUMNS if any(name in found for found in cells.values())]
    titles, steps, firsts = [COLUMNS[name].title for name in columns], [], []
    for name, row in ROWS.items():
        if not (found := cells.get(name)):
            continue
        head = [row.title, row.batch_size]
        times = [step_text(found.get(x)) for x in columns]
        ratios = [_ratio(found, x) for x in (["stock"], ["stock", "xla"], ["pytorch", "compiled"])]
        peak = found.get("anygpu", {}).get("peak")
        steps.append([*head, *times, *ratios, "" if peak is None else math.ceil(peak / 2**20)])
        starts = (_text(found.get(x), lambda cell: f"{cell['first_step']:.1f}") for x in columns)
        firsts.append([*head, *starts])
    every = [cell for found in cells.values() for cell in found.values()]
    facts = dict.fromkeys(x[key] for key in ("device", "software") for x in every if key in x)
    against = ["Against stock", "Against stock or XLA", "Against PyTorch's best"]
    return "\n".join(
        [
            "; ".join([machine, *facts]) + ".",
            "\nThe median step in ms, ± half the range between the quartiles:\n",
            *_table(["Model", "Batch", *titles, *against, "Device peak, MiB"], steps),
            "\nThe first step in seconds, with empty caches. With the speed patches off, anygpu"
            " finds the kernels of the column before it.\n",
            *_table(["Model", "Batch", *titles], firsts),
        ]
    )
