"""Long attention in chunks, against NumPy."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import computed, graph_of

from anygpu.compiler import memory
from anygpu.compiler.passes import chunked_attention
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir.compose import exp, iota, matmul, where
from anygpu.ir.graph import Op
from anygpu.kernels.profile import PROFILES, cpu_profile

T = [0, 2, 1]


def attention(q, k, v, upstream):
    """Causal, with the three gradients as TensorFlow writes them."""
    scores = matmul(q, k.transpose(T))
    seen = iota(scores.shape[1:], 1) <= iota(scores.shape[1:], 0)
    scores = where(seen, scores, -1e9)
    weights = exp(scores - scores.max(2, keepdims=True))
    weights = weights / weights.sum(2, keepdims=True)
    output = matmul(weights, v)
    to_output = upstream * output
    to_weights = matmul(to_output, v.transpose(T))
    to_scores = weights * (to_weights - (to_weights * weights).sum(2, keepdims=True))
    to_v = matmul(to_output.transpose(T), weights).transpose(T)
    return [output, matmul(to_scores, k), matmul(to_scores.transpose(T), q), to_v]


def reference(q, k, v, upstream):
    scores = np.einsum("bqd,bkd->bqk", q, k, dtype=float)
    weights = np.exp(scores) * np.tri(*scores.shape[1:])
    weights /= weights.sum(2, keepdims=True)
    output = weights @ v
    to_weights = (upstream * output) @ v.transpose(T)
    to_scores = weights * (to_weights - (to_weights * weights).sum(2, keepdims=True))
    to_v = weights.transpose(T) @ (upstream * output)
    return [output, to_scores @ k, to_scores.transpose(T) @ q, to_v]


def inputs(queries, keys):
    noise = np.random.default_rng(queries).normal
    return [noise(0, 0.7, (2, n, 8)).astype(np.float32) for n in (queries, keys, keys, queries)]


def loops_in(function, arrays):
    graph = optimize(graph_of(function, arrays), cpu_profile(2, 8))
    return sum(node.op is Op.LOOP for node in graph.nodes())


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr(chunked_attention, "LARGEST_WHOLE", 1 << 16)


@pytest.mark.parametrize(
    ("profile", "queries", "keys", "symbolic"),
    [("cpu8", 256, 256, False), ("cpu8", 301, 270, True), ("gfx803", 301, 270, False)],
)
def test_chunks_give_the_whole(device_as, short_is_long, profile, queries, keys, symbolic):
    arrays = inputs(queries, keys)
    assert loops_in(attention, arrays) == 2
    actual = computed(device_as(profile), attention, *arrays, symbolic=symbolic)
    for got, want in zip(actual, reference(*arrays), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)


def test_sums_of_the_scores_are_chunked_too(device, short_is_long):
    def sums(q, k):
        scores = exp(matmul(q, k.transpose(T)))
        return [scores.sum(), scores.sum(1), scores.max(2)]

    q, k = inputs(301, 270)[:2]
    scores = np.exp(np.einsum("bqd,bkd->bqk", q, k, dtype=float))
    assert loops_in(sums, [q, k])
    expected = [scores.sum(), scores.sum(1), scores.max(2)]
    for got, want in zip(computed(device, sums, q, k), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_scores_that_are_wanted_whole_are_computed_once(short_is_long):
    def with_scores(q, k, v, _):
        scores = exp(matmul(q, k.transpose(T)))
        return [matmul(scores, v), scores]

    def both_ways(q, k, v, _):
        scores = exp(matmul(q, k.transpose(T)))
        return matmul(scores / scores.sum(1, keepdims=True) / scores.sum(2, keepdims=True), v)

    assert loops_in(with_scores, inputs(256, 256)) == loops_in(both_ways, inputs(256, 256)) == 0


@pytest.mark.parametrize("profile", [cpu_profile(2, 8), PROFILES["gfx803"]], ids=lambda x: x.name)
def test_scratch_memory_grows_with_the_length(profile):
    def scratch(length):
        program = compile_graph(graph_of(attention, inputs(length, length)), profile)
        spans = memory.lifetimes(program, {*program.parameters, *program.outputs})
        return sum(memory.place(spans, [x.buffer.nbytes for x in spans], 1 << 40)[0])

    assert scratch(4 * 32768) <= 4.1 * scratch(32768) < 32768**2
