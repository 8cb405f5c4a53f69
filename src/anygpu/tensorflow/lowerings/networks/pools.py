"""Max and average pooling, and local response normalisation. Their gradients are gathers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.ir.build import is_empty
from anygpu.ir.compose import from_position, full, iota, where
from anygpu.ir.dtypes import FLOATS, INT32, INT64, LARGEST, UINT8, DType, extremes
from anygpu.ir.symbolic.positions import ravel
from anygpu.ir.symbolic.sizes import Size, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_one_shape, require_shape, vector
from anygpu.tensorflow.lowerings.arrays.scatters import combined
from anygpu.tensorflow.lowerings.networks.formats import (
    channels_last,
    has_plain_format,
    in_format,
    reordered,
)
from anygpu.tensorflow.lowerings.networks.windows import (
    Formula,
    Slide,
    Taps,
    clamped,
    sum_over,
    taps_of,
)
from anygpu.tensorflow.lowerings.registry import Shaped, Static, lowers, require


def _slides(
    shape: Sequence[Size],
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
    explicit: Sequence[int] = (),
    across_channels: bool = False,
) -> list[Slide]:
    """One for each axis, with the channels last."""
    rank = len(data_format)
    require(len(shape) == len(ksize) == len(strides) == rank, f"{data_format} has {rank} axes")
    require(
        len(explicit) == 2 * rank * (padding == "EXPLICIT"), f"{explicit} does not pad {padding}"
    )
    pairs = [explicit[2 * k : 2 * k + 2] or (0, 0) for k in range(rank)]
    axes = reordered(list(zip(shape, ksize, strides, pairs, strict=True)), data_format)
    slides = [Slide.of(extent, size, stride, padding, pair) for extent, size, stride, pair in axes]
    *others, channels = slides
    require(slides[0].size == slides[0].stride == 1, "pooling must leave the batch alone")
    if not channels.size == channels.stride == 1:
        is_even = channels.size == channels.stride and channels.extent % channels.size == 0
        require(
            across_channels and is_even and not explicit and all(x.size == 1 for x in others),
            "only a max pool can cross channels, in whole groups and along no other axis",
        )
    return slides


def _pooled_shape(slides: Sequence[Slide]) -> tuple[Size, ...]:
    return tuple(slide.count for slide in slides)


def _windows(slides: Sequence[Slide]) -> list[Taps]:
    return taps_of(slides, _pooled_shape(slides), [slide.size for slide in slides])


def _covers(slides: Sequence[Slide]) -> list[Taps]:
    """For each element of the input, the windows that may cover it."""
    return taps_of(slides, [x.extent for x in slides], [x.overlap for x in slides])


def _is_covered(taps: Taps) -> Value:
    return taps.all_within((Slide.covering, lambda x: x.count), (Slide.tap_at, lambda x: x.size))


def _read_covering(taps: Taps, pooled: Value) -> Value:
    return taps.read(pooled, lambda x, i, back: clamped(x.covering(i, back), x.count))


def _numbering(slides: Sequence[Slide]) -> tuple[int, DType]:
    """A number that no tap has, and the type for the numbers of taps."""
    count = math.prod(slide.size for slide in slides)
    return count, UINT8 if count < 256 else INT32


def _tap_number(taps: Taps, formula: Formula) -> Value:
    sizes = tuple(slide.size for slide in taps.slides)
    return taps.number(formula, lambda at: ravel(at, sizes)).cast(_numbering(taps.slides)[1])


def _maxima(x: Value, slides: Sequence[Slide]) -> tuple[Value, Value]:
    """Each window's maximum, and the number of the first tap that has it.

    As on the CPU, the maximum ignores NaN, but a window that starts with NaN gives it the gradient.
    A tap in the padding repeats the nearest element, which changes neither result.
    """
    lowest = -LARGEST[x.dtype] if x.dtype in FLOATS else extremes(x.dtype)[0]
    x, (first, *rest) = x.widened(), _windows(slides)

    def number(taps: Taps) -> Value:
        return _tap_number(taps, lambda s, i, tap: s.nearest(i, tap) - s.position(i, 0))

    values = first.read(x, Slide.nearest)
    best, winner = where(values > lowest, values, lowest), number(first)
    if first.fixed is None:
        over, candidates = list(range(x.rank, 2 * x.rank)), best
        best = candidates.max(over, keepdims=True)
        winner = where(candidates.equal(best), winner, _numbering(slides)[0]).min(over)
        best = best.reshape(winner.shape)
    for taps in rest:
        values = taps.read(x, Slide.nearest)
        wins = values > best
        best, winner = where(wins, values, best), where(wins, number(taps), winner)
    corner = Taps(slides, best.shape, (0,) * x.rank)
    start = corner.read(x, Slide.nearest)
    return best, where(start.equal(start), winner, number(corner))


@lowers("MaxPool", "MaxPool3D", when=has_plain_format)
def max_pool(
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    slides = _slides(x.shape, ksize, strides, padding, data_format, explicit_paddings, x.rank == 4)
    if is_empty(x.shape):
        return in_format(full(_pooled_shape(slides), 0, x.dtype), data_format)
    return in_format(_maxima(channels_last(x, data_format), slides)[0], data_format)


@lowers("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(
    x: Value,
    y: Shaped,
    dy: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
    explicit_paddings: Sequence[int] = (),
) -> Value:
    slides = _slides(x.shape, ksize, strides, padding, data_format, explicit_paddings)
    require_one_shape(y, dy)
    dy = channels_last(dy, data_format).widened()
    require_shape("the gradient", dy, _pooled_shape(slides))
    if is_empty(dy.shape) or is_empty(x.shape):
        return full(x.shape, 0, dy.dtype)
    winners = _maxima(channels_last(x, data_format), slides)[1]

    def share(taps: Taps) -> Value:
        own = where(_is_covered(taps), _tap_number(taps, Slide.tap_at), _numbering(slides)[0])
        return where(_read_covering(taps, winners).equal(own), _read_covering(taps, dy), 0)

    return in_format(sum_over(_covers(slides), share), data_format)


def _fixed(x: Static) -> list[int]:
    return [int(size) for size in vector(x)]


@lowers("MaxPoolV2", when=has_plain_format)
def max_pool_v2(
    x: Value, ksize: Static, strides: Static, *, padding: str, data_format: str
) -> Value:
    return max_pool(
        x, ksize=_fixed(ksize), strides=_fixed(strides), padding=padding, data_format=data_format
    )


@lowers("MaxPoolGradV2")
def max_pool_grad_v2(
    x: Value,
    y: Shaped,
    dy: Value,
    ksize: Static,
    strides: Static,
    *,
    padding: str,
    data_format: str,
) -> Value:
    sizes, steps = _fixed(ksize), _fixed(strides)
    return max_pool_grad(
        x, y, dy, ksize=sizes, strides=steps, padding=padding, data_format=data_format
    )


def _winning_offsets(x: Value, slides: Sequence[Slide]) -> tuple[Value, Value]:
    """Each window's maximum, and its flat offset in `x`."""
    best, tap = _maxima(x, slides)
    tap, offset = tap.cast(INT64), full([], 0, INT64)
    stride: Size = 1
    for axis, slide in reversed(list(enumerate(slides))):
        start = iota(best.shape, axis) * slide.stride - slide.before
        offset = offset + (start + apply("remainder", tap, slide.size)) * stride
        tap, stride = tap / slide.size, stride * slide.extent
    return best, offset


@lowers("MaxPoolWithArgmax")
def max_pool_with_offsets(
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    Targmax: DType,
    include_batch_in_index: bool,
) -> list[Value]:
    slides = _slides(x.shape, ksize, strides, padding, "NHWC")
    if is_empty(x.shape):
        return [full(_pooled_shape(slides), 0, dtype) for dtype in (x.dtype, Targmax)]
    best, offset = _winning_offsets(x, slides)
    if not include_batch_in_index:
        offset = offset - iota(offset.shape, 0) * product(x.shape[1:])
    return [best, offset.cast(Targmax)]


@lowers("MaxPoolGradWithArgmax")
def max_pool_grad_from_offsets(
    x: Shaped,
    dy: Value,
    offsets: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool,
) -> Value:
    require_one_shape(dy, offsets)
    slides = _slides(x.shape, ksize, strides, padding, "NHWC")
    require_shape("the gradient", dy, _pooled_shape(slides))
    offsets = offsets.cast(INT64)
    if not include_batch_in_index:
        offsets = offsets + iota(offsets.shape, 0) * product(x.shape[1:])
    return combined(full(x.shape, 0, dy.dtype), 4, offsets, dy, "add")


@lowers("MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    x: Value,
    y: Shaped,
    ddx: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
) -> Value:
    require_one_shape(x, ddx)
    slides = _slides(x.shape, ksize, strides, padding, data_format)
    require_shape("the output", channels_last(y, data_format), _pooled_shape(slides))
    if is_empty(x.shape):
        return full(y.shape, 0, x.dtype)
    offsets = _winning_offsets(channels_last(x, data_format), slides)[1]
    flat = channels_last(ddx, data_format).reshape([x.size])
    return in_format(flat.take(offsets, 0), data_format)


@lowers("MaxPoolGradGradV2")
def max_pool_grad_grad_v2(
    x: Value,
    y: Shaped,
    ddx: Value,
    ksize: Static,
    strides: Static,
    *,
    padding: str,
    data_format: str,
) -> Value:
    sizes, steps = _fixed(ksize), _fixed(strides)
    return max_pool_grad_grad(
        x, y, ddx, ksize=sizes, strides=steps, padding=padding, data_format=data_format
    )


def _window_sums(x: Value, slides: Sequence[Slide]) -> Value:
    def term(taps: Taps) -> Value:
        inside = taps.all_within((Slide.position, lambda slide: slide.extent))
        return where(inside, taps.read(x, Slide.nearest), 0)

    return sum_over(_windows(slides), term)


def _window_sizes(slides: Sequence[Slide], dtype: DType) -> Value:
    return from_position(
        _pooled_shape(slides), lambda *at: product(map(Slide.filled, slides, at)), dtype
    )


@lowers("AvgPool", "AvgPool3D")
def average_pool(
    x: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str
) -> Value:
    slides = _slides(x.shape, ksize, strides, padding, data_format)
    sums = _window_sums(channels_last(x, data_format).widened(), slides)
    return in_format(sums / _window_sizes(slides, sums.dtype), data_format)


@lowers("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(
    shape: Static,
    dy: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
) -> Value:
    zeros = full(vector(shape), 0, dy.dtype)
    slides = _slides(zeros.shape, ksize, strides, padding, data_format)
    dy = channels_last(dy, data_format).widened()
    require_shape("the gradient", dy, _pooled_shape(slides))
    if is_empty(dy.shape):
        return zeros
    shares = dy / _window_sizes(slides, dy.dtype)
    total = sum_over(_covers(slides), lambda x: where(_is_covered(x), _read_covering(x, shares), 0))
    return in_format(total, data_format)


def _channel_sums(x: Value, radius: int) -> Value:
    require(0 <= radius < 2**30, f"{radius} is not a radius")
    if is_empty(of_rank(x, 4).shape):
        return x
    radius = radius if radius < x.shape[3] else int(x.shape[3])
    whole = [Slide(size, 1, 1, 0, size) for size in x.shape[:3]]
    return _window_sums(x, [*whole, Slide(x.shape[3], 2 * radius + 1, 1, radius, x.shape[3])])


@lowers("LRN")
def local_response(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    x = x.widened()
    return x * apply("pow", bias + alpha * _channel_sums(x * x, depth_radius), -beta)


@lowers("LRNGrad")
def local_response_grad(
    dy: Value, x: Value, y: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    require_one_shape(dy, x, y)
    dy, x, y = dy.widened(), x.widened(), y.widened()
    norm = bias + alpha * _channel_sums(x * x, depth_radius)
    through_norm = _channel_sums(dy * y / norm, depth_radius)
    return dy * apply("pow", norm, -beta) - 2 * alpha * beta * x * through_norm
