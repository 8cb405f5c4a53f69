"""Taking batches, which costs Keras more than a small model's step costs us."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src import tree
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from anygpu.tensorflow.patches.targets import Replacement, replacing

_MOST_BYTES = 256 << 10  # of a batch; a larger one is worth gathering on a dataset's threads
_direct_functions = weakref.WeakSet[Any]()  # they take any iterator, not only a dataset's


def trainer_of(module: Any) -> Any:
    return getattr(module, "TensorFlowTrainer", None) or module.Trainer  # renamed


def take_batches_directly(module: Any) -> Iterator[Replacement]:
    """Keras spends three ops on taking a batch from a dataset.

    Its step function also accepts a list of batches, and then runs only the step.
    """
    original = trainer_of(module)._make_function

    @functools.wraps(original)
    def make(model: Any, step: Any) -> Any:
        run = original(model, step)

        def function(batches: Any) -> Any:
            is_known = type(batches) is _Epoch or isinstance(batches, tf.data.Iterator)
            return run([next(batches)] if is_known and model.steps_per_execution == 1 else batches)

        _direct_functions.add(function)
        return function

    yield replacing(trainer_of(module), "_make_function", make)


def slice_arrays_directly(module: Any) -> Iterator[Replacement]:
    """For NumPy's arrays, each `fit`, `evaluate` and `predict` traces and starts a dataset."""
    epochs, build = module.TFEpochIterator, trainer_of(module)._maybe_symbolic_build

    def start(self: Any, distribute_strategy: Any = None, *arguments: Any, **named: Any) -> None:
        module.EpochIterator.__init__(self, *arguments, **named)
        self._distribute_strategy = distribute_strategy
        is_alone = distribute_strategy is tf.distribute.get_strategy()
        is_alone &= not tf.distribute.has_strategy() and tf.executing_eagerly()
        if is_alone and self.steps_per_execution == 1 and _suits(self.data_adapter):
            self._distributed_dataset = _Arrays(self.data_adapter)
            return
        dataset = self.data_adapter.get_tf_dataset()
        if not isinstance(dataset, tf.distribute.DistributedDataset):
            dataset = distribute_strategy.experimental_distribute_dataset(dataset)
        self._distributed_dataset = dataset

    @functools.wraps(build)
    def note_the_model(model: Any, iterator: Any = None, data_batch: Any = None) -> Any:
        """`fit` and `evaluate` call this. `predict` hands its iterator to nobody."""
        if type(arrays := getattr(iterator, "_distributed_dataset", None)) is _Arrays:
            arrays.model = weakref.ref(model)
        return build(model, iterator, data_batch)

    yield replacing(epochs, "__init__", start)
    yield replacing(trainer_of(module), "_maybe_symbolic_build", note_the_model)


def _leaves(inputs: Any) -> Iterator[Any]:
    if type(inputs) in (tuple, list):
        for part in inputs:
            yield from _leaves(part)
    else:
        yield inputs


def _suits(adapter: Any) -> bool:
    if type(adapter) is not ArrayDataAdapter or getattr(adapter, "_num_data_shards", 1) > 1:
        return False
    # Before `_tf_shuffle`, the order came from the state of an op inside the dataset.
    if adapter._shuffle and not (adapter._shuffle is True and hasattr(adapter, "_tf_shuffle")):
        return False
    arrays = list(_leaves(adapter._inputs))
    return (
        all(type(x) is np.ndarray and x.dtype.kind in "biuf" and x.dtype.isnative for x in arrays)
        and type(adapter._batch_size) is int
        and min(adapter._batch_size, adapter._num_samples) > 0
        and sum(x[: adapter._batch_size].nbytes for x in arrays) <= _MOST_BYTES
    )


class _Arrays:
    """Stands in for the dataset. Like that, it has a copy of the data, and one order."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = own = copy.copy(adapter)
        converted = array_slicing.convert_to_sliceable(own._inputs, target_backend="tensorflow")
        own._inputs = tree.map_structure(np.array, tree.lists_to_tuples(converted))
        self.model: Callable[[], Any] = lambda: None
        self._order = np.arange(own._num_samples)
        if own._shuffle:
            with tf.device("/CPU:0"):
                self._order = own._tf_shuffle(tf.constant(self._order, tf.int64)).numpy()

    @functools.cached_property
    def _dataset(self) -> Iterable[Any]:
        dataset: Iterable[Any] = self._adapter.get_tf_dataset()
        return dataset

    def __iter__(self) -> Iterator[Any]:
        """A script's own step function may need a dataset's iterator, to take it into a graph."""
        model = self.model()
        functions = () if model is None else (model.train_function, model.test_function)
        if not all(x is None or x in _direct_functions for x in functions):
            return iter(self._dataset)
        return _Epoch(self._adapter._inputs, self._order, self._adapter._batch_size)


class _Epoch:
    def __init__(self, inputs: Any, order: Any, size: int) -> None:
        self._inputs = inputs
        self._rows = (order[k : k + size] for k in range(0, len(order), size))

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        return _batch(self._inputs, next(self._rows))


def _batch(inputs: Any, rows: Any) -> Any:
    """Integers stay on the CPU, where they may be looked up in a table or decide a size."""
    if type(inputs) is tuple:
        return tuple([_batch(x, rows) for x in inputs])
    if inputs.dtype.kind == "f":
        return tf.constant(inputs[rows])
    with tf.device("/CPU:0"):
        return tf.constant(inputs[rows])
