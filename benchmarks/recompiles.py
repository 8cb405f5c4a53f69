"""Count what BERT compiles after its first step, and after its first eager prediction.

It needs `pip install "transformers<5" tf-keras`, and downloads nothing. anygpu takes the OpenCL CPU
device unless ANYGPU_VISIBLE_DEVICES is set, and starts with an empty cache. Stock TensorFlow runs
beside it. It fails if anything is compiled again, or if the results disagree.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rows import COLUMNS

_VOCABULARY, _BATCH = 2000, 8
_LENGTHS = (16, 23, 64, 5, 130)


class Event(NamedTuple):
    title: str
    is_first: bool  # so it may compile
    seconds: float
    programs: int
    kernels: int
    result: float


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--heads", type=int, default=2, help="each of width 64")
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)  # in a child
    options = parser.parse_args()
    if min(options.layers, options.heads) < 1:
        parser.error("--layers and --heads must be at least 1")
    if not all(map(importlib.util.find_spec, ("transformers", "tf_keras"))):
        parser.error('it needs `pip install "transformers<5" tf-keras`')
    return options


class _Clock:
    def __init__(self) -> None:
        from anygpu.runtime.counters import counters

        self.events: list[Event] = []
        self._counters = counters
        self.start()

    def _now(self) -> tuple[float, int, int]:
        return time.perf_counter(), self._counters.programs, self._counters.kernels_built

    def start(self) -> None:
        self._began = self._now()

    def stop(self, title: str, is_first: bool, result: Any) -> None:
        result = float(result)
        (seconds, programs, kernels), began = self._now(), self._began
        spent = seconds - began[0], programs - began[1], kernels - began[2]
        self.events.append(Event(title, is_first, *spent, result))


def _model(options: argparse.Namespace) -> Any:
    import numpy as np
    import tensorflow as tf
    import transformers

    config = transformers.BertConfig(
        vocab_size=_VOCABULARY,
        hidden_size=64 * options.heads,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        intermediate_size=256 * options.heads,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model, random = transformers.TFBertForSequenceClassification(config), np.random.default_rng(0)
    model.build()
    for weights in (x for x in model.weights if x.shape.rank > 1):
        weights.assign(tf.constant(random.normal(0, 0.05, weights.shape), tf.float32))
    return model


def _measure(options: argparse.Namespace) -> list[Event]:
    import numpy as np
    import tf_keras
    import transformers

    model, random, clock = _model(options), np.random.default_rng(1), _Clock()

    def texts(count: int, length: int) -> dict[str, Any]:
        tokens = random.integers(1, _VOCABULARY, (count, length), np.int32)
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    for k, length in enumerate(_LENGTHS):
        clock.start()
        logit = model(texts(1, length)).logits.numpy()[0, 0]
        clock.stop(f"Eager prediction, {length} tokens", k == 0, logit)

    def ending(titles: tuple[str, ...]) -> Callable[[int, Any], None]:
        return lambda k, logs: clock.stop(titles[k], k == 0, logs["loss"])

    watcher = tf_keras.callbacks.LambdaCallback(on_batch_begin=lambda k, logs: clock.start())
    watcher.on_train_batch_end = ending(("First step", "Second step", "Short last batch"))
    watcher.on_test_batch_begin = watcher.on_batch_begin
    watcher.on_test_batch_end = ending(("First validation batch", "Short validation batch"))
    train, valid = ((texts(n, 48), np.arange(n) % 2) for n in (2 * _BATCH + 5, _BATCH + 3))
    model.compile(transformers.create_optimizer(1e-4, 100, 0, weight_decay_rate=0.01)[0])
    model.fit(*train, _BATCH, validation_data=valid, callbacks=[watcher], shuffle=False, verbose=0)
    return clock.events


def _in_a_child(column: str) -> list[Event]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"ANYGPU_VISIBLE_DEVICES": "cpu", **os.environ, **COLUMNS[column].variables}
        variables |= {"ANYGPU_CACHE_DIR": folder, "HF_HUB_OFFLINE": "1"}
        out = Path(folder, "events.json")
        command = [sys.executable, "-B", *sys.argv, "--out", str(out)]
        child = subprocess.run(command, env=variables, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"FAILED {column}: exit status {child.returncode}\n{child.stderr[-2000:]}")
        return [Event(*x) for x in json.loads(out.read_text())]


def main() -> int:
    options, faults = _options(), []
    if options.out:
        options.out.write_text(json.dumps(_measure(options)))
        return 0
    pairs = zip(_in_a_child("stock"), _in_a_child("anygpu"), strict=True)
    print("| | Stock, s | anygpu, s | Programs | Kernels built |\n|---|--:|--:|--:|--:|")
    for stock, ours in pairs:
        times = f"{stock.seconds:.2f} | {ours.seconds:.2f}"
        print(f"| {ours.title} | {times} | {ours.programs} | {ours.kernels} |")
        if not ours.is_first and ours.programs + ours.kernels:
            faults.append(f"{ours.title}: it compiled again")
        if ours.is_first and not ours.programs:
            faults.append(f"{ours.title}: it did not run on the device")
        if not math.isclose(ours.result, stock.result, abs_tol=1e-3):
            faults.append(f"{ours.title}: {ours.result} in place of {stock.result}")
    print("", *(f"FAILED {fault}" for fault in faults), sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
