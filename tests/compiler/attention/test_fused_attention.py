"""Fused attention, against NumPy's result for the graph as it was written."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of

from anygpu.analysis import estimate, traffic
from anygpu.compiler.program import compile_graph, optimize
from anygpu.ir import evaluate
from anygpu.ir.attention import AttentionNode
from anygpu.ir.compose import exp, iota, log, matmul, where
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT64
from anygpu.ir.symbolic.sizes import Scope
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES, cpu_profile

CPU = cpu_profile(2, 8)
BY_HEAD, TURNED = [0, 2, 1, 3], [0, 1, 3, 2]


def softmax(scores):
    powers = exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Layer:
    """Attention over [batch, length, heads, channels], with gradients as TensorFlow writes them."""

    queries: int = 70
    keys: int = 83
    depth: int = 8
    channels: int = 12
    batch: int = 2
    heads: int = 3
    shared: bool = False  # one head of keys and values
    causal: bool = True
    padded: bool = False  # the first sequence at its end, the second at its start
    masking: str = "select"  # or "add"; "twice" selects again after the softmax
    filler: float = -1e9
    bias: str = ""  # the axes that it has, of "bhqk"
    dropout: bool = False
    keys_first: bool = False
    dtype: np.dtype = FLOAT32

    def arrays(self):
        random, grid = np.random.default_rng(0), (self.batch, self.heads, self.queries, self.keys)
        own = 1 if self.shared else self.heads
        shapes = [
            (self.batch, self.queries, self.heads, self.depth),
            (self.batch, self.keys, own, self.depth),
            (self.batch, self.keys, own, self.channels),
            (self.batch, self.queries, self.heads, self.channels),
            [size if name in self.bias else 1 for name, size in zip("bhqk", grid, strict=True)],
        ]
        is_real = np.ones((self.batch, 1, 1, self.keys), bool)
        is_real[0, ..., 9:] = is_real[-1, ..., :37] = False
        return [*(random.normal(0, 1, x).astype(self.dtype) for x in shapes), is_real]

    def __call__(self, *inputs):
        q, k, v, upstream = (x.transpose(BY_HEAD) for x in inputs[:4])
        k, v = (x.broadcast([*q.shape[:2], *x.shape[2:]]) for x in (k, v))
        bias, is_real = inputs[4:]
        if self.keys_first:
            scores = matmul(k, q.transpose(TURNED)).transpose(TURNED)
        else:
            scores = matmul(q, k.transpose(TURNED))
        scale, square = self.depth**-0.5, scores.shape[2:]
        scores = (
            scores.widened() * scale + bias.widened() if self.bias else scores.widened() * scale
        )
        seen = iota(square, 1) <= iota(square, 0) if self.causal else iota(square, 0) >= 0
        seen = seen & is_real if self.padded else seen
        if self.masking == "add":
            scores = scores + where(seen, 0, seen.cast(FLOAT32) + self.filler)
        else:
            scores = where(seen, scores, self.filler)

        def kept(x):
            x = where(seen, x, 0) if self.masking == "twice" else x
            if not self.dropout:
                return x
            count = iota([x.size], 0, UINT64)
            bits = apply("philox", 7, count >> 2, 0, count & 3).reshape(x.shape)
            return where(bits >= 1 << 30, x / 0.75, 0)

        weights = softmax(scores)
        used = kept(weights).cast(self.dtype)
        to_weights = kept(matmul(upstream, v.transpose(TURNED)).widened())
        to_scores = weights * (to_weights - (to_weights * weights).sum(-1, keepdims=True))
        to_scores = to_scores if self.masking == "add" else where(seen, to_scores, 0)
        to_product = (to_scores * scale).cast(self.dtype)
        stacks = [
            matmul(used, v),
            matmul(to_product, k),
            matmul(to_product.transpose(TURNED), q),
            matmul(upstream.transpose(TURNED), used).transpose(TURNED),
        ]
        over = [k for k, name in enumerate("bhqk") if name not in self.bias]
        return [*(x.transpose(BY_HEAD) for x in stacks), *[to_scores.sum(over)] * bool(self.bias)]


LAYERS = {
    "causal": Layer(),
    "whole tiles": Layer(128, 128, 32, 32),
    "no mask": Layer(causal=False, keys_first=True),
    "padding": Layer(causal=False, padded=True),
    "rows without keys": Layer(padded=True, keys=150, bias="hqk", dropout=True),
    "rows of NaN": Layer(padded=True, filler=-np.inf),
    "rows of zeros": Layer(padded=True, filler=-np.inf, masking="twice"),
    "added mask": Layer(padded=True, masking="add", queries=140),
    "weak mask": Layer(filler=-3.0, keys=150),
    "bias of a sequence": Layer(bias="bqk"),
    "bias of the keys": Layer(bias="bk"),
    "bias of a head": Layer(bias="h", shared=True, masking="twice"),
    "whole bias": Layer(bias="bhqk", batch=1, heads=1),
    "one channel": Layer(depth=1, channels=1),
    "wide heads": Layer(depth=80, channels=127, heads=2),
    "float16": Layer(dtype=FLOAT16, depth=16, channels=36),
    "bfloat16": Layer(dtype=BFLOAT16, dropout=True),
}


def passes_in(graph, profile=CPU):
    return [x.attention for x in optimize(graph, profile).nodes() if isinstance(x, AttentionNode)]


def assert_close(actual, function, arrays, dtype=FLOAT32):
    tolerance = {FLOAT32: 1e-5, FLOAT16: 2**-9, BFLOAT16: 2**-6}[dtype]
    for got, want in zip(actual, evaluate.run(graph_of(function, arrays), arrays), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = got.astype(float), want.astype(float)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("name", LAYERS)
def test_the_passes_mean_what_the_graph_meant(name):
    layer, arrays = LAYERS[name], LAYERS[name].arrays()
    graph = graph_of(layer, arrays)
    roles = Counter(type(x.role).__name__ for x in passes_in(graph))
    assert roles["Forward"] == 1 and 2 <= roles["Backward"] <= 2 + bool(layer.bias)
    assert_close(evaluate.run(optimize(graph, CPU), arrays), layer, arrays, layer.dtype)


@pytest.mark.parametrize(
    ("profile", "name", "symbolic"),
    [
        ("cpu8", "rows without keys", True),
        ("gfx803", "rows of zeros", False),
        *(
            pytest.param(profile, name, k % 3 == 1, marks=pytest.mark.slow)
            for profile in ("cpu16", "gfx803")
            for k, name in enumerate(LAYERS)
            if (profile, name) != ("gfx803", "rows of zeros")
        ),
        *(
            pytest.param(x, "wide heads", False, marks=pytest.mark.slow)
            for x in ("cpu4", "minimal")
        ),
    ],
)
def test_the_kernels_give_the_same(device_as, profile, name, symbolic):
    layer, arrays = LAYERS[name], LAYERS[name].arrays()
    actual = computed(device_as(profile), layer, *arrays, symbolic=symbolic)
    assert_close(actual, layer, arrays, layer.dtype)
    assert_same(computed(device_as(profile), layer, *arrays, symbolic=symbolic), actual)


@pytest.mark.parametrize(
    ("unit", "layer"),
    [
        ("mma80", Layer(37, 45, 8, 8, 1, 2, dtype=FLOAT16)),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (
                ("mma80", Layer(37, 70, 36, 5, padded=True, bias="hqk")),
                ("wmma11", Layer(37, 70, 16, 20, padded=True, dtype=BFLOAT16)),
                ("wmma12", Layer(64, 64, 7, 16, dropout=True, dtype=FLOAT16)),
                ("dpas8", Layer(37, 70, 16, 40, bias="hqk", dtype=FLOAT16)),
                ("dpas16", Layer(37, 70, 72, 9, dtype=BFLOAT16)),
            )
        ),
    ],
)
def test_matrix_units_give_the_same(device_as, unit, layer):
    device, arrays = device_as("sm86"), layer.arrays()
    device.profile = replace(device.profile, matrix=unit, tf32=layer.dtype == FLOAT32)
    kernels = compile_graph(graph_of(layer, arrays), device.profile).kernels
    assert sum(x.name.startswith("attention") and unit in x.source for x in kernels) >= 3
    rounded = FLOAT16 if layer.dtype == FLOAT32 else layer.dtype  # TF32 has as many bits
    assert_close(computed(device, layer, *arrays), layer, arrays, rounded)


@pytest.mark.parametrize("profile", ["cpu8", "gfx803"])
def test_bad_scores_spoil_their_own_rows_and_hidden_tiles_are_not_read(device_as, profile):
    layer = Layer(40, 200, bias="qk", batch=1, heads=1)
    arrays = layer.arrays()
    forward = lambda *inputs: layer(*inputs)[:1]  # noqa: E731
    arrays[4][..., 3, 2], arrays[4][..., 35, 33], arrays[4][..., 39, :34] = np.nan, np.inf, -np.inf
    (output,) = computed(device_as(profile), forward, *arrays)
    assert np.flatnonzero(np.isnan(output[0, :, 0]).all(1)).tolist() == [3, 35]
    assert_close([output], forward, arrays)

    clean, spoiled = layer.arrays(), layer.arrays()
    spoiled[2][:, 128:] = np.nan
    assert_close(computed(device_as(profile), forward, *spoiled), forward, clean)


def test_a_diagonal_is_proved_only_for_a_constant_behind_it():
    def diagonal(mask, chosen=lambda seen, scores: where(seen, scores, -7)):
        def attend(q, k):
            scores = matmul(q, k)
            seen = mask(*(iota(scores.shape, axis) for axis in range(3)))
            return matmul(softmax(chosen(seen, scores)), k.transpose([0, 2, 1]))

        arrays = [np.zeros(shape, np.float32) for shape in ((2, 200, 4), (2, 4, 300))]
        found = passes_in(graph_of(attend, arrays))[0].role.diagonal
        return found and (found.slope, found.offset, found.score)

    assert diagonal(lambda _, i, j: j <= i) == (1, 1, -7)
    assert diagonal(lambda _, i, j: ~(i + 100 < j) & (i - j < 16)) == (1, 101, -7)
    assert diagonal(lambda _, i, j: j < 50) == (0, 50, -7)
    assert diagonal(lambda _, i, j: j >= i) is None
    assert diagonal(lambda _, i, j: (j <= i) | (j >= 290)) is None
    assert diagonal(lambda n, i, j: j <= i + n) is None
    assert diagonal(lambda _, i, j: j.cast(np.dtype("i1")) <= i.cast(np.dtype("i1"))) is None
    assert diagonal(lambda _, i, j: j <= i, lambda seen, x: where(seen, x, x - 7)) is None


def _stacked(q, k, v):
    return matmul(softmax(matmul(matmul(softmax(matmul(q, k)), v), k)), v)


def _two_products(q, k, v):
    return matmul(softmax(apply("tanh", matmul(q, k)) + matmul(v, k)), v)


def _with_entropy(q, k, v):
    weights = softmax(matmul(q, k))
    return [matmul(weights, v), (weights * weights).sum(), (weights + 1).sum(1)]


def _with_weights(q, k, v):
    weights = softmax(matmul(q, k))
    return [matmul(weights, v), weights]


def _symmetric(q, k, v):
    scores = matmul(q, k)
    return matmul(softmax(scores + scores.transpose([0, 2, 1])), v)


def _sliced(q, k, v):
    return matmul(softmax(matmul(q, k)).view([2, 39, 40], lambda *at: at), v)


def _classifier(q, k, v):
    weights = softmax(matmul(q, k))
    reward = iota(weights.shape, 2, FLOAT32)
    to_logits = weights * (reward - (reward * weights).sum(2, keepdims=True))
    return [matmul(to_logits, v), matmul(to_logits.transpose([0, 2, 1]), q)]


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (_stacked, 2),
        (_two_products, 1),
        (_with_entropy, 3),
        (_with_weights, 0),
        (_symmetric, 0),
        (_sliced, 0),
        (_classifier, 0),
    ],
)
def test_other_patterns_are_fused_or_left_alone(function, passes):
    noise = np.random.default_rng(1).normal
    arrays = [noise(0, 1, x).astype(np.float32) for x in ((2, 40, 4), (2, 4, 40), (2, 40, 4))]
    graph = graph_of(function, arrays)
    assert len(passes_in(graph)) == passes
    assert_close(evaluate.run(optimize(graph, CPU), arrays), function, arrays)


def _by_logarithm(scores, over=(3, 4), otherwise=0):
    """As Keras writes a softmax over several axes."""
    greatest = scores.max(over, keepdims=True)
    shift = where(abs(greatest) < np.inf, greatest, otherwise)
    return exp(scores - (log(exp(scores - shift).sum(over, keepdims=True)) + shift))


def _by_division(scores):
    powers = exp(scores - scores.max((3, 4), keepdims=True))
    return powers / powers.sum((3, 4), keepdims=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("normalized", "filler", "masks_again", "passes"),
    [
        (_by_division, -1e9, False, 3),
        (_by_logarithm, -1e9, False, 3),  # a fully masked row's weights are all 1
        (_by_logarithm, -1e6, False, 3),  # and here their sum is a little off
        (_by_logarithm, -np.inf, False, 3),
        (_by_logarithm, -np.inf, True, 3),
        (lambda x: _by_logarithm(x, over=(2, 4)), -1e9, False, 0),
        (lambda x: _by_logarithm(x, over=(4,)), -1e9, False, 0),
        (lambda x: _by_logarithm(x, otherwise=1), -1e9, False, 0),
    ],
)
def test_a_softmax_over_two_axes(normalized, filler, masks_again, passes, symbolic):
    def attend(q, k, v, upstream, seen):
        def kept(x):
            return where(seen, x, 0) if masks_again else x

        batch, *sides = seen.shape
        grid = [batch, sides[0] * sides[1], sides[2] * sides[3]]
        q, k, v, upstream = (
            x.reshape([batch, x.shape[1] * x.shape[2], 4]) for x in (q, k, v, upstream)
        )
        turned = matmul(k, q.transpose([0, 2, 1])).reshape([batch, *sides[2:], *sides[:2]])
        weights = normalized(where(seen, turned.transpose([0, 3, 4, 1, 2]), filler))
        terms = weights * kept(matmul(upstream, v.transpose([0, 2, 1])).reshape(seen.shape))
        to_scores = (terms + weights * (-terms).sum((3, 4), keepdims=True)).reshape(grid)
        output = matmul(kept(weights).reshape(grid), v)
        return [output, matmul(to_scores, k), matmul(to_scores.transpose([0, 2, 1]), q)]

    random, queries, keys = np.random.default_rng(2), (2, 6, 7, 4), (2, 9, 5, 4)
    arrays = [random.normal(0, 1, x).astype(np.float32) for x in (queries, keys, keys, queries)]
    arrays.append(random.random((2, 6, 7, 9, 5)) < 0.7)
    arrays[4][1, 0] = False
    graph = graph_of(attend, arrays, Scope(sizes_change=True) if symbolic else None)
    assert len(passes_in(graph)) == passes
    if not symbolic:
        assert_close(evaluate.run(optimize(graph, CPU), arrays), attend, arrays)


def test_one_program_serves_all_lengths_but_the_shortest():
    layer, scope = Layer(), Scope(sizes_change=True)
    compile_graph(graph_of(layer, layer.arrays(), scope), PROFILES["gfx803"])
    lengths = [x for x in scope.symbols if x.example in (layer.queries, layer.keys)]
    fixed = [text for text, x in scope.guards.items() if "==" in text and x.answer]
    assert not [text for text in fixed for x in lengths if x.key in text]
    short = replace(layer, queries=1)
    assert not passes_in(graph_of(short, short.arrays()))


def _program(layer, profile):
    arrays = replace(layer, queries=2, keys=2).arrays()
    for k, length in enumerate([layer.queries, layer.keys, layer.keys, layer.queries]):
        arrays[k] = np.broadcast_to(arrays[k][:, :1], (layer.batch, length, *arrays[k].shape[2:]))
    sides = zip("qk", (layer.queries, layer.keys), strict=True)
    square = [length if name in layer.bias else 1 for name, length in sides]
    arrays[4] = np.broadcast_to(arrays[4][..., :1, :1], [*arrays[4].shape[:2], *square])
    arrays[5] = np.ones((layer.batch, 1, 1, layer.keys), bool)
    return compile_graph(graph_of(layer, arrays), PROFILES[profile])


@pytest.mark.parametrize("profile", ["gfx803", "sm86"])
def test_launches_bytes_and_memory_grow_with_the_length_at_most(profile):
    layer = Layer(1024, 1024, 64, 64, 8, 8)
    program = _program(layer, profile)
    assert len(program.kernels) == 4
    assert sum(traffic.of(x).moved for x in program.kernels) < 0.3e9
    longer = _program(replace(layer, queries=4096, keys=4096, dropout=True), profile)
    assert estimate.peak_memory(longer) <= 4.01 * estimate.peak_memory(program)
