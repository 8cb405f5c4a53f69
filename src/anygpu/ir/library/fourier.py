"""The discrete Fourier transform at any length, as matrix products.

A short transform is one product with a table of roots of unity. A long one is split into two
shorter ones (Cooley and Tukey), or becomes a convolution (Bluestein). Only splitting needs to know
the length when compiling.

Signals here are floats, [count, length, parts]: the real parts alone, or real and imaginary ones.
"""

from __future__ import annotations

import math

from anygpu.ir.compose import from_position, iota, matmul, minimum, narrow, pad, where
from anygpu.ir.dtypes import INT64, DType
from anygpu.ir.library.complex import Complex
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value, apply

_RADIX = 64  # up to this length, a product costs less than the passes over memory that split it
_LONGEST_DIRECT = 512
_SMALL_FACTORS = 2**30 * 3**3 * 5**5 * 7**2


def _is_round(length: Size) -> bool:
    """Lengths that people choose, such as 400, 512 or 44,100, are round. Few others are."""
    return (length % 8) * (length % 50) + _SMALL_FACTORS % length == 0  # as one guard


def _cosine(steps: Value, quarters: Value | int, length: Size, dtype: DType) -> Value:
    """The cosine of `steps / length + quarters / 4` of a turn.

    Whole quarters are taken out in integers, so the error does not grow with the angle.
    """
    fourfold = apply("remainder", steps, length) * 4
    nearest = (fourfold + length // 2) / length
    rest, quarter = (fourfold - nearest * length).cast(dtype), math.pi / 2
    angle = rest * (quarter / length) if isinstance(length, int) else rest * quarter / length
    quadrant = (nearest + quarters) & 3
    size = where((quadrant & 1).equal(0), apply("cos", angle), apply("sin", angle))
    return where(quadrant.equal(1) | quadrant.equal(2), -size, size)


def _roots(steps: Value, length: Size, dtype: DType) -> Complex:
    """`exp(-2 pi i steps / length)`."""
    return Complex(_cosine(steps, 0, length, dtype), _cosine(steps, 1, length, dtype))


def transform(x: Value) -> Value:
    """The spectrum of each signal, with both parts.

    If the length is symbolic, a round one gets a program of its own. The others share one up to
    `_LONGEST_DIRECT`, and then one for each doubling.
    """
    count, length, parts = x.shape[0], x.shape[1], int(x.shape[2])
    if not isinstance(length, int) and _is_round(length):
        length = int(length)
    x = x.reshape([count, length, parts])
    if isinstance(length, int) and length > _RADIX:
        most = _RADIX if length > _RADIX**2 else math.isqrt(length)
        if (first := max(k for k in range(1, most + 1) if length % k == 0)) > 1:
            return _split(x, first, length // first)
    return _direct(x) if length <= _LONGEST_DIRECT else _by_chirps(x)


def _split(x: Value, first: int, second: int) -> Value:
    count, length, parts = x.shape
    columns = x.reshape([count, first, second, parts]).transpose([0, 2, 1, 3])
    half_done = transform(columns.reshape([count * second, first, parts]))
    twiddles = _roots(from_position([second, first], lambda j, k: j * k, INT64), length, x.dtype)
    turned = (Complex.of_pairs(half_done.reshape([count, second, first, 2])) * twiddles).pairs()
    done = transform(turned.transpose([0, 2, 1, 3]).reshape([count * first, second, 2]))
    ordered = done.reshape([count, first, second, 2]).transpose([0, 2, 1, 3])
    return ordered.reshape([count, length, 2])


def _direct(x: Value) -> Value:
    count, length, parts = x.shape
    shape = [length, parts, length, 2]
    steps = from_position(shape, lambda j, _, k, __: j * k, INT64)
    table = _cosine(steps, iota(shape, 3) - iota(shape, 1), length, x.dtype)
    rows = x.reshape([count, length * parts])
    return matmul(rows, table.reshape([length * parts, length * 2])).reshape([count, length, 2])


def _by_chirps(x: Value) -> Value:
    """Since `2jk = j^2 + k^2 - (k - j)^2`, the transform is a convolution, at any longer length."""
    length, room = x.shape[1], 4 * _LONGEST_DIRECT
    while room < 2 * length - 1:
        room *= 2
    position = iota([length], 0)
    chirp = _roots(position * position, 2 * length, x.dtype)
    given = Complex.of_pairs(x) if x.shape[2] == 2 else Complex.of_real(x.reshape(x.shape[:2]))
    signals = pad((given * chirp).pairs(), [(0, 0), (0, room - length), (0, 0)])
    distance = minimum(iota([1, room], 1), room - iota([1, room], 1))
    response = _roots(distance * distance, 2 * length, x.dtype).conjugate()
    gains = Complex.of_pairs(transform(response.zero_where(distance >= length).pairs()))
    spectrum = Complex.of_pairs(transform(signals)) * gains
    convolved = Complex.of_pairs(narrow(inverse(spectrum.pairs()), 1, 0, length))
    return (convolved * chirp).pairs()


def conjugated(x: Value) -> Value:
    return where(iota([2], 0).equal(1), -x, x)


def inverse(x: Value) -> Value:
    return conjugated(transform(conjugated(x))) / x.shape[1]
