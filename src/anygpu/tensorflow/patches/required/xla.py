"""XLA has no compiler for our device, so `jit_compile=True` must take the usual path to ours."""

from __future__ import annotations

import functools
from typing import Any

from tensorflow.python.eager import context, record
from tensorflow.python.framework import ops

from anygpu.tensorflow.patches.targets import check_uses, target


def _device_is_visible() -> bool:
    return bool(context.context().get_visible_devices("GPU"))


def _needs_xla_on_the_cpu(function: Any) -> bool:
    """The CPU has no gradient for a grouped convolution, so Keras makes a function for each one."""
    if getattr(function, "_name", "") != "_conv_xla" or not record.could_possibly_record():
        return False
    scopes = ops.get_default_graph()._device_function_stack.peek_objs()
    return "CPU" in next((x.display_name for x in scopes), context.context().device_name).upper()


def functions_skip_xla(module: Any) -> None:
    check_uses(target(module, "Function").__init__, "_jit_compile")

    def read(function: Any) -> bool | None:
        asked: bool | None = function.__dict__.get("_jit_compile")
        skips = asked and _device_is_visible() and not _needs_xla_on_the_cpu(function)
        return None if skips else asked

    def write(function: Any, value: bool | None) -> None:
        function.__dict__["_jit_compile"] = value

    module.Function._jit_compile = property(read, write)


def loaded_functions_skip_xla(module: Any) -> None:
    """For functions that come from a SavedModel."""
    original = target(module, "load_function_def_library")

    @functools.wraps(original)
    def load(library: Any, *arguments: Any, **named: Any) -> Any:
        for function in library.function if _device_is_visible() else ():
            for owner in (function, *function.node_def):
                if "_XlaMustCompile" in owner.attr and owner.attr["_XlaMustCompile"].b:
                    del owner.attr["_XlaMustCompile"]
                    owner.attr.pop("_noinline", None)
        return original(library, *arguments, **named)

    module.load_function_def_library = load
