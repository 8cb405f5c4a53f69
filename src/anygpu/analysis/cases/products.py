"""Matrix products: square, ragged, thin and transposed."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.analysis.cases.case import Case, Shapes, Values
from anygpu.ir import compose


@dataclass(frozen=True)
class Product(Case):
    m: int
    k: int
    n: int
    transposed: str = ""  # holds "a" or "b" for an operand that is stored so

    @property
    def name(self) -> str:
        sizes = f"matmul {self.m}x{self.k}x{self.n}"
        return f"{sizes} {self.transposed} transposed" if self.transposed else sizes

    @property
    def shapes(self) -> Shapes:
        operands = {"a": (self.m, self.k), "b": (self.k, self.n)}
        return [x[::-1] if name in self.transposed else x for name, x in operands.items()]

    @property
    def flop(self) -> int:
        return 2 * self.m * self.k * self.n

    def compute(self, inputs: Values) -> Values:
        named = zip("ab", inputs, strict=True)
        a, b = (x.transpose([1, 0]) if name in self.transposed else x for name, x in named)
        return [compose.matmul(a, b)]


CASES = (
    Product(4096, 4096, 4096),
    Product(1024, 4096, 4096),
    Product(1024, 4096, 4096, "b"),
    Product(4096, 1024, 4096, "a"),
    Product(2048, 2048, 2048),
    Product(1024, 1024, 1024),
    Product(1023, 1025, 1027),
    Product(256, 256, 256),
    Product(64, 64, 64),
    Product(37, 129, 53),
    Product(1, 4096, 4096),
    Product(4096, 4096, 1),
    Product(8, 2048, 2048),
    Product(1024, 4096, 10),
    Product(4096, 16, 4096),
    Product(64, 16384, 64, "a"),
)
