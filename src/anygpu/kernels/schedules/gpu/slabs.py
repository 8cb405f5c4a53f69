"""An operand's way from global memory, through registers, to its slab in local memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.dtypes import HALVES
from anygpu.ir.symbolic.sizes import Axis, Size, least
from anygpu.kernels.language import (
    INT,
    UINT,
    Builder,
    Condition,
    Pointer,
    Value,
    Variable,
    functions,
    index,
    register_type,
    select,
    vector,
)
from anygpu.kernels.language.matrix import as_tf32, as_words, from_words, run_width
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.gpu.row_order import RowOrder
from anygpu.kernels.schedules.gpu.tilings import Tiling, halves_per_load, inner_axis
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.halves import bits_of, common_half
from anygpu.kernels.work import Element

_SEGMENT = 64  # bytes that neighbouring work-items load, at the least


class _Patch(NamedTuple):
    exists: Condition
    line: Size  # its first
    depth: Size
    fetched: list[Variable]


@dataclass(frozen=True)
class Operand:
    """A tile's `span` lines of a matrix, from `origin` on. They lie along `axis`."""

    element: Element
    axis: Axis
    k: Axis
    origin: Size
    span: int
    order: RowOrder | None = None  # of the lines, whose memory must then run along k

    @property
    def is_along_k(self) -> bool:
        return inner_axis(self.element, self.axis, self.k) is self.k


class Slab:
    """Local memory holds words, and a word holds `tiling.pack` neighbours along k.

    A work-item moves patches: a vector along k, or one word from each of a vector's lines.
    """

    def __init__(
        self, kernel: Builder, name: str, operand: Operand, tiling: Tiling, slot: Size
    ) -> None:
        self.kernel, self.operand, self.tiling = kernel, operand, tiling
        dtype, pack, group = tiling.arithmetic.dtype, tiling.pack, tiling.group
        # Halves are fetched as their bits, since converting them would wait for the load.
        self.half = dtype if dtype in HALVES else common_half(operand.element)
        element = operand.element if self.half is None else bits_of(operand.element, self.half)
        assert element is not None
        self.element, self.along_k = element, operand.is_along_k
        inner, room = (operand.k, tiling.depth) if self.along_k else (operand.axis, operand.span)
        if self.half is None:
            self.width = WIDTH if packs(inner, (), element) else 1
        else:
            self.width = math.gcd(halves_per_load(element, inner), room)
        # A patch of single halves is half a word, so that neighbouring lanes load neighbours.
        deep = self.width if self.along_k else min(pack, self.width)
        if self.along_k:
            runs, run = operand.span, tiling.depth // deep
            side_by_side = run
        else:
            runs, run = tiling.depth // deep, operand.span // self.width
            # A work-item keeps to few values of k: finding one in a convolution takes divisions.
            most = max(group // runs, 8)
            if tiling.arithmetic.instruction:  # more lines at once would share a bank
                most = _SEGMENT // (element.dtype.itemsize * self.width)
            side_by_side = max(x for x in range(1, most + 1) if run % x == 0)
        self.patches: list[_Patch] = []
        self.in_words = self.half is not None and self.width > 1
        type_ = (
            UINT.wide(self.width // 2)
            if self.in_words
            else register_type(element.dtype, self.width)
        )
        loads = 1 if self.along_k else deep
        for first in range(0, runs * run, group):
            number = slot + first
            outer, place = number // side_by_side, number % side_by_side
            if side_by_side < run:
                outer, place = outer % runs, outer // runs * side_by_side + place
            self.patches.append(
                _Patch(
                    first + group <= runs * run or index(number) < runs * run,
                    outer if self.along_k else place * self.width,
                    (place if self.along_k else outer) * deep,
                    [kernel.variable(name, type_, 0) for _ in range(loads)],
                )
            )
        self._ordered: dict[str, Value] = {}  # the patches' lines, looked up before the main loop
        if operand.order:
            for line in (operand.origin + patch.line for patch in self.patches):
                row = operand.order.row(kernel, least(line, operand.axis.extent - 1))
                self._ordered[str(line)] = kernel.let(row, "ordered")

    def fetch(self, front: Size, count: Size | None = None) -> None:
        """Positions past an edge read the last element. From `count` on, k gives zeros."""
        for patch in self.patches:
            for number, fetched in enumerate(patch.fetched):
                with self.kernel.when(patch.exists):
                    depth = patch.depth + number
                    value = self._loaded(patch.line, front, depth, count)
                    value = as_words(value) if self.in_words else value
                    fetched.set(value if count is None else select(index(depth) < count, value, 0))

    def is_filled(self) -> Value:
        """Whether this work-item has fetched anything but zeros."""
        found = self.kernel.variable("is_filled", INT, 0)
        for patch in self.patches:
            with self.kernel.when(patch.exists):
                for lane in (x for fetched in patch.fetched for x in _lanes(fetched)):
                    found |= lane.differs(0)
        return found

    def _loaded(self, line: Size, front: Size, depth: Size, count: Size | None) -> Value:
        kernel, operand, width = self.kernel, self.operand, self.width
        filled, line = self.tiling.depth if count is None else count, operand.origin + line
        if self.along_k:
            nearest = least(line, operand.axis.extent - 1)
            kernel.define(operand.axis, self._ordered[str(line)] if operand.order else nearest)
            inner, at = operand.k, front // width + least(depth // width, filled // width - 1)
        else:
            kernel.define(operand.k, front + least(depth, filled - 1))
            inner, at = operand.axis, least(line // width, operand.axis.extent // width - 1)
        if width > 1:
            return Packed(kernel, inner, at, width=width).value(self.element)
        kernel.define(inner, at)
        return Emitter(kernel).value(self.element)

    def place(self, words: Pointer, offset: Callable[[Size, Size], Size]) -> None:
        """`offset` takes a line and a word."""
        for patch in self.patches:
            word, half = patch.depth // self.tiling.pack, patch.depth % self.tiling.pack
            if self.width < self.tiling.pack:
                (bits,) = patch.fetched
                with self.kernel.when(patch.exists):
                    words.as_scalars(bits.type)[2 * offset(patch.line, word) + half] = bits
                continue
            values = self._words(patch.fetched)
            offsets = [
                offset(patch.line, word + k) if self.along_k else offset(patch.line + k, word)
                for k in range(len(values))
            ]
            width = run_width(offsets)
            with self.kernel.when(patch.exists):
                for k in range(0, len(values), width):
                    words.as_vectors(width)[offsets[k] // width] = vector(values[k : k + width])

    def _words(self, fetched: Sequence[Value]) -> list[Value]:
        if self.tiling.pack == 1:
            (loaded,) = fetched
            if self.half is not None:
                bits = from_words(loaded) if self.in_words else loaded
                loaded = self.kernel.let(functions.from_memory(bits, self.half))
            return [as_tf32(x) if self.tiling.matrix else x for x in _lanes(loaded)]
        if len(fetched) == 1:
            return _lanes(fetched[0])
        a, b = fetched
        # In whole vectors: Oclgrind's LLVM 14 makes an undefined value of the same lane by lane.
        even, odd = map(self.kernel.let, (a & 0xFFFF | b << 16, a >> 16 | b & 0xFFFF0000))
        return [x for pair in zip(_lanes(even), _lanes(odd), strict=True) for x in pair]


def _lanes(value: Value) -> list[Value]:
    return [value.lane(k) for k in range(value.type.width)]
