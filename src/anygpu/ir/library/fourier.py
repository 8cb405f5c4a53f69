"""The discrete Fourier transform at any length, as matrix products.

A short transform is one product with a table of roots of unity. A long one is split into two
shorter ones (Cooley and Tukey), and one of prime length becomes a convolution (Bluestein).

Signals here are float32[count, length, parts]: the real parts alone, or real and imaginary ones.
"""

from __future__ import annotations

import math

from anygpu.ir.compose import from_position, iota, matmul, minimum, narrow, pad, where
from anygpu.ir.dtypes import FLOAT32, INT64
from anygpu.ir.library.complex import Complex
from anygpu.ir.value import Value, apply

_RADIX = 64  # up to this length, a product costs less than the passes over memory that split it
_LONGEST_DIRECT_PRIME = 512


def signals_of(z: Complex) -> Value:
    real, imag = (x.reshape([*x.shape, 1]) for x in (z.real, z.imag))
    return where(iota([2], 0).equal(0), real, imag)


def numbers_of(signals: Value) -> Complex:
    last = signals.rank - 1
    real, imag = (narrow(signals, last, k, 1).reshape(signals.shape[:-1]) for k in range(2))
    return Complex(real, imag)


def _cosine(steps: Value, quarters: Value | int, length: int) -> Value:
    """The cosine of `steps / length + quarters / 4` of a turn.

    Whole quarters are taken out in integers, so the error does not grow with the angle.
    """
    fourfold = apply("remainder", steps, length) * 4
    nearest = (fourfold + length // 2) / length
    angle = (fourfold - nearest * length).cast(FLOAT32) * (math.pi / 2 / length)
    quadrant = (nearest + quarters) & 3
    size = where((quadrant & 1).equal(0), apply("cos", angle), apply("sin", angle))
    return where(quadrant.equal(1) | quadrant.equal(2), -size, size)


def _roots(steps: Value, length: int) -> Complex:
    """`exp(-2 pi i steps / length)`."""
    return Complex(_cosine(steps, 0, length), _cosine(steps, 1, length))


def transform(x: Value) -> Value:
    """The spectrum of each signal, with both parts. The program is specialised on the length."""
    count, length, parts = x.shape[0], int(x.shape[1]), int(x.shape[2])
    x = x.reshape([count, length, parts])
    if length <= _RADIX:
        return _direct(x, length)
    most = _RADIX if length > _RADIX**2 else math.isqrt(length)
    first = max(k for k in range(1, most + 1) if length % k == 0)
    if first == 1:
        return _direct(x, length) if length <= _LONGEST_DIRECT_PRIME else _by_chirps(x, length)
    second = length // first
    columns = x.reshape([count, first, second, parts]).transpose([0, 2, 1, 3])
    half_done = transform(columns.reshape([count * second, first, parts]))
    twiddles = _roots(from_position([second, first], lambda j, k: j * k, INT64), length)
    turned = signals_of(numbers_of(half_done.reshape([count, second, first, 2])) * twiddles)
    done = transform(turned.transpose([0, 2, 1, 3]).reshape([count * first, second, 2]))
    ordered = done.reshape([count, first, second, 2]).transpose([0, 2, 1, 3])
    return ordered.reshape([count, length, 2])


def _direct(x: Value, length: int) -> Value:
    count, _, parts = x.shape
    shape = [length, parts, length, 2]
    steps = from_position(shape, lambda j, _, k, __: j * k, INT64)
    table = _cosine(steps, iota(shape, 3) - iota(shape, 1), length)
    rows = x.reshape([count, length * parts])
    return matmul(rows, table.reshape([length * parts, length * 2])).reshape([count, length, 2])


def _by_chirps(x: Value, length: int) -> Value:
    """Since `2jk = j^2 + k^2 - (k - j)^2`, the transform is a convolution, at any longer length."""
    room = 1 << (2 * length - 2).bit_length()
    position = iota([length], 0)
    chirp = _roots(position * position, 2 * length)
    given = numbers_of(x) if x.shape[2] == 2 else Complex.of_real(x.reshape(x.shape[:2]))
    signals = pad(signals_of(given * chirp), [(0, 0), (0, room - length), (0, 0)])
    distance = minimum(iota([1, room], 1), room - iota([1, room], 1))
    response = _roots(distance * distance, 2 * length).conjugate().zero_where(distance >= length)
    spectrum = numbers_of(transform(signals)) * numbers_of(transform(signals_of(response)))
    convolved = numbers_of(narrow(inverse(signals_of(spectrum)), 1, 0, length))
    return signals_of(convolved * chirp)


def conjugated(x: Value) -> Value:
    return where(iota([2], 0).equal(1), -x, x)


def inverse(x: Value) -> Value:
    return conjugated(transform(conjugated(x))) / x.shape[1]
