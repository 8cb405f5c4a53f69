"""The discrete Fourier transform at any length, as matrix products.

A short transform is one product with a table of roots of unity. A long one is split into two
shorter ones (Cooley and Tukey), or becomes a convolution (Bluestein). Only splitting needs to know
the length when compiling.

Between the products, signals are *planes*: floats [count, parts, length, inner], with the real
parts alone or with the imaginary ones too. Every pass then reads and writes runs of neighbours.
"""

from __future__ import annotations

import math

from anygpu.ir.compose import concat, from_position, iota, matmul, narrow, pad, where
from anygpu.ir.dtypes import INT64, DType
from anygpu.ir.library.complex import Complex
from anygpu.ir.symbolic.sizes import Size, ceil_div, least, product, same
from anygpu.ir.value import Value, apply

_RADIX = 64  # up to this length, a product costs less than the passes over memory that split it
_LONGEST_DIRECT = 512
_FINE = 16  # columns of a table that share a coarse root
_SMALL_FACTORS = 2**30 * 3**3 * 5**5 * 7**2


def _is_round(length: Size) -> bool:
    """Lengths that people choose, such as 400, 512 or 44,100, are round. Few others are."""
    return (length % 8) * (length % 50) + _SMALL_FACTORS % length == 0  # as one guard


def _roots(steps: Value, length: Size, dtype: DType) -> Complex:
    """`exp(-2 pi i steps / length)`.

    Whole quarters of a turn are taken out in integers, so the error does not grow with the angle.
    """
    fourfold = steps * 4
    nearest = (fourfold + length // 2) / length
    rest, quarter = (fourfold - nearest * length).cast(dtype), math.pi / 2
    angle = rest * (quarter / length) if isinstance(length, int) else rest * quarter / length
    cos, sin = apply("cos", angle), apply("sin", angle)

    def cosine(quadrant: Value) -> Value:
        size = where((quadrant & 1).equal(0), cos, sin)
        return where(((quadrant + 1) & 2).equal(0), size, -size)

    return Complex(cosine(nearest), cosine(nearest + 1))


def _table(rows: Size, columns: Size, length: Size, dtype: DType) -> Complex:
    """The roots at the products of the row and the column. A large table multiplies two small."""

    def of(columns: Size, step: int) -> Complex:
        steps = from_position([rows, columns], lambda j, k: j * k * step, INT64)
        return _roots(steps, length, dtype)

    if isinstance(columns, int) and columns <= _RADIX:
        return of(columns, 1)
    coarse, fine, shape = of(ceil_div(columns, _FINE), _FINE), of(_FINE, 1), [rows, columns]
    coarse = coarse.each(lambda x: x.view(shape, lambda j, k: [j, k // _FINE]))
    return coarse * fine.each(lambda x: x.view(shape, lambda j, k: [j, k % _FINE]))


def _matrix(x: Value, kept: Size, length: Size, is_left: bool) -> Value:
    """What multiplies planes, from the left or the right: [(part, row), (part, column)]."""
    parts, given = x.shape[1:3]
    shape = [2, kept, parts, given] if is_left else [parts, given, 2, kept]
    roots = _table(shape[1], shape[3], length, x.dtype)
    roots = roots.each(lambda y: y.reshape([shape[1], 1, shape[3]]))
    turn = from_position(shape, lambda p, _, q, __: p - q if is_left else q - p, INT64)
    matrix = where(turn.equal(0), roots.real, where(turn > 0, roots.imag, -roots.imag))
    return matrix.reshape([shape[0] * shape[1], shape[2] * shape[3]])


def _swapped(x: Value) -> Value:
    return x.view(x.shape, lambda row, part, *rest: [row, 1 - part, *rest])


def _times(x: Value, z: Complex) -> Value:
    """The factors broadcast against one part of a signal."""
    is_real = iota([2, *[1] * (x.rank - 2)], 0).equal(0)
    if x.shape[1] == 1:
        return x * where(is_real, z.real, z.imag)
    return x * z.real + _swapped(x) * where(is_real, -z.imag, z.imag)


def _first_factor(length: Size) -> int:
    """1 if the length is not to be split."""
    if not isinstance(length, int) or length <= _RADIX:
        return 1
    for wide in (32, 16):  # the next product's rows are this long
        if length % wide == 0 and 2 * length >= wide**2:
            return wide
    most = _RADIX if length > _RADIX**2 else math.isqrt(length)
    return max(k for k in range(1, most + 1) if length % k == 0)


def _spectrum(x: Value, length: Size, kept: Size) -> Value:
    """The first `kept` terms for each of the planes, which go on with zeros up to the length."""
    count, parts, given, inner = x.shape
    if (first := _first_factor(length)) > 1:
        return _split(x, first, length // first, kept)
    if length > _LONGEST_DIRECT:
        rows = x.transpose([0, 3, 1, 2]).reshape([count * inner, parts, given, 1])
        return _by_chirps(rows, kept).reshape([count, inner, 2, kept]).transpose([0, 2, 3, 1])
    if same(inner, 1):
        done = matmul(x.reshape([count, parts * given]), _matrix(x, kept, length, is_left=False))
    else:
        left = _matrix(x, kept, length, is_left=True)
        done = matmul(left, x.reshape([count, parts * given, inner]))
    return done.reshape([count, 2, kept, inner])


def _split(x: Value, first: int, second: Size, kept: Size) -> Value:
    count, parts, given, inner = x.shape
    height, outer = given // second, ceil_div(kept, first)
    if same(inner, 1):  # this product also turns its matrices, so that the next has long rows
        right = _matrix(x.reshape([count, parts, height, second]), first, first, is_left=False)
        columns = x.reshape([count, parts * height, second]).transpose([0, 2, 1])
        half_done = matmul(columns, right.broadcast([count, *right.shape])).reshape(
            [count, second, 2, first, 1]
        )
        half_done = half_done.transpose([0, 2, 1, 3, 4])
    else:
        half_done = _spectrum(x.reshape([count, parts, height, second * inner]), first, first)
        half_done = half_done.reshape([count, 2, first, second, inner]).transpose([0, 1, 3, 2, 4])
    twiddles = _table(second, first, first * second, x.dtype)
    turned = _times(half_done, twiddles.each(lambda y: y.reshape([second, first, 1])))
    done = _spectrum(turned.reshape([count, 2, second, first * inner]), second, outer)
    return narrow(done.reshape([count, 2, outer * first, inner]), 2, 0, kept)


def _by_chirps(x: Value, kept: Size) -> Value:
    """Since `2jk = j^2 + k^2 - (k - j)^2`, the transform is a convolution, at any longer length."""
    (count, parts, length, _), half = x.shape, 2 * _LONGEST_DIRECT
    while half < length:
        half *= 2
    position, room = iota([half, 1], 0), 2 * half
    chirp = _roots(position * position, 2 * length, x.dtype).zero_where(position >= length)
    padded = pad(x.reshape(x.shape[:3]), [(0, 0), (0, 0), (0, half - length)])
    signals = _times(padded.reshape([count, parts, half, 1]), chirp)
    mirrored = chirp.conjugate().each(
        lambda y: y.view(
            [1, 1, room, 1], lambda *at: [least(least(at[2], room - at[2]), half - 1), 0]
        )
    )
    gains = _spectrum(concat([mirrored.real, mirrored.imag], 1), room, room) * (1 / room)
    spectrum = _times(_spectrum(signals, room, room), _parts(gains))
    convolved = _swapped(_spectrum(_swapped(spectrum), room, half))
    return _times(narrow(convolved, 2, 0, kept), chirp.each(lambda y: narrow(y, 0, 0, kept)))


def _parts(x: Value) -> Complex:
    return Complex(narrow(x, 1, 0, 1), narrow(x, 1, 1, 1))


def transform(z: Value | Complex, axis: int, is_halved: bool = False) -> Complex:
    """The spectra along an axis. If `is_halved`, only up to their middle.

    If the length is symbolic, a round one gets a program of its own. The others share one up to
    `_LONGEST_DIRECT`, and then one for each doubling.
    """
    before, length, after = z.shape[:axis], z.shape[axis], z.shape[axis + 1 :]
    if not isinstance(length, int) and _is_round(length):
        length = int(length)
    parts = [z] if isinstance(z, Value) else [z.real, z.imag]
    planes = concat([x.reshape([product(before), 1, length, product(after)]) for x in parts], 1)
    kept = length // 2 + 1 if is_halved else length
    return _parts(_spectrum(planes, length, kept)).each(
        lambda x: x.reshape([*before, kept, *after])
    )


def inverse(z: Complex, axis: int) -> Complex:
    turned = transform(Complex(z.imag, z.real), axis)
    return Complex(turned.imag, turned.real).each(lambda x: x / z.shape[axis])
