"""A GPU's map whose loads run across its stores. Those loads pass through a square of local
memory, so that both sides are coalesced."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.ir.sizes import Atom, Axis, Size, ceil_div, hint, least, product
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Element, Map, effort, elements_of, roughly_within, runs_along

_SMALL = 1 << 15  # elements, which the cache holds
_MOST_LOADS = 4


def schedule(
    work: Map, axes: Sequence[Axis], renamed: dict[Atom, Size], title: str, profile: Profile
) -> Section | None:
    """`axes` are the merged ones. None if no load would gain."""
    side = 1 << (profile.group_size.bit_length() - 1) // 2
    if profile.is_plain or len(axes) < 2 or hint(axes[-1].extent) < side:
        return None
    loads = [x for x in elements_of(x.element for x in work.stores) if x.kind == "load"]
    jumping = [x for x in loads if not x.operands and runs_along(x, axes[-1], renamed) < 0]
    for axis in (x for x in axes[:-1] if hint(x.extent) >= side):
        crossing = [x for x in jumping if runs_along(x, axis, renamed) > 0]
        if 0 < len(crossing) <= _MOST_LOADS:
            if roughly_within(product(x.extent for x in axes), _SMALL):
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
    code, inner, group = Code(), axes[-1], side * side
    down, across = (Axis(f"{x.name}square", ceil_div(x.extent, side)) for x in (other, inner))
    outer = [*(x for x in axes[:-1] if x is not other), down, across]
    items = product(x.extent for x in outer) * group
    item = Axis("item", items).expr()
    for k, load in enumerate(crossing):  # the odd width spreads a column over the banks
        code.line(f"__local {functions.register_type(load.dtype)} square{k}[{side}][{side + 1}];")
    code.decode(outer, item // group)
    y = code.define(Axis("y", side), item // side % side)
    x = code.define(Axis("x", side), item % side)
    with code.block():
        code.define(other, least(down.expr() * side + x, other.extent - 1))
        code.define(inner, least(across.expr() * side + y, inner.extent - 1))
        emitter = Emitter(code, renamed)
        for k, load in enumerate(crossing):
            code.line(f"square{k}[y][x] = {emitter.value(load)};")
    code.line("barrier(CLK_LOCAL_MEM_FENCE);")
    code.define(other, down.expr() * side + y)
    code.define(inner, across.expr() * side + x)
    inside = " && ".join(f"{axis.name} < {code.index(axis.extent)}" for axis in (other, inner))
    with code.block(f"if ({inside})"):
        emitter = Emitter(code, renamed)
        for k, load in enumerate(crossing):
            c_type = functions.register_type(load.dtype)
            emitter.provide(load, code.variable(c_type, f"square{k}[x][y]"))
        emitter.run(work.stores)
    total = product(axis.extent for axis in axes) * effort(work.stores)
    return code.finish(title, items, total, group)
