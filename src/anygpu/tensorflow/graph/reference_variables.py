"""Clustering a graph with reference variables, by treating them as resource variables meanwhile.

A read of a reference is its buffer, not a copy, so whatever uses it sees the updates that ran
before. Here each use gets a read of its own: after the updates that it waits for, or else before
all of them. That is one of the orders in which TensorFlow may run the graph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tensorflow.core.framework import graph_pb2, node_def_pb2

from anygpu.tensorflow.api import references
from anygpu.tensorflow.api.nodes import (
    IR_TYPES,
    RESOURCE,
    as_messages,
    input_name,
    is_reference,
    source_of,
)
from anygpu.tensorflow.subgraphs.flow import Flow
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP
from anygpu.tensorflow.subgraphs.subgraph import INPUTS

_VARIABLES = ("Variable", "VariableV2")


class ReferencesAsResources:
    def __init__(self, graph: Any, preserved: Collection[str], fetched: Collection[str]) -> None:
        """Changes the graph in place. What is preserved but not fetched may be fed."""
        self._graph, self._preserved = graph, preserved
        self._handles: dict[str, Any] = {}  # the variable behind each
        self._updates: dict[str, Any] = {}  # the node that each twin stands for
        self._reads: set[str] = set()
        self._aliases: dict[str, str] = {}  # nodes whose output is a variable's buffer
        ops = {node.op for node in graph.node}
        if CLUSTER_OP not in ops and not ops.isdisjoint(_VARIABLES):
            flow = Flow(graph)
            self._find_aliases(flow, fetched)
            self._convert(flow)

    def _find_aliases(self, flow: Flow, fetched: Collection[str]) -> None:
        """Only of variables that are updated, and whose every use is plain to see."""
        aliases, updated, unfit = dict[str, str](), set[str](), set[str]()
        for name in flow.order:
            operation, operands = flow.operations[name], [x for x, _ in flow.operands(name)]
            node, is_update = operation.node, bool(references.UPDATES.fullmatch(operation.op))
            if node.op in _VARIABLES and "GPU:" in node.device:
                aliases[name] = name
                if node.attr["dtype"].type not in IR_TYPES or flow.regions[name]:
                    unfit.add(name)
            types = operation.input_types if operation.definition else [0] * len(operands)
            taken = [x for x, t in zip(operands, types, strict=True) if is_reference(t)]
            variables = [aliases[x] for x in taken if x in aliases]
            if is_update and len(variables) == len(taken) and not _reshapes(node):
                aliases[name] = variables[0]
                updated.update(variables)
            else:
                unfit.update(variables)
            if node.op == "Merge":  # it waits for only one of its inputs
                unfit.update(aliases[x] for x in operands if x in aliases)
            if node.op == "Identity" and operands[0] in aliases and not flow.regions[name]:
                variable = aliases[operands[0]]
                if node.device == flow.operations[variable].node.device:
                    aliases[name] = variable
            if name in aliases and name in self._preserved and not (is_update and name in fetched):
                unfit.update([aliases[name], *variables])
        # The variables of one update stand or fall together.
        groups = [
            {aliases[x] for x in _references_of(flow, name)}
            for name in aliases
            if references.UPDATES.fullmatch(flow.op(name))
        ]
        while spoiled := [x for x in groups if x & unfit and x - unfit]:
            unfit.update(*spoiled)
        self._aliases = {name: x for name, x in aliases.items() if x in updated - unfit}

    def _convert(self, flow: Flow) -> None:
        writers: dict[str, set[str]] = defaultdict(set)
        after: dict[str, frozenset[str]] = {}  # the updates that run before each node has ended
        for name in flow.order:
            earlier = {after[x] for x in flow.sources(name)}
            after[name] = frozenset().union(*earlier)
            if name in self._aliases and references.UPDATES.fullmatch(flow.op(name)):
                after[name] |= {name}
                self._updates[f"{name}/anygpu_update"] = _copy(flow.operations[name].node)
                for source in _references_of(flow, name):
                    writers[self._aliases[source]].add(name)
        for variable in writers:
            node = flow.operations[variable].node
            attributes = {
                "dtype": {"type": RESOURCE},
                "_handle_shapes": {"list": {"shape": [node.attr["shape"].shape]}},
            }
            self._add(_handle(variable), "Placeholder", node.device, [], attributes)
            self._handles[_handle(variable)] = _copy(node)

        early: dict[str, list[str]] = defaultdict(list)  # the reads that wait for no update
        for name in flow.order:
            node = flow.operations[name].node
            is_twin = f"{name}/anygpu_update" in self._updates
            if name in self._aliases and not is_twin:
                continue
            for k, (source, _) in enumerate(flow.operands(name)):
                if source not in self._aliases:
                    continue
                variable = self._aliases[source]
                holder = self._handles[_handle(variable)]
                if is_twin and is_reference(flow.operations[name].input_types[k]):
                    node.input[k] = _handle(variable)
                elif node.device == holder.device:
                    # Not for the updates themselves, which may be in a branch that is not taken.
                    waits = [x for x in flow.sources(name) if after[x] & writers[variable]]
                    node.input[k] = self._read(f"{name}/anygpu_read_{k}", holder, waits)
                    early[variable] += [] if waits else [node.input[k]]
                else:
                    continue
                node.input.extend(self._waits_behind(flow, source))
        for twin, original in self._updates.items():
            node = flow.operations[original.name].node
            variables = [self._aliases[x] for x in _references_of(flow, original.name)]
            update = references.as_twin(node)
            update.name = twin
            update.input.extend(f"^{read}" for x in variables for read in early[x])
            self._graph.node.append(update)
            node.op, node.input[:] = "Identity", [variables[0], f"^{twin}"]
            for attribute in set(node.attr) - {"T"}:
                del node.attr[attribute]
        self._bypass_aliases()

    def _waits_behind(self, flow: Flow, alias: str) -> list[str]:
        """What a node waited for by way of an alias that it no longer reads."""
        waits = []
        while flow.op(alias) == "Identity":
            waits += [input_name(x) for x in flow.inputs[alias] if x[1] < 0]
            alias = flow.operands(alias)[0][0]
        return waits if flow.op(alias) in _VARIABLES else [*waits, f"^{alias}"]

    def _bypass_aliases(self) -> None:
        """An alias stays outside clusters, so waiting for one would cut a cluster in two."""
        nodes = {node.name: node for node in self._graph.node}

        def direct(text: str) -> list[str]:
            if text[0] != "^" or text[1:] not in self._aliases:
                return [text]
            return [y for x in nodes[text[1:]].input for y in direct(f"^{source_of(x)[0]}")]

        for node in self._graph.node:
            node.input[:] = [y for x in node.input for y in direct(x)]
        used = {*self._preserved, *self._aliases.values(), *(nodes.keys() - self._aliases.keys())}
        for name in [*used, *reversed(self._aliases)]:
            if name in used and name in nodes:
                used.update(source_of(x)[0] for x in nodes[name].input)
        self._keep(used)

    def _keep(self, names: Collection[str]) -> None:
        kept = graph_pb2.GraphDef(node=[x for x in self._graph.node if x.name in names])
        del self._graph.node[:]
        self._graph.MergeFrom(kept)

    def _add(self, name: str, op: str, device: str, inputs: list[str], attributes: Any) -> None:
        self._graph.node.add(
            name=name, op=op, device=device, input=inputs, attr=as_messages(attributes)
        )

    def _read(self, name: str, variable: Any, waits: list[str]) -> str:
        inputs = [_handle(variable.name), *(f"^{x}" for x in waits)]
        self._add(
            name, "ReadVariableOp", variable.device, inputs, {"dtype": variable.attr["dtype"]}
        )
        self._reads.add(name)
        return name

    def restore(self) -> None:
        """After clustering: hand the references to the clusters, and to what stayed outside."""
        if not self._handles:
            return
        for node in self._graph.node:
            if node.op == CLUSTER_OP:
                self._pass_references(node)
            elif node.name in self._reads:  # a copy, since a cluster may write while it reads this
                node.op = "DeepCopy"
                node.attr["T"].type = node.attr["dtype"].type
                del node.attr["dtype"]
            elif original := self._updates.get(node.name):
                node.op = original.op
                node.ClearField("attr")
                for name in (x for x in original.attr if x != "_class"):
                    node.attr[name].CopyFrom(original.attr[name])
            node.input[:] = [self._handles[x].name if x in self._handles else x for x in node.input]
        self._keep({x.name for x in self._graph.node} - self._handles.keys())

    def _pass_references(self, cluster: Any) -> None:
        """They follow the resource variables among the op's inputs."""
        given = [x.removesuffix(":0") for x in cluster.input[: cluster.attr["Nvariables"].i]]
        order = sorted(range(len(given)), key=lambda k: given[k] in self._handles)
        cluster.input[: len(given)] = [given[k] for k in order]
        types = [self._handles[x].attr["dtype"].type for x in given if x in self._handles]
        cluster.attr["Nvariables"].i -= len(types)
        cluster.attr["Treferences"].list.SetInParent()
        cluster.attr["Treferences"].list.type.extend(types)
        moved = {f"{INPUTS}:{old}": f"{INPUTS}:{new}" for new, old in enumerate(order)}
        inner = graph_pb2.GraphDef.FromString(cluster.attr["graph"].s)
        for member in inner.node:
            member.input[:] = [moved.get(x, x) for x in member.input]
        cluster.attr["graph"].s = inner.SerializeToString(deterministic=True)


def _handle(variable: str) -> str:
    return f"{variable}/anygpu_handle"


def _copy(node: Any) -> Any:
    return node_def_pb2.NodeDef.FromString(node.SerializeToString())


def _reshapes(update: Any) -> bool:
    return "validate_shape" in update.attr and not update.attr["validate_shape"].b


def _references_of(flow: Flow, update: str) -> list[str]:
    pairs = zip(flow.operands(update), flow.operations[update].input_types, strict=True)
    return [name for (name, _), tf_type in pairs if is_reference(tf_type)]
