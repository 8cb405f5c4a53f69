"""A TensorList while it is being lowered: a dense tensor, and the writes that came after it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from anygpu.ir import build
from anygpu.ir.compose import concat, full, iota, item, literal, narrow, pad, where
from anygpu.ir.dtypes import INT64, Array, DType
from anygpu.ir.graph import Invalid, Op, is_zero
from anygpu.ir.stacking import Stacker
from anygpu.ir.symbolic.sizes import Iteration, Shape, Size, Undecided, same, substitute
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.registry import require

Index: TypeAlias = "Size | Value"


@dataclass(frozen=True)
class Formula:
    """Items that are shape arithmetic on their own position, which is `iteration`."""

    elements: Array
    dtype: DType
    iteration: Iteration

    def at(self, position: Size) -> Value:
        values = [substitute(x, {self.iteration: position}) for x in self.elements.flat]
        return literal(np.array(values, object).reshape(self.elements.shape), self.dtype)

    def stack(self) -> Value:
        node = self.at(self.iteration.expr()).node
        inside = {x for x in (node, *node.operands) if x.op is not Op.CONSTANT}
        return Value(Stacker(self.iteration.extent, self.iteration, inside, {}).stack(node))


@dataclass(frozen=True, eq=False)
class TensorList:
    length: Size
    dtype: DType | None  # None for a list of Optionals, until it has an item
    declared: Shape | None  # the items' shape, with -1 for unknown sizes; None if nothing is known
    base: Value | Formula | None = None  # items that it lacks, and no write gives, are zeros
    writes: tuple[tuple[Index, Value], ...] = ()
    # Where a loop's body reads the list that it was given. None stands for everywhere.
    reads: list[Index | None] | None = field(default=None)

    @property
    def shape(self) -> Shape | None:
        if isinstance(self.base, Formula):
            return tuple(self.base.elements.shape)
        if self.base is not None:
            return self.base.shape[1:]
        return self.writes[0][1].shape if self.writes else self.declared

    def shaped(self, hint: Shape | None) -> TensorList:
        """With what an op says of the items' shape."""
        known = self.shape
        if hint is None or known is None:
            return replace(self, declared=known if hint is None else hint)
        fits = len(hint) == len(known) and all(
            -1 in pair or pair[0] == pair[1] for pair in zip(hint, known, strict=True)
        )
        require(fits, f"items of shape {list(known)} do not have the shape {list(hint)}")
        return replace(
            self, declared=tuple(a if same(b, -1) else b for a, b in zip(hint, known, strict=True))
        )

    def zeros(self, *count: Size) -> Value:
        shape = self.shape
        if shape is None or self.dtype is None or -1 in shape:
            raise Invalid("the shape of a list's items is not known")
        return full([*count, *shape], 0, self.dtype)

    def get(self, index: Index) -> Value:
        self._check(index)
        maybe: list[tuple[Index, Value]] = []
        for written, value in reversed(self.writes):
            if (is_same := _equal(index, written)) is None:
                maybe.append((written, value))
            elif is_same:
                break
        else:
            value = self._from_base(index)
        for written, newer in reversed(maybe):
            value = where(_tensor(index).equal(_tensor(written)), newer, value)
        return value

    def _from_base(self, index: Index) -> Value:
        if self.reads is not None:
            self.reads.append(index)
        if self.base is None:
            return self.zeros()
        if isinstance(self.base, Formula) and not isinstance(index, Value):
            if _holds(index, self.base.iteration.extent):
                return self.base.at(index)
        elif (
            isinstance(self.base, Value)
            and not isinstance(index, Value)
            and _holds(index, self.base.shape[0])
        ):
            return item(self.base, index)
        table = self.base.stack() if isinstance(self.base, Formula) else self.base
        if table.shape[0] == 0:
            return self.zeros()
        position = _tensor(index)
        return where((position >= 0) & (position < table.shape[0]), table.take(position, 0), 0)

    def set(self, index: Index, value: Value) -> TensorList:
        self._check(index)
        require(
            self.dtype is None or self.dtype == value.dtype,
            f"a list of {self.dtype} cannot hold {value}",
        )
        writes = tuple(x for x in self.writes if not _equal(index, x[0]))
        return replace(
            self.shaped(value.shape), dtype=value.dtype, writes=(*writes, (index, value))
        )

    def _check(self, index: Index) -> None:
        if not isinstance(index, Value):
            require(0 <= index < self.length, f"a list of length {self.length} has no item {index}")

    def dense(self, count: Size) -> Value:
        """The first `count` items as one tensor."""
        if self.reads is not None:
            self.reads.append(None)
        fixed = all(isinstance(index, int) for index, _ in self.writes)
        if fixed and isinstance(count, int) and 0 < count <= 2 * len(self.writes):
            whole = replace(self, length=count)
            return concat([(x := whole.get(k)).reshape([1, *x.shape]) for k in range(count)], 0)
        if self.base is None:
            table = self.zeros(count)
        else:
            table = self.base.stack() if isinstance(self.base, Formula) else self.base
            if table.shape[0] < count:
                table = pad(table, [(0, count - table.shape[0]), *[(0, 0)] * (table.rank - 1)])
            table = narrow(table, 0, 0, count)
        for index, value in self.writes:
            table = where(iota(table.shape, 0).equal(_tensor(index)), value, table)
        return table

    def settled(self) -> TensorList:
        """The same items, with no pending writes."""
        return replace(self, base=self.dense(self.length), writes=()) if self.writes else self

    def plus(self, other: TensorList) -> TensorList:
        require(
            self.length == other.length, f"lists of {self.length} and {other.length} items differ"
        )
        if other.base is not None or other.reads is not None:
            self, other = other, self
        if (
            other.base is not None
            or other.reads is not None
            or any(_equal(a[0], b[0]) is None for a, b in itertools.combinations(other.writes, 2))
        ):
            a, b = self.shaped(other.shape), other.shaped(self.shape)
            return TensorList(self.length, self.dtype, None, a.dense(a.length) + b.dense(a.length))
        total = self.shaped(other.shape)
        for index, value in other.writes:
            old = total.get(index)
            total = total.set(index, value if is_zero(old.node) else old + value)
        return total


def index_of(x: Value) -> Index:
    require(x.rank == 0, f"an index must be a scalar, not {x}")
    known = build.known_scalar(x.node)
    return x if known is None else known


def _tensor(index: Index) -> Value:
    return index.cast(INT64) if isinstance(index, Value) else full([], index, INT64)


def _equal(a: Index, b: Index) -> bool | None:
    """None if that depends on data or on the iteration."""
    if isinstance(a, Value) or isinstance(b, Value):
        return True if a is b else None
    try:
        return a == b
    except Undecided:
        return None


def _holds(index: Size, count: Size) -> bool:
    try:
        return index < count
    except Undecided:
        return False
