"""Place scratch buffers in blocks, so that those which are not live together share memory."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anygpu.compiler.program import Program
from anygpu.kernels.kernel import Launches, Repeat, kernels_in
from anygpu.kernels.work import Buffer

ALIGNMENT = 256
_PAGE = 4096


@dataclass(frozen=True)
class Lifetime:
    buffer: Buffer
    first: int  # the launches between which the buffer holds a value, both included
    last: int


def lifetimes(program: Program, external: set[Buffer]) -> list[Lifetime]:
    """Of the scratch buffers, by first use. One that is uploaded is live from the start."""
    uploaded = {*program.parameters, *program.literals}
    spans: dict[Buffer, tuple[int, int]] = {}
    kernels = program.kernels
    for time, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer not in external:
                first = spans[buffer][0] if buffer in spans else 0 if buffer in uploaded else time
                spans[buffer] = (first, len(kernels) if buffer in program.outputs else time)
    for start, end in _repeats(program.launches, 0):
        # What enters or leaves is live in all iterations.
        for buffer, (first, last) in spans.items():
            if first < start <= last or first <= end < last:
                spans[buffer] = (min(first, start), max(last, end))
    return sorted(
        (Lifetime(buffer, *span) for buffer, span in spans.items()), key=lambda x: x.first
    )


def _repeats(launches: Launches, time: int) -> Iterator[tuple[int, int]]:
    for launch in launches:
        end = time + len(list(kernels_in((launch,))))
        if isinstance(launch, Repeat):
            yield from _repeats(launch.launches, time)
            yield time, end - 1
        time = end


def place(
    spans: Sequence[Lifetime], sizes: Sequence[int], block_limit: int
) -> tuple[list[int], list[tuple[int, int]]]:
    """The blocks' sizes, and each buffer's (block, offset). A lone buffer may exceed the limit."""
    blocks: list[int] = []
    free: list[list[tuple[int, int]]] = []  # for each block: its holes' starts and ends, sorted
    live: list[tuple[int, int, int, int]] = []  # a heap of (last use, block, start, end)
    places, endless = [], sum(sizes) + len(sizes) * _PAGE  # more than all buffers can fill
    for span, size in zip(spans, sizes, strict=True):
        while live and live[0][0] < span.first:
            _, block, start, end = heapq.heappop(live)
            _give_back(free[block], start, end)
        size = -(-size // ALIGNMENT) * ALIGNMENT
        # Without a gap, arrays that one kernel walks together compete for the same cache sets.
        room = size + (0 if size % _PAGE else 3 * ALIGNMENT)
        for block, holes in enumerate(free):
            hole = next(k for k, (start, end) in enumerate(holes) if end - start >= room)
            if holes[hole][0] + size <= max(block_limit, blocks[block]):
                break
        else:
            block, hole = len(blocks), 0
            blocks.append(0)
            free.append([(0, endless)])
        offset, end = free[block][hole]
        free[block][hole : hole + 1] = [(offset + room, end)] * (offset + room < end)
        heapq.heappush(live, (span.last, block, offset, offset + room))
        blocks[block] = max(blocks[block], offset + size)
        places.append((block, offset))
    return blocks, places


def _give_back(holes: list[tuple[int, int]], start: int, end: int) -> None:
    first = last = bisect.bisect(holes, (start, end))
    if last < len(holes) and holes[last][0] == end:
        end, last = holes[last][1], last + 1
    if first and holes[first - 1][1] == start:
        start, first = holes[first - 1][0], first - 1
    holes[first:last] = [(start, end)]
