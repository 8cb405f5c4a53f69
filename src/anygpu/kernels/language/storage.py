"""Variables and pointers. Assigning through one adds a statement to its kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anygpu.kernels.language.printer import Printer
from anygpu.kernels.language.types import ULONG, Type
from anygpu.kernels.language.values import (
    Call,
    Name,
    Operand,
    Operation,
    Value,
    binary,
    integer,
    require,
    typed,
    vector,
)


def _in_place(symbol: str) -> Callable[[Variable, Operand], Variable]:
    def update(variable: Variable, other: Operand) -> Variable:
        variable.set(binary(symbol, variable, other))
        return variable

    return update


@dataclass(eq=False, slots=True)
class Variable(Name):
    printer: Printer

    __iadd__, __isub__, __imul__ = _in_place("+"), _in_place("-"), _in_place("*")
    __itruediv__, __ifloordiv__, __imod__ = _in_place("/"), _in_place("//"), _in_place("%")
    __iand__, __ior__, __ixor__ = _in_place("&"), _in_place("|"), _in_place("^")
    __ilshift__, __irshift__ = _in_place("<<"), _in_place(">>")

    def set(self, value: Operand) -> None:
        self.printer.assign(self, typed(value, self.type, self.name))


@dataclass(eq=False, slots=True)
class Pointer:
    """Into a buffer or an array. Offsets count its elements, which may be vectors."""

    address: Value
    printer: Printer
    is_writable: bool = True

    @property
    def element(self) -> Type:
        return self.address.type.wide(self.address.type.width)

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(self._shifted(offset), self.printer, self.is_writable)

    def __getitem__(self, at: Operand) -> Value:
        return Operation(self.element, "element", (self.address, integer(at, "a subscript")))

    def __setitem__(self, at: Operand, value: Operand) -> None:
        self._writer().assign(self[at], typed(value, self.element, "an element"))

    def as_vectors(self, width: int) -> Pointer:
        """The same memory in vectors of this width, to which the address must be aligned."""
        if width == self.address.type.width:
            return self
        address = Operation(self.address.type._replace(width=width), "cast", (self.address,))
        return Pointer(address, self.printer, self.is_writable)

    def as_scalars(self, type_: Type) -> Pointer:
        """The same memory as another type. A barrier must lie between the uses of the two."""
        address = Operation(type_._replace(space=self.address.type.space), "cast", (self.address,))
        return Pointer(address, self.printer, self.is_writable)

    def load(self, at: Operand, width: int) -> Value:
        """Neighbouring scalars, at any alignment."""
        require(self.address.type.width == 1, "a load", self.address)
        if width == 1:
            return self[at]
        return Operation(self.element.wide(width), "load", (self._shifted(at),))

    def store(self, at: Operand, value: Value) -> None:
        """Neighbouring scalars, at any alignment."""
        require(value.type.wide(1) == self.element, "a store", self.address, value)
        if value.type.width == 1:
            self[at] = value
        else:
            self._writer().perform(Operation(value.type, "store", (value, self._shifted(at))))

    def gather(self, offsets: Value) -> Value:
        return vector([self[offsets.lane(lane)] for lane in range(offsets.type.width)])

    def stream(self, at: Operand, value: Value) -> None:
        """An aligned store that goes past a CPU's caches."""
        require(value.type.wide(1) == self.element, "a store", self.address, value)
        target = (self + at).as_vectors(value.type.width)
        self._writer().perform(Call(value.type, "STREAM", (value, target.address)))

    def prefetch(self, at: Operand) -> None:
        self.printer.perform(Call(self.element, "PREFETCH", (self._shifted(at),)))

    def as_number(self) -> Value:
        return Operation(ULONG, "cast", (self.address,))

    def advance(self, offset: Operand) -> None:
        """Moves a pointer that `Builder.pointer` has named."""
        self.printer.assign(self.address, self._shifted(offset))

    def _shifted(self, offset: Operand) -> Value:
        if type(offset) is int and offset == 0:
            return self.address
        return Operation(self.address.type, "+", (self.address, integer(offset, "an offset")))

    def _writer(self) -> Printer:
        if not self.is_writable:
            raise TypeError("a store needs a buffer that was asked for with written=True")
        return self.printer
