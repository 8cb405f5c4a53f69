"""The passes that save memory traffic: each keeps the values, and has its effect."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir.compose import full, matmul, maximum, pad
from anygpu.ir.value import apply
from anygpu.kernels.profile import PROFILES, cpu_profile

IMAGE = whole(6, 20, 24, 32)
NCHW = [0, 3, 1, 2]


def kernels_of(function, *arrays):
    return compile_graph(graph_of(function, arrays), cpu_profile(2, 8)).kernels


def test_sums_over_one_tensor_share_a_pass(each_device):
    def sums(x):
        return [x.sum([0, 1, 2]), (x * x).sum([0, 1, 2]), x.sum(3), (x + 1).sum(3)]

    over = (0, 1, 2)
    expected = [IMAGE.sum(over), (IMAGE * IMAGE).sum(over), IMAGE.sum(3), (IMAGE + 1).sum(3)]
    assert_same(computed(each_device, sums, IMAGE), expected)


def test_a_large_tensor_is_read_once_for_all_its_sums():
    x = np.zeros((4096, 512), np.float32)
    kernels = kernels_of(lambda x: [x.sum(0), (x * x).sum(0)], x)
    assert sum(any(b.count == x.size for b in kernel.buffers) for kernel in kernels) == 1


def test_a_cheap_value_of_a_large_tensor_is_not_stored(device):
    def centred(x):
        shifted = x - x.max([0, 1, 2], keepdims=True)
        return [(shifted * shifted.min([0, 1, 2], keepdims=True)).sum([0, 1, 2])]

    shifted = IMAGE - IMAGE.max((0, 1, 2))
    assert_same(
        computed(device, centred, IMAGE), [(shifted * shifted.min((0, 1, 2))).sum((0, 1, 2))]
    )
    assert all(
        b.count < IMAGE.size for kernel in kernels_of(centred, IMAGE) for b in kernel.written
    )


def test_channels_first_compiles_to_the_same_kernels():
    def block(x, w, first):
        y = matmul(x, w).transpose(NCHW) if first else matmul(x, w)
        y = maximum(y - y.sum([0, 2, 3] if first else [0, 1, 2], keepdims=True), 0)
        return [matmul(y.transpose([0, 2, 3, 1]) if first else y, w)]

    last, first = (
        kernels_of(lambda x, w, f=f: block(x, w, f), IMAGE, whole(32, 32)) for f in (0, 1)
    )
    assert [x.name for x in first] == [x.name for x in last]


@pytest.mark.parametrize("name", ["cpu8", "gfx803"])
def test_padded_gradients_add_piece_by_piece(device_as, name):
    a, b, c = whole(5, 4), whole(5, 9), whole(5, 3)
    widths = [(0, 12), (2, 5), (13, 0)]

    def total(*pieces):
        x, y, z = (pad(x, [(0, 0), pair]) for x, pair in zip(pieces, widths, strict=True))
        return [x + y + z]

    expected = sum(np.pad(x, [(0, 0), pair]) for x, pair in zip((a, b, c), widths, strict=True))
    assert_same(computed(device_as(name), total, a, b, c), [expected])


def test_a_result_larger_than_the_cache_is_streamed_on_a_cpu(device):
    x = whole(1100, 4096)
    assert_same(computed(device, lambda x: [x * 2], x), [x * 2])
    for profile in (device.profile, PROFILES["gfx803"]):
        (kernel,) = compile_graph(graph_of(lambda x: [x * 2], [x]), profile).kernels
        assert ("STREAM" in kernel.source) != profile.is_gpu


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_sum_of_products_is_one_product(device, symbolic):
    def gradient(x, y):
        return matmul(x.transpose([0, 1, 3, 2]), y).sum([0, 1])

    x, y = whole(2, 3, 20, 24), whole(2, 3, 20, 17)
    assert_same(
        computed(device, gradient, x, y, symbolic=symbolic), [np.einsum("abkm,abkn->mn", x, y)]
    )
    assert len(kernels_of(gradient, x, y)) == 1


@pytest.mark.parametrize(("exponent", "is_a_gradients"), [(2, False), (3, False), (2, True)])
def test_a_small_power_is_multiplied_out(each_device, exponent, is_a_gradients):
    def power(x):
        return apply(
            "pow", x, full(x.shape, exponent + 1, x.dtype) - 1 if is_a_gradients else exponent
        )

    x = np.array([0, -0.0, -1.7, 0.3, -1e15, 1e25, -1e-30, np.inf, -np.inf, np.nan], np.float32)
    assert "pow" not in kernels_of(power, x)[0].source
    (actual,) = computed(each_device, power, x)
    with np.errstate(over="ignore"):
        expected = np.power(x.astype(np.float64), exponent).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2e-7)
    assert np.array_equal(np.signbit(actual[:-1]), np.signbit(expected[:-1]))
