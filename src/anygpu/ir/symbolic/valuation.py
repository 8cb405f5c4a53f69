"""The values of sizes for one choice of a scope's symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

from anygpu.ir.symbolic.sizes import Atom, Call, Expr, Flag, Guard, Size

_CALLS: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "extent": int,
}


class Valuation:
    """A plan repeats few expressions many times, so each is computed once."""

    def __init__(self, symbols: Sequence[int]) -> None:
        self._values = {f"s{k}": value for k, value in enumerate(symbols)}

    def __call__(self, size: Size) -> int:
        if not isinstance(size, Expr):
            return size
        values = self._values
        if (total := values.get(size.key)) is None:
            total = 0
            for monomial, term in size.terms.items():
                for atom in monomial:
                    term *= values[atom.key] if atom.key in values else self._call(atom)
                total += term
            values[size.key] = total
        return total

    def _call(self, atom: Atom) -> int:
        if isinstance(atom, Flag):
            return atom.example
        if not isinstance(atom, Call):
            raise LookupError(f"{atom.key} has no value")
        value = self._values[atom.key] = _CALLS[atom.function](*map(self, atom.operands))
        return value

    def satisfies(self, guards: Iterable[Guard]) -> bool:
        """In order, because an earlier guard may keep a later one from dividing by 0."""
        return all(x.compare(self(x.difference), 0) == x.answer for x in guards)
