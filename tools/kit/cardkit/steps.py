"""Checking a training step that is too large for NumPy, against the builder's run of it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from anygpu.ir.dtypes import FLOATS, Array
from anygpu.ir.graph import Graph

# Rounding turns a deep network's gradients, but hardly changes their lengths.
_TOLERANCES = {"float32": 0.02, "float16": 0.1}


def digest(arrays: Sequence[Array]) -> str:
    """NumPy does not promise the same random numbers in every release."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def norms(graph: Graph, arrays: Sequence[Array], results: Sequence[Array]) -> list[float]:
    """Of each float output, such as the loss, and of the change in each matrix or filter.

    Vectors are left out: the gradient of a bias before a normalisation is rounding noise.
    """
    count = len(graph.outputs)
    outputs = [x for x in results[:count] if x.dtype in FLOATS]
    updates = zip(graph.updates, results[count:], strict=True)
    changes = [new - arrays[k] for k, new in updates if new.ndim > 1 and new.dtype in FLOATS]
    return [float(np.linalg.norm(x.astype(np.float64).ravel())) for x in (*outputs, *changes)]


def deviation(actual: Sequence[float], expected: Sequence[float]) -> float:
    """The largest, as a share of the expected norm. It is NaN if any norm is."""
    ours, theirs = np.array(actual), np.array(expected)
    return float(np.max(np.abs(ours - theirs) / np.maximum(theirs, np.finfo(np.float32).tiny)))


def fault_in(actual: Sequence[float], expected: Sequence[float], precision: str) -> str:
    """Empty if there is none."""
    if (worst := deviation(actual, expected)) <= _TOLERANCES[precision]:
        return ""
    return f"the loss or the length of an update is {worst:.1%} from the CPU device's"
