"""Kernels: one section, a chain of small ones, or several side by side, with a launch size."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from anygpu.ir.symbolic.sizes import Iteration, Size, ceil_div, hint, varies
from anygpu.kernels.language import library, printer
from anygpu.kernels.language.types import INT, LONG
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section, Span
from anygpu.kernels.work import Buffer

# OpenCL promises 1024 bytes of arguments. A buffer takes 16 and a size takes 8.
ARGUMENT_BYTES = 1024
_LARGEST_INT = 2**31 - 2**24  # leaves room for the positions past a ragged edge


@dataclass(frozen=True)
class Kernel:
    """Its arguments are a region and a byte offset for each buffer, then the sizes."""

    name: str  # ends in a digest, so equal names mean equal source
    source: str
    helpers: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    sizes: tuple[Size, ...]
    items: Size  # a multiple of `group`
    group: int
    effort: Size
    origins: tuple[int, ...] = ()
    span: Span | None = None
    chains: tuple[tuple[Section, ...], ...] = field(default=(), compare=False, repr=False)

    @property
    def sections(self) -> tuple[Section, ...]:
        return tuple(section for chain in self.chains for section in chain)


@dataclass(frozen=True)
class Repeat:
    """Launches that the shim repeats for each iteration, whose number a kernel may take."""

    iteration: Iteration
    launches: Launches


Launches: TypeAlias = tuple[Kernel | Repeat, ...]


def kernels_in(launches: Launches) -> Iterator[Kernel]:
    for launch in launches:
        yield from kernels_in(launch.launches) if isinstance(launch, Repeat) else [launch]


def program_source(kernels: Iterable[Kernel]) -> str:
    listed = list(kernels)
    helpers = dict.fromkeys(helper for kernel in listed for helper in kernel.helpers)
    return "\n".join([library.PRELUDE, *helpers, *(kernel.source for kernel in listed)])


def _sizes(sections: Sequence[Section]) -> dict[str, Size]:
    wanted = [size for section in sections for size in (*section.sizes, section.items)]
    last = {str(size): size for size in span.left_out} if (span := sections[0].span) else {}
    return {str(x): x for x in wanted if not isinstance(x, int) and str(x) not in last} | last


def argument_bytes(sections: Sequence[Section]) -> int:
    return 16 * len({buffer for section in sections for buffer in section.buffers}) + 8 * len(
        _sizes(sections)
    )


def _fits_int(section: Section) -> bool:
    given = (size for size in section.sizes if not varies(size))
    sizes = (section.items, *(buffer.count for buffer in section.buffers), *given)
    return all(-_LARGEST_INT < size < _LARGEST_INT for size in (*sizes, *section.extents))


def assemble(sections: Sequence[Section], profile: Profile) -> Kernel:
    """Several sections run one after the other in a single work-group."""
    return side_by_side([sections], profile)


def fit_side_by_side(chains: Sequence[Sequence[Section]], profile: Profile) -> bool:
    """Whether one kernel can hold them, in no more local memory than one of them needs."""
    sections = [section for chain in chains for section in chain]
    needs = [{*printer.local_arrays([x]), x.wave} - {0} for x in sections]
    return (
        len({section.group or profile.group_size for section in sections}) == 1
        and len({str(x.span and x.span.iterations) for x in sections}) == 1  # they are cut as one
        and argument_bytes(sections) <= ARGUMENT_BYTES
        and set().union(*needs) in needs
    )


def side_by_side(chains: Sequence[Sequence[Section]], profile: Profile) -> Kernel:
    """For chains of which none writes what another uses. Each gets work-groups of its own."""
    sections = [section for chain in chains for section in chain]
    group = sections[0].group or profile.group_size
    buffers = tuple(dict.fromkeys(buffer for section in sections for buffer in section.buffers))
    sizes = tuple(_sizes(sections).values())
    items = group * sum(ceil_div(x[0].items, group) if len(x) == 1 else 1 for x in chains)
    is_short = all(map(_fits_int, sections)) and (len(chains) == 1 or items < _LARGEST_INT)
    index = INT if is_short else LONG
    head, body = printer.kernel_text(chains, buffers, sizes, index, group, profile)
    title = max(chains, key=lambda chain: hint(chain[0].effort))[0].title
    title += f"_and_{len(sections) - 1}_more" * (len(sections) > 1)
    name = f"{title}_{hashlib.sha256((head + body).encode()).hexdigest()[:16]}"
    costliest = sorted(sections, key=lambda section: -hint(section.effort))
    return Kernel(
        name,
        head + name + body,
        tuple(dict.fromkeys(helper for section in sections for helper in section.helpers)),
        buffers,
        frozenset(buffer for section in sections for buffer in section.written),
        sizes,
        items,
        group,
        sum(section.effort for section in sections),
        tuple(dict.fromkeys(x for section in costliest for x in section.origins)),
        min((x.span for x in sections if x.span), key=lambda x: x.longest, default=None),
        tuple(map(tuple, chains)),
    )
