"""A slab of a CPU contraction's right operand, packed as [panel][k][column] at `panels`."""

from __future__ import annotations

from anygpu.ir.dtypes import INT32
from anygpu.ir.sizes import Axis, Size, ceil_div, least
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.schedules.shared.emit import Emitter, aligned, prefetch
from anygpu.kernels.work import Contraction, runs_along

AHEAD = 8  # lines of k between a prefetch and its use


def is_transposed(work: Contraction) -> bool:
    return runs_along(work.b, work.k) > runs_along(work.b, work.n)


class Panels:
    """A panel is as wide as the register tile. Slabs and blocks start at multiples of `width`."""

    def __init__(
        self, code: Code, work: Contraction, width: int, vectors: int, depth: Size
    ) -> None:
        self.code, self.work, self.width, self.vectors, self.depth = (
            code,
            work,
            width,
            vectors,
            depth,
        )
        self.columns = width * vectors
        self.scalar, self.vector = (functions.register_type(work.b.dtype, x) for x in (1, width))
        self._column, self._line = Axis("column", work.n.extent), Axis("line", work.k.extent)

    def _at(self, column: Size, step: Size) -> Size:
        columns = self.columns
        return column // columns * columns * self.depth + step * columns + column % columns

    def pack(self, left: Size, right: Size, front: Size, back: Size, listed: int) -> Size:
        """Returns the slab's steps. With room to list them in `used`, rows of zeros are dropped."""
        code, column, line = self.code, self._column, self._line
        if is_transposed(self.work):  # the inner loop follows memory
            with (
                code.loop(column, 0, right - left, self.width),
                code.loop(line, 0, back - front, self.width),
            ):
                code.pointer(self.scalar, "to", "panels", self._at(column.expr(), line.expr()))
                n, k = left + column.expr(), front + line.expr()
                ends = [code.index(x + self.width) for x in (n, k)]
                with code.block(f"if ({ends[0]} <= right && {ends[1]} <= back)"):
                    self._square(n, k)
                with code.block("else"):
                    self._singly(n, k, least(back - k, self.width))
            return back - front
        kept = Axis("kept", self.work.k.extent + 1).expr() if listed else line.expr()
        if listed:
            code.line(f"int used[{listed}], kept = 0;")
        with code.loop(line, 0, back - front):
            if listed:
                code.line(f"{functions.register_type(INT32, self.width)} any_set = 0;")
            with code.loop(column, 0, right - left, self.width):
                code.pointer(self.scalar, "to", "panels", self._at(column.expr(), kept))
                with code.block(f"if ({code.index(left + column.expr() + self.width)} <= right)"):
                    code.define(self.work.k, front + line.expr())
                    chunk = self._chunk(self.work.n, left + column.expr())
                    k, n = front + line.expr() + AHEAD, chunk * self.width
                    prefetch(code, self.work.b, {self.work.k: k, self.work.n: n})
                    value = aligned(code, {}, self.work.n, chunk, self.width).value(self.work.b)
                    code.line(f"*(__global {self.vector} *)to = {value};")
                with code.block("else"):
                    self._singly(left + column.expr(), front + line.expr(), 1)
                if listed:
                    code.line(
                        f"any_set |= convert_int{self.width}(*(__global {self.vector} *)to != 0);"
                    )
            if listed:
                code.line("used[kept] = line;")
                code.line("kept += any(any_set);")
        return kept if listed else back - front

    def _chunk(self, axis: Axis, start: Size) -> Size:
        return self.code.define(
            Axis("chunk", ceil_div(axis.extent, self.width)), start // self.width
        )

    def _singly(self, n: Size, k: Size, steps: Size) -> None:
        code, work = self.code, self.work
        with code.loop(Axis("step", self.width), 0, steps) as step:
            code.line("ROLLED")
            with code.loop(Axis("lane", self.width), 0, self.width) as lane:
                code.define(work.n, least(n + lane, work.n.extent - 1))
                code.define(work.k, k + step)
                value = Emitter(code).value(work.b)
                code.line(f"to[{code.index(step * self.columns + lane)}] = {value};")

    def _square(self, n: Size, k: Size) -> None:
        """Read vectors along k, and transpose them by repeatedly splitting even and odd lanes."""
        work, code, chunk, lines = self.work, self.code, self._chunk(self.work.k, k), []
        for lane in range(self.width):
            at = code.define(Axis(f"n_{lane}", work.n.extent), n + lane)
            lines.append(aligned(code, {work.n: at}, work.k, chunk, self.width).value(work.b))
        for _ in range(self.width.bit_length() - 1):
            lines = [
                code.variable(self.vector, f"({self.vector})(({a}).{half}, ({b}).{half})", "t")
                for half in ("even", "odd")
                for a, b in zip(lines[::2], lines[1::2], strict=True)
            ]
        for step, line in enumerate(lines):
            code.line(f"((__global {self.vector} *)to)[{step * self.vectors}] = {line};")

    def test_finite(self, name: str, columns: Size, steps: Size) -> None:
        code = self.code
        code.line(f"{self.vector} zeros = 0;")
        with code.loop(self._column, 0, columns, self.width), code.loop(self._line, 0, steps):
            at = code.index(self._at(self._column.expr(), self._line.expr()))
            code.line(f"zeros += *(__global {self.vector} *)(panels + {at}) * 0;")
        code.line(f"{name} = all(zeros == 0);")
