"""AI-Benchmark's tests, at batch size 1. Its runner, which uploads scores, is never called."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf
from ai_benchmark import config, models, utils

from catalog import Step

_FROM_SOURCE = {"LSTM-Sentiment": models.LSTM_Sentiment, "Pixel-RNN": models.PixelRNN}
_MOST_SHRINKINGS = 20


def _seed_random_ops(graph: tf.Graph) -> tf.Graph:
    """The saved graphs draw their weights with no seed. On the CPU, each run draws the same."""
    with graph.as_default():
        saved = tf.train.export_meta_graph()
    for number, node in enumerate(saved.graph_def.node):
        if "seed2" in node.attr:
            node.attr["seed"].i, node.attr["seed2"].i = 1, number
            if node.op == "TruncatedNormal":
                node.device = "/CPU:0"
                node.attr.pop("_class", None)
    with tf.Graph().as_default() as seeded:
        tf.train.import_meta_graph(saved)
    return seeded


def test(number: int) -> Step:
    """A prediction, then a training step where the test has one.

    The first prediction and gradient are compared. Adam's first step moves each weight by its
    gradient's sign, so after it TensorFlow's own two CPU back ends are too far apart.
    """
    (case,) = (x for x in config.TestConstructor().getTests() if x.id == number)
    os.chdir(Path(utils.__file__).parent)  # the translator's graph names its vocabulary from there
    with tf.Graph().as_default() as graph:
        tf.set_random_seed(1)
        if case.use_src:
            shape = [None, *case.training[0].input_dimensions]
            result = _FROM_SOURCE[case.model](source := tf.placeholder(tf.float32, shape))
        else:
            source, result, _ = utils.getModelSrc(case, SimpleNamespace(tf_ver_2=True), None)
            graph = _seed_random_ops(graph)
    source, result = (graph.get_tensor_by_name(x.name) for x in (source, result))
    session, sizes = tf.Session(graph=graph), (case.training or case.inference)[0]
    feed, training = {source: utils.loadData(case.type, [1, *sizes.input_dimensions])}, []
    with graph.as_default():
        if case.training:
            target = tf.placeholder(tf.float32, [1, *sizes.output_dimensions])
            feed[target] = utils.loadTargets(case.type, target.shape.as_list())
            settings = (sizes.loss_function, sizes.optimizer, sizes.learning_rate)
            training.append(utils.constructOptimizer(session, result, target, *settings, True))
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        if case.type == "classification":  # a saturated softmax would leave no gradient to compare
            head = [x for x in tf.trainable_variables() if x.shape.rank > 1][-1]
            for _ in range(_MOST_SHRINKINGS):
                if session.run(result, feed).max() < 0.9:
                    break
                head.load(session.run(head) / 10, session)

    moments = [x for x in graph.get_collection("variables") if x.op.name.endswith("/Adam")]
    # The biases' gradients can be so much larger that they would hide the kernels'.
    groups = [[x for x in moments if (x.shape.rank > 1) == kernels] for kernels in (True, False)]
    numbers = itertools.count()

    def step() -> list[np.ndarray]:
        prediction = np.asarray(session.run(result, feed))
        session.run(training, feed)
        if next(numbers):
            return []
        gradients = [np.concatenate([x.ravel() for x in xs]) for xs in session.run(groups) if xs]
        return [prediction.astype(bytes) if prediction.dtype == object else prediction, *gradients]

    return step
