"""What a program may expect of its sizes, for choices that affect only speed.

A single op's program is *general*: it is for any sizes, and not for its first. When some sizes
prove hot, the same graph is compiled again to *favour* those. Both must give the same bits. So they
have one example, which `hint` gives, and only a choice that keeps the order of sums may ask
`expected` or `assumes`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from anygpu.ir.symbolic.sizes import Guard, Scope, Size, Symbol, fold, hint, leaves

_MIDDLING = 64  # what a general program expects of any size


def _symbols(size: Size) -> list[Symbol]:
    return [atom for atom in leaves(size) if isinstance(atom, Symbol)]


def _general_scope(size: Size) -> Scope | None:
    return next((x.scope for x in _symbols(size) if x.scope.is_general), None)


def is_general(size: Size) -> bool:
    return _general_scope(size) is not None


def changes_between_calls(size: Size) -> bool:
    return any(x.scope.sizes_change for x in _symbols(size))


def wanders(size: Size) -> bool:
    """Whether the example says little about later calls."""
    return any(x.scope.sizes_change and x.key not in x.scope.steady for x in _symbols(size))


def usual(size: Size) -> int | None:
    """The value of a fixed size, or of a steady one in all calls but a few."""
    return hint(size) if all(x.key in x.scope.steady for x in _symbols(size)) else None


def expected(size: Size) -> int:
    if (scope := _general_scope(size)) is None:
        return hint(size)
    return int(fold(size, lambda x: scope.favoured[x.key])) if scope.favoured else _MIDDLING


def assumes(difference: Size, compare: Callable[[Size, int], bool] = operator.ge) -> bool:
    """`compare(difference, 0)`, guarded. A general program assumes nothing."""
    if (scope := _general_scope(difference)) is None:
        return compare(difference, 0)
    if not scope.favoured:
        return False
    answer = compare(expected(difference), 0)
    scope.guards[f"favours {difference} {compare.__name__} 0"] = Guard(difference, compare, answer)
    return answer
