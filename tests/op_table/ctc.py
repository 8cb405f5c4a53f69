from __future__ import annotations

import numpy as np

from op_table.data import floats
from op_table.row import row


def sparse(words):
    indices = [(k, place) for k, word in enumerate(words) for place in range(len(word))]
    values = [label for word in words for label in word]
    return np.array(indices, np.int64).reshape(-1, 2), np.array(values, np.int32)


def blank_first(logits, words, lengths):
    """CTCLossV2 has no CPU kernel. It is CTCLoss with the classes rotated by one."""

    def reference():
        loss, gradient = row("CTCLoss", logits, *sparse(words), lengths).run()
        return [loss, np.roll(gradient, 1, 2)]

    indices, values = sparse(words)
    return row(
        "CTCLossV2", np.roll(logits, 1, 2), indices, values + 1, lengths, reference=reference
    )


LOGITS, WORDS, LENGTHS = floats(6, 4, 5), [[0, 1, 3], [2, 2], [1], [3]], [6, 4, 3, 1]
PADDED = [[1, 4, 4], [1, 1, 1], [0], [2]]  # the second row needs five frames, and gets four
TIED = np.round(LOGITS)
ODD = np.float32([[np.nan, 1, 2], [0, np.nan, 2], [-np.inf] * 3, [-np.inf, np.nan, -np.inf]])

ROWS = [
    row("CTCLoss", LOGITS, *sparse(WORDS), LENGTHS),
    row("CTCLoss", LOGITS, *sparse(PADDED), [6, 4, 2, 1]),
    row("CTCLoss", LOGITS, *sparse(WORDS), LENGTHS, ctc_merge_repeated=False),
    row("CTCLoss", LOGITS, *sparse(WORDS), [2, 4, 0, 1], ignore_longer_outputs_than_inputs=True),
    blank_first(LOGITS, WORDS, LENGTHS),
    row("CTCGreedyDecoder", TIED, [6, 0, 5, 6], merge_repeated=True),
    row("CTCGreedyDecoder", TIED, [-1, 6, 2, 6], blank_index=0),
    row("CTCGreedyDecoder", np.float64(LOGITS), LENGTHS, merge_repeated=True, blank_index=-4),
    row("CTCGreedyDecoder", np.stack([ODD, ODD[::-1]]), [2, 1, 1, 1], blank_index=1),
    row("CTCGreedyDecoder", LOGITS[:, :, :1], LENGTHS),
    row("CTCGreedyDecoder", LOGITS[:1], [1, 1, 0, 1], merge_repeated=True),
]

BAD_ROWS = [
    row("CTCLoss", floats(6, 4), *sparse(WORDS), LENGTHS),
    row("CTCLoss", LOGITS, *sparse(WORDS), [6, 4]),
    row("CTCLoss", LOGITS, sparse(WORDS)[0], [1, 2], LENGTHS),
    row("CTCGreedyDecoder", LOGITS, [6, 7, 1, 1]),
    row("CTCGreedyDecoder", LOGITS, [6, 4]),
    row("CTCGreedyDecoder", LOGITS[:, :0], []),
    row("CTCGreedyDecoder", LOGITS[0], LENGTHS),
    row("CTCGreedyDecoder", LOGITS[:0], [0, 0, 0, 0]),
    row("CTCGreedyDecoder", LOGITS[:, :, :0], LENGTHS),
    row("CTCGreedyDecoder", LOGITS, LENGTHS, blank_index=5),
    row("CTCGreedyDecoder", LOGITS, LENGTHS, blank_index=-6),
]
