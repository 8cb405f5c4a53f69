"""ZerosLike and AddN of the lists that stay with TensorFlow's executor.

TensorFlow puts them on the CPU, and copies each list there and back. Our kernels know only lists
of numbers, and a kernel cannot ask for one kind of variant. So they have a label, and the graph
hook gives that to the nodes that it knows to take such lists.
"""

from __future__ import annotations

import functools

from tensorflow.core.framework import node_def_pb2

from anygpu.tensorflow.api.nodes import IR_TYPES, as_messages
from anygpu.tensorflow.control.raising import list_edges
from anygpu.tensorflow.subgraphs import subgraph
from anygpu.tensorflow.subgraphs.flow import Flow, components

LABEL = "anygpu_list"
_OPS = ("AddN", "ZerosLike")
_PASS_LISTS_ON = (
    "Enter",
    "Exit",
    "Identity",
    "Merge",
    "NextIteration",
    "Switch",
    "_Arg",
    "_Retval",
)


def keep_on_the_device(flow: Flow) -> bool:
    """Whether a node was moved."""
    moved = False
    for group in components(flow.order, ((x, name) for (x, _), name in list_edges(flow))):
        nodes = [flow.operations[name].node for name in group]
        wanted = [x for x in nodes if x.op in _OPS and "GPU:" not in x.device]
        others = [x for x in nodes if x.op not in (*_OPS, *_PASS_LISTS_ON)]
        devices = {x.device for x in others if "GPU:" in x.device}
        types = {x.attr["element_dtype"].type for x in others if "element_dtype" in x.attr}
        are_lists = all("TensorList" in x.op for x in others)
        if are_lists and len(devices) == 1 and types and types <= IR_TYPES.keys():
            for node in wanted:
                (node.device,), node.attr["_kernel"].s, moved = devices, LABEL.encode(), True
                node.attr.pop("_class", None)
    return moved


@functools.cache
def item_sum(tf_type: int) -> subgraph.Subgraph:
    """What the shim runs for each pair of items."""
    attributes = {"dtype": {"type": tf_type}}
    return subgraph.of_node(
        node_def_pb2.NodeDef(op="AssignAddVariableOp", attr=as_messages(attributes))
    )
