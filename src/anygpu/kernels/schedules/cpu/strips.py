"""The left operand of a large CPU contraction, prepared in strips of a register tile's height.

For each strip and slab of k, this lists the steps at which the strip is not all zeros. Behind a
ReLU, a quarter of the steps or more often are. Leaving out zeros changes no bit of a sum, unless
the other operand has an infinity or a NaN. An operand that is not contiguous along k is copied too.
"""

from __future__ import annotations

from anygpu.ir.dtypes import INT32
from anygpu.ir.sizes import Axis, Size, ceil_div, least
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.schedules.cpu.left_operands import InPlace, Reader
from anygpu.kernels.schedules.shared.emit import Emitter, sweep
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, effort, runs_along

_BAND = 16  # strips that one work-item copies together, so that it uses whole cache lines


class Strips(InPlace):
    def __init__(self, work: Contraction, rows: int, depth: Size) -> None:
        super().__init__(work, rows)
        self._depth = depth
        self._strips, self._slabs = ceil_div(work.m.extent, rows), ceil_div(work.k.extent, depth)
        count = work.batch.extent * self._strips
        self.steps = Buffer(INT32, count * work.k.extent)  # counted from the slab's front
        self.listed = Buffer(INT32, count * self._slabs)  # the length of each list
        copy = Buffer(work.a.dtype, count * work.k.extent * rows)  # [strip][k][row]
        self.copy = None if runs_along(work.a, work.k) > 0 else copy

    def first_place(self, strip: Size, front: Size) -> Size:
        return (self.work.batch.expr() * self._strips + strip) * self.work.k.extent + front

    def slab_number(self, strip: Size, front: Size) -> Size:
        return (self.work.batch.expr() * self._strips + strip) * self._slabs + front // self._depth

    def reader(self, code: Code, top: Size, first: Size, front: Size) -> Reader:
        assert self.copy
        scalar, start = (
            functions.register_type(self.copy.dtype),
            self.first_place(top // self.rows, front),
        )
        code.pointer(f"const {scalar}", "strip", code.buffer(self.copy), start * self.rows)
        return lambda: [f"(strip + step * {self.rows})[{row}]" for row in range(self.rows)]

    def prepare(self, title: str, width: int) -> Section:
        work, code = self.work, Code()
        band, slab = Axis("band", ceil_div(self._strips, _BAND)), Axis("slab", self._slabs)
        items = work.batch.extent * band.extent * slab.extent
        code.decode([work.batch, band, slab], Axis("item", items).expr())
        front = slab.expr() * self._depth
        back = code.define(
            Axis("back", work.k.extent + 1), least(front + self._depth, work.k.extent)
        )
        own, first = Axis("own", _BAND), band.expr() * _BAND
        strip, count = first + own.expr(), least(self._strips - first, _BAND)
        code.line(f"int listed[{_BAND}] = {{0}};")
        if self.copy:
            with code.loop(work.k, front, back), code.loop(own, 0, count):
                self._list(code, strip, front, self._copy_step(code, self.copy, strip), 1)
        else:
            with code.loop(own, 0, count):
                sweep(code, {}, work.k, (front, back), width, lambda e: self._scan(e, strip, front))
        with code.loop(own, 0, count):
            at = code.index(self.slab_number(strip, front))
            code.line(f"{code.buffer(self.listed, True)}[{at}] = listed[own];")
        return code.finish(title, items, self.steps.count * self.rows * 4 * effort((), work.a))

    def _row(self, code: Code, strip: Size, row: int) -> Size:
        m = self.work.m.extent
        return code.define(Axis(f"m_{row}", m), least(strip * self.rows + row, m - 1))

    def _scan(self, outer: Emitter, strip: Size, front: Size) -> None:
        work, code = self.work, outer.code
        values = [
            Emitter(code, {work.m: self._row(code, strip, row)}, work.k, outer.width).value(work.a)
            for row in range(self.rows)
        ]
        self._list(code, strip, front, " | ".join(f"({x} != 0)" for x in values), outer.width)

    def _copy_step(self, code: Code, copy: Buffer, strip: Size) -> str:
        work, rows = self.work, self.rows
        start = self.first_place(strip, work.k.expr()) * rows
        code.line("int any_used = 0;")
        with code.block(f"if ({code.index(strip * rows + rows)} <= {code.index(work.m.extent)})"):
            for row, width in ((rows & -2 * width, width) for width in (8, 4, 2) if rows & width):
                at = Axis(f"m_{row}", work.m.extent)
                emitter = Emitter(code, {work.m: code.define(at, strip * rows + row)}, at, width)
                value = emitter.value(work.a)
                code.line(emitter.write(value, code.buffer(copy, True), code.index(start + row)))
                code.line(f"any_used |= any({value} != 0);")
        with code.block("else"):
            code.line("any_used = 1;")
            for row in range(rows):
                value = Emitter(code, {work.m: self._row(code, strip, row)}).value(work.a)
                code.line(f"{code.buffer(copy, True)}[{code.index(start + row)}] = {value};")
        return "any_used"

    def _list(self, code: Code, strip: Size, front: Size, test: str, width: int) -> None:
        """Append the steps from k on for which the test holds."""
        vector, step = (
            functions.register_type(INT32, width),
            code.index(self.work.k.expr() - front),
        )
        used = code.variable(vector, f"convert_{vector}({test}) & 1", "used")
        steps = f"{code.buffer(self.steps, True)} + {code.index(self.first_place(strip, front))}"
        code.line(f"__global int *const list = {steps};")
        code.line("int length = listed[own];")
        if width > 1:
            with code.block(f"if (all({used} != 0))"):
                lanes = f"({vector})({', '.join(map(str, range(width)))})"
                code.line(f"vstore{width}({lanes} + (int)({step}), 0, list + length);")
                code.line(f"length += {width};")
        with code.block("else" * (width > 1)):
            for lane in range(width):
                code.line(f"list[length] = {step} + {lane};")
                code.line(f"length += {used}{f'.s{lane:x}' * (width > 1)};")
        code.line("listed[own] = length;")
