"""A graph as plain JSON values, and back. Reading builds only nodes and sizes, and runs no code.

Names end up in the text of kernels, so a file may hold only plain words.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from anygpu.ir import build, dtypes
from anygpu.ir.functions import FUNCTIONS
from anygpu.ir.graph import (
    ApplyNode,
    BitcastNode,
    CastNode,
    ConcatNode,
    ConstantNode,
    ContractNode,
    ConvolveNode,
    Graph,
    IndexNode,
    Invalid,
    LiteralNode,
    MixNode,
    Node,
    Op,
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
from anygpu.ir.library.convolution import Method
from anygpu.ir.loops import Loop, LoopNode
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Call,
    Expr,
    Iteration,
    Scope,
    Shape,
    Size,
    Symbol,
    fold,
)

_TYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_CALLS = {"//": 2, "%": 2, "min": 2, "max": 2, "extent": 1}  # and their operands


def encode(graph: Graph, scope: Scope) -> dict[str, Any]:
    """Of a graph as it was built, before any pass."""
    writer = _Writer(scope)
    return {
        "symbols": [symbol.example for symbol in scope.symbols],
        "restless": scope.sizes_change,
        "graph": writer.graph(graph),
        "sizes": writer.sizes,
    }


def decode(data: Any, with_symbols: bool = True) -> tuple[Graph, Scope]:
    """Raises `Invalid` for what `encode` cannot have written."""
    try:
        scope = Scope(bool(data["restless"]))
        for example in data["symbols"]:
            scope.symbol(max(_whole(example), 1))
        return _Reader(scope, data["sizes"], with_symbols).graph(data["graph"]), scope
    except Invalid:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Invalid(f"it is malformed ({type(error).__name__}: {error})") from None


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self.sizes: list[Any] = []  # each expression once, after those that it is made of
        self._numbers: dict[str, int] = {}
        self._scope = scope

    def graph(self, graph: Graph) -> dict[str, Any]:
        numbers = {x: k for k, x in enumerate(in_order([*graph.parameters, *graph.roots]))}
        return {
            "nodes": [
                [
                    x.op.name,
                    [numbers[operand] for operand in x.operands],
                    self.value(x.shape),
                    x.dtype.name,
                    self.attributes(x),
                ]
                for x in numbers
            ],
            "parameters": [numbers[x] for x in graph.parameters],
            "outputs": [numbers[x] for x in graph.outputs],
            "updates": [[position, numbers[x]] for position, x in graph.updates.items()],
        }

    def attributes(self, node: Node) -> Any:
        """Null for none, a lone one as it is, and several as a list. Names are left out."""
        listed = () if node.op is Op.PARAMETER else node.attributes
        return self.value(listed[0] if len(listed) == 1 else listed or None)

    def value(self, x: Any) -> Any:
        if isinstance(x, np.generic):
            return {"scalar": [x.dtype.name, x.tobytes().hex()]}
        if isinstance(x, (tuple, list)):
            return list(map(self.value, x))
        if isinstance(x, Loop):
            return {
                "loop": [
                    self.graph(x.body),
                    self.value(x.trip_count),
                    x.carried,
                    self.atom(x.iteration),
                ]
            }
        if isinstance(x, Expr):
            if x.key not in self._numbers:
                terms = [[c, *map(self.atom, monomial)] for monomial, c in x.terms.items()]
                self._numbers[x.key] = len(self.sizes)
                self.sizes.append(terms)
            return {"size": self._numbers[x.key]}
        if x is None or isinstance(x, (bool, int, float, str)):
            return x
        raise Invalid(f"a {type(x).__name__} cannot be saved")

    def atom(self, atom: Atom) -> list[Any]:
        if isinstance(atom, Symbol):
            return ["symbol", self._scope.symbols.index(atom)]
        if isinstance(atom, Axis):
            kind = "turn" if isinstance(atom, Iteration) else "axis"
            return [kind, atom.name, self.value(atom.extent)]
        assert isinstance(atom, Call)
        return [atom.function, *map(self.value, atom.operands)]


class _Reader:
    def __init__(self, scope: Scope, sizes: Any, with_symbols: bool) -> None:
        self._scope, self._sizes = scope, list[Size]()
        examples: dict[Atom, Size] = {} if with_symbols else {x: x.example for x in scope.symbols}
        for terms in sizes:
            size = Expr({tuple(map(self.atom, x)): _whole(c) for c, *x in terms})
            self._sizes.append(size if with_symbols else _simplified(size, examples))

    def graph(self, data: Any) -> Graph:
        nodes: list[Node] = []
        for op, operands, shape, dtype, attributes in data["nodes"]:
            common = tuple(nodes[k] for k in operands), tuple(map(self.size, shape)), _TYPES[dtype]
            is_parameter = Op[op] is Op.PARAMETER
            nodes.append(
                self.node(Op[op], common, f"input{len(nodes)}" if is_parameter else attributes)
            )
        parameters, outputs = (tuple(nodes[k] for k in data[x]) for x in ("parameters", "outputs"))
        if {*parameters} != {x for x in nodes if x.op is Op.PARAMETER}:
            raise Invalid("its parameters are not those that it lists")
        places = range(len(parameters))
        return Graph(parameters, outputs, {places[at]: nodes[k] for at, k in data["updates"]})

    def size(self, x: Any) -> Any:
        return self._sizes[x["size"]] if _is_size(x) else _whole(x)

    def node(self, op: Op, common: tuple[tuple[Node, ...], Shape, dtypes.DType], data: Any) -> Node:
        match op, data:
            case Op.PARAMETER, name:
                return ParameterNode(*common, name)
            case Op.CONSTANT, dict():
                return ConstantNode(*common, _scalar(data))
            case Op.LITERAL, list():
                return LiteralNode(*common, tuple(map(self.element, data)))
            case Op.INDEX, position:
                return IndexNode(*common, self.size(position))
            case Op.APPLY, function:
                return ApplyNode(*common, _known("function", function, FUNCTIONS))
            case Op.CAST, None:
                return CastNode(*common)
            case Op.BITCAST, None:
                return BitcastNode(*common)
            case Op.RESHAPE, None:
                return ReshapeNode(*common)
            case Op.VIEW, list():
                return ViewNode(*common, tuple(map(self.size, data)))
            case Op.TAKE, axis:
                return TakeNode(*common, _whole(axis))
            case Op.CONCAT, axis:
                return ConcatNode(*common, _whole(axis))
            case Op.REDUCE, [function, axes]:
                function = _known("reduction", function, build.REDUCERS)
                return ReduceNode(*common, function, tuple(map(_whole, axes)))
            case Op.CONTRACT, bool(is_masked):
                return ContractNode(*common, is_masked)
            case Op.CONVOLVE, [kind, [top, left]]:
                kind = _known("convolution", kind, Method._fields)
                return ConvolveNode(*common, kind, (_whole(top), _whole(left)))
            case Op.MIX, [rows, [first, second], purpose]:
                matrix = tuple(tuple(map(_number, row)) for row in rows)
                return MixNode(*common, matrix, (_whole(first), _whole(second)), _word(purpose))
            case Op.SCATTER, function:
                known = (*build.REDUCERS, *build.REPLACERS)
                return ScatterNode(*common, _known("scatter", function, known))
            case Op.SCAN, [function, axis]:
                function = _known("scan", function, (*build.REDUCERS, "logaddexp"))
                return ScanNode(*common, function, _whole(axis))
            case Op.SORT, None:
                return SortNode(*common)
            case Op.LOOP, {"loop": [body, count, carried, ["turn", *_] as iteration]}:
                loop = Loop(
                    self.graph(body), self.size(count), _whole(carried), self.atom(iteration)
                )
                return LoopNode(*common, loop)
            case Op.RESULT, index:
                return ResultNode(*common, _whole(index))
        raise Invalid(f"it is malformed (the attributes of a {op.name} node)")

    def element(self, x: Any) -> float | Expr:
        return self._sizes[x["size"]] if _is_size(x) else _number(x)

    def atom(self, data: Any) -> Any:
        kind, *rest = data
        if kind == "symbol":
            return self._scope.symbols[rest[0]]
        if kind in ("axis", "turn"):
            return (Axis if kind == "axis" else Iteration)(_word(rest[0]), self.size(rest[1]))
        if len(rest) != _CALLS[kind]:
            raise Invalid(f"{kind} has {len(rest)} operands")
        return Call(kind, *map(self.size, rest))


def _simplified(size: Size, examples: dict[Atom, Size]) -> Size:
    result: Size = fold(size, lambda atom: examples.get(atom, atom.expr()))
    return result


def _known(kind: str, name: str, names: Collection[str]) -> str:
    if _word(name) not in names:
        raise Invalid(f"this release has no {kind} {name!r}")
    return name


def _is_size(x: Any) -> bool:
    return isinstance(x, dict) and "size" in x


def _scalar(x: Any) -> np.generic:
    dtype, text = x["scalar"]
    scalar: np.generic = np.frombuffer(bytes.fromhex(text), _TYPES[dtype])[0]
    return scalar


def _number(x: Any) -> float:
    """Python's or NumPy's."""
    x = _scalar(x).item() if isinstance(x, dict) else x
    if not isinstance(x, (int, float)):
        raise Invalid(f"{x!r} is not a number")
    return x


def _whole(x: Any) -> int:
    number = _number(x) if isinstance(x, dict) else x
    if type(number) is not int:
        raise Invalid(f"{number!r} is not a whole number")
    return number


def _word(text: str) -> str:
    if not re.fullmatch(r"\w*", text, re.ASCII):
        raise Invalid(f"{text!r} is not a plain word")
    return text
