"""What a patch replaces, and the checks that it makes first."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple


class Replacement(NamedTuple):
    """A speed patch only lists these, so that it applies wholly or not at all."""

    owner: object  # a module or a class
    name: str
    original: object
    ours: object


def replacing(owner: object, name: str, ours: object) -> Replacement:
    return Replacement(owner, name, getattr(owner, name), ours)


class TargetMoved(RuntimeError):
    """What a patch replaces is not where, or what, it was."""


def target(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise TargetMoved(f"{owner.__name__} has no {name}")
    return getattr(owner, name)


def check_uses(function: Any, *names: str) -> None:
    for name in names:
        if name not in inspect.unwrap(function).__code__.co_names:
            raise TargetMoved(f"{function.__qualname__} does not use {name}")
