"""Writing elements as statements, one at a time or as vectors along an axis."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, ceil_div, leaves, same, substitute
from anygpu.kernels.language import (
    INDEX,
    LONG,
    Builder,
    Name,
    Pointer,
    Value,
    call,
    functions,
    index,
    index_over,
    lane_numbers,
)
from anygpu.kernels.work import (
    Apply,
    Bitcast,
    Buffer,
    Cast,
    Constant,
    Element,
    Load,
    Lookup,
    Position,
    Store,
    Total,
    elements_of,
    stride,
)


class Emitter:
    """Statements for one scope. What does not vary along `axis` stays scalar."""

    def __init__(
        self,
        kernel: Builder,
        renamed: Mapping[Atom, Size] | None = None,
        axis: Axis | None = None,
        width: int = 1,
        totals: Sequence[Value] = (),
        is_aligned: bool = False,
    ) -> None:
        """`is_aligned` says that the axis is at a multiple of the width."""
        self._is_aligned = is_aligned
        self.kernel, self.renamed, self.width = kernel, renamed or {}, width
        self.axis = axis if width > 1 else None
        self._values: dict[Element, Value] = {}
        self._totals = totals

    def fresh(self) -> Emitter:
        """The same, for an inner scope: what it computes is not remembered here."""
        other = copy.copy(self)
        other._values = dict(self._values)
        return other

    def value(self, element: Element) -> Value:
        """The element at the emitter's full width."""
        for needed in elements_of([element], self._values):
            self._values[needed] = self._compute(needed)
        return self._at_width(element, self.width)

    def provide(self, element: Element, value: Name) -> None:
        """A scalar that is at hand already."""
        self._values[element] = value

    def run(self, stores: Sequence[Store], *totals: Value) -> None:
        """The totals are at full width. Every load comes first, since a store may be in place."""
        self._totals = totals or self._totals
        values = [self.value(store.element) for store in stores]
        loaded = {x.buffer for x in self._values if isinstance(x, Load)}
        for store, value in zip(stores, values, strict=True):
            offset = substitute(store.offset, self.renamed)
            target, offset = self.kernel.address(store.buffer, offset, written=True)
            raw = functions.to_memory(value, store.buffer.dtype)
            if store.buffer not in loaded and self._streams(store.buffer, offset):
                target.stream(offset, raw)
            elif self.width == 1 or self._is_contiguous(offset):
                self._write(target, offset, raw)
            else:
                lanes, at = self.kernel.let(raw), self._lane_offsets(offset)
                for lane in range(self.width):
                    target[at.lane(lane)] = lanes.lane(lane)

    def _streams(self, buffer: Buffer, offset: Size) -> bool:
        """Whole, aligned vectors of a result that no cache could keep need not be read first."""
        if (
            self.axis is None
            or buffer.dtype.itemsize * self.width < 32
            or not self.kernel.streams(buffer)
        ):
            return False
        return self._is_contiguous(offset) and same((offset - self.axis.expr()) % self.width, 0)

    def _read(self, source: Pointer, at: Value) -> Value:
        return source.load(at, self.width)

    def _write(self, target: Pointer, at: Size, value: Value) -> None:
        target.store(at, value)

    def _apply(self, name: str, operands: Sequence[Value], dtype: DType) -> Value:
        return functions.apply(name, operands, dtype)

    def _at_width(self, element: Element, width: int) -> Value:
        value = self._values[element]
        return value if value.type.width == width else functions.splat(value, element.dtype, width)

    def _is_vector(self, element: Element) -> bool:
        return self._values[element].type.width > 1

    def _compute(self, element: Element) -> Value:
        if isinstance(element, Constant):
            return functions.constant(element.number, element.dtype)
        if isinstance(element, Total):
            return self._totals[element.index]
        operands = [self._values[x] for x in element.operands]
        width = max([x.type.width for x in operands], default=1) if self.width > 1 else 1
        if element.kind in ("position", "load"):
            offset = substitute(element.offset, self.renamed)
            if self.axis is not None and self._differs_between_lanes(offset):
                width = self.width
        elif width > 1:
            operands = [self._at_width(x, width) for x in element.operands]
        match element:
            case Position():
                value = self._position(offset, width)
            case Load():
                value = functions.from_memory(self._load(element, offset, width), element.dtype)
            case Apply():
                value = self._apply(element.function, operands, element.operands[-1].dtype)
            case Cast():
                value = functions.cast(operands[0], element.operands[0].dtype, element.dtype)
            case Bitcast():
                value = functions.bitcast(operands[0], element.operands[0].dtype, element.dtype)
        return self.kernel.let(value)

    def _load(self, element: Load, offset: Size, width: int) -> Value:
        source, offset = self.kernel.address(element.buffer, offset)
        if width > 1 and not self._is_contiguous(offset):
            return source.gather(self._lane_offsets(offset))
        at = index_over(offset, self._lookups(offset), INDEX) if element.operands else index(offset)
        return source[at] if width == 1 else self._read(source, at)

    def _by_lane(self, offset: Size) -> tuple[Size, Axis]:
        """The offset, and its axis across the lanes. An aligned vector meets fewer wrap-arounds."""
        assert self.axis is not None
        if not self._is_aligned or stride(offset, self.axis) is not None:
            return offset, self.axis
        lane, whole = Axis("a_lane", self.width), ceil_div(self.axis.extent, self.width)
        position = Axis("a_vector", whole).expr() * self.width + lane.expr()
        return substitute(offset, {self.axis: position}), lane

    def _differs_between_lanes(self, offset: Size) -> bool:
        offset, lane = self._by_lane(offset)
        return lane in leaves(offset)

    def _is_contiguous(self, offset: Size) -> bool:
        step = stride(*self._by_lane(offset))
        gathers = any(isinstance(x, Lookup) and self._is_vector(x.element) for x in leaves(offset))
        return step is not None and same(step, 1) and not gathers

    def _lookups(self, offset: Size) -> dict[Axis, Value]:
        found: dict[Axis, Value] = {}
        for axis in leaves(offset):
            if isinstance(axis, Lookup):
                given = self._values[axis.element]
                last = index(axis.extent - 1).cast(LONG).splat(given.type.width)
                found[axis] = call("clamp", given, 0, last).convert(INDEX)
        return found

    def _in_lanes(self, offset: Size) -> dict[Axis, Value]:
        """The axes of an offset that come from data or differ between the lanes."""
        found = self._lookups(offset)
        if self.axis is not None:
            first = index(self.axis.expr()).splat(self.width)
            found[self.axis] = first + lane_numbers(first.type)
        return found

    def _lane_offsets(self, offset: Size) -> Value:
        offsets = index_over(offset, self._in_lanes(offset), INDEX.wide(self.width))
        return self.kernel.let(offsets, "offsets")

    def _position(self, offset: Size, width: int) -> Value:
        """In 64 bits: unlike an offset, the value of a position is not bounded by a buffer."""
        self.kernel.reach(offset)
        in_lanes = self._in_lanes(offset) if width > 1 else self._lookups(offset)
        axes: dict[Axis, Value] = {}
        for axis in leaves(offset):
            if isinstance(axis, Axis):
                own = in_lanes[axis] if axis in in_lanes else index(axis.expr())
                axes[axis] = (own if own.type.width == width else own.splat(width)).convert(LONG)
        return index_over(offset, axes, LONG.wide(width))


def first_lane(kernel: Builder, width: int) -> Axis:
    """The axis across a vector's lanes. An access needs only its start, so it is defined as 0."""
    return kernel.let(index(0), "first_lane").as_axis(width)
