"""The layout of a CudnnRNN's parameter buffer, and the ops that convert it.

It is cuDNN's. For each layer and direction: every gate's input matrix [units, inputs], every gate's
recurrent matrix, and the projection if there is one. Then, for each layer and direction: every
gate's input bias and every gate's recurrent bias. Gates are i, f, c, o or r, z, h.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.ir.compose import concat, full, narrow
from anygpu.ir.dtypes import DType, extremes
from anygpu.ir.graph import Op
from anygpu.ir.symbolic.sizes import Shape, Size, product, same_shape
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import single
from anygpu.tensorflow.lowerings.recurrent.cudnn_cells import CELLS, Cell
from anygpu.tensorflow.lowerings.registry import Attributes, Static, lowers, require


def packed(pieces: Sequence[Value]) -> Value:
    return concat([x.reshape([x.size]) for x in pieces], 0)


def unpacked(buffer: Value, shapes: Sequence[Shape], name: str) -> list[Value]:
    *starts, total = itertools.accumulate(map(product, shapes), initial=0)
    require(buffer.size == total, f"{name} has {buffer.size} elements, but must have {total}")
    flat = buffer.reshape([total])
    pieces = flat.node.operands if flat.node.op is Op.CONCAT else ()
    if same_shape(tuple(x.size for x in pieces), tuple(map(product, shapes))):
        # It was packed in this cluster, so the packed copy need never be made.
        return [Value(x).reshape(shape) for x, shape in zip(pieces, shapes, strict=True)]
    return [
        narrow(flat, 0, start, product(shape)).reshape(shape)
        for start, shape in zip(starts, shapes, strict=True)
    ]


def directions_of(modes: Attributes) -> int:
    return 2 if modes["direction"] == "bidirectional" else 1


@dataclass(frozen=True)
class Weights:
    """Of one layer in one direction, with the gates joined. What it lacks has no elements."""

    kernel: Value
    recurrent: Value
    projection: Value
    bias: Value
    recurrent_bias: Value


@dataclass(frozen=True)
class Network:
    cell: Cell
    layers: Size
    directions: int
    inputs: Size
    units: Size
    projected: int  # the width of h, or 0 if it is not projected
    skips_input: bool  # the first layer adds its input to each gate, and has no input matrices

    @staticmethod
    def of(layers: Size, units: Size, inputs: Size, modes: Attributes) -> Network:
        rnn_mode, input_mode = modes["rnn_mode"], modes["input_mode"]
        num_proj, directions = modes.get("num_proj", 0), directions_of(modes)
        require(layers >= 1, f"num_layers is {layers}, but must be positive")
        require(units >= 1, f"num_units is {units}, but must be positive")
        require(inputs >= 0, f"input_size is {inputs}, but must not be negative")
        require(num_proj >= 0, f"num_proj is {num_proj}, but must not be negative")
        require(not num_proj or rnn_mode == "lstm", f"num_proj needs lstm, not {rnn_mode}")
        skips = input_mode != "linear_input" and inputs == units
        require(skips or input_mode != "skip_input", "skip_input needs as many inputs as units")
        return Network(CELLS[rnn_mode], layers, directions, inputs, units, num_proj, skips)

    @property
    def outputs(self) -> Size:
        return self.projected or self.units

    def _matrices(self, layer: int) -> list[Shape]:
        first = 0 if self.skips_input else self.inputs
        rows, width = self.cell.gates * self.units, self.directions * self.outputs
        return [
            (rows, width if layer else first),
            (rows, self.outputs),
            (self.projected, self.units),
        ]

    @property
    def size(self) -> Size:
        first, later = (sum(map(product, self._matrices(layer))) for layer in (0, 1))
        biases = 2 * self.cell.gates * self.units
        return self.directions * (first + (self.layers - 1) * later + self.layers * biases)

    def _each_direction(self) -> list[list[Shape]]:
        return [self._matrices(k) for k in range(self.layers) for _ in range(self.directions)]

    def weights(self, params: Value) -> list[Weights]:
        matrices = [shape for shapes in self._each_direction() for shape in shapes]
        count = len(matrices) // 3
        biases = [(self.cell.gates * self.units,)] * (2 * count)
        pieces = unpacked(params, [*matrices, *biases], "params")
        return [
            Weights(*pieces[3 * k : 3 * k + 3], *pieces[3 * count + 2 * k :][:2])
            for k in range(count)
        ]

    def canonical_shapes(self, matrices: int, biases: int) -> list[Shape]:
        """One for each gate. The op must have as many matrices and biases as the network."""
        gates, count = self.cell.gates, self.layers * self.directions
        wanted = (count * (2 * gates + bool(self.projected)), count * 2 * gates)
        require(
            (matrices, biases) == wanted,
            f"there are {matrices} weights and {biases} biases, not {wanted[0]} and {wanted[1]}",
        )
        shapes: list[Shape] = []
        for kernel, recurrent, projection in self._each_direction():
            shapes += [(self.units, kernel[1])] * gates + [(self.units, recurrent[1])] * gates
            shapes += [projection] * bool(self.projected)
        return shapes + [(self.units,)] * biases


def params_of(weights: Sequence[Weights]) -> Value:
    matrices = [x for w in weights for x in (w.kernel, w.recurrent, w.projection)]
    return packed([*matrices, *(x for w in weights for x in (w.bias, w.recurrent_bias))])


@lowers("CudnnRNNParamsSize")
def params_size(layers: Static, units: Static, inputs: Static, *, S: DType, **modes: Any) -> Value:
    size = Network.of(single(layers), single(units), single(inputs), modes).size
    require(size <= extremes(S)[1], f"the size {size} does not fit {S}")
    return full([1], size, S)


@lowers("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2")
def to_canonical(
    layers: Static, units: Static, inputs: Static, params: Value, **modes: Any
) -> list[Value]:
    network = Network.of(single(layers), single(units), single(inputs), modes)
    both = modes.get("num_params", 0)
    counts = modes.get("num_params_weights", both), modes.get("num_params_biases", both)
    return unpacked(params, network.canonical_shapes(*counts), "params")


@lowers("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def from_canonical(
    layers: Static,
    units: Static,
    inputs: Static,
    weights: list[Value],
    biases: list[Value],
    **modes: Any,
) -> Value:
    network = Network.of(single(layers), single(units), single(inputs), modes)
    shapes = network.canonical_shapes(len(weights), len(biases))
    names = [f"weights[{k}]" for k in range(len(weights))]
    names += [f"biases[{k}]" for k in range(len(biases))]
    for name, x, shape in zip(names, [*weights, *biases], shapes, strict=True):
        require(x.size == product(shape), f"{name} is {x}, but must be {list(shape)}")
    return packed([*weights, *biases])
