"""Explicit vectors along an axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Atom, Axis, Size, same, substitute
from anygpu.kernels.language import Builder, Value, index, register_type, vector
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, first_lane
from anygpu.kernels.work import Element, Load, elements_of


def vector_width(profile: Profile, extent: Size, dtype: DType | None = None) -> int:
    """The widest vector that an axis fills, or half of it if a short axis then has no rest."""
    width = profile.simd_width // (2 if dtype and register_type(dtype).itemsize == 8 else 1)
    while isinstance(extent, int) and width > extent:
        width //= 2
    is_halved = isinstance(extent, int) and extent < 4 * width and 4 <= extent % width == width // 2
    return width // 2 if is_halved else width


def sweep(
    kernel: Builder, renamed: Mapping[Atom, Size], axis: Axis, bounds: tuple[Size, Size], width: int
) -> Iterator[Emitter]:
    """Along an axis: it yields in a loop over vectors, then in one over the elements that are left.

    The start is a multiple of the width.
    """
    with kernel.scope():
        position = kernel.cursor(axis, bounds[0])
        stop = kernel.let(index(bounds[1]), "stop")
        with kernel.while_(position + width <= stop):
            yield Emitter(kernel, renamed, axis, width, is_aligned=True)
            position += width
        if not same(axis.extent % width, 0):
            with kernel.while_(position < stop, unroll="rolled"):
                yield Emitter(kernel, renamed)
                position += 1


def aligned(
    kernel: Builder, renamed: Mapping[Atom, Size], axis: Axis, chunk: Size, width: int
) -> Emitter:
    """For the vector at `chunk * width`. Knowing that start, remainders often stay contiguous."""
    lane = first_lane(kernel, width)
    return Emitter(kernel, {**renamed, axis: chunk * width + lane.expr()}, lane, width)


def prefetch(kernel: Builder, element: Element, at: Mapping[Atom, Size]) -> None:
    """For reads that jump further than a CPU's own prefetcher follows."""
    for load in elements_of([element]):
        if isinstance(load, Load) and not load.operands:
            kernel.buffer(load.buffer).prefetch(substitute(load.offset, at))


def transposed(kernel: Builder, lines: list[Value]) -> list[Value]:
    """A square of vectors, turned by repeatedly splitting even and odd lanes."""
    for _ in range(len(lines).bit_length() - 1):
        pairs = list(zip(lines[::2], lines[1::2], strict=True))
        lines = [kernel.let(vector([a.half("even"), b.half("even")])) for a, b in pairs]
        lines += [kernel.let(vector([a.half("odd"), b.half("odd")])) for a, b in pairs]
    return lines
