"""Non-max suppression. Each step of a loop picks the best box, and lowers its rivals' scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from anygpu.ir.compose import exp, full, iota, maximum, minimum, narrow, pad, where
from anygpu.ir.dtypes import FLOAT32, INT32, INT64, LARGEST, UINT32, UINT64
from anygpu.ir.library.ordering import argsort, sort_keys, take_in_rows
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
)
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.registry import Static, lowers, require

_GONE = -math.inf  # the score of a box that is picked or suppressed
Overlaps = Callable[[Value], Value]  # of every box, [rows, boxes], with one of its row, [rows, 1]


def _edges(boxes: Value) -> list[Value]:
    return [narrow(boxes, 2, k, 1).reshape(boxes.shape[:2]) for k in range(4)]


def _intersection_over_union(boxes: Value) -> Overlaps:
    y1, x1, y2, x2 = _edges(boxes.widened())
    top, left, bottom, right = minimum(y1, y2), minimum(x1, x2), maximum(y1, y2), maximum(x1, x2)
    area = (bottom - top) * (right - left)

    def overlaps(picked: Value) -> Value:
        def shared(low: Value, high: Value) -> Value:
            end = minimum(high, take_in_rows(high, picked))
            return maximum(end - maximum(low, take_in_rows(low, picked)), 0)

        own, common = take_in_rows(area, picked), shared(top, bottom) * shared(left, right)
        return where((area <= 0) | (own <= 0), 0, common / (area + own - common))

    return overlaps


@dataclass(frozen=True)
class _Rules:
    most_overlap: Value
    least_score: Value
    sigma: Value | None = None  # if positive, scores decay with the overlap instead


def _picks(scores: Value, overlaps: Overlaps, steps: Size, rules: _Rules) -> list[Value]:
    """Each row's positions and scores, in order. Those past its last pick have the score _GONE."""
    rows, position = scores.shape[0], iota(scores.shape, 1, UINT32)
    if steps == 0 or rows == 0:
        return [full([rows, steps], 0, dtype) for dtype in (INT32, FLOAT32)]

    first = where(scores > rules.least_score, scores, _GONE)

    def step(_: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        (current,) = state
        rank = current
        if rules.sigma is not None:  # decay raises a negative score, but not its place in the line
            rank = minimum(current, first)
        keys = (sort_keys(rank).cast(UINT64) << 32) | (~position).cast(UINT64)
        picked = ~keys.max(1, keepdims=True).cast(UINT32)
        overlap = overlaps(picked)
        following = where(overlap > rules.most_overlap, _GONE, current)
        if rules.sigma is not None:
            decayed = current * exp(-0.5 / rules.sigma * overlap * overlap)
            following = where(rules.sigma > 0, decayed, following)
        stays = (following > rules.least_score) & position.not_equal(picked)
        return [where(stays, following, _GONE)], [picked, take_in_rows(current, picked)]

    stacks = loop(steps, [first], step)[1]
    positions, best = (x.reshape([steps, rows]).transpose([1, 0]) for x in stacks)
    return [positions.cast(INT32), best]


def _first(x: Value, count: Size, length: Size) -> Value:
    """The first `count` elements, then zeros."""
    if count == 0:
        return full([length], 0, x.dtype)
    place = iota([length], 0)
    return where(place < count, x.reshape([x.size]).take(place, 0), 0)


def _suppress(
    scores: Value, overlaps: Overlaps, most: Static, rules: _Rules, pads: bool
) -> list[Value]:
    """The positions, their scores, and their number."""
    limit = scalar(most)
    require(limit >= 0, "max_output_size must not be negative")
    row = scores.widened().reshape([1, scores.size])
    picks = _picks(row, overlaps, min(limit, scores.size), rules)

    def fill(count: Size, positions: Value, best: Value) -> list[Value]:
        kept = [_first(x, count, limit if pads else count) for x in (positions, best)]
        return [*kept, full([], count, INT32)]

    return with_sizes([(picks[1] > _GONE).cast(INT64).sum()], fill, *picks)


def _number(x: Value) -> Value:
    return of_rank(x, 0).cast(FLOAT32)


@sized_by_data("NonMaxSuppressionV5")
def soft_suppression(
    boxes: Value,
    scores: Value,
    most: Static,
    most_overlap: Value,
    least_score: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool,
) -> list[Value]:
    rules = _Rules(_number(most_overlap), _number(least_score), _number(sigma))
    return _of_boxes(boxes, scores, most, rules, pad_to_max_output_size)


def _of_boxes(boxes: Value, scores: Value, most: Static, rules: _Rules, pads: bool) -> list[Value]:
    require_shape("boxes", boxes, (of_rank(scores, 1).size, 4))
    is_good = (rules.most_overlap >= 0) & (rules.most_overlap <= 1)
    check_elements(rules.most_overlap, is_good, "iou_threshold", "must be from 0 to 1")
    if rules.sigma is not None:
        check_elements(rules.sigma, rules.sigma >= 0, "soft_nms_sigma", "must not be negative")
    overlaps = _intersection_over_union(boxes.reshape([1, *boxes.shape]))
    return _suppress(scores, overlaps, most, rules, pads)


@sized_by_data("NonMaxSuppressionV4")
def padded_suppression(
    boxes: Value,
    scores: Value,
    most: Static,
    most_overlap: Value,
    least_score: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    rules = _Rules(_number(most_overlap), _number(least_score))
    return _of_boxes(boxes, scores, most, rules, pad_to_max_output_size)[::2]


@sized_by_data("NonMaxSuppressionV3")
def suppression_v3(
    boxes: Value, scores: Value, most: Static, most_overlap: Value, least_score: Value
) -> list[Value]:
    return padded_suppression(boxes, scores, most, most_overlap, least_score)[:1]


@sized_by_data("NonMaxSuppressionV2")
def suppression_v2(boxes: Value, scores: Value, most: Static, most_overlap: Value) -> list[Value]:
    lowest = full([], -LARGEST[scores.dtype], FLOAT32)
    return suppression_v3(boxes, scores, most, most_overlap, lowest)


@sized_by_data("NonMaxSuppression")
def suppression(boxes: Value, scores: Value, most: Static, *, iou_threshold: float) -> list[Value]:
    return suppression_v2(boxes, scores, most, full([], iou_threshold, FLOAT32))


@sized_by_data("NonMaxSuppressionWithOverlaps")
def suppression_by_table(
    table: Value, scores: Value, most: Static, most_overlap: Value, least_score: Value
) -> list[Value]:
    count = of_rank(scores, 1).size
    require_shape("overlaps", table, (count, count))

    def overlaps(picked: Value) -> Value:
        return table.take(picked.reshape([1]), 1).reshape([1, count])

    rules = _Rules(_number(most_overlap), _number(least_score))
    return _suppress(scores, overlaps, most, rules, pads=False)[:1]


@lowers("CombinedNonMaxSuppression")
def combined_suppression(
    boxes: Value,
    scores: Value,
    most_of_a_class: Static,
    most: Static,
    most_overlap: Static,
    least_score: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Value]:
    batch, count, classes = of_rank(scores, 3).shape
    shapes = [(batch, count, own, 4) for own in (1, classes)]
    require(boxes.shape in shapes, f"{boxes} does not fit {scores}")
    each, total, overlap = scalar(most_of_a_class), scalar(most), scalar(most_overlap)
    require(each > 0 and total > 0, "the numbers of boxes to keep must be positive")
    require(0 <= overlap <= 1, "iou_threshold must be from 0 to 1")
    total, steps = min(total, each * classes) if pad_per_class else total, min(each, count)
    by_class = boxes.broadcast(shapes[1]).transpose([0, 2, 1, 3])
    overlaps = _intersection_over_union(by_class.reshape([batch * classes, count, 4]))
    rows = scores.transpose([0, 2, 1]).reshape([batch * classes, count])
    rules = _Rules(full([], overlap, FLOAT32), _number(least_score))
    picks = (x.reshape([batch, classes * steps]) for x in _picks(rows, overlaps, steps, rules))
    positions, best = picks
    kept = min(total, classes * steps)
    order = argsort(best, descending=True, count=kept)
    best, label = take_in_rows(best, order), order.cast(INT64) / steps
    source = (iota([batch, 1], 0) * classes + label) * count
    found = by_class.reshape([batch * classes * count, 4]).take(
        source + take_in_rows(positions, order).cast(INT64), 0
    )
    found, is_found = minimum(maximum(found, 0), 1) if clip_boxes else found, best > _GONE

    def filled(x: Value) -> Value:
        flags = is_found.reshape([batch, kept, *[1] * (x.rank - 2)])
        return pad(where(flags, x, 0), [(0, 0), (0, total - kept), (0, 0)][: x.rank])

    return [*map(filled, (found, best, label.cast(FLOAT32))), is_found.cast(INT32).sum(1)]
