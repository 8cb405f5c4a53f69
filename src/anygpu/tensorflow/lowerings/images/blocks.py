"""Moving blocks of an image between its spatial axes and its batch or its channels."""

from __future__ import annotations

import math
from operator import floordiv, mod

import numpy as np

from anygpu.ir.compose import narrow, pad
from anygpu.ir.symbolic.positions import ravel
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, vector
from anygpu.tensorflow.lowerings.networks.formats import channels_last, has_plain_format, in_format
from anygpu.tensorflow.lowerings.registry import Static, lowers, require


def _divided(size: Size, block: int) -> Size:
    require(size % block == 0, f"{size} is not a multiple of {block}")
    return size // block


def _blocks(x: Value, block_shape: Static, margins: Static) -> tuple[list[int], list[list[Size]]]:
    blocks = [int(size) for size in vector(block_shape)]
    require(x.rank > len(blocks) and all(x > 0 for x in blocks), f"{blocks} are not blocks of {x}")
    require(margins.shape == (len(blocks), 2), "each axis of a block needs a pair of margins")
    return blocks, [list(pair) for pair in margins]


@lowers("SpaceToBatchND")
def space_to_batch(x: Value, block_shape: Static, paddings: Static) -> Value:
    blocks, widths = _blocks(x, block_shape, paddings)
    end = len(blocks) + 1
    x = pad(x, [(0, 0), *widths, *[(0, 0)] * (x.rank - end)])
    batch, counts, rest = x.shape[0], list(map(_divided, x.shape[1:end], blocks)), x.shape[end:]

    def source(*at: Size) -> list[Size]:
        inner, (image, *outer) = at[: end - 1], at[end - 1 : 2 * end - 1]
        places = (i * block + j for i, block, j in zip(outer, blocks, inner, strict=True))
        return [image, *places, *at[2 * end - 1 :]]

    moved = x.view([*blocks, batch, *counts, *rest], source)
    return moved.reshape([math.prod(blocks) * batch, *counts, *rest])


@lowers("BatchToSpaceND")
def batch_to_space(x: Value, block_shape: Static, crops: Static) -> Value:
    blocks, margins = _blocks(x, block_shape, crops)
    end, batch = len(blocks) + 1, _divided(x.shape[0], math.prod(blocks))
    extents = [count * block for count, block in zip(x.shape[1:end], blocks, strict=True)]

    def source(*at: Size) -> list[Size]:
        outer, inner = (
            [f(i, b) for i, b in zip(at[1:end], blocks, strict=True)] for f in (floordiv, mod)
        )
        return [ravel(inner, tuple(blocks)) * batch + at[0], *outer, *at[end:]]

    x = x.view([batch, *extents, *x.shape[end:]], source)
    for axis, (before, after) in enumerate(margins, 1):
        x = narrow(x, axis, before, x.shape[axis] - before - after)
    return x


@lowers("SpaceToBatch")
def square_to_batch(x: Value, paddings: Static, *, block_size: int) -> Value:
    return space_to_batch(of_rank(x, 4), np.array([block_size] * 2), paddings)


@lowers("BatchToSpace")
def batch_to_square(x: Value, crops: Static, *, block_size: int) -> Value:
    return batch_to_space(of_rank(x, 4), np.array([block_size] * 2), crops)


@lowers("SpaceToDepth", when=has_plain_format)
def space_to_depth(x: Value, *, block_size: int, data_format: str) -> Value:
    x = channels_last(of_rank(x, 4), data_format)
    batch, rows, columns, depth = x.shape
    outer = [batch, _divided(rows, block_size), _divided(columns, block_size)]
    moved = x.view(
        [*outer, block_size, block_size, depth],
        lambda n, y, x, i, j, c: [n, y * block_size + i, x * block_size + j, c],
    )
    return in_format(moved.reshape([*outer, block_size**2 * depth]), data_format)


@lowers("DepthToSpace", when=has_plain_format)
def depth_to_space(x: Value, *, block_size: int, data_format: str) -> Value:
    x, block = channels_last(of_rank(x, 4), data_format), block_size
    batch, rows, columns, depth = *x.shape[:3], _divided(x.shape[3], block**2)
    moved = x.view(
        [batch, rows * block, columns * block, depth],
        lambda n, y, x, c: [n, y // block, x // block, (y % block * block + x % block) * depth + c],
    )
    return in_format(moved, data_format)
