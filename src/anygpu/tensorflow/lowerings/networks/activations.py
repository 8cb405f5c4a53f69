"""Activation functions and biases, with their gradients."""

from __future__ import annotations

from anygpu.ir.compose import exp, log, maximum, minimum, where
from anygpu.ir.value import Value, apply
from anygpu.tensorflow.lowerings.arguments import require_one_shape
from anygpu.tensorflow.lowerings.math.elementwise import lower_gradient, lower_unary
from anygpu.tensorflow.lowerings.registry import lowers, require

# From Klambauer et al., "Self-Normalizing Neural Networks" (2017).
_SELU_SCALE = 1.0507009873554805
_SELU_DEPTH = _SELU_SCALE * 1.6732632423543772


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    return apply("tanh", x)


lower_unary("Relu", lambda x: maximum(x, 0))
lower_unary("Relu6", lambda x: minimum(maximum(x, 0), 6))
lower_unary("Elu", lambda x: where(x < 0, apply("expm1", x), x))
lower_unary("Selu", lambda x: where(x < 0, _SELU_DEPTH * apply("expm1", x), _SELU_SCALE * x))
lower_unary("Sigmoid", sigmoid)
lower_unary("Softplus", lambda x: maximum(x, 0) + apply("log1p", exp(-abs(x))))
lower_unary("Softsign", lambda x: x / (abs(x) + 1))

# These two multiply rather than select, so that a NaN gradient stays NaN as on the CPU.
lower_gradient("ReluGrad", lambda dy, x: dy * (x > 0).cast(dy.dtype))
lower_gradient("Relu6Grad", lambda dy, x: dy * ((x > 0) & (x < 6)).cast(dy.dtype))
lower_gradient("EluGrad", lambda dy, y: where(y < 0, (y + 1) * dy, dy))
lower_gradient("SeluGrad", lambda dy, y: dy * where(y >= 0, _SELU_SCALE, y + _SELU_DEPTH))
lower_gradient("SigmoidGrad", lambda y, dy: dy * y * (1 - y))
lower_gradient("SoftplusGrad", lambda dy, x: dy / (exp(-x) + 1))
lower_gradient("SoftsignGrad", lambda dy, x: dy / ((root := abs(x) + 1) * root))


@lowers("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return where(x > 0, x, x * alpha)


@lowers("LeakyReluGrad")
def leaky_relu_grad(dy: Value, x: Value, *, alpha: float) -> Value:
    require_one_shape(dy, x)
    return where(x > 0, dy, dy * alpha)


def below_maximum(logits: Value) -> Value:
    """Logits shifted so that their exponentials cannot overflow."""
    return logits.widened() - logits.widened().max(-1, keepdims=True)


@lowers("Softmax")
def softmax(logits: Value) -> Value:
    weights = exp(below_maximum(logits))
    return weights / weights.sum(-1, keepdims=True)


@lowers("LogSoftmax")
def log_softmax(logits: Value) -> Value:
    shifted = below_maximum(logits)
    return shifted - log(exp(shifted).sum(-1, keepdims=True))


def _channel_axis(x: Value, data_format: str) -> int:
    require(x.rank >= 2, f"{x} has no channel axis")
    return 1 if data_format == "NCHW" else x.rank - 1


@lowers("BiasAdd", "BiasAddV1")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    axis = _channel_axis(x, data_format)
    require(bias.shape == (x.shape[axis],), f"{bias} does not fit the channels of {x}")
    return x + bias.reshape([bias.size, *[1] * (x.rank - 1 - axis)])


@lowers("BiasAddGrad")
def bias_add_grad(dy: Value, *, data_format: str) -> Value:
    axis = _channel_axis(dy, data_format)
    return dy.sum([k for k in range(dy.rank) if k != axis])
