"""Sampling images at positions that are data: projective transforms, and crops of boxes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from anygpu.ir.compose import concat, full, iota, maximum, minimum, narrow, scatter, where, within
from anygpu.ir.dtypes import FLOAT32, INT32, INT64, DType
from anygpu.ir.symbolic.sizes import Shape, Size, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.api.status import Code
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, vector
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
)
from anygpu.tensorflow.lowerings.math.elementwise import is_finite
from anygpu.tensorflow.lowerings.registry import Attributes, Static, lowers, require

_FEW_CHANNELS = 16  # fewer fill no vector


def _columns(table: Value) -> list[Value]:
    """Each as [rows, 1, 1], to go with the pixels of an image."""
    rows, count = table.shape
    return [narrow(table, 1, k, 1).reshape([rows, 1, 1]) for k in range(count)]


def _offsets(shape: Shape, image: Value, y: Value, x: Value) -> Value:
    return (image.cast(INT64) * shape[1] + y.cast(INT64)) * shape[2] + x.cast(INT64)


def _pixels(images: Value, image: Value, y: Value, x: Value) -> Value:
    """All channels at each position. Outside the image, they are those of some other pixel."""
    table = images.reshape([product(images.shape[:3]), images.shape[3]])
    return table.take(_offsets(images.shape, image, y, x), 0)


def _by_channel(x: Value) -> Value:
    return x.reshape([*x.shape, 1])


def _is_inside(position: Value, extent: Size) -> Value:
    return (position >= 0) & (position <= extent - 1)


def _rounded(x: Value) -> Value:
    """Halves go away from zero."""
    whole = apply("floor", abs(x))
    size = whole + (abs(x) - whole >= 0.5).cast(x.dtype)
    return where(x < 0, -size, size)


def _periods(position: Value, period: Size) -> Value:
    return (minimum(abs(position), 2**30).cast(INT32) / period).cast(FLOAT32)


def _reflected(position: Value, extent: Size) -> Value:
    rest = abs(position) - _periods(position, 2 * extent) * (2 * extent)
    before = where(rest > extent, 2 * extent - rest, rest - 1)
    return where(position < 0, before, where(rest >= extent, 2 * extent - rest - 1, rest))


def _wrapped(position: Value, extent: Size) -> Value:
    turns = _periods(position, extent - 1)
    after = where(position > extent - 1, position - turns * extent, position)
    return where(position < 0, position + (turns + 1) * extent, after)


_FILL_MODES: dict[str, Callable[[Value, Size], Value] | None] = {
    "CONSTANT": None,
    "NEAREST": lambda position, _: position,
    "REFLECT": _reflected,
    "WRAP": _wrapped,
}


def _has_known_modes(attributes: Attributes) -> bool:
    interpolates = attributes["interpolation"] in ("NEAREST", "BILINEAR")
    return interpolates and attributes["fill_mode"] in _FILL_MODES


@lowers("ImageProjectiveTransformV3", when=_has_known_modes)
def projective_transform(
    images: Value,
    transforms: Value,
    size: Static,
    filler: Value,
    *,
    interpolation: str,
    fill_mode: str,
) -> Value:
    batch, height, width, channels = of_rank(images, 4).shape
    grid, filler = vector(size, 2), of_rank(filler, 0).cast(images.dtype)
    require(transforms.shape in ((1, 8), (batch, 8)), f"{transforms} cannot transform {images}")
    require(grid[0] > 0 and grid[1] > 0, f"the size {grid} must be positive")
    if images.size == 0:
        return filler.broadcast([batch, *grid, channels])
    row, column, t = iota(grid, 0, FLOAT32), iota(grid, 1, FLOAT32), _columns(transforms)
    depth = t[6] * column + t[7] * row + 1

    def source(k: int, extent: Size) -> Value:
        position = (t[k] * column + t[k + 1] * row + t[k + 2]) / depth
        folded = _FILL_MODES[fill_mode]
        return minimum(maximum(folded(position, extent), 0), extent - 1) if folded else position

    def read(y: Value, x: Value) -> Value:
        is_inside = _by_channel(_is_inside(y, height) & _is_inside(x, width))
        return where(is_inside, _pixels(images, iota([batch, 1, 1], 0), y, x), filler)

    def blended(position: Value, at: Callable[[Value], Value]) -> Value:
        below = apply("floor", position)
        first, second = (at(whole).cast(FLOAT32) for whole in (below, below + 1))
        return _by_channel(below + 1 - position) * first + _by_channel(position - below) * second

    y, x = source(3, height), source(0, width)
    if interpolation == "NEAREST":
        sampled = read(_rounded(y), _rounded(x))
    else:
        sampled = blended(y, lambda i: blended(x, lambda j: read(i, j))).cast(images.dtype)
    return where(_by_channel(depth.equal(0)), filler, sampled)


@lowers("ImageProjectiveTransformV2", when=_has_known_modes)
def projective_transform_v2(
    images: Value, transforms: Value, size: Static, *, interpolation: str, fill_mode: str
) -> Value:
    modes = {"interpolation": interpolation, "fill_mode": fill_mode}
    return projective_transform(images, transforms, size, full([], 0, FLOAT32), **modes)


def rounded_quotient(a: Value, b: Size) -> Value:
    """`a / b` as the CPU rounds it. OpenCL may round either way, and a crop's last row would then
    fall off the image."""
    bits = abs(a).bitcast(INT32)
    digits = ((bits & 0x7FFFFF) | 0x800000).cast(INT64) << 32
    whole = digits / b
    inexact = (whole * b).not_equal(digits).cast(INT64)
    scale = (bits & 0x7F800000).bitcast(FLOAT32)
    size = (2 * whole + inexact).cast(FLOAT32) * 2.0**-56 * scale
    return where(a < 0, -size, size)


@dataclass(frozen=True)
class _Crops:
    """Where the pixels of the crops, [boxes, rows, columns], lie in images of some shape."""

    shape: Shape
    image: Value
    y: Value
    x: Value
    channel: Value | None = None  # of each column, if there is one for each channel

    @staticmethod
    def of(shape: Shape, boxes: Value, indices: Value, grid: list[Size]) -> _Crops:
        require(min(*shape[1:3], *grid) > 0, f"cannot crop images of {list(shape)} to {grid}")
        if boxes.size == 0 and indices.size == 0:
            boxes, indices = boxes.reshape([0, 4]), indices.reshape([0])
        require_shape("boxes", boxes, (of_rank(indices, 1).size, 4))
        check_elements(boxes, is_finite(boxes), "boxes", "must be finite")
        check_below(indices, shape[0], "box_index", Code.OUT_OF_RANGE)
        edges = _columns(boxes)

        def positions(k: int) -> Value:
            first, last, span = edges[k], edges[k + 2], shape[k + 1] - 1
            if grid[k] == 1:
                return 0.5 * (first + last) * span
            steps = iota([grid[k]], 0, FLOAT32).reshape([grid[k], *[1] * (1 - k)])
            return first * span + steps * rounded_quotient((last - first) * span, grid[k] - 1)

        return _Crops(shape, indices.reshape([indices.size, 1, 1]), positions(0), positions(1))

    @property
    def is_inside(self) -> Value:
        on_image = _is_inside(self.y, self.shape[1]) & _is_inside(self.x, self.shape[2])
        return on_image & within(self.image, self.shape[0])

    def by_channel(self) -> _Crops:
        """Rows are then long, and no offset is stored for a pixel."""
        (count, _, columns), channels = self.x.shape, self.shape[3]
        x = _by_channel(self.x).broadcast([count, 1, columns, channels])
        channel = iota([columns, channels], 1).reshape([columns * channels])
        return replace(self, x=x.reshape([count, 1, channel.size]), channel=channel)

    def read(self, images: Value, y: Value, x: Value) -> Value:
        if self.channel is not None:
            batch, height, width, channels = images.shape
            images = images.reshape([batch, height, width * channels, 1])
            x = x.cast(INT64) * channels + self.channel
        return _pixels(images, self.image, y, x).cast(FLOAT32)

    def corners(self, images: Value) -> list[Value]:
        """Top left, top right, bottom left and bottom right."""
        return [self.read(images, y, x) for y, x in itertools.product(_ends(self.y), _ends(self.x))]


def _ends(position: Value) -> tuple[Value, Value]:
    return apply("floor", position), apply("ceil", position)


def _fraction(position: Value) -> Value:
    return _by_channel(position - apply("floor", position))


def _between(a: Value, b: Value, position: Value) -> Value:
    return a + (b - a) * _fraction(position)


@lowers("CropAndResize")
def crop_and_resize(
    images: Value,
    boxes: Value,
    indices: Value,
    size: Static,
    *,
    method: str,
    extrapolation_value: float,
) -> Value:
    grid, channels = vector(size, 2), of_rank(images, 4).shape[3]
    crops = _Crops.of(images.shape, boxes, indices, grid)
    if 1 < channels < _FEW_CHANNELS:
        crops = crops.by_channel()
    if method == "nearest":
        sampled = crops.read(images, _rounded(crops.y), _rounded(crops.x))
    else:
        a, b, c, d = crops.corners(images)
        sampled = _between(_between(a, b, crops.x), _between(c, d, crops.x), crops.y)
    sampled = where(_by_channel(crops.is_inside), sampled, extrapolation_value)
    return sampled.reshape([indices.size, *grid, channels])


def _crops_of(dy: Value, shape: Shape, boxes: Value, indices: Value) -> _Crops:
    count, *grid, channels = of_rank(dy, 4).shape
    require((count, channels) == (indices.size, shape[3]), f"{dy} does not fit its crops")
    return _Crops.of(shape, boxes, indices, grid)


@lowers("CropAndResizeGradImage")
def crop_grad_image(
    dy: Value, boxes: Value, indices: Value, size: Static, *, T: DType, method: str
) -> Value:
    shape = tuple(vector(size, 4))
    crops, grid, channels = _crops_of(dy, shape, boxes, indices), dy.shape[:3], shape[3]
    y, x = _rounded(crops.y), _rounded(crops.x)
    if method == "bilinear":  # the four corners lie along two new first axes
        is_low, is_right = (iota([2, *[1] * rank], 0).equal(1) for rank in (4, 3))
        y, x = where(is_low, *_ends(crops.y)[::-1]), where(is_right, *_ends(crops.x)[::-1])
        for is_far, fraction in ((is_low, _fraction(crops.y)), (is_right, _fraction(crops.x))):
            dy = where(_by_channel(is_far), fraction, 1 - fraction) * dy
        grid = (2, 2, *grid)
    targets = where(crops.is_inside, _offsets(shape, crops.image, y, x), -1)
    empty, count = full([product(shape[:3]), channels], 0, FLOAT32), product(grid)
    totals = scatter(empty, targets.reshape([count]), dy.reshape([count, channels]), "add")
    return totals.reshape(shape).cast(T)


@lowers("CropAndResizeGradBoxes")
def crop_grad_boxes(dy: Value, images: Value, boxes: Value, indices: Value) -> Value:
    crops = _crops_of(dy, of_rank(images, 4).shape, boxes, indices)
    a, b, c, d = crops.corners(images)
    slopes = _between(c - a, d - b, crops.x), _between(b - a, d - c, crops.y)
    pairs = []
    for k, slope in enumerate(slopes, 1):
        count, span = dy.shape[k], images.shape[k] - 1
        pulls = where(_by_channel(crops.is_inside), slope * dy, 0).sum([3 - k, 3])
        share = iota([count], 0, FLOAT32) / (count - 1) if count > 1 else full([], 0.5, FLOAT32)
        pairs.append([(pulls * own * span).sum(1, keepdims=True) for own in (1 - share, share)])
    return concat([pair[end] for end in range(2) for pair in pairs], 1)
