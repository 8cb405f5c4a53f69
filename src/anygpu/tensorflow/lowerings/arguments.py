"""Checks that many ops make of their inputs."""

from __future__ import annotations

from typing import TypeVar

from anygpu.ir.symbolic.sizes import Shape, Size
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.registry import Static, require

_Tensor = TypeVar("_Tensor", Value, Static)


def of_rank(x: _Tensor, rank: int) -> _Tensor:
    require(len(x.shape) == rank, f"expected rank {rank}, not shape {list(x.shape)}")
    return x


def scalar(x: Static) -> Size:
    size: Size = of_rank(x, 0).item()
    return size


def single(x: Static) -> Size:
    """The element of an argument that may be a scalar or a vector of one."""
    require(x.size == 1 and x.ndim <= 1, f"expected one number, not shape {list(x.shape)}")
    size: Size = x.item()
    return size


def vector(x: Static, length: int | None = None) -> list[Size]:
    require(length in (None, x.size), f"expected {length} numbers, not {x.size}")
    return list(of_rank(x, 1))


def distinct_axes(x: Value, axes: Static) -> list[int]:
    listed = [x.axis(axis) for axis in axes.flat]
    require(len(set(listed)) == len(listed), f"the axes {listed} are not distinct")
    return listed


def require_shape(name: str, x: Value, shape: Shape) -> None:
    require(x.shape == shape, f"{name} is {x}, but must have shape {list(shape)}")


def require_one_shape(first: Value, *others: Value) -> None:
    for x in others:
        require(x.shape == first.shape, f"{first} and {x} must have one shape")
