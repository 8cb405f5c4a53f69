"""What one kernel runs: a single op, or a cluster. Both are a list of operations over inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from tensorflow.core.framework import graph_pb2, node_def_pb2

from anygpu.runtime.native import lib
from anygpu.tensorflow.api.nodes import (
    COMPLEX128,
    HELD_TYPES,
    RESOURCE,
    Operation,
    as_messages,
    source_of,
)
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.lowerings.registry import LOWERINGS
from anygpu.tensorflow.subgraphs import placement
from anygpu.tensorflow.subgraphs.constants import SIZE_ATTRIBUTES, Constant, constant_of, sizes_in

# In a cluster's graph, the kernel's inputs are the outputs of a node with the first name, and
# its results are the inputs of a last node with the second.
INPUTS, RESULTS = "inputs", "results"
NAMES = "_anygpu_names"  # a cluster's attribute: its operations' names in the script's graph
OPEN_SIZES = "_anygpu_open_sizes"  # another: the fields of each `OpenSize`, in one list
_T = TypeVar("_T")
Tensor = tuple[str, int]


class OpenSize(NamedTuple):
    """One that the script's graph does not know."""

    argument: int
    axis: int  # or of a keyed argument, the element
    is_batch: bool  # which seldom changes but to get shorter


@dataclass(frozen=True)
class Subgraph:
    operations: tuple[Operation, ...]  # in an order in which they can run
    results: tuple[Tensor, ...]
    input_kinds: tuple[int, ...]  # the shim's AG_ON_DEVICE and its kin
    host_results: int  # this many results, from the first, are in host memory
    is_cluster: bool
    constants: Mapping[str, Constant] = field(default_factory=dict)  # a cluster's, by node
    structure: object = None  # all but the constants; equal structures share their programs
    names: tuple[str, ...] = ()  # of the operations, in the script's graph
    waits: bool = False  # whether a failed check must stop the rest of the script's graph
    open_sizes: tuple[OpenSize, ...] = ()

    @property
    def drawing(self) -> list[Operation]:
        """The operations that have a generator, in the order in which the shim keeps those."""
        return list(filter(lower.draws_random, self.operations))

    def paired_results(self) -> set[int]:
        """The complex128 ones, which a graph holds with one more axis."""
        named = {x.name: x for x in self.operations}
        results = enumerate(self.results)
        return {k for k, (x, port) in results if named[x].output_types[port] == COMPLEX128}

    def run(
        self, inputs: Sequence[_T], execute: Callable[[Operation, list[_T]], Sequence[_T]]
    ) -> list[_T]:
        outputs = {INPUTS: inputs}
        for operation in self.operations:
            operands = [outputs[name][port] for name, port in map(source_of, operation.node.input)]
            outputs[operation.name] = execute(operation, operands)
        return [outputs[name][port] for name, port in self.results]


def of_node(node: Any) -> Subgraph:
    if node.op == placement.CLUSTER_OP:
        return _of_cluster(node)
    attributes = {name: value for name, value in node.attr.items() if name[0] != "_"}
    plain = node_def_pb2.NodeDef(name="op", op=node.op, attr=attributes)
    structure = plain.SerializeToString(deterministic=True)
    return replace(_of_single_op(plain), structure=structure, names=(node.name,))


def _of_single_op(node: Any) -> Subgraph:
    operation = Operation(node)
    node.input[:] = [f"{INPUTS}:{k}" for k in range(len(operation.input_types))]
    results = tuple((node.name, k) for k in range(len(operation.output_types)))
    if placement.runs_on_host(operation):
        indices = 3 * (node.op == "StridedSlice")  # they select its plan
        kinds = (lib.AG_ON_HOST,) * (len(node.input) - indices) + (lib.AG_KEYED,) * indices
        return Subgraph((operation,), results, kinds, len(results), False)
    wanted = lower.input_kinds(operation) if node.op in LOWERINGS else [""] * len(node.input)
    kinds = tuple(
        lib.AG_VARIABLE
        if tf_type == RESOURCE
        else lib.AG_KEYED
        if kind == "Static"
        else lib.AG_ON_DEVICE
        for tf_type, kind in zip(operation.input_types, wanted, strict=True)
    )
    return Subgraph((operation,), results, kinds, 0, False)


def _of_cluster(node: Any) -> Subgraph:
    graph = graph_pb2.GraphDef.FromString(node.attr["graph"].s)
    constants = {}
    for member in graph.node:
        if member.op == "Const" and member.attr["dtype"].type in HELD_TYPES:
            constants[member.name] = constant_of(member.attr["value"].tensor.SerializeToString())
        elif member.op in SIZE_ATTRIBUTES and (sizes := sizes_in(Operation(member))):
            constants[member.name] = sizes
    keyed = set(graph.node[-1].attr["keyed"].list.i)
    kinds = [lib.AG_VARIABLE] * (
        node.attr["Nvariables"].i + len(node.attr["Treferences"].list.type)
    )
    for _ in node.attr["Thost"].list.type:
        kinds.append(lib.AG_KEYED if len(kinds) in keyed else lib.AG_ON_HOST)
    kinds += [lib.AG_ON_DEVICE] * len(node.attr["Ttensors"].list.type)
    host_results = len(node.attr["Thost_results"].list.type)
    plain = (_structure_of(x) for x in graph.node if x.op != "Const")
    structure = (*plain, *constants, *kinds, host_results)
    fields = node.attr[OPEN_SIZES].list.i
    return replace(
        _decoded(graph),
        input_kinds=tuple(kinds),
        host_results=host_results,
        constants=constants,
        structure=structure,
        waits=graph.node[-1].attr["waits"].b,
        names=tuple(x.decode() for x in node.attr[NAMES].list.s),
        open_sizes=tuple(map(OpenSize, fields[::3], fields[1::3], map(bool, fields[2::3]))),
    )


def _structure_of(node: Any) -> bytes:
    """Without what each trace has its own of: seeds, which are the shim's, and sizes."""
    if "seed2" in node.attr or node.op in SIZE_ATTRIBUTES:
        lifted = ("seed", "seed2", SIZE_ATTRIBUTES.get(node.op))
        attributes = {k: x for k, x in node.attr.items() if k not in lifted}
        node = node_def_pb2.NodeDef(name=node.name, op=node.op, input=node.input, attr=attributes)
    return bytes(node.SerializeToString(deterministic=True))


def _decoded(graph: Any) -> Subgraph:
    *members, last = graph.node
    return Subgraph(tuple(map(Operation, members)), tuple(map(source_of, last.input)), (), 0, True)


def nested(operation: Operation, part: str) -> Subgraph:
    """A loop's condition or body, or a branch."""
    return _nested(operation.node.attr[part].s)


@functools.lru_cache(256)
def _nested(encoded: bytes) -> Subgraph:
    return _decoded(graph_pb2.GraphDef.FromString(encoded))


def encode(
    members: Sequence[tuple[Operation, Sequence[Tensor]]],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    keyed: Collection[Tensor] = (),
    waits: bool = False,
) -> bytes:
    """Operations and operands. Numbers replace names, so equal structures are equal bytes."""
    graph, numbers = graph_pb2.GraphDef(), dict[str, int]()
    outer = {tensor: f"{INPUTS}:{k}" for k, tensor in enumerate(inputs)}

    def local(tensor: Tensor) -> str:
        return outer.get(tensor) or f"{numbers[tensor[0]]}:{tensor[1]}"

    for number, (operation, operands) in enumerate(members):
        attributes = {key: value for key, value in operation.node.attr.items() if key[0] != "_"}
        if operation.op == "OptionalGetValue":  # a hint that would tie a program to one size
            attributes["output_shapes"] = {"list": {"shape": [{"unknown_rank": True}]}}
        graph.node.add(
            name=str(number),
            op=operation.op,
            input=map(local, operands),
            attr=as_messages(attributes),
        )
        numbers[operation.name] = number
    last = graph.node.add(name=RESULTS, input=map(local, results))
    last.attr["keyed"].list.i.extend(k for k, tensor in enumerate(inputs) if tensor in keyed)
    last.attr["waits"].b = waits
    return bytes(graph.SerializeToString(deterministic=True))
