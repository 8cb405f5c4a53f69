"""Running totals: what every schedule of a reduction keeps, and one stage of a long reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.ir.build import neutral
from anygpu.ir.dtypes import BOOL, DType
from anygpu.ir.symbolic.sizes import Atom, Size, product
from anygpu.kernels.language import Builder, Value, Variable, functions
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Reduction, effort


def neutral_of(work: Reduction, width: int = 1) -> Value:
    dtype = work.operand.dtype
    return functions.splat(functions.constant(neutral(work.function, dtype), dtype), dtype, width)


def combined(work: Reduction, a: Value, b: Value) -> Value:
    return functions.apply(work.function, [a, b], work.operand.dtype)


def new_totals(kernel: Builder, work: Reduction, width: int = 1) -> list[Variable]:
    """One for each operand."""
    start, name = neutral_of(work, width), "total" if width == 1 else "lane_totals"
    return [kernel.variable(f"{name}_{k}", start.type, start) for k in range(len(work.operands))]


def accumulate(emitter: Emitter, work: Reduction, totals: Sequence[Variable]) -> None:
    for total, operand in zip(totals, work.operands, strict=True):
        total.set(combined(work, total, emitter.value(operand)))


def folded(kernel: Builder, work: Reduction, total: Variable) -> Variable:
    """The total of a vector's lanes."""
    while total.type.width > 1:
        halves = combined(work, total.half("lo"), total.half("hi"))
        # Halves of a vector of bools are 0 or -1 even when they are scalars.
        is_scalar_bool = work.operand.dtype == BOOL and halves.type.width == 1
        total = kernel.variable("folded", halves.type, halves & 1 if is_scalar_bool else halves)
    return total


def reduce_serially(emitter: Emitter, work: Reduction) -> None:
    """One total for each of the emitter's lanes, then the stores."""
    kernel = emitter.kernel
    totals = new_totals(kernel, work, emitter.width)
    with kernel.loops(work.reduced):
        accumulate(Emitter(kernel, emitter.renamed, emitter.axis, emitter.width), work, totals)
    emitter.run(work.stores, *totals)


@dataclass(frozen=True)
class Stage:
    """The work, with the range of the first reduced axis that each total covers."""

    work: Reduction
    renamed: dict[Atom, Size]
    bounds: tuple[Size, Size]
    length: Size  # the most elements in one total

    @property
    def outputs(self) -> Size:
        return product(axis.extent for axis in self.work.axes)

    @property
    def elements(self) -> Size:
        return self.outputs * self.length

    @property
    def dtype(self) -> DType:
        return self.work.operand.dtype

    @property
    def effort(self) -> Size:
        each = self.length * (effort((), *self.work.operands) + 1) + effort(self.work.stores)
        return self.outputs * each

    @contextmanager
    def loops(self, kernel: Builder, count: int, unroll: int | None = None) -> Iterator[None]:
        """Over the first `count` reduced axes."""
        with ExitStack() as stack:
            for k, axis in enumerate(self.work.reduced[:count]):
                start, stop = self.bounds if k == 0 else (0, axis.extent)
                stack.enter_context(kernel.loop(axis, start, stop, unroll=unroll))
            yield


class Method(NamedTuple):
    """How a device runs a stage."""

    longest: int  # elements in one total; a reduction that is much longer takes another stage
    write: Callable[[Stage, str, Profile], Section]
