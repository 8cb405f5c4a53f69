"""The ways in which the CPU's register tile reads a contraction's left operand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from anygpu.ir.dtypes import HALVES
from anygpu.ir.sizes import Atom, Axis, Size, by_position, ceil_div, least, leaves, substitute
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.schedules.cpu.panels import AHEAD
from anygpu.kernels.schedules.shared.emit import Emitter, aligned, prefetch
from anygpu.kernels.work import Contraction, Element, elements_of, stride

# Called in the loop over `step`, it gives the value for each row of the tile. It is lazy:
# loaded all at once, the values would not fit in the registers that the tile leaves.
Reader: TypeAlias = Callable[[], Iterable[str]]

BAND = 96  # rows; a multiple of every tile height and of the vector width
_HALF_BAND, _VECTOR = 24, 8


class InPlace:
    """For an operand whose rows are contiguous."""

    scratch: Size = 0  # elements for each work-item

    def __init__(self, work: Contraction, rows: int) -> None:
        self.work, self.rows = work, rows

    def begin_slab(self, code: Code, front: Size, steps: Size) -> None:
        pass

    def begin_strip(self, code: Code, top: Size, first: Size, front: Size, steps: Size) -> None:
        """`first` is the task's first row."""

    def _rows(self, code: Code, top: Size) -> list[Size]:
        m = self.work.m.extent
        return [
            code.define(Axis(f"m_{row}", m), least(top + row, m - 1)) for row in range(self.rows)
        ]

    def reader(self, code: Code, top: Size, first: Size, front: Size) -> Reader:
        work, rows = self.work, self._rows(code, top)

        def read() -> Iterable[str]:
            code.define(work.k, front + Axis("step", work.k.extent).expr())
            return (Emitter(code, {work.m: row}).value(work.a) for row in rows)

        return read


class Widened(InPlace):
    """For rows that need work, such as 16-bit floats. It is done once for a strip, in vectors."""

    def __init__(self, work: Contraction, rows: int, depth: Size, width: int) -> None:
        super().__init__(work, rows)
        self._depth, self._width, self.scratch = depth, width, rows * depth

    @staticmethod
    def takes(work: Contraction, width: int) -> bool:
        """If each vector along k is contiguous."""
        lane, chunk = Axis("lane", width), Axis("chunk", ceil_div(work.k.extent, width))
        at: dict[Atom, Size] = {work.k: chunk.expr() * width + lane.expr()}
        loads = [x for x in elements_of([work.a]) if x.kind == "load"]
        steps = (str(stride(substitute(x.offset, at), lane)) for x in loads)
        return work.a.kind == "cast" and all(x == "1" for x in steps) and bool(loads)

    def begin_strip(self, code: Code, top: Size, first: Size, front: Size, steps: Size) -> None:
        work, width = self.work, self._width
        chunk = Axis("chunk", ceil_div(work.k.extent, width))
        with code.loop(Axis("own", self.rows), 0, self.rows) as own:
            code.define(work.m, least(top + own, work.m.extent - 1))
            code.pointer(functions.register_type(work.a.dtype), "to", "band", own * self._depth)
            with code.loop(Axis("piece", chunk.extent), 0, steps // width) as piece:
                emitter = aligned(
                    code, {}, work.k, code.define(chunk, front // width + piece), width
                )
                code.line(emitter.write(emitter.value(work.a), "to", code.index(piece * width)))
            code.line("ROLLED")
            with code.loop(Axis("step", self._depth), steps // width * width, steps) as step:
                code.define(work.k, front + step)
                code.line(f"to[step] = {Emitter(code).value(work.a)};")

    def reader(self, code: Code, top: Size, first: Size, front: Size) -> Reader:
        starts = [code.index(row * self._depth) for row in range(self.rows)]
        return lambda: [f"(band + step)[{start}]" for start in starts]


class ByTable(InPlace):
    """For a convolution's windows: a pointer for each row, plus a shift for each step of k."""

    def __init__(self, work: Contraction, rows: int, deepest: int) -> None:
        super().__init__(work, rows)
        self._deepest, self._load = deepest, self._loaded(work.a)
        self._start = substitute(self._load.offset, {work.k: 0})

    @staticmethod
    def _loaded(a: Element) -> Element:
        return a.operands[0] if a.kind == "cast" and a.operands[0].dtype in HALVES else a

    @classmethod
    def takes(cls, work: Contraction) -> bool:
        load = cls._loaded(work.a)
        terms = (
            {x for atom in term for x in leaves(atom.expr())} for term in by_position(load.offset)
        )
        return (
            load.kind == "load"
            and not load.operands
            and not any({work.m, work.k} <= x for x in terms)
        )

    def begin_slab(self, code: Code, front: Size, steps: Size) -> None:
        code.line(f"long shifts[{self._deepest}];")
        with code.loop(Axis("step", self._deepest), 0, steps) as step:
            code.define(self.work.k, front + step)
            shift = substitute(self._load.offset - self._start, {self.work.m: 0})
            code.line(f"shifts[step] = {code.index(shift)};")

    def reader(self, code: Code, top: Size, first: Size, front: Size) -> Reader:
        dtype, buffer = self._load.dtype, code.buffer(self._load.detail)
        for row, at in enumerate(self._rows(code, top)):
            start = substitute(self._start, {self.work.m: at})
            code.pointer(f"const {functions.memory_type(dtype)}", f"row{row}", buffer, start)
        spelling = functions.Spelling(1, code.helpers)
        return lambda: [
            spelling.from_memory(f"row{row}[shifts[step]]", dtype) for row in range(self.rows)
        ]


class InBands(InPlace):
    """For an operand whose columns are contiguous: a band of rows at a time is copied close."""

    def __init__(self, work: Contraction, rows: int, depth: Size) -> None:
        super().__init__(work, rows)
        self._depth, self.scratch = depth, BAND * depth

    def begin_strip(self, code: Code, top: Size, first: Size, front: Size, steps: Size) -> None:
        work, scalar = self.work, functions.register_type(self.work.a.dtype)
        chunks = Axis("chunk", ceil_div(work.m.extent, _VECTOR))
        with (
            code.block(f"if ({code.index((top - first) % BAND)} == 0)"),
            code.loop(Axis("step", self._depth), 0, steps) as step,
        ):
            listed = Axis("used[step]", self._depth).expr() if work.skips_zero_rows else step
            code.define(work.k, front + listed)
            code.line("#pragma unroll")
            with code.loop(Axis("piece", BAND // _VECTOR), 0, BAND // _VECTOR) as piece:
                start = code.define(chunks, top // _VECTOR + piece) * _VECTOR
                half, within = piece // (_HALF_BAND // _VECTOR), piece % (_HALF_BAND // _VECTOR)
                code.pointer(
                    scalar,
                    "to",
                    "band",
                    (half * self._depth + step) * _HALF_BAND + within * _VECTOR,
                )
                with code.block(
                    f"if ({code.index(start + _VECTOR)} <= {code.index(work.m.extent)})"
                ):
                    prefetch(code, work.a, {work.k: work.k.expr() + AHEAD, work.m: start})
                    value = aligned(code, {}, work.m, chunks.expr(), _VECTOR).value(work.a)
                    code.line(f"vstore{_VECTOR}({value}, 0, to);")
                # The rows past the end stay as they are: their totals are never stored.
                with code.block("else"):
                    code.line("ROLLED")
                    with code.loop(Axis("lane", _VECTOR), 0, work.m.extent - start) as lane:
                        code.define(work.m, start + lane)
                        code.line(f"to[lane] = {Emitter(code).value(work.a)};")

    def reader(self, code: Code, top: Size, first: Size, front: Size) -> Reader:
        row = code.define(Axis("in_band", BAND), (top - first) % BAND)
        start = row // _HALF_BAND * _HALF_BAND * self._depth + row % _HALF_BAND
        code.pointer(functions.register_type(self.work.a.dtype), "strip", "band", start)
        return lambda: [f"(strip + step * {_HALF_BAND})[{row}]" for row in range(self.rows)]
