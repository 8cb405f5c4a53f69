"""From the error record of a failed check to the error that the script sees."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from anygpu.ir.symbolic.sizes import Size
from anygpu.messages import say
from anygpu.runtime.native import lib
from anygpu.settings import Log
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.status import StatusError
from anygpu.tensorflow.execution.plans import Binding
from anygpu.tensorflow.subgraphs import naming
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

_FINDINGS = {
    lib.AG_FOUND_AT_ONCE: "The step changed no variable",
    lib.AG_FOUND_LATER: "It ran before this point; no variable on its device has changed since",
    lib.AG_FOUND_AGAIN: "This tensor has no value, since it comes from that op or a later one",
}


def _instruction(frame: FrameType) -> object:
    return id(frame), frame.f_code, frame.f_lasti


class LastFailure(threading.local):
    """This thread's latest error, with the instruction of the script that it was raised under."""

    _noted: tuple[object, StatusError] | None = None

    def note(self, error: StatusError, frame: FrameType | None) -> None:
        self._noted = (_instruction(frame), error) if frame else None

    def take(self, frame: FrameType) -> StatusError | None:
        """The error, if the frame is still at that instruction, and so has not got it."""
        noted, self._noted = self._noted, None
        return noted[1] if noted and noted[0] == _instruction(frame) else None


last_failure = LastFailure()


@dataclass(frozen=True)
class PlanInUse:
    """A program serves all traces of one structure, whose names and texts are their own."""

    binding: Binding
    graph: Subgraph

    def size(self, size: Size) -> int:
        return self.binding.sizes(size)

    def text(self, name: str) -> str:
        constant = next(x for x in self.graph.operations if x.name == name)
        array = internals.tensor_to_array(constant.node.attr["value"].tensor)
        return " ".join(x.decode(errors="replace") for x in array.flat)

    def error(self, failure: Any) -> StatusError:
        """`failure` is an `ag_failure`."""
        site = self.binding.sites()[failure.site - 1]
        cause = site.explain(np.array(list(failure.details), np.int64), self)
        assert isinstance(cause, StatusError)
        is_named = self.graph.is_cluster and site.origin is not None
        where = f" at {naming.op_name(self.graph, site.origin or 0)}" * is_named
        message = f"{cause}\n[anygpu: the op failed{where}. {_FINDINGS[failure.finding]}.]"
        if failure.finding == lib.AG_FOUND_LATER:  # the code that reads may not expect an error
            say(message, Log.SILENT)
        return StatusError(cause.code, message)
