"""Data formats. Ops on images compute with the channels last, and transpose around that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from anygpu.ir.compose import literal
from anygpu.ir.dtypes import INT64
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.registry import Attributes, lowers, require

_T = TypeVar("_T")


def has_plain_format(attributes: Attributes) -> bool:
    return bool(attributes["data_format"] != "NCHW_VECT_C")


def reordered(per_axis: Sequence[_T], data_format: str) -> list[_T]:
    """One item for each axis, with that of the channels moved to the end."""
    if data_format.startswith("NC"):
        return [*per_axis[:1], *per_axis[2:], *per_axis[1:2]]
    return list(per_axis)


def channels_last(x: Value, data_format: str) -> Value:
    return x.transpose(reordered(range(x.rank), data_format))


def in_format(x: Value, data_format: str) -> Value:
    """The inverse of `channels_last`."""
    order = reordered(range(x.rank), data_format)
    return x.transpose([order.index(axis) for axis in range(x.rank)])


def _require_formats(source: str, target: str) -> None:
    is_order = sorted(source) == sorted(target) and len(set(source)) == len(source)
    require(is_order and len(source) in (4, 5), f"{target} is not an order of {source}")


@lowers("DataFormatDimMap")
def axis_in_format(axes: Value, *, src_format: str, dst_format: str) -> Value:
    _require_formats(src_format, dst_format)
    rank, table = len(src_format), literal(list(map(dst_format.index, src_format)), axes.dtype)
    return table.take(apply("remainder", axes + rank, rank), 0)


@lowers("DataFormatVecPermute")
def sizes_in_format(x: Value, *, src_format: str, dst_format: str) -> Value:
    _require_formats(src_format, dst_format)
    require(x.rank and x.shape[1:] in ((), (2,)), f"{x} is not a list of sizes or of pairs")
    if x.shape[0] == len(src_format) - 2:  # the spatial axes alone
        src_format, dst_format = (
            "".join(c for c in name if c in "DHW") for name in (src_format, dst_format)
        )
    require(x.shape[0] == len(src_format), f"{x} does not have the axes {src_format}")
    return x.take(literal(list(map(src_format.index, dst_format)), INT64), 0)
