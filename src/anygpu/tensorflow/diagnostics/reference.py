"""What the checking mode takes for right: TensorFlow's CPU kernel, or the nearest thing to it.

A stateful random op starts from the state that the device had, through its stateless twin. An op
that the CPU lacks, or whose numbers it draws in another order, is its lowering evaluated in NumPy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.core.framework import node_def_pb2, types_pb2

from anygpu.ir import checks
from anygpu.ir.compose import literal, parameter
from anygpu.ir.dtypes import UINT64, Array
from anygpu.ir.evaluate import evaluate
from anygpu.ir.functions import NoReference
from anygpu.ir.graph import Graph, Invalid
from anygpu.runtime.device import Device
from anygpu.runtime.execution import standalone
from anygpu.tensorflow.api.nodes import INT32, Operation
from anygpu.tensorflow.api.status import Code, StatusError
from anygpu.tensorflow.execution import cpu, on_cpu
from anygpu.tensorflow.lowerings import data_sizes, lower
from anygpu.tensorflow.lowerings.math.random import PHILOX
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY, Generator

# Each twin takes a key, a counter and an algorithm after its first input. The attributes map the
# twin's names to the op's.
_FLOATS = {"dtype": "dtype", "Tshape": "T"}
_TWINS = {
    "RandomUniform": ("StatelessRandomUniformV2", _FLOATS),
    "RandomStandardNormal": ("StatelessRandomNormalV2", _FLOATS),
    "TruncatedNormal": ("StatelessTruncatedNormalV2", _FLOATS),
    "RandomUniformInt": ("StatelessRandomUniformIntV2", {"dtype": "Tout", "Tshape": "T"}),
    "NonDeterministicInts": (
        "StatelessRandomUniformFullIntV2",
        {"dtype": "dtype", "Tshape": "shape_dtype"},
    ),
    "RandomGamma": ("StatelessRandomGammaV3", {"dtype": "T", "shape_dtype": "S"}),
    "RandomShuffle": ("StatelessShuffle", {"T": "T"}),
}
_IN_ANOTHER_ORDER = re.compile(r"Stateless(Multinomial|ParameterizedTruncatedNormal)")


class Reference(on_cpu.Kernels):
    """For one run. `states` has each drawing op's counter, low half first, and its key."""

    def __init__(self, kernels: cpu.Kernels, device: Device, states: Mapping[str, Array]) -> None:
        super().__init__(sharing=kernels)
        self._device, self._states = device, states

    def run(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        op = operation.op
        state = self._states[operation.name] if lower.draws_random(operation) else None
        if state is not None and op in _TWINS:
            return self._twin(operation, inputs, state)
        if state is not None or DEVICE_ONLY.fullmatch(op) or _IN_ANOTHER_ORDER.fullmatch(op):
            try:
                arrays = self._evaluated(operation, list(map(cpu.array_of, inputs)), state)
            except Invalid as error:
                raise StatusError(Code.INVALID_ARGUMENT, f"{op}: {error}") from None
            return list(map(on_cpu.handle_of_values, arrays, operation.output_types))
        return super().run(operation, inputs)

    def _twin(self, operation: Operation, inputs: Sequence[Any], state: Array) -> list[Any]:
        (op, names), (first, *others) = _TWINS[operation.op], inputs
        given = operation.raw_attributes
        node = node_def_pb2.NodeDef(op=op, attr={k: given[x] for k, x in names.items()})
        if operation.op == "RandomGamma":  # the twin's shape includes that of its parameter
            sizes = [*cpu.array_of(first), *cpu.array_of(others[0]).shape]
            first = on_cpu.handle_of_values(sizes, operation.input_types[0])
        stream = [on_cpu.handle_of_values(x, types_pb2.DT_UINT64) for x in (state[2:], state[:2])]
        algorithm = on_cpu.handle_of_values(PHILOX, INT32)
        return super().run(Operation(node), [first, *stream, algorithm, *others])

    def _evaluated(
        self, operation: Operation, arrays: Sequence[Array], state: Array | None
    ) -> list[Array]:
        inputs = [
            literal(x, x.dtype) if kind == "Static" else parameter(f"input{k}", x.shape, x.dtype)
            for k, (x, kind) in enumerate(zip(arrays, lower.input_kinds(operation), strict=True))
        ]
        pairs = zip(inputs, arrays, lower.input_kinds(operation), strict=True)
        given = {x.node: array for x, array, kind in pairs if kind != "Static"}
        words = parameter("state", [3], UINT64)
        given[words.node] = np.zeros(3, UINT64) if state is None else state
        answer = data_sizes.by_evaluating(lambda sizes: evaluate([sizes.node], given)[0])
        with checks.collecting() as stated, data_sizes.answering(answer):
            results = lower.lower(operation, inputs, None if state is None else Generator(words))
        if stated.failure and evaluate([stated.failure.site.node], given)[0]:
            raise Invalid("its data is bad")
        roots = tuple(x.node for x in results)
        try:
            return evaluate(roots, given)
        except NoReference:  # a sampler that exists only in OpenCL runs again, without fusion
            return standalone.run(self._device, Graph(tuple(given), roots), list(given.values()))
