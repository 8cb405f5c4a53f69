"""A region proposal network's last stage. TensorFlow has a kernel for it on CUDA alone."""

from __future__ import annotations

import math

from anygpu.ir.compose import concat, exp, full, iota, maximum, minimum, narrow, pad, where
from anygpu.ir.dtypes import FLOAT32, INT64
from anygpu.ir.library.ordering import argsort, take_in_rows
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.data_errors import check_elements
from anygpu.tensorflow.lowerings.data_sizes import done_in_rounds
from anygpu.tensorflow.lowerings.images.suppression import (
    GONE,
    Rules,
    edges,
    intersection_over_union,
    with_picks,
)
from anygpu.tensorflow.lowerings.registry import Static, require

_MOST_GROWTH = math.log(1000 / 16)


def _in_rows(boxes: Value, numbers: Value) -> Value:
    rows, count, _ = boxes.shape
    starts = iota([rows, *[1] * (numbers.rank - 1)], 0) * count
    return boxes.reshape([rows * count, 4]).take(starts + numbers.cast(INT64), 0)


def _moved(low: Value, high: Value, shift: Value, growth: Value, extent: Value) -> list[Value]:
    size = high - low
    centre, half = low + 0.5 * size + size * shift, 0.5 * size * exp(minimum(growth, _MOST_GROWTH))
    return [maximum(minimum(x, extent), 0) for x in (centre - half, centre + half)]


@done_in_rounds("GenerateBoundingBoxProposals")
def proposals(
    scores: Value,
    deltas: Value,
    images: Value,
    anchors: Value,
    most_overlap: Value,
    pre_nms_topn: Static,
    least_size: Value,
    *,
    post_nms_topn: int,
) -> list[Value]:
    """Each row of `images` starts with a height, a width and a scale."""
    batch, height, width, each = of_rank(scores, 4).shape
    require_shape("bbox_deltas", deltas, (batch, height, width, 4 * each))
    require_shape("image_info", images, (batch, 5))
    require_shape("anchors", anchors, (height, width, 4 * each))
    require(scalar(pre_nms_topn) > 0 and post_nms_topn > 0, "the top counts must be positive")
    is_good = (of_rank(most_overlap, 0) >= 0) & (most_overlap <= 1)
    check_elements(most_overlap, is_good, "nms_threshold", "must be from 0 to 1")
    count = height * width * each
    rows = scores.reshape([batch, count])
    order = argsort(rows, descending=True, count=least(scalar(pre_nms_topn), count))
    y1, x1, y2, x2 = edges(anchors.reshape([count, 4]).take(order, 0))
    dy, dx, dh, dw = edges(_in_rows(deltas.reshape([batch, count, 4]), order))
    tallest, widest, scale = (narrow(images, 1, k, 1) for k in range(3))
    (y1, y2), (x1, x2) = _moved(y1, y2, dy, dh, tallest), _moved(x1, x2, dx, dw, widest)
    boxes = concat([x.reshape([*x.shape, 1]) for x in (y1, x1, y2, x2)], 2)
    is_large = minimum(y2 - y1, x2 - x1) >= of_rank(least_size, 0) * scale
    limit = min(post_nms_topn, order.shape[1])

    def fill(_: Size, numbers: Value, best: Value) -> list[Value]:
        found = where((best > GONE).reshape([batch, limit, 1]), _in_rows(boxes, numbers), 0)
        widths = [(0, 0), (0, post_nms_topn - limit), (0, 0)]
        return [pad(found, widths), pad(where(best > GONE, best, 0), widths[:2])]

    overlaps = intersection_over_union(lambda numbers: _in_rows(boxes, numbers))
    rules = Rules(most_overlap, full([], GONE, FLOAT32))
    return with_picks(
        where(is_large, take_in_rows(rows, order), GONE), overlaps, limit, rules, fill
    )
