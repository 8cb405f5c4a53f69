"""Neighbouring elements in one access, for a GPU's work-item.

That divides the index arithmetic, and gives 16-bit types accesses as wide as memory likes them.
Every buffer starts on a multiple of 64 bytes, so an offset tells whether an access is aligned.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, leaves, same, substitute
from anygpu.kernels.language import Builder, Pointer, Value, call
from anygpu.kernels.schedules.shared.emit import Emitter, first_lane
from anygpu.kernels.work import Buffer, Element, Store, elements_of, stride

WIDTH = 4


def packs(
    axis: Axis,
    stores: Sequence[Store],
    *roots: Element,
    renamed: Mapping[Atom, Size] | None = None,
    width: int = WIDTH,
) -> bool:
    """Whether each access is an aligned vector along the axis, or does not depend on it."""
    if not same(axis.extent % width, 0):
        return False
    lane = Axis("lane", width)
    position = Axis("pack", axis.extent // width).expr() * width + lane.expr()

    def is_whole(offset: Size, may_repeat: bool) -> bool:
        offset = substitute(substitute(offset, renamed or {}), {axis: position})
        if lane not in [*leaves(offset)]:
            return may_repeat
        step = stride(offset, lane)
        return step is not None and same(step, 1) and same((offset - lane.expr()) % width, 0)

    elements = elements_of([*roots, *(store.element for store in stores)])
    loads = [x for x in elements if x.kind == "load"]
    return all(not x.operands and is_whole(x.offset, True) for x in loads) and all(
        is_whole(store.offset, False) for store in stores
    )


class Packed(Emitter):
    """For the elements from `pack * width` on, along an axis for which `packs` holds."""

    def __init__(
        self,
        kernel: Builder,
        axis: Axis,
        pack: Size,
        renamed: Mapping[Atom, Size] | None = None,
        width: int = WIDTH,
    ) -> None:
        lane = first_lane(kernel, width)
        start = kernel.define(Axis(f"{axis.name}_pack", axis.extent // width), pack)
        moved: dict[Atom, Size] = {axis: start * width + lane.expr()}
        moved |= {old: substitute(new, moved) for old, new in (renamed or {}).items()}
        super().__init__(kernel, moved, lane, width)
        kernel.widen(lane)

    def _streams(self, buffer: Buffer, offset: Size) -> bool:
        return False

    def _read(self, source: Pointer, at: Value) -> Value:
        return (source + at).as_vectors(self.width)[0]

    def _write(self, target: Pointer, at: Size, value: Value) -> None:
        (target + at).as_vectors(self.width)[0] = value

    def _apply(self, name: str, operands: Sequence[Value], dtype: DType) -> Value:
        if name in ("exp", "tanh"):  # the series that suit a CPU's vectors are slower here
            return call(name, *operands)
        return super()._apply(name, operands, dtype)
