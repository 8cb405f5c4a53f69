"""Checked constructors for the primitives. Whatever has no elements becomes a constant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.ir import dtypes
from anygpu.ir.dtypes import BOOL, Array, DType
from anygpu.ir.functions import FUNCTIONS
from anygpu.ir.graph import (
    ApplyNode,
    BitcastNode,
    CastNode,
    ConcatNode,
    ConstantNode,
    ContractNode,
    IndexNode,
    Invalid,
    LiteralNode,
    MixNode,
    Node,
    Op,
    ParameterNode,
    ReduceNode,
    ReshapeNode,
    ScanNode,
    ScatterNode,
    SortNode,
    TakeNode,
    ViewNode,
    sizes_in,
)
from anygpu.ir.symbolic.positions import MOST_ATOMS, at, atom_count, axes, ravel, unravel
from anygpu.ir.symbolic.ranges import fits
from anygpu.ir.symbolic.sizes import (
    Call,
    Expr,
    Iteration,
    Shape,
    Size,
    by_position,
    greatest,
    least,
    leaves,
    product,
    same,
    same_shape,
    varies,
)

REDUCERS = ("add", "multiply", "minimum", "maximum")
REPLACERS = ("replace", "place")


def _checked(shape: Sequence[Size]) -> Shape:
    sizes = tuple(size if isinstance(size, Expr) else int(size) for size in shape)
    if any(map(varies, sizes)):
        raise Invalid(f"shape {list(sizes)} changes from one iteration of a loop to the next")
    if any(size < 0 for size in sizes):
        raise Invalid(f"shape {list(sizes)} has a negative size")
    return sizes


def is_empty(shape: Shape) -> bool:
    return any(size == 0 for size in shape)


def _unless_empty(node: Node) -> Node:
    return constant(0, node.dtype, node.shape) if is_empty(node.shape) else node


def parameter(name: str, shape: Sequence[Size], dtype: DType) -> Node:
    return ParameterNode((), _checked(shape), dtype, name)


def constant(number: Any, dtype: DType, shape: Sequence[Size] = ()) -> Node:
    if isinstance(number, Expr):
        return cast(index(shape, number), dtype)
    with np.errstate(over="ignore"):
        scalar: Any = np.array(number).astype(dtype)[()]
    return ConstantNode((), _checked(shape), dtype, scalar)


def literal(array: Array, dtype: DType) -> Node:
    """A small array that is known when compiling."""
    elements = tuple(array.ravel().tolist())
    if len(set(map(str, elements))) <= 1:
        return constant(elements[0] if elements else 0, dtype, array.shape)
    return LiteralNode((), array.shape, dtype, elements)


def index(shape: Sequence[Size], position: Size) -> Node:
    """The int64 tensor whose elements are an expression over `axes(shape)`."""
    if isinstance(position, int):
        return constant(position, dtypes.INT64, shape)
    return _unless_empty(IndexNode((), _checked(shape), dtypes.INT64, position))


def apply(name: str, operands: Sequence[Node]) -> Node:
    """An element-wise function of operands that have one shape."""
    function, last = FUNCTIONS[name], operands[-1]
    count, types = len(function.leading), [x.dtype for x in operands]
    if tuple(types[:count]) != function.leading:
        raise Invalid(f"{name} must start with {list(map(str, function.leading))}, not {operands}")
    if set(types[count:]) != {last.dtype} or last.dtype not in function.accepts:
        raise Invalid(f"{name} does not take {list(operands)}")
    if any(x.shape != last.shape for x in operands):
        raise Invalid(f"{name} needs equal shapes, not {list(operands)}")
    result = function.result or last.dtype
    if last.dtype in dtypes.HALVES and name != "select":
        wide = [cast(x, dtypes.FLOAT32) for x in operands]
        return cast(apply(name, wide), result)
    return _unless_empty(ApplyNode(tuple(operands), last.shape, result, name))


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _unless_empty(CastNode((x,), x.shape, dtype))


def bitcast(x: Node, dtype: DType) -> Node:
    if x.dtype.itemsize != dtype.itemsize or BOOL in (x.dtype, dtype):
        raise Invalid(f"cannot read the bits of {x} as {dtype}")
    return x if x.dtype == dtype else _unless_empty(BitcastNode((x,), x.shape, dtype))


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if not same(size, 1))


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    new = _checked(shape)
    if product(new) != x.size:
        raise Invalid(f"cannot reshape {x} to {list(new)}")
    if isinstance(x, ConstantNode):
        return constant(x.number, x.dtype, new)
    if same_shape(new, x.shape):
        return x
    if x.op in (Op.VIEW, Op.INDEX) and same_shape(_without_ones(new), _without_ones(x.shape)):
        kept = (i for i in axes(new) if not same(i, 0))
        return view(x, new, [0 if same(size, 1) else next(kept) for size in x.shape])
    source = x.operands[0] if x.op is Op.RESHAPE else x
    if same_shape(new, source.shape):
        return source
    return _unless_empty(ReshapeNode((source,), new, x.dtype))


def view(x: Node, shape: Sequence[Size], coordinates: Sequence[Size]) -> Node:
    """Elements of `x` at coordinates over `axes(shape)`. They must lie within `x`."""
    new = _checked(shape)
    if isinstance(x, ConstantNode) or is_empty(new):
        return constant(x.number if isinstance(x, ConstantNode) else 0, x.dtype, new)
    if isinstance(x, (IndexNode, ViewNode)):
        moved = at(sizes_in(x), x.shape, coordinates)
        if atom_count(*moved) > max(MOST_ATOMS, atom_count(*sizes_in(x))):
            return ViewNode((x,), new, x.dtype, tuple(coordinates))
        return index(new, moved[0]) if x.op is Op.INDEX else view(x.operands[0], new, moved)
    if x.op is Op.CAST and x.operands[0].op is Op.INDEX:
        return cast(view(x.operands[0], new, coordinates), x.dtype)
    if x.op is Op.RESHAPE and (source := x.operands[0]).op is Op.VIEW and splits(source, x):
        return view(source, new, unravel(ravel(coordinates, x.shape), source.shape))
    if same(product(new), x.size) and same(ravel(coordinates, x.shape), ravel(axes(new), new)):
        return reshape(x, new)
    return ViewNode((x,), new, x.dtype, tuple(coordinates))


def splits(source: Node, reshaped: Node) -> bool:
    """Whether a reshape's coordinates lead back to its source's without a division."""
    back = unravel(ravel(axes(reshaped.shape), reshaped.shape), source.shape)
    return not any(isinstance(atom, Call) for x in back for m in by_position(x) for atom in m)


def known_scalar(x: Node) -> Size | None:
    """The integer that every element of a node equals, if compiling can tell."""
    if x.dtype not in dtypes.INTEGERS:
        return None
    if isinstance(x, ConstantNode):
        return int(x.number.item())
    if x.op is Op.CAST and x.operands[0].op in (Op.INDEX, Op.CAST):
        wide = known_scalar(x.operands[0])
        return wide if wide is not None and fits(wide, x.dtype) else None
    if isinstance(x, IndexNode) and all(
        isinstance(a, Iteration) or not a.varies for a in leaves(x.position)
    ):
        return x.position
    return None


def take(x: Node, indices: Node, axis: int) -> Node:
    """Slices of `x` along an axis. An index out of range reads the nearest slice."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.dtype not in dtypes.INTEGERS or (x.shape[axis] == 0 and not is_empty(shape)):
        raise Invalid(f"cannot index axis {axis} of {x} with {indices}")
    if (chosen := known_scalar(indices)) is not None and not is_empty(shape):
        to, nearest = axes(shape), least(greatest(chosen, 0), x.shape[axis] - 1)
        return view(x, shape, [*to[:axis], nearest, *to[axis + indices.rank :]])
    return _unless_empty(TakeNode((x, cast(indices, dtypes.INT64)), shape, x.dtype, axis))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in pieces:
        others = (x.rank, x.dtype, x.shape[:axis], x.shape[axis + 1 :])
        if others != (first.rank, first.dtype, before, after):
            raise Invalid(f"cannot join {first} and {x} along axis {axis}")
    filled = [x for x in pieces if x.shape[axis] != 0]
    if len(filled) == 1:
        return filled[0]
    shape = (*before, sum(x.shape[axis] for x in filled), *after)
    return _unless_empty(ConcatNode(tuple(filled), shape, first.dtype, axis))


def neutral(function: str, dtype: DType) -> Any:
    """What a reduction of no elements gives."""
    lowest, highest = dtypes.extremes(dtype)
    found = {"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest, "logaddexp": lowest}
    return found[function]


def reduce(x: Node, function: str, over: Sequence[int]) -> Node:
    if function not in REDUCERS or x.dtype not in FUNCTIONS[function].accepts:
        raise Invalid(f"cannot reduce {x} with {function}")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in over)
    if is_empty(x.shape):
        return constant(neutral(function, x.dtype), x.dtype, shape)
    if all(same(x.shape[axis], 1) for axis in over):
        return reshape(x, shape)
    wide = cast(x, dtypes.computed_in(x.dtype))
    ascending = tuple(sorted(set(over)))
    return cast(ReduceNode((wide,), shape, wide.dtype, function, ascending), x.dtype)


def scatter(x: Node, indices: Node, rows: Node, function: str) -> Node:
    """`x` [n, w] after `x[indices[i]] = function(x[indices[i]], rows[i])` for i = 0, 1, ...

    The function is one of `REDUCERS`, or "replace". An index out of range is ignored. "place"
    replaces too, with less work, but no index in range may occur twice.
    """
    if (x.rank, indices.rank) != (2, 1) or rows.shape != (indices.size, x.shape[1]):
        raise Invalid(f"cannot scatter {rows} by {indices} into {x}")
    accepted = dtypes.ALL if function in REPLACERS else FUNCTIONS[function].accepts
    if indices.dtype not in dtypes.INTEGERS or rows.dtype != x.dtype or x.dtype not in accepted:
        raise Invalid(f"cannot scatter {rows} by {indices} into {x} with {function}")
    if is_empty(rows.shape):
        return x
    wide = dtypes.computed_in(x.dtype)
    operands = (cast(x, wide), cast(indices, dtypes.INT64), cast(rows, wide))
    return cast(_unless_empty(ScatterNode(operands, x.shape, wide, function)), x.dtype)


def scan(x: Node, function: str, axis: int) -> Node:
    """Running totals along an axis. The function is one of `REDUCERS`, or "logaddexp"."""
    if x.dtype not in (dtypes.FLOATS if function == "logaddexp" else FUNCTIONS["add"].accepts):
        raise Invalid(f"cannot scan {x} with {function}")
    if same(x.shape[axis], 1) or is_empty(x.shape):
        return x
    wide, position = cast(x, dtypes.computed_in(x.dtype)), axes(x.shape)[axis]
    if function == "add" and _is_level(x, position):  # Keras makes a causal mask this way
        counts = cast(index(x.shape, position + 1), wide.dtype)
        return cast(apply("multiply", [wide, counts]), x.dtype)
    return cast(ScanNode((wide,), x.shape, wide.dtype, function, axis), x.dtype)


def _is_level(x: Node, position: Size) -> bool:
    """Whether the elements are plainly the same all along an axis."""
    while x.op is Op.CAST:
        x = x.operands[0]
    if not isinstance(x, (IndexNode, ViewNode)):
        return x.op is Op.CONSTANT
    sizes = [x.position] if isinstance(x, IndexNode) else x.coordinates
    used = {atom for i in sizes for atom in leaves(i)}
    return used.isdisjoint(leaves(position))


def position_type(length: Size) -> DType:
    return dtypes.INT32 if length < 2**31 else dtypes.INT64


def sort(keys: Node, count: Size) -> Node:
    """The positions of the `count` least unsigned keys along the last axis, in a stable order."""
    if keys.dtype.kind != "u" or not keys.rank or not 0 <= count <= keys.shape[-1]:
        raise Invalid(f"cannot sort {keys} for {count} positions")
    shape, dtype = (*keys.shape[:-1], count), position_type(keys.shape[-1])
    if same(keys.shape[-1], 1):
        return constant(0, dtype, shape)
    return _unless_empty(SortNode((keys,), shape, dtype))


def mix(x: Node, matrix: Array, over: tuple[int, int], purpose: str = "") -> Node:
    """A small constant matrix applied along two axes. Nodes of unlike purposes are never merged."""
    shape = tuple(len(matrix) if axis in over else size for axis, size in enumerate(x.shape))
    rows = tuple(map(tuple, matrix.tolist()))
    return _unless_empty(MixNode((x,), shape, x.dtype, rows, over, purpose))


def mix_tiles(x: Node, matrix: Array, space: Shape) -> Node:
    """Mixes [batch, tiles down, span, tiles across, span, channels] along the spans, and joins the
    tiles to images of the size `space`. The last tiles may reach past the edges."""
    shape, rows = (x.shape[0], *space, x.shape[5]), tuple(map(tuple, matrix.tolist()))
    return _unless_empty(MixNode((x,), shape, x.dtype, rows, (2, 4), ""))


def contract(a: Node, b: Node, is_masked: bool = False) -> Node:
    """The products of two stacks of matrices, [batch, m, k] and [batch, k, n].

    If `is_masked`, a row of `b` that is all zeros may be left out, whatever it would multiply.
    """
    if (a.rank, b.rank) != (3, 3) or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise Invalid(f"cannot multiply {a} by {b}")
    if a.dtype != b.dtype or a.dtype == BOOL:
        raise Invalid(f"cannot multiply {a} by {b}")
    shape, wide = (*a.shape[:2], b.shape[2]), dtypes.computed_in(a.dtype)
    if a.shape[2] == 0:
        return constant(0, a.dtype, shape)
    operands = (cast(a, wide), cast(b, wide))
    return cast(_unless_empty(ContractNode(operands, shape, wide, is_masked)), a.dtype)
