"""Plans for slicing, stacking and unstacking the int32 tensors that TensorFlow keeps on the host.

Such an op only moves elements. So the CPU's kernel runs once, on elements that are numbered in
order, and its results tell the shim what to copy at every call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.runtime import layout
from anygpu.runtime.native import ffi, lib
from anygpu.settings import settings
from anygpu.tensorflow.api.capi import api
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.execution import cpu
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.plans import Output, Plan

_OPS = ("Pack", "StridedSlice", "Unpack")
_MOST_ELEMENTS, _MOST_MOVES = 1 << 16, 256
_ITEM_BYTES = 4


def plan(operation: Operation, kernels: cpu.Kernels, arguments: Sequence[Argument]) -> Plan | None:
    """None if the CPU's kernel must run each time. Bad input raises that kernel's error."""
    counts = [x.nbytes // _ITEM_BYTES * (x.kind == lib.AG_ON_HOST) for x in arguments]
    starts = np.cumsum([0, *counts])
    if operation.op not in _OPS or starts[-1] > _MOST_ELEMENTS or settings().check:
        return None
    inputs = [_numbered(x, start) for x, start in zip(arguments, starts.tolist(), strict=False)]
    results = [cpu.array_of(x) for x in kernels.run(operation, inputs)]
    first = len(arguments) + 1
    every = (x for k, found in enumerate(results) for x in _moves(first + k, found.ravel(), starts))
    moves = list(itertools.islice(every, _MOST_MOVES + 1))
    if len(moves) > _MOST_MOVES:
        return None
    outputs = [Output(x.nbytes, x.shape) for x in results]
    commands = [*itertools.chain(*moves), lib.AG_END]
    return Plan(None, [], [], outputs, len(outputs), lib.AG_NO_RECORD, commands)


def _numbered(argument: Argument, start: int) -> object:
    """Indices stay as they are."""
    values = argument.host_values()
    if argument.kind == lib.AG_ON_HOST:
        values = np.arange(start, start + values.size, dtype=np.int32)
    tensor = cpu.new_tensor(argument.tf_type, argument.shape, argument.nbytes)
    if argument.nbytes:
        ffi.memmove(api.TF_TensorData(tensor), values.tobytes(), argument.nbytes)
    return cpu.handle_of(tensor)


def _moves(slot: int, numbers: Array, starts: Array) -> Iterator[list[int]]:
    """One for each run of neighbours from one input."""
    sources = np.searchsorted(starts, numbers, "right") - 1
    cuts = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(sources) != 0)) + 1
    for begin, end in itertools.pairwise([0, *cuts.tolist(), numbers.size]):
        if begin < end:
            yield layout.MOVE.words(
                kind=lib.AG_MOVE,
                slot=slot,
                offset=begin * _ITEM_BYTES,
                bytes=(end - begin) * _ITEM_BYTES,
                source_slot=int(sources[begin]),
                source_offset=int(numbers[begin] - starts[sources[begin]]) * _ITEM_BYTES,
            )
