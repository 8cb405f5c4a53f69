"""One cell of the table, in a process of its own: `python cell.py ROW COLUMN SECONDS FILE`."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rows import COLUMNS, ROWS, Column, Row

_LEAST_STEPS = 3
Figures = dict[str, object]


def _timed(step: Callable[[int], float], row: Row, seconds: float) -> Figures:
    """Every shape comes once before the timing. A sample is the mean over one batch of each."""
    losses: list[float] = []

    def rotation(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            losses.append(step(len(losses)))
        return (time.perf_counter() - start) / count

    first = rotation(1)
    rotation(max(row.shapes - 1, 1))
    samples: list[float] = []
    while len(samples) < _LEAST_STEPS or sum(samples) * row.shapes < seconds:
        samples.append(rotation(row.shapes))
    if not all(map(math.isfinite, losses)):
        sys.exit("a loss is not finite")
    return {"first_step": first, "samples": samples, "losses": losses[:3]}


def _keras(row: Row, column: Column, seconds: float) -> Figures:
    import keras
    import tensorflow as tf

    import keras_models
    from anygpu.tensorflow.loading.startup import plugin

    if (plugin is None) != (column.variables.get("ANYGPU_VISIBLE_DEVICES") == "-1"):
        sys.exit("TensorFlow did not take the device; `anygpu doctor` says why")
    keras.utils.set_random_seed(0)
    workload = keras_models.MODELS[row.model](row.batch_size, column.is_compiled)
    figures = _timed(workload.step, row, seconds)
    figures["weights"] = sum(math.prod(x.shape) for x in workload.model.trainable_weights)
    figures["software"] = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    if plugin:
        figures["peak"] = tf.config.experimental.get_memory_info("GPU:0")["peak"]
        figures["device"] = f"{plugin.infos[0].name} ({plugin.infos[0].platform})"
    return figures


def _pytorch(row: Row, column: Column, seconds: float) -> Figures:
    import torch

    import torch_models

    torch.manual_seed(0)
    workload = torch_models.MODELS[row.model](row.batch_size)
    trainer = torch_models.Trainer(workload, torch.device("cpu"), is_compiled=column.is_compiled)

    def step(number: int) -> float:
        numbers = range(len(workload.batches)) if workload.is_epoch else [number]
        return [trainer.step(k) for k in numbers][-1].item()

    figures = _timed(step, row, seconds)
    return figures | {"weights": workload.weights, "software": f"PyTorch {torch.__version__}"}


if __name__ == "__main__":
    row_name, column_name, seconds, file = sys.argv[1:]
    measure = _pytorch if COLUMNS[column_name].is_pytorch else _keras
    found = measure(ROWS[row_name], COLUMNS[column_name], float(seconds))
    Path(file).write_text(json.dumps(found))
