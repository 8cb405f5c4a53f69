"""ParallelConcat. Before placement, TensorFlow splits it into a buffer and writes into that.

Only the CPU has kernels for those, so the graph hook joins them again, where the pieces are.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from anygpu.tensorflow.api.nodes import INT32, source_of

OP = "ParallelConcat"


def rejoin(graph: Any) -> bool:
    """Rewrite the graph in place, and say whether anything changed."""
    writes = defaultdict(list)
    for node in graph.node:
        if node.op == "_ParallelConcatUpdate":
            writes[source_of(node.input[0])[0]].append(node)
    nodes, changed = {node.name: node for node in graph.node} if writes else {}, False
    for name, updates in writes.items():
        buffer, pieces = nodes[name], sorted(updates, key=lambda node: node.attr["loc"].i)
        devices = [nodes[source_of(x.input[1])[0]].device for x in pieces]
        device = next((x for x in devices if "GPU:" in x), None)
        if not device or buffer.op != "_ParallelConcatStart":
            continue
        rows = buffer.attr["shape"].shape.dim[0].size
        if rows < 2 or [x.attr["loc"].i for x in pieces] != list(range(rows)):
            continue
        axis = graph.node.add(name=f"{name}/anygpu_axis", op="Const", device=device)
        axis.input.append(f"^{source_of(pieces[0].input[1])[0]}")  # so that it is in their frame
        axis.attr["dtype"].type = axis.attr["value"].tensor.dtype = INT32
        waits = [x for node in (buffer, *pieces) for x in node.input if x[0] == "^"]
        inputs = [*(x.input[1] for x in pieces), axis.name, *dict.fromkeys(waits)]
        dtype = buffer.attr["dtype"].type
        for node in (buffer, *pieces):
            node.op, node.device, node.input[:] = "Identity", device, [name]
            node.attr.clear()
            node.attr["T"].type = dtype
        own = {name, *(x.name for x in pieces)}
        for node in graph.node:  # what gathers the writes was placed with them
            if (
                node.op in ("Identity", "NoOp")
                and node.input
                and source_of(node.input[0])[0] in own
            ):
                node.device = device
        buffer.op, buffer.input[:] = "ConcatV2", inputs
        buffer.attr["N"].i, buffer.attr["Tidx"].type = rows, INT32
        changed = True
    return changed
