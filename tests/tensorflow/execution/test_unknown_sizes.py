"""Which sizes of a cluster's input are symbols from the start."""

from __future__ import annotations

import pytest
from tensorflow.core.framework import graph_pb2

from anygpu.tensorflow.graph.unknown_sizes import UnknownSizes


@pytest.mark.parametrize(("op", "count"), [("Relu", 1), ("SpaceToBatchND", 0)])
def test_a_batch_that_is_interleaved_is_not_open(op, count):
    graph = graph_pb2.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["shape"].shape.dim.add(size=-1)
    graph.node.add(name="y", op=op, input=["x"])
    assert len(list(UnknownSizes(graph, lambda _: [[-2]]).of(0, ("x", 0), False))) == count
