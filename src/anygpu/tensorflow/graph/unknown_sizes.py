"""The sizes that a graph leaves open. They are symbols from the start, since they will change."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from anygpu.tensorflow.api.nodes import source_of
from anygpu.tensorflow.lowerings import data_sizes
from anygpu.tensorflow.subgraphs.subgraph import OpenSize, Tensor

# From a node's name to its outputs' shapes. Unknown sizes are negative, and below -1 those that are
# equal have the same number.
Shapes: TypeAlias = Callable[[str], Sequence[Sequence[int]]]

_IMAGE_RANK = 4
_DECLARING = {
    "_Arg": "_output_shapes",
    "IteratorGetNext": "output_shapes",
    "IteratorGetNextSync": "output_shapes",
    "OptionalGetValue": "output_shapes",
    "Placeholder": "shape",
    "PlaceholderWithDefault": "shape",
}


def _declares_unknown(node: Any) -> bool:
    if (name := _DECLARING.get(node.op)) is None or name not in node.attr:
        return False
    shapes = (node.attr[name].shape, *node.attr[name].list.shape)
    return any(dim.size < 0 for shape in shapes for dim in shape.dim)


class UnknownSizes:
    """Inference loses track of many sizes that never change. So a size counts only if it is a
    tensor's first, or is one that an input declares unknown or that depends on data."""

    def __init__(self, graph: Any, shapes: Shapes) -> None:
        self._shapes = shapes
        self._inputs = [x.name for x in graph.node if _declares_unknown(x)]
        self._counting = [x.name for x in graph.node if x.op in data_sizes.OPS]
        self._measured = {
            (x.name, port): source_of(name)
            for x in graph.node
            if x.op in ("Shape", "ShapeN")
            for port, name in enumerate(x.input)
        }

    @functools.cached_property
    def _is_batch(self) -> dict[int, bool]:
        """By the number of an unknown size."""
        found: dict[int, bool] = {}
        for name in (*self._inputs, *self._counting):
            for shape in self._shapes(name):
                # An image's sides mostly stay, and as symbols they double the time of compiling.
                is_image = name in self._inputs and len(shape) >= _IMAGE_RANK
                early = shape[:1] if is_image else shape
                numbered = ((axis, size) for axis, size in enumerate(early) if size < -1)
                found |= {size: axis == 0 and name in self._inputs for axis, size in numbered}
        return found

    def of(self, number: int, tensor: Tensor, is_keyed: bool) -> Iterator[OpenSize]:
        """For a cluster's input. A keyed one has none, unless its elements are a shape."""
        if (is_keyed and tensor not in self._measured) or not (self._inputs or self._counting):
            return
        name, port = self._measured[tensor] if is_keyed else tensor
        shapes = self._shapes(name)
        for axis, size in enumerate(shapes[port] if port < len(shapes) else ()):
            if size in self._is_batch:
                yield OpenSize(number, axis, self._is_batch[size])
            elif size < 0 and axis == 0:
                yield OpenSize(number, axis, all(self._is_batch.values()))
