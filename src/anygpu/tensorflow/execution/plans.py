"""A plan: a program bound to sizes, in the words that the shim replays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.ir.checks import Site
from anygpu.runtime import layout
from anygpu.runtime.execution.binding import Executable, Sizes, Slot
from anygpu.runtime.native import ffi, lib

# Where the parameters that `checks.with_record` adds are.
RECORD_SLOTS = tuple(
    Slot(lib.AG_RECORD_SLOT, offset=ffi.offsetof("ag_error_record", name))
    for name in ("is_clean", "status", "details")
)


@dataclass(frozen=True)
class Output:
    nbytes: int
    shape: Sequence[int]


@dataclass(frozen=True)
class Binding:
    """What a plan needs for as long as it is replayed: it has its kernels' bare addresses."""

    executable: Executable
    sites: Callable[[], Sequence[Site]]
    sizes: Sizes


@dataclass(frozen=True)
class Plan:
    binding: Binding | None  # None if it launches nothing
    skipped: Sequence[int]  # by each random generator
    blocks: Sequence[int]  # the bytes of scratch memory
    outputs: Sequence[Output]
    host_outputs: int
    record_use: int
    commands: Sequence[int]
    lease: int = 0  # the calls after which the shim asks for a plan again; 0 is never

    def words(self) -> list[int]:
        body = [*self.skipped, *self.blocks]
        for output in self.outputs:
            body += layout.OUTPUT.words(bytes=output.nbytes, rank=len(output.shape))
            body += output.shape
        header = layout.HEADER.words(
            generators=len(self.skipped),
            blocks=len(self.blocks),
            record_use=self.record_use,
            host_outputs=self.host_outputs,
            lease=self.lease,
            commands=layout.HEADER.length + len(body),
        )
        return [*header, *body, *self.commands]
