"""The cell family: a product in a loop, with the arithmetic of the gates as its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.ir.symbolic.sizes import Axis
from anygpu.kernels.work import Contraction


@dataclass(frozen=True)
class Cell:
    """The product's columns are gates, each with a column for every `unit`.

    Its stores run for each (m, unit), and `Total.index` names a gate. `b` is the same in all
    iterations.
    """

    product: Contraction
    unit: Axis

    @property
    def units(self) -> int:
        return int(self.unit.extent)

    @property
    def gates(self) -> int:
        return int(self.product.n.extent) // self.units

    @property
    def weights(self) -> int:
        return int(self.product.n.extent * self.product.k.extent)
