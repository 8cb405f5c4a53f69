"""Choosing the clusters of a graph: as few as will not deadlock or need a value too early."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from anygpu.tensorflow.api.cluster_ops import IF, PARTS, WHILE
from anygpu.tensorflow.api.nodes import IR_TYPES, SHAPE_TYPES, VARIANT, Operation
from anygpu.tensorflow.control.raising import list_groups
from anygpu.tensorflow.lowerings import lower
from anygpu.tensorflow.subgraphs import placement
from anygpu.tensorflow.subgraphs.flow import Flow
from anygpu.tensorflow.subgraphs.subgraph import Tensor

# TensorFlow's own kernels for these cost no launch and no copy.
_FREE = frozenset(
    """BroadcastArgs BroadcastGradientArgs ConcatOffset EnsureShape ExpandDims Identity IdentityN
    InvertPermutation NoOp PreventGradient Rank ReadVariableOp Reshape Shape ShapeN Size Squeeze
    StopGradient VariableShape AssignVariableOp Assert""".split()
)
_MEASURES = (
    "Rank",
    "Shape",
    "ShapeN",
    "Size",
    "VariableShape",
    "TensorListLength",
    "TensorListElementShape",
)


class Clustering:
    def __init__(self, flow: Flow, kept: set[str], has_float64: bool) -> None:
        """`kept` names the nodes whose outputs are fetched or fed."""
        self.flow = flow
        self.embedded = {
            name
            for name in flow.order
            if name not in kept and _is_small_constant(flow.operations[name])
        }
        self.sources = self._sources()
        self._with_lists = {name for group in list_groups(flow) for name in group}
        self.candidates = {
            name
            for name in flow.order
            if name not in kept and self._can_lower(flow.operations[name], has_float64)
        }
        # A group that waits for a fetched loss would draw the gradients into a later cluster.
        self.candidates -= {x for name in kept for x in flow.readers[name] if flow.op(x) == "NoOp"}
        self.from_shapes = self._from_shapes()
        self._drop_unsafe()
        self.cuts = self._cuts()

    def typed_operands(self, name: str) -> Iterator[tuple[Tensor, str]]:
        """A lowerable node's operands, each with the annotation under which it is taken."""
        kinds = lower.input_kinds(self.flow.operations[name])
        return zip(self.flow.operands(name), kinds, strict=True)

    def _sources(self) -> dict[str, list[str]]:
        """A constant is copied into the clusters that use it, so they inherit what it waits for."""
        found: dict[str, list[str]] = {}
        for name in self.flow.order:
            direct = self.flow.sources(name)
            through = (x for s in direct for x in (found[s] if s in self.embedded else [s]))
            found[name] = list(dict.fromkeys(through))
        return found

    def _can_lower(self, operation: Operation, has_float64: bool) -> bool:
        name = operation.name
        if "GPU:" not in operation.node.device or operation.op == "Const":
            return False
        if not self.flow.can_lower(name, has_float64):
            return False
        if (
            VARIANT in (*operation.input_types, *operation.output_types)
            and name not in self._with_lists
        ):
            return False
        return all(
            kind != "Ignored" or self.flow.type_of(tensor) in IR_TYPES or tensor[0] in self.embedded
            for tensor, kind in self.typed_operands(name)
        )

    def _from_shapes(self) -> set[Tensor]:
        """Integers that depend only on shapes and constants: a plan knows their values."""
        found = {(name, 0) for name in self.embedded}
        for name in self.flow.order:
            operation = self.flow.operations[name]
            if operation.op in (WHILE, PARTS):
                found.update((name, k) for k in operation.attributes.get("counters", [1]))
            elif operation.op in _MEASURES or (
                name in self.candidates
                and operation.op != IF
                and not lower.draws_random(operation)
                and all(tf_type in SHAPE_TYPES for tf_type in operation.output_types)
                and all(kind == "Shaped" or x in found for x, kind in self.typed_operands(name))
            ):
                found.update((name, k) for k in range(len(operation.output_types)))
        return found

    def _drop_unsafe(self) -> None:
        flow, read = self.flow, set()
        for name in flow.order:
            if name not in self.candidates:
                continue
            op, operands = flow.op(name), flow.operands(name)
            if op == "ReadVariableOp":
                read.add(operands[0])
            # A cluster writes into the variable's buffer, which must exist and have the right size.
            replaces = op == "AssignVariableOp" and not (
                operands[0] in read and flow.has_fixed_shape(operands[0])
            )
            # No program is specialised on what this reads, if it is data.
            checks = op == "DynamicStitch" and any(
                kind == "Static" and tensor not in self.from_shapes
                for tensor, kind in self.typed_operands(name)
            )
            if replaces or checks:
                self.candidates.remove(name)

    def _cuts(self) -> set[tuple[str, str]]:
        """Edges whose value must reach the host before the reader is planned."""
        cuts, needed = set(), set()
        for name in reversed(self.flow.order):
            if name not in self.candidates:
                continue
            operation = self.flow.operations[name]
            on_host = placement.has_native_host_kernel(operation) or placement.runs_on_host(
                operation
            )
            stays_out = name in needed and on_host
            if stays_out:
                self.candidates.remove(name)
            for tensor, kind in self.typed_operands(name):
                if (kind == "Static" or stays_out) and tensor not in self.from_shapes:
                    needed.add(tensor[0])
                    cuts.add((tensor[0], name))
        return cuts

    def clusters(self) -> list[list[str]]:
        """Each node runs as late as it can. One level's nodes in one region form a cluster."""
        flow, order = self.flow, [name for name in self.flow.order if name not in self.embedded]
        kind = {
            name: (flow.operations[name].node.device, flow.regions[name])
            if name in self.candidates
            else None
            for name in order
        }
        levels = {name: int(name in self.candidates) for name in order}  # counted from the end
        for name in reversed(order):
            for source in self.sources[name]:
                crosses = kind[source] != kind[name] or (source, name) in self.cuts
                levels[source] = max(levels[source], levels[name] + crosses)
        groups = defaultdict(list)
        for name in order:
            if name in self.candidates:
                groups[levels[name], kind[name]].append(name)
        trimmed = (self._trimmed(members) for members in groups.values())
        return [members for members in trimmed if not all(map(self._is_free, members))]

    def _is_free(self, name: str) -> bool:
        if name in self._with_lists:
            return False
        return self.flow.op(name) in _FREE or placement.has_native_host_kernel(
            self.flow.operations[name]
        )

    def _trimmed(self, members: list[str]) -> list[str]:
        """Leave out the free nodes that outsiders read and that need nothing from the cluster."""
        inside, independent, wanted = set(members), set(), set()
        for name in members:
            if self._is_free(name) and all(
                x in independent or x not in inside for x in self.sources[name]
            ):
                independent.add(name)
        for name in reversed(members):
            if name not in independent:
                continue
            outside = (x for x in self.flow.readers[name] if x not in inside)
            if name in wanted or any(name == s for x in outside for s, _ in self.flow.operands(x)):
                inside.remove(name)
                wanted.update(self.sources[name])
        return [name for name in members if name in inside]


def _is_small_constant(operation: Operation) -> bool:
    if operation.op != "Const":
        return False
    tensor = operation.node.attr["value"].tensor
    count = math.prod(dim.size for dim in tensor.tensor_shape.dim)
    # TensorFlow stores a tensor whose elements are all equal as one element.
    return bool(
        count <= lower.FOLDED_ELEMENTS or tensor.ByteSize() - tensor.tensor_shape.ByteSize() <= 16
    )
