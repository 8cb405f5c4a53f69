"""One stage of a reduction on a CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anygpu.ir.symbolic.expected import expected, is_general
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Size,
    ceil_div,
    hint,
    least,
    product,
    same,
    substitute,
)
from anygpu.kernels.language import Builder, Value, Variable, functions, index, memory_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.bands import each_row
from anygpu.kernels.schedules.cpu.lookahead import is_far
from anygpu.kernels.schedules.cpu.vectors import sweep, vector_width
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.totals import (
    Method,
    Stage,
    accumulate,
    combined,
    folded,
    neutral_of,
    new_totals,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import Load, Reduction, elements_of, stride

_TASK = 32768  # elements for one work-item
_COLUMNS, _FAR_COLUMNS = 512, 3072  # sums that one work-item keeps in its first-level cache
_LINES, _FEWEST_LINES = 512, 64  # in each of those sums
_AHEAD = 1024  # elements between a prefetch and its use
_STREAMS = 4  # distant lines that are read side by side, so that a prefetcher follows each
_LIGHT = 8  # elements in an operand that waits for memory, and not for arithmetic


def choose(whole: Stage, by_rows: bool, profile: Profile) -> Method:
    if by_rows:
        return Method(_TASK, _by_rows)
    lines = _LINES
    if _is_streamed(whole) and hint(whole.outputs) <= _FAR_COLUMNS:
        # As in a vector times a matrix. Threads that share the lines each read memory in order.
        lines = -(-hint(whole.length) // (2 * profile.compute_units))
    return Method(min(max(lines, _FEWEST_LINES), _LINES), _by_columns)


def _is_streamed(stage: Stage) -> bool:
    return not is_general(stage.elements) and bool(_far(stage))


def _far(stage: Stage) -> list[Load]:
    """The loads that a light sum waits for."""
    elements = elements_of(stage.work.operands)
    loads = [x for x in elements if isinstance(x, Load) and not x.operands and is_far(x.buffer)]
    return loads if len(elements) <= _LIGHT else []


def _prefetch(emitter: Emitter, loads: Sequence[Load], along: Axis, distance: int) -> None:
    """Alone, a processor's own prefetcher gets half of the memory's speed."""
    for load in loads if emitter.width > 1 else ():
        offset = substitute(load.offset, emitter.renamed)
        if (step := stride(offset, along)) is not None:
            emitter.kernel.buffer(load.buffer).prefetch(offset + step * distance)


def _by_rows(stage: Stage, title: str, profile: Profile) -> Section:
    axes, reduced = stage.work.axes, stage.work.reduced
    is_matrix = len(axes) == len(reduced) == 1 and same(stage.bounds[0], 0)  # and not in parts
    if is_matrix and _is_streamed(stage) and hint(stage.outputs) >= _FEWEST_LINES:
        return _by_distant_rows(stage, title, profile)
    kernel = Builder()
    with each_row(kernel, stage.work.axes, stage.outputs, _TASK // stage.length) as items:
        reduce_row(kernel, stage, profile, _far(stage))
    return kernel.finish(title, items, stage.effort)


def _by_distant_rows(stage: Stage, title: str, profile: Profile) -> Section:
    """As in a matrix times a vector. Each stream reads its own part of the matrix in order."""
    kernel, work = Builder(), stage.work
    (axis,), (inner,) = work.axes, work.reduced
    first = Axis("first_row", ceil_div(axis.extent, _STREAMS))
    width = vector_width(profile, inner.extent, stage.dtype)
    with each_row(kernel, [first], first.extent, _TASK // stage.length) as items:
        places = [first.expr() + k * first.extent for k in range(_STREAMS)]
        rows: list[dict[Atom, Size]] = [
            {axis: kernel.define(Axis(f"row_{k}", axis.extent), least(at, axis.extent - 1))}
            for k, at in enumerate(places)
        ]
        sums = [(new_totals(kernel, work), new_totals(kernel, work, width)) for _ in rows]
        for emitter in sweep(kernel, stage.renamed, inner, stage.bounds, width):
            for row, (totals, vectors) in zip(rows, sums, strict=True):
                own = _moved(emitter, row)
                _prefetch(own, _far(stage), inner, _AHEAD // _STREAMS)
                accumulate(own, work, vectors if emitter.width > 1 else totals)
        for at, row, both in zip(places, rows, sums, strict=True):
            with kernel.when(index(at) < index(axis.extent)):
                _store(_moved(Emitter(kernel, stage.renamed), row), work, *both)
    return kernel.finish(title, items, stage.effort)


def _moved(emitter: Emitter, places: dict[Atom, Size]) -> Emitter:
    renamed = {x: substitute(at, places) for x, at in emitter.renamed.items()} | places
    return Emitter(emitter.kernel, renamed, emitter.axis, emitter.width)


def _store(
    emitter: Emitter, work: Reduction, totals: Sequence[Variable], vectors: Sequence[Variable]
) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.set(combined(work, total, folded(emitter.kernel, work, vector)))
    emitter.run(work.stores, *totals)


def reduce_row(kernel: Builder, stage: Stage, profile: Profile, far: Sequence[Load] = ()) -> None:
    """Vectors run along the innermost reduced axis, and are folded at the row's end."""
    work, inner = stage.work, stage.work.reduced[-1]
    width = vector_width(profile, inner.extent, stage.dtype)
    totals, vectors = new_totals(kernel, work), new_totals(kernel, work, width)
    with stage.loops(kernel, len(work.reduced) - 1):
        bounds = stage.bounds if len(work.reduced) == 1 else (0, inner.extent)
        for emitter in sweep(kernel, stage.renamed, inner, bounds, width):
            _prefetch(emitter, far, inner, _AHEAD)
            accumulate(emitter, work, vectors if emitter.width > 1 else totals)
    _store(Emitter(kernel, stage.renamed), work, totals, vectors)


def _by_columns(stage: Stage, title: str, profile: Profile) -> Section:
    """A work-item adds whole rows to a strip of totals, so memory is read in order."""
    kernel, work, dtype = Builder(), stage.work, stage.dtype
    *outer, inner = work.axes
    far = _far(stage)
    columns = _wide_strip(stage, profile) if far else _COLUMNS
    piece = Axis("piece", ceil_div(inner.extent, columns))
    items = product(axis.extent for axis in (*outer, piece))
    kernel.decode([*outer, piece], kernel.item(items))
    start = piece.expr() * columns
    bounds, column = (start, least(start + columns, inner.extent)), inner.expr() - start
    held = min(inner.extent, columns) if isinstance(inner.extent, int) else columns
    arrays = [kernel.array("totals", memory_type(dtype), held) for _ in work.operands]
    width = vector_width(profile, inner.extent, dtype)

    def across_the_strip() -> Iterator[Emitter]:
        return sweep(kernel, stage.renamed, inner, bounds, width)

    def current(width: int) -> list[Value]:
        return [kernel.let(functions.from_memory(x.load(column, width), dtype)) for x in arrays]

    def keep(totals: Sequence[Value]) -> None:
        for array, total in zip(arrays, totals, strict=True):
            array.store(column, functions.to_memory(total, dtype))

    for emitter in across_the_strip():
        keep([neutral_of(work, emitter.width)] * len(arrays))
    for lines in _lines(kernel, stage, _STREAMS if far else 1):
        for emitter in across_the_strip():
            totals = current(emitter.width)
            for line in lines:
                own = _moved(emitter, line)
                _prefetch(own, far, work.reduced[-1], -(-_AHEAD // (held * len(lines))))
                pairs = zip(totals, map(own.value, work.operands), strict=True)
                totals = [combined(work, total, value) for total, value in pairs]
            keep(totals)
    for emitter in across_the_strip():
        emitter.run(work.stores, *current(emitter.width))
    return kernel.finish(title, items, stage.effort)


def _lines(kernel: Builder, stage: Stage, together: int) -> Iterator[list[dict[Atom, Size]]]:
    """Loops over the reduced axes. Each gives the lines of one iteration, in their order."""
    if together > 1 and len(stage.work.reduced) == 1:
        (axis,), (start, stop) = stage.work.reduced, stage.bounds
        apart = (stop - start) // together
        with kernel.loop(Axis("first_line", axis.extent), start, start + apart) as first:
            lines = (Axis(f"line_{k}", axis.extent) for k in range(together))
            yield [{axis: kernel.define(x, first + k * apart)} for k, x in enumerate(lines)]
        stage = replace(stage, bounds=(start + together * apart, stop))
    with stage.loops(kernel, len(stage.work.reduced)):
        yield [{}]


def _wide_strip(stage: Stage, profile: Profile) -> int:
    """As many columns as leave each thread a strip."""
    columns = expected(stage.work.axes[-1].extent)
    shares = -(-profile.compute_units * columns // expected(stage.outputs))
    pieces = shares * -(-columns // (shares * _FAR_COLUMNS))
    return max(-(-columns // (16 * pieces)) * 16, _COLUMNS // 4)
