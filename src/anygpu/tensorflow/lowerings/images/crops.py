"""Windows of images: glimpses at given offsets, and random crops that keep part of an object."""

from __future__ import annotations

from typing import Any

import numpy as np

from anygpu.ir.compose import (
    concat,
    full,
    iota,
    item,
    maximum,
    minimum,
    narrow,
    sqrt,
    where,
    within,
)
from anygpu.ir.dtypes import FLOAT32, INT64, UINT64
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size, product
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, vector
from anygpu.tensorflow.lowerings.data_errors import check_below, check_elements
from anygpu.tensorflow.lowerings.images.drawing import whole_pixels
from anygpu.tensorflow.lowerings.images.suppression import edges
from anygpu.tensorflow.lowerings.math.random import (
    Stream,
    from_generator,
    from_seed,
    normal,
    uniform,
)
from anygpu.tensorflow.lowerings.registry import Attributes, Generator, Static, lowers, require

_WORDS = 4  # the most that one attempt at a crop draws


def _noise(generator: Generator, images: Value, shape: list[Size], is_uniform: bool) -> Value:
    """Within each image's range, or with each channel's mean and spread."""
    stream, place = from_generator(generator, shape), iota([product(shape)], 0, UINT64)
    over = [1, 2, 3] if is_uniform else [1, 2]
    lowest, highest = images.min(over, keepdims=True), images.max(over, keepdims=True)
    if is_uniform:
        return lowest + uniform(stream, place, FLOAT32).reshape(shape) * (highest - lowest)
    count = product(images.shape[1:3])
    mean = images.sum(over, keepdims=True) / count
    spread = sqrt(((images - mean) * (images - mean)).sum(over, keepdims=True) / count)
    sample = mean + normal(stream, place, FLOAT32).reshape(shape) * spread
    return maximum(minimum(sample, highest), lowest)


def _has_noise(attributes: Attributes) -> bool:
    return bool(attributes["noise"] != "zero")


def _lower_glimpse(op: str, is_first_version: bool) -> None:
    @lowers(op, draws=_has_noise)
    def glimpse(
        generator: Generator,
        images: Value,
        size: Static,
        offsets: Value,
        *,
        centered: bool,
        normalized: bool,
        uniform_noise: bool,
        noise: str,
    ) -> Value:
        kinds = ("", "uniform") if uniform_noise else ("", "uniform", "gaussian", "zero")
        require(noise in kinds, f"the noise must be one of {kinds}")
        (batch, height, width, depth), window = of_rank(images, 4).shape, vector(size, 2)
        require_shape("offsets", offsets, (batch, 2))
        filler = full(shape := [batch, *window, depth], 0, FLOAT32)
        if filler.size == 0 or images.size == 0:
            return filler

        def positions(k: int) -> Value:
            start, extent = narrow(offsets, 1, k, 1).reshape([batch, 1, 1]), images.shape[k + 1]
            start = start * extent if normalized else start
            if centered:
                halves = is_first_version or normalized
                start = (start * 0.5 if halves else start) + full([], extent, FLOAT32) * 0.5
            if is_first_version or (normalized and centered):
                start = start - full([], window[k], FLOAT32) * 0.5
            return whole_pixels(start) + iota(window, k)

        y, x = positions(0), positions(1)
        pixels = (iota([batch, 1, 1], 0) * height + y) * width + x
        seen = images.reshape([batch * height * width, depth]).take(pixels, 0)
        if noise != "zero":
            filler = _noise(generator, images, shape, uniform_noise or noise == "uniform")
        is_inside = within(y, height) & within(x, width)
        return where(is_inside.reshape([batch, *window, 1]), seen, filler)


_lower_glimpse("ExtractGlimpse", is_first_version=True)
_lower_glimpse("ExtractGlimpseV2", is_first_version=False)


def _nearest(x: Value) -> Value:
    return apply("rint", x).cast(INT64)


def _attempts(
    stream: Stream, count: int, size: list[Value], ratios: list[float], areas: list[float]
) -> tuple[list[Value], Value, Value]:
    """For an attempt that starts at each word of the stream: its crop's corners, whether the crop
    fits, and the word at which the next attempt starts."""
    word = iota([count], 0, UINT64)
    ratio = uniform(stream, word, FLOAT32) * float(np.float32(ratios[1] - ratios[0])) + ratios[0]
    word = word + 1

    def below(limit: Value, is_drawn: Value) -> Value:
        nonlocal word
        drawn = apply("remainder", stream.word(word).cast(INT64), limit)
        word = word + is_drawn.cast(UINT64)
        return where(is_drawn, drawn, 0)

    def width_of(height: Value) -> Value:
        return _nearest(height.cast(FLOAT32) * ratio)

    def area_of(height: Value) -> Value:
        return (height * width_of(height)).cast(FLOAT32)

    rows, columns = size
    smallest, largest = (share * columns.cast(FLOAT32) * rows.cast(FLOAT32) for share in areas)
    height, tallest = (_nearest(sqrt(area / ratio)) for area in (smallest, largest))
    narrowed = ((columns.cast(FLOAT32) + 0.5) / ratio).cast(INT64)
    narrowed = narrowed - (width_of(narrowed) > columns).cast(INT64)
    tallest = minimum(where(width_of(tallest) > columns, narrowed, tallest), rows)
    height = minimum(height, tallest) + below(tallest - height + 1, height < tallest)
    height = height + (area_of(height) < smallest).cast(INT64)
    height = height - (area_of(height) > largest).cast(INT64)
    width, area = width_of(height), area_of(height)
    fits = (area >= smallest) & (area <= largest) & within(height - 1, rows)
    fits = fits & within(width - 1, columns)
    top = below(rows - height, fits & (height < rows))
    left = below(columns - width, fits & (width < columns))
    return [top, left, top + height, left + width], fits, word.cast(INT64)


def _covers(crop: list[Value], objects: list[Value], share: Value) -> Value:
    """Whether each crop has that share of any object."""
    corners = [x.reshape([x.size, 1]) for x in crop]
    height, width = (
        minimum(corners[k + 2], objects[k + 2]) - maximum(corners[k], objects[k]) for k in range(2)
    )
    common = where((height < 0) | (width < 0), 0, height * width).cast(FLOAT32)
    area = ((objects[2] - objects[0]) * (objects[3] - objects[1])).cast(FLOAT32)
    return ((area >= 1) & (common >= share * area)).max(1)


def _random_crop(
    stream: Stream, size: Value, boxes: Value, share: Value, attributes: Attributes
) -> list[Value]:
    """The first attempt that succeeds, from the CPU's random words, or else the whole image."""
    ratios, areas = attributes["aspect_ratio_range"], attributes["area_range"]
    require(len(ratios) == 2 and min(ratios) > 0, "aspect_ratio_range must be two positive numbers")
    require(len(areas) == 2 and 0 < min(areas) <= max(areas) <= 1, "area_range must be in (0, 1]")
    require((attempts := attributes["max_attempts"]) > 0, "max_attempts must be positive")
    require_shape("image_size", size, (3,))
    require(of_rank(boxes, 3).shape[2] == 4, f"{boxes} is not a batch of boxes")
    check_below(narrow(size, 0, 0, 2), 2**31 - 1, "image_size")
    check_elements(share, of_rank(share, 0) >= 0, "min_object_covered", "must not be negative")
    check_elements(boxes, (boxes >= 0) & (boxes <= 1), "bounding_boxes", "must be from 0 to 1")
    extents = [item(size, k).cast(INT64) for k in range(2)]
    whole = [*[full([], 0, INT64)] * 2, *extents]
    if boxes.size == 0:
        require(attributes["use_image_if_no_bounding_boxes"], "there are no bounding boxes")
        objects = whole
    else:
        pairs = zip(edges(boxes.reshape([product(boxes.shape[:2]), 4])), extents * 2, strict=True)
        objects = [(edge * extent.cast(FLOAT32)).cast(INT64) for edge, extent in pairs]
    crops, fits, following = _attempts(stream, _WORDS * attempts, extents, ratios, areas)
    succeeds = fits & _covers(crops, objects, share) & full([], areas[0] <= areas[1], fits.dtype)
    following = where(succeeds, iota(following.shape, 0), following)
    start = [full([1], 0, INT64)]
    (last,), _ = loop(attempts - 1, start, lambda _, state: ([following.take(state[0], 0)], []))
    top, left, bottom, right = corners = [
        where(succeeds.take(last, 0), x.take(last, 0), otherwise)
        for x, otherwise in zip(crops, whole, strict=True)
    ]
    begin = concat([top, left, full([1], 0, INT64)], 0)
    lengths = concat([bottom - top, right - left, full([1], -1, INT64)], 0)
    shares = [x.cast(FLOAT32) / n.cast(FLOAT32) for x, n in zip(corners, extents * 2, strict=True)]
    box = minimum(concat(shares, 0), 1)  # a device's division may round past it
    return [begin.cast(size.dtype), lengths.cast(size.dtype), box.reshape([1, 1, 4])]


@lowers("StatelessSampleDistortedBoundingBox")
def seeded_crop(
    size: Value, boxes: Value, share: Value, seed: Value, **attributes: Any
) -> list[Value]:
    return _random_crop(from_seed(seed), size, boxes, share, attributes)


@lowers("SampleDistortedBoundingBoxV2")
def crop(
    generator: Generator, size: Value, boxes: Value, share: Value, **attributes: Any
) -> list[Value]:
    generator.skip(max(attributes["max_attempts"], 0))
    return _random_crop(from_generator(generator, [0]), size, boxes, share, attributes)


@lowers("SampleDistortedBoundingBox")
def crop_v1(generator: Generator, size: Value, boxes: Value, **attributes: Any) -> list[Value]:
    share = full([], attributes["min_object_covered"], FLOAT32)
    return crop(generator, size, boxes, share, **attributes)
