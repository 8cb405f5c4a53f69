"""Finding the loops that TensorFlow has lowered to Switch and Merge, and making each one node.

Only a loop whose trip count follows from sizes and constants is taken.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from anygpu.tensorflow.api.cluster_ops import IF, WHILE
from anygpu.tensorflow.api.nodes import IR_TYPES, RESOURCE, SHAPE_TYPES
from anygpu.tensorflow.control.lowering import LIMITS
from anygpu.tensorflow.control.nesting import Interior, Replacement, Unfit
from anygpu.tensorflow.subgraphs.flow import Flow
from anygpu.tensorflow.subgraphs.subgraph import Tensor

_STRUCTURE = ("Enter", "Merge", "Switch", "NextIteration", "LoopCond")
_READS = ("Identity", "ReadVariableOp", "VariableShape")
_SUMS = ("Add", "AddV2", "Sub")
# What may stand between a counter and a slice's position.
_KEEPS_COUNTING = (*_SUMS, "Cast", "ConcatV2", "ExpandDims", "Mul", "Neg", "Pack", "Reshape")
# What gives shape arithmetic without taking any.
_GIVES_SHAPES = (
    "TensorListPopBack",
    "TensorListLength",
    "TensorListElementShape",
    "VariableShape",
    "OptionalGetValue",
)


def innermost_frames(flow: Flow) -> Iterator[list[str]]:
    frames = defaultdict(list)
    for name in flow.order:
        frames[flow.frames[name]].append(name)
    outer = {(), *(frame[:-1] for frame in frames)}
    return (members for frame, members in frames.items() if frame not in outer)


class Frame:
    def __init__(self, flow: Flow, members: list[str]) -> None:
        self.flow, self.members = flow, members
        by_op = defaultdict(list)
        for name in members:
            by_op[flow.op(name)].append(name)
        if len(by_op["LoopCond"]) != 1:
            raise Unfit
        self.name, self.enters = by_op["LoopCond"][0], by_op["Enter"]
        self.switches = {name: flow.operands(name)[0] for name in by_op["Switch"]}
        if any(flow.operands(name)[1] != (self.name, 0) for name in self.switches):
            raise Unfit  # an If that stays with the executor
        self.first: dict[Tensor, Tensor] = {}  # by Merge
        self.following: dict[Tensor, Tensor] = {}
        for name in by_op["Merge"]:
            sources = {flow.op(x): x for x, _ in flow.operands(name)}
            if sources.keys() != {"Enter", "NextIteration"}:
                raise Unfit
            self.first[name, 0] = flow.operands(sources["Enter"])[0]
            self.following[name, 0] = flow.operands(sources["NextIteration"])[0]
        if not all(x in self.first for x in self.switches.values()):
            raise Unfit
        self.carried = [x for x in self.first if self._behind(self.following[x]) != x]

    def _behind(self, tensor: Tensor) -> Tensor:
        while self.flow.op(tensor[0]) == "Identity" or tensor[0] in self.switches:
            tensor = self.flow.operands(tensor[0])[0]
        return tensor

    def _passes_on(self, tensor: Tensor) -> Tensor | None:
        name = tensor[0]
        if name in self.switches or name in self.enters:
            return self.flow.operands(name)[0]
        return self.first.get(tensor)

    def _condition_has_effects(self, inside: list[str]) -> bool:
        """What no Switch leads to runs once more than the body."""
        body = set(self.switches)
        for name in inside:
            operation = self.flow.operations[name]
            if not body.isdisjoint(self.flow.sources(name)):
                body.add(name)
            elif operation.op not in _READS and (
                operation.op in (WHILE, IF, "Assert") or RESOURCE in operation.input_types
            ):
                return True
        return False

    def replacement(self, has_float64: bool, preserved: Collection[str]) -> Replacement:
        flow = self.flow
        inside = [x for x in self.members if flow.op(x) not in _STRUCTURE]
        if any(x in preserved for x in self.members) or any(
            flow.type_of(x) == RESOURCE for x in self.carried
        ):
            raise Unfit
        if self._condition_has_effects(inside):
            raise Unfit
        interior = Interior(flow, inside, self.carried, self._passes_on)
        device = interior.device(has_float64) or flow.operations[self.name].node.device
        following = {x: interior.take(self.following[x]) for x in self.carried}
        condition = interior.take(flow.operands(self.name)[0])
        if any(flow.op(x) == "Merge" and x in self.members and port for x, port in interior.inputs):
            raise Unfit
        analysis = _Counting(interior, following)
        deciding = analysis.condition(condition)
        static = analysis.static(deciding)
        counters = [
            k
            for k, x in enumerate(self.carried)
            if x in analysis.counters and (x in static or flow.op(self.first[x][0]) == "Const")
        ]
        static.update(self.carried[k] for k in counters)

        sources = [self.first.get(x, x) for x in interior.inputs]
        node = interior.node(WHILE, f"{self.name}/anygpu_while", device, sources, static)
        node.input.extend(f"^{x}" for name in self.enters for x in flow.sources(name))
        node.attr["Tout"].list.type.extend(map(flow.type_of, self.carried))
        node.attr["condition"].s = interior.encoded(deciding, [condition])
        node.attr["body"].s = interior.encoded(interior.members, list(following.values()))
        node.attr["counters"].list.i.extend(counters)
        outputs = {
            (reader, 0): (node.name, self.carried.index(merge))
            if merge in following
            else self.first[merge]
            for switch, merge in self.switches.items()
            for reader in flow.readers[switch]
            if flow.op(reader) == "Exit"
        }
        constants = frozenset(x for x in inside if flow.op(x) == "Const")
        removed = frozenset([*self.members, *(name for name, _ in outputs)]) - constants
        if any(x not in removed | constants for name in self.members for x in flow.readers[name]):
            raise Unfit
        return Replacement(node, removed, constants, outputs)


class _Counting:
    """Checks that a plan can know the trip count, and every shape in the body."""

    def __init__(self, interior: Interior, following: dict[Tensor, Tensor]) -> None:
        self.interior, self.flow, self.following = interior, interior.flow, following
        self.moving = {name for name, _ in following}  # what depends on carried values
        for name in interior.members:
            if any(
                kind in ("Value", "Static") and x in self.moving
                for (x, _), kind in interior.typed_operands(name)
            ):
                self.moving.add(name)
        self.counters = {x for x in following if self._counts(x)}
        for variable, (source, _) in following.items():
            if self.flow.op(source) == "ConcatV2" and variable in interior.operands.get(source, ()):
                raise Unfit  # it grows

    def _counts(self, variable: Tensor) -> bool:
        source, dtype = self.following[variable][0], IR_TYPES.get(self.flow.type_of(variable))
        if (
            dtype is None
            or dtype.name not in ("int32", "int64")
            or source not in self.interior.operands
        ):
            return False
        operands, op = self.interior.operands[source], self.flow.op(source)
        others = [x for x in operands if x != variable]
        is_sum = op in _SUMS and len(others) == 1 and (op != "Sub" or operands[0] == variable)
        return is_sum and others[0] in self.interior.inputs and others[0] not in self.following

    def condition(self, root: Tensor) -> set[str]:
        """Its operations. It must be a conjunction of comparisons of counters."""
        found, pending = set(), [(root[0], True)]
        while pending:
            name, is_test = pending.pop()
            op = self.flow.op(name)
            if is_test != (op in (*LIMITS, "LogicalAnd")) or (
                is_test and name not in self.interior.operands
            ):
                raise Unfit
            if name not in self.interior.operands:
                continue
            if not is_test and name in self.moving and op not in (*_SUMS, "Cast"):
                raise Unfit
            found.add(name)
            pending += [(x, op == "LogicalAnd") for x, _ in self.interior.operands[name]]
        return found

    def static(self, deciding: Collection[str]) -> set[Tensor]:
        """The inputs whose values decide shapes or the trip count."""
        interior, pending = self.interior, []
        for name in interior.members:
            operation = self.flow.operations[name]
            for k, (tensor, kind) in enumerate(interior.typed_operands(name)):
                is_selection = operation.op == IF and k == 0
                if name in deciding and operation.op in LIMITS:
                    pending.append(tensor)
                elif kind == "Static" and not is_selection:
                    picks_one = (
                        operation.op.startswith("StridedSlice")
                        and operation.attributes["shrink_axis_mask"]
                    )
                    if tensor[0] in self.moving and not picks_one:
                        raise Unfit
                    pending.append(tensor)
        needed: set[Tensor] = set()
        while pending:
            if (tensor := pending.pop()) not in needed:
                needed.add(tensor)
                pending += self._made_from(tensor)
        return needed

    def _made_from(self, tensor: Tensor) -> list[Tensor]:
        name, interior = tensor[0], self.interior
        if self.flow.type_of(tensor) not in SHAPE_TYPES:
            raise Unfit
        if tensor in self.following:
            if tensor not in self.counters:
                raise Unfit
            return interior.operands[self.following[tensor][0]]
        op = self.flow.op(name)
        if tensor in interior.inputs or op in _GIVES_SHAPES:
            return []
        operands = list(interior.typed_operands(name))
        is_plain = op not in (WHILE, IF) and all(
            kind in ("Value", "Static", "Shaped") for _, kind in operands
        )
        if not is_plain or (name in self.moving and op not in _KEEPS_COUNTING):
            raise Unfit
        return [x for x, kind in operands if kind != "Shaped"]
