"""Elements that are computed in float32, but whose values are exactly those of a 16-bit float."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from anygpu.ir.dtypes import FLOAT32, HALVES, UINT16, DType
from anygpu.kernels.work import Apply, Bitcast, Cast, Constant, Element, Load


def common_half(*elements: Element) -> DType | None:
    """The 16-bit type that holds all of these without rounding."""
    fitting = (x for x in sorted(HALVES, key=str) if all(bits_of(y, x) for y in elements))
    return next(fitting, None)


def bits_of(element: Element, dtype: DType) -> Element | None:
    """The element's bits in that type, by way of no float32 where it only moves. None if it may
    need rounding."""
    match element:
        case Load() if element.dtype == dtype:
            return replace(element, dtype=UINT16)
        case Cast() if element.dtype == FLOAT32 and element.operands[0].dtype == dtype:
            return bits_of(element.operands[0], dtype)
        case Constant() if element.dtype in (FLOAT32, dtype):
            with np.errstate(over="ignore"):
                rounded = np.array(element.number, dtype)
            if float(rounded) == element.number:
                return Constant(UINT16, number=int(rounded.view(UINT16)))
        case Apply(function="select"):
            condition, *choices = element.operands
            first, second = (bits_of(x, dtype) for x in choices)
            if first and second:
                return Apply(UINT16, (condition, first, second), function="select")
    return Bitcast(UINT16, (element,)) if element.dtype == dtype else None
