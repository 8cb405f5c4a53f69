"""Running totals."""

from __future__ import annotations

from anygpu.ir.library.ordering import running
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import scalar
from anygpu.tensorflow.lowerings.arrays.rearranging import flipped
from anygpu.tensorflow.lowerings.registry import Static, lowers


def _lower_scan(op: str, function: str) -> None:
    @lowers(op)
    def scan(x: Value, axis: Static, *, exclusive: bool, reverse: bool) -> Value:
        along = x.axis(scalar(axis))
        turned = [along] if reverse else []
        return flipped(running(flipped(x, turned), function, along, exclusive), turned)


_lower_scan("Cumsum", "add")
_lower_scan("Cumprod", "multiply")
_lower_scan("CumulativeLogsumexp", "logaddexp")
