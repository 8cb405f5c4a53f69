"""What a kernel asks of global memory, worked out from its index expressions.

Each access is evaluated for a few waves of work-items, in the first iteration of every loop.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygpu.ir.symbolic.sizes import Atom, Axis, Flag, Size, Symbol, fold, hint, leaves
from anygpu.kernels.kernel import Kernel
from anygpu.kernels.section import Access, Binding, Section
from anygpu.kernels.work import Buffer

SECTOR = 32  # bytes; the least that memory delivers
_WAVE, _SAMPLES = 32, 5
_CALLS = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum, "extent": abs}


@dataclass(frozen=True)
class Traffic:
    moved: int  # bytes, if the caches catch whatever a kernel reads twice
    coalescing: float  # the sectors that its waves need, as a share of those that they touch
    iterations: int  # the most for which a work-item repeats an access


def of(kernel: Kernel) -> Traffic:
    asked = Counter[tuple[Buffer, bool]]()
    needed = touched = 0.0
    repeated: dict[int, float] = {}
    for step in kernel.sections:
        waves, longest = _Waves(step, kernel.group), 0.0
        for access in step.accesses:
            repeats, lanes, addresses = waves.run(access)
            times, itemsize = repeats * hint(step.items), access.buffer.dtype.itemsize
            asked[access.buffer, access.written] += round(times * lanes * itemsize)
            # One lane more or less is no fault, nor is a run that starts within a sector.
            least = np.ceil(_distinct(addresses) * lanes * itemsize / SECTOR)
            sectors = np.maximum(_distinct(addresses * itemsize // SECTOR) - 1, least)
            needed, touched = needed + times * least.mean(), touched + times * sectors.mean()
            longest = max(longest, repeats)
        repeated[id(step)] = longest
    iterations = max((sum(repeated[id(x)] for x in chain) for chain in kernel.chains), default=0)
    moved = sum(min(nbytes, hint(buffer.nbytes)) for (buffer, _), nbytes in asked.items())
    # Sorts, scans and a recurrence's weights reach some buffers through pointers of their own.
    others = {*kernel.buffers} - {buffer for buffer, _ in asked}
    moved += sum(hint(buffer.nbytes) for buffer in others)
    return Traffic(moved, float(needed / touched) if touched else 1, round(iterations))


def _distinct(rows: Any) -> Any:
    return 1 + np.count_nonzero(np.diff(np.sort(rows), axis=1), axis=1)


class _Waves:
    def __init__(self, step: Section, group: int) -> None:
        items = max(hint(step.items), 1)
        firsts = np.arange(_SAMPLES) * items // _SAMPLES // _WAVE * _WAVE
        item = np.minimum(firsts[:, None] + np.arange(_WAVE), items - 1)
        self._shape = item.shape
        # For each binding: the axes' values, the loops' iterations, and the lanes by their axis.
        self._known: dict[int, tuple[dict[str, Any], Any, dict[str, int]]] = {
            id(None): ({"item": item, "slot": item % group}, 1, {})
        }

    def run(self, access: Access) -> tuple[float, int, Any]:
        """How often a work-item does it, how many elements it covers, and each one's offset."""
        values, iterations, widths = self._within(access.bindings)
        names = (atom.name for atom in leaves(access.offset) if isinstance(atom, Axis))
        lanes = max((widths.get(name, 1) for name in names), default=1)
        offsets = np.broadcast_to(_value(access.offset, values), self._shape)
        return float(np.mean(iterations)), lanes, offsets

    def _within(self, binding: Binding | None) -> tuple[dict[str, Any], Any, dict[str, int]]:
        if binding is not None and id(binding) not in self._known:
            values, iterations, widths = self._within(binding.outer)
            first = _value(binding.value, values)
            if binding.stop is not None:
                span = _value(binding.stop, values) - first
                iterations = iterations * np.maximum(-(-span // _value(binding.step, values)), 0)
            widths = {**widths, binding.name: binding.lanes}
            self._known[id(binding)] = ({**values, binding.name: first}, iterations, widths)
        return self._known[id(binding)]


def _value(position: Size, values: dict[str, Any]) -> Any:
    """A position that comes from data, or from outside the kernel, counts as 0."""

    def leaf(atom: Atom) -> Any:
        return (
            atom.example
            if isinstance(atom, (Symbol, Flag))
            else values.get(getattr(atom, "name", ""), 0)
        )

    return fold(position, leaf, _CALLS)
