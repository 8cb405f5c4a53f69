"""What a schedule produces: a section of a kernel, with what is known about its cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.symbolic.sizes import Iteration, Size
from anygpu.kernels.work import Buffer, Contraction, PartialSums


class Binding(NamedTuple):
    """What an axis is where a statement runs. A loop's has a `stop`, and starts at `value`."""

    outer: Binding | None
    name: str
    value: Size
    stop: Size | None = None
    step: Size = 1
    lanes: int = 1  # more for the lanes of a vector


class Access(NamedTuple):
    """A load or a store in global memory."""

    buffer: Buffer
    offset: Size
    written: bool
    bindings: Binding | None


@dataclass(frozen=True)
class Span:
    """The iterations of a loop in one launch, which the shim may cut into shorter ones."""

    iterations: Size
    longest: int  # the most that a piece may have, however fast the others ran

    @property
    def left_out(self) -> tuple[Size, Size]:
        """How many iterations come before a piece, and how many after it."""
        before, after = (Iteration(x, self.iterations) for x in ("earlier", "later"))
        return before.expr(), after.expr()


class Tunable(NamedTuple):
    key: str
    work: Contraction
    title: str


@dataclass(frozen=True)
class Section:
    """The printed statements for work-item `item`, of `items`.

    They name `buffers` b0, b1, ... and `sizes` n0, n1, ..., and count in the type `index`.
    If `group` is 0 the items are independent. Otherwise that many form a work-group.
    """

    title: str
    body: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    sizes: tuple[Size, ...]
    helpers: tuple[str, ...]
    items: Size
    group: int
    effort: Size  # roughly the scalar instructions of all items
    extents: tuple[Size, ...]  # of its loops, and bounds on the positions that are data
    origins: tuple[int, ...] = ()  # see `ir.origins`; the one that costs most comes first
    accesses: tuple[Access, ...] = ()  # those that go through `Builder.address`
    multiply_adds: Size = 0  # in a GPU's tiles, with those that lie past an edge
    per_instruction: int = 1  # how many of those one instruction does for a work-item
    tunable: Tunable | None = None
    partials: PartialSums | None = None  # that it leaves
    span: Span | None = None
    wave: int = 0  # the lanes of its waves, if it uses them

    @property
    def on_matrix_unit(self) -> bool:
        return self.per_instruction > 2
