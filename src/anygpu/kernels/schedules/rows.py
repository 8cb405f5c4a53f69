"""The rows family: reductions along each row and the maps around them, as in a softmax or a layer
norm, in one kernel. A row is read from memory once, and what is between the phases stays close by.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from anygpu.ir.positions import axes
from anygpu.ir.sizes import (
    Atom,
    Axis,
    Size,
    ceil_div,
    greatest,
    hint,
    least,
    product,
)
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import reduce
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.schedules.shared.rows import (
    Phase,
    Rows,
    _along,
    _roots,
    length_of,
    loads_of,
    row_number,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Map,
    Reduction,
    effort,
    loops_of,
    merge_axes,
    offsets_of,
)

_CPU_TASK = 16384  # elements for one work-item
_CPU_HELD_BYTES = 64 << 10
_GPU_HELD_BYTES = 12 << 10  # more would leave room for few work-groups on a compute unit
_EACH_LANE = 4  # elements of a row, until the row has a whole work-group
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"


class _Code(Code):
    """Keeps temporaries in arrays that hold only the rows in work, as far as `room` bytes go."""

    def __init__(self, work: Rows, rows: int, space: str, room: int) -> None:
        super().__init__()
        self._work, self._arrays = work, dict[Buffer, str]()
        self._own = Axis("own", rows).expr() if rows > 1 else 0
        self._reread = {x.detail for phase in work.phases for x in loads_of(phase)}
        fixed = {x: width for x in work.temporaries if isinstance(width := work.width(x), int)}
        for buffer, width in sorted(fixed.items(), key=lambda pair: pair[1]):
            if (room := room - rows * width * buffer.dtype.itemsize) >= 0:
                self._arrays[buffer] = name = f"held{len(self._arrays)}"
                self.line(f"{space}{functions.memory_type(buffer.dtype)} {name}[{rows * width}];")

    def streams(self, buffer: Buffer) -> bool:
        return buffer not in self._reread and buffer not in self._arrays and super().streams(buffer)

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[str, Size]:
        if buffer not in self._arrays:
            return super().address(buffer, offset, written)
        shift = self._own - row_number(self._work.shape)
        return self._arrays[buffer], offset + shift * self._work.width(buffer)


def schedule(work: Rows, title: str, profile: Profile) -> list[Section]:
    widest = max(map(length_of, work.phases), key=hint)
    each = sum(length_of(x) * effort(x.stores, *_roots(x)) for x in work.phases)
    code, items = (
        _on_gpu(work, widest, profile) if profile.is_gpu else _on_cpu(work, widest, profile)
    )
    return [code.finish(title, items, work.count * each, profile.group_size * profile.is_gpu)]


def _merged(phase: Phase) -> tuple[list[Axis], dict[Atom, Size]]:
    return merge_axes(_along(phase), offsets_of(phase.stores, *_roots(phase)))


def _stage(phase: Reduction, code: Code) -> reduce.Stage:
    along, renamed = _merged(phase)
    merged = replace(phase, reduced=tuple(along))
    return reduce.Stage(merged, renamed, (0, along[0].extent), length_of(phase), code)


def _on_cpu(work: Rows, widest: Size, profile: Profile) -> tuple[Code, Size]:
    code, share = _Code(work, 1, "", _CPU_HELD_BYTES), greatest(_CPU_TASK // widest, 1)
    items = ceil_div(work.count, share)
    first = Axis("item", items).expr() * share
    with code.loop(Axis("row", work.count), first, least(first + share, work.count)) as row:
        code.decode(loops_of(axes(work.shape, "row")), row)
        for phase in work.phases:
            with code.block():
                if isinstance(phase, Reduction):
                    reduce.reduce_row(_stage(phase, code), profile)
                else:
                    _map_row(phase, code, profile)
    return code, items


def _map_row(phase: Map, code: Code, profile: Profile) -> None:
    along, renamed = _merged(phase)
    if not along:
        Emitter(code, renamed).run(phase.stores)
        return
    with ExitStack() as loops:
        for axis in along[:-1]:
            loops.enter_context(code.loop(axis, 0, axis.extent))
        bounds, width = (0, along[-1].extent), vector_width(profile, along[-1].extent)
        sweep(code, renamed, along[-1], bounds, width, lambda emitter: emitter.run(phase.stores))


def _on_gpu(work: Rows, widest: Size, profile: Profile) -> tuple[Code, Size]:
    """Work-items stride along a row together. Those past the last row only meet the barriers."""
    group = profile.group_size
    lanes = min(1 << ((hint(widest) - 1) // _EACH_LANE).bit_length(), group)
    items = ceil_div(work.count * lanes, group) * group
    code = _Code(work, group // lanes, "__local ", min(_GPU_HELD_BYTES, profile.local_bytes // 2))
    stages = {k: _stage(x, code) for k, x in enumerate(work.phases) if isinstance(x, Reduction)}
    arrays = {k: x.names(f"{x.dtype}_totals") for k, x in stages.items()}
    for array, dtype in {name: stages[k].dtype for k in stages for name in arrays[k]}.items():
        code.line(f"__local {functions.register_type(dtype)} {array}[{group}];")
    code.line(f"const int slot = get_local_id(0), own = slot / {lanes};")
    code.define(Axis("lane", lanes), Axis("slot", group).expr() % lanes)
    code.line(f"const bool is_real = item / {lanes} < {code.index(work.count)};")
    row = least(Axis("item", items).expr() // lanes, work.count - 1)
    code.decode(loops_of(axes(work.shape, "row")), code.define(Axis("row", work.count), row))
    for k, phase in enumerate(work.phases):
        if k:
            code.line(_BARRIER)
        if stage := stages.get(k):
            with code.block():
                totals = stage.start("total")
                with _strided(code, stage.work.reduced, lanes):
                    stage.accumulate(Emitter(code, stage.renamed), totals)
                reduce.join_lanes(stage, totals, arrays[k], lanes, profile)
                with code.block("if (is_real && lane == 0)"):
                    Emitter(code, stage.renamed).run(phase.stores, *totals)
        else:
            along, renamed = _merged(phase)
            with _strided(code, along, lanes):
                Emitter(code, renamed).run(phase.stores)
    return code, items


@contextmanager
def _strided(code: Code, along: Sequence[Axis], lanes: int) -> Iterator[None]:
    place = Axis("place", product(axis.extent for axis in along))
    with (
        code.block("if (is_real)"),
        code.loop(place, Axis("lane", lanes).expr(), place.extent, lanes),
    ):
        code.decode(along, place.expr())
        yield
