"""Kernels for lists of tensors. Every size is an argument, and a launch takes a few tensors of the
list, so one kernel serves any list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Scope, Size, ceil_div
from anygpu.ir.symbolic.valuation import Valuation
from anygpu.kernels.kernel import Kernel, side_by_side
from anygpu.kernels.language import INDEX, Builder, Value, index, memory_type, minimum
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer

AT_ONCE = 8  # tensors in a launch
MOST_ELEMENTS = 1 << 30  # the kernels count in 32 bits
_CPU_SPAN = 8192  # elements for a work-item


class Template:
    """A kernel whose buffers and symbols are still to be chosen."""

    def __init__(
        self, sections: Sequence[Section], buffers: Sequence[Buffer], profile: Profile
    ) -> None:
        self.kernel, self._buffers = side_by_side([[x] for x in sections], profile), buffers

    def launch(self, buffers: Sequence[Buffer], numbers: Sequence[int]) -> Kernel:
        kernel, value = self.kernel, Valuation([number + 1 for number in numbers])
        chosen = dict(zip(self._buffers, buffers, strict=True))
        return replace(
            kernel,
            buffers=tuple(chosen[x] for x in kernel.buffers),
            written=frozenset(chosen[x] for x in kernel.written),
            sizes=tuple(map(value, kernel.sizes)),
            items=value(kernel.items),
            effort=value(kernel.effort),
            origins=(0,),
        )


def _numbers(count: int) -> list[Size]:
    """A symbol is at least 1, and these may be 0."""
    scope = Scope()
    return [scope.symbol(3) - 1 for _ in range(count)]


def copies(dtype: DType, profile: Profile, joins: bool) -> Template:
    """Between a matrix and its bands of columns. The buffers are the matrix and the bands. The
    numbers are the matrix's rows and columns, and then each band's start and width."""
    whole, *bands = (Buffer(dtype, 1) for _ in range(1 + AT_ONCE))
    rows, columns, *places = _numbers(2 + 2 * AT_ONCE)
    sections = []
    for band, start, width in zip(bands, places[::2], places[1::2], strict=True):
        kernel, count = Builder(), rows * width
        matrix, part = kernel.buffer(whole, joins), kernel.buffer(band, not joins)
        items, first, stop = _span(kernel, count, profile)
        for k, place, lanes in _band(kernel, first, stop, (start, width, columns), profile):
            if joins:
                matrix.store(place, part.load(k, lanes))
            else:
                part.store(k, matrix.load(place, lanes))
        sections.append(kernel.finish("join" if joins else "split", items, count))
    return Template(sections, [whole, *bands], profile)


def _band(
    kernel: Builder, first: Value, stop: Value, sizes: Sequence[Size], profile: Profile
) -> Iterator[tuple[Value, Value, int]]:
    """Positions in a band, with those in its matrix and their widths."""
    start, width, columns = map(index, sizes)
    at = kernel.variable("at", INDEX, first)
    if not profile.is_gpu:
        with kernel.when(width.equals(1)), kernel.while_(at < stop):  # as a box's edges are
            yield at, at * columns + start, 1
            at += 1
    row = kernel.variable("row", INDEX, first // width)
    with kernel.while_(at < stop):
        end = kernel.let(minimum((row + 1) * width, stop), "end")
        shift = kernel.let(row * (columns - width) + start, "shift")
        for k, lanes in _sweep(kernel, at, end, profile):
            yield k, k + shift, lanes
        at.set(end)
        row += 1


def sums(dtype: DType, profile: Profile) -> Template:
    """The buffers are the sum and its terms. The numbers are their size, and how many count."""
    result, *terms = (Buffer(dtype, 1) for _ in range(1 + AT_ONCE))
    kernel, (count, used) = Builder(), _numbers(2)
    items, first, stop = _span(kernel, count, profile)
    for k, lanes in _sweep(kernel, first, stop, profile):
        total = kernel.variable(
            "total", memory_type(dtype, lanes), kernel.buffer(terms[0]).load(k, lanes)
        )
        for number, term in enumerate(terms[1:], 1):
            with kernel.when(index(used) > number):
                total += kernel.buffer(term).load(k, lanes)
        kernel.buffer(result, written=True).store(k, total)
    return Template([kernel.finish("add_n", items, count * used)], [result, *terms], profile)


def _span(kernel: Builder, count: Size, profile: Profile) -> tuple[Size, Value, Value]:
    """How many work-items there are, and where this one's elements start and stop."""
    length = 1 if profile.is_gpu else _CPU_SPAN
    items = ceil_div(count, length)
    first = kernel.let(index(kernel.item(items)) * length, "first")
    return items, first, kernel.let(minimum(first + length, index(count)), "stop")


def _sweep(
    kernel: Builder, start: Value, stop: Value, profile: Profile
) -> Iterator[tuple[Value, int]]:
    """Positions with their widths. A GPU's work-item has one element."""
    if profile.is_gpu:
        yield start, 1
        return
    position = kernel.variable("position", INDEX, start)
    for lanes in (profile.simd_width, 1):
        with kernel.while_(position + lanes <= stop):
            yield position, lanes
            position += lanes
