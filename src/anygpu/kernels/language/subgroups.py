"""What the work-items of a subgroup do together. Use it under `Builder.when_available`.

Which work-items form a subgroup is the driver's choice.
"""

from __future__ import annotations

from typing import Literal

from anygpu.kernels.language.types import UINT
from anygpu.kernels.language.values import Call, Operand, Value, require, typed


def lane() -> Value:
    return Call(UINT, "get_sub_group_local_id")


def number() -> Value:
    return Call(UINT, "get_sub_group_id")


def count() -> Value:
    return Call(UINT, "get_num_sub_groups")


def reduce(function: Literal["add", "min", "max"], value: Value) -> Value:
    require(value.type.width == 1 and value.type.itemsize >= 4, "a subgroup's reduction", value)
    return Call(value.type, f"sub_group_reduce_{function}", (value,))


def shuffle(value: Value, source: Operand) -> Value:
    """The value that the lane `source` has. It needs the feature "shuffles"."""
    require(value.type.width == 1 and value.type.itemsize >= 4, "a shuffle", value)
    return Call(value.type, "SHUFFLE", (value, typed(source, UINT, "a lane")))
