"""Building one section of a kernel, statement by statement.

An integer is either a `Size`, which simplifies and addresses tensors, or a `Value`, which may
depend on data. `index` turns the first into the second, and `Builder.define` goes back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from anygpu.ir.symbolic.expected import expected
from anygpu.ir.symbolic.positions import unravel
from anygpu.ir.symbolic.ranges import magnitudes
from anygpu.ir.symbolic.sizes import Axis, Size
from anygpu.kernels.language.printer import Counter, Ending, Printer, Unroll
from anygpu.kernels.language.storage import Pointer, Variable
from anygpu.kernels.language.types import INDEX, INT, Space, Type, memory_type
from anygpu.kernels.language.values import (
    Call,
    Condition,
    Name,
    Operand,
    Value,
    integer,
    number,
    typed,
)
from anygpu.kernels.section import Access, Binding, Section
from anygpu.kernels.work import Buffer

CACHE_BYTES = 16 << 20  # what a CPU's last-level cache is taken to hold


class Builder:
    def __init__(self, unsigned: bool = False) -> None:
        """`unsigned` divides positions as such, which halves the instructions on a GPU."""
        self._printer = Printer(unsigned)
        self._variables: dict[str, int] = {}  # how often each name was asked for
        self._axes = {"item"}
        self._temporaries = 0
        self._buffers: dict[Buffer, Name] = {}
        self._written: set[Buffer] = set()
        self._loops: list[Axis] = []
        self._magnitudes: list[Size] = []
        self._bindings: Binding | None = None
        self._accesses: list[Access] = []
        self._wave = 0

    def _unused(self, name: str) -> str:
        """No variable hides another, or an axis."""
        uses = self._variables[name] = self._variables.get(name, 0) + 1
        return name if uses == 1 and name not in self._axes else self._unused(f"{name}_{uses}")

    def _name_of(self, axis: Axis) -> str:
        """Positions refer to an axis by name, so a new definition hides the one around it."""
        if axis.name in self._variables and axis.name not in self._axes:
            raise ValueError(f"the axis {axis.name} would hide a variable")
        self._axes.add(axis.name)
        return axis.name

    # Work-items

    def item(self, items: Size) -> Size:
        """This work-item's number in the launch."""
        return Axis("item", items).expr()

    def slot(self) -> Name:
        """This work-item's number in its group."""
        return self.let(Call(INT, "get_local_id", (number(0, INT),)), "slot")

    def use_waves(self, lanes: int) -> None:
        if self._wave not in (0, lanes):
            raise ValueError(f"a kernel cannot have waves of {self._wave} and of {lanes} lanes")
        self._wave = lanes

    def barrier(self, orders_global_memory: bool = False) -> None:
        self._printer.barrier(orders_global_memory)

    # Values and memory

    def let(self, value: Value, name: str | None = None) -> Name:
        if name is None:
            self._temporaries += 1
        constant = Name(value.type, self._unused(name) if name else f"v{self._temporaries}")
        self._printer.declare(constant, value, True)
        return constant

    def variable(self, name: str, type_: Type, initial: Operand | None = None) -> Variable:
        return self._variable(self._unused(name), type_, initial)

    def _variable(self, name: str, type_: Type, initial: Operand | None) -> Variable:
        variable = Variable(type_, name, self._printer)
        self._printer.declare(
            variable, None if initial is None else typed(initial, type_, name), False
        )
        return variable

    def array(
        self,
        name: str,
        element: Type,
        length: int,
        space: Space = "private",
        aligned: bool = False,
        zeroed: bool = False,
    ) -> Pointer:
        """An `aligned` array starts on a line of the cache."""
        address = Name(element._replace(space=space), self._unused(name))
        self._printer.declare_array(address, length, aligned, zeroed)
        return Pointer(address, self._printer)

    def pointer(self, name: str, initial: Pointer) -> Pointer:
        address = Name(initial.address.type, self._unused(name))
        self._printer.declare(address, initial.address, not initial.is_writable)
        return Pointer(address, self._printer, initial.is_writable)

    def buffer(self, buffer: Buffer, written: bool = False) -> Pointer:
        if written:
            self._written.add(buffer)
        if buffer not in self._buffers:
            type_ = Type(memory_type(buffer.dtype).scalar, 1, "global")
            self._buffers[buffer] = Name(type_, f"b{len(self._buffers)}")
        return Pointer(self._buffers[buffer], self._printer, written)

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[Pointer, Size]:
        """Where a tensor's element is. A subclass may keep some tensors in arrays."""
        self._accesses.append(Access(buffer, offset, written, self._bindings))
        return self.buffer(buffer, written), offset

    def prefetch_far(self, address: Value) -> None:
        """Into a CPU's second-level cache. `Pointer.as_number` gives an address."""
        self._printer.perform(Call(INT, "PREFETCH_FAR", (address,)))

    def streams(self, buffer: Buffer) -> bool:
        """Whether a CPU should write a buffer past its caches."""
        return expected(buffer.nbytes) > CACHE_BYTES

    # Axes

    def define(self, axis: Axis, position: Size | Value, type_: Type = INDEX) -> Size:
        name = self._name_of(axis)
        self._printer.declare(Name(type_, name), typed(position, type_, name), True)
        if not isinstance(position, Value):
            self._bindings = Binding(self._bindings, name, position)
        return axis.expr()

    def decode(self, axes: Sequence[Axis], flat: Size) -> None:
        """Define the axes from a position in their row-major product."""
        coordinates = unravel(flat, tuple(axis.extent for axis in axes))
        for axis, coordinate in zip(axes, coordinates, strict=True):
            self.define(axis, coordinate)

    def cursor(self, axis: Axis, start: Size) -> Variable:
        """Define an axis as a variable, for the schedule to move."""
        return self._variable(self._name_of(axis), INDEX, start)

    def reach(self, position: Size) -> None:
        """Note a position that is an element's value: no buffer's size bounds it."""
        self._magnitudes.extend(magnitudes(position))

    def widen(self, lane: Axis) -> None:
        """Note that an access which depends on this axis covers all of it."""
        self._bindings = Binding(self._bindings, lane.name, 0, lanes=int(lane.extent))

    # Control

    @contextmanager
    def _inside(self, ending: Ending) -> Iterator[None]:
        outer = self._bindings
        yield
        self._printer.close(ending)
        self._bindings = outer

    def _branch(self, condition: Value | str | None) -> AbstractContextManager[None]:
        return self._inside(self._printer.open_branch(condition))

    def scope(self) -> AbstractContextManager[None]:
        """For definitions that end with it."""
        return self._branch(None)

    def when(self, condition: Condition) -> AbstractContextManager[None]:
        return self._branch(None if condition is True else integer(condition, "a condition"))

    def when_available(self, instruction: str) -> AbstractContextManager[None]:
        """Decided at the build: whether this special instruction has passed its probe."""
        return self._branch(instruction)

    def otherwise(self) -> AbstractContextManager[None]:
        return self._inside(self._printer.open_else())

    def while_(self, condition: Value, unroll: Unroll = None) -> AbstractContextManager[None]:
        return self._inside(self._printer.open_loop(integer(condition, "a condition"), unroll))

    def _counted(
        self, counter: Name, start: Operand, stop: Operand, by: Operand, unroll: Unroll
    ) -> AbstractContextManager[None]:
        first, end, stride = (typed(x, counter.type, counter.name) for x in (start, stop, by))
        ending = self._printer.open_loop(counter < end, unroll, Counter(counter, first, stride))
        return self._inside(ending)

    @contextmanager
    def loop(
        self,
        axis: Axis,
        start: Size,
        stop: Size | Value,
        by: Size = 1,
        unroll: Unroll = None,
        type_: Type = INDEX,
    ) -> Iterator[Size]:
        """Along an axis."""
        self._loops.append(axis)
        with self._counted(Name(type_, self._name_of(axis)), start, stop, by, unroll):
            if not isinstance(stop, Value):
                self._bindings = Binding(self._bindings, axis.name, start, stop, by)
            yield axis.expr()

    @contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Along the whole of each axis, the first outermost."""
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.loop(axis, 0, axis.extent))
            yield

    @contextmanager
    def count(
        self,
        name: str,
        type_: Type,
        start: Operand,
        stop: Operand,
        by: Operand = 1,
        unroll: Unroll = None,
    ) -> Iterator[Name]:
        """A loop whose counter is a plain value."""
        counter = Name(type_, self._unused(name))
        with self._counted(counter, start, stop, by, unroll):
            yield counter

    def continue_(self) -> None:
        self._printer.jump("continue")

    def break_(self) -> None:
        self._printer.jump("break")

    def finish(self, title: str, items: Size, effort: Size, group: int = 0) -> Section:
        printer = self._printer
        body = printer.section(self._loops)
        return Section(
            title,
            body,
            tuple(self._buffers),
            frozenset(self._written),
            printer.sizes,
            printer.definitions,
            items,
            group,
            effort,
            (*(axis.extent for axis in self._loops), *self._magnitudes),
            accesses=tuple(self._accesses),
            wave=self._wave,
        )
