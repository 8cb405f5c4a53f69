"""Single ops on lists of tensors, whose programs are put together from fixed kernels.

A script's list often grows by one at each call, and compiling for each length would take far longer
than the op. Arguments that are empty or wrong are left to the op's lowering.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.caching import LruCache
from anygpu.compiler.program import Program
from anygpu.ir.dtypes import FLOAT32, FLOAT64, DType
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.kernel import Kernel
from anygpu.kernels.schedules import lists
from anygpu.kernels.schedules.lists import AT_ONCE, MOST_ELEMENTS, Template
from anygpu.kernels.work import Buffer
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError
from anygpu.runtime.execution.binding import Executable, Sizes, Slot
from anygpu.runtime.native import lib
from anygpu.tensorflow.api.nodes import HELD_TYPES, Operation
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.plans import Binding, Output, Plan

_Shape = tuple[int, ...]


class _Cut(NamedTuple):
    """A tensor as bands along an axis, each of which is one tensor of the list."""

    whole: _Shape
    axis: int
    lengths: Sequence[int]
    pieces: Sequence[_Shape]


def _without(shape: _Shape, axis: int) -> _Shape:
    return shape[:axis] + shape[axis + 1 :]


def _with(shape: _Shape, axis: int, length: int) -> _Shape:
    return (*shape[:axis], length, *shape[axis:])


def _axis(given: int | Argument, rank: int) -> int | None:
    if isinstance(given, Argument):
        if given.shape:
            return None
        given = int(given.host_values())
    return given % rank if -rank <= given < rank else None


def _pack(operation: Operation, arguments: Sequence[Argument]) -> _Cut | None:
    shapes = [x.shape for x in arguments]
    axis = _axis(operation.attributes["axis"], len(shapes[0]) + 1)
    if axis is None or len(set(shapes)) > 1:
        return None
    return _Cut(_with(shapes[0], axis, len(shapes)), axis, [1] * len(shapes), shapes)


def _unpack(operation: Operation, arguments: Sequence[Argument]) -> _Cut | None:
    whole, count = arguments[0].shape, operation.attributes["num"]
    axis = _axis(operation.attributes["axis"], len(whole))
    if axis is None or whole[axis] != count:
        return None
    return _Cut(whole, axis, [1] * count, [_without(whole, axis)] * count)


def _concat(_: Operation, arguments: Sequence[Argument]) -> _Cut | None:
    shapes = [x.shape for x in arguments[:-1]]
    axis = _axis(arguments[-1], len(shapes[0]))
    if axis is None or len({(len(x), _without(x, axis)) for x in shapes}) > 1:
        return None
    lengths = [x[axis] for x in shapes]
    return _Cut(_with(_without(shapes[0], axis), axis, sum(lengths)), axis, lengths, shapes)


def _split(operation: Operation, arguments: Sequence[Argument]) -> _Cut | None:
    whole, count = arguments[1].shape, operation.attributes["num_split"]
    axis = _axis(arguments[0], len(whole))
    return None if axis is None else _in_lengths(whole, axis, [whole[axis] // count] * count)


def _split_v(operation: Operation, arguments: Sequence[Argument]) -> _Cut | None:
    x, given, along = arguments
    axis = _axis(along, len(x.shape))
    if axis is None or given.shape != (operation.attributes["num_split"],):
        return None
    lengths = given.host_values().tolist()
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[axis] - sum(lengths) - 1
    return _in_lengths(x.shape, axis, lengths)


def _in_lengths(whole: _Shape, axis: int, lengths: Sequence[int]) -> _Cut | None:
    if min(lengths) < 0 or sum(lengths) != whole[axis]:
        return None
    return _Cut(whole, axis, lengths, [_with(_without(whole, axis), axis, n) for n in lengths])


_JOINS = {"Pack": _pack, "ConcatV2": _concat}
_CUTS: dict[str, Callable[[Operation, Sequence[Argument]], _Cut | None]] = {
    **_JOINS,
    "Unpack": _unpack,
    "Split": _split,
    "SplitV": _split_v,
}


class _Composed(NamedTuple):
    launches: Sequence[Kernel]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    shapes: Sequence[_Shape]  # of the outputs


class ListPlanner:
    def __init__(self) -> None:
        self._templates = LruCache[object, Template](64)

    def plan(
        self, device: Device, operation: Operation, arguments: Sequence[Argument]
    ) -> Plan | None:
        """None for another op, or for arguments that its lowering must see to."""
        if operation.op != "AddN" and operation.op not in _CUTS:
            return None
        tensors = {k: x for k, x in enumerate(arguments) if x.kind == lib.AG_ON_DEVICE}
        dtype = HELD_TYPES[operation.output_types[0]] if operation.output_types else None
        if (
            dtype is None
            or dtype.kind == "c"
            or not 0 < sum(math.prod(x.shape) for x in tensors.values()) < MOST_ELEMENTS
        ):
            return None
        if operation.op == "AddN":
            composed = self._sum(device, [x.shape for x in arguments], dtype)
        elif cut := _CUTS[operation.op](operation, arguments):
            composed = self._copies(device, cut, dtype, operation.op in _JOINS)
        else:
            return None
        return composed and _planned(device, composed, list(tensors), len(arguments) + 1, dtype)

    def _sum(self, device: Device, shapes: Sequence[_Shape], dtype: DType) -> _Composed | None:
        if dtype not in (FLOAT32, FLOAT64) or len(set(shapes)) > 1:
            return None
        template = self._templates.get((device, dtype), lambda: lists.sums(dtype, device.profile))
        count, launches = math.prod(shapes[0]), []
        inputs = [Buffer(dtype, count) for _ in shapes]
        total = inputs[0]
        for first in range(1, max(len(inputs), 2), AT_ONCE - 1):
            terms, total = [total, *inputs[first : first + AT_ONCE - 1]], Buffer(dtype, count)
            launches.append(template.launch([total, *_filled(terms)], [count, len(terms)]))
        return _Composed(launches, inputs, [total], shapes[:1])

    def _copies(self, device: Device, cut: _Cut, dtype: DType, joins: bool) -> _Composed:
        bits = np.dtype(f"u{dtype.itemsize}")
        template = self._templates.get(
            (device, bits, joins), lambda: lists.copies(bits, device.profile, joins)
        )
        rows, inner = math.prod(cut.whole[: cut.axis]), math.prod(cut.whole[cut.axis + 1 :])
        widths = [length * inner for length in cut.lengths]
        *starts, columns = itertools.accumulate(widths, initial=0)
        whole, pieces = Buffer(bits, rows * columns), [Buffer(bits, rows * x) for x in widths]
        bands, launches = [k for k, width in enumerate(widths) if width], []
        for first in range(0, len(bands), AT_ONCE):
            chosen = bands[first : first + AT_ONCE]
            places = [n for k in chosen for n in (starts[k], widths[k])]
            places += [0] * (2 * AT_ONCE - len(places))
            buffers = [whole, *_filled([pieces[k] for k in chosen])]
            launches.append(template.launch(buffers, [rows, columns, *places]))
        if joins:
            return _Composed(launches, pieces, [whole], [cut.whole])
        return _Composed(launches, [whole], pieces, cut.pieces)


def _filled(buffers: list[Buffer]) -> list[Buffer]:
    """The kernel does not touch the rest, but each argument needs a buffer."""
    return buffers + buffers[-1:] * (AT_ONCE - len(buffers))


def _planned(
    device: Device, composed: _Composed, positions: Sequence[int], first_result: int, dtype: DType
) -> Plan | None:
    launches, inputs, outputs, shapes = composed
    program = Program(tuple(launches), tuple(inputs), tuple(outputs), {})
    first_block, sizes = first_result + len(outputs), Sizes([])
    slots = [list(map(Slot, x)) for x in (positions, range(first_result, first_block))]
    try:
        executable = Executable(program, Scope(), device, *slots)
    except BuildError:  # the lowering has plainer schedules
        return None
    blocks, commands = executable.bind(sizes, first_block)
    results = [Output(math.prod(shape) * dtype.itemsize, shape) for shape in shapes]
    return Plan(
        Binding(executable, tuple, sizes), [], blocks, results, 0, lib.AG_NO_RECORD, commands
    )
