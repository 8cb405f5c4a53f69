"""Symbolic integers, for tensor sizes and for the index arithmetic of views.

A size is an `int` or an `Expr`, a polynomial over atoms. Every `Symbol` has an example value.
Comparing sizes answers for the example and records the answer as a guard in the symbol's `Scope`,
so ordinary Python conditions work, and a program is reused exactly where its guards hold.
`same` and `hint` look at a size without recording anything.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar, cast

Size: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Memo: TypeAlias = dict[object, Any]
_R = TypeVar("_R")

# Stands for the memo of an expression without symbols, which belongs to no scope. It stays empty.
_SHARED = cast(Memo, MappingProxyType({}))
_MOST_REMEMBERED = 1 << 17
_LONGEST = 2000  # characters


class _Arguments(tuple[object, ...]):
    """Compares as the sizes' texts do: comparing the sizes themselves would record guards."""

    values: tuple[object, ...]


def remembered(function: Callable[..., _R]) -> Callable[..., _R]:
    """For a function of sizes and tuples of sizes that records no guard. A network repeats its
    shapes, and this arithmetic is most of the time that compiling takes."""

    @functools.lru_cache(_MOST_REMEMBERED // 4)
    def without_symbols(arguments: _Arguments) -> _R:
        return function(*arguments.values)

    @functools.wraps(function)
    def call(*arguments: Any) -> _R:
        memo: Memo | None = _SHARED
        key: list[object] = [function]
        for argument in arguments:
            for size in argument if type(argument) is tuple else (argument,):
                if type(size) is Expr:
                    memo, size = _narrower(memo, size.memo), size.key
                key.append(size)
            key.append(None)
        if memo is None:
            return function(*arguments)
        if memo is _SHARED:
            keyed = _Arguments(key)
            keyed.values = arguments
            return without_symbols(keyed)
        if (found := memo.get(whole := tuple(key))) is None:
            if len(memo) > _MOST_REMEMBERED:
                memo.clear()
            found = memo[whole] = function(*arguments)
        return cast(_R, found)

    return call


def _narrower(a: Memo | None, b: Memo | None) -> Memo | None:
    return a if b is _SHARED or a is b else b if a is _SHARED else None


@dataclass(frozen=True, eq=False)
class Guard:
    """A program is right only where `compare(difference, 0)` gives this answer."""

    difference: Size
    compare: Callable[[int, int], bool]
    answer: bool


class Scope:
    """The symbols of one program, and what compiling it assumed about them."""

    def __init__(self, sizes_change: bool = False) -> None:
        self.sizes_change = sizes_change  # whether they have been seen to, from call to call
        self.steady: set[str] = set()  # the symbols that will mostly keep their examples' values
        self.is_general = False  # see `expected`
        self.favoured: Mapping[str, int] = {}
        self.memo: Memo = {}
        self.symbols: list[Symbol] = []
        self.guards: dict[str, Guard] = {}  # by their text, in the order in which they were asked

    def symbol(self, example: int) -> Expr:
        """A new size, which is at least 1."""
        self.symbols.append(Symbol(f"s{len(self.symbols)}", example, self))
        return self.symbols[-1].expr()


class Atom:
    """A factor that polynomial arithmetic does not look into. `key` identifies it."""

    key: str
    operands: tuple[Size, ...] = ()
    varies: bool = False  # whether it depends on a position in a tensor
    memo: Memo | None = _SHARED  # keeps results about it; None if its key does not tell all

    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key


class Symbol(Atom):
    def __init__(self, name: str, example: int, scope: Scope) -> None:
        self.key, self.example, self.scope, self.memo = name, example, scope, scope.memo


class Flag(Atom):
    """0 or 1, known when compiling. A kernel takes it as an argument, and so serves both."""

    def __init__(self, number: int, is_set: bool) -> None:
        self.key, self.number, self.example = f"flag{number}={is_set:d}", number, int(is_set)


class Axis(Atom):
    """A position from 0 to `extent - 1`."""

    varies = True

    def __init__(self, name: str, extent: Size) -> None:
        self.key, self.name, self.extent = f"{name}<{extent}>", name, extent
        self.memo = extent.memo if isinstance(extent, Expr) else _SHARED


class Iteration(Axis):
    """The iteration that a loop is at. Views and integers may use it; shapes may not."""


class Undecided(TypeError):
    """A comparison whose answer differs from one position, or one iteration, to the next."""


class Call(Atom):
    """`//`, `%`, `min` or `max` of two sizes, or `extent` of one (see `as_factor`)."""

    def __init__(self, function: str, *operands: Size) -> None:
        self.function, self.operands = function, operands
        self.varies = any(map(varies, operands))
        for operand in operands:
            if isinstance(operand, Expr):
                self.memo = _narrower(self.memo, operand.memo)
        if function in ("//", "%"):
            self.key = f"(({operands[0]}) {function} ({operands[1]}))"
        else:
            self.key = f"{function.replace('extent', '')}({', '.join(map(str, operands))})"


class Expr:
    """A sum of products of atoms. Its text is canonical."""

    __slots__ = ("key", "memo", "terms", "varies")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        named, self.varies = [], False
        self.memo: Memo | None = _SHARED
        for monomial, c in terms.items():
            for atom in monomial:
                self.varies |= atom.varies
                if atom.memo is not self.memo:
                    self.memo = _narrower(self.memo, atom.memo)
            name = monomial[0].key if len(monomial) == 1 else "*".join([a.key for a in monomial])
            named.append((name, monomial, c))
        named.sort()
        self.terms = {monomial: c for _, monomial, c in named}
        self.key = " + ".join([f"{c}*{x}" if x and c != 1 else x or str(c) for x, _, c in named])

    def __repr__(self) -> str:
        return self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        if type(other) is int and other == 0:
            return self
        terms = dict(self.terms)
        for monomial, c in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + c
        return polynomial(terms)

    def __mul__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        if type(other) is int:
            return (
                self
                if other == 1
                else other and Expr({m: c * other for m, c in self.terms.items()})
            )
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __eq__(self, other: Any) -> bool:
        if not _is_size(other):
            return NotImplemented
        difference = self - other
        if never_negative(difference - 1) or never_negative(-difference - 1):
            return False
        if varies(difference):
            return bool(difference >= 0 and difference <= 0)
        return _decide(difference, "==", operator.eq)

    def __ge__(self, other: Size) -> bool:
        difference = self - other
        if never_negative(difference):
            return True
        if varies(difference):
            return _decide_sign(difference)
        return not never_negative(-difference - 1) and _decide(difference, ">=", operator.ge)

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __gt__(self, other: Size) -> bool:
        return self >= other + 1

    def __le__(self, other: Size) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The example value. The program is then specialised on it."""
        if self.varies:
            raise Undecided(f"{self} has no single value")
        example = hint(self)
        _decide(self - example, "==", operator.eq)
        return example


def _is_size(value: object) -> bool:
    return isinstance(value, (int, Expr)) or (
        hasattr(value, "__index__") and not hasattr(value, "__len__")
    )


def _decide_sign(position: Size) -> bool:
    """Whether it is at least 0 everywhere, or nowhere."""
    lowest, highest = _lowest(position), _highest(position)
    if lowest is not None and (never_negative(lowest) or hint(lowest) >= 0):
        return lowest >= 0
    if highest is not None and hint(highest) < 0:
        return highest >= 0
    raise Undecided(f"the sign of {position} changes")


def _decide(difference: Size, symbol: str, compare: Callable[[int, int], bool]) -> bool:
    answer = compare(hint(difference), 0)
    for atom in leaves(difference):
        if isinstance(atom, Symbol):
            atom.scope.guards[f"{difference} {symbol} 0"] = Guard(difference, compare, answer)
            break
    return answer


def terms_of(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): int(size)} if size else {}


def polynomial(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: c for monomial, c in terms.items() if c}
    return Expr(kept) if any(kept) else kept.get((), 0)


def varies(size: Size) -> bool:
    return isinstance(size, Expr) and size.varies


def is_too_long(size: Size) -> bool:
    """Repeated arithmetic can double an expression each time. Such a size is better fixed."""
    return isinstance(size, Expr) and len(size.key) > _LONGEST


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are the same expression, and so equal whatever the symbols are."""
    return a is b or str(a) == str(b)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def least(a: Size, b: Size) -> Size:
    """`min` that records no guard."""
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else Call("min", a, b).expr()


def greatest(a: Size, b: Size) -> Size:
    """`max` that records no guard."""
    if never_negative(a - b):
        return a
    return b if never_negative(b - a) else Call("max", a, b).expr()


def as_factor(extent: Size) -> Size:
    """A positive size as a single product, so that strides made of it can be divided out."""
    if varies(extent):
        raise Undecided(f"the extent {extent} has no single value")
    return Call("extent", extent).expr() if len(terms_of(extent)) > 1 else extent


_CALLS: dict[str, Callable[..., Size]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": least,
    "max": greatest,
    "extent": as_factor,
}


def leaves(size: Size) -> Iterator[Atom]:
    """Every symbol and axis that a size is made of."""
    for monomial in terms_of(size):
        for atom in monomial:
            if atom.operands:
                for operand in atom.operands:
                    yield from leaves(operand)
            else:
                yield atom


def fold(size: Size, leaf: Callable[[Any], Any], calls: Mapping[str, Any] = _CALLS) -> Any:
    """Compute a size with `leaf(atom)` in place of each symbol and axis."""
    total: Any = 0
    for monomial, term in terms_of(size).items():
        for atom in monomial:
            if isinstance(atom, Call):
                term = term * calls[atom.function](*(fold(x, leaf, calls) for x in atom.operands))
            else:
                term = term * leaf(atom)
        total = total + term
    return total


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    if not isinstance(size, Expr) or not any(atom.key in size.key for atom in values):
        return size
    names = tuple(atom.key for atom in values)
    return _substituted(size, names, tuple(values.values()))


@remembered
def _substituted(size: Size, names: tuple[str, ...], values: Shape) -> Size:
    given = dict(zip(names, values, strict=True))
    result: Size = fold(size, lambda atom: given[atom.key] if atom.key in given else atom.expr())
    return result


def hint(size: Size) -> int:
    """The value of a size for the example that is being compiled."""
    return int(fold(size, lambda symbol: symbol.example)) if isinstance(size, Expr) else size


@remembered
def by_position(size: Size) -> Mapping[Monomial, Size]:
    """Group the terms: each product of varying atoms, with the size that multiplies it."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, c in terms_of(size).items():
        varying = tuple(atom for atom in monomial if atom.varies)
        groups.setdefault(varying, {})[tuple(a for a in monomial if not a.varies)] = c
    return MappingProxyType({varying: polynomial(terms) for varying, terms in groups.items()})


def never_negative(size: Size) -> bool:
    """True only if the size is provably at least 0, for all symbols and positions."""
    if not isinstance(size, Expr):
        return size >= 0
    if size.varies:
        lowest = _lowest(size)
        return lowest is not None and never_negative(lowest)
    total = 0
    for monomial, c in size.terms.items():
        if monomial and (c < 0 or not all(map(_atom_never_negative, monomial))):
            return False
        total += c * all(map(_is_positive, monomial))
    return total >= 0


def _is_positive(atom: Atom) -> bool:
    return isinstance(atom, Symbol) or (isinstance(atom, Call) and atom.function == "extent")


def _atom_never_negative(atom: Atom) -> bool:
    if not isinstance(atom, Call) or atom.function == "extent":
        return True
    if atom.function == "%":
        return never_negative(atom.operands[1])
    return (any if atom.function == "max" else all)(map(never_negative, atom.operands))


@remembered
def _lowest(size: Size) -> Size | None:
    """A lower bound over all positions, if one is known."""
    total: Size = 0
    for varying, factor in by_position(size).items():
        if not varying:
            total = total + factor
        elif not all(map(_atom_never_negative, varying)):
            return None
        elif not never_negative(factor):
            top = _highest_atom(varying[0]) if len(varying) == 1 else None
            if top is None or not never_negative(-factor):
                return None
            total = total + factor * top
    return total


def _highest(size: Size) -> Size | None:
    lowest = _lowest(-size)
    return None if lowest is None else -lowest


def _highest_atom(atom: Atom) -> Size | None:
    if isinstance(atom, Axis):
        return atom.extent - 1
    assert isinstance(atom, Call)
    left, right = atom.operands
    if atom.function == "%":
        return None if varies(right) else right - 1
    if atom.function == "min":
        return _highest(left if varies(right) else right)
    top = _highest(left)
    if top is None or varies(right):
        return None
    if atom.function == "max":
        return greatest(top, right)
    if not never_negative(right):
        return None
    whole, rest = _divide(top + 1, right)
    return whole - 1 if same(rest, 0) else top // right


def _factored(position: Size, divisor: int) -> tuple[int, Size, Size] | None:
    """As `factor * coarse + fine`, where the factor divides the divisor and exceeds `fine`."""
    terms = terms_of(position)
    for factor in sorted({math.gcd(c, divisor) for m, c in terms.items() if m} - {1}, reverse=True):
        fine = polynomial({m: c for m, c in terms.items() if c % factor})
        if varies(position) and never_negative(fine) and never_negative(factor - 1 - fine):
            return (
                factor,
                polynomial({m: c // factor for m, c in terms.items() if not c % factor}),
                fine,
            )
    return None


@remembered
def _divide(numerator: Size, divisor: Size) -> tuple[Size, Size]:
    """Floor quotient and remainder, with whole multiples of the divisor taken out."""
    if same(numerator, divisor):
        return 1, 0
    if same(divisor, 0):
        raise ZeroDivisionError(f"{numerator} is divided by 0")
    whole: dict[Monomial, int] = {}
    rest = dict(terms_of(numerator))
    if len(terms_of(divisor)) == 1 and never_negative(divisor):
        ((factors, scale),) = terms_of(divisor).items()
        for monomial, c in terms_of(numerator).items():
            if c % scale == 0 and all(monomial.count(a) >= factors.count(a) for a in factors):
                left = list(monomial)
                for atom in factors:
                    left.remove(atom)
                whole[tuple(left)] = rest.pop(monomial) // scale
    quotient, remainder = polynomial(whole), polynomial(rest)
    if isinstance(remainder, int) and isinstance(divisor, int):
        return quotient + remainder // divisor, remainder % divisor
    if same(remainder, 0) or (
        never_negative(remainder) and never_negative(divisor - 1 - remainder)
    ):
        return quotient, remainder
    if isinstance(divisor, int) and divisor > 0 and (factored := _factored(remainder, divisor)):
        factor, coarse, fine = factored
        inner, left_over = _divide(coarse, divisor // factor)
        return quotient + inner, left_over * factor + fine
    falls = not varies(remainder) and all(c < 0 for m, c in terms_of(remainder).items() if m)
    if falls and isinstance(divisor, int) and divisor > 0:  # rounding up keeps the signs known
        quotient -= ceil_div(-remainder, divisor)
    else:
        quotient += Call("//", remainder, divisor).expr()
    return quotient, Call("%", remainder, divisor).expr()
