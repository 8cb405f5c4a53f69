"""Scalar functions that iterate: special functions, and samplers that reject.

The `.cl` files here are written once for both precisions. `real` is the type, also within a name,
and a decimal literal has that type. Definitions are separated by blank lines, and each comes after
those that it calls.
"""

from __future__ import annotations

import functools
import re
from importlib import resources

from anygpu.ir.functions import SAMPLERS, SPECIAL

NAMES = frozenset({*SPECIAL, *SAMPLERS})
_FILES = ("gamma", "integrals", "bessel", "samplers")
_NAME = re.compile(r"\b(\w+)_real\b")
_DECIMAL = re.compile(r"\b\d+\.\d+(?:e-?\d+)?")


@functools.cache
def _definitions() -> dict[str, str]:
    files = (resources.files(__name__).joinpath(f"{name}.cl").read_text() for name in _FILES)
    blocks = (re.sub(r"(?m)^ *//.*\n", "", x) for text in files for x in text.split("\n\n"))
    return {_NAME.findall(block)[0]: block for block in blocks}


@functools.cache
def sources(name: str, real: str) -> tuple[str, ...]:
    """The definition of `{name}_{real}`, after those that it needs."""
    text = _definitions()[name]
    needed = [x for other in _NAME.findall(text) if other != name for x in sources(other, real)]
    if name in NAMES:  # one copy serves all lanes of a vector
        text = f"__attribute__((noinline)) {text}"
    if real == "float":
        text = _DECIMAL.sub(r"\g<0>f", text)
    text = text.replace("EPSILON", "FLT_EPSILON" if real == "float" else "DBL_EPSILON")
    text = re.sub(r"\bM_\w+", r"\g<0>_F" if real == "float" else r"\g<0>", text)
    return tuple(dict.fromkeys([*needed, "\n" + re.sub(r"real(?=\b|2\b)", real, text).strip()]))
