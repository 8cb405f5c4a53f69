"""Element types. They are NumPy's; 16-bit floats are storage only and compute in float32."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)  # no node has these two types; see `library.complex`
COMPLEX128: DType = np.dtype(np.complex128)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
ALL = FLOATS | INTEGERS | {BOOL}
# Asked now, because `finfo` warns on TensorFlow's threads, which flush denormals.
LARGEST = {dtype: float(ml_dtypes.finfo(dtype).max) for dtype in FLOATS}


def computed_in(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values that nothing is below and above."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
