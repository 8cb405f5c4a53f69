"""The recurrence's GPU schedule. A work-group owns a few rows, whose state is in local memory.

Weights stay in registers if they fit, and otherwise stream from the second-level cache. A long
sequence takes several launches, between which the state waits in global memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from anygpu.ir.sizes import Axis, Turn, as_factor, ceil_div, least, product, same
from anygpu.kernels.kernel import Repeat, assemble
from anygpu.kernels.language import functions
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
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
    Element,
    Map,
    Reduction,
    Work,
    elements_of,
    roughly_within,
)

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
_EFFORT_PER_LAUNCH = 1 << 28  # of one work-group: an eighth of a second on the slowest cards
_PHASE_EFFORT = 1 << 13  # what the wait at a barrier is worth


def schedule(work: Recurrence, profile: Profile) -> list[Section | Repeat]:
    if profile.is_plain:
        raise TooLarge
    widest = max(map(work.width, [*work.state, *work.active.temporaries]), default=1)
    if not work.products and not work.flag:
        lanes = 1 << (max(profile.group_size // widest, 1).bit_length() - 1)
    else:  # more rows share each weight, once every compute unit has a group
        lanes = 1 if roughly_within(work.rows, 4 * profile.compute_units) else 4
    while True:
        try:
            return _Writer(work, 1 if same(work.rows, 1) else lanes, profile).write()
        except TooLarge:
            if lanes == 1:
                raise
            lanes //= 2


@dataclass(frozen=True)
class _Split:
    """A product's share for each work-item: `rounds` columns, and one of `parts` pieces of k."""

    columns: int  # in one round
    rounds: int
    parts: int
    depth: int  # of a piece

    @staticmethod
    def of(work: Contraction, group: int) -> _Split:
        n, k = int(work.n.extent), int(work.k.extent)
        columns = min(1 << (n - 1).bit_length(), group)
        depth = -(-k // min(group // columns, -(-k // 8)))
        return _Split(columns, -(-n // columns), -(-k // depth), depth)


class _Writer:
    def __init__(self, work: Recurrence, lanes: int, profile: Profile) -> None:
        self.work, self.lanes, self.profile, self.group = work, lanes, profile, profile.group_size
        self.effort = work.effort(1 << 19, 1 << 18)
        self.code = RowCode(work, lanes, "__local ")
        self.slot = Axis("slot", self.group).expr()
        self.weights: dict[int, tuple[str, Buffer, bool]] = {}  # name, packed, whether in registers
        self._read: set[object] = set()  # local memory in use since the last barrier
        self._written: set[object] = set()

    def write(self) -> list[Section | Repeat]:
        work, code, steps = self.work, self.code, list[Section | Repeat]()
        items = ceil_div(work.rows, self.lanes) * self.group
        code.hold([*work.state, *work.active.temporaries, *work.idle.temporaries])
        code.line("const int slot = get_local_id(0);")
        code.define(Axis("first", work.rows), Axis("item", items).expr() // self.group * self.lanes)
        registers = self.profile.registers // 2
        for number, phase in enumerate(work.products):
            split = _Split.of(phase, self.group)
            packed, packing = pack(phase, split.columns, self.profile)
            steps += packing
            needed = split.rounds * split.depth * phase.b.dtype.itemsize // 4
            self.weights[id(phase)] = (f"weights{number}", packed, needed <= registers)
            registers -= needed * (needed <= registers)
            self._prepare(phase, split)

        each_turn = self.effort * self.lanes + _PHASE_EFFORT * len(work.active.phases)
        length = max(_EFFORT_PER_LAUNCH // max(each_turn, 1), 1)  # a body may do nothing
        piece = Turn(f"{work.turn.name}_piece", as_factor(ceil_div(work.turn.extent, length)))
        with code.block(f"if ({code.index(piece.expr())} == 0)"):
            for start in work.start:
                self._pointwise(start, "1")
        with code.block("else"):
            self._copy_state("{held} = {kept};")
        self._barrier()
        begin = piece.expr() * length
        code.line("#pragma unroll 1")
        with code.loop(work.turn, begin, least(begin + length, work.turn.extent)):
            self._turn()
        self._copy_state("{kept} = {held};")
        if code.array_bytes > self.profile.local_bytes:
            raise TooLarge
        total = self.effort * work.rows * least(length, work.turn.extent)
        kernel = assemble(
            [checked(code.finish("recurrence", items, total, self.group))], self.profile
        )
        return [*steps, Repeat(piece, (kernel,))]

    def _turn(self) -> None:
        work, code, test = self.work, self.code, "1"
        if work.flag:
            code.line("int active = 0;")
            for lane in range(self.lanes):
                with self._lane(lane):
                    code.line(f"active |= {Emitter(code).value(work.flag)} << {lane};")
            test = "active >> lane & 1"
        for phase in work.active.phases:
            if isinstance(phase, Contraction):
                self._contract(phase, test)
            else:
                self._order(phase)
                self._pointwise(phase, test)
        self._read, self._written = set(), set()  # the rest touches only the other rows
        for phase in work.idle.phases:
            self._order(phase)
            self._pointwise(phase, "!(active >> lane & 1)")
        self._barrier()

    def _barrier(self) -> None:
        self.code.line(_BARRIER)
        self._read, self._written = set(), set()

    def _order(self, phase: Work) -> None:
        assert isinstance(phase, (Map, Reduction))
        operands = [phase.operand] if isinstance(phase, Reduction) else []
        self._access(
            [*operands, *(x.element for x in phase.stores)], [x.buffer for x in phase.stores]
        )

    def _access(self, roots: Sequence[Element], targets: Sequence[Buffer]) -> None:
        """Wait, if this touches local memory that others may still be using."""
        read = {x.detail for x in elements_of(roots) if x.kind == "load"} & self.code.arrays.keys()
        written = {*targets} & self.code.arrays.keys()
        if read & self._written or written & self._read:
            self._barrier()
        self._read |= read
        self._written |= written

    @contextmanager
    def _lane(self, lane: int) -> Iterator[None]:
        """Surplus lanes repeat the last row."""
        with self.code.block():
            self.code.line(f"const int lane = {lane};")
            first = Axis("first", self.work.rows).expr()
            self.code.define(self.work.row, least(first + lane, self.work.rows - 1))
            yield

    @contextmanager
    def _spread(self, axes: Sequence[Axis], test: str) -> Iterator[None]:
        """Neighbouring work-items take neighbouring elements."""
        code, count = self.code, self.lanes * product(axis.extent for axis in axes)
        with code.loop(Axis("place", count), self.slot, count, self.group) as place:
            code.decode([code.lane, *axes], place)
            code.line("const index row = first + lane;")
            with code.block(f"if (row < {code.index(self.work.rows)} && ({test}))"):
                yield

    def _pointwise(self, phase: Work, test: str) -> None:
        assert isinstance(phase, (Map, Reduction))
        with self._spread(phase.axes, test):
            if isinstance(phase, Reduction):
                reduce_serially(Emitter(self.code), phase)
            else:
                Emitter(self.code).run(phase.stores)

    def _copy_state(self, statement: str) -> None:
        code = self.code
        for buffer in self.work.state:
            each = self.work.width(buffer)
            with self._spread([Axis("j", each)], "1"):
                kept = f"{code.buffer(buffer, True)}[row * {each} + j]"
                code.line(statement.format(held=f"{code.arrays[buffer]}[place]", kept=kept))

    def _prepare(self, work: Contraction, split: _Split) -> None:
        code, (name, packed, in_registers) = self.code, self.weights[id(work)]
        scalar, count = (
            functions.register_type(work.a.dtype),
            split.parts * self.lanes * work.n.extent,
        )
        code.array(scalar, f"{name}_totals", count, work.a.dtype.itemsize)
        if in_registers:
            code.line(f"{scalar} {name}[{split.rounds}][{split.depth}];")
            with self._shares(work, split, True), self._steps(work, split, True):
                code.line(f"{name}[round][step] = {self._packed_weight(work, split, packed)};")

    @contextmanager
    def _shares(self, work: Contraction, split: _Split, unrolled: bool) -> Iterator[None]:
        code = self.code
        code.line("#pragma unroll" if unrolled else "#pragma unroll 1")
        with code.block(f"for (int round = 0; round < {split.rounds}; round++)"):
            code.line(f"const int part = slot / {split.columns}, column = slot % {split.columns};")
            code.line(f"const int n = round * {split.columns} + column;")
            with code.block(f"if (part < {split.parts} && n < {work.n.extent})"):
                yield

    @contextmanager
    def _steps(self, work: Contraction, split: _Split, unrolled: bool) -> Iterator[None]:
        code, is_even = self.code, split.parts * split.depth == work.k.extent
        code.line("#pragma unroll" if unrolled else "#pragma unroll 16")
        with code.block(f"for (int step = 0; step < {split.depth}; step++)"):
            code.line(f"const int k = {f'part * {split.depth} + ' * (split.parts > 1)}step;")
            with code.block("" if is_even else f"if (k < {work.k.extent})"):
                yield

    def _packed_weight(self, work: Contraction, split: _Split, packed: Buffer) -> str:
        at = f"(round * {work.k.extent} + k) * {split.columns} + column"
        return f"{self.code.buffer(packed)}[{at}]"

    def _contract(self, work: Contraction, test: str) -> None:
        code, split, lanes = self.code, _Split.of(work, self.group), range(self.lanes)
        name, packed, in_registers = self.weights[id(work)]
        scalar, n = functions.register_type(work.a.dtype), work.n.extent
        self._access([work.a], [])
        with (
            code.block("if (active)" if self.work.flag else ""),
            self._shares(work, split, in_registers),
        ):
            code.line(f"{scalar} {', '.join(f'total{lane} = 0' for lane in lanes)};")
            with self._steps(work, split, in_registers):
                weight = (
                    f"{name}[round][step]"
                    if in_registers
                    else self._packed_weight(work, split, packed)
                )
                code.line(f"const {scalar} weight = {weight};")
                for lane in lanes:
                    with self._lane(lane):
                        given = Emitter(code).value(work.a)
                        code.line(f"total{lane} = mad({given}, weight, total{lane});")
            for lane in lanes:
                code.line(f"{name}_totals[(part * {self.lanes} + {lane}) * {n} + n] = total{lane};")
        self._barrier()
        self._order(Map((work.n,), work.stores))
        with self._spread([work.n], test):
            parts = (
                f"{name}_totals[{part * self.lanes * n} + place]" for part in range(split.parts)
            )
            Emitter(code).run(work.stores, code.variable(scalar, " + ".join(parts), "total"))
