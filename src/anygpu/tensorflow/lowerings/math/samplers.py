"""Random numbers from distributions with parameters, and random choices and orders."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.ir.build import position_type
from anygpu.ir.compose import exp, full, iota, maximum, minimum, narrow, where
from anygpu.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType
from anygpu.ir.library.ordering import running, search
from anygpu.ir.symbolic.sizes import Size, ceil_div, product
from anygpu.ir.value import Value, apply, broadcast_shapes
from anygpu.tensorflow.api.status import Code
from anygpu.tensorflow.lowerings.arguments import of_rank, scalar, vector
from anygpu.tensorflow.lowerings.arrays.repeats import earlier_equals
from anygpu.tensorflow.lowerings.arrays.scatters import combined
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.math.elementwise import is_finite
from anygpu.tensorflow.lowerings.math.random import (
    RESERVED,
    Stream,
    from_generator,
    from_key,
    from_seed,
    from_variable,
)
from anygpu.tensorflow.lowerings.registry import Generator, Static, Variable, lowers, require

_RESERVED_FOR_WAITS = 42  # blocks for a binomial sample with a small mean


def _numbers(shape: Sequence[Size], *parameters: Value) -> Value:
    """Which stretch of the stream each sample has. Those of one parameter are neighbours."""
    batch = broadcast_shapes(*(x.shape for x in parameters))
    lead = len(shape) - len(batch)
    require(lead >= 0 and tuple(shape[lead:]) == batch, f"{list(shape)} must end in {list(batch)}")
    grid = [product(shape[:lead]), product(batch)]
    return (iota(grid, 1) * grid[0] + iota(grid, 0)).cast(UINT64).reshape(shape)


def _sampled(name: str, stream: Stream, dtype: DType, *parameters: Value) -> Value:
    wide = FLOAT64 if FLOAT64 in (dtype, parameters[0].dtype) else FLOAT32
    own = (x.cast(wide) for x in parameters)
    return apply(name, stream.key, stream.low, stream.high, *own).cast(dtype)


def _each(name: str, stream: Stream, shape: Sequence[Size], x: Value, dtype: DType) -> Value:
    return _sampled(name, stream.skipped(_numbers(shape, x) * RESERVED), dtype, x)


@lowers("StatelessRandomGammaV2")
def seeded_gamma(shape: Static, seed: Value, alpha: Value) -> Value:
    return _each("draw_gamma", from_seed(seed), vector(shape), alpha, alpha.dtype)


@lowers("StatelessRandomGammaV3")
def keyed_gamma(shape: Static, key: Value, counter: Value, alg: Static, alpha: Value) -> Value:
    return _each("draw_gamma", from_key(key, counter, alg), vector(shape), alpha, alpha.dtype)


@lowers("RandomGamma")
def gamma(generator: Generator, shape: Static, alpha: Value) -> Value:
    sizes = [*vector(shape), *alpha.shape]
    return _each("draw_gamma", from_generator(generator, sizes), sizes, alpha, alpha.dtype)


@lowers("StatelessRandomPoisson")
def seeded_poisson(shape: Static, seed: Value, rate: Value, *, dtype: DType) -> Value:
    return _each("draw_poisson", from_seed(seed), vector(shape), rate, dtype)


@lowers("RandomPoissonV2")
def poisson(generator: Generator, shape: Static, rate: Value, *, dtype: DType) -> Value:
    sizes = [*vector(shape), *rate.shape]
    return _each("draw_poisson", from_generator(generator, sizes), sizes, rate, dtype)


def _binomial(stream: Stream, shape: Static, counts: Value, p: Value, dtype: DType) -> Value:
    numbers = _numbers(vector(shape), counts, p)
    waits = counts * minimum(p, 1 - p) < 10
    start = where(waits, numbers * _RESERVED_FOR_WAITS, numbers * RESERVED)
    return _sampled("draw_binomial", stream.skipped(start), dtype, counts, p)


@lowers("StatelessRandomBinomial")
def seeded_binomial(shape: Static, seed: Value, counts: Value, p: Value, *, dtype: DType) -> Value:
    return _binomial(from_seed(seed), shape, counts, p, dtype)


@lowers("StatefulRandomBinomial")
def stateful_binomial(
    variable: Variable, alg: Static, shape: Static, counts: Value, p: Value, *, dtype: DType
) -> Value:
    batch = broadcast_shapes(counts.shape, p.shape)
    each = product(vector(shape)[: shape.size - len(batch)])
    stream = from_variable(variable, alg, full([], product(batch) * 50 * (each + 3), UINT64))
    return _binomial(stream, shape, counts, p, dtype)


def _truncated(stream: Stream, shape: Sequence[Size], *parameters: Value) -> Value:
    stream = stream.skipped(_numbers(shape, *parameters) * RESERVED)
    mean, spread, lowest, highest = (x.widened() for x in parameters)
    bounds = (lowest - mean) / spread, (highest - mean) / spread
    sample = _sampled("draw_between", stream, mean.dtype, *bounds) * spread + mean
    if sample.size != 0:
        check_elements(spread, spread > 0, "stddevs", "must be positive")
        is_range = (lowest < highest) & (is_finite(lowest) | is_finite(highest))
        rule = "must be less than maxvals, and one of the two must be finite"
        check_elements(lowest, is_range, "minvals", rule)
        for name, x in {"means": mean, "stddevs": spread}.items():  # the CPU's sampler gives up
            check_elements(x, is_finite(x), name, "must be finite", code=Code.INTERNAL)
    return minimum(maximum(sample, lowest), highest)


@lowers("StatelessParameterizedTruncatedNormal")
def seeded_truncated(
    shape: Static, seed: Value, mean: Value, spread: Value, lowest: Value, highest: Value
) -> Value:
    return _truncated(from_seed(seed), vector(shape), mean, spread, lowest, highest)


@lowers("ParameterizedTruncatedNormal")
def truncated(
    generator: Generator, shape: Static, mean: Value, spread: Value, lowest: Value, highest: Value
) -> Value:
    sizes, parameters = vector(shape), (mean, spread, lowest, highest)
    require(sizes and all(x.rank <= 1 for x in parameters), "parameters must be one for each row")
    columns = (x.reshape([x.size, *[1] * (len(sizes) - 1)]).broadcast(sizes) for x in parameters)
    return _truncated(from_generator(generator, sizes), sizes, *columns)


def _choices(stream: Stream, logits: Value, count: Size, dtype: DType) -> Value:
    """Weights are summed as integers. In floats, a parallel sum could rise at a masked class."""
    (rows, classes), logits = of_rank(logits, 2).shape, logits.widened()
    require(0 < classes < 2**31, f"{logits} has no classes, or too many")
    logits = where(is_finite(logits), logits, -math.inf)
    weights = exp(logits - logits.max(1, keepdims=True))
    totals = running(where(weights > 0, weights * 2.0**32, 0).cast(UINT64), "add", 1)
    total = narrow(totals, 1, classes - 1, 1)
    high, low = stream.pair(iota([rows * count], 0, UINT64).reshape([rows, count]))
    share = ((high & 0xFFFFF) << 12) | (low >> 20)  # of 2^32
    target = (total >> 32) * share + (((total & 0xFFFFFFFF) * share) >> 32)
    return search(totals, target, after_equals=True).cast(dtype)


@lowers("StatelessMultinomial")
def seeded_choices(logits: Value, count: Static, seed: Value, *, output_dtype: DType) -> Value:
    return _choices(from_seed(seed), logits, scalar(count), output_dtype)


@lowers("Multinomial")
def choices(generator: Generator, logits: Value, count: Static, *, output_dtype: DType) -> Value:
    reserved = [of_rank(logits, 2).shape[0], ceil_div(scalar(count), 4) * 8]
    return _choices(from_generator(generator, reserved), logits, scalar(count), output_dtype)


def _shuffled(stream: Stream, x: Value) -> Value:
    """The CPU's Fisher-Yates shuffle, in which step i swaps row i with a later one, in parallel.

    Step i takes what the last step with the same target left there. That is what stood at that
    step's own row, which in turn came from the last step that had this row as its target.
    """
    count, dtype = x.shape[0], position_type(x.shape[0])
    require(count < 2**32, f"{x} has too many rows")
    step = iota([count], 0, dtype)
    ahead = apply("remainder", stream.word(step.cast(UINT64)), (count - step).cast(UINT32))
    target = step + ahead.cast(dtype)
    moves = where(target > step, target, -1)
    origin = combined(full([count], -1, dtype), 1, moves, step, "maximum")
    origin, reach = where(origin < 0, step, origin), 1
    while reach < count:
        origin, reach = origin.take(origin.take(origin.take(origin, 0), 0), 0), 4 * reach
    previous = earlier_equals(target)[0]
    return x.take(where(previous < step, origin.take(previous, 0), target).cast(INT64), 0)


@lowers("StatelessShuffle")
def keyed_shuffle(x: Value, key: Value, counter: Value, alg: Static) -> Value:
    stream = from_key(key, counter, alg)
    return _shuffled(stream, x) if x.size > 1 and x.shape[0] > 1 else x


@lowers("RandomShuffle")
def shuffle(generator: Generator, x: Value) -> Value:
    if x.size <= 1 or x.shape[0] <= 1:
        return x
    generator.skip(ceil_div(x.shape[0] - 1, 4))
    return _shuffled(from_generator(generator, [0]), x)
