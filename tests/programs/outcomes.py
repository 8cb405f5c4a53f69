"""What a worker reports about a program, and how two such reports differ."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]
_GRADIENT_TOLERANCE = 1e-5  # of the largest element; all else is whole numbers, and exact


@dataclass
class Call:
    values: Arrays = field(default_factory=dict)  # results, gradients and variables, by name
    error: str | None = None  # its type
    message: str = ""
    spoiled: list[str] = field(default_factory=list)  # variables that a failed cluster changed


@dataclass
class Outcome:
    calls: list[Call] = field(default_factory=list)
    evidence: set[str] = field(default_factory=set)  # what ran where
    death: str | None = None  # how the process crashed or hung


def difference(stock: Outcome, ours: Outcome) -> str | None:
    """The first one. The text before its colon says what kind it is."""
    if ours.death:
        return ours.death
    for number, (expected, actual) in enumerate(zip(stock.calls, ours.calls, strict=True)):
        if expected.error != actual.error:
            kind = f"{actual.error or 'no error'} for {expected.error or 'no error'}"
            return f"{kind}: call {number}, {actual.message or expected.message}"
        if actual.spoiled:
            return f"a failed call changed variables: call {number}, {actual.spoiled}"
        if expected.values.keys() != actual.values.keys():
            return f"other results: call {number}, {[*actual.values]} for {[*expected.values]}"
        for name, want in expected.values.items():
            if not _agree(name, want, got := actual.values[name]):
                return f"wrong value: call {number}, {name} is {got.tolist()}, not {want.tolist()}"
    return None


def _agree(name: str, want: np.ndarray, got: np.ndarray) -> bool:
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    if "gradient" not in name:
        return np.array_equal(want, got)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol=0, atol=_GRADIENT_TOLERANCE * scale, equal_nan=True)
