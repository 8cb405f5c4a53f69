"""Sizes and scalars as plain JSON values, and back."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Call,
    Expr,
    Flag,
    Iteration,
    Scope,
    Size,
    Symbol,
    fold,
)

TYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_CALLS = {"//": 2, "%": 2, "min": 2, "max": 2, "extent": 1}  # and their operands


class SizeWriter:
    def __init__(self, scope: Scope) -> None:
        self.sizes: list[Any] = []  # each expression once, after those that it is made of
        self._numbers: dict[str, int] = {}
        self._scope = scope

    def value(self, x: Any) -> Any:
        if isinstance(x, np.generic):
            return {"scalar": [x.dtype.name, x.tobytes().hex()]}
        if isinstance(x, (tuple, list)):
            return list(map(self.value, x))
        if isinstance(x, Expr):
            if x.key not in self._numbers:
                terms = [[c, *map(self.atom, monomial)] for monomial, c in x.terms.items()]
                self._numbers[x.key] = len(self.sizes)
                self.sizes.append(terms)
            return {"size": self._numbers[x.key]}
        if x is None or isinstance(x, (bool, int, float, str)):
            return x
        raise Invalid(f"a {type(x).__name__} cannot be saved")

    def atom(self, atom: Atom) -> list[Any]:
        if isinstance(atom, Symbol):
            return ["symbol", self._scope.symbols.index(atom)]
        if isinstance(atom, Axis):
            kind = "turn" if isinstance(atom, Iteration) else "axis"
            return [kind, atom.name, self.value(atom.extent)]
        if isinstance(atom, Flag):
            return ["flag", atom.number, atom.example]
        assert isinstance(atom, Call)
        return [atom.function, *map(self.value, atom.operands)]


class SizeReader:
    def __init__(self, scope: Scope, sizes: Any, with_symbols: bool = True) -> None:
        self._scope, self._sizes = scope, list[Size]()
        examples: dict[Atom, Size] = {} if with_symbols else {x: x.example for x in scope.symbols}
        for terms in sizes:
            size = Expr({tuple(map(self.atom, x)): whole(c) for c, *x in terms})
            self._sizes.append(size if with_symbols else _simplified(size, examples))

    def size(self, x: Any) -> Any:
        return self._sizes[x["size"]] if _is_size(x) else whole(x)

    def element(self, x: Any) -> float | Expr:
        return self._sizes[x["size"]] if _is_size(x) else number(x)

    def atom(self, data: Any) -> Any:
        kind, *rest = data
        if kind == "symbol":
            return self._scope.symbols[rest[0]]
        if kind in ("axis", "turn"):
            return (Axis if kind == "axis" else Iteration)(word(rest[0]), self.size(rest[1]))
        if kind == "flag":
            return Flag(whole(rest[0]), bool(rest[1]))
        if len(rest) != _CALLS[kind]:
            raise Invalid(f"{kind} has {len(rest)} operands")
        return Call(kind, *map(self.size, rest))


def _simplified(size: Size, examples: dict[Atom, Size]) -> Size:
    result: Size = fold(size, lambda atom: examples.get(atom, atom.expr()))
    return result


def _is_size(x: Any) -> bool:
    return isinstance(x, dict) and "size" in x


def scalar(x: Any) -> np.generic:
    dtype, text = x["scalar"]
    found: np.generic = np.frombuffer(bytes.fromhex(text), TYPES[dtype])[0]
    return found


def number(x: Any) -> float:
    """Python's or NumPy's."""
    x = scalar(x).item() if isinstance(x, dict) else x
    if not isinstance(x, (int, float)):
        raise Invalid(f"{x!r} is not a number")
    return x


def whole(x: Any) -> int:
    found = number(x) if isinstance(x, dict) else x
    if type(found) is not int:
        raise Invalid(f"{found!r} is not a whole number")
    return found


def word(text: str) -> str:
    if not re.fullmatch(r"\w*", text, re.ASCII):
        raise Invalid(f"{text!r} is not a plain word")
    return text
