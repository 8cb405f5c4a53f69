"""Special functions. Those that iterate are in `kernels/language/routines`."""

from __future__ import annotations

import functools
import math

from anygpu.ir.compose import exp, where
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.math.elementwise import lower_binary, lower_unary
from anygpu.tensorflow.lowerings.registry import lowers

for _op in ("Lgamma", "Digamma", "Erfinv", "Ndtri", "Dawsn", "Expint"):
    lower_unary(_op, functools.partial(apply, _op.lower()))
lower_unary("FresnelCos", functools.partial(apply, "fresnel_cos"))
lower_unary("FresnelSin", functools.partial(apply, "fresnel_sin"))
for _op in ("Zeta", "Igamma", "Igammac"):
    lower_binary(_op, functools.partial(apply, _op.lower()))
lower_binary("IgammaGradA", functools.partial(apply, "igamma_grad"))
lower_binary("RandomGammaGrad", functools.partial(apply, "gamma_sample_grad"))


def _lower_bessel(order: int) -> None:
    i, k, j, y = (functools.partial(apply, f"bessel_{x}", order) for x in ("ie", "ke", "j", "y"))
    lower_unary(f"BesselI{order}e", i)
    lower_unary(f"BesselI{order}", lambda x: i(x) * exp(abs(x)))
    lower_unary(f"BesselK{order}e", k)
    lower_unary(f"BesselK{order}", lambda x: k(x) * exp(-x))
    lower_unary(f"BesselJ{order}", j)
    lower_unary(f"BesselY{order}", y)


_lower_bessel(0)
_lower_bessel(1)


@lowers("Polygamma")
def polygamma(order: Value, x: Value) -> Value:
    size = exp(apply("lgamma", order + 1)) * apply("zeta", order + 1, x)
    higher = where(apply("remainder", order, 2).equal(0), -size, size)
    is_natural = (order >= 0) & order.equal(apply("floor", order))
    return where(order.equal(0), apply("digamma", x), where(is_natural, higher, math.nan))


@lowers("Betainc")
def incomplete_beta(a: Value, b: Value, x: Value) -> Value:
    if tensors := [operand for operand in (a, b, x) if operand.rank]:
        require_one_shape(*tensors)
    return apply("betainc", a, b, x)
