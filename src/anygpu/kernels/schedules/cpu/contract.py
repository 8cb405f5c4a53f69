"""The contraction's CPU schedule: packed panels, and a tile of vector accumulators in registers.

A task owns a block of the result and walks k in slabs. It packs each slab of `b` so that it stays
in the second-level cache, and runs all its rows of `a` past it. The stores run on each finished
strip of rows while that is still in the first-level cache.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from anygpu.ir.sizes import Axis, Size, ceil_div, greatest, hint, least, same
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.cpu.left_operands import BAND, ByTable, InBands, InPlace, Widened
from anygpu.kernels.schedules.cpu.panels import Panels, is_transposed
from anygpu.kernels.schedules.cpu.strips import Strips
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.schedules.shared.split import in_parts
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Contraction, effort, is_affine, roughly_within, runs_along

_MOST_ROWS = 11 * BAND  # in one task
_WORTH_A_THREAD = 1 << 19  # multiply-adds
_SMALL_RESULT = 1 << 17  # elements; up to this, threads may each have a copy
_WIDE = 1024  # columns
_WHOLE = Axis("part", 1)


@dataclass(frozen=True)
class Blocking:
    width: int  # lanes in a vector
    rows: int  # the register tile has this many rows
    vectors: int  # of this many vectors
    deepest: int
    depth: Size  # of one slab
    block_rows: Size
    block_columns: Size

    @property
    def columns(self) -> int:
        return self.width * self.vectors


def _round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


def _threads(work: Contraction, profile: Profile) -> Size:
    volume = work.batch.extent * work.m.extent * work.n.extent * work.k.extent
    return least(greatest(volume // _WORTH_A_THREAD, 1), profile.compute_units)


def choose_blocking(work: Contraction, k: Size, threads: Size, profile: Profile) -> Blocking:
    batch, m, n = (axis.extent for axis in (work.batch, work.m, work.n))
    width = vector_width(profile, profile.simd_width, work.a.dtype)
    vectors = profile.registers // 8
    while vectors > 1 and roughly_within(n, width * vectors // 2, slack=2):
        vectors //= 2
    rows = 6 if vectors == profile.registers // 8 else 12
    if roughly_within(m, 4, slack=2):
        rows = 4
    deepest = 512 if profile.registers > 16 else 256
    depth = _round_up(ceil_div(k, ceil_div(k, deepest)), width)
    lines = max(depth, deepest // 4) if isinstance(depth, int) else deepest
    widest = profile.local_bytes // (lines * work.a.dtype.itemsize)
    # Threads that share rows each read all of `a`; those that share columns each pack all of `b`.
    shares, is_tall = ceil_div(threads, batch), hint(m) >= 4 * hint(n)
    across = _round_up(ceil_div(n, widest), 1 if is_tall else shares)
    block_columns = _round_up(ceil_div(n, across), width * vectors)
    down = _round_up(
        ceil_div(m, _MOST_ROWS), ceil_div(shares, 1 if is_tall else ceil_div(n, block_columns))
    )
    return Blocking(
        width, rows, vectors, deepest, depth, _round_up(ceil_div(m, down), rows), block_columns
    )


def schedule(work: Contraction, title: str, profile: Profile) -> list[Section]:
    m, n, k, threads = work.m.extent, work.n.extent, work.k.extent, _threads(work, profile)
    results = work.batch.extent * m * n
    if (
        profile.compute_units > 1
        and hint(k) >= 4 * max(hint(m), hint(n), 256)
        and roughly_within(results, _SMALL_RESULT)
    ):
        length = _round_up(ceil_div(k, threads), profile.simd_width)

        def multiply(split: Contraction, part: Axis) -> Section:
            blocking = choose_blocking(split, length, 1, profile)
            return _Multiply(split, blocking, None, profile).write(f"{title}_part", part, length)

        return in_parts(work, length, multiply, title, profile)
    blocking = choose_blocking(work, k, threads, profile)
    # Preparing all of `a` first pays only if many tiles use it.
    is_narrow = roughly_within(n, _WIDE, slack=2)
    if (
        is_narrow
        or not is_affine(work.a, work.k)
        or roughly_within(m, 128)
        or roughly_within(k, 32)
    ):
        return [_Multiply(work, blocking, None, profile).write(title, _WHOLE, k)]
    strips = Strips(work, blocking.rows, blocking.depth)
    prepare = strips.prepare(f"{title}_strips", blocking.width)
    return [prepare, _Multiply(work, blocking, strips, profile).write(title, _WHOLE, k)]


def _left_operand(work: Contraction, blocking: Blocking) -> InPlace:
    if runs_along(work.a, work.m) > max(runs_along(work.a, work.k), 0):
        return InBands(work, blocking.rows, blocking.depth)
    if Widened.takes(work, blocking.width):
        return Widened(work, blocking.rows, blocking.depth, blocking.width)
    if not is_affine(work.a, work.k) and ByTable.takes(work):
        return ByTable(work, blocking.rows, blocking.deepest)
    return InPlace(work, blocking.rows)


class _Multiply:
    def __init__(
        self, work: Contraction, blocking: Blocking, strips: Strips | None, profile: Profile
    ) -> None:
        self.profile, self.strips, self.code = profile, strips, Code()
        work = replace(work, skips_zero_rows=work.skips_zero_rows and not is_transposed(work))
        self.left = strips if strips and strips.copy else _left_operand(work, blocking)
        if isinstance(self.left, InBands):
            blocking = replace(blocking, block_rows=_round_up(blocking.block_rows, BAND))
        self.work, self.blocking = work, blocking
        self.panels = Panels(self.code, work, blocking.width, blocking.vectors, blocking.depth)
        self.vector = functions.register_type(work.a.dtype, blocking.width)

    def write(self, title: str, part: Axis, length: Size) -> Section:
        work, blocking, code = self.work, self.blocking, self.code
        m, n, k = work.m.extent, work.n.extent, work.k.extent
        down = Axis("down", ceil_div(m, blocking.block_rows))
        across = Axis("across", ceil_div(n, blocking.block_columns))
        tasks = part.extent * work.batch.extent * down.extent * across.extent
        items = least(tasks, 8 * self.profile.compute_units)
        # With one slab, a strip of totals is finished at once, and all strips share one place.
        keeps_totals = least(ceil_div(length, blocking.depth) - 1, 1)
        total_rows = blocking.rows + keeps_totals * (blocking.block_rows - blocking.rows)
        own = (blocking.depth + total_rows) * blocking.block_columns
        scratch, item = (
            Buffer(work.a.dtype, items * (own + self.left.scratch)),
            Axis("item", items).expr(),
        )
        scalar = functions.register_type(work.a.dtype)
        code.pointer(scalar, "panels", code.buffer(scratch, True), item * (own + self.left.scratch))
        if not same(self.left.scratch, 0):
            code.pointer(scalar, "band", "panels", own)
        with code.loop(Axis("task", tasks), item, tasks, items) as task:
            code.decode([part, work.batch, down, across], task)
            first = code.define(Axis("first_row", m), down.expr() * blocking.block_rows)
            last = least(first + blocking.block_rows, m)
            left = code.define(Axis("left", n), across.expr() * blocking.block_columns)
            right = code.define(Axis("right", n + 1), least(left + blocking.block_columns, n))
            start = code.define(
                Axis("start", k), 0 if same(part.extent, 1) else part.expr() * length
            )
            end = code.define(Axis("end", k + 1), least(start + length, k))
            with code.loop(Axis("front", k), start, end, blocking.depth) as front:
                back = code.define(Axis("back", k + 1), least(front + blocking.depth, end))
                drops = isinstance(self.left, InBands) and work.skips_zero_rows
                steps = self.panels.pack(left, right, front, back, blocking.deepest if drops else 0)
                self.left.begin_slab(code, front, steps)
                if self.strips:
                    code.line("int is_finite = -1;  // not yet known")
                with code.loop(Axis("top", m), first, last, blocking.rows) as top:
                    at = (blocking.depth + keeps_totals * (top - first)) * blocking.block_columns
                    code.pointer(scalar, "totals", "panels", at)
                    self.left.begin_strip(code, top, first, front, steps)
                    if self.strips:
                        self._decide_skipping(self.strips, top, right - left, front, steps)
                    with code.loop(Axis("edge", n), left, right, blocking.columns) as edge:
                        self._tile(top, first, edge - left, front, steps)
                    with code.block("if (back == end)"):
                        self._finish(top, left, right)
        return code.finish(title, items, work.batch.extent * m * n * (k // 2 + effort(work.stores)))

    def _decide_skipping(
        self, strips: Strips, top: Size, columns: Size, front: Size, steps: Size
    ) -> None:
        """Zeros in `a` may be skipped only if they would be multiplied by numbers."""
        code = self.code
        number = code.index(strips.slab_number(top // self.blocking.rows, front))
        code.line(f"const int listed = {code.buffer(strips.listed)}[{number}];")
        code.line(f"const int is_sparse = listed * 16 < ({code.index(steps)}) * 15;")
        with code.block("if (is_sparse && is_finite < 0)"):
            self.panels.test_finite("is_finite", columns, steps)
        code.line("const int skips = is_sparse && is_finite;")

    def _tile(self, top: Size, first: Size, column: Size, front: Size, steps: Size) -> None:
        blocking, code, strips = self.blocking, self.code, self.strips
        rows, vectors = range(blocking.rows), range(blocking.vectors)
        pointer = f"__global {self.vector} *"
        code.pointer(self.vector, "panel", "panels", column * blocking.depth)
        for row in rows:
            code.line(f"{self.vector} {', '.join(f'c{row}_{v} = 0' for v in vectors)};")
        read = self.left.reader(code, top, first, front)

        def multiply() -> None:
            for v in vectors:
                code.line(f"const {self.vector} y{v} = (panel + step * {blocking.vectors})[{v}];")
            for row, value in enumerate(read()):
                code.line(f"const {self.vector} x{row} = ({self.vector})({value});")
                for v in vectors:
                    code.line(f"c{row}_{v} = fma(x{row}, y{v}, c{row}_{v});")

        if strips:
            with (
                code.block("if (skips)"),
                code.block("for (int place = 0; place < listed; place++)"),
            ):
                at = code.index(strips.first_place(top // blocking.rows, front))
                code.line(f"const index step = {code.buffer(strips.steps)}[{at} + place];")
                multiply()
        with code.block("else" if strips else ""):
            code.line("#pragma unroll 2")
            with code.loop(Axis("step", self.work.k.extent), 0, steps):
                multiply()
        for header, assign in (("if (front == start)", "="), ("else", "+=")):
            with code.block(header):
                for row in rows:
                    start = code.index(column + row * blocking.block_columns)
                    for v in vectors:
                        code.line(f"(({pointer})(totals + {start}))[{v}] {assign} c{row}_{v};")

    def _finish(self, top: Size, left: Size, right: Size) -> None:
        work, blocking, code = self.work, self.blocking, self.code
        at = code.index((work.m.expr() - top) * blocking.block_columns + work.n.expr() - left)

        def store(emitter: Emitter) -> None:
            total = code.variable(emitter.spelling.type(work.a.dtype), emitter.read("totals", at))
            emitter.run(work.stores, total)

        with code.loop(work.m, top, least(top + blocking.rows, work.m.extent)):
            width = vector_width(self.profile, work.n.extent, work.a.dtype)
            sweep(code, {}, work.n, (left, right), width, store)
