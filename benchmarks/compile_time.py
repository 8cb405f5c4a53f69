"""anygpu's processor time for a training step's graph, from the graph hook to the plan.

Arguments are sizes in multiples of ResNet-50's 16 blocks. The driver's builds are left out: equal
blocks share their kernels. Nothing is launched.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import keras
import tensorflow as tf

from anygpu.runtime.builds import Builder
from anygpu.runtime.execution import program_cache
from anygpu.tensorflow.execution.planner import Planner
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs import subgraph

BLOCKS = 16
IMAGES = (8, 28, 28, 64)
spent = Counter()


def block():
    x = shortcut = keras.Input(IMAGES[1:])
    for width, window in [(16, 1), (16, 3), (64, 1)]:
        x = keras.layers.Conv2D(width, window, padding="same")(x)
        x = keras.layers.BatchNormalization()(x)
        x = keras.layers.ReLU()(x + shortcut if width == 64 else x)
    return keras.Model(shortcut, x)


def training_step(blocks):
    layers = [*(block() for _ in range(blocks)), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(IMAGES[1:]), *layers])
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    model.optimizer.build(model.trainable_variables)
    data = tf.ones(IMAGES), tf.ones([IMAGES[0], IMAGES[-1]])
    return tf.function(lambda: model.train_step(data), autograph=False).get_concrete_function()


def timed(owner, name, stops=False):
    original = getattr(owner, name)

    def call(*arguments):
        start = time.thread_time()
        result = original(*arguments)
        spent[name] += time.thread_time() - start
        if stops:
            raise RuntimeError("planned")
        return result

    return mock.patch.object(owner, name, call)


def seconds_for_a_node(size):
    step = training_step(round(BLOCKS * size))
    spent.clear()
    with contextlib.ExitStack() as stack:
        for patch in (
            timed(rewrite, "form_clusters"),
            timed(subgraph, "of_node"),
            timed(Planner, "plan", stops=True),
            mock.patch.object(program_cache, "key", return_value=None),
            mock.patch.object(Builder, "begin"),
            mock.patch.object(
                Builder, "handles", lambda _, x: [SimpleNamespace(address=0)] * len(x)
            ),
        ):
            stack.enter_context(patch)
        try:
            step()
        except tf.errors.InternalError as error:
            assert "planned" in error.message, error
    nodes, parts = (
        len(step.graph.get_operations()),
        ", ".join(f"{k} {x:.1f}" for k, x in spent.items()),
    )
    print(f"{size:g} x: {nodes} nodes, {spent.total():.1f} s ({parts})", flush=True)
    return spent.total() / nodes


if __name__ == "__main__":
    first, *others = (seconds_for_a_node(float(x)) for x in sys.argv[1:] or [1, 10])
    for later in others:
        print(f"A node takes {later / first:.2f} times as long as in the first graph.")
