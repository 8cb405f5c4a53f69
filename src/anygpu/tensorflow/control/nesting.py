"""Replacing some nodes of a graph by one node that carries them as an attribute."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorflow.core.framework import graph_pb2, node_def_pb2

from anygpu.tensorflow.api.cluster_ops import IF
from anygpu.tensorflow.api.nodes import HELD_TYPES, RESOURCE, VARIANT, input_name, source_of
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.subgraphs.flow import Flow
from anygpu.tensorflow.subgraphs.subgraph import Tensor, encode


class Unfit(Exception):
    """This control flow stays with TensorFlow's executor. Clusters still form inside it."""


@dataclass(frozen=True)
class Replacement:
    node: Any
    removed: frozenset[str]
    constants: frozenset[str]  # those of which the node gets copies, in front of it
    outputs: Mapping[Tensor, Tensor]  # what stands for each tensor that others read


class Interior:
    """The operations among some nodes, and the tensors that they take from outside."""

    def __init__(
        self,
        flow: Flow,
        members: Sequence[str],
        inputs: Sequence[Tensor],
        passes_on: Callable[[Tensor], Tensor | None],
    ) -> None:
        """`passes_on` gives the tensor that a control-flow node only forwards."""
        self.flow, self._inside, self._passes_on = flow, set(members), passes_on
        self.members = [x for x in members if flow.op(x) not in ("Const", "Identity", "NoOp")]
        self.inputs = dict.fromkeys(inputs)
        self.operands = {name: list(map(self.take, flow.operands(name))) for name in self.members}

    def take(self, tensor: Tensor) -> Tensor:
        """The tensor behind this one. If that comes from outside, it becomes an input."""
        flow = self.flow
        while tensor not in self.inputs:
            if tensor[0] in self._inside and flow.op(tensor[0]) == "Identity":
                tensor = flow.operands(tensor[0])[0]
            elif source := self._passes_on(tensor):
                tensor = source
            elif tensor[0] not in self._inside or flow.op(tensor[0]) == "Const":
                self.inputs[tensor] = None
            else:
                break
        return tensor

    def typed_operands(self, name: str) -> Iterable[tuple[Tensor, str]]:
        return zip(self.operands[name], lower.input_kinds(self.flow.operations[name]), strict=True)

    def device(self, has_float64: bool) -> str:
        """Also checks that every operation can run there."""
        flow, devices = self.flow, set()
        for name in self.members:
            operation = flow.operations[name]
            if not flow.can_lower(name, has_float64) or lower.draws_random(operation):
                raise Unfit
            if operation.op == "AssignVariableOp" and not flow.has_fixed_shape(
                flow.operands(name)[0]
            ):
                raise Unfit
            if (
                operation.op in ("TensorListPushBack", "OptionalFromValue")
                and operation.input_types[-1] == VARIANT
                and flow.op(self.operands[name][-1][0]) != IF
            ):
                raise Unfit  # a list within a list or an Optional
            if VARIANT not in (*operation.input_types, *operation.output_types):
                devices.add(operation.node.device)  # lists are on the CPU for lack of a kernel
        if len(devices) > 1:
            raise Unfit
        return str(next(iter(devices), ""))

    def encoded(self, members: Collection[str], results: Sequence[Tensor]) -> bytes:
        listed = [(self.flow.operations[x], self.operands[x]) for x in self.members if x in members]
        return encode(listed, list(self.inputs), results)

    def node(
        self, op: str, name: str, device: str, sources: Sequence[Tensor], static: Collection[Tensor]
    ) -> Any:
        """`sources` has what feeds each input. A plan must know the values of `static`."""
        if "GPU:" not in device:
            raise Unfit
        node = node_def_pb2.NodeDef(name=name, op=op, device=device, input=map(input_name, sources))
        for tensor, source in zip(self.inputs, sources, strict=True):
            tf_type = self.flow.type_of(tensor)
            kinds = {RESOURCE: "Variable", VARIANT: "Variant"}
            kind = kinds.get(tf_type) or (
                "Static" if tensor in static else "Value" if tf_type in HELD_TYPES else "Ignored"
            )
            if kind == "Ignored" and self.flow.op(source[0]) != "Const":
                raise Unfit
            node.attr["Tin"].list.type.append(tf_type)
            node.attr["kinds"].list.s.append(kind.encode())
        return node


def _with_own_constants(replacement: Replacement, nodes: Mapping[str, Any]) -> list[Any]:
    """The originals stay in their branch: a conditional that is left to the executor may share one,
    and its Merge takes whichever input is live."""
    node, constants = copy.deepcopy(replacement.node), replacement.constants
    sources = list(map(source_of, node.input))
    # A constant waits for something, to stay in the frame of an outer loop.
    anchor = [f"^{name}" for name, _ in sources if name not in constants][:1]
    copies = {name: copy.deepcopy(nodes[name]) for name, _ in sources if name in constants}
    for number, constant in enumerate(copies.values()):
        constant.name, constant.input[:] = f"{node.name}/anygpu_constant_{number}", anchor
    node.input[:] = [input_name((copies[x].name if x in copies else x, k)) for x, k in sources]
    return [*copies.values(), node]


def replaced(graph: Any, replacements: Sequence[Replacement], preserved: Collection[str]) -> Any:
    home = {name: x for x in replacements for name in x.removed}
    result, nodes = graph_pb2.GraphDef(), {node.name: node for node in graph.node}
    for replacement in replacements:
        result.node.extend(_with_own_constants(replacement, nodes))
    for node in graph.node:
        if node.name not in home:
            result.node.append(node)
        elif node.name in preserved:
            kept = result.node.add(
                name=node.name, op="Identity", device=node.device, input=[node.name]
            )
            kept.attr["T"].CopyFrom(node.attr["T"])
    for node in result.node:
        tensors, waits = [], []
        for tensor in map(source_of, node.input):
            while tensor[1] >= 0 and tensor[0] in home:
                owner, tensor = home[tensor[0]].node.name, home[tensor[0]].outputs[tensor]
                waits += [owner] * (tensor[0] != owner)
            if tensor[1] >= 0:
                tensors.append(input_name(tensor))
            else:
                waits.append(home[tensor[0]].node.name if tensor[0] in home else tensor[0])
        node.input[:] = [*tensors, *(f"^{name}" for name in dict.fromkeys(waits))]
    return result
