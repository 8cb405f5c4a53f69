"""Private names of TensorFlow that anygpu reads. Those that it replaces are in `patches`."""

from __future__ import annotations

from typing import Any

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import (
    config,
    dtypes,
    errors_impl,
    kernels,
    load_library,
    op_def_registry,
    tensor_util,
)
from tensorflow.python.platform import build_info

from anygpu.ir.dtypes import Array


def op_definition(name: str) -> Any:
    return op_def_registry.get(name)


def tensor_to_array(proto: Any) -> Array:
    array: Array = tensor_util.MakeNdarray(proto)
    return array


def op_error(code: int, message: str) -> Exception:
    error: Exception = errors_impl.exception_type_from_error_code(code)(None, None, message)
    return error


def numpy_type(tf_type: int) -> Any:
    return dtypes.as_dtype(tf_type).as_numpy_dtype


def memory_of(device: int) -> tuple[int, int] | None:
    """The allocator's bytes now and at its peak. Asking must not start eager execution."""
    own = context.context()
    if not own._initialized or device >= len(own.list_logical_devices("GPU")):
        return None
    stats = own.get_memory_info(f"GPU:{device}")
    return stats["current"], stats["peak"]


def logs_placement() -> bool:
    return bool(context.context().log_device_placement)


def registered_kernels() -> Any:
    return kernels.get_all_registered_kernels().kernel


def load_device_library(path: str) -> None:
    load_library.load_pluggable_device_library(path)


def set_defaults() -> None:
    """The shim forces most of these too, but TensorFlow would then warn about every graph."""
    # Folding would compute on the CPU unseen, and keep masks as large as the scores of attention.
    passes = ("layout_optimizer", "remapping", "constant_folding")
    config.set_optimizer_experimental_options(dict.fromkeys(passes, False))
    if getattr(context.context(), "_config", True) is None:
        context.context()._config = config_pb2.ConfigProto(
            graph_options={"rewrite_options": {"memory_optimization": "NO_MEM_OPT"}},
        )


def is_rocm_build() -> bool:
    return bool(build_info.build_info.get("is_rocm_build"))


def is_cuda_build() -> bool:
    return bool(build_info.build_info.get("is_cuda_build"))
