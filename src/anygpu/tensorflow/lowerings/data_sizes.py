"""For lowerings whose results have sizes that depend on data. `counting` runs them.

Such a lowering has the decorator `sized_by_data`, which keeps its op out of clusters, and ends in
one call of `with_sizes`:

    @sized_by_data("SegmentSum")
    def segment_sum(data: Value, ids: Value) -> list[Value]:
        return with_sizes([ids.max() + 1], lambda count: [sums(data, ids, count)])

If data also decides how much work there is, the decorator is `done_in_rounds`, and the call is
`in_rounds`.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from anygpu.ir.compose import concat
from anygpu.ir.dtypes import INT64, Array
from anygpu.ir.value import Value, broadcast_shapes
from anygpu.tensorflow.lowerings.registry import lowers

_F = TypeVar("_F", bound=Callable[..., Any])
MOST_KEPT = 5
OPS: set[str] = set()
OPS_IN_ROUNDS: set[str] = set()
Progress = tuple[Sequence[Value], Sequence[Value]]  # counts, and the tensors that are kept


@dataclass(frozen=True)
class Request:
    sizes: Value  # int64, with a row for each call of `fill`
    fill: Callable[..., Sequence[Value]]
    kept: tuple[Value, ...]
    advance: Callable[..., Progress] | None = None

    def advanced(self, *arguments: Any) -> Request:
        assert self.advance is not None
        return _request(*self.advance(*arguments), self.fill, self.advance)


_answer = contextvars.ContextVar[Callable[[Request], list[Value]]]("answer")


def sized_by_data(*ops: str, **options: Any) -> Callable[[_F], _F]:
    OPS.update(ops)
    return lowers(*ops, **options)


def done_in_rounds(*ops: str) -> Callable[[_F], _F]:
    OPS_IN_ROUNDS.update(ops)
    return sized_by_data(*ops)


def with_sizes(
    counts: Sequence[Value], fill: Callable[..., Sequence[Value]], *kept: Value
) -> list[Value]:
    """What `fill(*counts, *kept)` gives once the host has read the counts, as symbolic sizes.

    It is called only if the checks before this point have passed. It computes again whatever it
    uses, but for `kept`. If the counts are vectors, it is called for each of their positions, and
    its results are listed one after the other.
    """
    return _answer.get()(_request(counts, kept, fill, None))


def in_rounds(
    start: Progress, advance: Callable[..., Progress], fill: Callable[..., Sequence[Value]]
) -> list[Value]:
    """As `with_sizes`, but while the first count is positive, `advance(*counts, *kept)` gives new
    counts and tensors. These keep their types and ranks, and are never empty."""
    return _answer.get()(_request(*start, fill, advance))


def _request(
    counts: Sequence[Value],
    kept: Sequence[Value],
    fill: Callable[..., Sequence[Value]],
    advance: Callable[..., Progress] | None,
) -> Request:
    assert len(kept) <= MOST_KEPT
    shape = broadcast_shapes((1,), *(x.shape for x in counts))
    columns = [x.cast(INT64).broadcast(shape).reshape([*shape, 1]) for x in counts]
    return Request(concat(columns, 1), fill, tuple(kept), advance)


@contextmanager
def answering(answer: Callable[[Request], list[Value]]) -> Iterator[None]:
    outside = _answer.set(answer)
    try:
        yield
    finally:
        _answer.reset(outside)


def by_evaluating(evaluate: Callable[[Value], Array]) -> Callable[[Request], list[Value]]:
    """An answer for checking lowerings without a device."""

    def answer(request: Request) -> list[Value]:
        rows = evaluate(request.sizes).tolist()
        while request.advance and rows[0][0] > 0:
            request = request.advanced(*rows[0], *request.kept)
            rows = evaluate(request.sizes).tolist()
        return [x for row in rows for x in request.fill(*row, *request.kept)]

    return answer
