"""A GPU's map whose loads run across its stores. Those loads pass through a square of local
memory, so that both sides are coalesced."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.ir.symbolic.expected import expected
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, ceil_div, least, product
from anygpu.kernels.language import Builder, all_of, index, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Element, Map, effort, elements_of, favours_within, runs_along

_SMALL = 1 << 15  # elements, which the cache holds
_MOST_LOADS = 4


def schedule(
    work: Map, axes: Sequence[Axis], renamed: dict[Atom, Size], title: str, profile: Profile
) -> Section | None:
    """`axes` are the merged ones. None if no load would gain."""
    side = 1 << (profile.group_size.bit_length() - 1) // 2
    if profile.is_plain or len(axes) < 2 or expected(axes[-1].extent) < side:
        return None
    loads = [x for x in elements_of(x.element for x in work.stores) if x.kind == "load"]
    jumping = [x for x in loads if not x.operands and runs_along(x, axes[-1], renamed) < 0]
    for axis in (x for x in axes[:-1] if expected(x.extent) >= side):
        crossing = [x for x in jumping if runs_along(x, axis, renamed) > 0]
        if 0 < len(crossing) <= _MOST_LOADS:
            if favours_within(product(x.extent for x in axes), _SMALL):
                return None
            return _write(work, axes, axis, crossing, renamed, side, title)
    return None


def _write(
    work: Map,
    axes: Sequence[Axis],
    other: Axis,
    crossing: Sequence[Element],
    renamed: dict[Atom, Size],
    side: int,
    title: str,
) -> Section:
    kernel, inner, group = Builder(), axes[-1], side * side
    down, across = (Axis(f"{x.name}square", ceil_div(x.extent, side)) for x in (other, inner))
    outer = [*(x for x in axes[:-1] if x is not other), down, across]
    items = product(x.extent for x in outer) * group
    item, line = kernel.item(items), side + 1  # the odd length spreads a column over the banks
    squares = {
        load: kernel.array("square", register_type(load.dtype), side * line, "local")
        for load in crossing
    }
    kernel.decode(outer, item // group)
    y = kernel.define(Axis("y", side), item // side % side)
    x = kernel.define(Axis("x", side), item % side)
    with kernel.scope():
        kernel.define(other, least(down.expr() * side + x, other.extent - 1))
        kernel.define(inner, least(across.expr() * side + y, inner.extent - 1))
        emitter = Emitter(kernel, renamed)
        for load, square in squares.items():
            (square + y * line)[x] = emitter.value(load)
    kernel.barrier()
    row = kernel.define(other, down.expr() * side + y)
    column = kernel.define(inner, across.expr() * side + x)
    with kernel.when(all_of(index(row) < other.extent, index(column) < inner.extent)):
        emitter = Emitter(kernel, renamed)
        for load, square in squares.items():
            emitter.provide(load, kernel.let((square + x * line)[y]))
        emitter.run(work.stores)
    total = product(axis.extent for axis in axes) * effort(work.stores)
    return kernel.finish(title, items, total, group)
