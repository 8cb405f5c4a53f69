"""The families whose speed is that of memory."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.analysis.cases.case import Case, Shapes, Values
from anygpu.ir import compose
from anygpu.ir.dtypes import INT32


@dataclass(frozen=True)
class AddRelu(Case):
    side: int

    @property
    def name(self) -> str:
        return f"map add and relu of {self.side}x{self.side}"

    @property
    def shapes(self) -> Shapes:
        return [(self.side, self.side)] * 2

    def compute(self, inputs: Values) -> Values:
        return [compose.maximum(inputs[0] + inputs[1], 0)]


@dataclass(frozen=True)
class Transpose(Case):
    side: int

    @property
    def name(self) -> str:
        return f"map transpose of {self.side}x{self.side}"

    @property
    def shapes(self) -> Shapes:
        return [(self.side, self.side)]

    def compute(self, inputs: Values) -> Values:
        return [inputs[0].transpose([1, 0])]


@dataclass(frozen=True)
class Sum(Case):
    rows: int
    columns: int
    axis: int

    @property
    def name(self) -> str:
        return f"reduce {'rows' if self.axis else 'columns'} of {self.rows}x{self.columns}"

    @property
    def shapes(self) -> Shapes:
        return [(self.rows, self.columns)]

    def compute(self, inputs: Values) -> Values:
        return [inputs[0].sum(self.axis)]


@dataclass(frozen=True)
class Scatter(Case):
    """Adds each row to row `abs(key) * KEY_SCALE` of a table of zeros."""

    KEY_SCALE = 2048
    TABLE_ROWS = 2000

    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"scatter {self.rows} rows of {self.columns}"

    @property
    def shapes(self) -> Shapes:
        return [(self.rows,), (self.rows, self.columns)]

    def compute(self, inputs: Values) -> Values:
        keys, rows = inputs
        table = compose.full((self.TABLE_ROWS, self.columns), 0, rows.dtype)
        return [compose.scatter(table, (abs(keys) * self.KEY_SCALE).cast(INT32), rows, "add")]


CASES = (
    AddRelu(4096),
    Transpose(4096),
    Sum(4096, 4096, axis=1),
    Sum(262144, 64, axis=0),
    Scatter(32768, 256),
)
