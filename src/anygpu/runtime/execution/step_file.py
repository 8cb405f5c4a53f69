"""A training step in a file: gzipped JSON with the graph and a few statistics of each input.

No weights or samples are kept. Inputs are drawn again from the statistics.
"""

from __future__ import annotations

import gzip
import json
import os
import zlib
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from anygpu.ir import saved
from anygpu.ir.dtypes import FLOATS, Array, DType
from anygpu.ir.graph import Graph, Invalid
from anygpu.ir.symbolic.sizes import Scope, hint

SUFFIX = ".step"
_FORMAT, _VERSION = "anygpu step", 1


@dataclass(frozen=True)
class Spread:
    """What an input's finite elements are like."""

    lowest: float = 0
    highest: float = 0
    mean: float = 0
    deviation: float = 0

    @staticmethod
    def of(array: Array) -> Spread:
        if array.dtype not in FLOATS:
            return Spread(int(array.min()), int(array.max())) if array.size else Spread()
        wide = array.astype(np.float64)
        if not (x := wide[np.isfinite(wide)]).size:
            return Spread()
        return Spread(*map(float, (x.min(), x.max(), x.mean(), x.std())))

    def draw(self, random: np.random.Generator, shape: list[int], dtype: DType) -> Array:
        if dtype not in FLOATS:
            low, high = int(self.lowest), int(self.highest)
            return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))
        x = random.standard_normal(shape, np.float32) * self.deviation + self.mean
        return np.asarray(np.clip(x, self.lowest, self.highest)).astype(dtype)


@dataclass(frozen=True)
class SavedStep:
    graph: Graph
    scope: Scope
    spreads: tuple[Spread, ...]  # one for each parameter

    @property
    def symbols(self) -> list[int]:
        return [symbol.example for symbol in self.scope.symbols]

    def example(self) -> Graph:
        """The graph with each symbol's example in its place."""
        return saved.decode(saved.encode(self.graph, self.scope), with_symbols=False)[0]

    def arrays(self) -> list[Array]:
        random = np.random.default_rng(0)
        return [
            spread.draw(random, list(map(hint, x.shape)), x.dtype)
            for x, spread in zip(self.graph.parameters, self.spreads, strict=True)
        ]


def to_bytes(step: SavedStep) -> bytes:
    data = {"format": _FORMAT, "version": _VERSION, "inputs": list(map(astuple, step.spreads))}
    text = json.dumps(data | saved.encode(step.graph, step.scope), separators=(",", ":"))
    return gzip.compress(text.encode(), mtime=0)


def write(path: Path, step: SavedStep) -> None:
    """A reader sees the whole file or none of it."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(to_bytes(step))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> SavedStep:
    """Raises `Invalid` with the reason, or `OSError`."""
    packed = path.read_bytes()
    try:
        data = json.loads(gzip.decompress(packed))
    except (OSError, EOFError, ValueError, zlib.error, RecursionError):
        raise Invalid("it is damaged, or is not a saved step") from None
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise Invalid("it is not a saved step")
    if data.get("version") != _VERSION:
        raise Invalid(f"it has version {data.get('version')}, and this release reads {_VERSION}")
    graph, scope = saved.decode(data)
    inputs = data.get("inputs")
    is_listed = isinstance(inputs, list) and len(inputs) == len(graph.parameters)
    if not is_listed or not all(map(_is_spread, inputs or ())):
        raise Invalid("its inputs are not described")
    return SavedStep(graph, scope, tuple(Spread(*x) for x in inputs or ()))


def _is_spread(x: object) -> bool:
    if not isinstance(x, list) or len(x) != 4:
        return False
    return all(isinstance(number, (int, float)) for number in x) and x[0] <= x[1]
