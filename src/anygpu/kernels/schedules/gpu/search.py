"""Binary search, with which sorts and scatters merge their runs."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.kernels.language import INDEX, Builder, Operand, Value


def first_not_before(
    kernel: Builder, start: Operand, stop: Operand, is_before: Callable[[Value], Value]
) -> Value:
    """The first place in a sorted range for which the test fails, or else the stop."""
    low, high = kernel.variable("low", INDEX, start), kernel.variable("high", INDEX, stop)
    with kernel.while_(low < high):
        middle = kernel.let(low + (high - low) // 2, "middle")
        with kernel.when(is_before(middle)):
            low.set(middle + 1)
        with kernel.otherwise():
            high.set(middle)
    return low
