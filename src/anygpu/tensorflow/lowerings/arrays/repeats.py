"""Finding the repeats in a vector of integers."""

from __future__ import annotations

from anygpu.ir.compose import iota, where
from anygpu.ir.library.ordering import argsort, placed, running
from anygpu.ir.symbolic.sizes import greatest
from anygpu.ir.value import Value


def shifted(x: Value) -> Value:
    """Each element of a vector replaced by the one before it. The first stays."""
    return x.view(x.shape, lambda i: [greatest(i - 1, 0)])


def earlier_equals(x: Value) -> tuple[Value, Value]:
    """For each element, where the last equal one before it is, or else its own position.

    Also, in the elements' sorted order, how many equal ones go before each.
    """
    order = argsort(x)
    ordered, rank = x.take(order, 0), iota(x.shape, 0, order.dtype)
    is_repeat = ordered.equal(shifted(ordered))
    previous = placed(where(is_repeat, shifted(order), order), order, x.size)
    return previous, rank - running(where(is_repeat, 0, rank), "maximum", 0)
