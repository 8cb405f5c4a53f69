"""Finding the conditionals that TensorFlow has lowered to Switch, and making each one node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from anygpu.tensorflow.api.cluster_ops import IF
from anygpu.tensorflow.api.nodes import BOOL, SHAPE_TYPES
from anygpu.tensorflow.control.nesting import Interior, Replacement, Unfit
from anygpu.tensorflow.subgraphs.flow import Flow, components
from anygpu.tensorflow.subgraphs.subgraph import Tensor

_TESTS = ("IsFinite", "IsInf", "IsNan")
_COSTLY = re.compile("MatMul|Einsum|Conv|While|RNN|LSTM|GRU")


class Branches:
    """All that one condition switches. Several conditionals may share it."""

    def __init__(self, flow: Flow, condition: Tensor, switches: Collection[str]) -> None:
        self.flow, self.condition = flow, condition
        self.shared = set(switches)  # TensorFlow merges these between conditionals
        self.sides: dict[str, set[int]] = {}
        self.merges: list[str] = []
        for name in flow.order:
            sides = {side for tensor in flow.inputs[name] for side in self._sides(tensor)}
            if not sides or name in self.shared:
                continue
            # A merge within one side ends a nested conditional or starts a loop, and stays there.
            if flow.op(name) == "Merge" and len(sides) > 1:
                self.merges.append(name)
                continue
            self.sides[name] = sides
            if flow.op(name) in ("Const", "Identity") and self.shared.issuperset(
                flow.sources(name)
            ):
                self.shared.add(name)

    def _sides(self, tensor: Tensor) -> set[int]:
        name, port = tensor
        is_switch = name in self.shared and name not in self.sides
        return {port} - {-1} if is_switch else self.sides.get(name, set())

    def conditionals(self) -> list[list[str]]:
        own = [
            x
            for x in self.flow.order
            if (x in self.sides and x not in self.shared) or x in self.merges
        ]
        edges = ((x, name) for name in own for x in self.flow.sources(name) if x in self.sides)
        return components(own, edges)

    def _passes_on(self, tensor: Tensor) -> Tensor | None:
        name = tensor[0]
        forwards = name in self.shared and self.flow.op(name) != "Const"
        return self.flow.operands(name)[0] if forwards else None

    def replacement(
        self, names: list[str], has_float64: bool, preserved: Collection[str]
    ) -> Replacement:
        flow, merges = self.flow, [x for x in names if x not in self.sides]
        inside = [x for x in names if x in self.sides]
        if not merges or any(x in preserved or len(self.sides[x]) > 1 for x in inside):
            raise Unfit
        if "VarIsInitializedOp" in map(flow.op, flow.ancestors(self.condition[0])):
            raise Unfit  # a cluster reads all its variables first
        interior = Interior(flow, inside, [self.condition], self._passes_on)
        device = interior.device(has_float64) or flow.operations[merges[0]].node.device
        results: dict[int, list[Tensor]] = {0: [], 1: []}
        for name in merges:
            arriving = {side: x for x in flow.operands(name) for side in self._sides(x)}
            is_told = any((name, 1) in flow.inputs[x] for x in flow.readers[name])
            if len(arriving) != 2 or len(flow.operands(name)) != 2 or is_told:
                raise Unfit
            for side, tensor in arriving.items():
                results[side].append(interior.take(tensor))

        # No plan need know the condition around an assertion of `tf.debugging`, or a loss scale's.
        selects = self._skips_an_overflow(interior, [*results[0], *results[1]])
        static = self._static(interior, selects)
        only_asserts = {flow.op(x) for x in interior.members} == {"Assert"}
        if not (selects or only_asserts):
            static.add(self.condition)
        node = interior.node(IF, f"{merges[0]}/anygpu_if", device, list(interior.inputs), static)
        upstream = flow.ancestors(*names, within={*names, *self.shared})
        outside = (
            x
            for name in upstream
            for x, port in flow.inputs[name]
            if port < 0 and x not in upstream
        )
        node.input.extend(f"^{x}" for x in outside)
        node.attr["Tout"].list.type.extend(flow.type_of((x, 0)) for x in merges)
        for side, part in enumerate(("otherwise", "then")):
            members = [x for x in inside if side in self.sides[x]]
            node.attr[part].s = interior.encoded(members, results[side])
        constants = frozenset(x for x in upstream if flow.op(x) == "Const")
        outputs = {(name, 0): (node.name, k) for k, name in enumerate(merges)}
        return Replacement(node, frozenset(names) - constants, constants, outputs)

    def _skips_an_overflow(self, interior: Interior, results: list[Tensor]) -> bool:
        """Whether this updates variables depending on a test for finiteness, as loss scaling does.
        Such a test nearly always passes, so computing both branches costs next to nothing."""
        flow, ops = self.flow, {self.flow.op(x) for x in interior.members}
        if any(x != self.condition and flow.op(x[0]) != "Const" for x in results):
            return False
        if any(map(_COSTLY.search, ops)):
            return False
        flags = {x for x, y in flow.operations.items() if y.definition and BOOL in y.output_types}
        return any(flow.op(x) in _TESTS for x in flow.ancestors(self.condition[0], within=flags))

    def _static(self, interior: Interior, selects: bool) -> set[Tensor]:
        """If it `selects`, so do the conditionals within it that decide on a variable."""
        needed: set[Tensor] = set()
        for name in reversed(interior.members):
            is_needed = any(source == name for source, _ in needed)
            operands = list(interior.typed_operands(name))
            if selects and self.flow.op(name) == IF:
                earlier = self.flow.ancestors(operands[0][0][0], within=self.sides)
                operands = operands["ReadVariableOp" in map(self.flow.op, earlier) :]
            for tensor, kind in operands:
                if kind == "Static" or (is_needed and kind == "Value"):
                    needed.add(tensor)
                elif (
                    is_needed
                    and kind != "Shaped"
                    and self.flow.op(name) not in ("OptionalGetValue", "VariableShape")
                ):
                    raise Unfit
        if any(self.flow.type_of(x) not in SHAPE_TYPES for x in needed):
            raise Unfit
        return needed


def all_branches(flow: Flow) -> Iterator[Branches]:
    switches = defaultdict(list)
    for name in flow.order:
        if flow.op(name) == "Switch" and flow.op(flow.operands(name)[1][0]) != "LoopCond":
            switches[flow.operands(name)[1]].append(name)
    return (Branches(flow, condition, names) for condition, names in switches.items())
