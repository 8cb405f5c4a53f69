"""Let loops that differ only in where they read share a kernel, as a layer's two directions do.

Their kernels are the longest to build. The few offsets that differ become arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anygpu.compiler.forms import Form
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import Flag, Size, by_position
from anygpu.kernels.schedules.shared.recurrence import Recurrence
from anygpu.kernels.work import Buffer, Element, Load, Position, elements_of

_MOST_VARIANTS = 8


class _LooseForm(Form):
    """It leaves out each load's `shift`: the part of its offset that only the iteration moves."""

    def __init__(self, work: Recurrence) -> None:
        self.work, self.shifts = work, dict[Element, Size]()
        self.has_lookups = False
        super().__init__(work)

    def _fields(self, x: Any) -> tuple[object, ...]:
        self.has_lookups |= isinstance(x, (Load, Position)) and bool(x.operands)
        if isinstance(x, Load):
            terms, iteration = by_position(x.offset), self.work.iteration
            self.shifts[x] = terms.get((), 0) + terms.get((iteration,), 0) * iteration.expr()
            x = replace(x, offset=x.offset - self.shifts[x])
        return super()._fields(x)


def as_twins(loops: Mapping[int, Recurrence]) -> dict[int, Recurrence]:
    """The same computations, of which those of one loose form give the same source."""
    families: dict[object, dict[int, _LooseForm]] = {}
    for number, work in loops.items() if len(loops) > 1 else ():
        form = _LooseForm(work)
        # A position that comes from data holds its own elements, which would not be replaced.
        if not form.has_lookups and not any(is_general(x.count) for x in form.buffers):
            families.setdefault(form.key, {})[number] = form
    found = dict(loops)
    for family in families.values():
        own = {number: list(form.shifts.values()) for number, form in family.items()}
        variants = list({str(shifts): shifts for shifts in own.values()}.values())
        for number, form in family.items() if 1 < len(variants) <= _MOST_VARIANTS else ():
            new: dict[Element, Element] = {}
            for (x, old), shift in zip(
                form.shifts.items(), _chosen(own[number], variants), strict=True
            ):
                new[x] = replace(x, offset=x.offset - old + shift)
            found[number] = _with_elements(form.work, new)
    return found


def _chosen(own: Sequence[Size], variants: Sequence[Sequence[Size]]) -> list[Size]:
    """Equal to `own`, but written alike for each of the variants."""
    first, *others = variants
    flags = [Flag(k, str(x) == str(own)).expr() for k, x in enumerate(others)]
    return [
        shift + sum(flag * (other[k] - shift) for flag, other in zip(flags, others, strict=True))
        for k, shift in enumerate(first)
    ]


def _with_elements(x: Any, new: dict[Element, Element]) -> Any:
    if isinstance(x, Element):
        for y in elements_of([x], new):
            new[y] = replace(y, operands=tuple(new[operand] for operand in y.operands))
        return new[x]
    if isinstance(x, tuple):
        return tuple(_with_elements(part, new) for part in x)
    if isinstance(x, Buffer) or not dataclasses.is_dataclass(x):
        return x
    fields: Any = x
    return replace(fields, **{name: _with_elements(part, new) for name, part in vars(x).items()})
