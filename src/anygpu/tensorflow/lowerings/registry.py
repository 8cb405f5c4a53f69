"""The table of lowerings: functions that express one TensorFlow op in the IR.

A lowering's positional parameters are the op's inputs, and their annotations say how each arrives:

- `Value`, or `list[Value]` for a list input: a tensor.
- `Complex`: a complex tensor, for the lowerings in `COMPLEX_LOWERINGS`. They may also return one.
- `Static`, or `list[Static]`: integers that decide shapes, as an array of sizes. They may be
  symbolic. `int(size)` is right for an axis, but specialises the program on that value.
- `Shaped`, or `list[Shaped]`: a tensor whose shape and type are used, but not its elements.
- `Ignored`, or `list[Ignored]`: a tensor of any type that only the op's error message uses.
- `Variable`: a resource variable.
- `Variant`, or `list[Variant]`: a TensorList or an Optional, as `control` models them.
- `Generator`: not an input. It is the state that a stateful random op keeps between calls.

Keyword-only parameters are the op's attributes: types as NumPy types, strings as `str`, shapes as
lists with -1 for unknown sizes (None for an unknown rank), tensors as arrays. `**` takes the rest.
A lowering returns None, a value, or a flat sequence of values. 16-bit results may be in float32.

A lowering raises `Invalid` for whatever TensorFlow's CPU kernel rejects. That kernel then runs
and raises its own error, so the class and the message are TensorFlow's.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from anygpu.ir.dtypes import Array
from anygpu.ir.graph import Invalid
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value

Static: TypeAlias = Array
Shaped: TypeAlias = Value
Ignored: TypeAlias = object
Variant: TypeAlias = Any
Attributes: TypeAlias = Mapping[str, Any]
_F = TypeVar("_F", bound=Callable[..., Any])


class Variable:
    """A resource variable as a graph sees it. Assignments keep its shape and type."""

    def __init__(self, value: Value, is_complex: bool = False) -> None:
        self.value, self.is_complex = value, is_complex  # a complex value is packed

    def assign(self, value: Value) -> None:
        require(
            (value.shape, value.dtype) == (self.value.shape, self.value.dtype),
            f"cannot assign {value} to a variable of {self.value}",
        )
        self.value = value


class Generator:
    """A Philox stream. `state` is uint64[3]: the counter's low and high halves, then the key."""

    def __init__(self, state: Value) -> None:
        self.state = state
        self.skipped: Size = 0

    def skip(self, blocks: Size) -> None:
        """Advance the counter by this much for the next call."""
        self.skipped += blocks


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    inputs: tuple[str, ...]  # each positional parameter's annotation, without `list[]`
    attributes: tuple[str, ...] | None  # None: all of them
    applies: Callable[[Attributes], bool]
    draws: Callable[[Attributes], bool]


LOWERINGS: dict[str, Lowering] = {}
COMPLEX_LOWERINGS: dict[str, Lowering] = {}  # for nodes that take or give complex numbers
VARIANT_LOWERINGS: dict[str, Lowering] = {}  # for nodes that take or give a variant

# These have no CPU kernel to fall back on, or to word their errors.
DEVICE_ONLY = re.compile(r"CudnnRNN.*|CTCLossV2|GenerateBoundingBoxProposals")


def _kind(annotation: str) -> str:
    return "Value" if "Complex" in annotation else annotation.removeprefix("list[").rstrip("]")


def lowers(
    *ops: str,
    when: Callable[[Attributes], bool] = lambda _: True,
    draws: Callable[[Attributes], bool] = lambda _: True,
    table: dict[str, Lowering] = LOWERINGS,
) -> Callable[[_F], _F]:
    """Register a lowering. Nodes whose attributes fail `when` use the fallback instead.

    An attribute that only some of the ops have needs a default value. Nodes whose attributes
    fail `draws` get None for their `Generator`, so they can join clusters.
    """

    def register(function: _F) -> _F:
        parameters = inspect.signature(function).parameters.values()
        inputs = tuple(_kind(p.annotation) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        attributes = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for op in ops:
            if op in table:
                raise ValueError(f"{op} has two lowerings")
            table[op] = Lowering(function, inputs, None if takes_all else attributes, when, draws)
        return function

    return register


lowers_complex = functools.partial(lowers, table=COMPLEX_LOWERINGS)
lowers_variants = functools.partial(lowers, table=VARIANT_LOWERINGS)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)
