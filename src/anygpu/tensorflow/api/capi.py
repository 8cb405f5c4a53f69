"""TensorFlow's C API, as far as Python calls it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorflow.core.grappler.costs.op_performance_data_pb2 import OpInfo

from anygpu.runtime.errors import DeviceError
from anygpu.runtime.native import ffi
from anygpu.tensorflow.api.status import Code, StatusError

ffi.cdef("""
void *TF_NewStatus(void);
void TF_DeleteStatus(void *);
void TF_SetStatus(void *, int, const char *);
int TF_GetCode(void *);
const char *TF_Message(void *);

void *TF_NewKernelBuilder(const char *, const char *, void *, void *, void *);
void TF_RegisterKernelBuilderWithKernelDef(const char *, const char *, void *, void *);
void TF_OpKernelConstruction_Failure(void *, void *);
void *TF_NewOpDefinitionBuilder(const char *);
void TF_OpDefinitionBuilderAddAttr(void *, const char *);
void TF_OpDefinitionBuilderAddInput(void *, const char *);
void TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_OpDefinitionBuilderSetIsStateful(void *, bool);
void TF_OpDefinitionBuilderSetShapeInferenceFunction(void *, void *);
void TF_ShapeInferenceContextSetUnknownShape(void *, void *);
void TF_RegisterOpDefinition(void *, void *);

void *TF_AllocateOutput(void *, int, int, const int64_t *, int, size_t, void *);
void *TF_AllocateTensor(int, const int64_t *, int, size_t);
void TF_DeleteTensor(void *);
int TF_TensorType(void *);
int TF_NumDims(void *);
int64_t TF_Dim(void *, int);
size_t TF_TensorByteSize(void *);
void *TF_TensorData(void *);

void TF_GetNodesToPreserveListSize(const void *, int *, size_t *, void *);
void TF_GetNodesToPreserveList(const void *, char **, size_t *, int, void *, size_t, void *);
void TF_GetFetchNodesListSize(const void *, int *, size_t *, void *);
void TF_GetFetchNodesList(const void *, char **, size_t *, int, void *, size_t, void *);

typedef struct { const char *data; size_t length; void *deallocator; } TF_Buffer;
TF_Buffer *TF_NewBuffer(void);
void TF_DeleteBuffer(TF_Buffer *);
void *TF_NewGraphProperties(const void *);
void TF_DeleteGraphProperties(void *);
void TF_InferStatically(void *, bool, bool, bool, bool, void *);
void TF_GetOutputPropertiesListSize(void *, const char *, int *, void *);
void TF_GetOutputPropertiesList(void *, const char *, TF_Buffer **, int, void *);

void *TFE_NewContextOptions(void);
void TFE_ContextOptionsSetConfig(void *, const char *, size_t, void *);
void TFE_DeleteContextOptions(void *);
void *TFE_NewContext(void *, void *);
void TFE_ContextAddFunctionDef(void *, const char *, size_t, void *);
void TFE_ContextRemoveFunction(void *, const char *, void *);
void *TFE_NewOp(void *, const char *, void *);
void TFE_DeleteOp(void *);
void TFE_OpSetAttrValueProto(void *, const char *, const char *, size_t, void *);
void TFE_OpAddInput(void *, void *, void *);
void TFE_Execute(void *, void **, int *, void *);
void *TFE_NewTensorHandle(void *, void *);
void *TFE_TensorHandleResolve(void *, void *);
void TFE_DeleteTensorHandle(void *);
""")

# Already loaded. A lookup in it also searches the framework library, which it links.
_LIBRARY = {"win32": "_pywrap_tensorflow_common.dll", "darwin": "libtensorflow_cc.2.dylib"}.get(
    sys.platform, "libtensorflow_cc.so.2"
)
LOGGING_LIBRARY = "libtensorflow_framework.so.2" if sys.platform == "linux" else _LIBRARY
_loaded = ctypes.CDLL(_LIBRARY, getattr(os, "RTLD_NOLOAD", 0))
api: Any = ffi.dlopen(ffi.cast("void *", _loaded._handle))


def function_address(name: str) -> int:
    function = getattr(_loaded, name, None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


def call(function: Any, *arguments: Any) -> Any:
    """Call a function whose last parameter is a status."""
    status = api.TF_NewStatus()
    try:
        result = function(*arguments, status)
        if code := api.TF_GetCode(status):
            raise StatusError(code, ffi.string(api.TF_Message(status)).decode(errors="replace"))
        return result
    finally:
        api.TF_DeleteStatus(status)


def register_kernel(kernel: Any, *functions: Any) -> None:
    """Takes a `KernelDef`, then the functions that create, compute and delete."""
    name = kernel.op.encode()
    builder = api.TF_NewKernelBuilder(name, b"GPU", *(ffi.cast("void *", f) for f in functions))
    # This takes a C string. That works because a definition like ours has no zero byte.
    encoded = kernel.SerializeToString()
    call(api.TF_RegisterKernelBuilderWithKernelDef, encoded, b"Anygpu" + name, builder)


@contextmanager
def reporting_to(status: Any) -> Iterator[None]:
    """An exception must not reach C: it becomes the status."""
    try:
        yield
    except KeyboardInterrupt:  # for `interrupts.escaped`
        raise
    except BaseException as error:
        if isinstance(error, StatusError):
            code, message = error.code, str(error)
        elif isinstance(error, DeviceError):
            code = Code.RESOURCE_EXHAUSTED if error.is_exhaustion else Code.INTERNAL
            message = f"anygpu: {error}"
        else:
            code = Code.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else Code.INTERNAL
            message = f"anygpu: {error!r}"
        api.TF_SetStatus(status, code, message.encode(errors="replace"))


def node_names(item: Any, which: str) -> set[str]:
    """A graph's "FetchNodes" or "NodesToPreserve"."""
    count, size = ffi.new("int *"), ffi.new("size_t *")
    call(getattr(api, f"TF_Get{which}ListSize"), item, count, size)
    names, lengths = ffi.new("char *[]", count[0]), ffi.new("size_t[]", count[0])
    storage = ffi.new("char[]", size[0] + 1)
    call(getattr(api, f"TF_Get{which}List"), item, names, lengths, count[0], storage, size[0])
    found = (ffi.unpack(name, length).decode() for name, length in zip(names, lengths, strict=True))
    return {name.lstrip("^").partition(":")[0] for name in found}


class InferredShapes:
    """Of a graph's tensors. They are inferred when they are first asked for."""

    def __init__(self, item: Any) -> None:
        self._item = item

    @functools.cached_property
    def _properties(self) -> Any:
        properties = ffi.gc(api.TF_NewGraphProperties(self._item), api.TF_DeleteGraphProperties)
        try:
            call(api.TF_InferStatically, properties, True, False, False, False)
        except StatusError:
            return None
        return properties

    def __call__(self, name: str) -> list[list[int]]:
        """Those of a node's outputs, as far as their ranks are known."""
        if (properties := self._properties) is None:
            return []
        count = ffi.new("int *")
        call(api.TF_GetOutputPropertiesListSize, properties, name.encode(), count)
        buffers = [ffi.gc(api.TF_NewBuffer(), api.TF_DeleteBuffer) for _ in range(count[0])]
        call(api.TF_GetOutputPropertiesList, properties, name.encode(), buffers, len(buffers))
        encoded = (ffi.unpack(x.data, x.length) if x.length else b"" for x in buffers)
        shapes = (OpInfo.TensorProperties.FromString(x).shape for x in encoded)
        return [[dim.size for dim in shape.dim] for shape in shapes]
