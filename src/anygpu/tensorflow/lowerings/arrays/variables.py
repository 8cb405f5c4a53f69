"""Reading and updating resource variables."""

from __future__ import annotations

from anygpu.ir.dtypes import DType
from anygpu.ir.library.complex import unpacked
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.arrays.gathers import checked_gather, gather_nd
from anygpu.tensorflow.lowerings.arrays.shapes import shape_of
from anygpu.tensorflow.lowerings.registry import Variable, lowers, require


@lowers("ReadVariableOp")
def read(variable: Variable, *, dtype: DType) -> Value:
    require(variable.value.dtype == dtype, f"cannot read a variable of {variable.value} as {dtype}")
    return variable.value


@lowers("VariableShape")
def variable_shape(variable: Variable, *, out_type: DType) -> Value:
    like = unpacked(variable.value).real if variable.is_complex else variable.value
    return shape_of(like, out_type=out_type)


@lowers("ResourceGather")
def resource_gather(variable: Variable, indices: Value, *, dtype: DType, batch_dims: int) -> Value:
    require(batch_dims >= 0, "batch_dims must not be negative")
    return checked_gather(read(variable, dtype=dtype), indices, batch_dims, batch_dims)


@lowers("ResourceGatherNd")
def resource_gather_nd(variable: Variable, indices: Value, *, dtype: DType) -> Value:
    return gather_nd(read(variable, dtype=dtype), indices)


@lowers("AssignVariableOp")
def assign(variable: Variable, value: Value) -> None:
    variable.assign(value)


@lowers("AssignAddVariableOp")
def assign_add(variable: Variable, value: Value) -> None:
    require_one_shape(variable.value, value)
    variable.assign(variable.value + value)


@lowers("AssignSubVariableOp")
def assign_sub(variable: Variable, value: Value) -> None:
    require_one_shape(variable.value, value)
    variable.assign(variable.value - value)
