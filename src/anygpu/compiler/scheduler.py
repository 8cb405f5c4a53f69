"""Scheduling each form of work once. Identical layers differ only in their buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from anygpu.compiler.chains import runs_alone
from anygpu.compiler.forms import Form
from anygpu.compiler.fusion.generate import title_of
from anygpu.kernels.kernel import Kernel, assemble
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import families
from anygpu.kernels.schedules.cpu import recurrence as recurrence_cpu
from anygpu.kernels.schedules.gpu import recurrence as recurrence_gpu
from anygpu.kernels.schedules.shared.attention import Pass
from anygpu.kernels.schedules.shared.recurrence import Recurrence
from anygpu.kernels.schedules.shared.rows import Rows
from anygpu.kernels.section import Access, Section
from anygpu.kernels.work import Buffer, Work

Announce: TypeAlias = Callable[[Kernel], None]
_AnyWork: TypeAlias = Work | Rows | Pass | Recurrence


class Scheduler:
    """Serves one program, whose guards therefore include those of every schedule that it reuses."""

    def __init__(self, profile: Profile, announce: Announce | None = None) -> None:
        """`announce` gets each kernel that is known before the program's order is."""
        self.profile, self._announce = profile, announce
        self._known: dict[object, tuple[Sequence[Buffer], Sequence[Section]]] = {}

    def sections(self, work: _AnyWork) -> list[Section]:
        form = Form(work)
        if known := self._known.get(form.key):
            return _on_buffers(known[1], dict(zip(known[0], form.buffers, strict=True)))
        sections = self._schedule(work)
        self._known[form.key] = list(form.buffers), tuple(sections)
        for section in sections:
            if self._announce and runs_alone(section, self.profile):
                self._announce(assemble([section], self.profile))
        return sections

    def _schedule(self, work: _AnyWork) -> list[Section]:
        if isinstance(work, Recurrence):
            family = recurrence_gpu if self.profile.is_gpu else recurrence_cpu
            return list(family.schedule(work, self.profile))
        title = work.title if isinstance(work, Pass) else title_of(work)
        return families.schedule(work, title, self.profile)


def _on_buffers(sections: Sequence[Section], new: dict[Buffer, Buffer]) -> list[Section]:
    """Their scratch buffers are made anew. A tunable keeps its work, which runs only by itself."""

    def moved(buffer: Buffer) -> Buffer:
        return new.get(buffer) or new.setdefault(buffer, Buffer(buffer.dtype, buffer.count))

    return [
        replace(
            x,
            buffers=tuple(map(moved, x.buffers)),
            written=frozenset(map(moved, x.written)),
            accesses=tuple(Access(moved(access.buffer), *access[1:]) for access in x.accesses),
            partials=x.partials
            and replace(
                x.partials, values=moved(x.partials.values), counts=moved(x.partials.counts)
            ),
        )
        for x in sections
    ]
