"""A TensorFlow graph as the clustering sees it: edges, an order, and control-flow regions."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from anygpu.tensorflow.api.nodes import RESOURCE, Operation, is_reference, source_of
from anygpu.tensorflow.lowerings import data_sizes, lower
from anygpu.tensorflow.subgraphs.subgraph import Tensor

Region = frozenset[object]
_FORWARDS_ITS_INPUT = ("Enter", "Identity", "Merge", "Switch", "Exit")


class Flow:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.operations = {node.name: Operation(node) for node in graph.node}
        self.inputs = {node.name: list(map(source_of, node.input)) for node in graph.node}
        back = {name for name, x in self.operations.items() if x.op.endswith("NextIteration")}
        self._sources = {
            name: list({source: None for source, _ in inputs if source not in back})
            for name, inputs in self.inputs.items()
        }
        self.order = self._sorted()
        self.readers: dict[str, list[str]] = {name: [] for name in self.order}
        for name in self.order:
            for source in self.sources(name):
                self.readers[source].append(name)
        self.frames: dict[str, tuple[bytes, ...]] = {}  # the loops around each node
        self.regions = self._regions()

    def op(self, name: str) -> str:
        return str(self.operations[name].op)

    def operands(self, name: str) -> list[Tensor]:
        return [tensor for tensor in self.inputs[name] if tensor[1] >= 0]

    def sources(self, name: str) -> list[str]:
        """The nodes that must run first, not counting a loop's back edge."""
        return self._sources[name].copy()

    def origin(self, tensor: Tensor) -> Operation:
        """The node that made a tensor which control flow only passes on."""
        name = tensor[0]
        while self.op(name) in _FORWARDS_ITS_INPUT:
            name = self.operands(name)[0][0]
        return self.operations[name]

    def type_of(self, tensor: Tensor) -> int:
        """0 if a function call gives it."""
        operation = self.operations[tensor[0]]
        return operation.output_types[tensor[1]] if operation.definition else 0

    def ancestors(self, *names: str, within: Collection[str] | None = None) -> dict[str, None]:
        """These nodes and all that run before them."""
        found, pending = dict[str, None](), list(names)
        while pending:
            if (name := pending.pop()) not in found and (within is None or name in within):
                found[name] = None
                pending += self.sources(name)
        return found

    def can_lower(self, name: str, has_float64: bool) -> bool:
        """Whether a node may be in a cluster, as far as it and its operands' types tell."""
        operation = self.operations[name]
        if operation.definition is None or lower.obstacle(operation, has_float64):
            return False
        if operation.op in data_sizes.OPS:
            return False
        typed = zip(lower.input_kinds(operation), operation.input_types, strict=True)
        fits = all((tf_type == RESOURCE) == (kind == "Variable") for kind, tf_type in typed)
        return fits and not any(is_reference(self.type_of(x)) for x in self.operands(name))

    def has_fixed_shape(self, variable: Tensor) -> bool:
        handle = self.origin(variable)
        attributes = handle.node.attr
        if handle.op == "VarHandleOp":
            shapes = [attributes["shape"].shape]
        else:
            shapes = (
                attributes["_handle_shapes"].list.shape if "_handle_shapes" in attributes else []
            )
        return any(not x.unknown_rank and all(dim.size >= 0 for dim in x.dim) for x in shapes)

    def _sorted(self) -> list[str]:
        """Ties keep the graph's own order, so that equal graphs give equal clusters."""
        names = list(self.operations)
        later: dict[str, list[int]] = {name: [] for name in names}
        waiting = []
        for number, name in enumerate(names):
            sources = self.sources(name)
            waiting.append(len(sources))
            for source in sources:
                later[source].append(number)
        ready = [number for number, count in enumerate(waiting) if not count]
        order = []
        while ready:
            order.append(names[heapq.heappop(ready)])
            for number in later[order[-1]]:
                waiting[number] -= 1
                if not waiting[number]:
                    heapq.heappush(ready, number)
        if len(order) != len(names):
            raise ValueError("the graph has a cycle")
        return order

    def _regions(self) -> dict[str, Region]:
        """Nodes in one region are in one frame, and either all run or all are skipped."""
        regions: dict[str, Region] = {}
        frames = self.frames
        for name in self.order:
            op, sources = self.op(name).removeprefix("Ref"), self.sources(name)
            arriving = [self._region_of(x, regions) for x in self.inputs[name] if x[0] in sources]
            frames[name] = frame = max((frames[x] for x in sources), key=len, default=())
            if op == "Enter":
                frames[name] = (*frame, self.operations[name].node.attr["frame_name"].s)
                regions[name] = frozenset([frames[name]])
            elif op == "Exit":
                frames[name] = frame[:-1]
                regions[name] = frozenset([("after", frame)])
            elif op in ("Merge", "_XlaMerge") and len(set(arriving)) > 1:
                regions[name] = frozenset([("any of", frozenset(arriving))])
            elif op == "ControlTrigger":
                regions[name] = frozenset([name])
            else:
                regions[name] = frozenset().union(*arriving)
        return regions

    def _region_of(self, tensor: Tensor, regions: dict[str, Region]) -> Region:
        name, port = tensor
        if self.op(name) in ("Switch", "RefSwitch", "_SwitchN") and port >= 0:
            return regions[name] | {(self.operands(name)[1], port)}
        return regions[name]


def components(names: Sequence[str], edges: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The groups that edges between these names connect, each in the names' order."""
    leaders = {name: name for name in names}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = name = leaders[leaders[name]]
        return name

    for a, b in edges:
        if a in leaders and b in leaders:
            leaders[leader(a)] = leader(b)
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(leader(name), []).append(name)
    return list(groups.values())
