"""Neighbouring elements in one access, for a GPU's work-item.

That divides the index arithmetic, and gives narrow types accesses as wide as memory likes them.
Every buffer starts on a multiple of 64 bytes, so an offset tells whether an access is aligned.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.expected import assumes, changes_between_calls, expected
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Size,
    by_position,
    leaves,
    product,
    same,
    substitute,
)
from anygpu.kernels.language import Builder, Pointer, Value, functions, routines, vector
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, first_lane
from anygpu.kernels.work import (
    Apply,
    Buffer,
    Element,
    Load,
    Store,
    elements_of,
    favours_within,
    stride,
)

WIDTH = 4
_ACCESS_BYTES = 16  # the most that one instruction loads
_FEWEST = 1 << 10  # elements; for fewer, vectors only take longer to build
_MOST_OPERATIONS = 1024  # over all lanes, which a GPU's compiler writes out one by one


def packs(
    axis: Axis,
    stores: Sequence[Store],
    *roots: Element,
    renamed: Mapping[Atom, Size] | None = None,
    width: int = WIDTH,
) -> bool:
    """Whether each access is an aligned vector along the axis, or does not depend on it."""
    return _conditions(axis, stores, roots, renamed or {}, width) == []


def packs_if_guarded(axis: Axis, stores: Sequence[Store], *roots: Element, width: int) -> bool:
    """As `packs`, but an unproved alignment is guarded, unless that size keeps changing."""
    unproved = _conditions(axis, stores, roots, {}, width)
    if unproved is None or any(map(changes_between_calls, unproved)):
        return False
    return _are_multiples(unproved, width)


def _are_multiples(sizes: Sequence[Size], width: int) -> bool:
    return all(assumes(size % width, operator.eq) for size in sizes)


def _conditions(
    axis: Axis,
    stores: Sequence[Store],
    roots: Sequence[Element],
    renamed: Mapping[Atom, Size],
    width: int,
) -> list[Size] | None:
    """The symbolic sizes that `width` must divide for `packs` to hold. None if it cannot hold."""
    lane = Axis("lane", width)
    position = Axis("pack", axis.extent // width).expr() * width + lane.expr()
    multiples = [axis.extent]

    def placed(offset: Size) -> Size:
        return substitute(substitute(offset, renamed), {axis: position})

    def is_whole(offset: Size, may_repeat: bool) -> bool:
        offset = placed(offset)
        if lane not in [*leaves(offset)]:
            return may_repeat
        multiples.extend(by_position(offset - lane.expr()).values())
        step = stride(offset, lane)
        return step is not None and same(step, 1)

    def is_uniform(positions: Sequence[Element]) -> bool:
        return not any(lane in leaves(placed(x.offset)) for x in elements_of(positions))

    if expected(axis.extent) % width or not all(is_whole(store.offset, False) for store in stores):
        return None
    for x in elements_of([*roots, *(store.element for store in stores)]):
        if x.kind == "load" and not (is_uniform(x.operands) and is_whole(x.offset, True)):
            return None
    unproved = [size for size in multiples if not same(size % width, 0)]
    return None if any(expected(size) % width for size in unproved) else unproved


def best_width(
    axis: Axis,
    count: Size,
    stores: Sequence[Store],
    *roots: Element,
    renamed: Mapping[Atom, Size],
    profile: Profile,
) -> int:
    """How many of `count` elements a work-item takes at once along the axis; 1 if none pack.

    An alignment that is not proved is guarded, but not for a size that keeps changing.
    """
    if profile.is_plain:
        return 1
    elements = elements_of([*roots, *(store.element for store in stores)])
    if any(isinstance(x, Apply) and x.function in routines.NAMES for x in elements):
        return 1
    accesses: list[Load | Store] = [*stores, *(x for x in elements if isinstance(x, Load))]
    moved = [x.buffer for x in accesses if axis in leaves(substitute(x.offset, renamed))]
    if not moved:
        return 1
    # What is broadcast comes from the cache, so the large buffers choose.
    largest = max(expected(x.count) for x in moved)
    itemsize = max(x.dtype.itemsize for x in moved if 4 * expected(x.count) >= largest)
    words = len(roots) + sum(-(-x.dtype.itemsize // 4) for x in moved)
    for width in (8, 4, 2):
        fits = 4 * words * width <= 3 * profile.registers and width * itemsize <= _ACCESS_BYTES
        if not fits or len(elements) * width > _MOST_OPERATIONS:
            continue
        unproved = _conditions(axis, stores, roots, renamed, width)
        if (
            unproved is None
            or any(map(changes_between_calls, unproved))
            or (unproved and width < 4)
        ):
            continue
        if favours_within(count, _FEWEST):
            return 1
        if _are_multiples(unproved, width):
            return width
    return 1


def pack_count(axes: Sequence[Axis], width: int) -> Size:
    """The positions of the axes, when the last is walked in packs."""
    return product(x.extent // width if x is axes[-1] else x.extent for x in axes)


def emitter_at(
    kernel: Builder, axes: Sequence[Axis], position: Size, renamed: Mapping[Atom, Size], width: int
) -> Emitter:
    """Defines the axes from one of the `pack_count` positions."""
    if width == 1:
        kernel.decode(axes, position)
        return Emitter(kernel, renamed)
    pack = Axis("pack", axes[-1].extent // width)
    kernel.decode([*axes[:-1], pack], position)
    return Packed(kernel, axes[-1], pack.expr(), renamed, width)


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
        """A GPU's arithmetic is scalar, and an element must not depend on whether it is packed."""
        if name not in functions.TUNED_FOR_VECTORS:
            return super()._apply(name, operands, dtype)
        (x,) = operands
        return vector([functions.apply(name, [x.lane(k)], dtype) for k in range(x.type.width)])
