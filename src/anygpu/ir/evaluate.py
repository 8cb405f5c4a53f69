"""The IR's meaning in NumPy: the reference for tests, and the folder of shape arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.ir.attention import BAND, Attention, AttentionNode, BiasGradient, Forward
from anygpu.ir.build import REPLACERS
from anygpu.ir.dtypes import INTEGERS, Array, DType
from anygpu.ir.functions import FUNCTIONS
from anygpu.ir.graph import (
    DEVIATIONS,
    WITH_RESULTS,
    ApplyNode,
    BitcastNode,
    CastNode,
    ConcatNode,
    ConstantNode,
    ContractNode,
    ConvolveNode,
    Graph,
    IndexNode,
    LiteralNode,
    MixNode,
    Node,
    ParameterNode,
    ReduceNode,
    ReshapeNode,
    ResultNode,
    ScanNode,
    ScatterNode,
    SortNode,
    TakeNode,
    ViewNode,
    in_order,
)
from anygpu.ir.library.convolution import DIRECT, written_out
from anygpu.ir.loops import Loop, LoopNode, at_iteration
from anygpu.ir.symbolic.ranges import fits, wrapped
from anygpu.ir.symbolic.sizes import (
    Axis,
    Expr,
    Iteration,
    Size,
    Undecided,
    fold,
    is_too_long,
    leaves,
)

_CALLS = {
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "extent": lambda size: size,
}
# The functions that sizes have. Any other needs its operands' values.
_ON_SIZES = frozenset(
    """add subtract multiply divide remainder negate abs minimum maximum less less_equal equal
    not_equal select""".split()
)


def evaluate(roots: Sequence[Node], given: Mapping[Node, Array] | None = None) -> list[Array]:
    """The roots' elements. Integers that depend on symbols come back in arrays of objects."""
    known: dict[Node, Any] = dict(given or {})
    with np.errstate(all="ignore"):
        for node in in_order(roots, known.__contains__):
            if node not in known:
                result = _compute(node, [known[operand] for operand in node.operands])
                known[node] = result if node.op in WITH_RESULTS else _typed(result, node)
    return [known[root] for root in roots]


def run(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The graph's outputs, then its updates."""
    return evaluate(graph.roots, dict(zip(graph.parameters, arguments, strict=True)))


def _typed(result: Any, node: Node) -> Array:
    array = np.asarray(result)
    if array.dtype == object and node.dtype in INTEGERS:
        elements = [_in_range(x, node.dtype) for x in array.flat]
        is_symbolic = any(isinstance(x, Expr) for x in elements)
        array = np.array(elements, object if is_symbolic else node.dtype).reshape(array.shape)
    elif array.dtype == object and any(isinstance(x, Expr) for x in array.flat):
        array = array.astype(np.int64).astype(node.dtype)
    else:
        array = array.astype(node.dtype)
    return np.broadcast_to(array, [int(size) for size in node.shape])


def _in_range(element: Size, dtype: DType) -> Size:
    """A size that would wrap is specialised on. If it varies by position, that is `Undecided`."""
    if isinstance(element, Expr) and not is_too_long(element) and fits(element, dtype):
        return element
    return wrapped(int(element), dtype)


def _on_grid(position: Size, shape: Sequence[int]) -> Any:
    grid = np.indices(shape, sparse=True)

    def leaf(atom: Any) -> Any:
        if isinstance(atom, Iteration):
            raise Undecided("the elements differ from one iteration of a loop to the next")
        return grid[int(atom.name[1:])] if isinstance(atom, Axis) else int(atom.expr())

    return np.broadcast_to(fold(position, leaf, _CALLS), shape)


def _compute(node: Node, operands: list[Any]) -> Any:
    shape = [int(size) for size in node.shape]
    match node:
        case ConstantNode():
            return node.number
        case LiteralNode():
            return np.array(node.elements, dtype=object).reshape(shape)
        case IndexNode():
            if any(type(atom) is Axis for atom in leaves(node.position)):
                return _on_grid(node.position, shape)
            return np.array(node.position, dtype=object)
        case ApplyNode():
            if node.function not in _ON_SIZES:
                operands = [x.astype(y.dtype) for x, y in zip(operands, node.operands, strict=True)]
            return FUNCTIONS[node.function].reference(*map(np.atleast_1d, operands)).reshape(shape)
        case CastNode():
            return operands[0]
        case BitcastNode():
            return operands[0].astype(node.operands[0].dtype).view(node.dtype)
        case ReshapeNode():
            return operands[0].reshape(shape)
        case ViewNode():
            return operands[0][tuple(_on_grid(position, shape) for position in node.coordinates)]
        case TakeNode():
            return np.take(operands[0], operands[1].astype(np.int64), node.axis, mode="clip")
        case ConcatNode():
            return np.concatenate(operands, node.axis)
        case ReduceNode() if node.function in DEVIATIONS:
            deviations = operands[0] - operands[0].mean(node.axes, keepdims=True)
            return (deviations ** (1 + DEVIATIONS.index(node.function))).sum(node.axes)
        case ReduceNode():
            return getattr(np, node.function).reduce(operands[0], axis=node.axes)
        case ContractNode():
            return operands[0] @ operands[1]
        case ConvolveNode():
            given = dict(zip(node.operands, operands, strict=True))
            return evaluate([written_out(node, DIRECT)], given)[0]
        case MixNode():
            x = operands[0]
            for axis in node.axes:
                x = np.moveaxis(np.tensordot(node.matrix, x, (1, axis)), 0, axis)
            if node.is_assembled:
                x = x.reshape(shape[0], -1, x.shape[3] * x.shape[4], shape[3])
            return x[tuple(map(slice, shape))]
        case ScatterNode():
            return _scatter(operands[0], operands[1], operands[2], node.function)
        case ScanNode():
            return getattr(np, node.function).accumulate(operands[0], node.axis)
        case SortNode():
            return np.argsort(operands[0], kind="stable")[..., : shape[-1]]
        case LoopNode():
            return _run_loop(node.loop, operands)
        case AttentionNode():
            return _attend(node.attention, operands)
        case ResultNode():
            return operands[0][node.index]
    assert isinstance(node, ParameterNode)
    raise LookupError(f"parameter {node.name} has no value")


def _scatter(x: Array, indices: Array, rows: Array, function: str) -> Array:
    result = x.copy()
    for index, row in zip(indices, rows, strict=True):
        if 0 <= index < len(x):
            replaces = function in REPLACERS
            result[index] = row if replaces else FUNCTIONS[function].reference(result[index], row)
    return result


def _run_loop(loop: Loop, operands: list[Array]) -> list[Array]:
    state, invariants = operands[: loop.carried], operands[loop.carried :]
    emitted = []
    for number in range(loop.trip_count):
        results = run(at_iteration(loop.body, loop.iteration, number), [*state, *invariants])
        state = results[: loop.carried]
        emitted.append(results[loop.carried :])
    return [*state, *map(np.stack, zip(*emitted, strict=True))]


def _attend(attention: Attention, operands: list[Array]) -> list[Array]:
    given, body, role = attention.split(operands), attention.body, attention.role
    batch, rows, columns = map(int, attention.grid)
    products = [left @ right.swapaxes(1, 2) for left, right in given.factors]
    results = []
    if isinstance(role, Forward):
        arguments = [*products, products[0], *given.extras]  # the score reads no softmax
        scores = run(body, arguments)[0]
        maxima = scores.max(2, keepdims=True)
        powers = np.exp(scores - maxima)
        inverses = 1 / powers.sum(2, keepdims=True)
        results = [maxima[..., 0], inverses[..., 0], np.full((batch, -(-rows // BAND)), columns)]
        weights = run(body, [*products, powers * inverses, *given.extras])[1:]
    else:
        weights = run(body, [*products, *given.extras])
    if isinstance(role, BiasGradient):
        repeated = weights[0].reshape(-1, int(role.repeats), int(role.inner), rows, columns)
        return [repeated.sum(1).reshape(-1, rows, columns)]
    for weight, values, heads in zip(weights, given.values, attention.heads, strict=True):
        stack = (weight @ values).reshape(-1, int(heads), rows, values.shape[2])
        results.append(stack.swapaxes(1, 2))
    return results
