"""Matrix products and Einstein sums."""

from __future__ import annotations

import re

from anygpu.ir.compose import matmul
from anygpu.ir.dtypes import ALL, DType
from anygpu.ir.symbolic.sizes import Size, product
from anygpu.ir.value import Value, broadcast_shapes
from anygpu.tensorflow.lowerings.arguments import of_rank
from anygpu.tensorflow.lowerings.registry import lowers, require

Labels = list[str]
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def transposed(x: Value, flag: bool = True) -> Value:
    return x.transpose([*range(x.rank - 2), x.axis(-1), x.axis(-2)]) if flag else x


@lowers("MatMul")
def matrix_product(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return matmul(transposed(of_rank(a, 2), transpose_a), transposed(of_rank(b, 2), transpose_b))


@lowers("BatchMatMulV2")
def broadcast_product(a: Value, b: Value, *, adj_x: bool, adj_y: bool) -> Value:
    return matmul(transposed(a, adj_x), transposed(b, adj_y))


@lowers("BatchMatMulV3")
def mixed_product(a: Value, b: Value, *, adj_x: bool, adj_y: bool, Tout: DType) -> Value:
    if Tout in ALL:  # a complex product comes here in real parts
        a, b = a.cast(Tout), b.cast(Tout)
    return broadcast_product(a, b, adj_x=adj_x, adj_y=adj_y)


@lowers("SparseMatMul")
def product_with_zeros(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return matrix_product(
        a.widened(), b.widened(), transpose_a=transpose_a, transpose_b=transpose_b
    )


@lowers("Cross")
def cross(a: Value, b: Value) -> Value:
    require(a.shape == b.shape and a.shape[-1:] == (3,), f"{a} and {b} are not vectors in space")

    def turned(x: Value, by: int) -> Value:
        return x.widened().view(x.shape, lambda *at: [*at[:-1], (at[-1] + by) % 3])

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@lowers("BatchMatMul")
def batch_product(a: Value, b: Value, *, adj_x: bool, adj_y: bool) -> Value:
    require(a.shape[:-2] == b.shape[:-2], f"{a} and {b} must have one batch shape")
    return broadcast_product(a, b, adj_x=adj_x, adj_y=adj_y)


def _covered(term: str, x: Value) -> tuple[Size, ...]:
    """The sizes that a term's ellipsis stands for."""
    before, ellipsis, after = term.partition("...")
    spare = x.rank - len(before) - len(after)
    require(spare >= 0 if ellipsis else spare == 0, f"'{term}' does not label {x}")
    return x.shape[len(before) : len(before) + spare]


def _labels(term: str, covered: int) -> Labels:
    """An ellipsis becomes numbers, counted from its end because that is how it broadcasts."""
    before, ellipsis, after = term.partition("...")
    require(ellipsis or not covered, f"'{term}' needs an ellipsis")
    return [*before, *map(str, reversed(range(covered))), *after]


def _arranged(x: Value, labels: Labels, order: Labels, sizes: dict[str, Size]) -> Value:
    """`x` with one axis for each label in `order`, and summed over its other labels."""
    every = list(dict.fromkeys(order + labels))
    spread = x.broadcast([sizes[label] for label in labels])
    view = spread.view([sizes[k] for k in every], lambda *at: [at[every.index(k)] for k in labels])
    return view.sum(range(len(order), len(every)))


@lowers("Einsum")
def einsum(inputs: list[Value], *, equation: str) -> Value:
    require(re.fullmatch(f"{_TERM}(,{_TERM})?->{_TERM}", equation), f"cannot read '{equation}'")
    *terms, result = re.split(",|->", equation)
    require(len(terms) == len(inputs), f"'{equation}' does not have {len(inputs)} inputs")
    covered = [_covered(term, x) for term, x in zip(terms, inputs, strict=True)]
    stack = broadcast_shapes(*covered)
    sizes = dict(zip(_labels("...", len(stack)), stack, strict=True))
    labels = [_labels(term, len(shape)) for term, shape in zip(terms, covered, strict=True)]
    for x, names in zip(inputs, labels, strict=True):
        for name, size in zip(names, x.shape, strict=True):
            require(name.isdigit() or sizes.setdefault(name, size) == size, f"{name} has two sizes")
    wanted = _labels(result, len(stack))
    require(len(sizes.keys() & wanted) == len(wanted), f"'{result}' has a new or repeated label")
    if len(inputs) == 1:
        return _arranged(inputs[0], labels[0], wanted, sizes)

    left, right = labels
    batch = [k for k in wanted if k in left and k in right]
    rows, columns = [k for k in wanted if k not in right], [k for k in wanted if k not in left]
    inner = [k for k in dict.fromkeys(left) if k in right and k not in wanted]

    def matrices(x: Value, names: Labels, first: Labels, second: Labels) -> Value:
        shape = [product(sizes[k] for k in group) for group in (batch, first, second)]
        return _arranged(x, names, batch + first + second, sizes).reshape(shape)

    a, b = matrices(inputs[0], left, rows, inner), matrices(inputs[1], right, inner, columns)
    order = batch + rows + columns
    return _arranged(matmul(a, b).reshape([sizes[k] for k in order]), order, wanted, sizes)
