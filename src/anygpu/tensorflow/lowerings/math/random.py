"""Random numbers, from the same Philox words as TensorFlow's CPU kernels use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.ir.compose import full, iota, log, maximum, narrow, sqrt, where
from anygpu.ir.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    UINT64,
    DType,
    computed_in,
)
from anygpu.ir.symbolic.sizes import Size, product
from anygpu.ir.value import Operand, Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, scalar, vector
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.registry import Generator, Static, Variable, lowers, require

PHILOX, _AUTO_SELECT = 1, 3  # TensorFlow's numbers for algorithms
RESERVED = 256  # blocks set aside for each output of a stateful op, and for a truncated group
_SEED_KEY = 0x02461E29_3EC8F720  # the key with which TensorFlow scrambles a stateless seed
_MANTISSA_BITS = {FLOAT16: 10, BFLOAT16: 7, FLOAT32: 23, FLOAT64: 52}


@dataclass(frozen=True)
class Stream:
    """A Philox key and 128-bit counter. Each count gives a block of four 32-bit words."""

    key: Value
    low: Value
    high: Value

    def skipped(self, blocks: Value) -> Stream:
        low = self.low + blocks
        return Stream(self.key, low, self.high + (low < blocks).cast(UINT64))

    def word(self, position: Value) -> Value:
        block = self.skipped(position >> 2)
        return apply("philox", block.key, block.low, block.high, position & 3)

    def pair(self, position: Value) -> tuple[Value, Value]:
        return self.word(position * 2).cast(UINT64), self.word(position * 2 + 1).cast(UINT64)

    def long_word(self, position: Value) -> Value:
        low, high = self.pair(position)
        return low | (high << 32)


Distribution = Callable[[Stream, Value, DType], Value]  # of positions in the flat result


def _element(x: Value, position: int) -> Value:
    return narrow(of_rank(x, 1), 0, position, 1).reshape([]).cast(UINT64)


def _from_state(state: Value) -> Stream:
    return Stream(_element(state, 2), _element(state, 0), _element(state, 1))


def from_seed(seed: Value) -> Stream:
    require(seed.shape == (2,), f"a seed must have shape [2], not {seed}")
    scrambler = Stream(full([], _SEED_KEY, UINT64), _element(seed, 0), _element(seed, 1))
    zero, one = full([], 0, UINT64), full([], 1, UINT64)
    return Stream(scrambler.long_word(zero), zero, scrambler.long_word(one))


def from_key(key: Value, counter: Value, algorithm: Static) -> Stream:
    _require_philox(algorithm)
    require(key.shape == (1,), f"a key must have shape [1], not {key}")
    return Stream(_element(key, 0), _element(counter, 0), _element(counter, 1))


def from_generator(generator: Generator, shape: Sequence[Size]) -> Stream:
    generator.skip(product(shape) * RESERVED)
    return _from_state(generator.state)


def from_variable(variable: Variable, algorithm: Static, outputs: Value) -> Stream:
    """The stream of a `tf.random.Generator`, which moves on by what so many outputs reserve."""
    _require_philox(algorithm)
    state = variable.value
    require(state.dtype == INT64, f"a generator's state must be int64, not {state}")
    stream = _from_state(state).skipped(of_rank(outputs, 0).cast(UINT64) * RESERVED)
    variable.assign(_with_counter(stream, int(state.size), state.cast(UINT64)).cast(INT64))
    return _from_state(state)


def _reserving(variable: Variable, algorithm: Static, shape: Static) -> Stream:
    return from_variable(variable, algorithm, full([], product(vector(shape)), INT64))


def _require_philox(algorithm: Static) -> None:
    require(scalar(algorithm) in (PHILOX, _AUTO_SELECT), "the algorithm must be Philox")


def _draw(distribution: Distribution, stream: Stream, shape: Static, dtype: DType) -> Value:
    sizes = vector(shape)
    return distribution(stream, iota([product(sizes)], 0, UINT64), dtype).reshape(sizes)


def uniform(stream: Stream, position: Value, dtype: DType) -> Value:
    if dtype == FLOAT64:
        high, low = stream.pair(position)
        bits = (high << 32) | low
    else:
        bits = stream.word(position)
    steps = 1 << _MANTISSA_BITS[dtype]
    return (bits & (steps - 1)).cast(computed_in(dtype)) * (1 / steps)


def uniform_from(generator: Generator, shape: Sequence[Size]) -> Value:
    """What RandomUniform would draw in float32, for an op that needs noise of its own."""
    sizes = np.array(shape, object)
    return _draw(uniform, from_generator(generator, shape), sizes, FLOAT32)


def normal(stream: Stream, position: Value, dtype: DType) -> Value:
    """Box-Muller: two neighbours share two uniform numbers."""
    odd, wide = position & 1, computed_in(dtype)
    radius = sqrt(-2 * log(maximum(uniform(stream, position - odd, wide), 1e-7)))
    angle = 2 * math.pi * uniform(stream, position | 1, wide)
    return where(odd.equal(0), apply("sin", angle), apply("cos", angle)) * radius


def _truncated_normal(stream: Stream, position: Value, dtype: DType) -> Value:
    if dtype == FLOAT64:
        pair = stream.skipped((position >> 1) * (RESERVED // 2))
        return apply("draw_within_two", pair.key, pair.low, pair.high, (position & 1).cast(dtype))
    group = stream.skipped((position >> 2) * RESERVED)
    return apply("truncated_normal", group.key, group.low, group.high, position & 3)


def _bits(stream: Stream, position: Value, dtype: DType) -> Value:
    return (stream.long_word(position) if dtype.itemsize == 8 else stream.word(position)).cast(
        dtype
    )


def _between(stream: Stream, shape: Static, lowest: Value, limit: Value) -> Value:
    unsigned = UINT64 if lowest.dtype.itemsize == 8 else UINT32
    start, end = of_rank(lowest, 0).cast(unsigned), of_rank(limit, 0).cast(unsigned)
    if product(vector(shape)) != 0:
        check_elements(lowest, lowest < limit, "minval", "must be less than maxval, {}", limit)
    offset = apply("remainder", _draw(_bits, stream, shape, unsigned), end - start)
    return (start + offset).cast(lowest.dtype)


def _lower_on_variable(op: str, distribution: Distribution) -> None:
    @lowers(op)
    def draw(variable: Variable, alg: Static, shape: Static, *, dtype: DType) -> Value:
        return _draw(distribution, _reserving(variable, alg, shape), shape, dtype)


def _lower_floats(name: str, stateful_op: str, distribution: Distribution) -> None:
    @lowers(f"Stateless{name}V2")
    def keyed(shape: Static, key: Value, counter: Value, alg: Static, *, dtype: DType) -> Value:
        return _draw(distribution, from_key(key, counter, alg), shape, dtype)

    @lowers(f"Stateless{name}")
    def seeded(shape: Static, seed: Value, *, dtype: DType) -> Value:
        return _draw(distribution, from_seed(seed), shape, dtype)

    @lowers(stateful_op)
    def stateful(generator: Generator, shape: Static, *, dtype: DType) -> Value:
        return _draw(distribution, from_generator(generator, vector(shape)), shape, dtype)


_lower_floats("RandomUniform", "RandomUniform", uniform)
_lower_floats("RandomNormal", "RandomStandardNormal", normal)
_lower_floats("TruncatedNormal", "TruncatedNormal", _truncated_normal)
_lower_on_variable("StatefulUniform", uniform)
_lower_on_variable("StatefulStandardNormalV2", normal)
_lower_on_variable("StatefulTruncatedNormal", _truncated_normal)
_lower_on_variable("StatefulUniformFullInt", _bits)


@lowers("StatefulUniformInt")
def integers_from_variable(
    variable: Variable, alg: Static, shape: Static, lowest: Value, limit: Value
) -> Value:
    return _between(_reserving(variable, alg, shape), shape, lowest, limit)


@lowers("NonDeterministicInts")
def unseeded_bits(generator: Generator, shape: Static, *, dtype: DType) -> Value:
    return _draw(_bits, from_generator(generator, vector(shape)), shape, dtype)


@lowers("StatelessRandomUniformIntV2")
def keyed_integers(
    shape: Static, key: Value, counter: Value, alg: Static, lowest: Value, limit: Value
) -> Value:
    return _between(from_key(key, counter, alg), shape, lowest, limit)


@lowers("StatelessRandomUniformInt")
def seeded_integers(shape: Static, seed: Value, lowest: Value, limit: Value) -> Value:
    return _between(from_seed(seed), shape, lowest, limit)


@lowers("RandomUniformInt")
def stateful_integers(generator: Generator, shape: Static, lowest: Value, limit: Value) -> Value:
    return _between(from_generator(generator, vector(shape)), shape, lowest, limit)


@lowers("StatelessRandomUniformFullIntV2")
def keyed_bits(shape: Static, key: Value, counter: Value, alg: Static, *, dtype: DType) -> Value:
    return _draw(_bits, from_key(key, counter, alg), shape, dtype)


@lowers("StatelessRandomUniformFullInt")
def seeded_bits(shape: Static, seed: Value, *, dtype: DType) -> Value:
    return _draw(_bits, from_seed(seed), shape, dtype)


def _with_counter(stream: Stream, length: int, rest: Operand = 0) -> Value:
    position = iota([length], 0)
    return where(position.equal(0), stream.low, where(position.equal(1), stream.high, rest))


@lowers("StatelessRandomGetKeyCounter")
def key_and_counter(seed: Value) -> list[Value]:
    stream = from_seed(seed)
    return [stream.key.reshape([1]), _with_counter(stream, 2)]


@lowers("StatelessRandomGetAlg")
def default_algorithm() -> Value:
    return full([], PHILOX, INT32)


@lowers("StatelessRandomGetKeyCounterAlg")
def key_counter_and_algorithm(seed: Value) -> list[Value]:
    return [*key_and_counter(seed), default_algorithm()]


@lowers("RngReadAndSkip")
def read_and_skip(variable: Variable, alg: Static, delta: Value) -> Value:
    state = variable.value
    from_variable(variable, alg, delta)
    return narrow(state, 0, 0, 3)


@lowers("RngSkip")
def skip(variable: Variable, alg: Static, delta: Value) -> None:
    from_variable(variable, alg, delta)
