"""LSTM and GRU layers, with gradients of the sum of all outputs.

Our side has its gradient written out, because it must run without TensorFlow.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.analysis.cases.case import Case, Shapes, Values
from anygpu.ir.compose import concat, full, item, matmul, narrow
from anygpu.ir.dtypes import Array
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value, apply

FEATURES = 64


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


def _split(x: Value, count: int) -> list[Value]:
    units = x.shape[1] // count
    return [narrow(x, 1, k * units, units) for k in range(count)]


def _lstm(given: Value, fed_back: Value, state: Values) -> tuple[Values, Values]:
    """The next state, and what the gradient needs."""
    i, f, g, o = _split(given + fed_back, 4)
    i, f, g, o = _sigmoid(i), _sigmoid(f), apply("tanh", g), _sigmoid(o)
    c = f * state[1] + i * g
    squashed = apply("tanh", c)
    return [o * squashed, c], [i, f, g, o, squashed, state[1]]


def _lstm_back(saved: Values, dh: Value, dc: Value) -> tuple[Value, Value, Values]:
    """The gradients of the two products, and the rest of that of the earlier state."""
    _, i, f, g, o, squashed, before = saved
    dc = dc + dh * o * (1 - squashed * squashed)
    gates = [dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)]
    dz = concat([*gates, dh * squashed * o * (1 - o)], 1)
    return dz, dz, [full(dh.shape, 0, dh.dtype), dc * f]


def _gru(given: Value, fed_back: Value, state: Values) -> tuple[Values, Values]:
    (xz, xr, xn), (hz, hr, hn) = _split(given, 3), _split(fed_back, 3)
    z, r = _sigmoid(xz + hz), _sigmoid(xr + hr)
    new = apply("tanh", xn + r * hn)
    return [z * state[0] + (1 - z) * new], [z, r, new, hn]


def _gru_back(saved: Values, dh: Value) -> tuple[Value, Value, Values]:
    before, z, r, new, hn = saved
    dn = dh * (1 - z) * (1 - new * new)
    dz, dr = dh * (before - new) * z * (1 - z), dn * hn * r * (1 - r)
    return concat([dz, dr, dn], 1), concat([dz, dr, dn * r], 1), [dh * z]


class _Cell(NamedTuple):
    gates: int
    states: int
    forward: Callable[[Value, Value, Values], tuple[Values, Values]]
    backward: Callable[..., tuple[Value, Value, Values]]


_CELLS = {"lstm": _Cell(4, 2, _lstm, _lstm_back), "gru": _Cell(3, 1, _gru, _gru_back)}


def _layer(cell: _Cell, backward: bool, x: Value, w: Value, u: Value) -> Values:
    length, batch, _ = x.shape
    zeros = [full([batch, u.shape[0]], 0, x.dtype)] * cell.states

    def forth(iteration: Size, state: list[Value]) -> tuple[Values, Values]:
        following, saved = cell.forward(matmul(item(x, iteration), w), matmul(state[0], u), state)
        return following, [following[0], state[0], *saved]

    _, (outputs, *stacks) = loop(length, zeros, forth)

    def back(iteration: Size, state: list[Value]) -> tuple[Values, Values]:
        (dw, du, dh, *rest), time = state, length - 1 - iteration
        saved = [item(stack, time) for stack in stacks]
        d_given, d_fed_back, (dh, *rest) = cell.backward(saved, dh + 1, *rest)
        dw += matmul(item(x, time).transpose([1, 0]), d_given)
        du += matmul(saved[0].transpose([1, 0]), d_fed_back)
        return [dw, du, dh + matmul(d_fed_back, u.transpose([1, 0])), *rest], []

    if not backward:
        return [outputs]
    totals = [full(weights.shape, 0, x.dtype) for weights in (w, u)]
    return [outputs, *loop(length, [*totals, *zeros], back)[0][:2]]


@dataclass(frozen=True)
class Recurrent(Case):
    """The inputs are the sequences, with time first, and the input and recurrent weights."""

    cell: str  # "lstm" or "gru"
    length: int
    batch: int
    units: int
    backward: bool

    @property
    def name(self) -> str:
        sizes = f"{self.length}x{self.batch}x{self.units}"
        return f"{self.cell} {sizes} forward" + " and backward" * self.backward

    @property
    def _columns(self) -> int:
        return _CELLS[self.cell].gates * self.units

    @property
    def shapes(self) -> Shapes:
        sequences = (self.length, self.batch, FEATURES)
        return [sequences, (FEATURES, self._columns), (self.units, self._columns)]

    @property
    def flop(self) -> int:
        depth = 2 * FEATURES + 3 * self.units if self.backward else FEATURES + self.units
        return 2 * self.length * self.batch * depth * self._columns

    def arrays(self) -> list[Array]:
        """A wide layer with the usual inputs would amplify rounding at each iteration."""
        *others, recurrent = super().arrays()
        return [*others, recurrent * (8 / self.units**0.5)]

    def compute(self, inputs: Values) -> Values:
        return _layer(_CELLS[self.cell], self.backward, *inputs)


CASES = tuple(
    Recurrent(cell, *sizes, backward)
    for cell in _CELLS
    for sizes in ((200, 1, 50), (100, 32, 64), (50, 64, 128))
    for backward in (False, True)
)
