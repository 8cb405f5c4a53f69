"""Places where TensorFlow would wait for ever."""

from __future__ import annotations

import functools
import os
from typing import Any

from tensorflow.python.eager import context
from tensorflow.python.framework import errors_impl, ops

from anygpu.runtime.errors import explain
from anygpu.runtime.forks import forks
from anygpu.runtime.native import ffi, lib
from anygpu.tensorflow.patches.targets import target

_DLPACK_CPU = 1


def dlpack_exports_a_host_copy(module: Any) -> None:
    """TensorFlow would pass off our addresses as CUDA's. In asynchronous mode it would also wait
    for the tensor while it holds the GIL, which planning that tensor needs."""
    export = target(module, "TFE_ToDlpackCapsule")

    def is_ours(tensor: Any) -> bool:
        context.context().executor.wait()
        return isinstance(tensor, ops.EagerTensor) and "GPU:" in tensor.device

    def capsule_of(tensor: Any) -> Any:
        if is_ours(tensor):
            tensor = tensor._copy_nograd(device_name="CPU:0")
            context.context().executor.wait()
        return export(tensor)

    module.TFE_ToDlpackCapsule = capsule_of
    if locate := getattr(module, "TFE_DlpackDevice", None):  # 2.18 has none
        module.TFE_DlpackDevice = lambda x: (_DLPACK_CPU, 0) if is_ours(x) else locate(x)


def _refuse() -> None:
    reason = explain(ffi.NULL, lib.AG_FORKED)
    raise errors_impl.FailedPreconditionError(None, None, f"anygpu: no GPU can be used: {reason}")


def forked_children_refuse_functions(module: Any) -> None:
    """A function runs on TensorFlow's threads, which a forked child lacks. So it would never reach
    the kernel that refuses it."""
    original = target(target(module, "Context"), "call_function")

    @functools.wraps(original)
    def call(self: Any, name: Any, tensor_inputs: Any, *arguments: Any, **named: Any) -> Any:
        on_cpu = "CPU:" in self.device_name or not self.get_visible_devices("GPU")
        if not on_cpu or any("GPU:" in getattr(x, "device", "") for x in tensor_inputs):
            _refuse()
        return original(self, name, tensor_inputs, *arguments, **named)

    _replace_in_children(module.Context, "call_function", call)


def forked_children_refuse_sessions(module: Any) -> None:
    """For the same reason."""
    original = target(target(module, "BaseSession"), "run")

    @functools.wraps(original)
    def run(self: Any, *arguments: Any, **named: Any) -> Any:
        if any(device.device_type == "GPU" for device in self.list_devices()):
            _refuse()
        return original(self, *arguments, **named)

    _replace_in_children(module.BaseSession, "run", run)


def _replace_in_children(owner: Any, name: str, replacement: Any) -> None:
    def after_fork() -> None:
        if forks.is_child():
            setattr(owner, name, replacement)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
