"""Where TensorFlow's kernels cannot be hidden, outrank those of the ops that only XLA implements.

They are registered for any device of type GPU, and crash on one for which XLA has no compiler.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from tensorflow.core.framework import kernel_def_pb2

from anygpu.runtime.native import ffi
from anygpu.tensorflow.api import capi
from anygpu.tensorflow.api.capi import api
from anygpu.tensorflow.api.status import Code


def refuse(kernels: Iterable[Any]) -> None:
    """`kernels` are TensorFlow's own. Ours have a higher priority still, and keep their ops."""
    for op in sorted({x.op for x in kernels if x.device_type == "GPU" and x.op.startswith("Xla")}):
        create = _failing(op)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(create))  # TensorFlow keeps only its address
        kernel = kernel_def_pb2.KernelDef(op=op, device_type="GPU", priority=1)
        capi.register_kernel(kernel, create, ffi.NULL, ffi.NULL)


def _failing(op: str) -> Any:
    message = (
        f"anygpu: only XLA implements {op}, and XLA has no compiler for this device; "
        'run it inside `with tf.device("/CPU:0")`'
    ).encode()

    def create(construction: Any) -> Any:
        status = api.TF_NewStatus()
        api.TF_SetStatus(status, Code.UNIMPLEMENTED, message)
        api.TF_OpKernelConstruction_Failure(construction, status)
        api.TF_DeleteStatus(status)
        return ffi.NULL

    return ffi.callback("void *(void *)", create)
