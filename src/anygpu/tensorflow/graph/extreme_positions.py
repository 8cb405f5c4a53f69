"""`reduce_max(where(flags))` and its minimum: the last and the first position that is set.

The size of `Where`'s result depends on data, so the host would wait for it. These readers cannot
tell if it has a row for every position, provided that the extra rows hold their neutral element.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from anygpu.tensorflow.api.nodes import BOOL, INT64, IR_TYPES, Operation, source_of
from anygpu.tensorflow.graph.unknown_sizes import Shapes

_NEUTRAL = {"Max": -(2**63), "Min": 2**63 - 1}


def fix_sizes(graph: Any, preserved: Collection[str], shapes: Shapes) -> None:
    """Rewrite the graph in place. Only vectors of flags are taken."""
    for node in [x for x in graph.node if x.op == "Where" and "GPU:" in x.device]:
        if node.name in preserved or Operation(node).input_types[0] not in IR_TYPES:
            continue
        reduction = _only_reduction(graph, node.name, preserved)
        if reduction and [list(x[1:]) for x in shapes(node.name)] == [[1]]:
            _give_every_row(graph, node, _NEUTRAL[reduction])


def _only_reduction(graph: Any, name: str, preserved: Collection[str]) -> str | None:
    """The op with which all readers reduce the rows of a matrix, if there is one."""
    readers = [x for x in graph.node if (name, 0) in map(source_of, x.input)]
    if {x.op for x in readers} not in ({"Max"}, {"Min"}):
        return None
    constants = {x.name: x for x in graph.node if x.op == "Const" and x.name not in preserved}
    for reader in readers:
        axes = constants.get(source_of(reader.input[1])[0])
        if axes is None or {0, -2}.isdisjoint(Operation(axes).attributes["value"].flat):
            return None
    return str(readers[0].op)


def _give_every_row(graph: Any, node: Any, neutral: int) -> None:
    def add(name: str, op: str, *inputs: str, **types: int) -> Any:
        added = graph.node.add(name=f"{node.name}/anygpu_{name}", op=op, device=node.device)
        added.input.extend(inputs)
        for attribute, tf_type in types.items():
            added.attr[attribute].type = tf_type
        return added

    def constant(name: str, value: int) -> str:
        added = add(name, "Const", f"^{flags}", dtype=INT64)  # the input keeps it in the frame
        added.attr["value"].tensor.dtype = INT64
        added.attr["value"].tensor.int64_val.append(value)
        return str(added.name)

    flags = add("flags", "Cast", *node.input, SrcT=Operation(node).input_types[0], DstT=BOOL).name
    one, size = constant("one", 1), add("size", "Size", flags, T=BOOL, out_type=INT64).name
    positions = add("positions", "Range", constant("zero", 0), size, one, Tidx=INT64).name
    rows = add("rows", "SelectV2", flags, positions, constant("neutral", neutral), T=INT64).name
    node.op, node.input[:] = "ExpandDims", [rows, one]
    node.attr.clear()
    node.attr["T"].type = node.attr["Tdim"].type = INT64
