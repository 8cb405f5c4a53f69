"""A small constant matrix applied along two axes of a tile, all in registers."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.ir.dtypes import DType
from anygpu.kernels.work import Apply, Constant, Element


def mixed(
    matrix: Sequence[Sequence[float]], tile: Sequence[Sequence[Element]]
) -> list[list[Element]]:
    """`matrix * tile * transpose(matrix)`"""
    columns = [_apply(matrix, line) for line in zip(*tile, strict=True)]
    return [_apply(matrix, line) for line in zip(*columns, strict=True)]


def _apply(matrix: Sequence[Sequence[float]], line: Sequence[Element]) -> list[Element]:
    """Rows or columns that differ only in their signs share their sums and differences."""
    known: dict[tuple[object, ...], Element] = {}

    def call(name: str, *operands: Element) -> Element:
        if (key := (name, *operands)) not in known:
            known[key] = Apply(line[0].dtype, operands, function=name)
        return known[key]

    def total(terms: Sequence[tuple[float, Element]]) -> Element:
        (weight, x), *rest = sorted(terms, key=lambda term: term[0] != 1)
        if (key := tuple(terms)) not in known:
            result = x if weight == 1 else call("multiply", x, _number(weight, x.dtype))
            for weight, x in rest:
                if abs(weight) == 1:
                    result = call("add" if weight > 0 else "subtract", result, x)
                else:
                    result = call("mad", x, _number(weight, x.dtype), result)
            known[key] = result
        return known[key]

    def row(weights: Sequence[float]) -> Element:
        twin = next(
            (x for x in matrix if x != weights and list(map(abs, x)) == list(map(abs, weights))),
            None,
        )
        terms = [(w, x) for w, x in zip(weights, line, strict=True) if w]
        if twin is not None:
            first = weights if list(weights) > list(twin) else twin
            shared = [(a, x) for a, b, x in zip(weights, twin, line, strict=True) if a and a == b]
            opposed = [
                (c, x) for a, b, c, x in zip(weights, twin, first, line, strict=True) if a != b
            ]
            if shared:
                return call(
                    "add" if weights == first else "subtract", total(shared), total(opposed)
                )
        paired: list[tuple[float, Element]] = []
        while terms:
            weight, x = terms.pop(0)
            if terms and abs(terms[0][0]) == abs(weight):
                other, y = terms.pop(0)
                x = call("add" if other == weight else "subtract", x, y)
            paired.append((weight, x))
        return total(paired)

    return list(map(row, matrix))


def _number(value: float, dtype: DType) -> Element:
    return Constant(dtype, number=value)
