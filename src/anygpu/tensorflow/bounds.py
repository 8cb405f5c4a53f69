"""Bounds on integers that are data, such as sequence lengths.

Their values never select a plan. If they arrive in host memory, the plan carries the bound and
the shim checks it on each call. If the device computes them, they are clamped.
"""

from __future__ import annotations

import contextvars
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from anygpu.ir.build import known_scalar
from anygpu.ir.compose import maximum, minimum
from anygpu.ir.dtypes import INT32, INT64, UINT8
from anygpu.ir.graph import LiteralNode, Node, Op
from anygpu.ir.sizes import Expr, Size
from anygpu.ir.value import Value
from anygpu.runtime.binding import Sizes, Slot
from anygpu.runtime.native import lib
from anygpu.tensorflow.registry import require


@dataclass(frozen=True)
class Bound:
    """Every element of `source` must lie from 0 to `limit`."""

    source: Node
    limit: Size
    name: str


_collected = contextvars.ContextVar[list[Bound]]("bounds")


@contextmanager
def collecting() -> Iterator[list[Bound]]:
    """Gather the bounds that lowerings state. An inner use keeps its own from the outer one."""
    found: list[Bound] = []
    outside = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(outside)


def bounded(x: Value, limit: Size, name: str) -> Value:
    """`x` as int64, for a lowering that needs its elements to lie from 0 to `limit`."""
    if x.size == 0:
        return x.cast(INT64)
    source = x.node
    while source.op is Op.RESHAPE or (source.op is Op.CAST and source.dtype == INT64):
        source = source.operands[0]
    uniform = known_scalar(source)
    known = source.elements if isinstance(source, LiteralNode) else ()
    if elements := known if uniform is None else (uniform,):
        for k, element in enumerate(elements):
            problem = f"{name}[{k}] is {element}, but must be from 0 to {limit}"
            require(0 <= (element if isinstance(element, Expr) else int(element)) <= limit, problem)
        return x.cast(INT64)
    _collected.get([]).append(Bound(source, limit, name))
    return minimum(maximum(x.cast(INT64), 0), limit)


def checkable(bounds: Sequence[Bound], slots: Mapping[Node, Slot]) -> list[tuple[int, Bound]]:
    """Those on inputs in host memory, each with its input's number."""
    return [
        (slots[x.source].number, x)
        for x in bounds
        if x.source in slots and slots[x.source].on_host and x.source.dtype in (INT32, INT64)
    ]


def commands(checks: Sequence[tuple[int, Bound]], sizes: Sizes) -> list[int]:
    words = []
    for number, bound in checks:
        words += [lib.AG_CHECK, number, sizes(bound.limit)]
        words += sizes.words(bound.name.encode() + b"\0", UINT8)
    return words
