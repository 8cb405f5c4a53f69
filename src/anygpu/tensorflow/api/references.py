"""Reference variables of TF1 graphs. Each op that updates one has a twin for resource variables.

The shim locks and reads both kinds alike, so the twins' lowerings, clusters and fallback serve.
"""

from __future__ import annotations

import re
from typing import Any

from tensorflow.core.framework import node_def_pb2

from anygpu.tensorflow.api import internals

ASSIGN = "Assign"  # it may allocate its variable, so the shim has a kernel for it alone
UPDATES = re.compile(
    r"Assign(Add|Sub)? | (Sparse)?Apply\w+ | StridedSliceAssign"
    r"| Scatter(Nd)?(Add|Div|Max|Min|Mul|Sub|Update)",
    re.VERBOSE,
)


def twin_of(op: str) -> str:
    """An op that updates no reference is its own twin."""
    if not UPDATES.fullmatch(op):
        return op
    return f"{op}VariableOp" if op.startswith(ASSIGN) else f"Resource{op}"


def as_twin(node: Any) -> Any:
    """The same update of a resource variable. It has no output."""
    if (op := twin_of(node.op)) == node.op:
        return node
    twin = node_def_pb2.NodeDef(name=node.name, op=op, device=node.device, input=node.input)
    for attribute in internals.op_definition(op).attr:
        if (name := "T" if attribute.name == "dtype" else attribute.name) in node.attr:
            twin.attr[attribute.name].CopyFrom(node.attr[name])
    return twin
