"""Registering the cluster op, and a kernel for every numeric op, with or without a lowering.

Without a kernel, TensorFlow would move an op to the CPU unseen, or fail where it takes a variable.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensorflow.core.framework import kernel_def_pb2

from anygpu.runtime.native import ffi, lib
from anygpu.tensorflow.api import internals, references
from anygpu.tensorflow.api.capi import api, call, register_kernel
from anygpu.tensorflow.api.nodes import INT32, NUMERIC_TYPES, VARIANT
from anygpu.tensorflow.control import executor_lists
from anygpu.tensorflow.loading import cuda_kernels, xla_kernels
from anygpu.tensorflow.lowerings.registry import DEVICE_ONLY, LOWERINGS
from anygpu.tensorflow.subgraphs import placement
from anygpu.tensorflow.subgraphs.placement import CLUSTER_OP, READ_OP

_CLUSTER_DEFINITION = {
    "Input": [
        "variables: Nvariables * resource",
        "references: Ref(Treferences)",
        "host: Thost",
        "tensors: Ttensors",
    ],
    "Output": ["host_results: Thost_results", "results: Tresults"],
    "Attr": [
        "graph: string",
        "Nvariables: int >= 0",
        "Treferences: list(type) >= 0 = []",
        *(f"T{name}: list(type) >= 0" for name in ("host", "tensors", "host_results", "results")),
    ],
}


def _hidden(op: str) -> bool:
    return not placement.PORTABLE_GPU_KERNELS.fullmatch(op)


def prepare() -> list[Any]:
    """Hide the kernels that need CUDA or XLA, and return the definitions of ours."""
    kernels = internals.registered_kernels()
    on_cpu: dict[str, list[Any]] = defaultdict(list)
    native: dict[str, list[Any]] = defaultdict(list)
    for kernel in (x for x in kernels if not x.label):  # the others serve only nodes that ask
        if kernel.device_type == "CPU":
            on_cpu[kernel.op].append(kernel)
        elif kernel.device_type == "DEFAULT" or (
            kernel.device_type == "GPU" and not _hidden(kernel.op)
        ):
            native[kernel.op].append(kernel)
    on_cpu.update(
        {op: [_definition(op, {}, [])] for op in filter(DEVICE_ONLY.fullmatch, LOWERINGS)}
    )
    ours = [_definition(CLUSTER_OP, {}, ["variables", "host", "host_results"])]
    for op, defined in on_cpu.items():
        definition = internals.op_definition(op)
        if definition is not None and placement.can_take(definition):
            ours += _definitions(
                definition, defined, [] if op in placement.REPLACED else native[op]
            )
    if internals.is_cuda_build() or cuda_kernels.can_hide():
        cuda_kernels.hide(len(kernels), _hidden)
    else:
        xla_kernels.refuse(kernels)
    return ours


def _types_of(kernels: Iterable[Any], attribute: str) -> set[int]:
    found: set[int] = set()
    for kernel in kernels:
        listed = [c.allowed_values.list.type for c in kernel.constraint if c.name == attribute]
        found.update(listed[0] if listed else NUMERIC_TYPES)
    return found & NUMERIC_TYPES


def _definitions(definition: Any, on_cpu: list[Any], native: list[Any]) -> list[Any]:
    """The numeric types that the CPU has, less those for which TensorFlow's own kernel serves."""
    arguments = [*definition.input_arg, *definition.output_arg]
    names = {arg.type_attr or arg.type_list_attr for arg in arguments} - {""}
    names |= {c.name for kernel in on_cpu for c in kernel.constraint if c.name == "dtype"}
    types = {name: _types_of(on_cpu, name) for name in sorted(names)}
    op, found = definition.name, []
    if references.UPDATES.fullmatch(op):  # TensorFlow keeps int32 variables on the CPU
        types["T"] -= {INT32}
    elif native:
        main = next((name for name in ("dtype", "T", "Tidx") if name in types), None)
        if main is None or not _types_of(native, main) <= {INT32}:
            return []
        if op != "Fill":  # TensorFlow's takes only int32 sizes
            types[main] -= _types_of(native, main)
        else:
            found.append(
                _definition(
                    op, {"T": {INT32}, "index_type": types["index_type"] - {INT32}}, ["dims"]
                )
            )
            types[main] -= {INT32}
    if op in placement.HOST_INT32:
        found.append(_definition(op, {**types, "T": {INT32}}, [arg.name for arg in arguments]))
        types["T"] -= {INT32}
    if all(types.values()):
        found.append(_definition(op, types, placement.host_inputs(definition)))
    return found


def _definition(op: str, types: Mapping[str, Collection[int]], on_host: Iterable[str]) -> Any:
    kernel = kernel_def_pb2.KernelDef(op=op, device_type="GPU", host_memory_arg=on_host, priority=2)
    for name, allowed in types.items():
        kernel.constraint.add(name=name).allowed_values.list.type.extend(sorted(allowed))
    return kernel


def _define(op: str, parts: Mapping[str, Iterable[str]]) -> None:
    builder = api.TF_NewOpDefinitionBuilder(op.encode())
    for part, specifications in parts.items():
        for specification in specifications:
            getattr(api, f"TF_OpDefinitionBuilderAdd{part}")(builder, specification.encode())
    api.TF_OpDefinitionBuilderSetIsStateful(builder, True)
    unknown = ffi.cast("void *", api.TF_ShapeInferenceContextSetUnknownShape)
    api.TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, unknown)
    call(api.TF_RegisterOpDefinition, builder)


def _register_copies() -> None:
    """`_EagerConst` is how TensorFlow puts a Python value on a device. int32 stays on the host."""
    types = {"T": NUMERIC_TYPES - {INT32}}
    upload = _definition("_EagerConst", types, ["input"])
    register_kernel(upload, ffi.NULL, lib.ag_kernel_upload, ffi.NULL)
    _define(READ_OP, {"Input": ["tensor: T"], "Output": ["words: int32"], "Attr": ["T: type"]})
    download = _definition(READ_OP, types, ["words"])
    register_kernel(download, ffi.NULL, lib.ag_kernel_download, ffi.NULL)


def register(kernels: Iterable[Any]) -> None:
    _define(CLUSTER_OP, _CLUSTER_DEFINITION)
    _register_copies()
    for kernel in kernels:
        if kernel.op == references.ASSIGN:
            register_kernel(kernel, lib.ag_assign_create, lib.ag_assign_compute, ffi.NULL)
            continue
        is_update = references.UPDATES.fullmatch(kernel.op)
        compute = lib.ag_kernel_update if is_update else lib.ag_kernel_compute
        register_kernel(kernel, lib.ag_kernel_create, compute, lib.ag_kernel_delete)
    assign = _definition("AssignVariableOp", {"dtype": NUMERIC_TYPES - {INT32}}, ["resource"])
    register_kernel(assign, lib.ag_assign_create, lib.ag_assign_resource_compute, ffi.NULL)
    register_kernel(
        _definition("SyncDevice", {}, []), ffi.NULL, lib.ag_kernel_synchronize, ffi.NULL
    )
    add, zero = (_definition(op, {"T": {VARIANT}}, []) for op in ("AddN", "ZerosLike"))
    add.label = zero.label = executor_lists.LABEL
    register_kernel(add, lib.ag_kernel_create, lib.ag_kernel_add_lists, lib.ag_kernel_delete)
    register_kernel(zero, ffi.NULL, lib.ag_kernel_zero_list, ffi.NULL)
