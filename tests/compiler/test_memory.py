"""The placement of scratch buffers."""

from __future__ import annotations

import itertools

import numpy as np
from graphs import graph_of
from hypothesis import given
from hypothesis import strategies as st

from anygpu.analysis import estimate
from anygpu.compiler.memory import ALIGNMENT, Lifetime, place
from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import UINT8
from anygpu.kernels.profile import PROFILES
from anygpu.kernels.work import Buffer


def placed(requests, limit):
    spans = [Lifetime(Buffer(UINT8, size), first, first + more) for first, more, size in requests]
    return spans, *place(spans, [size for *_, size in requests], limit)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 3000)), max_size=25),
    st.integers(256, 8192),
)
def test_buffers_that_live_together_lie_apart(requests, limit):
    spans, blocks, places = placed(sorted(requests), limit)
    found = [(x, *at, at[1] + x.buffer.count) for x, at in zip(spans, places, strict=True)]
    for _, block, start, end in found:
        assert start % ALIGNMENT == 0
        assert end <= blocks[block]
    for (a, block, start, end), (b, other, begin, finish) in itertools.combinations(found, 2):
        if block == other and a.first <= b.last and b.first <= a.last:
            assert end <= begin or finish <= start
    for block, size in enumerate(blocks):
        largest = max(x.buffer.count for x, own, *_ in found if own == block)
        assert size <= max(limit, largest + ALIGNMENT)


def test_a_chain_needs_room_for_two_buffers():
    _, blocks, _ = placed([(time, 1, 1024) for time in range(20)], 1 << 20)
    assert blocks == [2048]


def test_a_test_of_all_gradients_keeps_no_more_activations_alive():
    def backward(dy, *inputs):
        gradients = []
        for x in inputs:
            gradients.append(compose.matmul(x.transpose([1, 0]), dy))
            dy = compose.matmul(dy, compose.narrow(x, 0, 0, 64))
        is_finite = compose.concat([(abs(x) < np.inf).min().reshape([1]) for x in gradients], 0)
        return [compose.where(is_finite.min(), x, 0) for x in gradients]

    x = np.broadcast_to(np.float32(0), (1 << 16, 64))
    program = compile_graph(graph_of(backward, [x] * 9), PROFILES["sm86"])
    assert estimate.peak_memory(program) < (9 + 4) * x.nbytes  # all 7 would make it 16
