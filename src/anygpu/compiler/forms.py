"""Telling whether two pieces of work are the same but for their buffers."""

from __future__ import annotations

import dataclasses
import struct
from typing import Any

import numpy as np

from anygpu.ir.symbolic.sizes import Atom, Expr
from anygpu.kernels.work import Buffer, Element, elements_of, lookups_in


class Form:
    """`key` holds all of some work, with numbers for its elements and its buffers."""

    def __init__(self, work: object) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._elements: dict[Element, int] = {}
        self._parts: list[object] = []
        self.key = self._fields(work), tuple(self._parts)

    def _fields(self, x: Any) -> tuple[object, ...]:
        return type(x), *map(self._plain, vars(x).values())

    def _plain(self, x: Any) -> object:
        """Never a size itself, since comparing those records guards."""
        if x is None or type(x) in (int, str, bool):
            return x
        if isinstance(x, tuple):
            return tuple(map(self._plain, x))
        if isinstance(x, Element):
            return self._elements[x] if x in self._elements else self._number(x)
        if isinstance(x, np.dtype):
            return x.num
        if isinstance(x, Expr):
            return x.key if x.memo is not None else (x.key, self._plain(lookups_in(x)))
        if isinstance(x, Buffer):
            return self.buffers.setdefault(x, len(self.buffers)), self._fields(x)
        if isinstance(x, Atom):
            return type(x), x.key
        if isinstance(x, np.generic):
            return x.dtype.num, x.tobytes()
        if isinstance(x, float):  # its bits tell the two zeros apart
            return struct.pack("d", x)
        assert dataclasses.is_dataclass(x), f"work cannot hold {x!r}"
        return self._fields(x)

    def _number(self, root: Element) -> int:
        for element in elements_of([root], self._elements):
            self._parts.append(self._fields(element))
            self._elements[element] = len(self._elements)
        return self._elements[root]
