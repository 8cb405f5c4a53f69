"""Greedy CTC decoding: each frame's best class, less blanks and repeats."""

from __future__ import annotations

import math

from anygpu.ir.compose import concat, full, iota, narrow, where
from anygpu.ir.dtypes import INT32, INT64
from anygpu.ir.library.ordering import numbered, placed, running
from anygpu.ir.symbolic.sizes import Size, greatest
from anygpu.ir.value import Value
from anygpu.tensorflow.api.status import Code
from anygpu.tensorflow.lowerings.arguments import of_rank, require_shape
from anygpu.tensorflow.lowerings.data_errors import check_elements
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.registry import require


def _best_classes(logits: Value) -> tuple[Value, Value]:
    """Each frame's first largest logit, and its class. A NaN wins only as the first class."""
    first = narrow(logits, 2, 0, 1).reshape(logits.shape[:2])
    numbers = where(logits.equal(logits), logits, -math.inf)
    top = numbers.max(2, keepdims=True)
    label = where(numbers.equal(top), iota(logits.shape, 2, INT32), 2**31 - 1).min(2)
    is_number = first.equal(first)
    return where(is_number, top.reshape(first.shape), first), where(is_number, label, 0)


@sized_by_data("CTCGreedyDecoder")
def greedy_decoder(
    logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int
) -> list[Value]:
    steps, batch, classes = of_rank(logits, 3).shape
    require(logits.size > 0, f"{logits} is empty")
    require_shape("sequence_length", lengths, (batch,))
    require(-classes <= blank_index < classes < 2**31, f"{logits} has no class {blank_index}")
    rule, code = "must not exceed {}", Code.FAILED_PRECONDITION
    check_elements(lengths, lengths <= steps, "sequence_length", rule, steps, code)

    best, labels = (x.transpose([1, 0]) for x in _best_classes(logits))
    frame = iota([batch, steps], 1, INT32)
    is_running = frame < lengths.reshape([batch, 1])
    is_kept = is_running & labels.not_equal(blank_index + classes * (blank_index < 0))
    if merge_repeated:
        before = labels.view(labels.shape, lambda row, time: [row, greatest(time - 1, 0)])
        is_kept = is_kept & (frame.equal(0) | labels.not_equal(before))
    total, numbers = numbered(is_kept.reshape([batch * steps]))

    def fill(count: Size, numbers: Value, labels: Value, costs: Value) -> list[Value]:
        so_far = running((numbers >= 0).cast(INT64).reshape([batch, steps]), "add", 1)
        frames = placed(iota(numbers.shape, 0), numbers, count).reshape([count, 1])
        places, values = (x.reshape([x.size]).take(frames, 0) for x in (so_far - 1, labels))
        shape = [full([1], batch, INT64), so_far.max().reshape([1])]
        indices = concat([frames / steps, places], 1)
        return [indices, values.cast(INT64).reshape([count]), concat(shape, 0), costs]

    costs = where(is_running, -best, 0).sum(1, keepdims=True)
    return with_sizes([total], fill, numbers, labels, costs)
