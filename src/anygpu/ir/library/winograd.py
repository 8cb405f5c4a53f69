"""3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications.

Each 4x4 tile of the output is AT [(G w GT) * (BT x B)] A (Lavin and Gray, 2016). The gradients are
the transposes of that. An infinity or a NaN in the input spoils the whole tiles that it is in.
"""

from __future__ import annotations

import functools
from fractions import Fraction

import numpy as np

from anygpu.ir import build
from anygpu.ir.compose import from_position, matmul, narrow, where, within
from anygpu.ir.dtypes import FLOAT32, INT64, Array, DType, computed_in
from anygpu.ir.graph import ConvolveNode
from anygpu.ir.library.convolution import DIRECT, Geometry, Method
from anygpu.ir.symbolic.sizes import Shape, Size, ceil_div, greatest, least, product
from anygpu.ir.value import Value

_TILE, _SPAN = 4, 6
_FEWEST_CHANNELS = 48  # with fewer, the product costs less than the transforms on any device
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


def method_for(channels: Size, count: Size, geometry: Geometry, dtype: DType) -> Method:
    """Where this method could win, the choice is left to the compiler, which knows the device."""
    plain = (geometry.window, geometry.strides, geometry.dilations) == ((3, 3), (1, 1), (1, 1))
    if not plain or geometry.groups > 1 or computed_in(dtype) != FLOAT32:
        return DIRECT
    if least(channels, count) < _FEWEST_CHANNELS:
        return DIRECT

    def deferred(kind: str, a: Value, b: Value, geometry: Geometry) -> Value:
        shape = {
            "convolve": (a.shape[0], *geometry.outputs, count),
            "input_gradient": (a.shape[0], *geometry.inputs, channels),
            "filter_gradient": (3, 3, channels, count),
        }[kind]
        before = tuple(map(int, geometry.before))
        return Value(ConvolveNode((a.node, b.node), shape, dtype, kind, before))

    return Method(*(functools.partial(deferred, kind) for kind in Method._fields))


def transformed_area(outputs: Shape) -> Size:
    """The points at which an image's transform is multiplied."""
    return product(_tiles(outputs)) * _SPAN**2


def _tiles(space: Shape) -> Shape:
    return tuple(ceil_div(size, _TILE) for size in space)


def _mixed(x: Value, matrix: Array, purpose: str = "") -> Value:
    return Value(build.mix(x.widened().node, matrix, (0, 1), purpose))


def _cut(x: Value, tiles: Shape, span: int, before: Shape) -> Value:
    """[span, span, batch, *tiles, channels], with zeros outside the image."""
    shape = [span, span, x.shape[0], *tiles, x.shape[-1]]

    def place(axis: int, *at: Size) -> Size:
        return at[3 + axis] * _TILE + at[axis] - before[axis]

    def nearest(*at: Size) -> list[Size]:
        inside = (least(greatest(place(k, *at), 0), x.shape[1 + k] - 1) for k in (0, 1))
        return [at[2], *inside, at[5]]

    rows, columns = (from_position(shape, functools.partial(place, k), INT64) for k in (0, 1))
    is_inside = within(rows, x.shape[1]) & within(columns, x.shape[2])
    return where(is_inside, x.widened().view(shape, nearest), 0)


def _as_matrices(x: Value) -> Value:
    return x.reshape([_SPAN**2, product(x.shape[2:-1]), x.shape[-1]])


def convolve(x: Value, filters: Value, geometry: Geometry) -> Value:
    tiles, batch, count = _tiles(geometry.outputs), x.shape[0], filters.shape[-1]
    images = _as_matrices(_mixed(_cut(x, tiles, _SPAN, geometry.before), _BT))
    products = matmul(images, _as_matrices(_mixed(filters, _G)))
    spread = products.reshape([_SPAN, _SPAN, batch, *tiles, count]).transpose([2, 3, 0, 4, 1, 5])
    return Value(build.mix_tiles(spread.node, _AT, geometry.outputs)).cast(x.dtype)


def _slopes(dy: Value) -> Value:
    """The transform that both gradients share."""
    return _as_matrices(_mixed(_cut(dy, _tiles(dy.shape[1:3]), _TILE, (0, 0)), _AT.T))


def input_gradient(dy: Value, filters: Value, geometry: Geometry) -> Value:
    """The tiles of the input overlap. A tile's first line comes from its first point alone, and
    its last from its last, so each 4x4 block gathers one more point from each neighbour."""
    tiles, batch, count = _tiles(geometry.outputs), dy.shape[0], filters.shape[2]
    weights = _as_matrices(_mixed(filters, _G, purpose="gradient")).transpose([0, 2, 1])
    products = matmul(_slopes(dy), weights).reshape([_SPAN, _SPAN, batch, *tiles, count])
    firsts = [(int(shift) - 1) // _TILE for shift in geometry.before]
    skips = [(int(shift) - 1) % _TILE for shift in geometry.before]
    space = tuple(skip + size for skip, size in zip(skips, geometry.inputs, strict=True))
    down, across = _tiles(space)
    shape = [batch, down, _SPAN + 2, across, _SPAN + 2, count]

    def point(axis: int, *at: Size) -> Size:
        return at[2 + 2 * axis] + _SPAN - 1

    def tile(axis: int, *at: Size) -> Size:
        return at[1 + 2 * axis] + firsts[axis] + point(axis, *at) // _SPAN - 1

    def nearest(*at: Size) -> list[Size]:
        inside = (least(greatest(tile(k, *at), 0), tiles[k] - 1) for k in (0, 1))
        return [point(0, *at) % _SPAN, point(1, *at) % _SPAN, at[0], *inside, at[5]]

    rows, columns = (from_position(shape, functools.partial(tile, k), INT64) for k in (0, 1))
    is_inside = within(rows, tiles[0]) & within(columns, tiles[1])
    matrix = np.pad(_BT.T[1:-1], [(0, 0), (1, 1)])
    matrix[0, 0], matrix[-1, -1] = _BT[-1, -1], _BT[0, 0]
    gathered = where(is_inside, products.view(shape, nearest), 0)
    result = Value(build.mix_tiles(gathered.node, matrix, space))
    for axis, (skip, size) in enumerate(zip(skips, geometry.inputs, strict=True), 1):
        result = narrow(result, axis, skip, size)
    return result.cast(dy.dtype)


def filter_gradient(x: Value, dy: Value, geometry: Geometry) -> Value:
    tiles = _tiles(geometry.outputs)
    # Keeping the forward pass's transform instead would hold over twice the image's memory.
    images = _mixed(_cut(x, tiles, _SPAN, geometry.before), _BT, purpose="gradient")
    sums = matmul(_as_matrices(images).transpose([0, 2, 1]), _slopes(dy))
    return _mixed(sums.reshape([_SPAN, _SPAN, x.shape[-1], dy.shape[-1]]), _G.T).cast(x.dtype)


WINOGRAD = Method(convolve, input_gradient, filter_gradient)
