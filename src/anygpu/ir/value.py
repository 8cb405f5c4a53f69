"""`Value`: a node with NumPy's operators and broadcasting, for writing ops as compositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anygpu.ir import build
from anygpu.ir.dtypes import DType, computed_in
from anygpu.ir.graph import Invalid, Node
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Expr, Shape, Size, same, same_shape

Operand: TypeAlias = "Value | float | Expr"
Axes: TypeAlias = "Size | Sequence[Size] | None"


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(name, other, self) if swapped else apply(name, self, other)


def _reduction(function: str) -> Callable[..., Value]:
    def method(self: Value, axis: Axes = None, keepdims: bool = False) -> Value:
        listed = range(self.rank) if axis is None else axis
        over = [self.axis(k) for k in (listed if isinstance(listed, Sequence) else [listed])]
        result = Value(build.reduce(self.node, function, over))
        kept = [1 if k in over else size for k, size in enumerate(self.shape)]
        return result.reshape(kept) if keepdims else result

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """`/` on integers rounds towards zero. `==` compares identity: use `equal` for elements."""

    node: Node

    __array_ufunc__ = None  # a NumPy scalar on the left defers to the operators below

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def size(self) -> Size:
        return self.node.size

    def __repr__(self) -> str:
        return repr(self.node)

    def __bool__(self) -> bool:
        raise TypeError("a tensor's elements are not known when compiling")

    def axis(self, axis: Size) -> int:
        """An axis counted from either end, as a position from the start."""
        if not -self.rank <= int(axis) < self.rank:
            raise Invalid(f"{self} has no axis {axis}")
        return int(axis) % self.rank

    def cast(self, dtype: DType) -> Value:
        return Value(build.cast(self.node, dtype))

    def widened(self) -> Value:
        """16-bit floats as float32, so that a composition rounds only once, at its end."""
        return self.cast(computed_in(self.dtype))

    def bitcast(self, dtype: DType) -> Value:
        return Value(build.bitcast(self.node, dtype))

    def reshape(self, shape: Sequence[Size]) -> Value:
        return Value(build.reshape(self.node, shape))

    def view(self, shape: Sequence[Size], source: Callable[..., Sequence[Size]]) -> Value:
        """The tensor whose element (i, j, ...) is this one's element `source(i, j, ...)`."""
        return Value(build.view(self.node, shape, source(*axes(tuple(shape)))))

    def transpose(self, order: Sequence[int]) -> Value:
        if sorted(order) != list(range(self.rank)):
            raise Invalid(f"{list(order)} is not an order of the axes of {self}")
        shape = [self.shape[axis] for axis in order]
        return self.view(shape, lambda *at: [at[order.index(k)] for k in range(self.rank)])

    def broadcast(self, shape: Sequence[Size]) -> Value:
        target, added = tuple(shape), len(shape) - self.rank
        if same_shape(self.shape, target):
            return self
        if added < 0:
            raise Invalid(f"cannot broadcast {self} to {list(target)}")
        kept = [not same(a, 1) and a == b for a, b in zip(self.shape, target[added:], strict=True)]
        if not all(keep or size == 1 for keep, size in zip(kept, self.shape, strict=True)):
            raise Invalid(f"cannot broadcast {self} to {list(target)}")
        return self.view(target, lambda *at: [at[added + k] * keep for k, keep in enumerate(kept)])

    def take(self, indices: Value, axis: int) -> Value:
        return Value(build.take(self.node, indices.node, self.axis(axis)))

    def __neg__(self) -> Value:
        return apply("negate", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    sum, prod = _reduction("add"), _reduction("multiply")
    min, max = _reduction("minimum"), _reduction("maximum")
    equal, not_equal = _operator("equal"), _operator("not_equal")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif not (same(size, 1) or size == result[axis] or size == 1):
                if result[axis] != 1:
                    raise Invalid(f"shapes {[list(s) for s in shapes]} do not broadcast")
                result[axis] = size
    return tuple(result)


def apply(name: str, *operands: Operand) -> Value:
    """An element-wise function, with broadcasting. Numbers take the last tensor's type."""
    tensors = [x for x in operands if isinstance(x, Value)]
    shape, dtype = broadcast_shapes(*(x.shape for x in tensors)), tensors[-1].dtype
    nodes = [
        x.broadcast(shape).node if isinstance(x, Value) else build.constant(x, dtype, shape)
        for x in operands
    ]
    return Value(build.apply(name, nodes))
