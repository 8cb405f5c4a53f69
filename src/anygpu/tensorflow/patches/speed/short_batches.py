"""Keras 3 traces its step for the first batch's size, and again for any size when a shorter batch
comes. Where that is sure to happen, the second trace is made at once, and serves all batches."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from anygpu.tensorflow.patches.speed.batches import trainer_of
from anygpu.tensorflow.patches.targets import Replacement, replacing


def _is_batched_unevenly(dataset: Any) -> bool:
    count = int(dataset.cardinality())
    while len(sources := dataset._inputs()) == 1 and int(dataset.cardinality()) == count:
        if type(dataset).__name__ in (
            "_BatchDataset",
            "_ParallelBatchDataset",
            "_PaddedBatchDataset",
        ):
            return count * int(dataset._batch_size) > int(sources[0].cardinality())
        dataset = sources[0]
    return False


def _ends_short(epoch: Any) -> bool:
    dataset, adapter = epoch._get_iterator(), epoch.data_adapter
    if epoch.steps_per_epoch or (adapter.num_batches or 0) < 2:
        return False
    if getattr(adapter, "_partial_batch_size", 0):
        return True
    return isinstance(dataset, tf.data.Dataset) and _is_batched_unevenly(dataset)


def _for_any_size(batch: Any) -> Any:
    """Its spec, if it is made of plain tensors with one first size."""
    leaves = [x for x in tf.nest.flatten(batch) if x is not None]
    if not all(isinstance(x, tf.Tensor) and x.shape.rank for x in leaves):
        return None
    if len({x.shape[0] for x in leaves}) != 1:
        return None
    return tf.nest.map_structure(
        lambda x: x if x is None else tf.TensorSpec([None, *x.shape[1:]], x.dtype), batch
    )


def _is_traced_for(spec: Any, run: Any) -> bool:
    """A step that needs its batch size fails here. It may run until the short batch comes."""
    step = inspect.getclosurevars(run).nonlocals["one_step_on_data"]
    traced = inspect.unwrap(step, stop=lambda x: hasattr(x, "get_concrete_function"))
    try:
        traced.get_concrete_function(spec)
    except Exception:
        if traced._created_variables:  # they would never get their first values
            raise
        return False
    return True


def trace_once(module: Any) -> Iterator[Replacement]:
    trainer = trainer_of(module)
    make_function, build = trainer._make_function, trainer._maybe_symbolic_build
    upcoming = weakref.WeakSet[Any]()  # the models whose next step begins such an epoch

    @functools.wraps(build)
    def note_batches(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        """`fit` and `evaluate` call this before their first step."""
        build(model, iterator=iterator, data_batch=data_batch)
        upcoming.discard(model)
        if iterator is not None and not model.run_eagerly and _ends_short(iterator):
            upcoming.add(model)

    @functools.wraps(make_function)
    def make(model: Any, step: Any) -> Any:
        run = make_function(model, step)

        def function(batches: Any) -> Any:
            nonlocal run
            if type(batches) is list and model in upcoming:
                upcoming.discard(model)
                spec = _for_any_size(batches[0])
                if spec is not None and not _is_traced_for(spec, run):
                    run = make_function(model, step)
            return run(batches)

        return function

    yield replacing(trainer, "_maybe_symbolic_build", note_batches)
    yield replacing(trainer, "_make_function", make)
