"""The fused optimizer steps. One rule serves an op's dense form and its sparse form.

A rule has the dense op's parameters. Those marked `State` are its variables, and it returns their
new values. Apart from `grad`, the others are scalars.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anygpu.ir.compose import exp, full, iota, maximum, sqrt, where
from anygpu.ir.loops import loop
from anygpu.ir.symbolic.sizes import Size
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import of_rank, require_one_shape, require_shape
from anygpu.tensorflow.lowerings.arrays.repeats import earlier_equals
from anygpu.tensorflow.lowerings.arrays.scatters import combined
from anygpu.tensorflow.lowerings.arrays.variables import read
from anygpu.tensorflow.lowerings.data_errors import (
    check_elements,
    check_indices,
)
from anygpu.tensorflow.lowerings.data_sizes import sized_by_data, with_sizes
from anygpu.tensorflow.lowerings.math.elementwise import sign
from anygpu.tensorflow.lowerings.registry import Variable, lowers, require

State: TypeAlias = Value
Rule: TypeAlias = Callable[..., list[Value]]


class _Step:
    """A rule with one call's arguments."""

    def __init__(self, rule: Rule, given: dict[str, Any]) -> None:
        self._rule, self.grad = rule, given.pop("grad")
        self._variables = [x for x in given.values() if isinstance(x, Variable)]
        self.tables = [read(x, dtype=self.grad.dtype) for x in self._variables]
        require_one_shape(*self.tables)
        self._others = {
            name: of_rank(x, 0).widened() if isinstance(x, Value) else x
            for name, x in given.items()
            if not isinstance(x, Variable)
        }

    def after(self, state: Sequence[Value]) -> list[Value]:
        wide = (x.widened() for x in state)
        following = self._rule(*wide, grad=self.grad.widened(), **self._others)
        return [x.cast(self.grad.dtype) for x in following]

    def store(self, tables: Sequence[Value]) -> None:
        for variable, table in zip(self._variables, tables, strict=True):
            variable.assign(table)


def _dense(step: _Step) -> None:
    require_one_shape(step.grad, *step.tables)
    step.store(step.after(step.tables))


def _sparse(step: _Step, indices: Value) -> list[Value]:
    """A repeated index takes one step for each occurrence, in order, as on the CPU."""
    table = step.tables[0]
    require(table.rank and 0 not in table.shape[1:], f"{table} has no rows to update")
    require_shape("the gradient", step.grad, (of_rank(indices, 1).size, *table.shape[1:]))
    if indices.size == 0:
        return []
    check_indices(indices, table.shape[0])
    previous, earlier = earlier_equals(indices)

    def update(most_earlier: Size, previous: Value) -> list[Value]:
        before = [x.take(indices, 0) for x in step.tables]
        rows = step.after(before)
        is_first = previous.equal(iota(previous.shape, 0, previous.dtype))
        is_first = is_first.reshape([indices.size, *[1] * (table.rank - 1)])

        def again(_: Size, rows: list[Value]) -> tuple[list[Value], list[Value]]:
            pairs = zip(before, rows, strict=True)
            return step.after([where(is_first, x, y.take(previous, 0)) for x, y in pairs]), []

        if (
            most_earlier > 0
        ):  # after iteration k, the first k + 2 occurrences of each index are right
            rows = loop(most_earlier, rows, again)[0]
        pairs = zip(step.tables, rows, strict=True)
        step.store([combined(x, 1, indices, y, "replace") for x, y in pairs])
        return []

    return with_sizes([earlier.max()], update, previous)


def _check_signs(given: dict[str, Any]) -> None:
    """Only these of the CPU's kernels test their scalars."""
    rate = given["rate"]
    if given.get("multiply_linear_by_lr"):
        check_elements(rate, rate >= 0, "lr", "must not be negative")
    else:
        check_elements(rate, rate > 0, "lr", "must be positive")
    for name in (x for x in ("l1", "l2", "shrinkage") if x in given):
        check_elements(given[name], given[name] >= 0, name, "must not be negative")
    if (power := given.get("power")) is not None:
        check_elements(power, power <= 0, "lr_power", "must not be positive")


def _step(name: str, sparse: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def lowering(parameters: list[inspect.Parameter]) -> Callable[..., Any]:
            signature = inspect.Signature(parameters)

            def lower(*inputs: Any, **attributes: Any) -> list[Value] | None:
                given = dict(signature.bind(*inputs, **attributes).arguments)
                if name == "ProximalAdagrad" or (name.startswith("Ftrl") and "indices" in given):
                    _check_signs(given)
                if (indices := given.pop("indices", None)) is not None:
                    return _sparse(_Step(rule, given), indices)
                return _dense(_Step(rule, given))  # type: ignore[func-returns-value]

            lower.__signature__ = signature  # type: ignore[attr-defined]
            return lower

        own = [
            x.replace(annotation="Variable") if x.annotation == "State" else x
            for x in inspect.signature(rule).parameters.values()
        ]
        lowers(f"ResourceApply{name}")(lowering(own))
        if sparse:
            at = [x.name for x in own].index("grad")
            indexed = [*own[: at + 1], own[at].replace(name="indices"), *own[at + 1 :]]
            sized_by_data(f"ResourceSparseApply{name}")(lowering(indexed))
        return rule

    return register


def _towards(average: Value, sample: Value, decay: Value) -> Value:
    return average + (sample - average) * (1 - decay)


def _shrunk(x: Value, by: Value) -> Value:
    """Towards zero, but not past it."""
    return where(by > 0, sign(x) * maximum(abs(x) - by, 0), x)


@_step("GradientDescent")
def gradient_descent(x: State, rate: Value, grad: Value) -> list[Value]:
    return [x - grad * rate]


@_step("ProximalGradientDescent", sparse=True)
def proximal(x: State, rate: Value, l1: Value, l2: Value, grad: Value) -> list[Value]:
    return [_shrunk(x - grad * rate, rate * l1) / (1 + l2 * rate)]


@_step("Momentum", sparse=True)
def momentum(
    x: State, velocity: State, rate: Value, grad: Value, decay: Value, *, use_nesterov: bool
) -> list[Value]:
    velocity = velocity * decay + grad
    return [x - (grad + velocity * decay if use_nesterov else velocity) * rate, velocity]


@_step("KerasMomentum", sparse=True)
def keras_momentum(
    x: State, velocity: State, rate: Value, grad: Value, decay: Value, *, use_nesterov: bool
) -> list[Value]:
    velocity = velocity * decay - grad * rate
    return [x + (velocity * decay - grad * rate if use_nesterov else velocity), velocity]


@_step("Adam")
def adam(
    x: State,
    mean: State,
    square: State,
    beta1_power: Value,
    beta2_power: Value,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
    *,
    use_nesterov: bool,
) -> list[Value]:
    rate = rate * sqrt(1 - beta2_power) / (1 - beta1_power)
    mean, square = _towards(mean, grad, beta1), _towards(square, grad * grad, beta2)
    direction = grad * (1 - beta1) + beta1 * mean if use_nesterov else mean
    return [x - direction * rate / (sqrt(square) + epsilon), mean, square]


@_step("AdamWithAmsgrad")
def amsgrad(
    x: State,
    mean: State,
    square: State,
    peak: State,
    beta1_power: Value,
    beta2_power: Value,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> list[Value]:
    rate = rate * sqrt(1 - beta2_power) / (1 - beta1_power)
    mean, square = _towards(mean, grad, beta1), _towards(square, grad * grad, beta2)
    peak = maximum(peak, square)
    return [x - mean * rate / (sqrt(peak) + epsilon), mean, square, peak]


@_step("AdaMax")
def adamax(
    x: State,
    mean: State,
    peak: State,
    beta1_power: Value,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> list[Value]:
    mean, peak = _towards(mean, grad, beta1), maximum(beta2 * peak, abs(grad))
    return [x - rate / (1 - beta1_power) * (mean / (peak + epsilon)), mean, peak]


@_step("RMSProp", sparse=True)
def rms_prop(
    x: State,
    square: State,
    velocity: State,
    rate: Value,
    rho: Value,
    decay: Value,
    epsilon: Value,
    grad: Value,
) -> list[Value]:
    square = _towards(square, grad * grad, rho)
    velocity = velocity * decay + grad * rate / sqrt(square + epsilon)
    return [x - velocity, square, velocity]


@_step("CenteredRMSProp", sparse=True)
def centred_rms_prop(
    x: State,
    mean: State,
    square: State,
    velocity: State,
    rate: Value,
    rho: Value,
    decay: Value,
    epsilon: Value,
    grad: Value,
) -> list[Value]:
    mean, square = _towards(mean, grad, rho), _towards(square, grad * grad, rho)
    velocity = velocity * decay + grad * rate / sqrt(square - mean * mean + epsilon)
    return [x - velocity, mean, square, velocity]


@_step("AdagradV2", sparse=True)
def adagrad(
    x: State, squares: State, rate: Value, epsilon: Value, grad: Value, *, update_slots: bool
) -> list[Value]:
    squares = squares + grad * grad if update_slots else squares
    return [x - grad * rate / (sqrt(squares) + epsilon), squares]


@_step("Adagrad", sparse=True)
def plain_adagrad(
    x: State, squares: State, rate: Value, grad: Value, *, update_slots: bool
) -> list[Value]:
    return adagrad(x, squares, rate, full([], 0, rate.dtype), grad, update_slots=update_slots)


@_step("ProximalAdagrad", sparse=True)
def proximal_adagrad(
    x: State, squares: State, rate: Value, l1: Value, l2: Value, grad: Value
) -> list[Value]:
    squares = squares + grad * grad
    return [*proximal(x, rate / sqrt(squares), l1, l2, grad), squares]


@_step("AdagradDA", sparse=True)
def dual_averaging(
    x: State,
    total: State,
    squares: State,
    grad: Value,
    rate: Value,
    l1: Value,
    l2: Value,
    count: Value,
) -> list[Value]:
    total, squares, count = total + grad, squares + grad * grad, count.cast(x.dtype)
    x = -rate * _shrunk(total, count * l1) / (l2 * count * rate + sqrt(squares))
    return [x, total, squares]


@_step("Adadelta", sparse=True)
def adadelta(
    x: State, square: State, moved: State, rate: Value, rho: Value, epsilon: Value, grad: Value
) -> list[Value]:
    square = square * rho + grad * grad * (1 - rho)
    step = sqrt(moved + epsilon) / sqrt(square + epsilon) * grad
    return [x - step * rate, square, moved * rho + step * step * (1 - rho)]


@_step("FtrlV2", sparse=True)
def ftrl(
    x: State,
    squares: State,
    linear: State,
    grad: Value,
    rate: Value,
    l1: Value,
    l2: Value,
    shrinkage: Value,
    power: Value,
    *,
    multiply_linear_by_lr: bool,
) -> list[Value]:
    following, pull = squares + grad * grad, grad + 2 * shrinkage * x
    old, new = (
        where(power.equal(-0.5), sqrt(total), apply("pow", total, -power))
        for total in (squares, following)
    )
    if multiply_linear_by_lr:
        linear = linear + (pull * rate - (new - old) * x)
        l1, curvature = l1 * rate, new + 2 * l2 * rate
    else:
        linear = linear + (pull - (new - old) / rate * x)
        curvature = new / rate + 2 * l2
    x = where(abs(linear) > l1, (l1 * sign(linear) - linear) / curvature, 0)
    return [x, following, linear]


@_step("Ftrl", sparse=True)
def plain_ftrl(
    x: State,
    squares: State,
    linear: State,
    grad: Value,
    rate: Value,
    l1: Value,
    l2: Value,
    power: Value,
    *,
    multiply_linear_by_lr: bool,
) -> list[Value]:
    scalars = rate, l1, l2, full([], 0, rate.dtype), power
    return ftrl(x, squares, linear, grad, *scalars, multiply_linear_by_lr=multiply_linear_by_lr)


@_step("AddSign")
def add_sign(
    x: State, mean: State, rate: Value, alpha: Value, decay: Value, beta: Value, grad: Value
) -> list[Value]:
    mean = mean * beta + grad * (1 - beta)
    return [x - rate * (alpha + decay * sign(grad) * sign(mean)) * grad, mean]


@_step("PowerSign")
def power_sign(
    x: State, mean: State, rate: Value, log_base: Value, decay: Value, beta: Value, grad: Value
) -> list[Value]:
    mean = mean * beta + grad * (1 - beta)
    return [x - rate * exp(log_base * decay * sign(grad) * sign(mean)) * grad, mean]
