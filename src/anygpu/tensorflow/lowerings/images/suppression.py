"""Non-max suppression, in rounds that end when enough boxes are picked or none is left.

A round lowers the scores of the boxes that are left by the last round's picks, and takes the best
of them as its *block*. Each step of a loop then picks the block's best box, and lowers the scores
within the block alone. The block's width is fixed, so that loop is one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.ir.build import position_type
from anygpu.ir.compose import (
    concat,
    exp,
    full,
    iota,
    item,
    maximum,
    minimum,
    narrow,
    pad,
    where,
    within,
)
from anygpu.ir.dtypes import FLOAT32, INT32, INT64, LARGEST, UINT32, UINT64
from anygpu.ir.library.ordering import argsort, placed, running, sort_keys, take_in_rows
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Operand, Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape, scalar
from anygpu.tensorflow.lowerings.data_errors import check_elements
from anygpu.tensorflow.lowerings.data_sizes import Progress, done_in_rounds, in_rounds
from anygpu.tensorflow.lowerings.registry import Static, require

GONE = -math.inf  # the score of a box that is picked or suppressed
_BLOCK, _WIDTH_STEP = 128, 256
# From the numbers of boxes and of picks, [rows, ...], which broadcast, to their overlaps.
Overlaps = Callable[[Value, Value], Value]


def edges(boxes: Value) -> list[Value]:
    return [narrow(boxes, boxes.rank - 1, k, 1).reshape(boxes.shape[:-1]) for k in range(4)]


def _shared(low: Value, high: Value, start: Value, end: Value) -> Value:
    """The length within two ranges. Selections cost less than extremes, which look for NaN."""
    length = where(end < high, end, high) - where(low < start, start, low)
    return where(length < 0, 0, length)


def intersection_over_union(boxes_at: Callable[[Value], Value]) -> Overlaps:
    def measured(numbers: Value) -> list[Value]:
        """A box without an area gets an infinite one, so that it overlaps nothing."""
        y1, x1, y2, x2 = edges(boxes_at(numbers).widened())
        top, bottom = minimum(y1, y2), maximum(y1, y2)
        left, right = minimum(x1, x2), maximum(x1, x2)
        area = (bottom - top) * (right - left)
        return [top, left, bottom, right, where(area <= 0, math.inf, area)]

    def overlaps(numbers: Value, picks: Value) -> Value:
        # With fewer tensors to read, the overlaps of all pairs are summed without being stored.
        joined = concat([x.reshape([1, *x.shape]) for x in measured(numbers)], 0)
        a, b = [item(joined, k) for k in range(5)], measured(picks)
        common = _shared(a[0], a[2], b[0], b[2]) * _shared(a[1], a[3], b[1], b[3])
        return common / (a[4] + b[4] - common)

    return overlaps


@dataclass(frozen=True)
class Rules:
    most_overlap: Value
    least_score: Value
    sigma: Value | None = None  # if positive, scores decay with the overlap instead

    def penalty(self, overlaps: Overlaps, numbers: Value, picks: Value) -> Value:
        """Those of several picks add up. An infinite one removes its box."""
        overlap = overlaps(numbers, picks)
        found = where(overlap > self.most_overlap, full([], math.inf, FLOAT32), 0)
        if self.sigma is not None:
            found = where(self.sigma > 0, overlap * overlap, found)
        return where(numbers.equal(picks), math.inf, found)

    def lowered(self, scores: Value, penalty: Value) -> Value:
        if self.sigma is not None:
            scores = scores * exp(where(self.sigma > 0, -0.5 / self.sigma, 0) * penalty)
        return where((penalty < math.inf) & (scores > self.least_score), scores, GONE)

    def rank(self, scores: Value, original: Value) -> Value:
        """Decay raises a negative score, but not its place in the line."""
        return scores if self.sigma is None else where(original < scores, original, scores)


def _keys(rank: Value, numbers: Value) -> Value:
    """The greatest goes first. Among equal ranks, that is the box with the lowest number."""
    return (sort_keys(rank).cast(UINT64) << 32) | (~numbers.cast(UINT32)).cast(UINT64)


def _round(
    current: Value, original: Value, numbers: Value, overlaps: Overlaps, steps: Size, rules: Rules
) -> tuple[Value, Value, Value]:
    """The scores of the boxes that stay in the race, and each row's picks with their scores."""
    rows, rank = current.shape[0], rules.rank(current, original)
    order = argsort(rank, descending=True, count=_BLOCK + 1)
    block, outsider = narrow(order, 1, 0, _BLOCK), narrow(order, 1, _BLOCK, 1)
    start, own_original, own = (take_in_rows(x, block) for x in (current, original, numbers))
    next_rank = take_in_rows(rank, outsider)
    bound = _keys(next_rank, take_in_rows(numbers, outsider))

    def step(_: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        (scores,) = state
        if rules.sigma is None:  # the block stays in order
            first = where(scores > GONE, iota([_BLOCK], 0, INT32), _BLOCK).min(1, keepdims=True)
            picked = take_in_rows(own, first)
            score = where(first < _BLOCK, take_in_rows(start, first), GONE)
        else:
            keys = _keys(rules.rank(scores, own_original), own)
            top = keys.max(1, keepdims=True)
            picked = (~top.cast(UINT32)).cast(INT32)
            score = where(own.equal(picked), scores, GONE).max(1, keepdims=True)
            score = where(top > bound, score, GONE)  # or a box outside the block may be better
        return [rules.lowered(scores, rules.penalty(overlaps, own, picked))], [picked, score]

    _, stacks = loop(steps, [start], step)
    picks, best = (x.reshape([steps, rows]).transpose([1, 0]) for x in stacks)
    stays = _keys(rank, numbers) <= bound
    if rules.sigma is not None:  # a box that has decayed below the bound waits for its turn
        stays = stays | (rules.sigma > 0)
    return where(stays & (next_rank > GONE), current, GONE), picks, best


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

    def progress(current: Value, numbers: Value, picks: Value, best: Value, new: Value) -> Progress:
        """The next round's steps, width and new picks, or else 0 and the count for `fill`."""
        wanted = limit - _tally(best)
        current = where(wanted > 0, current, GONE)
        left = _tally(current)
        steps, width = minimum(minimum(wanted, left).max(), _BLOCK), left.max()
        # Odd and tiny sizes would get programs of their own, at a time that data decides.
        rounded = (width + (_WIDTH_STEP - 1)) / _WIDTH_STEP * _WIDTH_STEP
        last = where(width > 0, rounded, _tally(best).max() if rows == 1 else 0)
        most_new = maximum((new >= 0).cast(INT32).sum(1).max(), 2)
        counts = where(width > 0, maximum(steps, 2), 0), last, where(width > 0, most_new, 0)
        return counts, [current, numbers, picks, best, new]

    def advance(steps: Size, width: Size, most_new: Size, *kept: Value) -> Progress:
        current, numbers, new = (x.reshape([rows, x.shape[1]]) for x in (*kept[:2], kept[4]))
        picks, best = (x.reshape([rows, limit]) for x in kept[2:4])
        current, numbers = _closed_up(current, numbers, width)
        new = narrow(new, 1, 0, most_new).reshape([rows, most_new, 1])
        penalties = rules.penalty(overlaps, numbers.reshape([rows, 1, width]), new)
        current = rules.lowered(current, where(new >= 0, penalties, 0).sum(1))
        original = take_in_rows(scores, numbers)
        current, new, found = _round(current, original, numbers, overlaps, steps, rules)

        def placed_from(first: Value | int, x: Value, length: Size, old: Operand) -> Value:
            step = iota([rows, length], 1, INT32) - first
            return where(within(step, steps), take_in_rows(x, step), old)

        done = _tally(best)
        picks, best = placed_from(done, new, limit, picks), placed_from(done, found, limit, best)
        new = placed_from(0, where(found > GONE, new, -1), _BLOCK, -1)
        return progress(current, numbers, picks, best, new)

    def finish(_: Size, count: Size, __: Size, *kept: Value) -> Sequence[Value]:
        return fill(count, *(x.reshape([rows, limit]) for x in kept[2:4]))

    first, nothing = (
        where(scores > rules.least_score, scores, GONE),
        full([rows, _BLOCK], -1, INT32),
    )
    return in_rounds(progress(first, iota(scores.shape, 1, INT32), *none, nothing), advance, finish)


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

    def overlaps(numbers: Value, picks: Value) -> Value:
        return table.reshape([table.size]).take(numbers.cast(INT64) * count + picks.cast(INT64), 0)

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
        image, label = (x.reshape([*x.shape, *[1] * (numbers.rank - 2)]) for x in (image, label))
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
