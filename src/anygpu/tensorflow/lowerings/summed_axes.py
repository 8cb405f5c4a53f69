"""The axes over which a broadcast's gradient is summed. They include each size that is 1, so merely
listing them would tie a step to batches of more than one row."""

from __future__ import annotations

import functools
from collections.abc import Callable

from anygpu.ir.compose import literal
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import Node
from anygpu.ir.symbolic.sizes import Shape, same, same_shape
from anygpu.ir.value import Value


class SummedAxes(Value):
    """They are listed, which records guards, only when something asks for the node."""

    def __init__(self, own: Shape, whole: Shape, dtype: DType, is_spread: Callable[[], bool]):
        self._own, self._whole = (1,) * (len(whole) - len(own)) + own, whole
        self._dtype, self._is_spread = dtype, is_spread

    @functools.cached_property
    def node(self) -> Node:
        sizes = self._own if self._is_spread() else ()
        return literal([k for k, size in enumerate(sizes) if size == 1], self._dtype).node

    def kept_in(self, x: Value) -> Value:
        """For a sum that keeps its axes, where one of size 1 makes no difference."""
        if not same_shape(x.shape, self._whole):
            return self
        sizes = enumerate(zip(self._own, x.shape, strict=True))
        return literal([k for k, (a, b) in sizes if not same(a, b) and a == 1], self._dtype)
