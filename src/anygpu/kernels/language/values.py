"""Typed expressions. Operands of different types or widths raise `TypeError` at once.

A Python number takes the type of the other operand, and a `Size` is an index. The only implicit
conversions lose nothing: from int to index, and from index to long. An expression is evaluated
where it is used; `Builder.let` evaluates it now.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn, TypeAlias

from anygpu.ir.symbolic.sizes import Axis, Expr, Size
from anygpu.kernels.language.types import INDEX, INT, LONG, Type

Operand: TypeAlias = "Value | Size | float"
Condition: TypeAlias = "Value | Literal[True]"  # True is known to hold, and is not tested

_COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
_FOR_FLOATS = _COMPARISONS | {"+", "-", "*", "/"}
_WIDENED = {frozenset({INT, INDEX}): INDEX, frozenset({INDEX, LONG}): LONG}


def _operator(symbol: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    if swapped:
        return lambda self, other: binary(symbol, other, self)
    return lambda self, other: binary(symbol, self, other)


@dataclass(eq=False, slots=True)
class Value:
    """`/` is for floats. `//` and `%` are for integers, and round towards zero."""

    type: Type

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __floordiv__, __mod__ = _operator("/"), _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = (
        _operator("<"),
        _operator("<="),
        _operator(">"),
        _operator(">="),
    )
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Value:
        return Operation(self.type, "-", (self,))

    def __invert__(self) -> Value:
        require(not self.type.is_float, "~", self)
        return Operation(self.type, "~", (self,))

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known in Python: branch with Builder.when")

    def cast(self, target: Type) -> Value:
        """From one scalar type to another, as C does it."""
        require(self.type.width == target.width == 1, "a cast", self)
        return self if target == self.type else Operation(target, "cast", (self,))

    def convert(self, target: Type) -> Value:
        """Each lane to the target's scalar type."""
        target = target.wide(self.type.width)
        return self if target == self.type else Operation(target, "convert", (self,))

    def reinterpret(self, target: Type) -> Value:
        """Each lane's bits as the target's scalar type."""
        require(target.itemsize == self.type.itemsize, "a reinterpretation at another size", self)
        target = target.wide(self.type.width)
        return self if target == self.type else Operation(target, "reinterpret", (self,))

    def splat(self, width: int) -> Value:
        """A scalar in every lane."""
        require(self.type.width == 1, "a splat", self)
        return self if width == 1 else Operation(self.type.wide(width), "vector", (self,))

    def lane(self, number: int) -> Value:
        require(0 <= number < self.type.width, f"lane {number}", self)
        return self if self.type.width == 1 else Lanes(self.type.wide(1), self, number)

    def half(self, which: Literal["lo", "hi", "even", "odd"]) -> Value:
        require(self.type.width > 1, "taking half", self)
        return Lanes(self.type.wide(self.type.width // 2), self, which)


@dataclass(eq=False, slots=True)
class Name(Value):
    name: str

    def as_axis(self, extent: Size) -> Axis:
        """Lets an integer from 0 to `extent - 1` take part in index arithmetic."""
        require(self.type in (INT, INDEX), "an axis", self)
        return Axis(self.name, extent)


@dataclass(eq=False, slots=True)
class Number(Value):
    number: float


@dataclass(eq=False, slots=True)
class Position(Value):
    """Index arithmetic. An axis stands for its entry in `axes`, or else for its definition."""

    size: Size
    axes: Mapping[Axis, Value] | None = None


@dataclass(eq=False, slots=True)
class Operation(Value):
    operator: str
    operands: Sequence[Value]


@dataclass(eq=False, slots=True)
class Lanes(Value):
    vector: Value
    which: int | str


@dataclass(eq=False, slots=True)
class Call(Value):
    function: str
    operands: Sequence[Value] = ()
    definitions: Sequence[str] = ()  # the source that it needs, unless it is built in


def require(holds: bool, what: str, *operands: Value) -> None:
    if not holds:
        raise TypeError(f"{what} cannot take {' and '.join(str(x.type) for x in operands)}")


def index(size: Size) -> Value:
    """Unlike the size itself, this compares when the kernel runs, and records no guard."""
    return Position(INDEX, size)


def index_over(size: Size, axes: Mapping[Axis, Value], type_: Type) -> Value:
    """A size computed in this type, with values in place of some axes."""
    fits = (x.type in (type_, type_.wide(1)) for x in axes.values())
    require(all(fits), "a position of another type", *axes.values())
    return Position(type_, size, axes)


def number(given: float, type_: Type) -> Value:
    if isinstance(given, float) and not type_.is_float:
        raise TypeError(f"{given} is no {type_}")
    return Number(type_.wide(1), given).splat(type_.width)


def typed(given: Operand, type_: Type, what: str) -> Value:
    """An operand for a place of this type."""
    if not isinstance(given, Value):
        given = index(given) if isinstance(given, Expr) else number(given, type_)
    if given.type != type_ and _WIDENED.get(frozenset({given.type, type_})) != type_:
        raise TypeError(f"{what} ({type_}) cannot take {given.type}")
    return given


def integer(given: Operand, what: str) -> Value:
    """A scalar of any integer type."""
    if not isinstance(given, Value):
        return typed(given, INDEX, what)
    require(given.type.width == 1 and not given.type.is_float, what, given)
    return given


def _unified(what: str, operands: Sequence[Operand]) -> tuple[Type, list[Value]]:
    alike: list[Value] = []  # usually all are
    for x in operands:
        if not isinstance(x, Value) or (alike and x.type != alike[0].type):
            break
        alike.append(x)
    else:
        return alike[0].type, alike
    given = [index(x) if isinstance(x, Expr) else x for x in operands]
    values = [x for x in given if isinstance(x, Value)]
    type_ = values[0].type if values else INDEX
    if len(types := frozenset([x.type for x in values])) > 1:
        require(types in _WIDENED, what, *values)
        type_ = _WIDENED[types]
    return type_, [x if isinstance(x, Value) else number(x, type_) for x in given]


def binary(symbol: str, a: Operand, b: Operand) -> Value:
    if symbol in ("<<", ">>") and isinstance(a, Value) and a.type.width == 1:
        return Operation(a.type, symbol, (integer(a, symbol), integer(b, symbol)))
    type_, operands = _unified(symbol, (a, b))
    require(symbol in _FOR_FLOATS if type_.is_float else symbol != "/", symbol, *operands)
    if type(b) is int and (symbol, b) in (("+", 0), ("*", 1)) and not type_.is_float:
        return operands[0]
    return Operation(type_.mask if symbol in _COMPARISONS else type_, symbol, operands)


def all_of(first: Value, *more: Condition) -> Value:
    """A scalar condition is evaluated only if those before it hold."""
    for other in more:
        first = first if other is True else binary("&&", first, other)
    return first


def any_of(first: Value, second: Value) -> Value:
    return binary("||", first, second)


def not_(condition: Value) -> Value:
    require(not condition.type.is_float, "not", condition)
    return Operation(condition.type.mask, "!", (condition,))


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """Lane by lane, if the condition is a vector."""
    type_, operands = _unified("select", (chosen, otherwise))
    require(condition.type in (INT, type_.mask), "select", condition, *operands)
    return Operation(type_, "select", (condition, *operands))


def call(function: str, *operands: Operand) -> Value:
    """A built-in function whose operands and result have one type."""
    type_, values = _unified(function, operands)
    if type_ == INDEX or any(x.type != type_ for x in values):  # C would not find the overload
        values = [Operation(type_, "cast", (x,)) for x in values]
    return Call(type_, function, values)


def minimum(a: Operand, b: Operand) -> Value:
    return call("min", a, b)


def any_lane(mask: Value) -> Value:
    require(mask.type == mask.type.mask != INT, "any", mask)
    return Call(INT, "any", (mask,))


def all_lanes(mask: Value) -> Value:
    require(mask.type == mask.type.mask != INT, "all", mask)
    return Call(INT, "all", (mask,))


def vector(parts: Sequence[Value]) -> Value:
    """Scalars or shorter vectors, one after the other."""
    first = parts[0].type
    require(all(x.type == first for x in parts), "a vector", *parts)
    width = first.width * len(parts)
    return Operation(first.wide(width), "vector", parts) if len(parts) > 1 else parts[0]


def lane_numbers(type_: Type) -> Value:
    scalar = type_.wide(1)
    return vector([Number(scalar, lane) for lane in range(type_.width)])
