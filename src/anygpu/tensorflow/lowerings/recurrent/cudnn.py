"""The CudnnRNN ops and their gradients: stacks of layers, in one direction or both.

The reserve space holds, for each layer: its dropout mask and its input (except for the first),
then each direction's history.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.ir.compose import concat, full, item, where
from anygpu.ir.dtypes import INT32
from anygpu.ir.symbolic.sizes import Shape
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import require_shape
from anygpu.tensorflow.lowerings.arrays.rearranging import equal_parts, pack
from anygpu.tensorflow.lowerings.arrays.sequences import Mask
from anygpu.tensorflow.lowerings.math.random import uniform_from
from anygpu.tensorflow.lowerings.recurrent.cudnn_cells import Values
from anygpu.tensorflow.lowerings.recurrent.cudnn_params import (
    Network,
    Weights,
    directions_of,
    packed,
    params_of,
    unpacked,
)
from anygpu.tensorflow.lowerings.recurrent.cudnn_sweeps import Sweep, history_shapes
from anygpu.tensorflow.lowerings.registry import Attributes, Generator, Ignored, lowers, require


@dataclass(frozen=True)
class _Stack:
    """One call, with its tensors time-major and 16-bit floats widened."""

    network: Network
    layers: list[list[Sweep]]
    inputs: Value
    first: Values  # h, and an LSTM's c: [layers * directions, batch, width]
    dropout: float

    def dropped(self, x: Value, keep: Value) -> Value:
        return where(keep, x * (1 / (1 - self.dropout) if self.dropout < 1 else 0), 0)

    @property
    def output_shape(self) -> Shape:
        return (*self.inputs.shape[:2], self.network.directions * self.network.outputs)

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in self.inputs.shape[:2])


def _swapped(x: Value, time_major: bool) -> Value:
    return x if time_major else x.transpose([1, 0, 2])


def _stack(
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    lengths: Value,
    dropout: float,
    time_major: bool,
    modes: Attributes,
) -> _Stack:
    named = {"input": x, "input_h": h, **({"input_c": c} if modes["rnn_mode"] == "lstm" else {})}
    for name, tensor in named.items():
        require(tensor.rank == 3, f"{name} is {tensor}, but must have rank 3")
    require(0 <= dropout <= 1, f"dropout is {dropout}, but must be from 0 to 1")
    inputs, *first = (_swapped(tensor.widened(), time_major) for tensor in named.values())
    (steps, batch, width), count = inputs.shape, int(first[0].shape[0])
    directions = directions_of(modes)
    require(count and count % directions == 0, f"input_h is {h}, which is not whole layers")
    units = (c if modes.get("num_proj") and len(first) == 2 else h).shape[2]
    network = Network.of(count // directions, units, width, modes)
    leading = (count, batch) if time_major else (batch, count)
    require_shape("input_h", h, (*leading, network.outputs))
    if len(first) == 2:
        require_shape("input_c", c, (*leading, units))
    require_shape("sequence_lengths", lengths, (batch,))
    mask = Mask.of(lengths, steps, batch, "sequence_lengths")
    sweeps = [
        Sweep(network, weights, mask, k % directions == 1, network.skips_input and k < directions)
        for k, weights in enumerate(network.weights(params.widened()))
    ]
    layers = [sweeps[k : k + directions] for k in range(0, count, directions)]
    return _Stack(network, layers, inputs, first, dropout)


def _states(each_sweep: Sequence[Values]) -> Values:
    return [pack(list(states), axis=0) for states in zip(*each_sweep, strict=True)]


def _forward(stack: _Stack, generator: Generator | None) -> tuple[Value, Values, Values]:
    """The output, the last states, and the pieces of the reserve space."""
    x, dtype = stack.inputs, stack.inputs.dtype
    if stack.is_empty:
        return full(stack.output_shape, 0, dtype), stack.first, []
    later = len(stack.layers) - 1
    noise = uniform_from(generator, [later, *stack.output_shape]) if generator else None
    lasts: list[Values] = []
    reserve: Values = []
    for number, layer in enumerate(stack.layers):
        if number and noise is not None:
            keep = item(noise, number - 1) >= stack.dropout
            reserve.append(keep.cast(dtype))
            x = stack.dropped(x, keep)
        reserve += [x] if number else []
        outputs = []
        for sweep in layer:
            output, last, history = sweep.forward(x, [item(s, len(lasts)) for s in stack.first])
            outputs.append(output)
            lasts.append(last)
            reserve += history
        x = concat(outputs, 2)
    return x, _states(lasts), reserve


def _reserved(stack: _Stack, reserve: Value) -> list[tuple[Values, list[Values]]]:
    """For each layer: its mask and input, as far as it has them, and each direction's history."""
    history = history_shapes(stack.network, *stack.inputs.shape[:2])
    between = [stack.output_shape] * (2 if stack.dropout else 1)
    layer = history * stack.network.directions
    shapes = layer + (between + layer) * (len(stack.layers) - 1)
    pieces = iter(unpacked(reserve.widened(), shapes, "reserve_space"))

    def following(count: int) -> Values:
        return list(itertools.islice(pieces, count))

    return [
        (following(len(between) if number else 0), [following(len(history)) for _ in sweeps])
        for number, sweeps in enumerate(stack.layers)
    ]


def _backward(
    stack: _Stack, reserve: Value, dy: Value, d_last: Values
) -> tuple[Value, Values, Value]:
    """The gradients of the input, the first states and the parameters."""
    if stack.is_empty:
        return (
            full(stack.inputs.shape, 0, dy.dtype),
            d_last,
            full([stack.network.size], 0, dy.dtype),
        )
    directions = stack.network.directions
    d_first: dict[int, Values] = {}
    d_weights: dict[int, Weights] = {}
    for number, (between, histories) in reversed(list(enumerate(_reserved(stack, reserve)))):
        x, shares = between[-1] if number else stack.inputs, []
        sweeps = zip(stack.layers[number], histories, equal_parts(dy, 2, directions), strict=True)
        for k, (sweep, history, d_output) in enumerate(sweeps, number * directions):
            d_state = [item(s, k) for s in d_last]
            dx, d_first[k], d_weights[k] = sweep.backward(x, history, d_output, d_state)
            shares.append(dx)
        dy = sum(shares[1:], shares[0])
        if number and stack.dropout:
            dy = stack.dropped(dy, between[0] > 0)
    order = sorted(d_first)
    return dy, _states([d_first[k] for k in order]), params_of([d_weights[k] for k in order])


def _drops(attributes: Attributes) -> bool:
    return bool(attributes["is_training"] and attributes["dropout"] > 0)


def _whole_rows(x: Value) -> Value:
    require(x.rank == 3, f"input is {x}, but must have rank 3")
    return full([x.shape[1]], x.shape[0], INT32)


@lowers("CudnnRNNV3", draws=_drops)
def forward_v3(
    generator: Generator,
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    lengths: Value,
    *,
    dropout: float,
    is_training: bool,
    time_major: bool = True,
    **modes: Any,
) -> Values:
    stack = _stack(x, h, c, params, lengths, dropout, time_major, modes)
    output, last, reserve = _forward(stack, generator if is_training and dropout else None)
    results = [_swapped(tensor, time_major) for tensor in (output, *last)]
    results += [full([], 0, x.dtype)] if len(last) == 1 else []
    kept = packed(reserve) if is_training and reserve else full([0], 0, x.dtype)
    return [*results, kept, full([0], 0, np.dtype(np.int8))]


@lowers("CudnnRNNV2", draws=_drops)
def forward_v2(
    generator: Generator, x: Value, h: Value, c: Value, params: Value, **attributes: Any
) -> Values:
    return forward_v3(generator, x, h, c, params, _whole_rows(x), **attributes)


@lowers("CudnnRNN", draws=_drops)
def forward_v1(
    generator: Generator, x: Value, h: Value, c: Value, params: Value, **attributes: Any
) -> Values:
    return forward_v2(generator, x, h, c, params, **attributes)[:4]


@lowers("CudnnRNNBackpropV3")
def backward_v3(
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    lengths: Value,
    output: Ignored,
    output_h: Ignored,
    output_c: Ignored,
    dy: Value,
    dh: Value,
    dc: Value,
    reserve: Value,
    host_reserved: Ignored = None,
    *,
    dropout: float,
    time_major: bool = True,
    **modes: Any,
) -> Values:
    stack = _stack(x, h, c, params, lengths, dropout, time_major, modes)
    require_shape("output_backprop", dy, (*x.shape[:2], stack.output_shape[2]))
    require_shape("output_h_backprop", dh, h.shape)
    has_c = len(stack.first) == 2
    if has_c:
        require_shape("output_c_backprop", dc, c.shape)
    dy, *d_last = (_swapped(d.widened(), time_major) for d in (dy, dh, *[dc] * has_c))
    dx, d_first, d_params = _backward(stack, reserve, dy, d_last)
    results = [_swapped(d, time_major) for d in (dx, *d_first)]
    results += [] if has_c else [full(c.shape, 0, c.dtype)]
    return [*results, d_params.reshape(params.shape)]


@lowers("CudnnRNNBackpropV2")
def backward_v2(
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    output: Ignored,
    output_h: Ignored,
    output_c: Ignored,
    dy: Value,
    dh: Value,
    dc: Value,
    reserve: Value,
    host_reserved: Ignored,
    **attributes: Any,
) -> Values:
    forward = (x, h, c, params, _whole_rows(x), output, output_h, output_c)
    return backward_v3(*forward, dy, dh, dc, reserve, **attributes)


@lowers("CudnnRNNBackprop")
def backward_v1(
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    output: Ignored,
    output_h: Ignored,
    output_c: Ignored,
    dy: Value,
    dh: Value,
    dc: Value,
    reserve: Value,
    **attributes: Any,
) -> Values:
    forward = (x, h, c, params, _whole_rows(x), output, output_h, output_c)
    return backward_v3(*forward, dy, dh, dc, reserve, **attributes)
