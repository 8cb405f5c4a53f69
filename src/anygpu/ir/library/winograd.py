"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Each 4x4 tile of the output is AT [(G w GT) * (BT x B)] A (Lavin and Gray, 2016). The gradients are
the transposes of that. An infinity or a NaN in the input spoils the whole tiles that it is in.
"""

from __future__ import annotations

import functools
from fractions import Fraction

import numpy as np

from anygpu.ir import build
from anygpu.ir.compose import from_position, matmul, narrow, where
from anygpu.ir.dtypes import FLOAT32, INT64, Array, DType
from anygpu.ir.library.convolution import DIRECT, Geometry, Method
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, greatest, hint, least, product
from anygpu.ir.value import Value

_TILE, _SPAN = 4, 6
# With the usual 0, 1, -1, 2, -2 the rounding error is three times as large.
_POINTS = [Fraction(n, 8) for n in (0, 5, -5, 12, -12)]


def _matrices() -> tuple[Array, Array, Array]:
    """AT, G and BT, by Toom-Cook interpolation at the points and at infinity."""

    def powers(count: int) -> Array:
        return np.array([*([p**k for k in range(count)] for p in _POINTS), [0] * (count - 1) + [1]])

    def polynomial(roots: list[Fraction]) -> list[Fraction]:
        factors = np.array([Fraction(1)])
        for root in roots:
            factors = np.convolve(factors, np.array([-root, Fraction(1)]))
        return [*factors, *[Fraction(0)] * (_SPAN - len(factors))]

    others = [[q for q in _POINTS if q != p] for p in _POINTS]
    scales = [
        np.prod(np.array([p - q for q in rest])) for p, rest in zip(_POINTS, others, strict=True)
    ]
    inputs = np.array(list(map(polynomial, [*others, _POINTS])))
    return powers(_TILE).T, powers(3) / np.array([*scales, 1])[:, None], inputs


_AT, _G, _BT = (matrix.astype(float) for matrix in _matrices())


def method_for(
    batch: Size, channels: Size, count: Size, geometry: Geometry, dtype: DType
) -> Method:
    """The transforms cost a few passes over memory, which only enough channels and tiles repay."""
    plain = (geometry.window, geometry.strides, geometry.dilations) == ((3, 3), (1, 1), (1, 1))
    if not plain or geometry.groups > 1 or dtype != FLOAT32:
        return DIRECT
    tiles, area = hint(product(_tiles(geometry.outputs))), hint(product(geometry.outputs))
    is_large = min(hint(channels), hint(count)) >= 48 and hint(batch) * tiles >= 48
    wins = is_large and tiles * _TILE**2 <= 1.5 * area
    return Method(convolve, input_gradient, filter_gradient) if wins else DIRECT


def _tiles(space: Shape) -> Shape:
    return tuple(ceil_div(size, _TILE) for size in space)


def _mixed(x: Value, matrix: Array, axes: tuple[int, int] = (0, 1), purpose: str = "") -> Value:
    return Value(build.mix(x.node, matrix, axes, purpose))


def _cut(x: Value, tiles: Shape, span: int, before: Shape) -> Value:
    """[span, span, batch, *tiles, channels], with zeros outside the image."""
    shape = [span, span, x.shape[0], *tiles, x.shape[-1]]

    def place(axis: int, *at: Size) -> Size:
        return at[3 + axis] * _TILE + at[axis] - before[axis]

    def nearest(*at: Size) -> list[Size]:
        inside = (least(greatest(place(k, *at), 0), x.shape[1 + k] - 1) for k in (0, 1))
        return [at[2], *inside, at[5]]

    rows, columns = (from_position(shape, functools.partial(place, k), INT64) for k in (0, 1))
    is_inside = (rows >= 0) & (rows < x.shape[1]) & (columns >= 0) & (columns < x.shape[2])
    return where(is_inside, x.view(shape, nearest), 0)


def _as_matrices(x: Value) -> Value:
    return x.reshape([_SPAN**2, product(x.shape[2:-1]), x.shape[-1]])


def convolve(x: Value, filters: Value, geometry: Geometry) -> Value:
    tiles, batch, count = _tiles(geometry.outputs), x.shape[0], filters.shape[-1]
    images = _as_matrices(_mixed(_cut(x, tiles, _SPAN, geometry.before), _BT))
    return _assembled(
        matmul(images, _as_matrices(_mixed(filters, _G))), batch, tiles, count, geometry.outputs
    )


def input_gradient(dy: Value, filters: Value, geometry: Geometry) -> Value:
    tiles, before = _tiles(geometry.inputs), tuple(2 - shift for shift in geometry.before)
    images = _as_matrices(_mixed(_cut(dy, tiles, _SPAN, before), _BT))
    turned = _as_matrices(_mixed(filters, _G[:, ::-1])).transpose([0, 2, 1])
    return _assembled(matmul(images, turned), dy.shape[0], tiles, filters.shape[2], geometry.inputs)


def _assembled(products: Value, batch: Size, tiles: Shape, count: Size, space: Shape) -> Value:
    spread = products.reshape([_SPAN, _SPAN, batch, *tiles, count]).transpose([2, 3, 0, 4, 1, 5])
    whole = _mixed(spread, _AT, (2, 4)).reshape([batch, *(n * _TILE for n in tiles), count])
    return narrow(narrow(whole, 1, 0, space[0]), 2, 0, space[1])


def filter_gradient(x: Value, dy: Value, geometry: Geometry) -> Value:
    tiles = _tiles(geometry.outputs)
    # Keeping the forward pass's transform instead would hold over twice the image's memory.
    images = _mixed(_cut(x, tiles, _SPAN, geometry.before), _BT, purpose="gradient")
    slopes = _mixed(_cut(dy, tiles, _TILE, (0, 0)), _AT.T)
    sums = matmul(_as_matrices(images).transpose([0, 2, 1]), _as_matrices(slopes))
    return _mixed(sums.reshape([_SPAN, _SPAN, x.shape[-1], dy.shape[-1]]), _G.T)
