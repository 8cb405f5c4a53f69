"""Rounding floats to a grid of levels, for training that is aware of quantisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from anygpu.ir.compose import full, maximum, minimum, where
from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.registry import Attributes, lowers, require


def _nearest(x: Value) -> Value:
    return apply("floor", x + 0.5)


@dataclass(frozen=True)
class _Grid:
    """Its ends are moved so that 0 is a level. The range from 0 to 0 means that none is known."""

    low: Value
    high: Value
    step: Value
    density: Value
    is_unset: Value

    @staticmethod
    def of(low: Value, high: Value, attributes: Attributes) -> _Grid:
        require(2 <= attributes["num_bits"] <= 16, "there must be 2 to 16 bits")
        first, last = int(attributes["narrow_range"]), 2 ** attributes["num_bits"] - 1
        step, density = (high - low) / (last - first), (last - first) / (high - low)
        zero = _nearest(minimum(maximum(first - low / step, first), last))
        is_unset = low.equal(0) & high.equal(0)
        return _Grid((first - zero) * step, (last - zero) * step, step, density, is_unset)

    @staticmethod
    def stated(attributes: Attributes) -> _Grid:
        require(attributes["min"] < attributes["max"], "the range is empty")
        low, high = (full([], attributes[end], FLOAT32) for end in ("min", "max"))
        return _Grid.of(low, high, attributes)

    def rounded(self, x: Value) -> Value:
        above = maximum(minimum(x, self.high), self.low) - self.low
        level = _nearest(above * self.density - _nearest(-self.low * self.density))
        return where(self.is_unset, 0, level * self.step)

    def gradients(self, dy: Value, x: Value) -> list[Value]:
        require_one_shape(dy, x)
        inside = self.is_unset | ((x >= self.low) & (x <= self.high))
        over = list(range(x.rank - self.low.rank))
        ends = ((dy * past.cast(FLOAT32)).sum(over) for past in (x < self.low, x > self.high))
        return [dy * inside.cast(FLOAT32), *ends]


@lowers("FakeQuantWithMinMaxArgs")
def fixed_range(x: Value, **attributes: Any) -> Value:
    return _Grid.stated(attributes).rounded(x)


@lowers("FakeQuantWithMinMaxArgsGradient")
def fixed_range_gradient(dy: Value, x: Value, **attributes: Any) -> Value:
    return _Grid.stated(attributes).gradients(dy, x)[0]


def _lower_learned(op: str, rank: int) -> None:
    def grid(x: Value, low: Value, high: Value, attributes: Attributes) -> _Grid:
        fits = x.rank >= rank and low.shape == high.shape == x.shape[x.rank - rank :]
        require(fits, f"{low} and {high} are not a range for {x}")
        return _Grid.of(low, high, attributes)

    @lowers(op)
    def forward(x: Value, low: Value, high: Value, **attributes: Any) -> Value:
        return grid(x, low, high, attributes).rounded(x)

    @lowers(f"{op}Gradient")
    def gradient(dy: Value, x: Value, low: Value, high: Value, **attributes: Any) -> list[Value]:
        return grid(x, low, high, attributes).gradients(dy, x)


_lower_learned("FakeQuantWithMinMaxVars", 0)
_lower_learned("FakeQuantWithMinMaxVarsPerChannel", 1)
