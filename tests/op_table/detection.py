from __future__ import annotations

import numpy as np
import tensorflow as tf

from op_table.row import exact_row, row

_RANDOM = np.random.default_rng(1)


def _between(low, high, *shape):
    return _RANDOM.uniform(low, high, shape).astype(np.float32)


IMAGES = _between(2, 3, 2, 9, 11, 3)
BOXES = np.concatenate([_between(-0.3, 0.7, 2, 13, 2), _between(0.3, 1.3, 2, 13, 2)], 2)
ODD_BOXES = np.float32([[[np.nan, 0.1, 0.8, 0.9], [0.2, 0.3, np.inf, 0.5], [0.5, -9, 0.5, 9]]])
OFFSETS, OBJECTS = _between(-1.2, 1.2, 2, 2), np.float32([[[0.1, 0.2, 0.5, 0.9], [0.6, 0, 1, 0.3]]])
ZERO, SEEDS = {"uniform_noise": False, "noise": "zero"}, {"seed": 3, "seed2": 4}


def _proposals(scores, deltas, images, anchors, most_overlap, before, least_size, after):
    """By way of the CPU's suppression."""
    found = np.zeros((len(scores), after, 4), "float32"), np.zeros((len(scores), after), "float32")
    for k, (height, width, scale, *_) in enumerate(images):
        order = np.argsort(-scores[k].ravel(), kind="stable")[:before]
        low, high = np.split(anchors.reshape(-1, 4)[order], 2, 1)
        shift, growth = np.split(deltas[k].reshape(-1, 4)[order], 2, 1)
        centre = (low + high) / 2 + (high - low) * shift
        half = (high - low) * np.minimum(np.exp(growth), 62.5) / 2
        boxes = np.clip(np.hstack([centre - half, centre + half]), 0, [height, width] * 2)
        is_large = (boxes[:, 2:] - boxes[:, :2]).min(1) >= least_size * scale
        boxes, best = boxes[is_large], scores[k].ravel()[order][is_large]
        kept = tf.image.non_max_suppression(boxes, best, after, most_overlap).numpy()
        found[0][k, : len(kept)], found[1][k, : len(kept)] = boxes[kept], best[kept]
    return list(found)


def _proposal_row(before, after):
    corners = _between(0, 1, 4, 5, 3, 2)
    anchors = np.concatenate([corners, corners + 0.3], 3).reshape(4, 5, 12)
    images = np.float32([[1, 1.2, 1, 0, 0], [0.9, 1, 2, 0, 0]])
    given = _between(0, 1, 2, 4, 5, 3), _between(-0.5, 0.5, 2, 4, 5, 12), images, anchors
    return row(
        "GenerateBoundingBoxProposals",
        *(*given, 0.4, before, 0.1),
        post_nms_topn=after,
        reference=lambda: _proposals(*given, 0.4, before, 0.1, after),
    )


ROWS = [
    exact_row("DrawBoundingBoxes", IMAGES, BOXES),
    exact_row("DrawBoundingBoxes", IMAGES[..., :1], BOXES),
    exact_row("DrawBoundingBoxes", IMAGES[:1, ..., [0, 1, 2, 0]], ODD_BOXES),
    exact_row("DrawBoundingBoxes", IMAGES, BOXES[:, :0]),
    exact_row("DrawBoundingBoxesV2", IMAGES, BOXES, _between(0, 1, 3, 4)),
    exact_row("DrawBoundingBoxesV2", IMAGES, BOXES, _between(0, 1, 0, 3)),
    *(
        exact_row(op, IMAGES, [4, 13], OFFSETS * scale, centered=c, normalized=scale == 1, **ZERO)
        for op in ("ExtractGlimpse", "ExtractGlimpseV2")
        for c in (True, False)
        for scale in (1, 6)
    ),
    exact_row("ExtractGlimpseV2", IMAGES, [3, 4], OFFSETS / 4),
    exact_row("ExtractGlimpseV2", IMAGES, [0, 4], OFFSETS),
    row("SampleDistortedBoundingBox", [48, 64, 3], OBJECTS, max_attempts=9, **SEEDS),
    row("SampleDistortedBoundingBoxV2", [48, 64, 3], OBJECTS, 1.0, max_attempts=20, **SEEDS),
    row("StatelessSampleDistortedBoundingBox", [300, 70, 3], OBJECTS, 0.5, [1, 2], max_attempts=9),
    row("StatelessSampleDistortedBoundingBox", [90, 7, 3], OBJECTS, 1.0, [1, 2], max_attempts=1),
    row(
        "StatelessSampleDistortedBoundingBox",
        *(np.uint8([90, 200, 3]), OBJECTS[:, :0], 0.1, [5, 6]),
        use_image_if_no_bounding_boxes=True,
        aspect_ratio_range=[0.3, 4],
        area_range=[0.3, 0.6],
    ),
    _proposal_row(50, 20),
    _proposal_row(1000, 70),
]

BAD_ROWS = [
    row("DrawBoundingBoxes", IMAGES[..., :2], BOXES),
    row("DrawBoundingBoxes", IMAGES, BOXES[:1]),
    row("DrawBoundingBoxesV2", IMAGES, BOXES, _between(0, 1, 3, 2)),
    row("ExtractGlimpseV2", IMAGES, [3, 4], OFFSETS[:1]),
    row("ExtractGlimpseV2", IMAGES, [3], OFFSETS),
    row("SampleDistortedBoundingBoxV2", [48, 64, 3], OBJECTS * 2, 0.1),
    row("SampleDistortedBoundingBoxV2", [48, 64, 3], OBJECTS[:, :0], 0.1),
    row("SampleDistortedBoundingBoxV2", [48, 64, 3], OBJECTS, -0.1),
    row("SampleDistortedBoundingBoxV2", [48, -1, 3], OBJECTS, 0.1),
    row("SampleDistortedBoundingBoxV2", [48, 64, 3], OBJECTS, 0.1, area_range=[0.5, 2]),
]
