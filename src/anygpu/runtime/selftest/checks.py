"""The self-test's table: small graphs that reach each schedule of each kernel family.

Sizes are ragged, so every edge of a tile is met. Inputs are small whole numbers wherever that
makes every order of a sum give the same bits, and then a result must equal NumPy's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anygpu.ir import build, compose
from anygpu.ir.compose import item, matmul, where
from anygpu.ir.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT64,
    Array,
    DType,
)
from anygpu.ir.graph import Graph
from anygpu.ir.library import convolution, ordering, winograd
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Scope, Size
from anygpu.ir.value import Value, apply

Values = Sequence[Value]


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: DType = FLOAT32
    bounds: tuple[int, int] = (-3, 4)  # of its whole numbers; the second is left out


@dataclass(frozen=True)
class Check:
    family: str
    name: str
    function: Callable[..., Values]
    inputs: tuple[Input, ...]
    tolerance: float = 0  # as a share of the result's largest element
    is_small: bool = True  # enough so for a simulator
    is_symbolic: bool = False

    @property
    def title(self) -> str:
        return f"{self.family}: {self.name}"

    def arrays(self) -> list[Array]:
        random = np.random.default_rng(0)
        return [random.integers(*x.bounds, x.shape).astype(x.dtype) for x in self.inputs]

    def graph(self, scope: Scope | None = None) -> Graph:
        """With a scope, a symbolic check has a symbol for each size above 1."""
        sizes = dict.fromkeys(size for x in self.inputs for size in x.shape if size > 1)
        symbols = {size: scope.symbol(size) for size in sizes} if scope and self.is_symbolic else {}
        inputs = [
            compose.parameter(f"x{k}", [symbols.get(size, size) for size in x.shape], x.dtype)
            for k, x in enumerate(self.inputs)
        ]
        return Graph(tuple(x.node for x in inputs), tuple(x.node for x in self.function(*inputs)))


def _floats(*shapes: tuple[int, ...], dtype: DType = FLOAT32) -> tuple[Input, ...]:
    return tuple(Input(shape, dtype) for shape in shapes)


def _functions(x: Value) -> Values:
    names = "exp expm1 tanh sin cos atan erf".split()
    positive = "log log1p sqrt rsqrt".split()
    return [*(apply(f, x / 3) for f in names), *(apply(f, abs(x) + 0.5) for f in positive)]


def _random_bits(x: Value) -> Values:
    return [apply("philox", x, compose.iota(x.shape, 0, UINT64), x * x, x & 3)]


def _widened(x: Value) -> Values:
    wide, position = x.cast(INT64), compose.iota(x.shape, 0, INT64)
    return [wide < 5, wide >= 0, position < 20]


def _tiny_halves(x: Value, halves: Value) -> Values:
    """Float16 has denormals from 2^-24 to 2^-14. Each is written, read and rounded to."""
    denormals = halves.bitcast(FLOAT16)
    return [(x * 2.0**-26).cast(FLOAT16), denormals.cast(FLOAT32), denormals + denormals]


def _chain(x: Value, y: Value) -> Values:
    """Each step reads what other work-items wrote in the step before."""
    for _ in range(3):
        x = compose.concat([x.sum(0, keepdims=True), x], 0).transpose([1, 0])
    return [x + y.max()]


def _crossed(x: Value, y: Value) -> Values:
    return [x.transpose([0, 2, 1]) * y]


def _maps() -> Iterator[Check]:
    def mixed(x: Value, y: Value) -> Values:
        return [where(x > y, x * y + x, y - x), x < y]

    yield Check("map", "broadcast", mixed, _floats((13, 31), (31,)))
    yield Check("map", "symbolic sizes", mixed, _floats((13, 31), (13, 1)), is_symbolic=True)
    yield Check("map", "vectors", mixed, _floats((1301, 516), (516,)), is_small=False)
    yield Check("map", "functions", _functions, _floats((67,)), 1e-5)
    for dtype in (FLOAT16, BFLOAT16, FLOAT64, INT64, UINT8):
        yield Check("map", dtype.name, mixed, (Input((9, 36), dtype, (0, 9)),) * 2)
    tiny = Input((29, 40), bounds=(-4096, 4097)), Input((29, 40), UINT16, (1, 1024))
    yield Check("map", "float16 denormals", _tiny_halves, tiny)
    yield Check("map", "random bits", _random_bits, (Input((37,), UINT64, (0, 2**40)),))
    yield Check("map", "widened integers", _widened, (Input((37,), INT32, (-9, 9)),))
    yield Check("map", "chained steps", _chain, _floats((5, 7), (9,)))
    unrelated = _floats((40_003,), (70, 600))
    yield Check("map", "side by side", lambda x, y: [x + 1, y.sum(1)], unrelated, is_small=False)
    yield Check("map", "transpose", lambda x: [x.transpose([0, 2, 1]) + 1], _floats((2, 67, 45)))
    yield Check("map", "transpose in squares", _crossed, _floats((2, 131, 127), (127, 131)))
    yield Check("map", "packed float16", mixed, _floats((29, 40), (29, 1), dtype=FLOAT16))
    yield Check("map", "packed", mixed, _floats((29, 36), (36,)), is_symbolic=True)
    yield Check(
        "map",
        "gather and pad",
        lambda x, i: [compose.pad(x.take(i, 0), [(1, 2), (3, 0)])],
        (Input((11, 19)), Input((23,), INT32, (-2, 13))),
    )


def _reductions() -> Iterator[Check]:
    def totals(*axes: int) -> Callable[[Value], Values]:
        return lambda x: [x.sum(axes) * 2, x.max(axes)]

    yield Check("reduce", "short rows", totals(1), _floats((71, 7)))
    yield Check("reduce", "rows", totals(1), _floats((11, 131)))
    yield Check("reduce", "symbolic rows", totals(1), _floats((5, 67)), is_symbolic=True)
    yield Check("reduce", "long rows", totals(1), _floats((2, 2053)))
    yield Check("reduce", "packed rows", totals(1), _floats((11, 132)))
    yield Check("reduce", "packed columns", totals(0), _floats((523, 20)))
    yield Check("reduce", "in stages", totals(0, 1), _floats((131, 139)))
    yield Check("reduce", "columns", totals(0), _floats((13, 67)))
    yield Check("reduce", "long columns", totals(0), _floats((523, 19)))
    yield Check("reduce", "shared columns", totals(0), _floats((2101, 5)))
    yield Check("reduce", "symbolic columns", totals(0), _floats((301, 9)), is_symbolic=True)
    yield Check("reduce", "around the middle", totals(0, 2), _floats((7, 3, 67)))
    yield Check("reduce", "channels", totals(0, 1, 2), _floats((7, 57, 55, 96)), is_small=False)
    yield Check("reduce", "millions", totals(0), _floats((3_000_001,)), is_small=False)
    for dtype in (FLOAT16, FLOAT64, INT64):
        yield Check("reduce", dtype.name, totals(1), _floats((3, 131), dtype=dtype))
    yield Check(
        "reduce",
        "NaN and truth",
        lambda x: [where(x > 98, np.nan, x).min(1), (x > 98).max(1)],
        (Input((9, 67), bounds=(0, 100)),),
    )


def _rows() -> Iterator[Check]:
    def centred(x: Value) -> Values:
        shifted = x - x.max(-1, keepdims=True)
        return [shifted * shifted.sum(-1, keepdims=True)]

    yield Check("rows", "short", centred, _floats((821, 5)))
    yield Check("rows", "symbolic", centred, _floats((3, 21, 67)), is_symbolic=True)

    def mirrored(x: Value) -> Values:
        y = x / (abs(x) + 1).sum(-1, keepdims=True)
        return [y, y.view(y.shape, lambda i, j: [i, 63 - j]) - y.max(-1, keepdims=True)]

    yield Check("rows", "packed", centred, _floats((67, 64)))
    yield Check("rows", "lanes that meet", mirrored, _floats((67, 64)), 1e-6)
    yield Check("rows", "long", centred, _floats((2, 2053)))


def _products() -> Iterator[Check]:
    def plain(a: Value, b: Value) -> Values:
        return [matmul(a, b)]

    def layer(a: Value, b: Value, bias: Value) -> Values:
        return [compose.maximum(matmul(a, b) + bias, 0)]

    def turned(a: Value, b: Value) -> Values:
        return [matmul(a.transpose([0, 2, 1]), b.transpose([0, 2, 1]))]

    def masked(a: Value, b: Value) -> Values:
        b = where(compose.iota(b.shape, 0) < 17 * compose.iota(b.shape, 1), b, 0)
        left, right = (x.reshape([1, x.shape[0] * x.shape[1], x.shape[2]]) for x in (a, b))
        return [Value(build.contract(left.transpose([0, 2, 1]).node, right.node, is_masked=True))]

    def flagged(a: Value, b: Value, marks: Value) -> Values:
        flags = marks < -1
        product = build.contract(where(flags, a, 0).node, b.node)
        return [Value(replace(product, operands=(*product.operands, flags.node)))]

    family = "contraction"
    yield Check(family, "masked rows", flagged, _floats((1, 267, 9), (1, 9, 12), (267, 1)))
    yield Check(family, "masked iterations", masked, _floats((37, 3, 12), (37, 3, 20)))
    yield Check(family, "ragged", layer, _floats((67, 19), (19, 35), (35,)))
    yield Check(family, "in vectors", layer, _floats((36, 24), (24, 68), (68,)))
    yield Check(family, "transposed vectors", turned, _floats((1, 20, 36), (1, 24, 20)))
    yield Check(family, "split sums", plain, _floats((9, 388), (388, 12)))
    yield Check(family, "transposed batches", turned, _floats((2, 9, 33), (2, 21, 9)))
    yield Check(family, "few rows", plain, _floats((3, 18), (18, 83)))
    yield Check(family, "few columns", plain, _floats((83, 18), (18, 5)))
    yield Check(family, "symbolic sizes", plain, _floats((35, 21), (21, 37)), is_symbolic=True)
    yield Check(family, "float64", plain, _floats((20, 12), (12, 36), dtype=FLOAT64))
    for name, function, inputs in (  # a matrix unit need not round its sums as IEEE 754 does
        ("float16", plain, _floats((20, 40), (40, 24), dtype=FLOAT16)),
        ("transposed bfloat16", turned, _floats((1, 19, 24), (1, 21, 19), dtype=BFLOAT16)),
    ):
        yield Check(family, name, function, inputs, 2**-16)
    yield Check(family, "long sums", plain, _floats((19, 2051), (2051, 23)), is_small=False)
    yield Check(family, "large", layer, _floats((1301, 72), (72, 1412), (1412,)), is_small=False)
    yield Check(
        family, "large, ragged", turned, _floats((3, 41, 771), (3, 773, 41)), is_small=False
    )


def _convolutions() -> Iterator[Check]:
    def check(family: str, name: str, size: int, channels: int, stride: int) -> Check:
        outputs, is_direct = -(-size // stride), family == "contraction"
        shape = convolution.Geometry(
            (size,) * 2, (outputs,) * 2, (3, 3), (stride,) * 2, (1, 1), (1, 1)
        )
        method = convolution if is_direct else winograd

        def function(x: Value, filters: Value, dy: Value) -> Values:
            return [
                method.convolve(x, filters, shape),
                method.input_gradient(dy, filters, shape),
                method.filter_gradient(x, dy, shape),
            ]

        batch = 1 if size < 8 else 5
        inputs = _floats(
            (batch, size, size, channels),
            (3, 3, channels, channels + 4),
            (batch, outputs, outputs, channels + 4),
        )
        return Check(family, name, function, inputs, 0 if is_direct else 1e-4, size < 8)

    yield check("contraction", "strided convolution", 7, 3, 2)
    yield check("contraction", "large convolution", 29, 60, 1)
    yield check("mix", "Winograd's convolution", 5, 2, 1)
    yield check("mix", "large Winograd's convolution", 27, 64, 1)


def _column_sums() -> Iterator[Check]:
    def check(name: str, producer: Callable[..., Value], inputs: tuple[Input, ...]) -> Check:
        def with_statistics(*operands: Value) -> Values:
            x = producer(*operands).widened()
            rows, count = range(x.rank - 1), x.size // x.shape[-1]
            deviations = x - x.sum(rows) / count
            return [x, (deviations * deviations).sum(rows), x.sum(rows)]

        return Check("columns", name, with_statistics, inputs, 1e-4, is_small=False)

    def convolved(x: Value, filters: Value) -> Value:
        shape = convolution.Geometry((13, 15), (13, 15), (3, 3), (1, 1), (1, 1), (1, 1))
        return winograd.convolve(x, filters, shape)

    yield check("of a map", Value.__mul__, _floats((1901, 36), (36,)))
    yield check("of a product", compose.matmul, _floats((501, 5), (5, 132)))
    yield check("of a float16 product", compose.matmul, _floats((601, 8), (8, 111), dtype=FLOAT16))
    yield check("of Winograd's tiles", convolved, _floats((8, 13, 15, 2), (3, 3, 2, 43)))


def _scatters() -> Iterator[Check]:
    def check(name: str, function: str, rows: int, count: int, width: int) -> Check:
        inputs = (
            Input((rows, width)),
            Input((count,), INT32, (-1, rows + 1)),
            Input((count, width)),
        )
        return Check(
            "scatter",
            name,
            lambda x, indices, rows: [compose.scatter(x, indices, rows, function)],
            inputs,
            is_small=count < 1000,
        )

    yield check("last update wins", "replace", 11, 37, 5)
    yield check("crowded rows", "add", 1, 203, 3)
    yield check("embedding gradient", "add", 301, 9001, 35)


def _scans() -> Iterator[Check]:
    def along(axis: int) -> Callable[[Value], Values]:
        return lambda x: [ordering.running(x, name, axis) for name in ("add", "maximum")]

    yield Check("scan", "rows", along(1), _floats((5, 131)))
    yield Check("scan", "columns", along(0), _floats((67, 9)))
    yield Check("scan", "in stages", along(0), _floats((4507,)))
    yield Check("scan", "a million", along(0), _floats((1_000_003,)), is_small=False)


def _sorts() -> Iterator[Check]:
    def check(name: str, rows: int, length: int, count: int) -> Check:
        keys = (Input((rows, length), bounds=(-50, 50)),)
        is_small = length < 1000
        return Check("sort", name, lambda x: [ordering.argsort(x, True, count)], keys, 0, is_small)

    yield check("short rows", 11, 19, 19)
    yield check("merged runs", 1, 601, 601)
    yield check("the first few", 2, 301, 5)
    yield check("long rows", 3, 50_021, 50_021)


def _recurrent(x: Value, weights: Value, lengths: Value) -> Values:
    def step(iteration: Size, state: list[Value]) -> tuple[Values, Values]:
        new = apply("tanh", (item(x, iteration) + matmul(state[0], weights)) / 32)
        new = where(lengths > compose.full((), iteration, INT32), new, state[0])
        return [new], [new]

    last, emitted = loop(x.shape[0], [item(x, 0)], step)
    return [*last, *emitted]


def _loops() -> Iterator[Check]:
    def check(name: str, steps: int, rows: int, units: int) -> Check:
        lengths = Input((rows, 1), INT32, (1, steps + 1))
        inputs = (*_floats((steps, rows, units), (units, units)), lengths)
        return Check("recurrence", name, _recurrent, inputs, 1e-4, rows * units < 200)

    def running(x: Value) -> Values:
        return loop(x.shape[0], [item(x, 0)], lambda t, s: ([s[0] + item(x, t)], s))[1]

    def meeting(x: Value) -> Values:
        return loop(3, [x], lambda _, s: ([s[0] - s[0].max(0, keepdims=True) * s[0]], []))[0]

    # In the next two, rows meet. So even at a small size they take a launch for each iteration.
    def gates(x: Value, weights: Value) -> Values:
        def iterate(t: Size, state: list[Value]) -> tuple[Values, Values]:
            turned = state[0].view(state[0].shape, lambda i, j: [x.shape[1] - 1 - i, j])
            z = matmul(turned, weights).reshape([x.shape[1], 3, x.shape[2]])
            a, b, c = (item(z.transpose([1, 0, 2]), k) / 32 for k in range(3))
            return [apply("tanh", a * b + c + item(x, t))], state

        return loop(x.shape[0], [item(x, 0)], iterate)[1]

    def two_gradients(x: Value, weights: Value) -> Values:
        def iterate(t: Size, state: list[Value]) -> tuple[Values, Values]:
            a = apply("tanh", state[0] / 32 + item(x, t))
            a += state[1].view(a.shape, lambda i, j: [x.shape[1] - 1 - i, j]) / 4
            return [matmul(compose.concat([a, -a * a], 1), weights.transpose([1, 0])), a], [a]

        return [loop(x.shape[0], [item(x, k)] * 2, iterate)[1][0] for k in range(2)]

    yield Check("cell", "gates", gates, _floats((2, 25, 35), (35, 105)), 1e-4)
    yield Check("cell", "two pipelined loops", two_gradients, _floats((2, 19, 48), (48, 96)), 1e-4)
    yield check("masked cell", 3, 3, 19)
    yield check("streamed weights", 2, 3, 50)
    yield check("many rows", 9, 301, 45)
    yield check("wide cell", 5, 7, 301)
    yield Check("recurrence", "no product", running, _floats((4, 9, 5)))
    yield Check("recurrence", "rows that meet", meeting, _floats((5, 7)))


def _attend(queries: Value, keys: Value, values: Value, bias: Value) -> Values:
    """Causal, with the gradients of half the output's square."""

    def turned(x: Value) -> Value:
        return x.transpose([0, 2, 1])

    is_seen = compose.iota(bias.shape, 1) <= compose.iota(bias.shape, 0)
    scores = where(is_seen, matmul(queries, turned(keys)).widened() / 16 + bias.widened(), -1e9)
    powers = compose.exp(scores - scores.max(2, keepdims=True))
    weights = powers / powers.sum(2, keepdims=True)
    rounded = weights.cast(values.dtype)
    output = matmul(rounded, values)
    to_weights = matmul(output, turned(values)).widened()
    to_scores = weights * (to_weights - (weights * to_weights).sum(2, keepdims=True))
    to_scores = to_scores.cast(values.dtype)
    to_keys, to_values = matmul(turned(to_scores), queries), matmul(turned(rounded), output)
    return [output, matmul(to_scores, keys), to_keys, to_values, to_scores.sum(0)]


def _attention() -> Iterator[Check]:
    def inputs(heads: int, queries: int, keys: int, depth: int, dtype: DType) -> tuple[Input, ...]:
        stacks = ((heads, length, depth) for length in (queries, keys, keys))
        return _floats(*stacks, (queries, keys), dtype=dtype)

    family = "attention"
    yield Check(family, "ragged", _attend, inputs(2, 35, 41, 5, FLOAT32), 1e-5)
    yield Check(family, "many heads", _attend, inputs(96, 67, 131, 36, FLOAT32), 1e-5, False)
    yield Check(family, "float16", _attend, inputs(3, 131, 96, 32, FLOAT16), 2**-7, False)


CHECKS = (
    *_maps(),
    *_reductions(),
    *_rows(),
    *_products(),
    *_convolutions(),
    *_column_sums(),
    *_scatters(),
    *_scans(),
    *_sorts(),
    *_loops(),
    *_attention(),
)
