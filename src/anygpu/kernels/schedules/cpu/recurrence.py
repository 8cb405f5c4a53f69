"""The recurrence's CPU schedule. A thread owns some rows for all turns.

At each turn it gathers a register tile's height of rows that are not masked, and takes them through
the whole body. Their temporaries stay in the first-level cache, and the weights in the second.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from anygpu.ir.sizes import Axis, ceil_div, greatest, least, same
from anygpu.kernels.language import functions
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter, sweep, vector_width
from anygpu.kernels.schedules.shared.recurrence import (
    Recurrence,
    RowCode,
    TooLarge,
    checked,
    pack,
    reduce_serially,
)
from anygpu.kernels.section import Section
from anygpu.kernels.work import (
    Buffer,
    Contraction,
    Map,
    Reduction,
    Work,
    merge_axes,
    offsets_of,
)

_HEIGHTS = (6, 3)  # of the register tiles
_MOST_ROWS = 48  # for one work-item, so that their state stays in the cache
_WORTH_A_THREAD = 1 << 20  # instructions
_STACK_BYTES = 512 << 10


def schedule(work: Recurrence, profile: Profile) -> list[Section]:
    return _Writer(work, profile).write()


class _Writer:
    def __init__(self, work: Recurrence, profile: Profile) -> None:
        self.work, self.profile = work, profile
        self.effort = work.effort(1 << 20, 1 << 18) * work.rows * work.turn.extent
        self.heights = (1,) if same(work.rows, 1) else _HEIGHTS
        self.code = RowCode(work, self.heights[0], "")
        self.packed: dict[int, Buffer] = {}

    def _vectors(self, product: Contraction) -> tuple[int, int]:
        """The lanes of a vector, and the vectors in a row of the tile."""
        width = vector_width(self.profile, self.profile.simd_width, product.a.dtype)
        most = self.profile.registers // 8 if len(self.heights) > 1 else 8
        vectors = -(-int(product.n.extent) // width)
        return width, -(-vectors // -(-vectors // most))

    def write(self) -> list[Section]:
        work, code, steps = self.work, self.code, []
        for product in work.products:
            width, vectors = self._vectors(product)
            self.packed[id(product)], packing = pack(product, width * vectors, self.profile)
            steps += packing
        code.hold([*work.active.temporaries, *work.idle.temporaries])
        threads = least(greatest(self.effort // _WORTH_A_THREAD, 1), self.profile.compute_units)
        share = least(ceil_div(work.rows, threads), _MOST_ROWS)
        items = ceil_div(work.rows, share)
        first = code.define(Axis("first", work.rows), Axis("item", items).expr() * share)
        end = code.define(Axis("end", work.rows + 1), least(first + share, work.rows))
        with code.loop(work.row, first, end):
            self._for_one_row(work.start)
        with (
            code.loop(work.turn, 0, work.turn.extent),
            code.block("for (index next = first; next < end;)"),
        ):
            code.line(f"index chosen[{code.lane.extent}];")
            code.line("int lanes = 0;")
            with code.block(f"while (next < end && lanes < {code.lane.extent})"):
                code.line("const index row = next++;")
                if work.flag:
                    with code.block(f"if (!{Emitter(code).value(work.flag)})"):
                        self._for_one_row(work.idle.phases)
                        code.line("continue;")
                code.line("chosen[lanes++] = row;")
            code.line("if (!lanes) break;")
            for phase in work.active.phases:
                if isinstance(phase, Contraction):
                    self._contract(phase)
                else:
                    with self._each_lane():
                        self._pointwise(phase)
        if code.array_bytes > _STACK_BYTES:
            raise TooLarge
        return [*steps, checked(code.finish("recurrence", items, self.effort // 2))]

    def _for_one_row(self, phases: Sequence[Work]) -> None:
        self.code.line("const int lane = 0;")
        for phase in phases:
            self._pointwise(phase)

    @contextmanager
    def _each_lane(self) -> Iterator[None]:
        self.code.line("ROLLED")
        with self.code.block("for (int lane = 0; lane < lanes; lane++)"):
            self.code.line("const index row = chosen[lane];")
            yield

    def _pointwise(self, phase: Work) -> None:
        assert isinstance(phase, (Map, Reduction))
        code, operands = self.code, [phase.operand] if isinstance(phase, Reduction) else []
        axes, renamed = merge_axes(phase.axes, offsets_of(phase.stores, *operands))

        def run(emitter: Emitter) -> None:
            if isinstance(phase, Reduction):
                reduce_serially(emitter, phase)
            else:
                emitter.run(phase.stores)

        with ExitStack() as loops:
            for axis in axes[:-1]:
                loops.enter_context(code.loop(axis, 0, axis.extent))
            if axes:
                dtype = operands[0].dtype if operands else None
                # Two vectors at once hide the long chains of an activation function.
                width = vector_width(replace(self.profile, simd_width=16), axes[-1].extent, dtype)
                sweep(code, renamed, axes[-1], (0, axes[-1].extent), width, run)
            else:
                with code.block():
                    run(Emitter(code, renamed))

    def _contract(self, product: Contraction) -> None:
        code, dtype = self.code, product.a.dtype
        packed, depth = self.packed[id(product)], product.k.extent
        line = int(packed.count // depth)

        def store(emitter: Emitter) -> None:
            at = code.index(code.lane.expr() * line + product.n.expr())
            total = code.variable(emitter.spelling.type(dtype), emitter.read("totals", at))
            emitter.run(product.stores, total)

        with code.block():
            code.array(
                functions.register_type(dtype), "totals", code.lane.extent * line, dtype.itemsize
            )
            for height, lower in zip(self.heights, [*self.heights[1:], 0], strict=True):
                with code.block(f"if (lanes > {lower} && lanes <= {height})"):
                    self._tiles(product, height, line)
            with self._each_lane():
                bounds = (0, product.n.extent)
                sweep(
                    code, {}, product.n, bounds, vector_width(self.profile, bounds[1], dtype), store
                )

    def _tiles(self, product: Contraction, height: int, line: int) -> None:
        """Surplus lanes repeat the last row. A low tile spans two panels, to keep as many sums."""
        code, (width, count) = self.code, self._vectors(product)
        vector, panel = (
            functions.register_type(product.a.dtype, width),
            count * int(product.k.extent),
        )
        panels = 2 if height < self.heights[0] and line % (2 * width * count) == 0 else 1
        places = [first + v for first in range(0, panels * panel, panel) for v in range(count)]
        vectors = range(len(places))
        for lane in range(height):
            code.line(f"const int lane{lane} = min({lane}, lanes - 1);")
            code.line(f"const index row{lane} = chosen[lane{lane}];")
        pointer = f"__global const {vector} *"
        code.line(f"{pointer}weights = ({pointer}){code.buffer(self.packed[id(product)])};")
        code.line("ROLLED")
        advance = f"left += {width * len(places)}, weights += {(panels - 1) * panel}"
        with code.block(f"for (int left = 0; left < {line}; {advance})"):
            for lane in range(height):
                code.line(f"{vector} {', '.join(f'c{lane}_{v} = 0' for v in vectors)};")
            code.line("#pragma unroll 2")
            with code.block(f"for (long k = 0; k < {product.k.extent}; k++, weights += {count})"):
                self._multiply(product, vector, height, places)
            for lane in range(height):
                for v in vectors:
                    code.line(f"(({vector} *)(totals + {lane * line} + left))[{v}] = c{lane}_{v};")

    def _multiply(
        self, product: Contraction, vector: str, height: int, places: Sequence[int]
    ) -> None:
        """Each operand is loaded at its first use, and the shorter side stays in registers."""
        code, loaded = self.code, set[str]()
        pairs = list(itertools.product(range(height), range(len(places))))
        for lane, v in pairs if height >= len(places) else sorted(pairs, key=lambda pair: pair[1]):
            if f"y{v}" not in loaded:
                code.line(f"const {vector} y{v} = weights[{places[v]}];")
            if f"x{lane}" not in loaded:
                code.line(f"{vector} x{lane};")
                with code.block():
                    code.line(f"const long lane = lane{lane}, row = row{lane};")
                    code.line(f"x{lane} = ({vector})({Emitter(code).value(product.a)});")
            loaded |= {f"x{lane}", f"y{v}"}
            code.line(f"c{lane}_{v} = fma(x{lane}, y{v}, c{lane}_{v});")
