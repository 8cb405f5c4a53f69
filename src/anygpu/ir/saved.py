"""A graph as plain JSON values, and back. Reading builds only nodes and sizes, and runs no code.

Names end up in the text of kernels, so a file may hold only plain words.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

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
from anygpu.ir.saved_sizes import TYPES, SizeReader, SizeWriter, number, scalar, whole, word
from anygpu.ir.symbolic.sizes import Scope, Shape


def encode(graph: Graph, scope: Scope) -> dict[str, Any]:
    """Of a graph as it was built, before any pass."""
    writer = _Writer(scope)
    return {
        "symbols": [symbol.example for symbol in scope.symbols],
        "restless": scope.sizes_change,
        "steady": sorted(scope.steady),
        "graph": writer.graph(graph),
        "sizes": writer.sizes,
    }


def decode(data: Any, with_symbols: bool = True) -> tuple[Graph, Scope]:
    """Raises `Invalid` for what `encode` cannot have written."""
    try:
        scope = Scope(bool(data["restless"]))
        scope.steady.update(map(word, data.get("steady", ())))
        for example in data["symbols"]:
            scope.symbol(max(whole(example), 1))
        return _Reader(scope, data["sizes"], with_symbols).graph(data["graph"]), scope
    except Invalid:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Invalid(f"it is malformed ({type(error).__name__}: {error})") from None


class _Writer(SizeWriter):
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
        if isinstance(x, Loop):
            return {
                "loop": [
                    self.graph(x.body),
                    self.value(x.trip_count),
                    x.carried,
                    self.atom(x.iteration),
                ]
            }
        return super().value(x)


class _Reader(SizeReader):
    def graph(self, data: Any) -> Graph:
        nodes: list[Node] = []
        for op, operands, shape, dtype, attributes in data["nodes"]:
            common = tuple(nodes[k] for k in operands), tuple(map(self.size, shape)), TYPES[dtype]
            is_parameter = Op[op] is Op.PARAMETER
            nodes.append(
                self.node(Op[op], common, f"input{len(nodes)}" if is_parameter else attributes)
            )
        parameters, outputs = (tuple(nodes[k] for k in data[x]) for x in ("parameters", "outputs"))
        if {*parameters} != {x for x in nodes if x.op is Op.PARAMETER}:
            raise Invalid("its parameters are not those that it lists")
        places = range(len(parameters))
        return Graph(parameters, outputs, {places[at]: nodes[k] for at, k in data["updates"]})

    def node(self, op: Op, common: tuple[tuple[Node, ...], Shape, dtypes.DType], data: Any) -> Node:
        match op, data:
            case Op.PARAMETER, name:
                return ParameterNode(*common, name)
            case Op.CONSTANT, dict():
                return ConstantNode(*common, scalar(data))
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
                return TakeNode(*common, whole(axis))
            case Op.CONCAT, axis:
                return ConcatNode(*common, whole(axis))
            case Op.REDUCE, [function, axes]:
                function = _known("reduction", function, build.REDUCERS)
                return ReduceNode(*common, function, tuple(map(whole, axes)))
            case Op.CONTRACT, bool(is_masked):
                return ContractNode(*common, is_masked)
            case Op.CONVOLVE, [kind, [top, left]]:
                kind = _known("convolution", kind, Method._fields)
                return ConvolveNode(*common, kind, (whole(top), whole(left)))
            case Op.MIX, [rows, [first, second], purpose]:
                matrix = tuple(tuple(map(number, row)) for row in rows)
                return MixNode(*common, matrix, (whole(first), whole(second)), word(purpose))
            case Op.SCATTER, function:
                known = (*build.REDUCERS, *build.REPLACERS)
                return ScatterNode(*common, _known("scatter", function, known))
            case Op.SCAN, [function, axis]:
                function = _known("scan", function, (*build.REDUCERS, "logaddexp"))
                return ScanNode(*common, function, whole(axis))
            case Op.SORT, None:
                return SortNode(*common)
            case Op.LOOP, {"loop": [body, count, carried, ["turn", *_] as iteration]}:
                loop = Loop(
                    self.graph(body), self.size(count), whole(carried), self.atom(iteration)
                )
                return LoopNode(*common, loop)
            case Op.RESULT, index:
                return ResultNode(*common, whole(index))
        raise Invalid(f"it is malformed (the attributes of a {op.name} node)")


def _known(kind: str, name: str, names: Collection[str]) -> str:
    if word(name) not in names:
        raise Invalid(f"this release has no {kind} {name!r}")
    return name
