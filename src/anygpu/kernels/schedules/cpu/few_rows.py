"""A few rows times a large matrix on a CPU, as in decoding a prompt or a beam of tokens.

Reading the matrix is then all the cost. So it is read once, in its own order, and is not packed.
"""

from __future__ import annotations

from collections.abc import Iterator

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, hint, least, same
from anygpu.kernels.language import Builder, Pointer, call, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.lookahead import is_far
from anygpu.kernels.schedules.cpu.panels import is_transposed
from anygpu.kernels.schedules.cpu.vectors import aligned, prefetch, sweep
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Contraction, Load, effort, is_affine, runs_along

_MOST_ROWS = 8
_FEWEST_COLUMNS = 256
_COLUMNS = 512  # of totals that a work-item keeps
_STREAMS = 4  # lines of the matrix that are read side by side


def takes(work: Contraction, profile: Profile) -> bool:
    rows, along = work.m.extent, work.k if is_transposed(work) else work.n
    return (
        isinstance(rows, int)
        and rows <= _MOST_ROWS
        and isinstance(work.b, Load)
        and not (work.sample or is_general(work.volume))
        and work.b.dtype == FLOAT32
        and is_far(work.b.buffer)
        and not (work.skips_zero_rows or work.b.operands)
        and all(is_affine(x, work.k) for x in (work.a, work.b))
        and runs_along(work.b, along) > 0
        and same(along.extent % profile.simd_width, 0)
        and hint(work.n.extent) >= _FEWEST_COLUMNS
    )


def schedule(work: Contraction, title: str, profile: Profile) -> Section:
    kernel, width, n = Builder(), profile.simd_width, work.n.extent
    shares = ceil_div(hint(n), _COLUMNS * profile.compute_units) * profile.compute_units
    columns = hint(ceil_div(hint(n), shares * width)) * width
    piece = Axis("piece", ceil_div(n, columns))
    items = work.batch.extent * piece.extent
    kernel.decode([work.batch, piece], kernel.item(items))
    left = kernel.define(Axis("left", n), piece.expr() * columns)
    right = kernel.define(Axis("right", n + 1), least(left + columns, n))
    array = kernel.array("totals", register_type(FLOAT32), hint(work.m.extent) * columns)
    totals = [array + row * columns for row in range(hint(work.m.extent))]
    (_by_columns if is_transposed(work) else _by_lines)(kernel, work, totals, left, right, width)
    with kernel.loop(work.m, 0, work.m.extent) as row:
        at = row * columns + work.n.expr() - left
        for emitter in sweep(kernel, {}, work.n, (left, right), width):
            emitter.run(work.stores, kernel.let(array.load(at, emitter.width)))
    each = work.k.extent + effort(work.stores)
    return kernel.finish(title, items, work.batch.extent * work.m.extent * n * each)


def _groups(
    kernel: Builder, axis: Axis, start: Size, stop: Size, size: int
) -> Iterator[list[Size]]:
    """A loop over groups of neighbours, then one over those that are left."""
    whole = start + (stop - start) // size * size
    for bounds, count in (((start, whole), size), ((whole, stop), 1)):
        if not same(*bounds):
            with kernel.loop(Axis("first", axis.extent), *bounds, count) as first:
                yield [kernel.define(Axis(f"at_{k}", axis.extent), first + k) for k in range(count)]


def _by_lines(
    kernel: Builder, work: Contraction, totals: list[Pointer], left: Size, right: Size, width: int
) -> None:
    """The matrix is contiguous along n: each of its lines is added to all the totals."""
    chunks, vector = Axis("chunk", work.n.extent // width), register_type(FLOAT32, width)
    zeros = kernel.variable("zeros", vector, 0)
    with kernel.loop(chunks, left // width, right // width) as chunk:
        for row in totals:
            row.store(chunk * width - left, zeros)
    for lines in _groups(kernel, work.k, 0, work.k.extent, _STREAMS):
        factors = [
            [Emitter(kernel, {work.m: row, work.k: k}).value(work.a) for k in lines]
            for row in range(len(totals))
        ]
        with kernel.loop(chunks, left // width, right // width) as chunk:
            loaded = []
            for k in lines:
                prefetch(kernel, work.b, {work.k: k + _STREAMS, work.n: chunk * width})
                loaded.append(aligned(kernel, {work.k: k}, work.n, chunk, width).value(work.b))
            for row, own in zip(totals, factors, strict=True):
                total = row.load(chunk * width - left, width)
                for a, b in zip(own, loaded, strict=True):
                    total = call("fma", a.splat(width), b, total)
                row.store(chunk * width - left, total)


def _by_columns(
    kernel: Builder, work: Contraction, totals: list[Pointer], left: Size, right: Size, width: int
) -> None:
    """The matrix is contiguous along k: each total is a dot product."""
    chunks, vector = Axis("chunk", work.k.extent // width), register_type(FLOAT32, width)
    for columns in _groups(kernel, work.n, left, right, 2):
        sums = {
            (row, k): kernel.variable(f"sum_{row}_{k}", vector, 0)
            for row in range(len(totals))
            for k in range(len(columns))
        }
        with kernel.loop(chunks, 0, chunks.extent) as chunk:
            loaded = []
            for n in columns:
                prefetch(kernel, work.b, {work.n: n + 2, work.k: chunk * width})
                loaded.append(aligned(kernel, {work.n: n}, work.k, chunk, width).value(work.b))
            for row in range(len(totals)):
                a = aligned(kernel, {work.m: row}, work.k, chunk, width).value(work.a)
                for k, b in enumerate(loaded):
                    sums[row, k].set(call("fma", a, b, sums[row, k]))
        for (row, k), total in sums.items():
            while total.type.width > 1:
                halves = total.half("lo") + total.half("hi")
                total = kernel.variable("folded", halves.type, halves)
            totals[row][columns[k] - left] = total
