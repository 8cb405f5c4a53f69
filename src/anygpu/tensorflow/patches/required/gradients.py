"""A patch of `tf.gradients`."""

from __future__ import annotations

from typing import Any

from anygpu.tensorflow.patches.targets import check_uses, target

_HAVE_BODIES = (
    "While",
    "StatelessWhile",
    "If",
    "StatelessIf",
    "PartitionedCall",
    "StatefulPartitionedCall",
)


def loops_are_not_colocated(module: Any) -> None:
    """It ties all of a loop's gradient to the device of the loop's variables. But TensorFlow has
    no kernels there for lists of bools, which every mask makes, and a plugin cannot add them."""
    original = target(module, "_maybe_colocate_with")
    check_uses(original, "_colocate_with_for_gradient")

    def placed(op: Any, uid: Any, colocate: bool) -> Any:
        if not colocate or op.type not in _HAVE_BODIES:
            return original(op, uid, colocate)
        return module.ops.device(op.device)

    module._maybe_colocate_with = placed
