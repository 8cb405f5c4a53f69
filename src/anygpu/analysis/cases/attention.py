"""Causal attention, with its gradients written out as TensorFlow writes them."""

from __future__ import annotations

from dataclasses import dataclass

from anygpu.analysis.cases.case import Case, Shapes, Values
from anygpu.ir.compose import exp, iota, matmul, where
from anygpu.ir.value import Value


def _transposed(x: Value) -> Value:
    return x.transpose([0, 2, 1])


@dataclass(frozen=True)
class Attention(Case):
    """The inputs are the queries, keys and values, and for `backward` the output's gradient."""

    heads: int  # of the whole batch
    length: int
    depth: int
    backward: bool

    @property
    def name(self) -> str:
        sizes = f"{self.heads}x{self.length}x{self.depth}"
        return f"attention {sizes} forward" + " and backward" * self.backward

    @property
    def shapes(self) -> Shapes:
        return [(self.heads, self.length, self.depth)] * (4 if self.backward else 3)

    @property
    def flop(self) -> int:
        """As if the masked half were computed too."""
        return (12 if self.backward else 4) * self.heads * self.length**2 * self.depth

    def compute(self, inputs: Values) -> Values:
        (queries, keys, values), scale = inputs[:3], self.depth**-0.5
        square = [self.length, self.length]
        scores = matmul(queries, _transposed(keys)).widened() * scale
        scores = where(iota(square, 1) <= iota(square, 0), scores, -1e9)
        powers = exp(scores - scores.max(2, keepdims=True))
        weights = (powers / powers.sum(2, keepdims=True)).cast(values.dtype)
        output = matmul(weights, values)
        if not self.backward:
            return [output]
        d_output, wide = inputs[3], weights.widened()
        d_weights = matmul(d_output, _transposed(values)).widened()
        d_scores = wide * (d_weights - (d_weights * wide).sum(2, keepdims=True))
        d_scores = (d_scores * scale).cast(values.dtype)
        return [
            output,
            matmul(d_scores, keys),
            matmul(_transposed(d_scores), queries),
            matmul(_transposed(weights), d_output),
        ]


CASES = tuple(
    Attention(*sizes, backward)
    for sizes in ((64, 128, 64), (32, 1024, 64))
    for backward in (False, True)
)
