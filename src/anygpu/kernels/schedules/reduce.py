"""The reduce family. A long reduction runs in stages, which keeps sums accurate and cores busy.

There are no atomics: the order of a sum depends only on the sizes and the profile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from anygpu.ir.build import neutral
from anygpu.ir.dtypes import BOOL, FLOATS, DType
from anygpu.ir.positions import ravel, unravel
from anygpu.ir.sizes import (
    Atom,
    Axis,
    Size,
    as_factor,
    ceil_div,
    greatest,
    hint,
    least,
    product,
    substitute,
)
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.language.functions import Spelling
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Element,
    Reduction,
    Store,
    effort,
    load,
    merge_axes,
    offsets_of,
    roughly_within,
    runs_along,
)

_CPU_TASK = 32768  # elements for one work-item
_CPU_COLUMNS = 512  # sums that one work-item keeps in its first-level cache
_GPU_COLUMNS = 16  # totals of one work-group: in float32, a line of the cache


@dataclass(frozen=True)
class Stage:
    """One stage: the work, with the range of the first reduced axis that each total covers."""

    work: Reduction
    renamed: dict[Atom, Size]
    bounds: tuple[Size, Size]
    length: Size  # the most elements in one total
    code: Code

    @property
    def outputs(self) -> Size:
        return product(axis.extent for axis in self.work.axes)

    @property
    def dtype(self) -> DType:
        return self.work.operand.dtype

    def names(self, stem: str) -> list[str]:
        """One for each operand."""
        return [f"{stem}_{k}" for k in range(len(self.work.operands))]

    def start(self, stem: str, width: int = 1) -> list[str]:
        spelling = Spelling(width, self.code.helpers)
        for name in self.names(stem):
            self.code.line(f"{spelling.type(self.dtype)} {name} = {self.neutral(spelling)};")
        return self.names(stem)

    def neutral(self, spelling: Spelling) -> str:
        number = functions.constant(neutral(self.work.function, self.dtype), self.dtype)
        return spelling.splat(number, self.dtype)

    def combine(self, a: str, b: str, width: int = 1) -> str:
        return Spelling(width, self.code.helpers).apply(self.work.function, [a, b], self.dtype)

    def accumulate(self, emitter: Emitter, names: Sequence[str]) -> None:
        for name, operand in zip(names, self.work.operands, strict=True):
            value = emitter.value(operand)
            self.code.line(f"{name} = {self.combine(name, value, emitter.width)};")

    def loops(self, count: int) -> ExitStack:
        """Open loops over the first `count` reduced axes."""
        stack = ExitStack()
        for k, axis in enumerate(self.work.reduced[:count]):
            bounds = self.bounds if k == 0 else (0, axis.extent)
            stack.enter_context(self.code.loop(axis, *bounds))
        return stack


def schedule(work: Reduction, title: str, profile: Profile) -> list[Section]:
    offsets = offsets_of(work.stores, *work.operands)
    kept, renamed = merge_axes(work.axes, offsets)
    reduced, renamed_reduced = merge_axes(work.reduced, offsets)
    merged = replace(work, axes=tuple(kept), reduced=tuple(reduced))
    renamed |= renamed_reduced
    length = product(axis.extent for axis in reduced)
    by_rows = not kept or (
        runs_along(work.operand, reduced[-1], renamed) > runs_along(work.operand, kept[-1], renamed)
    )
    whole = Stage(merged, renamed, (0, reduced[0].extent), length, Code(profile.is_gpu))
    shares = profile.is_gpu and not by_rows and _shares_columns(whole, profile)
    limit = _longest_share(whole, profile) if shares else _longest_total(whole, by_rows, profile)
    if roughly_within(length, 2 * limit):
        return [_write(whole, by_rows, shares, title, profile)]

    rest = product(axis.extent for axis in reduced[1:])
    if len(reduced) > 2 and hint(rest) > 2 * limit:  # parts of the first axis would be too long
        flat = Axis("r_flat", as_factor(product(axis.extent for axis in reduced[:-1])))
        coordinates = unravel(flat.expr(), tuple(axis.extent for axis in reduced[:-1]))
        places: dict[Atom, Size] = dict(zip(reduced, coordinates, strict=False))
        renamed = {axis: substitute(position, places) for axis, position in renamed.items()}
        reduced, rest = [flat, reduced[-1]], reduced[-1].extent
    chunk = greatest(limit // rest, 1)
    part = Axis("part", as_factor(ceil_div(reduced[0].extent, chunk)))
    partials = [Buffer(whole.dtype, part.extent * whole.outputs) for _ in work.operands]

    def place(axes: tuple[Axis, ...], which: Axis) -> Size:
        order = (*axes, which) if by_rows else (which, *axes)
        return ravel([axis.expr() for axis in order], tuple(axis.extent for axis in order))

    stores = tuple(
        Store(buffer, place(merged.axes, part), Element("total", whole.dtype, detail=k))
        for k, buffer in enumerate(partials)
    )
    start = part.expr() * chunk
    first = replace(
        whole,
        work=replace(merged, axes=(part, *kept), reduced=tuple(reduced), stores=stores),
        renamed=renamed,
        bounds=(start, least(start + chunk, reduced[0].extent)),
        length=chunk * rest,
    )
    parts = Axis("r0", part.extent)
    operand, *others = (load(buffer, place(work.axes, parts)) for buffer in partials)
    second = replace(work, reduced=(parts,), operand=operand, others=tuple(others))
    step = _write(first, by_rows, shares, f"{title}_part", profile)
    return [step, *schedule(second, title, profile)]


def _longest_total(whole: Stage, by_rows: bool, profile: Profile) -> int:
    if not profile.is_gpu:
        return _CPU_TASK if by_rows else 512
    if by_rows:
        return 32 * profile.group_size
    return 32 if _is_narrow(whole, profile) else 512


def _longest_share(whole: Stage, profile: Profile) -> int:
    """Shorter parts where that gives each compute unit a few groups, and repays a second launch."""
    count, each = whole.outputs * whole.length, 64
    if isinstance(count, int) and count >= 1 << 18:
        each = min(max(count // (4 * profile.group_size * profile.compute_units), 16), each)
    return each * profile.group_size // _GPU_COLUMNS


def _is_narrow(stage: Stage, profile: Profile) -> bool:
    """Whether a work-item for each total would leave the device short of work."""
    return roughly_within(stage.outputs, 4 * profile.group_size * profile.compute_units)


def _shares_columns(stage: Stage, profile: Profile) -> bool:
    """Tiny sums stay free of barriers, so that they can share a launch with their neighbours."""
    if profile.is_plain or roughly_within(stage.length, 32) or not _is_narrow(stage, profile):
        return False
    return not roughly_within(stage.outputs * stage.length, 32 * profile.group_size)


def _write(stage: Stage, by_rows: bool, shares: bool, title: str, profile: Profile) -> Section:
    work, group = stage.work, profile.group_size * profile.is_gpu
    if not profile.is_gpu:
        items = _cpu_rows(stage, profile) if by_rows else _cpu_columns(stage, profile)
    elif by_rows and not profile.is_plain and not roughly_within(stage.length, 32):
        lanes = min(32, group) if roughly_within(stage.length, 512) else group
        items = _gpu_together(stage, lanes, 1, profile)
    elif shares:
        items = _gpu_together(stage, max(group // _GPU_COLUMNS, 1), _GPU_COLUMNS, profile)
    else:
        items, group = _gpu_alone(stage), 0
    total = stage.outputs * (stage.length * (effort((), *work.operands) + 1) + effort(work.stores))
    return stage.code.finish(title, items, total, group)


def _overlap_loads(stage: Stage) -> None:
    """A GPU waits for each turn's loads, unless the loop that follows is unrolled."""
    if effort((), *stage.work.operands) <= 24:
        stage.code.line("#pragma unroll 4")


def _gpu_alone(stage: Stage) -> Size:
    """A work-item for each total. Neighbours read neighbouring elements."""
    code, work = stage.code, stage.work
    code.decode(work.axes, Axis("item", stage.outputs).expr())
    totals = stage.start("total")
    if len(work.reduced) == 1:
        _overlap_loads(stage)
    with stage.loops(len(work.reduced)):
        stage.accumulate(Emitter(code, stage.renamed), totals)
    Emitter(code, stage.renamed).run(work.stores, *totals)
    return stage.outputs


def _gpu_together(stage: Stage, lanes: int, apart: int, profile: Profile) -> Size:
    """`lanes` work-items stride along each total's elements, then combine in local memory.

    They are `apart` slots from each other, and those between them have the neighbouring totals.
    """
    code, work, group = stage.code, stage.work, profile.group_size
    items = ceil_div(stage.outputs, group // lanes) * group
    item, arrays = Axis("item", items).expr(), stage.names("totals")
    for array in arrays:
        code.line(f"__local {functions.register_type(stage.dtype)} {array}[{group}];")
    code.line("const int slot = get_local_id(0);")
    lane = code.define(Axis("lane", lanes), item // apart % lanes)
    # Surplus work-items repeat the last total, because all must reach the barriers.
    wanted = item // (apart * lanes) * apart + item % apart
    row = code.define(Axis("row", stage.outputs), least(wanted, stage.outputs - 1))
    code.decode(work.axes, row)
    totals = stage.start("total")
    rest = product(axis.extent for axis in work.reduced[1:])
    flat = Axis("flat", work.reduced[0].extent * rest)
    _overlap_loads(stage)
    with code.loop(flat, stage.bounds[0] * rest + lane, stage.bounds[1] * rest, lanes):
        code.decode(work.reduced, flat.expr())
        stage.accumulate(Emitter(code, stage.renamed), totals)
    join_lanes(stage, totals, arrays, lanes, profile, apart)
    with code.block(f"if (lane == 0 && {code.index(wanted)} == row)"):
        Emitter(code, stage.renamed).run(work.stores, *totals)
    return items


def join_lanes(
    stage: Stage,
    totals: Sequence[str],
    arrays: Sequence[str],
    lanes: int,
    profile: Profile,
    apart: int = 1,
) -> None:
    """Leaves each row's totals in its `lane` 0. Each local array has a place for each `slot`."""
    code, pairs = stage.code, list(zip(arrays, totals, strict=True))
    # Which work-items form a subgroup is the driver's choice, so all must have the same row.
    is_whole = profile.subgroups and lanes == profile.group_size
    if function := is_whole and _subgroup_function(stage):
        code.line("#if defined(SUBGROUPS) && !defined(NO_SUBGROUPS)")
        for array, total in pairs:
            code.line(f"{total} = {function}({total});")
            code.line(f"if (get_sub_group_local_id() == 0) {array}[get_sub_group_id()] = {total};")
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
        with code.block("if (lane == 0)"):
            for array, total in pairs:
                code.line(f"{total} = {array}[0];")
                with code.block("for (uint other = 1; other < get_num_sub_groups(); other++)"):
                    code.line(f"{total} = {stage.combine(total, f'{array}[other]')};")
        code.line("#else")
    for array, total in pairs:
        code.line(f"{array}[slot] = {total};")
    with code.block(f"for (int reach = {lanes // 2}; reach > 0; reach /= 2)"):
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
        for array, total in pairs:
            combined = stage.combine(total, f"{array}[slot + reach{f' * {apart}' * (apart > 1)}]")
            code.line(f"if (lane < reach) {array}[slot] = {total} = {combined};")
    if function:
        code.line("#endif")


def _subgroup_function(stage: Stage) -> str | None:
    """OpenCL has none for products or short types, and its extremes of floats may drop a NaN."""
    if stage.dtype.itemsize < 4 or (stage.dtype in FLOATS and stage.work.function != "add"):
        return None
    name = {"add": "add", "minimum": "min", "maximum": "max"}.get(stage.work.function)
    return name and f"sub_group_reduce_{name}"


def _cpu_rows(stage: Stage, profile: Profile) -> Size:
    code, work = stage.code, stage.work
    rows_per_item = greatest(_CPU_TASK // stage.length, 1)
    items = ceil_div(stage.outputs, rows_per_item)
    first = Axis("item", items).expr() * rows_per_item
    last = least(first + rows_per_item, stage.outputs)
    with code.loop(Axis("row", stage.outputs), first, last) as row:
        code.decode(work.axes, row)
        reduce_row(stage, profile)
    return items


def reduce_row(stage: Stage, profile: Profile) -> None:
    """On a CPU. Vectors run along the innermost reduced axis, and are folded at the row's end."""
    code, work, inner = stage.code, stage.work, stage.work.reduced[-1]
    width = vector_width(profile, inner.extent, stage.dtype)
    totals, vectors = stage.start("total"), stage.start("lanes", width)

    def accumulate(emitter: Emitter) -> None:
        stage.accumulate(emitter, vectors if emitter.width > 1 else totals)

    with stage.loops(len(work.reduced) - 1):
        bounds = stage.bounds if len(work.reduced) == 1 else (0, inner.extent)
        sweep(code, stage.renamed, inner, bounds, width, accumulate)
    for total, vector in zip(totals, vectors, strict=True):
        code.line(f"{total} = {stage.combine(total, _folded(stage, vector, width))};")
    Emitter(code, stage.renamed).run(work.stores, *totals)


def _folded(stage: Stage, vector: str, width: int) -> str:
    while width > 1:
        width //= 2
        halves = stage.combine(f"{vector}.lo", f"{vector}.hi", width)
        # Halves of a vector of bools are 0 or -1 even when they are scalars.
        halves = f"({halves}) & 1" if stage.dtype == BOOL and width == 1 else halves
        vector = stage.code.variable(functions.register_type(stage.dtype, width), halves, "folded")
    return vector


def _cpu_columns(stage: Stage, profile: Profile) -> Size:
    """A work-item adds whole rows to a strip of totals, so memory is read in order."""
    code, work, dtype, arrays = stage.code, stage.work, stage.dtype, stage.names("totals")
    *outer, inner = work.axes
    piece = Axis("piece", ceil_div(inner.extent, _CPU_COLUMNS))
    items = product(axis.extent for axis in (*outer, piece))
    code.decode([*outer, piece], Axis("item", items).expr())
    start = piece.expr() * _CPU_COLUMNS
    bounds = (start, least(start + _CPU_COLUMNS, inner.extent))
    width, column = vector_width(profile, inner.extent, dtype), code.index(inner.expr() - start)
    held = min(inner.extent, _CPU_COLUMNS) if isinstance(inner.extent, int) else _CPU_COLUMNS
    for array in arrays:
        code.line(f"{functions.memory_type(dtype)} {array}[{held}];")

    def current(emitter: Emitter) -> list[str]:
        texts = (emitter.spelling.from_memory(emitter.read(x, column), dtype) for x in arrays)
        return [code.variable(emitter.spelling.type(dtype), text, "total") for text in texts]

    def keep(emitter: Emitter, texts: Sequence[str]) -> None:
        for array, text in zip(arrays, texts, strict=True):
            total = code.variable(emitter.spelling.type(dtype), text, "total")
            code.line(emitter.write(emitter.spelling.to_memory(total, dtype), array, column))

    def clear(emitter: Emitter) -> None:
        keep(emitter, [stage.neutral(emitter.spelling)] * len(arrays))

    def add(emitter: Emitter) -> None:
        pairs = zip(current(emitter), map(emitter.value, work.operands), strict=True)
        keep(emitter, [stage.combine(total, value, emitter.width) for total, value in pairs])

    sweep(code, stage.renamed, inner, bounds, width, clear)
    with stage.loops(len(work.reduced)):
        sweep(code, stage.renamed, inner, bounds, width, add)
    sweep(code, stage.renamed, inner, bounds, width, lambda e: e.run(work.stores, *current(e)))
    return items
