"""A slab of a CPU contraction's right operand, packed as [panel][line of k][column]."""

from __future__ import annotations

from anygpu.ir.symbolic.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import (
    INT,
    Builder,
    Pointer,
    Tile,
    Value,
    all_lanes,
    all_of,
    any_lane,
    index,
    vector,
)
from anygpu.kernels.schedules.cpu.vectors import aligned, prefetch, transposed
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.work import Contraction, runs_along

AHEAD = 8  # lines of k between a prefetch and its use


def is_transposed(work: Contraction) -> bool:
    return runs_along(work.b, work.k) > runs_along(work.b, work.n)


class Panels:
    """A panel is as wide as the register tile. Slabs and blocks start on whole vectors."""

    def __init__(
        self, kernel: Builder, work: Contraction, memory: Pointer, tile: Tile, depth: Size
    ) -> None:
        self._kernel, self._work, self._memory, self._tile = kernel, work, memory, tile
        self._depth, self._width = depth, tile.type.width
        self._columns = tile.type.width * tile.vectors
        self._column, self._line = Axis("column", work.n.extent), Axis("line", work.k.extent)

    def panel(self, column: Size) -> Pointer:
        """The one that starts at this column of the block, in vectors."""
        start = self._memory + column * self._depth
        return self._kernel.pointer("panel", start.as_vectors(self._width))

    def _at(self, column: Size, line: Size) -> Pointer:
        columns = self._columns
        panel = column // columns * columns * self._depth
        return self._memory + (panel + line * columns + column % columns)

    def pack(
        self, left: Size, right: Size, front: Size, back: Size, room: int
    ) -> tuple[Size, Pointer | None]:
        """Returns the number of lines. With room for a list, lines of zeros are dropped, and the
        list of the others is returned too."""
        kernel, work, width = self._kernel, self._work, self._width
        if is_transposed(work):  # the inner loop follows memory
            with (
                kernel.loop(self._column, 0, right - left, width) as column,
                kernel.loop(self._line, 0, back - front, width) as line,
            ):
                to = kernel.pointer("to", self._at(column, line))
                n, k = left + column, front + line
                with kernel.when(all_of(index(n + width) <= right, index(k + width) <= back)):
                    self._square(to, n, k)
                with kernel.otherwise():
                    self._singly(to, n, k, least(back - k, width))
            return back - front, None
        if not room:
            with (
                kernel.loop(self._line, 0, back - front) as line,
                kernel.loop(self._column, 0, right - left, width) as column,
            ):
                self._vector(self._at(column, line), left + column, front + line, right)
            return back - front, None
        used, count = kernel.array("used", INT, room), kernel.variable("kept", INT, 0)
        kept = count.as_axis(work.k.extent + 1).expr()
        with kernel.loop(self._line, 0, back - front) as line:
            is_set = kernel.variable("is_set", INT.wide(width), 0)
            with kernel.loop(self._column, 0, right - left, width) as column:
                packed = self._vector(self._at(column, kept), left + column, front + line, right)
                is_set |= packed.differs(0).convert(INT)
            used[count] = index(line).cast(INT)
            count += any_lane(is_set)
        return kept, used

    def _vector(self, target: Pointer, n: Size, k: Size, right: Size) -> Value:
        """Pack one vector along n, and give it back."""
        kernel, work, width = self._kernel, self._work, self._width
        to = kernel.pointer("to", target)
        with kernel.when(index(n + width) <= right):
            kernel.define(work.k, k)
            chunk = self._chunk(work.n, n)
            prefetch(kernel, work.b, {work.k: k + AHEAD, work.n: chunk * width})
            to.as_vectors(width)[0] = aligned(kernel, {}, work.n, chunk, width).value(work.b)
        with kernel.otherwise():
            half = width // 2
            if half >= 4 and same(work.n.extent % width, half):  # such as 24 channels
                kernel.define(work.k, k)
                rest = aligned(kernel, {}, work.n, work.n.extent // half - 1, half).value(work.b)
                to.as_vectors(width)[0] = vector([rest, rest])
            else:
                self._singly(to, n, k, 1)
        return to.as_vectors(width)[0]

    def _chunk(self, axis: Axis, start: Size) -> Size:
        chunk = Axis("chunk", ceil_div(axis.extent, self._width))
        return self._kernel.define(chunk, start // self._width)

    def _singly(self, to: Pointer, n: Size, k: Size, lines: Size) -> None:
        kernel, work, width = self._kernel, self._work, self._width
        with (
            kernel.loop(Axis("next_line", width), 0, lines) as line,
            kernel.loop(Axis("lane", width), 0, width, unroll="rolled") as lane,
        ):
            kernel.define(work.n, least(n + lane, work.n.extent - 1))
            kernel.define(work.k, k + line)
            to[line * self._columns + lane] = Emitter(kernel).value(work.b)

    def _square(self, to: Pointer, n: Size, k: Size) -> None:
        """Read vectors along k, and transpose them."""
        kernel, work, width = self._kernel, self._work, self._width
        chunk, lines = self._chunk(work.k, k), list[Value]()
        for lane in range(width):
            at = kernel.define(Axis(f"n_{lane}", work.n.extent), n + lane)
            lines.append(aligned(kernel, {work.n: at}, work.k, chunk, width).value(work.b))
        for number, line in enumerate(transposed(kernel, lines)):
            to.as_vectors(width)[number * self._tile.vectors] = line

    def are_finite(self, columns: Size, lines: Size) -> Value:
        kernel = self._kernel
        zeros = kernel.variable("zeros", self._tile.type, 0)
        with (
            kernel.loop(self._column, 0, columns, self._width) as column,
            kernel.loop(self._line, 0, lines) as line,
        ):
            zeros += self._at(column, line).as_vectors(self._width)[0] * 0
        return all_lanes(zeros.equals(0))
