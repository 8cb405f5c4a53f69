"""Drawing the outlines of boxes."""

from __future__ import annotations

from anygpu.ir.compose import (
    concat,
    full,
    iota,
    literal,
    maximum,
    minimum,
    narrow,
    scatter,
    where,
    within,
)
from anygpu.ir.dtypes import FLOAT32, INT32, INT64
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank
from anygpu.tensorflow.lowerings.images.suppression import edges
from anygpu.tensorflow.lowerings.registry import lowers, require

# Yellow, blue, red, lime, purple, olive, maroon, navy, aqua and fuchsia, in halves of full red,
# green and blue.
_COLOURS = "220 002 200 020 101 110 100 001 022 202"


def whole_pixels(position: Value) -> Value:
    """Towards zero. What no integer holds lies far before the image, as on the CPU."""
    bounded = minimum(maximum(position, -(2.0**40)), 2.0**40)
    return where(abs(position) < 2.0**63, bounded, -(2.0**41)).cast(INT64)


def _last_boxes(boxes: Value, height: Size, width: Size) -> Value:
    """For each pixel, the number of the last box whose outline passes through it, or -1."""
    batch, count, _ = boxes.shape
    top, left, bottom, right = (
        whole_pixels(edge * (extent - 1)).reshape([batch, count, 1])
        for edge, extent in zip(edges(boxes), (height, width) * 2, strict=True)
    )

    def line(y: Value, x: Value) -> Value:
        is_drawn = (y >= top) & (y <= bottom) & (x >= left) & (x <= right)
        pixel = (iota([batch, 1, 1], 0) * height + y) * width + x
        return where(is_drawn & within(y, height) & within(x, width), pixel, -1)

    lines = [line(y, iota([width], 0)) for y in (top, bottom)]
    pixels = concat([*lines, *(line(iota([height], 0), x) for x in (left, right))], 2)
    numbers = iota(pixels.shape, 1, INT32).reshape([pixels.size, 1])
    blank = full([batch * height * width, 1], -1, INT32)
    last = scatter(blank, pixels.reshape([pixels.size]), numbers, "maximum")
    return last.reshape([batch, height, width])


@lowers("DrawBoundingBoxesV2")
def draw_in_colours(images: Value, boxes: Value, colours: Value) -> Value:
    batch, height, width, depth = of_rank(images, 4).shape
    require(of_rank(boxes, 3).shape[::2] == (batch, 4), f"{boxes} is not the boxes of {images}")
    require(depth in (1, 3, 4), f"{images} is not grey, RGB or RGBA")
    require(of_rank(colours, 2).shape[1] >= depth, f"{colours} has too few channels for {images}")
    if colours.size == 0:
        usual = [[*(int(x) / 2 for x in colour), 1] for colour in _COLOURS.split()]
        colours = full([1, 1], 1, FLOAT32) if depth == 1 else literal(usual, FLOAT32)
    if images.size == 0 or boxes.size == 0:
        return images
    last = _last_boxes(boxes, height, width)
    paint = narrow(colours, 1, 0, depth).take(apply("remainder", last, colours.shape[0]), 0)
    return where((last >= 0).reshape([*last.shape, 1]), paint.cast(images.dtype), images)


@lowers("DrawBoundingBoxes")
def draw(images: Value, boxes: Value) -> Value:
    return draw_in_colours(images, boxes, full([0, 4], 0, FLOAT32))
