"""The contraction's GPU schedule: tiles in local memory, and a block of totals in registers.

While a work-group multiplies one slab of k, it fetches the next into registers. Loads and stores
are vectors where the layout allows. Otherwise the totals leave through local memory, so that the
stores are still coalesced.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from anygpu.ir.sizes import Axis, Size, ceil_div, least, same
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.gpu.packed import WIDTH, Packed, packs
from anygpu.kernels.schedules.gpu.tilings import PADDING, Tiling
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.schedules.shared.split import in_parts
from anygpu.kernels.section import Section
from anygpu.kernels.work import Contraction, Element, effort, runs_along


def schedule(
    work: Contraction, title: str, profile: Profile, tiling: Tiling, length: Size | None
) -> list[Section]:
    """With a `length`, k is split into parts that long."""
    if length is None:
        return [_multiply(work, tiling, Axis("part", 1), work.k.extent, title)]

    def multiply(split: Contraction, part: Axis) -> Section:
        return _multiply(split, tiling, part, length, f"{title}_part")

    return in_parts(work, length, multiply, title, profile)


class _Slab:
    """One operand's way from global memory, through registers, to its tile in local memory."""

    def __init__(
        self, name: str, element: Element, axis: Axis, k: Axis, span: int, tiling: Tiling
    ) -> None:
        self.name, self.element, self.axis, self.k = name, element, axis, k
        self.line, self.depth = span + PADDING, tiling.depth
        self.along_k = runs_along(element, k) > runs_along(element, axis)
        self.width = WIDTH if packs(k if self.along_k else axis, (), element) else 1
        self.type = functions.register_type(element.dtype, self.width)
        self.size = span * tiling.depth // self.width
        self.partial = self.size < tiling.group  # some work-items have nothing to fetch
        slot = Axis("slot", tiling.group).expr()
        lines, run = (span, tiling.depth) if self.along_k else (tiling.depth, span)
        run //= self.width
        # A work-item keeps to few steps of k, since finding one in a convolution takes divisions.
        each = run if self.along_k else min(run, max(tiling.group // tiling.depth, 8))
        # Each fetch has a line of the operand, and a place on it that counts in `width`.
        self.places = [
            (slot // each + line, slot % each + place)
            for line in range(0, lines, tiling.group // each)
            for place in range(0, run, each)
        ]

    def fetch(self, code: Code, origin: Size, front: Size, count: Size | None = None) -> None:
        """Positions past an edge read the last element. Steps from `count` on become 0."""
        width, steps = self.width, self.depth if count is None else count
        for number, (line, place) in enumerate(self.places):
            with code.block():
                if self.along_k:
                    code.define(self.axis, least(origin + line, self.axis.extent - 1))
                    inner, depth = self.k, place * width
                    at = front // width + least(place, steps // width - 1)
                else:
                    code.define(self.k, front + least(line, steps - 1))
                    inner, depth = self.axis, line
                    at = least(origin // width + place, inner.extent // width - 1)
                if width == 1:
                    code.define(inner, at)
                emitter = Emitter(code) if width == 1 else Packed(code, inner, at)
                value = emitter.value(self.element)
                if count is not None:
                    test = f"{code.index(depth)} < {code.index(count)}"
                    value = f"{test} ? {value} : ({self.type})(0)"
                code.line(f"{self.name}{number} = {value};")

    def place(self, code: Code, start: int) -> None:
        with code.block(f"if (slot < {self.size})" if self.partial else ""):
            for number, (line, place) in enumerate(self.places):
                name, width = f"{self.name}{number}", self.width
                if not self.along_k:
                    at = code.index((start + line * self.line) // width + place)
                    code.line(f"{'tile' if width == 1 else 'vectors'}[{at}] = {name};")
                    continue
                for lane in range(width):
                    at = code.index(start + (place * width + lane) * self.line + line)
                    code.line(f"tile[{at}] = {name}{f'.s{lane}' * (width > 1)};")


def _multiply(work: Contraction, tiling: Tiling, part: Axis, length: Size, title: str) -> Section:
    code, m, n, k = Code(unsigned=True), work.m.extent, work.n.extent, work.k.extent
    scalar, vector = (functions.register_type(work.a.dtype, width) for width in (1, 4))
    down, across = (
        Axis("down", ceil_div(m, tiling.rows)),
        Axis("across", ceil_div(n, tiling.columns)),
    )
    items = part.extent * tiling.tiles(work) * tiling.group
    code.line(f"__local {vector} vectors[{tiling.local_elements // 4}];")
    code.line(f"__local {scalar} *const tile = (__local {scalar} *)vectors;")
    code.line(
        f"const int slot = get_local_id(0), y = slot / {tiling.across}, x = slot % {tiling.across};"
    )
    code.decode([part, work.batch, down, across], Axis("item", items).expr() // tiling.group)
    top, left = down.expr() * tiling.rows, across.expr() * tiling.columns
    start = 0 if same(part.extent, 1) else part.expr() * length
    back = code.define(Axis("back", k + 1), least(start + length, k))
    a = _Slab("next_a", work.a, work.m, work.k, tiling.rows, tiling)
    b = _Slab("next_b", work.b, work.n, work.k, tiling.columns, tiling)
    b_start = tiling.depth * a.line
    for slab in (a, b):
        code.line(f"{slab.type} {', '.join(f'{slab.name}{i}' for i in range(len(slab.places)))};")
    totals = [[f"c{row}_{v}" for v in range(tiling.wide)] for row in range(4 * tiling.tall)]
    for names in totals:
        code.line(f"{vector} {', '.join(f'{name} = 0' for name in names)};")

    # The short slab comes first, so that the loop needs no test for the end of k.
    short = None
    if not same(k % tiling.depth, 0):
        short = code.define(Axis("short_slab", k + 1), (back - start - 1) % tiling.depth + 1)
    a.fetch(code, top, start, short)
    b.fetch(code, left, start, short)
    code.line("#pragma unroll 1")
    second = start + (tiling.depth if short is None else short)
    with code.loop(Axis("front", k + 1), second, back + 1, tiling.depth) as front:
        a.place(code, 0)
        b.place(code, b_start)
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
        with code.block("if (front < back)"):
            a.fetch(code, top, front)
            b.fetch(code, left, front)
        code.line("#pragma unroll")
        with code.block(f"for (int step = 0; step < {tiling.depth}; step++)"):
            for v in range(tiling.tall):
                at = f"step * {a.line // 4} + {v * tiling.down} + y"
                code.line(f"const {vector} left{v} = vectors[{at}];")
            for v in range(tiling.wide):
                at = f"step * {b.line // 4} + {b_start // 4 + v * tiling.across} + x"
                code.line(f"const {vector} right{v} = vectors[{at}];")
            # `mad`, because `fma` runs at a quarter of its rate on AMD's cards before Vega.
            for row, names in enumerate(totals):
                for v, name in enumerate(names):
                    factor = f"({vector})(left{row // 4}.s{row % 4})"
                    code.line(f"{name} = mad({factor}, right{v}, {name});")
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
    store = _store_vectors if packs(work.n, work.stores) else _store_singly
    store(code, work, tiling, totals, top, left)
    outputs = work.batch.extent * m * n
    step = code.finish(title, items, outputs * (k + effort(work.stores)), tiling.group)
    steps = ceil_div(k, tiling.depth) * tiling.depth
    return replace(step, multiply_adds=tiling.tiles(work) * tiling.rows * tiling.columns * steps)


@contextmanager
def _rows(code: Code, totals: list[list[str]]) -> Iterator[Size]:
    """Each turn deals with a work-item's first row and moves the others up, so that the code of
    the stores is written once."""
    code.line("#pragma unroll 1")
    with code.loop(Axis("turn", len(totals)), 0, len(totals)) as turn:
        yield turn
        for upper, lower in itertools.pairwise(totals):
            code.line(" ".join(f"{a} = {b};" for a, b in zip(upper, lower, strict=True)))


def _store_vectors(
    code: Code, work: Contraction, tiling: Tiling, totals: list[list[str]], top: Size, left: Size
) -> None:
    slot, m, n = Axis("slot", tiling.group).expr(), work.m.extent, work.n.extent
    with _rows(code, totals) as turn:
        code.define(work.m, top + (turn // 4 * tiling.down + slot // tiling.across) * 4 + turn % 4)
        for v, name in enumerate(totals[0]):
            pack = left // WIDTH + v * tiling.across + slot % tiling.across
            inside = f"{code.index(pack)} < {code.index(n // WIDTH)}"
            with code.block(f"if ({work.m.name} < {code.index(m)} && {inside})"):
                Packed(code, work.n, pack).run(work.stores, name)


def _store_singly(
    code: Code, work: Contraction, tiling: Tiling, totals: list[list[str]], top: Size, left: Size
) -> None:
    with _rows(code, totals) as turn:
        for v, name in enumerate(totals[0]):
            code.line(f"vectors[y * {tiling.columns // 4} + {v * tiling.across} + x] = {name};")
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
        count, slot = tiling.down * tiling.columns, Axis("slot", tiling.group).expr()
        code.line("#pragma unroll 1")
        with code.loop(Axis("place", count), slot, count, tiling.group) as place:
            row = turn // 4 * 4 * tiling.down + place // tiling.columns * 4 + turn % 4
            code.define(work.m, top + row)
            code.define(work.n, left + place % tiling.columns)
            m, n = code.index(work.m.extent), code.index(work.n.extent)
            with code.block(f"if ({work.m.name} < {m} && {work.n.name} < {n})"):
                total = code.variable(functions.register_type(work.a.dtype), "tile[place]", "total")
                Emitter(code).run(work.stores, total)
        code.line("barrier(CLK_LOCAL_MEM_FENCE);")
