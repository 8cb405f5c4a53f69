"""A CPU recurrence's weight gradients, added up while their factors are still in the cache.

A work-item collects the factors of its active rows as lines. Whenever it has enough, it adds
their product to totals of its own. A second launch adds the work-items' totals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anygpu.ir.symbolic.sizes import Axis, Size, as_factor
from anygpu.kernels.language import INT, LONG, Operands, Pointer, Tile, Value, register_type
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules import reduce
from anygpu.kernels.schedules.cpu.vectors import vector_width
from anygpu.kernels.schedules.shared.product import tiled_product
from anygpu.kernels.schedules.shared.recurrence import RecurrenceBuilder, Sum
from anygpu.kernels.section import Section
from anygpu.kernels.work import Apply, Buffer, Reduction, Store, Total, load, loops_of

_LINES = 64  # in one product
_HEIGHT = 6  # of the register tile


class Sums:
    def __init__(
        self, kernel: RecurrenceBuilder, sums: Sequence[Sum], items: Size, profile: Profile
    ) -> None:
        self._kernel, self._sums, self._items, self._profile = kernel, sums, items, profile
        self._lines: dict[Buffer, tuple[Pointer, int]] = {}
        self._totals: list[tuple[Buffer, Pointer]] = []
        self._count = kernel.variable("collected", INT, 0)
        pitches: dict[Buffer, int] = {}
        for work in sums:
            for buffer, length in zip((work.left, work.right), self._padded(work), strict=True):
                # A line of the cache more keeps neighbouring lines in different sets.
                pitches[buffer] = max(pitches.get(buffer, 0), -(-length // 16) * 16 + 16)
        for buffer, pitch in pitches.items():
            self._lines[buffer] = self._zeros(buffer, _LINES * pitch)[1], pitch
        for work in sums:
            m, n = self._padded(work)
            self._totals.append(self._zeros(work.target, m * n))

    def _tile(self, work: Sum) -> Tile:
        dtype, profile = work.target.dtype, self._profile
        width = vector_width(profile, profile.simd_width, dtype)
        vectors = -(-int(work.n.extent) // width)
        vectors = -(-vectors // -(-vectors // (profile.registers // 8)))
        return Tile(_HEIGHT, vectors, register_type(dtype, width), "fma")

    def _padded(self, work: Sum) -> tuple[int, int]:
        tile, m, n = self._tile(work), int(work.m.extent), int(work.n.extent)
        columns = tile.vectors * tile.type.width
        return -(-m // tile.rows) * tile.rows, -(-n // columns) * columns

    def _zeros(self, like: Buffer, length: int) -> tuple[Buffer, Pointer]:
        """Scratch memory, and this work-item's part of it."""
        kernel, buffer = self._kernel, Buffer(like.dtype, self._items * length)
        own = kernel.pointer("own", kernel.buffer(buffer, True) + kernel.item(self._items) * length)
        with kernel.count("place", INT, 0, length) as place:
            own[place] = 0
        return buffer, own

    @contextmanager
    def collecting(self, lanes: Value) -> Iterator[None]:
        """Around the phases, which store a line for each lane."""
        kernel = self._kernel
        for buffer, (lines, pitch) in self._lines.items():
            kernel.diverted[buffer] = kernel.pointer("free", lines + self._count * pitch), pitch
        yield
        if self._sums:
            self._count += lanes
            with kernel.when(self._count + kernel.lane.extent > _LINES):
                self.add_lines()

    def add_lines(self) -> None:
        for work, (_, totals) in zip(self._sums, self._totals, strict=True):
            self._add_product(work, totals)
        self._count.set(0)

    def _add_product(self, work: Sum, totals: Pointer) -> None:
        kernel, tile, (m, n) = self._kernel, self._tile(work), self._padded(work)
        (left, left_pitch), (right, right_pitch) = self._lines[work.left], self._lines[work.right]
        width = tile.type.width

        def loads() -> Iterator[Operands]:
            with kernel.count("line", LONG, 0, self._count.cast(LONG), unroll=2) as line:
                factors = left + (line * left_pitch + top)
                vectors = (right + (line * right_pitch + edge)).as_vectors(width)
                yield Operands(factors.__getitem__, vectors.__getitem__)

        with (
            kernel.count("edge", LONG, 0, n, tile.vectors * width, "rolled") as edge,
            kernel.count("top", LONG, 0, m, tile.rows, "rolled") as top,
        ):
            corner = kernel.pointer("corner", totals + (top * n + edge))
            tiled_product(kernel, tile, loads(), lambda x: x.store(lambda r: corner + r * n, True))

    def sections(self) -> Iterator[Section]:
        part = Axis("r0", as_factor(self._items))
        for work, (totals, _) in zip(self._sums, self._totals, strict=True):
            (m, n), i, j = self._padded(work), work.m.expr(), work.n.expr()
            dtype, term = totals.dtype, load(totals, (part.expr() * m + i) * n + j)
            total = Apply(dtype, (work.first, Total(dtype)), function="add")
            store = Store(work.target, i * work.n.extent + j, total)
            adding = Reduction(loops_of((i, j)), (store,), (part,), "add", term)
            yield from reduce.schedule(adding, "reduce_add", self._profile)
