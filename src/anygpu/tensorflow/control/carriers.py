"""How each variable of a While travels through the loop primitive.

The first iteration suggests a way. It is kept only if it holds for an iteration whose number is a
symbol; otherwise a plainer one is taken.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from anygpu.ir import build
from anygpu.ir.compose import concat, full, narrow
from anygpu.ir.dtypes import INTEGERS
from anygpu.ir.symbolic.sizes import Iteration, Size, leaves, same, substitute, varies
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.lowerings.arrays.rearranging import flipped
from anygpu.tensorflow.lowerings.lists.tensor_list import Formula, TensorList
from anygpu.tensorflow.lowerings.registry import require


class Retry(Exception):
    """A variable needs another carrier."""


@dataclass(eq=False)
class Carrier:
    """A tensor, as the loop's state."""

    first: Any

    def first_state(self, trip_count: Size) -> Value | None:
        require(
            isinstance(self.first, Value),
            "anygpu has no lowering for a loop that carries an Optional",
        )
        value: Value = self.first
        return value

    def enter(self, iteration: Size, state: Value | None) -> Any:
        """What the body is given."""
        return state

    def corrected(self, iteration: Size, given: Any, result: Any) -> Carrier:
        return self

    def leave(self, iteration: Size, trip_count: Size, result: Any) -> Value | None:
        """The next state if there is state, and otherwise what to emit."""
        value: Value = result
        return value

    def finish(self, trip_count: Size, produced: Value | None) -> Any:
        """What the While gives, from the last state or the stack."""
        return produced


@dataclass(eq=False)
class _Counter(Carrier):
    start: Size
    stride: Size

    def first_state(self, trip_count: Size) -> None:
        return None

    def enter(self, iteration: Size, state: Value | None) -> Value:
        return full(self.first.shape, self.start + self.stride * iteration, self.first.dtype)

    def corrected(self, iteration: Size, given: Any, result: Any) -> Carrier:
        expected = self.start + self.stride * (iteration + 1)
        following = build.known_scalar(result.node)
        counts = following is not None and same(following, expected)
        return self if counts and result.shape == given.shape else Carrier(self.first)

    def leave(self, iteration: Size, trip_count: Size, result: Any) -> None:
        return None

    def finish(self, trip_count: Size, produced: Value | None) -> Value:
        return self.enter(trip_count, None)


@dataclass(eq=False)
class _WholeList(Carrier):
    """A list as one tensor of state. Each iteration then costs as much as the whole list."""

    growth: Size

    def _capacity(self, trip_count: Size) -> Size:
        size: Size = self.first.length + max(self.growth, 0) * trip_count
        return size

    def _list(self, iteration: Size, table: Any) -> TensorList:
        first: TensorList = self.first
        return replace(first, length=first.length + self.growth * iteration, base=table)

    def first_state(self, trip_count: Size) -> Value | None:
        table: Value = self.first.dense(self._capacity(trip_count))
        return table

    def enter(self, iteration: Size, state: Value | None) -> Any:
        return self._list(iteration, state)

    def leave(self, iteration: Size, trip_count: Size, result: Any) -> Value | None:
        require(result.length == self._list(iteration + 1, None).length, "a list grows unevenly")
        table: Value = result.dense(self._capacity(trip_count))
        return table

    def finish(self, trip_count: Size, produced: Value | None) -> Any:
        return self._list(trip_count, produced)


@dataclass(eq=False)
class _StreamedList(_WholeList):
    """Each iteration writes at most the next item, and reads none that the loop has written."""

    start: Size = 0  # the first index that is written
    stride: Size = 0
    formula: Formula | None = None

    def first_state(self, trip_count: Size) -> None:
        return None

    def enter(self, iteration: Size, state: Value | None) -> Any:
        return replace(self._list(iteration, self.first.base), reads=[])

    def corrected(self, iteration: Size, given: Any, result: Any) -> Carrier:
        if result.reads is given.reads and result.base is given.base and len(result.writes) <= 1:
            if not result.writes:
                return self
            index, ((atom, *_), reads) = result.writes[0][0], (leaves(iteration), given.reads)
            if not isinstance(index, Value) and all(
                x is not None and same(x, index) for x in reads
            ):
                self.start = substitute(index, {atom: 0})
                self.stride = substitute(index, {atom: 1}) - self.start
                if (
                    str(self.stride) in ("1", "-1")
                    and same(index, self.start + self.stride * iteration)
                    and not varies(self.start)
                ):
                    return self
        first = replace(self.first.shaped(result.shape), dtype=result.dtype)
        return _WholeList(first, self.growth)

    def leave(self, iteration: Size, trip_count: Size, result: Any) -> Value | None:
        require(result.length == self._list(iteration + 1, None).length, "a list grows unevenly")
        if not result.writes:
            return None
        value: Value = result.writes[0][1]
        (atom,) = leaves(iteration)
        assert isinstance(atom, Iteration)
        is_shape = value.dtype in INTEGERS and lower.is_known(value.node)
        if is_shape and (self.start, self.stride) == (0, 1):
            self.formula = Formula(lower.static(value), value.dtype, atom)
        return value

    def finish(self, trip_count: Size, produced: Value | None) -> Any:
        result = self._list(trip_count, self.first.base)
        if produced is None:
            return result
        result = replace(result.shaped(produced.shape[1:]), dtype=produced.dtype)
        low = self.start if self.stride > 0 else self.start - (trip_count - 1)
        if self.formula and trip_count == result.length:
            return replace(result, base=self.formula)
        old, after = result.dense(result.length), result.length - low - trip_count
        written = produced if self.stride > 0 else flipped(produced, [0])
        if after < 0:  # the list was popped
            return replace(result, base=concat([result.dense(low), written], 0))
        pieces = [narrow(old, 0, 0, low), written, narrow(old, 0, low + trip_count, after)]
        return replace(result, base=concat(pieces, 0))


def carrier_of(first: Any, second: Any, may_count: bool) -> Carrier:
    """`second` is the variable after one iteration."""
    if isinstance(first, TensorList):
        if first.reads is not None:  # an outer loop must know that this one may read any item
            first.reads.append(None)
        return _StreamedList(replace(first.settled(), reads=None), second.length - first.length)
    if may_count and isinstance(first, Value) and isinstance(second, Value):
        start, following = (build.known_scalar(x.node) for x in (first, second))
        if start is not None and following is not None:
            return _Counter(first, start, following - start)
    return Carrier(first)
