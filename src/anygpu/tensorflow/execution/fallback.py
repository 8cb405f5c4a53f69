"""Running a subgraph on TensorFlow's CPU kernels, with copies both ways. It is always counted."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from anygpu.messages import say
from anygpu.runtime.counters import counters
from anygpu.runtime.device import Device
from anygpu.runtime.native import ffi, lib
from anygpu.runtime.timeline import FALLBACK, timeline
from anygpu.settings import Log, settings
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.capi import api, call
from anygpu.tensorflow.api.nodes import Operation
from anygpu.tensorflow.api.status import Code, StatusError
from anygpu.tensorflow.execution import cpu
from anygpu.tensorflow.execution.arguments import Argument
from anygpu.tensorflow.execution.lowered import Refusal
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY
from anygpu.tensorflow.subgraphs import placement
from anygpu.tensorflow.subgraphs.subgraph import Subgraph

# An allowed fallback within these bounds, such as an initializer's, is only counted.
_CHEAP_RUNS, _CHEAP_BYTES = 32, 4 << 20


def run(
    subgraph: Subgraph,
    kernels: cpu.Kernels,
    refusal: Refusal | None,
    device: Device,
    ordinal: int,
    arguments: Sequence[Argument],
    context: Any,
) -> None:
    """`refusal` is None for the int32 work that belongs on the host."""
    inputs, start = inputs_on_cpu(arguments, device), time.time_ns()

    def execute(operation: Operation, operands: list[Any]) -> list[Any]:
        if refusal and DEVICE_ONLY.fullmatch(operation.op):
            raise StatusError(
                Code.INVALID_ARGUMENT,
                f"{refusal.op} on {device.info.name}: {refusal.reason}",
            )
        return kernels.run(operation, operands)

    # The CPU runs first, even when strict: for bad input, its error is the one that users need.
    results = [cpu.tensor_of(x) for x in subgraph.run(inputs, execute)]
    if refusal:
        _count(refusal, subgraph, device, arguments, start)
    updated = [
        (argument, cpu.tensor_of(cpu.read_variable(argument.tf_type, handle)))
        for argument, handle in zip(arguments, inputs, strict=True)
        if argument.kind == lib.AG_VARIABLE
    ]
    if any(_shape(tensor) != argument.shape for argument, tensor in updated):
        raise StatusError(Code.INVALID_ARGUMENT, "a value does not have its variable's shape")
    for number, tensor in enumerate(results):
        shape, nbytes = _shape(tensor), api.TF_TensorByteSize(tensor)
        output = call(
            api.TF_AllocateOutput,
            context,
            number,
            api.TF_TensorType(tensor),
            shape,
            len(shape),
            nbytes,
        )
        address = api.TF_TensorData(output)
        api.TF_DeleteTensor(output)
        if number >= subgraph.host_results:
            _upload(device, target := int(ffi.cast("uintptr_t", address)), tensor)
            lib.ag_note_written(ordinal, target, nbytes)
        elif nbytes:
            ffi.memmove(address, api.TF_TensorData(tensor), nbytes)
    for argument, tensor in updated:
        _upload(device, argument.address, tensor)


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor)))


def inputs_on_cpu(arguments: Sequence[Argument], device: Device) -> list[Any]:
    inputs: list[Any] = []
    for number, argument in enumerate(arguments):
        is_repeat = argument.same_as != number
        inputs.append(inputs[argument.same_as] if is_repeat else _fetch(argument, device))
    return inputs


def _fetch(argument: Argument, device: Device) -> Any:
    tensor = cpu.new_tensor(argument.tf_type, argument.shape, argument.nbytes)
    target = api.TF_TensorData(tensor)
    if not argument.on_host:
        device.check(lib.ag_read(target, argument.address, argument.nbytes), "a copy to the host")
    elif argument.nbytes:
        ffi.memmove(target, ffi.cast("void *", argument.address), argument.nbytes)
    handle = cpu.handle_of(tensor)
    return (
        cpu.new_variable(argument.tf_type, handle) if argument.kind == lib.AG_VARIABLE else handle
    )


def _upload(device: Device, address: int, tensor: Any) -> None:
    error = lib.ag_write(address, api.TF_TensorData(tensor), api.TF_TensorByteSize(tensor))
    device.check(error, "a copy to the device")


def _count(
    refusal: Refusal, subgraph: Subgraph, device: Device, arguments: Sequence[Argument], start: int
) -> None:
    op, reason = refusal.op, refusal.reason
    if subgraph.is_cluster:
        reason += f"; the {len(subgraph.operations)} ops of its cluster go with it"
    is_allowed = not subgraph.is_cluster and bool(placement.ALLOWED_FALLBACKS.fullmatch(op))
    if settings().strict and not is_allowed:
        raise StatusError(
            Code.UNIMPLEMENTED,
            f"ANYGPU_STRICT is set, and {op} would fall back from {device.info.name} to the CPU: "
            f"{reason}. The inputs are {', '.join(map(str, arguments))}. Unset ANYGPU_STRICT, or "
            "put the op under tf.device('/CPU:0').",
        )
    timeline.note(FALLBACK, op, reason, start)
    is_small = sum(x.nbytes for x in arguments) <= _CHEAP_BYTES
    with counters.lock:
        counters.fallbacks[op, reason] += 1
        is_cheap = is_allowed and is_small and counters.fallbacks[op, reason] <= _CHEAP_RUNS
        if warns := not is_cheap and op not in counters.warned:
            counters.warned.add(op)
    if warns:
        step = ". `anygpu run SCRIPT` shows what that costs" * (not settings().report_dir)
        say(f"{op} falls back to the CPU: {reason}{step}")
    if internals.logs_placement():  # TensorFlow's own line names the GPU, where our kernel is
        say(f"Executing op {op} in device /device:CPU:0, as a fallback: {reason}", Log.SILENT)


def summarize() -> None:
    runs: dict[str, int] = {}
    for (op, _), count in counters.fallbacks.most_common():
        runs[op] = runs.get(op, 0) + count
    if runs:
        say(f"ran on the CPU: {', '.join(f'{op} x{count}' for op, count in runs.items())}")
