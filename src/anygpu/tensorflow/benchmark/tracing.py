"""The models' first training steps, as saved steps. A child process traces them with TensorFlow."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anygpu.analysis.errors import AnalysisError
from anygpu.ir.symbolic.sizes import hint
from anygpu.runtime.devices import children
from anygpu.runtime.execution import step_file
from anygpu.runtime.execution.step_file import SavedStep
from anygpu.tensorflow.benchmark.models import MODELS


class Training(NamedTuple):
    model: str
    policy: str = "float32"  # Keras's name
    batch_size: int | None = None  # None for the model's own
    loss_scale: float | None = None  # a fixed one, in place of Keras's dynamic one


# What `anygpu inspect` knows by name.
TRAININGS = {name: Training(name) for name in MODELS}
TRAININGS["resnet50_mixed"] = Training("resnet50", "mixed_float16")


def traced(trainings: Sequence[Training]) -> list[SavedStep]:
    program = "from anygpu.tensorflow.benchmark.tracing import save; save(*sys.argv[1:])"
    variables = {k: v for k, v in os.environ.items() if k != "ANYGPU_PROFILE"}
    variables |= {"ANYGPU_VISIBLE_DEVICES": "cpu", "KERAS_BACKEND": "tensorflow"}
    variables["ANYGPU_LOG"] = "silent"  # or its summary would follow the cause of a failure
    with tempfile.TemporaryDirectory() as folder:
        command = [*children.python_command(program), folder, json.dumps(trainings)]
        child = subprocess.run(command, env=variables, capture_output=True, text=True)
        if child.returncode:
            last = " ".join(child.stderr.strip().splitlines()[-1:])
            raise AnalysisError(f"tracing needs TensorFlow and the OpenCL CPU device: {last}")
        return [step_file.read(Path(folder, str(number))) for number in range(len(trainings))]


def save(folder: str, listed: str) -> None:
    """In the child."""
    for number, fields in enumerate(json.loads(listed)):
        step_file.write(Path(folder, str(number)), _step(Training(*fields)))


def _step(training: Training) -> SavedStep:
    import keras

    from anygpu.tensorflow.loading.startup import plugin

    recipe = MODELS[training.model]
    keras.config.set_dtype_policy(training.policy)
    keras.utils.set_random_seed(0)
    model, optimizer = recipe.build(), keras.optimizers.get(recipe.optimizer)
    if scale := training.loss_scale:
        # Keras's `loss_scale_factor` fails on an embedding's gradient. This gives the same update.
        if isinstance(optimizer, keras.optimizers.Adam):
            optimizer.epsilon *= scale
        else:
            optimizer.learning_rate = float(optimizer.learning_rate) / scale
    model.compile(optimizer, recipe.loss(), loss_weights=scale, auto_scale_loss=not scale)
    batches = recipe.batches(np.random.default_rng(0), training.batch_size or recipe.batch_size)
    assert plugin is not None
    with plugin.preparer.only_tracing() as found:
        for batch in batches:
            model.train_on_batch(*batch)
    # A cluster that reads the batch and updates the weights holds all that lies between.
    shapes = [tuple(map(hint, x.shape)) for step in found[-1:] for x in step.graph.parameters]
    if batches[-1][0].shape not in shapes:
        raise SystemExit(f"a training step of {training.model} is not one cluster")
    return found[-1]
