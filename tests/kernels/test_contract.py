"""Matrix products under every profile."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir import compose
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT64
from anygpu.ir.symbolic.sizes import Scope
from anygpu.runtime.execution import standalone

# Batch, m, k, n, and the operands that are stored transposed.
CASES = {
    "whole tiles": (1, 128, 64, 128, ""),
    "ragged": (1, 67, 37, 131, "b"),
    "few rows": (1, 3, 70, 300, "a"),
    "few columns": (1, 301, 19, 5, "ab"),
    "rows in whole vectors": (1, 112, 21, 19, "a"),
    "batched": (5, 33, 18, 41, "a"),
    "long k": (2, 19, 2051, 23, "b"),
    "many tiles": (1, 1301, 9, 1411, ""),
    "strips": (1, 263, 530, 1100, "a"),
    "matrix and vector": (1, 70, 300, 1, ""),
}


def operands(batch, m, k, n, flipped, dtype=np.float32):
    a = whole(batch, k, m, dtype=dtype) if "a" in flipped else whole(batch, m, k, dtype=dtype)
    b = whole(batch, n, k, low=-2) if "b" in flipped else whole(batch, k, n, low=-2)
    return a, b.astype(dtype)


def product(flipped, multiply):
    def turned(x, name):
        return x.transpose([0, 2, 1]) if name in flipped else x

    return lambda a, b: multiply(turned(a, "a"), turned(b, "b"))


def kernel_names(device, function, *arrays):
    return [x.name for x in compile_graph(graph_of(function, arrays), device.profile).kernels]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_product(each_device, case):
    a, b = operands(*case)
    actual = computed(each_device, product(case[-1], compose.matmul), a, b)
    assert_same(actual, [product(case[-1], np.matmul)(a, b)])


@pytest.mark.parametrize("profile", ["cpu8", "cpu16", "gfx803", "minimal"])
@pytest.mark.parametrize("name", ["ragged", "batched", "long k", "strips"])
def test_a_symbolic_product_serves_other_sizes(device_as, profile, name):
    device, scope, (*sizes, flipped) = device_as(profile), Scope(), CASES[name]
    graph = graph_of(product(flipped, compose.matmul), operands(*sizes, flipped), scope)
    executable, served = standalone.build(device, graph, scope), 0
    for change in (0, 1, 2, 7, 16, 29):
        a, b = operands(*(size + change * (size > 1) for size in sizes), flipped)
        symbols = [symbol.example + change for symbol in scope.symbols]
        if executable.sizes(symbols):
            with standalone.loaded(device, graph, executable, symbols, [a, b]) as ready:
                ready.launch()
                assert_same(ready.results(), [product(flipped, np.matmul)(a, b)])
            served += 1
    assert served >= 3


def test_a_prologue_and_an_epilogue_join_the_product(each_device):
    def layer(x, w, bias):
        return compose.maximum(compose.matmul(x.cast(w.dtype), w) + bias, 0)

    x, w, bias = whole(45, 70, dtype=np.int8), whole(70, 51), whole(51)
    assert_same(computed(each_device, layer, x, w, bias), [np.maximum(x @ w + bias, 0)])


def test_an_epilogue_gathers_rows(device_as):
    def layer(x, w, table, rows, skip):
        return compose.matmul(x, w) + table.take(rows, 0) + skip

    x, w, table, skip = whole(45, 20), whole(20, 52), whole(9, 52), whole(45, 52)
    rows = whole(45, dtype=np.int32, low=0, high=9)
    actual = computed(device_as("gfx803"), layer, x, w, table, rows, skip)
    assert_same(actual, [x @ w + table[rows] + skip])


@pytest.mark.parametrize("profile", ["cpu8", "cpu16", "gfx803", "gen9"])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT64, np.dtype(np.int32)], ids=str)
def test_other_types_sum_without_rounding(device_as, profile, dtype):
    a, b = whole(35, 1100, low=0), whole(1100, 37, low=1)
    actual = computed(device_as(profile), compose.matmul, a.astype(dtype), b.astype(dtype))
    assert_same(actual, [(a @ b).astype(dtype)])


@pytest.mark.parametrize(("name", "symbolic"), [("strips", False), ("ragged", True)])
def test_a_cpu_widens_its_left_operand_in_strips(device, name, symbolic):
    a, b = operands(*CASES[name][:-1], "", BFLOAT16)
    a[:, :, ::3] = 0
    actual = computed(device, compose.matmul, a, b, symbolic=symbolic)
    assert_same(actual, [(a.astype(np.float32) @ b.astype(np.float32)).astype(BFLOAT16)])


def test_a_long_k_is_split_on_a_gpu(device_as):
    case = CASES["long k"]
    names = kernel_names(device_as("gfx803"), product("b", compose.matmul), *operands(*case))
    assert "_part_" in names[0]


def test_what_lies_past_an_edge_does_not_leak_in(each_device):
    a, b = operands(1, 35, 37, 39, "")
    a[0, -1, -1], b[0, -1, -1], a[0, 0, 4] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = (a[..., None] * b[:, None]).sum(axis=2)
    assert_same(computed(each_device, compose.matmul, a, b), [expected])


@pytest.mark.parametrize("profile", ["cpu8", "cpu16"])
@pytest.mark.parametrize("flipped", ["", "a"])
def test_skipping_zeros_keeps_infinities_and_nans(device_as, profile, flipped):
    device, (m, k, n) = device_as(profile), (263, 530, 1100)
    a, b = whole(1, m, k), whole(1, k, n, low=-2)
    a[:, :, ::3] = a[:, 24:48] = a[:, 100:, 200:300] = 0
    a[0, 60, 3] = np.nan  # alone in a step of zeros
    b[0, 3, 5], b[0, 528, 1099], b[0, 201, 600] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("bmk,bkn->bmn", a, b)
    stored = np.ascontiguousarray(a.transpose(0, 2, 1)) if flipped else a
    function = product(flipped, compose.matmul)
    assert "_strips_" in kernel_names(device, function, stored, b)[0]
    assert_same(computed(device, function, stored, b), [expected])


_SLOW = [pytest.param(*x, marks=pytest.mark.slow) for x in (("cpu8", False), ("cpu16", True))]


@pytest.mark.parametrize(("profile", "symbolic"), [("cpu16", False), *_SLOW])
@pytest.mark.parametrize(
    "case", [(1, 1301, 530, 131, ""), (2, 203, 1101, 270, "a"), (19, 37, 150, 70, "")], ids=str
)
def test_a_cpu_fetches_ahead_for_large_operands(device_as, profile, symbolic, case):
    def residual(multiply):
        return lambda a, b, c: [product(case[-1], multiply)(a, b) + c]

    device, arrays = device_as(profile), (*operands(*case), whole(*case[:2], case[3]))
    program = compile_graph(graph_of(residual(compose.matmul), arrays), device.profile)
    assert "PREFETCH_FAR" in program.kernels[0].source
    actual = computed(device, residual(compose.matmul), *arrays, symbolic=symbolic)
    assert_same(actual, residual(np.matmul)(*arrays))


def test_a_cpus_epilogue_reads_a_repeated_row_in_vectors(device_as):
    def by_heads(a, b, bias, scale):
        return (compose.matmul(a, b).reshape([37, 3, 3, 32]) + bias) * scale

    device = device_as("cpu16")
    a, b, bias, scale = arrays = whole(37, 19), whole(19, 288), whole(32), whole(3, 1, 1)
    (kernel,) = compile_graph(graph_of(by_heads, arrays), device.profile).kernels
    assert "offsets" not in kernel.source
    expected = ((a @ b).reshape(37, 3, 3, 32) + bias) * scale
    assert_same(computed(device, by_heads, *arrays), [expected])


def test_a_cpu_reads_a_colour_images_windows_by_table_for_a_filters_gradient(device_as):
    def gradient(image, slopes):
        windows = image.view([27, 144], lambda m, k: [k // 12 + m // 9, k % 12 + m // 3 % 3, m % 3])
        return compose.matmul(windows, slopes)

    device, (image, slopes) = device_as("cpu16"), (arrays := (whole(14, 14, 3), whole(144, 19)))
    (kernel,) = compile_graph(graph_of(gradient, arrays), device.profile).kernels
    assert "shifts" in kernel.source
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3, 3)).reshape(144, 27)
    assert_same(computed(device, gradient, *arrays), [windows.T @ slopes])


@pytest.mark.parametrize(("profile", "n"), [("cpu16", 24), ("cpu16", 96), ("cpu8", 24)])
def test_columns_that_are_no_power_of_two(device_as, profile, n):
    def both_ways(a, b, c):
        return [compose.matmul(a, b) + 1, compose.matmul(a.transpose([1, 0]), c)]

    a, b, c = whole(203, 27), whole(27, n), whole(203, n)
    assert_same(computed(device_as(profile), both_ways, a, b, c), [a @ b + 1, a.T @ c])


@pytest.mark.parametrize("profile", ["cpu8", "cpu16"])
@pytest.mark.parametrize(
    "case",
    [(1, 5, 203, 2128, ""), (2, 8, 336, 531, "b"), (1, 2, 1024, 288, "a"), (1, 3, 160, 2501, "ab")],
    ids=str,
)
def test_a_cpu_streams_a_large_matrix_past_a_few_rows(device_as, profile, case):
    def residual(multiply):
        return lambda a, b, c: [product(case[-1], multiply)(a, b) + c]

    device, arrays = device_as(profile), (*operands(*case), whole(*case[:2], case[3]))
    (kernel,) = compile_graph(graph_of(residual(compose.matmul), arrays), device.profile).kernels
    assert "panels" not in kernel.source
    assert_same(computed(device, residual(compose.matmul), *arrays), residual(np.matmul)(*arrays))


@pytest.mark.parametrize("profile", ["cpu8", "cpu16"])
@pytest.mark.parametrize("width", [16, 12, 8, 7])
def test_a_cpu_reads_windows_in_strips_that_suit_the_images_width(device_as, profile, width):
    def convolved(image, filters):
        def source(m, k):
            return [m // width + k // 15, m % width + k // 5 % 3, k % 5]

        return compose.matmul(image.view([9 * width, 45], source), filters)

    image, filters = arrays = whole(11, width + 2, 5), whole(45, 8)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3, 5)).reshape(-1, 45)
    assert_same(computed(device_as(profile), convolved, *arrays), [windows @ filters])
