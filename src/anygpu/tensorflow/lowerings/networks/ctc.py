"""The CTC loss and its gradient, by the forward and backward recursions over logarithms."""

from __future__ import annotations

import math
from typing import Any

from anygpu.ir.compose import (
    exp,
    full,
    iota,
    item,
    log,
    matmul,
    maximum,
    narrow,
    pad,
    where,
    within,
)
from anygpu.ir.dtypes import BOOL, INT32, INT64
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size, least
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape
from anygpu.tensorflow.lowerings.arrays.gathers import gather_along
from anygpu.tensorflow.lowerings.arrays.rearranging import flipped
from anygpu.tensorflow.lowerings.arrays.repeats import shifted
from anygpu.tensorflow.lowerings.arrays.sequences import checked_lengths
from anygpu.tensorflow.lowerings.data_errors import (
    check_below,
    check_elements,
)
from anygpu.tensorflow.lowerings.networks.activations import below_maximum
from anygpu.tensorflow.lowerings.registry import Attributes, lowers, require

_NEVER = -math.inf


def _finite(x: Value) -> Value:
    return where(x > _NEVER, x, 0)


def _log_add(a: Value, b: Value, c: Value) -> Value:
    top = _finite(maximum(maximum(a, b), c))
    return top + log(exp(a - top) + exp(b - top) + exp(c - top))


def _shifted(x: Value, by: int, filler: float) -> Value:
    """Each row moved towards its end, or towards its start by a negative amount."""
    padded = pad(x, [(0, 0), (max(by, 0), max(-by, 0))], filler)
    return narrow(padded, 1, max(-by, 0), x.shape[1])


def _arrivals(
    start: Value, scores: Value, running: Value, stays: Value, skips: Value, way: int
) -> Value:
    """For each frame and state, the log-probability of all paths to it, less its own score."""
    steps, batch, _ = scores.shape

    def step(iteration: Size, state: list[Value]) -> tuple[list[Value], list[Value]]:
        (arrived,) = state
        here = arrived + item(scores, iteration)
        jumped = where(skips, _shifted(here, 2 * way, _NEVER), _NEVER)
        moved = _log_add(where(stays, here, _NEVER), _shifted(here, way, _NEVER), jumped)
        return [where(item(running, iteration).reshape([batch, 1]), moved, arrived)], [arrived]

    return loop(steps, [start], step)[1][0]


def _states(
    indices: Value, values: Value, logits: Value, blank: Size
) -> tuple[Value, Value, Value]:
    """Each row's labels with blanks around them, their number, and that with the padding."""
    steps, batch, classes = logits.shape
    if values.size == 0:
        indices, values = full([1, 2], -1, indices.dtype), full([1], 0, values.dtype)
    owner, rows = narrow(indices, 1, 0, 1).reshape([values.size]), iota([batch, 1], 0)
    # On the CPU a label from the blank on ends the sequence, which is how dense labels are padded.
    own = owner.equal(rows) & (values < classes) & values.not_equal(blank)
    counts = own.cast(INT32).sum(1, keepdims=True)
    firsts = (owner < rows).cast(INT32).sum(1, keepdims=True)
    check_elements(values, values >= 0, "labels_values", "must not be negative")
    is_late = (own & (iota([values.size], 0, INT32) >= firsts + counts)).max(0)
    rule = "follows a null label, which is one from {} on"
    check_elements(values, ~is_late, "labels_values", rule, blank or classes)
    listed = owner.equal(rows).cast(INT64).sum(1)
    state = iota([batch, 2 * least(values.size, steps) + 1], 1, INT32)
    is_label = (state & 1).equal(1) & (state < 2 * counts)
    return where(is_label, values.take(firsts + state / 2, 0), blank), counts, listed


def _check_indices(indices: Value, batch: Size) -> None:
    if (count := indices.shape[0]) == 0:
        return
    row, column = (narrow(indices, 1, k, 1).reshape([count]) for k in range(2))
    check_below(row, batch, "the rows of labels_indices")
    rises = (row > shifted(row)) | (row.equal(shifted(row)) & (column > shifted(column)))
    is_ordered = (column >= 0) & (rises | iota([count], 0).equal(0))
    rule = "the indices must be sorted, distinct and not negative"
    check_elements(column, is_ordered, "the columns of labels_indices", rule)


def _loss_and_gradient(
    logits: Value,
    indices: Value,
    values: Value,
    lengths: Value,
    blank: Size,
    attributes: Attributes,
) -> list[Value]:
    steps, batch, classes = logits.shape
    require(steps > 0 and batch > 0 and classes > 0, f"{logits} is empty")
    require_shape("labels_indices", indices, (of_rank(values, 1).size, 2))
    require_shape("sequence_length", lengths, (batch,))
    lengths = checked_lengths(lengths, steps, "sequence_length")
    _check_indices(indices, batch)
    labels, counts, listed = _states(indices, values, logits, blank)
    lowered = below_maximum(logits)
    log_probabilities = lowered - log(exp(lowered).sum(2, keepdims=True))

    state, running = iota(labels.shape, 1, INT32), iota([steps, batch], 0) < lengths
    scores = gather_along(log_probabilities.transpose([1, 0, 2]), labels, 2, 1).transpose([1, 0, 2])
    scores = where(state <= 2 * counts, scores, _NEVER)
    is_blank = (state & 1).equal(0)
    stays, skips = is_blank, ~is_blank
    if attributes["ctc_merge_repeated"]:
        stays, skips = (
            full(labels.shape, True, BOOL),
            skips & labels.not_equal(_shifted(labels, 2, -1)),
        )
    certain = full(labels.shape, 0, logits.dtype)
    first, last = (
        where(state < 2, certain, _NEVER),
        where(within(2 * counts - state, 2), certain, _NEVER),
    )
    before = _arrivals(first, scores, running, stays, skips, 1)
    backwards = flipped(scores, [0]), flipped(running, [0]), stays, _shifted(skips, -2, False)
    through = before + scores + flipped(_arrivals(last, *backwards, -1), [0])

    # Every frame's states sum to the likelihood. Each uses its own sum, which has its rounding.
    top = _finite(through.max(2, keepdims=True))
    weights = exp(through - top)
    total = weights.sum(2, keepdims=True)
    loss = -item(top + log(total), 0).reshape([batch])
    one_hot = labels.reshape([*labels.shape, 1]).equal(iota([classes], 0, INT32)).cast(logits.dtype)
    shares = where(total > 0, weights / total, 0).transpose([1, 0, 2])
    gradient = exp(log_probabilities) - matmul(shares, one_hot).transpose([1, 0, 2])
    counted = lengths > 0
    if attributes["ignore_longer_outputs_than_inputs"]:
        counted = counted & (counts.reshape([batch]).cast(lengths.dtype) <= lengths)
    else:
        rule = "there is not enough time for the row's {} labels"
        check_elements(lengths, listed <= lengths, "sequence_length", rule, listed)
    gradient = where((running & counted).reshape([steps, batch, 1]), gradient, 0)
    return [where(counted, loss, 0), gradient]


def _keeps_repeats(attributes: Attributes) -> bool:
    return not attributes["preprocess_collapse_repeated"]


@lowers("CTCLoss", when=_keeps_repeats)
def blank_last(
    logits: Value, indices: Value, values: Value, lengths: Value, **attributes: Any
) -> list[Value]:
    blank = of_rank(logits, 3).shape[2] - 1
    return _loss_and_gradient(logits, indices, values, lengths, blank, attributes)


@lowers("CTCLossV2", when=_keeps_repeats)
def blank_first(
    logits: Value, indices: Value, values: Value, lengths: Value, **attributes: Any
) -> list[Value]:
    return _loss_and_gradient(of_rank(logits, 3), indices, values, lengths, 0, attributes)
