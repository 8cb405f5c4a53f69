"""Raising a graph's control flow, from the inside out, and getting its lists through clusters."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from anygpu.tensorflow.api.cluster_ops import FROM_PARTS, IF, PARTS, WHILE
from anygpu.tensorflow.api.nodes import VARIANT, as_messages, input_name, source_of
from anygpu.tensorflow.control.branches import all_branches
from anygpu.tensorflow.control.frames import Frame, innermost_frames
from anygpu.tensorflow.control.nesting import Replacement, Unfit, replaced
from anygpu.tensorflow.subgraphs.flow import Flow, components
from anygpu.tensorflow.subgraphs.subgraph import Tensor


def raised(
    graph: Any, banned: Collection[str], has_float64: bool, preserved: Collection[str]
) -> Flow:
    """The graph with one node for each While and If that fits, but for those with these names."""
    flow = Flow(graph)
    while found := [
        x for x in _candidates(flow, has_float64, preserved) if x.node.name not in banned
    ]:
        try:
            flow = Flow(_without_leftovers(replaced(flow.graph, found, preserved), preserved))
        except ValueError:  # two conditionals were entangled, and now form a cycle
            banned = {*banned, *(x.node.name for x in found if x.node.op == IF)}
            if all(x.node.op == WHILE for x in found):
                raise
    for group in list_groups(flow):  # TensorFlow put some on the CPU, for lack of a kernel
        device = next(flow.operations[x].node.device for x in group if flow.op(x) in (WHILE, IF))
        for name in group:
            flow.operations[name].node.device = device
    return flow


def _candidates(flow: Flow, has_float64: bool, preserved: Collection[str]) -> list[Replacement]:
    found = []
    for members in innermost_frames(flow):
        with contextlib.suppress(Unfit):
            found.append(Frame(flow, members).replacement(has_float64, preserved))
    for branches in all_branches(flow):
        for names in branches.conditionals():
            with contextlib.suppress(Unfit):
                found.append(branches.replacement(names, has_float64, preserved))
    return found


def _without_leftovers(graph: Any, preserved: Collection[str]) -> Any:
    """Drop the switches that nothing reads any more."""
    while True:
        read = {*preserved, *(source_of(x)[0] for node in graph.node for x in node.input)}
        idle = [
            k
            for k, x in enumerate(graph.node)
            if x.name not in read and x.op in ("Switch", "Identity", "Const", "NoOp")
        ]
        if not idle:
            return graph
        for k in reversed(idle):
            del graph.node[k]


def list_edges(flow: Flow) -> list[tuple[Tensor, str]]:
    return [
        (tensor, name)
        for name in flow.order
        for tensor in flow.operands(name)
        if flow.type_of(tensor) == VARIANT
    ]


def list_groups(flow: Flow) -> list[list[str]]:
    """Each raised node, with all nodes that lists and Optionals tie it to."""
    if not any(flow.op(x) in (WHILE, IF) for x in flow.order):
        return []
    groups = components(flow.order, ((source, name) for (source, _), name in list_edges(flow)))
    return [group for group in groups if any(flow.op(x) in (WHILE, IF) for x in group)]


def element_type(flow: Flow, tensor: Tensor) -> int:
    """Of a list. It is VARIANT for an Optional, and for a list of those."""
    while flow.op(tensor[0]) in (WHILE, "Identity", "ZerosLike", "AddN", "TensorListResize"):
        tensor = flow.operands(tensor[0])[tensor[1]]
    attributes = flow.operations[tensor[0]].raw_attributes
    return int(attributes["element_dtype"].type) if "element_dtype" in attributes else VARIANT


def stranded(flow: Flow, home: Mapping[str, int]) -> set[str]:
    """The raised nodes that must go back to the executor, given the cluster of each node."""
    stuck = {
        name
        for tensor, name in list_edges(flow)
        if name in home
        and home.get(tensor[0], home[name]) != home[name]
        and element_type(flow, tensor) == VARIANT
    }
    groups = (x for x in list_groups(flow) if any(name not in home or name in stuck for name in x))
    return {name for group in groups for name in group if flow.op(name) in (WHILE, IF)}


def send_lists_in_parts(flow: Flow, clusters: Sequence[list[str]]) -> bool:
    """Between clusters, a list travels as tensors. The new nodes join the graph and clusters."""
    home = {name: members for members in clusters for name in members}
    added: set[str] = set()
    for tensor, reader in list_edges(flow):
        if reader not in home or tensor[0] not in home or home[reader] is home[tensor[0]]:
            continue
        node, attributes = flow.operations[reader].node, {"T": {"type": element_type(flow, tensor)}}
        parts, whole = f"{tensor[0]}/parts_{tensor[1]}", f"{reader}/from/{tensor[0]}_{tensor[1]}"
        if parts not in added:
            flow.graph.node.add(
                name=parts,
                op=PARTS,
                device=node.device,
                input=[input_name(tensor)],
                attr=as_messages(attributes),
            )
            home[tensor[0]].append(parts)
        if whole not in added:
            flow.graph.node.add(
                name=whole,
                op=FROM_PARTS,
                device=node.device,
                input=[parts, f"{parts}:1"],
                attr=as_messages(attributes),
            )
            home[reader].insert(0, whole)
        added |= {parts, whole}
        node.input[:] = [whole if source_of(x) == tensor else x for x in node.input]
    return bool(added)
