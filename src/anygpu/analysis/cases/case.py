"""A computation in our primitives. Its fields tell another library how to do the same."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from anygpu.ir import compose
from anygpu.ir.dtypes import FLOAT32, Array, DType
from anygpu.ir.graph import Graph
from anygpu.ir.value import Value

Shapes: TypeAlias = Sequence[tuple[int, ...]]
Values: TypeAlias = Sequence[Value]


class Case(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """Of the inputs."""

    @property
    def flop(self) -> int:
        """0 where arithmetic is not the point."""
        return 0

    @abstractmethod
    def compute(self, inputs: Values) -> Values: ...

    def graph(self, dtype: DType = FLOAT32) -> Graph:
        inputs = [compose.parameter(f"x{k}", shape, dtype) for k, shape in enumerate(self.shapes)]
        return Graph(tuple(x.node for x in inputs), tuple(x.node for x in self.compute(inputs)))

    def arrays(self) -> list[Array]:
        """The same float32 inputs each time."""
        random = np.random.default_rng(0)
        return [random.standard_normal(shape, np.float32) / 8 for shape in self.shapes]
