"""Ops whose only job is to check data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from anygpu.ir import checks
from anygpu.ir.compose import concat, full, iota, minimum
from anygpu.ir.dtypes import INT64, Array
from anygpu.ir.value import Value
from anygpu.tensorflow.api.status import Code, StatusError
from anygpu.tensorflow.lowerings.data_errors import as_words, from_words, is_proved
from anygpu.tensorflow.lowerings.registry import Ignored, lowers, require


@lowers("Assert")
def assertion(condition: Value, data: list[Ignored], *, summarize: int) -> None:
    """The message has the first elements of each tensor, as many as the error record holds."""
    require(condition.rank == 0, f"the condition must be a scalar, not {condition}")
    if is_proved(condition):
        return
    tensors = [x for x in data if isinstance(x, Value) and x.size != 0]
    room = checks.MOST_DETAILS // max(len(tensors), 1)
    require(room > 0, "it has too many tensors to show")
    shown = room if summarize < 0 else min(max(summarize, 1), room)

    def explain(details: Array, run: checks.Run) -> Exception:
        heads, parts = iter(details[: shown * len(tensors)].reshape(-1, shown)), []
        for x in data:
            if isinstance(x, str):
                parts.append(run.text(x))
            elif isinstance(x, Value) and x.size != 0:
                head = from_words(next(heads), x.dtype)
                parts.append(_summary(head, list(map(run.size, x.shape))))
            else:
                parts.append("")
        message = " ".join(f"[{part}]" for part in parts)
        return StatusError(Code.INVALID_ARGUMENT, f"assertion failed: {message}")

    heads = [as_words(_first_elements(x, shown)) for x in tensors] or [full([1], 0, INT64)]
    checks.check(~condition, concat(heads, 0), explain)


def _first_elements(x: Value, count: int) -> Value:
    return x.reshape([x.size]).take(minimum(iota([count], 0), full([], x.size - 1, INT64)), 0)


def _summary(head: Array, shape: Sequence[int]) -> str:
    """The first elements as TensorFlow writes them: a bracket for each axis but the first."""
    is_whole, size = head.dtype.kind in "biu", math.prod(shape)
    words = [str(int(x)) if is_whole else f"{float(x):g}" for x in head[:size]]

    def written(words: list[str], shape: Sequence[int], is_inner: bool) -> str:
        if len(shape) <= 1:
            return " ".join(words) + "..." * (is_inner and len(words) < shape[0])
        each = math.prod(shape[1:])
        rows = (words[k : k + each] for k in range(0, len(words), each))
        return "".join(f"[{written(row, shape[1:], True)}]" for row in rows)

    return written(words, shape, False) + "..." * (len(words) < size)


def _lower_numerics(op: str, kinds: Mapping[str, Callable[[Value], Value]]) -> None:
    @lowers(op)
    def check_numerics(x: Value, *, message: str) -> Value:
        def explain(details: Array, _: checks.Run) -> Exception:
            *first, last = (kind for kind, seen in zip(kinds, details, strict=False) if seen)
            listed = ", ".join(first) + "," * (len(first) > 1) + " and " * bool(first) + last
            return StatusError(Code.INVALID_ARGUMENT, f"{message} : Tensor had {listed} values")

        if x.size != 0:
            seen = concat([test(x.widened()).max().reshape([1]) for test in kinds.values()], 0)
            checks.check(seen.max(), as_words(seen), explain)
        return x


def _is_nan(x: Value) -> Value:
    return x.not_equal(x)


_lower_numerics("CheckNumerics", {"Inf": lambda x: abs(x).equal(math.inf), "NaN": _is_nan})
_lower_numerics(
    "CheckNumericsV2",
    {"-Inf": lambda x: x.equal(-math.inf), "+Inf": lambda x: x.equal(math.inf), "NaN": _is_nan},
)
