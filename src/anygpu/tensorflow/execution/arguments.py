"""The tensors that a kernel is called with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygpu.ir.dtypes import Array
from anygpu.runtime.native import ffi, lib
from anygpu.tensorflow.api.nodes import HELD_TYPES, type_name


@dataclass(frozen=True)
class Argument:
    tf_type: int
    kind: int
    shape: tuple[int, ...]
    same_as: int  # for a variable, the first argument that is the same variable
    address: int
    nbytes: int
    kept: bytes | None = None  # the values, where the address is no longer valid

    def __str__(self) -> str:
        return f"{type_name(self.tf_type)}{list(self.shape)}"

    @property
    def on_host(self) -> bool:
        return self.kind in (lib.AG_ON_HOST, lib.AG_KEYED)

    @property
    def signature(self) -> tuple[object, ...]:
        """All that a plan depends on."""
        values = self._bytes() if self.kind == lib.AG_KEYED else b""
        return self.tf_type, self.shape, self.same_as, values

    def host_values(self) -> Array:
        raw = self._bytes() if self.kept is None else self.kept
        return np.frombuffer(raw, HELD_TYPES[self.tf_type]).reshape(self.shape)

    def detached(self) -> Argument:
        """What lowering needs of it, which outlives the call."""
        return replace(self, address=0, kept=self._bytes() if self.kind == lib.AG_KEYED else b"")

    def _bytes(self) -> bytes:
        return ffi.buffer(ffi.cast("char *", self.address), self.nbytes)[:] if self.nbytes else b""


def arguments_of(tensors: Any, count: int) -> list[Argument]:
    return [
        Argument(x.dtype, x.kind, tuple(x.dims[0 : x.rank]), x.same_as, x.data, x.bytes)
        for x in (tensors[k] for k in range(count))
    ]
