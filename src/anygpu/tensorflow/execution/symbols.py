"""Which of a call's integers are symbols, and which of those are the same one."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from anygpu.ir.symbolic.sizes import Scope, Size, Symbol, terms_of

# By position among the integers. Equal labels share a symbol, and the other integers are fixed.
Labels: TypeAlias = Mapping[int, Hashable]


def sizes_for(integers: Sequence[int], labels: Labels, scope: Scope) -> list[Size]:
    """0 and 1 change what ops do, so they are fixed."""
    symbols: dict[Hashable, Size] = {}
    sizes: list[Size] = list(integers)
    for k in sorted(labels):
        if integers[k] > 1:
            if labels[k] not in symbols:
                symbols[labels[k]] = scope.symbol(integers[k])
            sizes[k] = symbols[labels[k]]
    return sizes


def tied(sizes: Sequence[Size], scope: Scope) -> Labels | None:
    """Labels for what the guards demand anyway: that a symbol has one value, or that two are equal.
    Such sizes simplify. None if there is no such demand."""
    names: dict[str, str | None] = {x.key: x.key for x in scope.symbols}
    for guard in scope.guards.values():
        if guard.compare is not operator.eq or not guard.answer:
            continue
        if demand := _demand(guard.difference):
            own = [names[key] for key in demand]
            joined = own[0] if len(own) == 2 and all(own) else None
            names = {key: joined if name in own else name for key, name in names.items()}
    if all(name == key for key, name in names.items()):
        return None
    return {k: name for k, size in enumerate(sizes) if (name := names.get(str(size)))}


def _demand(zero: Size) -> list[str]:
    """The symbol that has one value if this is 0, or the two that are equal."""
    terms = terms_of(zero)
    symbols = [x[0].key for x in terms if len(x) == 1 and isinstance(x[0], Symbol)]
    is_fixed = len(symbols) == 1 and len(terms) == 1 + (() in terms)
    are_equal = len(symbols) == len(terms) == 2 and sum(terms.values()) == 0
    return symbols if is_fixed or are_equal else []
