"""The scan family: running totals along one axis. This is what its two schedules share."""

from __future__ import annotations

import math

from anygpu.ir.build import neutral
from anygpu.ir.symbolic.positions import ravel
from anygpu.ir.symbolic.sizes import Axis, Size, product
from anygpu.kernels.language import Builder, Value, Variable, call, functions, select
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.work import Buffer, Scan, Store, Total, effort


def lines_of(work: Scan) -> Size:
    return product(axis.extent for axis in (*work.outer, *work.inner))


def offset_of(work: Scan, along: Size, extent: Size) -> Size:
    coordinates = [*(x.expr() for x in work.outer), along, *(x.expr() for x in work.inner)]
    return ravel(
        coordinates, (*(x.extent for x in work.outer), extent, *(x.extent for x in work.inner))
    )


def stores_to(work: Scan, buffer: Buffer, along: Axis) -> list[Store]:
    offset = offset_of(work, along.expr(), along.extent)
    return [Store(buffer, offset, Total(buffer.dtype))]


def effort_of(work: Scan, extra: int) -> Size:
    combining = 40 if work.function == "logaddexp" else 1
    return work.target.count * (effort((), work.operand) + extra * combining)


def neutral_variable(kernel: Builder, work: Scan, name: str) -> Variable:
    start = functions.constant(neutral(work.function, work.target.dtype), work.target.dtype)
    return kernel.variable(name, start.type, start)


def combined(kernel: Builder, work: Scan, a: Value, b: Value) -> Value:
    dtype = work.target.dtype
    if work.function != "logaddexp":
        return functions.apply(work.function, [a, b], dtype)
    high = kernel.let(functions.apply("maximum", [a, b], dtype), "high")
    low = kernel.let(functions.apply("minimum", [a, b], dtype), "low")
    # Equal operands are a case of their own, since infinities have no difference.
    return high + select(low.equals(high), math.log(2), call("log1p", call("exp", low - high)))


def walk(
    kernel: Builder, work: Scan, total: Variable, bounds: tuple[Size, Size], stores: bool
) -> None:
    """Go along a line in order."""
    with kernel.loop(work.along, *bounds):
        total.set(combined(kernel, work, total, Emitter(kernel).value(work.operand)))
        if stores:
            Emitter(kernel).run(stores_to(work, work.target, work.along), total)
