"""The graph hook: replace each cluster's nodes by one op that carries them as an attribute."""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from tensorflow.core.framework import graph_pb2, node_def_pb2

from anygpu.settings import Check, settings
from anygpu.tensorflow.api.cluster_ops import IF, PARTS, WHILE
from anygpu.tensorflow.api.nodes import INT32, RESOURCE, Operation, input_name, source_of
from anygpu.tensorflow.control import executor_lists, raising
from anygpu.tensorflow.graph.clustering import Clustering
from anygpu.tensorflow.graph.unknown_sizes import Shapes, UnknownSizes
from anygpu.tensorflow.subgraphs.flow import Flow
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP
from anygpu.tensorflow.subgraphs.subgraph import NAMES, OPEN_SIZES, Tensor, encode

_OPAQUE = (WHILE, PARTS)  # their integer results that a plan knows do not depend on their tensors
_EFFECTS = re.compile(
    r"""Assign.* | (Resource)?(Sparse)?Apply.* | ResourceScatter.* | Scatter(Nd)?[A-Z][a-z]{2,}
    | (Resource)?StridedSliceAssign | LookupTable(Insert|Remove|Import).* | Save.* | WriteFile""",
    re.VERBOSE,
)
_MOST_DECISIONS = 2  # conditions that depend on data; each doubles the programs of a cluster


def form_clusters(
    graph: Any, preserved: set[str], fetched: set[str], has_float64: bool, shapes: Shapes
) -> bool:
    """Rewrite the graph in place, and say whether anything changed."""
    if any(node.op == CLUSTER_OP for node in graph.node):  # TensorFlow calls the hook twice
        return False
    # A function preserves its stateful nodes only so that they run. A session may feed them.
    is_function = any(node.op in ("_Arg", "_Retval") for node in graph.node)
    watched = fetched if is_function else preserved | _seeded(graph)
    unknown = UnknownSizes(graph, shapes)
    clustering, groups = _grouped(graph, preserved, watched, has_float64)
    moved = executor_lists.keep_on_the_device(clustering.flow)
    waits = _has_effects_on_host(clustering.flow) or _leaves_lists(clustering.flow, groups)
    clusters = [_Cluster(clustering, x, waits, unknown) for x in groups]
    home = {name: cluster for cluster in clusters for name in cluster.members}

    def renamed(tensor: Tensor) -> str:
        name, port = tensor
        if name in home:
            name, port = home[name].name, port if port < 0 else home[name].ports[tensor]
        return input_name((name, port))

    nodes = [node for cluster in clusters for node in (*cluster.guards, cluster.node)]
    for node in clustering.flow.graph.node:
        if node.name not in home:
            nodes.append(node)
        elif node.name in preserved:
            nodes.append(
                node_def_pb2.NodeDef(
                    name=node.name, op="NoOp", device=node.device, input=[f"^{node.name}"]
                )
            )
    for node in nodes:
        names = [renamed(source_of(name)) for name in node.input]
        node.input[:] = [x for x in names if x[0] != "^"] + list(
            dict.fromkeys(x for x in names if x[0] == "^")
        )
        if "_class" in node.attr:  # placement is over, and the node that it names may be gone
            del node.attr["_class"]
    used = preserved | {source_of(name)[0] for node in nodes for name in node.input}
    result = graph_pb2.GraphDef(node=[x for x in nodes if x.op != "Const" or x.name in used])
    del graph.node[:]
    graph.MergeFrom(result)
    return bool(clusters) or moved


def _has_effects_on_host(flow: Flow) -> bool:
    """Whether the graph changes something that the device's error record cannot hold back, such as
    an int32 variable or a file. Its clusters then wait for their checks."""
    return any(
        _EFFECTS.fullmatch(x.op) and "GPU:" not in x.node.device for x in flow.operations.values()
    )


def _leaves_lists(flow: Flow, groups: list[list[str]]) -> bool:
    """Whether the executor indexes a list. If it raises, no failed check should be left to raise a
    second error in the script's handler."""
    clustered = {name for members in groups for name in members}
    indexing = (x for x in flow.order if flow.op(x) in ("TensorListGetItem", "TensorListSetItem"))
    return not clustered.issuperset(indexing)


def _seeded(graph: Any) -> set[str]:
    """In a session, a random op's stream goes on from one choice of fetches to the next."""
    seeds = ("seed", "seed2")
    return {x.name for x in graph.node if any(name in x.attr and x.attr[name].i for name in seeds)}


def _grouped(
    graph: Any, preserved: set[str], watched: set[str], has_float64: bool
) -> tuple[Clustering, list[list[str]]]:
    """Control flow that ends up in no cluster goes back to the executor, and all starts over."""
    banned: set[str] = set()
    while True:
        flow = raising.raised(graph, banned, has_float64, preserved)
        operations = (flow.operations[name] for name in watched & flow.operations.keys())
        kept = {x.name for x in operations if x.definition is None or x.output_types}
        clustering = Clustering(flow, kept, has_float64)
        groups = [] if settings().check is Check.OPS else clustering.clusters()
        unfit = raising.stranded(flow, {x: k for k, members in enumerate(groups) for x in members})
        conditions = {
            x: flow.operands(x)[0]
            for x in flow.order
            if flow.op(x) == IF and flow.operations[x].attributes["kinds"][0] == "Static"
        }
        deciding = {
            x: tensor for x, tensor in conditions.items() if tensor not in clustering.from_shapes
        }
        if len(set(deciding.values())) > _MOST_DECISIONS:
            unfit.update(deciding)
        if not unfit:
            break
        banned |= unfit
    if raising.send_lists_in_parts(flow, groups):
        clustering = Clustering(Flow(flow.graph), kept, has_float64)
    return clustering, groups


class _Cluster:
    def __init__(
        self, clustering: Clustering, members: list[str], waits: bool, unknown: UnknownSizes
    ) -> None:
        self.members, self._clustering, self._waits = members, clustering, waits
        flow, inside = clustering.flow, set(members)
        self._types: dict[Tensor, int] = {}
        for name in members:
            self._types.update(
                zip(flow.operands(name), flow.operations[name].input_types, strict=True)
            )
        outer = [x for x in self._types if x[0] not in inside and x[0] not in clustering.embedded]
        self._keyed = self._needed_to_plan()
        self._variables = [x for x in outer if self._types[x] == RESOURCE]
        # TensorFlow keeps int32 tensors on the host. Its copies from the CPU each cost two switches
        # between threads, so the plan uploads those too.
        self._host = [
            x
            for x in outer
            if self._types[x] == INT32
            or x in self._keyed
            or (self._types[x] != RESOURCE and "CPU:" in flow.operations[x[0]].node.device)
        ]
        placed = {*self._variables, *self._host}
        self._tensors = [x for x in outer if x not in placed]

        readers = dict.fromkeys(
            x for name in members for x in flow.readers[name] if x not in inside
        )
        results = dict.fromkeys(
            x for name in readers for x in flow.operands(name) if x[0] in inside
        )
        self._types.update({x: flow.operations[x[0]].output_types[x[1]] for x in results})
        self._host_results = [x for x in results if self._types[x] == INT32]
        self.results = [*self._host_results, *(x for x in results if self._types[x] != INT32)]
        self.ports = {tensor: port for port, tensor in enumerate(self.results)}
        self.guards = list(self._guards())
        self.node = self._node(unknown)
        self.name = self.node.name

    def _guards(self) -> Iterator[Any]:
        """A session's variable may be missing, which a plugin can report only as an InternalError.

        So TensorFlow's own read goes first, and its result is dropped.
        """
        flow, inside = self._clustering.flow, set(self.members)
        for name in self.members:
            sources = flow.sources(name)
            is_read = flow.op(name) == "ReadVariableOp" and flow.op(sources[0]) == "VarHandleOp"
            if is_read and inside.isdisjoint(sources):
                guard = copy.deepcopy(flow.operations[name].node)
                guard.name += "/anygpu_guard"
                guard.attr["_grappler_do_not_remove"].b = True
                yield guard

    def _needed_to_plan(self) -> set[Tensor]:
        needed, sources = set[Tensor](), set[str]()
        for name in reversed(self.members):
            is_needed = name in sources and self._clustering.flow.op(name) not in _OPAQUE
            for tensor, kind in self._clustering.typed_operands(name):
                if kind == "Static" or (is_needed and kind == "Value"):
                    needed.add(tensor)
                    sources.add(tensor[0])
        return needed

    def _graph(self, inputs: list[Tensor]) -> bytes:
        """Each use gets a constant of its own: which are equal may differ in the next trace."""
        flow, members = self._clustering.flow, list[tuple[Operation, list[Tensor]]]()
        for name in self.members:
            operands = flow.operands(name)
            for k, (source, _) in enumerate(operands):
                if source in self._clustering.embedded:
                    members.append((own := Operation(flow.operations[source].node), []))
                    own.name = f"{source} for {k} of {name}"
                    operands[k] = (own.name, 0)
            members.append((flow.operations[name], operands))
        self._names = [operation.name for operation, _ in members]
        return encode(members, inputs, self.results, self._keyed, self._waits)

    def _node(self, unknown: UnknownSizes) -> Any:
        inputs, clustering = [*self._variables, *self._host, *self._tensors], self._clustering
        implied = {*self.members, *(name for name, _ in inputs)}
        waits = [
            f"^{x}" for name in self.members for x in clustering.sources[name] if x not in implied
        ]
        waits += [f"^{guard.name}" for guard in self.guards]
        node = node_def_pb2.NodeDef(
            op=CLUSTER_OP,
            device=clustering.flow.operations[self.members[0]].node.device,
            input=[*(f"{name}:{port}" for name, port in inputs), *waits],
        )
        node.attr["graph"].s = self._graph(inputs)
        node.attr["Nvariables"].i = len(self._variables)
        lists = {
            "Thost": self._host,
            "Ttensors": self._tensors,
            "Thost_results": self._host_results,
            "Tresults": self.results[len(self._host_results) :],
        }
        for attribute, tensors in lists.items():
            node.attr[attribute].list.SetInParent()
            node.attr[attribute].list.type.extend(self._types[x] for x in tensors)
        # A session keeps stateful kernels by name, across graphs that differ in feeds and fetches.
        digest = hashlib.sha256(node.SerializeToString(deterministic=True)).hexdigest()[:16]
        node.name = f"{self.members[-1]}/anygpu_cluster_{digest}"
        node.attr[NAMES].list.s.extend(name.encode() for name in self._names)
        for number, tensor in list(enumerate(inputs))[len(self._variables) :]:
            for size in unknown.of(number, tensor, tensor in self._keyed):
                node.attr[OPEN_SIZES].list.i.extend(map(int, size))
        return node
