"""For lowerings: conditions on the elements of a tensor that TensorFlow's CPU kernel enforces.

`require` is for what compiling can tell. These are tested on the device, and fail with the CPU
kernel's type of error. The lowering must still stay within its tensors for any data.
"""

from __future__ import annotations

import contextvars

import numpy as np

from anygpu.ir import checks
from anygpu.ir.compose import full, iota, where, within
from anygpu.ir.dtypes import BOOL, INT64, Array, DType
from anygpu.ir.evaluate import evaluate
from anygpu.ir.graph import Node, Op, in_order
from anygpu.ir.symbolic.sizes import Size, Undecided
from anygpu.ir.value import Value
from anygpu.settings import settings
from anygpu.tensorflow.api.status import Code, StatusError

current_op = contextvars.ContextVar("op", default="")
_MOST_EVALUATED = 64  # elements of a condition that compiling tries to settle
_CUDA_ADVICE = ". With ANYGPU_OUT_OF_RANGE=ignore, such an index reads zeros and writes nothing"


def check_elements(
    x: Value,
    is_good: Value,
    name: str,
    rule: str,
    limit: Size | Value = 0,
    code: Code = Code.INVALID_ARGUMENT,
) -> None:
    """Fails at the first element that is not good, with "`name`[i] is ..., but `rule`".

    `{}` in the rule stands for the limit, which may be a tensor with one for each element.
    """
    if is_good.size == 0 or is_proved(is_good):
        return
    shape, dtype, op = is_good.shape, x.dtype, current_op.get()
    failed, position = checks.first_true(~is_good)

    def there(tensor: Value) -> Value:
        return tensor.broadcast(shape).reshape([is_good.size]).take(position, 0)

    def explain(details: Array, run: checks.Run) -> Exception:
        at = np.unravel_index(details[0], list(map(run.size, shape)))
        element = f"{name}[{', '.join(map(str, at))}]" if at else name
        value = from_words(details[1:2], dtype)[0]
        return StatusError(code, f"{op}: {element} is {value}, but {rule.format(details[2])}")

    bound = there(limit).cast(INT64) if isinstance(limit, Value) else full([], limit, INT64)
    word = iota([3], 0)
    rest = where(word.equal(1), as_words(there(x)), bound)
    checks.check(failed, where(word.equal(0), position.cast(INT64), rest), explain)


def check_below(
    x: Value, extent: Size | Value, name: str, code: Code = Code.INVALID_ARGUMENT, advice: str = ""
) -> None:
    """Each integer must be at least 0 and less than the extent."""
    if checks.is_new((_source(x.node), extent if isinstance(extent, Value) else str(extent))):
        check_elements(x, within(x, extent), name, "must be in [0, {})" + advice, extent, code)


def check_indices(indices: Value, extent: Size | Value, name: str = "indices") -> None:
    """For a gather or a scatter, which with CUDA tolerates an index out of range."""
    if not settings().ignores_out_of_range:
        check_below(indices, extent, name, advice=_CUDA_ADVICE)


def check_segment_ids(ids: Value, count: Size) -> None:
    """A negative id drops its slice."""
    in_range = (_source(ids.node), str(count))
    if not settings().ignores_out_of_range and checks.is_new((in_range, "or negative"), in_range):
        rule = "must be less than {}" + _CUDA_ADVICE
        check_elements(ids, ids.cast(INT64) < count, "segment_ids", rule, count)


def _source(node: Node) -> Node:
    """A gather, its gradient and the optimizer have the same indices in several shapes."""
    while node.op is Op.RESHAPE or (node.op is Op.CAST and _widens(node)):
        node = node.operands[0]
    return node


def _widens(cast: Node) -> bool:
    return cast.dtype == INT64 and cast.operands[0].dtype.kind == "i"


def is_proved(condition: Value) -> bool:
    """Whether sizes and constants alone make it true. The program's guards keep it so."""

    def is_unknown(node: Node) -> bool:
        is_small = isinstance(node.size, int) and node.size <= _MOST_EVALUATED
        return not is_small or node.op not in _EVALUATED

    if any(map(is_unknown, in_order([condition.node], is_unknown))):
        return False
    try:
        return bool(evaluate([condition.node])[0].all())
    except (Undecided, LookupError):
        return False


_EVALUATED = frozenset(Op) - {Op.PARAMETER, Op.BITCAST, Op.LOOP, Op.RESULT}


def _bits_of(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def as_words(x: Value) -> Value:
    """Each element's bits in an int64, as the error record holds them."""
    return (x if x.dtype == BOOL else x.bitcast(_bits_of(x.dtype))).cast(INT64)


def from_words(words: Array, dtype: DType) -> Array:
    return words.astype(_bits_of(dtype)).view(dtype)
