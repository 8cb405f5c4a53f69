"""The names that users know, for the operations inside one of our kernels."""

from __future__ import annotations

import collections
import re
import weakref

from anygpu.reports.figures import FUNCTION
from anygpu.reports.gathering import Source
from anygpu.runtime.execution.labels import Label
from anygpu.runtime.timeline import timeline
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

# What inlining, TensorFlow's lowering of control flow, and our raising of it add to a name.
_ADDED = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/|/(LoopCond|_\d+|anygpu_\w+)(?=/|$)")
_ECHO = re.compile(r"/(.+)/\1_grad")  # a loop's gradient has its scope twice
_HEAVY = re.compile(r"MatMul|Conv|While|RNN|Einsum")


def op_type(graph: Subgraph, position: int) -> str:
    return str(graph.operations[position].op).removeprefix("_Anygpu")


def op_name(graph: Subgraph, position: int) -> str:
    if not graph.names:
        return op_type(graph, position)
    return _ECHO.sub(r"/\1", _ADDED.sub("", graph.names[position]))


def title(graph: Subgraph) -> str:
    """A function's own name does not reach the device, so one of its ops stands for it."""
    if not graph.is_cluster:
        return op_type(graph, 0)
    members = [k for k, x in enumerate(graph.operations) if x.op != "Const"] or [0]
    heavy = next((k for k in members if _HEAVY.search(graph.operations[k].op)), members[-1])
    others = f" and {len(members) - 1} other op{'s' * (len(members) > 2)}" * (len(members) > 1)
    return f"{FUNCTION}{op_name(graph, heavy)}{others}"


class KernelNames:
    """From the numbers in the timeline's records back to the script's ops."""

    def __init__(self) -> None:
        self._graphs = weakref.WeakValueDictionary[int, Subgraph]()
        self._recent = collections.deque[Subgraph](maxlen=256)

    def remember(self, number: int, graph: Subgraph) -> None:
        """A kernel may be deleted before the timeline hands on its launches."""
        self._graphs[number] = graph
        if timeline.is_on():
            self._recent.append(graph)

    def is_cluster(self, number: int) -> bool:
        return (graph := self._graphs.get(number)) is not None and graph.is_cluster

    def source_of(self, number: int, label: Label) -> Source:
        if (graph := self._graphs.get(number)) is None:
            return Source(label.kernel.rpartition("_")[0], ())
        origins = label.origins or (len(graph.operations) - 1,)
        types = dict.fromkeys(op_type(graph, k) for k in origins)
        return Source(op_name(graph, origins[0]), tuple(types))


kernel_names = KernelNames()  # one for the process, as the timeline is
