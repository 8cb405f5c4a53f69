"""Kernels: one section, or a chain of small ones, with a signature and a launch size."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from anygpu.ir.symbolic.sizes import Iteration, Size, ceil_div, hint, varies
from anygpu.kernels.language import library, printer
from anygpu.kernels.language.types import INT, LONG
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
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
    sections: tuple[Section, ...] = field(default=(), compare=False, repr=False)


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
    return {str(size): size for size in wanted if not isinstance(size, int)}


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
    first, chained = sections[0], len(sections) > 1
    group = first.group or profile.group_size
    buffers = tuple(dict.fromkeys(buffer for section in sections for buffer in section.buffers))
    sizes = tuple(_sizes(sections).values())
    index = INT if all(map(_fits_int, sections)) else LONG
    head, body = printer.kernel_text(sections, buffers, sizes, index, group, profile)
    title = f"{first.title}_and_{len(sections) - 1}_more" if chained else first.title
    name = f"{title}_{hashlib.sha256((head + body).encode()).hexdigest()[:16]}"
    costliest = sorted(sections, key=lambda section: -hint(section.effort))
    return Kernel(
        name,
        head + name + body,
        tuple(dict.fromkeys(helper for section in sections for helper in section.helpers)),
        buffers,
        frozenset(buffer for section in sections for buffer in section.written),
        sizes,
        group if chained else ceil_div(first.items, group) * group,
        group,
        sum(section.effort for section in sections),
        tuple(dict.fromkeys(x for section in costliest for x in section.origins)),
        tuple(sections),
    )
