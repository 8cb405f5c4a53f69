"""Transposing, joining, splitting, repeating and padding."""

from __future__ import annotations

import itertools

from anygpu.ir.compose import concat, iota, narrow, pad, where
from anygpu.ir.dtypes import INT64
from anygpu.ir.symbolic.sizes import Size, greatest, least, same
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import distinct_axes, of_rank, single, vector
from anygpu.tensorflow.lowerings.arrays.shapes import with_new_axis
from anygpu.tensorflow.lowerings.registry import Static, lowers, require


@lowers("Transpose")
def transpose(x: Value, order: Static) -> Value:
    return x.transpose([x.axis(k) for k in vector(order)])


def flipped(x: Value, axes: list[int]) -> Value:
    return x.view(
        x.shape, lambda *at: [x.shape[k] - 1 - i if k in axes else i for k, i in enumerate(at)]
    )


@lowers("ReverseV2")
def reverse(x: Value, axes: Static) -> Value:
    return flipped(x, distinct_axes(x, of_rank(axes, 1))) if x.rank else x


@lowers("Reverse")
def reverse_flagged(x: Value, flags: Static) -> Value:
    return flipped(x, [k for k, flag in enumerate(vector(flags, x.rank)) if flag]) if x.rank else x


@lowers("Roll")
def roll(x: Value, shifts: Value, axes: Static) -> Value:
    require(x.rank and shifts.rank <= 1 and shifts.shape == axes.shape, f"cannot roll {x}")
    for k, axis in enumerate(map(x.axis, axes.flat)):
        extent, shift = x.shape[axis], narrow(shifts.reshape([shifts.size]), 0, k, 1).cast(INT64)
        back = apply("remainder", shift, extent)
        source = iota([extent], 0) - where(back < 0, back + extent, back)
        x = x.take(where(source < 0, source + extent, source), axis)
    return x


@lowers("ConcatV2")
def concat_v2(pieces: list[Value], axis: Static) -> Value:
    return concat(pieces, single(axis))


@lowers("Concat")
def concat_v1(axis: Static, pieces: list[Value]) -> Value:
    return concat(pieces, single(axis))


@lowers("Pack")
def pack(pieces: list[Value], *, axis: int) -> Value:
    return concat([with_new_axis(x, axis) for x in pieces], axis)


@lowers("Unpack")
def unpack(x: Value, *, num: int, axis: int) -> list[Value]:
    axis = x.axis(axis)
    require(x.shape[axis] == num, f"axis {axis} of {x} does not have {num} slices")
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [narrow(x, axis, k, 1).reshape(shape) for k in range(num)]


def _cut(x: Value, axis: int, lengths: list[Size]) -> list[Value]:
    *starts, total = itertools.accumulate(lengths, initial=0)
    require(total == x.shape[axis], f"cannot split axis {axis} of {x} into {lengths}")
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


def equal_parts(x: Value, axis: int, count: int) -> list[Value]:
    return _cut(x, axis, [x.shape[axis] // count] * count)


@lowers("Split")
def split(axis: Static, x: Value, *, num_split: int) -> list[Value]:
    return equal_parts(x, x.axis(of_rank(axis, 0).item()), num_split)


@lowers("SplitV")
def split_v(x: Value, lengths: Static, axis: Static, *, num_split: int) -> list[Value]:
    along, listed = x.axis(single(axis)), vector(lengths, num_split)
    if -1 in listed:
        listed[listed.index(-1)] = x.shape[along] - (sum(listed) + 1)
    return _cut(x, along, listed)


@lowers("Tile")
def tile(x: Value, multiples: Static) -> Value:
    pairs = list(zip(vector(multiples, x.rank), x.shape, strict=True))
    spaced = x.reshape([n for size in x.shape for n in (1, size)])
    repeated = spaced.broadcast([n for pair in pairs for n in pair])
    return repeated.reshape([times * size for times, size in pairs])


@lowers("BroadcastTo")
def broadcast_to(x: Value, shape: Static) -> Value:
    return x.broadcast(vector(shape))


def _widths(paddings: Static) -> list[list[Size]]:
    require(paddings.shape[1:] == (2,), "paddings must have two columns")
    return [list(pair) for pair in paddings]


@lowers("Pad")
def pad_with_zeros(x: Value, paddings: Static) -> Value:
    return pad(x, _widths(paddings))


@lowers("PadV2")
def pad_with(x: Value, paddings: Static, filler: Value) -> Value:
    return pad(x, _widths(paddings), of_rank(filler, 0))


def _mirror_widths(paddings: Static, rank: int) -> list[list[Size]]:
    widths = _widths(paddings)
    require(len(widths) == rank <= 5, f"cannot mirror a tensor of rank {rank} by {widths}")
    return widths


def _require_mirrorable(size: Size, pair: list[Size], skipped: int) -> None:
    fits = all(0 <= width <= size - skipped for width in pair)
    require(fits, f"cannot mirror {pair} of {size} slices")


@lowers("MirrorPad")
def mirror_pad(x: Value, paddings: Static, *, mode: str) -> Value:
    widths, skipped = _mirror_widths(paddings, x.rank), int(mode == "REFLECT")
    for size, pair in zip(x.shape, widths, strict=True):
        _require_mirrorable(size, pair, skipped)

    def mirrored(position: Size, size: Size, pair: list[Size]) -> Size:
        if all(same(width, 0) for width in pair):
            return position
        i = position - pair[0]
        return least(greatest(i, skipped - 1 - i), 2 * size - 1 - skipped - i)

    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    return x.view(shape, lambda *at: list(map(mirrored, at, x.shape, widths)))


@lowers("MirrorPadGrad")
def mirror_pad_grad(dy: Value, paddings: Static, *, mode: str) -> Value:
    skipped, dy = int(mode == "REFLECT"), dy.widened()
    for axis, (before, after) in enumerate(_mirror_widths(paddings, dy.rank)):
        size = dy.shape[axis] - before - after
        _require_mirrorable(size, [before, after], skipped)
        total = narrow(dy, axis, before, size)
        for start, width, lands in (
            (0, before, skipped),
            (before + size, after, size - skipped - after),
        ):
            if width != 0:
                around = [
                    (lands, size - lands - width) if k == axis else (0, 0) for k in range(dy.rank)
                ]
                total = total + pad(flipped(narrow(dy, axis, start, width), [axis]), around)
        dy = total
    return dy
