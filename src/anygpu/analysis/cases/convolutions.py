"""ResNet-50's convolutions, forward and both gradients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from anygpu.analysis.cases.case import Case, Shapes, Values
from anygpu.ir.library import winograd
from anygpu.ir.library.convolution import Geometry


@dataclass(frozen=True)
class Convolution(Case):
    """Of square images with channels last, padded as TensorFlow's "SAME" does."""

    size: int
    channels: int
    filters: int
    window: int
    stride: int = 1
    gradient: Literal["input", "filter"] | None = None
    batch: int = 16

    @property
    def name(self) -> str:
        image = f"{self.size}x{self.size}x{self.channels}"
        name = f"conv {image} to {self.filters}, {self.window}x{self.window}/{self.stride}"
        return f"{name}, {self.gradient} gradient" if self.gradient else name

    @property
    def output_size(self) -> int:
        return -(-self.size // self.stride)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, self.size, self.size, self.channels)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return (self.window, self.window, self.channels, self.filters)

    @property
    def shapes(self) -> Shapes:
        output = (self.batch, self.output_size, self.output_size, self.filters)
        return [
            output if self.gradient == "input" else self.input_shape,
            output if self.gradient == "filter" else self.filter_shape,
        ]

    @property
    def flop(self) -> int:
        """As if it were computed directly."""
        return 2 * self.batch * (self.output_size * self.window) ** 2 * self.channels * self.filters

    def compute(self, inputs: Values) -> Values:
        before = max((self.output_size - 1) * self.stride + self.window - self.size, 0) // 2
        geometry = Geometry(
            (self.size,) * 2,
            (self.output_size,) * 2,
            (self.window,) * 2,
            (self.stride,) * 2,
            (1, 1),
            (before,) * 2,
        )
        a, b = inputs
        method = winograd.method_for(self.channels, self.filters, geometry, a.dtype)
        by_gradient = {
            None: method.convolve,
            "input": method.input_gradient,
            "filter": method.filter_gradient,
        }
        return [by_gradient[self.gradient](a, b, geometry)]

    def with_gradients(self) -> list[Convolution]:
        return [self, replace(self, gradient="input"), replace(self, gradient="filter")]


def _stage(size: int, width: int) -> list[Convolution]:
    return [
        Convolution(size, 4 * width, width, 1),
        Convolution(size, width, width, 3),
        Convolution(size, width, 4 * width, 1),
    ]


_FORWARD = (
    Convolution(224, 3, 64, 7, 2),
    *(case for stage in ((56, 64), (28, 128), (14, 256), (7, 512)) for case in _stage(*stage)),
    Convolution(56, 256, 512, 1, 2),
)
CASES = tuple(case for forward in _FORWARD for case in forward.with_gradients())
