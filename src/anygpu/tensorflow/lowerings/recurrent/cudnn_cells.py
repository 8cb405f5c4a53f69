"""One step of each of cuDNN's cells, forward and backward, on [batch, units] matrices.

`from_x` and `from_h` are the input's and the state's shares of the gates, side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from anygpu.ir.compose import concat, maximum, where
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arrays.rearranging import equal_parts
from anygpu.tensorflow.lowerings.networks.activations import sigmoid, tanh

Values: TypeAlias = list[Value]


@dataclass(frozen=True)
class Gradients:
    from_x: Value
    from_h: Value
    h: Value | None = None  # what reaches the old h other than through `from_h`
    c: Value | None = None


@dataclass(frozen=True)
class Cell:
    gates: int
    states: int
    kept: int  # how many matrices `activate` gives
    activate: Callable[[Value, Value], Values]  # of (from_x, from_h)
    advance: Callable[[Values, Values], Values]  # the new state, of (activations, old state)
    backward: Callable[[Values, Values, Values], Gradients]  # of those and the new state's gradient


def _lstm_activate(from_x: Value, from_h: Value) -> Values:
    i, f, g, o = equal_parts(from_x + from_h, 1, 4)
    return [sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)]


def _lstm_advance(activations: Values, state: Values) -> Values:
    i, f, g, o = activations
    c = f * state[1] + i * g
    return [o * tanh(c), c]


def _lstm_backward(activations: Values, state: Values, gradients: Values) -> Gradients:
    (i, f, g, o), (_, c), (dh, dc) = activations, state, gradients
    shown = tanh(f * c + i * g)
    dc = dc + dh * o * (1 - shown * shown)
    di, df, do = dc * g * i * (1 - i), dc * c * f * (1 - f), dh * shown * o * (1 - o)
    gates = concat([di, df, dc * i * (1 - g * g), do], 1)
    return Gradients(gates, gates, c=dc * f)


def _gru_activate(from_x: Value, from_h: Value) -> Values:
    (xr, xz, xn), (hr, hz, hn) = equal_parts(from_x, 1, 3), equal_parts(from_h, 1, 3)
    reset = sigmoid(xr + hr)
    return [reset, sigmoid(xz + hz), tanh(xn + reset * hn), hn]


def _gru_advance(activations: Values, state: Values) -> Values:
    _, z, n, _ = activations
    return [z * state[0] + (1 - z) * n]


def _gru_backward(activations: Values, state: Values, gradients: Values) -> Gradients:
    (r, z, n, hn), (h,), (dh,) = activations, state, gradients
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * (r * (1 - r)) * hn, dh * (h - n) * z * (1 - z)
    return Gradients(concat([dr, dz, dn], 1), concat([dr, dz, dn * r], 1), h=dh * z)


def _simple(activation: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> Cell:
    def backward(activations: Values, _: Values, gradients: Values) -> Gradients:
        gate = slope(activations[0], gradients[0])
        return Gradients(gate, gate)

    return Cell(1, 1, 1, lambda x, h: [activation(x + h)], lambda new, _: list(new), backward)


CELLS = {
    "lstm": Cell(4, 2, 4, _lstm_activate, _lstm_advance, _lstm_backward),
    "gru": Cell(3, 1, 4, _gru_activate, _gru_advance, _gru_backward),
    "rnn_tanh": _simple(tanh, lambda y, dy: dy * (1 - y * y)),
    "rnn_relu": _simple(lambda x: maximum(x, 0), lambda y, dy: where(y > 0, dy, 0)),
}
