"""The benchmark's cases that both sides run, how they are checked, and how all is timed."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from anygpu.analysis.cases import memory
from anygpu.analysis.cases.attention import Attention
from anygpu.analysis.cases.case import Case
from anygpu.analysis.cases.convolutions import Convolution
from anygpu.analysis.cases.products import Product
from anygpu.analysis.cases.recurrent import Recurrent
from anygpu.ir import evaluate
from anygpu.ir.dtypes import Array
from anygpu.runtime.selftest.comparison import difference
from cardkit.manifest import Manifest
from cardkit.supervisor import Result

# Of a result's largest element, against NumPy in float32.
_TOLERANCES = {"float32": 1e-3, "tf32": 2**-6, "float16": 2**-6}
_ROUNDS = 5

_FULL = (
    Product(4096, 4096, 4096),
    Product(1024, 4096, 4096, "b"),
    Product(1023, 1025, 1027),
    Product(1, 4096, 4096),
    *Convolution(28, 128, 128, 3).with_gradients(),
    *Convolution(28, 512, 128, 1).with_gradients(),
    Recurrent("lstm", 200, 1, 50, backward=True),
    Recurrent("lstm", 50, 64, 128, backward=True),
    Recurrent("lstm", 50, 64, 512, backward=True),
    Attention(64, 128, 64, backward=True),
    Attention(32, 1024, 64, backward=True),
    memory.AddRelu(4096),
    memory.Transpose(4096),
    memory.Sum(4096, 4096, axis=1),
    memory.Sum(262144, 64, axis=0),
)
_SMALL = (
    Product(37, 129, 53, "b"),
    *Convolution(6, 8, 16, 3, batch=2).with_gradients(),
    Recurrent("lstm", 5, 2, 16, backward=True),
    Attention(2, 16, 8, backward=True),
    memory.AddRelu(64),
    memory.Transpose(64),
    memory.Sum(64, 32, axis=1),
)


def chosen(manifest: Manifest) -> Sequence[Case]:
    return _SMALL if manifest.is_small else _FULL


def _expected(case: Case, arrays: Sequence[Array]) -> list[Array]:
    """NumPy takes longer than all else, so the workers share its results."""
    file = Path(os.environ["CARDKIT_SCRATCH"], case.name.replace("/", " by ") + ".npz")
    if not file.exists():
        np.savez(partial := file.with_name("partial.npz"), *evaluate.run(case.graph(), arrays))
        partial.replace(file)
    with np.load(file) as stored:
        return [stored[name] for name in stored.files]


def fault_in(results: Sequence[Array], case: Case, arrays: Sequence[Array], precision: str) -> str:
    """Empty if there is none."""
    pairs = zip(results, _expected(case, arrays), strict=True)
    faults = (difference(actual, wanted, _TOLERANCES[precision]) for actual, wanted in pairs)
    return "; ".join(filter(None, faults))


def timed(launch: Callable[[], object], finish: Callable[[], object], manifest: Manifest) -> Result:
    """The median of some rounds of launches in a row, after three that raise the clocks."""

    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            launch()
        finish()
        return (time.perf_counter() - start) / repeats

    repeats, each_round, rounds = 1, 0.002 if manifest.is_small else 0.06, []
    finish()
    for _ in range(3 + _ROUNDS):
        rounds.append(seconds(repeats))
        repeats = max(int(each_round / rounds[-1]), 1)
    counted = rounds[-_ROUNDS:]
    return {"status": "passed", "seconds": statistics.median(counted), "rounds": counted}
