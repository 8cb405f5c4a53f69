"""Reading and writing the parts of a plan by the names of their fields in anygpu.h."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.runtime.native import ffi


class Layout:
    """A struct whose fields are all 64-bit words."""

    def __init__(self, struct: str) -> None:
        self._fields = tuple(name for name, _ in ffi.typeof(struct).fields)
        self.length = len(self._fields)
        assert ffi.sizeof(struct) == 8 * self.length

    def words(self, **values: int) -> list[int]:
        assert len(values) == self.length
        return [values[name] for name in self._fields]

    def read(self, words: Sequence[int], start: int = 0) -> dict[str, int]:
        return dict(zip(self._fields, words[start : start + self.length], strict=True))


HEADER, OUTPUT, PLACE = Layout("ag_plan_header"), Layout("ag_output"), Layout("ag_place")
LAUNCH, KERNEL, REPEAT = Layout("ag_launch"), Layout("ag_kernel"), Layout("ag_repeat")
TRANSFER, DATA, MOVE = Layout("ag_transfer"), Layout("ag_data"), Layout("ag_move")
