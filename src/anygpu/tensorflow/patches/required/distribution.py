"""`tf.distribute` takes every "GPU" for one of NVIDIA's, and asks for NCCL."""

from __future__ import annotations

import functools
from typing import Any

from anygpu.tensorflow.patches.targets import check_uses, target


def collectives_use_a_ring(module: Any) -> None:
    """A ring needs only copies and element-wise kernels."""
    original = target(module, "Options").__init__
    check_uses(original, "implementation")
    kinds = target(module, "CommunicationImplementation")

    @functools.wraps(original)
    def start(options: Any, *arguments: Any, **named: Any) -> None:
        original(options, *arguments, **named)
        if options.implementation == kinds.NCCL:
            options.implementation = kinds.RING

    module.Options.__init__ = start


def sums_skip_nccl(module: Any) -> None:
    """For `NcclAllReduce`. It takes and gives a list of (gradient, variable) for each replica."""
    target(module, "aggregate_gradients_using_nccl")
    ops, math_ops, array_ops = (target(module, f"{x}ops") for x in ("", "math_", "array_"))

    def summed(pairs: Any) -> Any:
        with ops.device(pairs[0][0].device):
            total = math_ops.add_n([gradient for gradient, _ in pairs])
        for gradient, variable in pairs:
            with ops.device(gradient.device):
                copy = array_ops.identity(total)
            yield copy, variable

    def aggregate(replicas: Any) -> Any:
        return list(zip(*map(summed, zip(*replicas, strict=True)), strict=True))

    module.aggregate_gradients_using_nccl = aggregate
