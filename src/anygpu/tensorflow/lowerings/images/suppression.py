"""Non-max suppression. Each step of a loop picks the best box, and lowers its rivals' scores.

The steps come in rounds, and the work ends when no box is left. A round takes only the boxes that
are still in the race, and at most as many steps as all rounds before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.ir.build import position_type
from anygpu.ir.compose import exp, full, iota, maximum, minimum, narrow, pad, where, within
from anygpu.ir.dtypes import FLOAT32, INT32, INT64, LARGEST, UINT32, UINT64
from anygpu.ir.library.ordering import argsort, placed, running, sort_keys, take_in_rows
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.data_errors import check_elements
from anygpu.tensorflow.lowerings.data_sizes import Progress, done_in_rounds, in_rounds
from anygpu.tensorflow.lowerings.registry import Static, require

GONE = -math.inf  # the score of a box that is picked or suppressed
_FIRST_STEPS, _WIDTH_STEP = 16, 256
# From the numbers of some boxes, [rows, boxes], to a function that gives their overlaps with the
# one at a position in each row, [rows, 1].
Overlaps = Callable[[Value], Callable[[Value], Value]]


def edges(boxes: Value) -> list[Value]:
    return [narrow(boxes, boxes.rank - 1, k, 1).reshape(boxes.shape[:-1]) for k in range(4)]


def intersection_over_union(boxes_at: Callable[[Value], Value]) -> Overlaps:
    def among(numbers: Value) -> Callable[[Value], Value]:
        y1, x1, y2, x2 = edges(boxes_at(numbers).widened())
        top, bottom = minimum(y1, y2), maximum(y1, y2)
        left, right = minimum(x1, x2), maximum(x1, x2)
        area = (bottom - top) * (right - left)

        def overlaps(picked: Value) -> Value:
            def shared(low: Value, high: Value) -> Value:
                end = minimum(high, take_in_rows(high, picked))
                return maximum(end - maximum(low, take_in_rows(low, picked)), 0)

            own, common = take_in_rows(area, picked), shared(top, bottom) * shared(left, right)
            return where((area <= 0) | (own <= 0), 0, common / (area + own - common))

        return overlaps

    return among


@dataclass(frozen=True)
class Rules:
    most_overlap: Value
    least_score: Value
    sigma: Value | None = None  # if positive, scores decay with the overlap instead


def _steps(
    start: Value, original: Value, overlaps: Callable[[Value], Value], steps: Size, rules: Rules
) -> list[Value]:
    """The scores afterwards, and each row's picks: their positions and their scores."""
    rows, position = start.shape[0], iota(start.shape, 1, UINT32)

    def step(_: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        (current,) = state
        rank = current
        if rules.sigma is not None:  # decay raises a negative score, but not its place in the line
            rank = minimum(current, original)
        keys = (sort_keys(rank).cast(UINT64) << 32) | (~position).cast(UINT64)
        picked = ~keys.max(1, keepdims=True).cast(UINT32)
        overlap = overlaps(picked)
        following = where(overlap > rules.most_overlap, GONE, current)
        if rules.sigma is not None:
            decayed = current * exp(-0.5 / rules.sigma * overlap * overlap)
            following = where(rules.sigma > 0, decayed, following)
        stays = (following > rules.least_score) & position.not_equal(picked)
        return [where(stays, following, GONE)], [picked, take_in_rows(current, picked)]

    last, stacks = loop(steps, [start], step)
    return [*last, *(x.reshape([steps, rows]).transpose([1, 0]) for x in stacks)]


def _tally(scores: Value) -> Value:
    return (scores > GONE).cast(INT32).sum(1, keepdims=True)


def _closed_up(scores: Value, numbers: Value, width: Size) -> tuple[Value, Value]:
    """Each row's boxes that are not gone, in their order."""
    rows, is_left, dtype = scores.shape[0], scores > GONE, position_type(scores.size)
    places = running(is_left.cast(INT32), "add", 1).cast(INT64) - 1 + iota([rows, 1], 0) * width
    flat = where(is_left, places, -1).reshape([scores.size])
    source = placed(iota([scores.size], 0, dtype) + 1, flat, rows * width).reshape([rows, width])
    scores, numbers = (x.reshape([x.size]).take(source - 1, 0) for x in (scores, numbers))
    return where(source > 0, scores, GONE), numbers


def with_picks(
    scores: Value,
    overlaps: Overlaps,
    limit: Size,
    rules: Rules,
    fill: Callable[[Size, Value, Value], Sequence[Value]],
) -> list[Value]:
    """What `fill` makes of a count and of the picks' numbers and scores, each [rows, limit].

    Those past a row's last pick have the score GONE. The count is that of a single row's picks, and
    0 if there are more rows.
    """
    rows = scores.shape[0]
    none = full([rows, limit], 0, INT32), full([rows, limit], GONE, FLOAT32)
    if limit == 0 or scores.size == 0:
        return list(fill(0, *none))

    def progress(current: Value, numbers: Value, picks: Value, best: Value) -> Progress:
        """The next round's steps and width, or else 0 and the count for `fill`."""
        current = where(_tally(best) < limit, current, GONE)
        done, width = _tally(best).max(), _tally(current).max()
        steps = minimum(minimum(maximum(done, _FIRST_STEPS), limit - done), width)
        # Odd and tiny sizes would get programs of their own, at a time that data decides.
        rounded = (width + (_WIDTH_STEP - 1)) / _WIDTH_STEP * _WIDTH_STEP
        last = where(width > 0, rounded, done if rows == 1 else 0)
        counts = where(width > 0, maximum(steps, 2), 0), last
        return counts, [current, numbers, picks, best]

    def advance(steps: Size, width: Size, *kept: Value) -> Progress:
        current, numbers = (x.reshape([rows, x.shape[1]]) for x in kept[:2])
        picks, best = (x.reshape([rows, limit]) for x in kept[2:])
        current, numbers = _closed_up(current, numbers, width)
        original = take_in_rows(scores, numbers)
        current, positions, found = _steps(current, original, overlaps(numbers), steps, rules)
        step = iota([limit], 0) - _tally(best).cast(INT64)
        picks, best = (
            where(within(step, steps), take_in_rows(new, step), old)
            for new, old in ((take_in_rows(numbers, positions), picks), (found, best))
        )
        return progress(current, numbers, picks, best)

    def finish(_: Size, count: Size, *kept: Value) -> Sequence[Value]:
        return fill(count, *(x.reshape([rows, limit]) for x in kept[2:]))

    first = where(scores > rules.least_score, scores, GONE)
    return in_rounds(progress(first, iota(scores.shape, 1, INT32), *none), advance, finish)


def _first(x: Value, count: Size, length: Size) -> Value:
    """The first `count` elements, then zeros."""
    if count == 0:
        return full([length], 0, x.dtype)
    place = iota([length], 0)
    return where(place < count, x.reshape([x.size]).take(place, 0), 0)


def _suppress(
    scores: Value, overlaps: Overlaps, most: Static, rules: Rules, pads: bool
) -> list[Value]:
    """The positions, their scores, and their number."""
    limit = scalar(most)
    require(limit >= 0, "max_output_size must not be negative")
    row = scores.widened().reshape([1, scores.size])

    def fill(count: Size, positions: Value, best: Value) -> list[Value]:
        kept = [_first(x, count, limit if pads else count) for x in (positions, best)]
        return [*kept, full([], count, INT32)]

    return with_picks(row, overlaps, least(limit, scores.size), rules, fill)


def _number(x: Value) -> Value:
    return of_rank(x, 0).cast(FLOAT32)


@done_in_rounds("NonMaxSuppressionV5")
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
    rules = Rules(_number(most_overlap), _number(least_score), _number(sigma))
    return _of_boxes(boxes, scores, most, rules, pad_to_max_output_size)


def _of_boxes(boxes: Value, scores: Value, most: Static, rules: Rules, pads: bool) -> list[Value]:
    require_shape("boxes", boxes, (of_rank(scores, 1).size, 4))
    is_good = (rules.most_overlap >= 0) & (rules.most_overlap <= 1)
    check_elements(rules.most_overlap, is_good, "iou_threshold", "must be from 0 to 1")
    if rules.sigma is not None:
        check_elements(rules.sigma, rules.sigma >= 0, "soft_nms_sigma", "must not be negative")
    overlaps = intersection_over_union(lambda numbers: boxes.take(numbers, 0))
    return _suppress(scores, overlaps, most, rules, pads)


@done_in_rounds("NonMaxSuppressionV4")
def padded_suppression(
    boxes: Value,
    scores: Value,
    most: Static,
    most_overlap: Value,
    least_score: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    rules = Rules(_number(most_overlap), _number(least_score))
    return _of_boxes(boxes, scores, most, rules, pad_to_max_output_size)[::2]


@done_in_rounds("NonMaxSuppressionV3")
def suppression_v3(
    boxes: Value, scores: Value, most: Static, most_overlap: Value, least_score: Value
) -> list[Value]:
    return padded_suppression(boxes, scores, most, most_overlap, least_score)[:1]


@done_in_rounds("NonMaxSuppressionV2")
def suppression_v2(boxes: Value, scores: Value, most: Static, most_overlap: Value) -> list[Value]:
    lowest = full([], -LARGEST[scores.dtype], FLOAT32)
    return suppression_v3(boxes, scores, most, most_overlap, lowest)


@done_in_rounds("NonMaxSuppression")
def suppression(boxes: Value, scores: Value, most: Static, *, iou_threshold: float) -> list[Value]:
    return suppression_v2(boxes, scores, most, full([], iou_threshold, FLOAT32))


@done_in_rounds("NonMaxSuppressionWithOverlaps")
def suppression_by_table(
    table: Value, scores: Value, most: Static, most_overlap: Value, least_score: Value
) -> list[Value]:
    count = of_rank(scores, 1).size
    require_shape("overlaps", table, (count, count))

    def overlaps(numbers: Value) -> Callable[[Value], Value]:
        flat, starts = table.reshape([table.size]), numbers.cast(INT64) * count
        return lambda picked: flat.take(starts + take_in_rows(numbers, picked).cast(INT64), 0)

    rules = Rules(_number(most_overlap), _number(least_score))
    return _suppress(scores, overlaps, most, rules, pads=False)[:1]


@done_in_rounds("CombinedNonMaxSuppression")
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
    total = least(total, each * classes) if pad_per_class else total
    steps, own = least(each, count), boxes.shape[2]

    def boxes_at(image: Value, label: Value, numbers: Value) -> Value:
        place = image * count + numbers.cast(INT64)
        table = boxes.reshape([batch * count * own, 4])
        return table.take(place if own == 1 else place * own + label, 0)

    def fill(_: Size, *picks: Value) -> list[Value]:
        numbers, best = (x.reshape([batch, classes * steps]) for x in picks)
        kept = min(total, classes * steps)
        order = argsort(best, descending=True, count=kept)
        best, label = take_in_rows(best, order), order.cast(INT64) / steps
        found = boxes_at(iota([batch, 1], 0), label, take_in_rows(numbers, order))
        found, is_found = minimum(maximum(found, 0), 1) if clip_boxes else found, best > GONE

        def filled(x: Value) -> Value:
            flags = is_found.reshape([batch, kept, *[1] * (x.rank - 2)])
            return pad(where(flags, x, 0), [(0, 0), (0, total - kept), (0, 0)][: x.rank])

        return [*map(filled, (found, best, label.cast(FLOAT32))), is_found.cast(INT32).sum(1)]

    image, label = (iota([batch, classes], k).reshape([batch * classes, 1]) for k in range(2))
    overlaps = intersection_over_union(lambda numbers: boxes_at(image, label, numbers))
    rows = scores.transpose([0, 2, 1]).reshape([batch * classes, count])
    rules = Rules(full([], overlap, FLOAT32), _number(least_score))
    return with_picks(rows, overlaps, steps, rules, fill)
