"""A graph as plain JSON values, and back. Reading builds only nodes and sizes, and runs no code.

Names end up in the text of kernels, so a file may hold only plain words.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from anygpu.ir import build, dtypes
from anygpu.ir.functions import FUNCTIONS
from anygpu.ir.graph import Graph, Invalid, Node, Op, in_order
from anygpu.ir.loops import Loop
from anygpu.ir.sizes import Atom, Axis, Call, Expr, Scope, Size, Symbol, Turn, fold

_TYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_CALLS = {"//": 2, "%": 2, "min": 2, "max": 2, "extent": 1}  # and their operands


def encode(graph: Graph, scope: Scope) -> dict[str, Any]:
    """Of a graph as it was built, before any pass."""
    writer = _Writer(scope)
    return {
        "symbols": [symbol.example for symbol in scope.symbols],
        "restless": scope.restless,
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
                    None if x.op is Op.PARAMETER else self.value(x.detail),
                ]
                for x in numbers
            ],
            "parameters": [numbers[x] for x in graph.parameters],
            "outputs": [numbers[x] for x in graph.outputs],
            "updates": [[position, numbers[x]] for position, x in graph.updates.items()],
        }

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
            kind = "turn" if isinstance(atom, Turn) else "axis"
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
        for op, operands, shape, dtype, detail in data["nodes"]:
            detail = f"input{len(nodes)}" if Op[op] is Op.PARAMETER else self.value(detail)
            sources, sizes = tuple(nodes[k] for k in operands), tuple(map(self.size, shape))
            nodes.append(_checked(Node(Op[op], sources, sizes, _TYPES[dtype], detail)))
        parameters, outputs = (tuple(nodes[k] for k in data[x]) for x in ("parameters", "outputs"))
        if {*parameters} != {x for x in nodes if x.op is Op.PARAMETER}:
            raise Invalid("its parameters are not those that it lists")
        places = range(len(parameters))
        return Graph(parameters, outputs, {places[at]: nodes[k] for at, k in data["updates"]})

    def size(self, x: Any) -> Any:
        return self._sizes[x["size"]] if isinstance(x, dict) else _whole(x)

    def value(self, x: Any) -> Any:
        match x:
            case list():
                return tuple(map(self.value, x))
            case {"scalar": [dtype, text]}:
                return np.frombuffer(bytes.fromhex(text), _TYPES[dtype])[0]
            case {"loop": [body, steps, carried, ["turn", *_] as turn]}:
                return Loop(self.graph(body), self.size(steps), _whole(carried), self.atom(turn))
            case dict():
                return self.size(x)
        return _word(x) if isinstance(x, str) else x

    def atom(self, data: Any) -> Any:
        kind, *rest = data
        if kind == "symbol":
            return self._scope.symbols[rest[0]]
        if kind in ("axis", "turn"):
            return (Axis if kind == "axis" else Turn)(_word(rest[0]), self.size(rest[1]))
        if len(rest) != _CALLS[kind]:
            raise Invalid(f"{kind} has {len(rest)} operands")
        return Call(kind, *map(self.size, rest))


def _simplified(size: Size, examples: dict[Atom, Size]) -> Size:
    result: Size = fold(size, lambda atom: examples.get(atom, atom.expr()))
    return result


def _checked(node: Node) -> Node:
    if node.op is Op.APPLY and node.detail not in FUNCTIONS:
        raise Invalid(f"this release has no function {node.detail!r}")
    if node.op is Op.REDUCE and node.detail[0] not in build.REDUCERS:
        raise Invalid(f"this release has no reduction {node.detail[0]!r}")
    return node


def _whole(x: Any) -> int:
    if type(x) is not int:
        raise Invalid(f"{x!r} is not a whole number")
    return x


def _word(text: str) -> str:
    if not re.fullmatch(r"\w*", text, re.ASCII):
        raise Invalid(f"{text!r} is not a plain word")
    return text
