"""Kernels: one section, or a chain of small ones, with a signature and a launch size."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from anygpu.ir.sizes import Size, Turn, ceil_div, hint, same, varies
from anygpu.kernels.language import functions
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer

# OpenCL promises 1024 bytes of arguments. A buffer takes 16 and a size takes 8.
ARGUMENT_BYTES = 1024
_LARGEST_INT = 2**31 - 2**24  # leaves room for the positions past a ragged edge

_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define GLUE(a, b) a##b
#define JOIN(a, b) GLUE(a, b)
#define uindex JOIN(u, index)
#define indices(width) JOIN(index, width)
#define to_index(width, x) JOIN(convert_, indices(width))(x)
#if defined(cl_khr_subgroups) && __OPENCL_C_VERSION__ >= 200
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#define SUBGROUPS
#elif defined(cl_intel_subgroups)
#define SUBGROUPS
#endif
#ifdef MESA
// Mesa 22.3 wrongly compares a widened int with a constant. Adding a 0 that it cannot see stops it.
#define convert_long(x) (convert_long(x) + (long)(get_work_dim() - 1))
#define convert_long4(x) (convert_long4(x) + (long)(get_work_dim() - 1))
#endif
#ifdef __clang__
#define ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")
#define PREFETCH(address) __builtin_prefetch(address)
#define STREAM(value, address) __builtin_nontemporal_store(value, address)
#else
#define ROLLED
#define PREFETCH(address)
#define STREAM(value, address) (*(address) = (value))
#endif
"""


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
    """Launches that the shim repeats for each value of a turn. A kernel's size may be that turn."""

    turn: Turn
    launches: Launches


Launches: TypeAlias = tuple[Kernel | Repeat, ...]


def kernels_in(launches: Launches) -> Iterator[Kernel]:
    for launch in launches:
        yield from kernels_in(launch.launches) if isinstance(launch, Repeat) else [launch]


def program_source(kernels: Iterable[Kernel]) -> str:
    listed = list(kernels)
    helpers = dict.fromkeys(helper for kernel in listed for helper in kernel.helpers)
    return "\n".join([_PRELUDE, *helpers, *(kernel.source for kernel in listed)])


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
    buffers = {
        b: k
        for k, b in enumerate(dict.fromkeys(b for section in sections for b in section.buffers))
    }
    sizes = _sizes(sections)
    arguments = {key: f"size{k}" for k, key in enumerate(sizes)}

    lines: list[str] = []
    for section in sections:
        items = arguments.get(str(section.items), str(section.items))
        opening = [
            f"__global {'' if buffer in section.written else 'const '}{c_type} *const b{k} = "
            f"(__global {c_type} *)(region{buffers[buffer]} + offset{buffers[buffer]});"
            for k, buffer in enumerate(section.buffers)
            for c_type in [functions.memory_type(buffer.dtype)]
        ]
        opening += [f"const index n{k} = {arguments[str(x)]};" for k, x in enumerate(section.sizes)]
        if not chained:
            opening.append("const index item = get_global_id(0);")
            if not same(section.items % group, 0):
                opening.append(f"if (item >= {items}) return;")
            lines += [*opening, *section.body]
            continue
        start = "get_local_id(0)" if profile.is_gpu else "0"
        opening.append(f"for (index item = {start}; item < {items}; item += {group}) {{")
        inside = [*opening, *(f"  {line}" for line in section.body), "}"]
        lines += [f"{{  // {section.title}", *(f"  {line}" for line in inside), "}"]
        if profile.is_gpu and section is not sections[-1]:
            lines.append("barrier(CLK_GLOBAL_MEM_FENCE);")

    parameters = [f"__global char *region{k}, const ulong offset{k}" for k in buffers.values()]
    parameters += [f"const long {name}" for name in arguments.values()]
    attributes = f"reqd_work_group_size({group}, 1, 1)"
    if not profile.is_gpu:  # the code is vectorised already: Intel's compiler must not try again
        attributes += f", vec_type_hint(float{profile.simd_width})"
    index = "int" if all(map(_fits_int, sections)) else "long"
    head = f"\n#undef index\n#define index {index}\n__kernel __attribute__(({attributes}))\nvoid "
    body = (
        "(\n    "
        + ",\n    ".join(parameters)
        + ") {\n"
        + "".join(f"  {x}\n" for x in lines)
        + "}\n"
    )
    title = f"{first.title}_and_{len(sections) - 1}_more" if chained else first.title
    name = f"{title}_{hashlib.sha256((head + body).encode()).hexdigest()[:16]}"
    costliest = sorted(sections, key=lambda section: -hint(section.effort))
    return Kernel(
        name,
        head + name + body,
        tuple(dict.fromkeys(helper for section in sections for helper in section.helpers)),
        tuple(buffers),
        frozenset(buffer for section in sections for buffer in section.written),
        tuple(sizes.values()),
        group if chained else ceil_div(first.items, group) * group,
        group,
        sum(section.effort for section in sections),
        tuple(dict.fromkeys(x for section in costliest for x in section.origins)),
        tuple(sections),
    )
