"""Frozen dataclasses as JSON, and back. Reading makes only the classes that the caller lists."""

from __future__ import annotations

import dataclasses
import json
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from anygpu.ir.saved_sizes import TYPES, SizeReader, SizeWriter, scalar
from anygpu.ir.symbolic.sizes import Atom, Guard, Scope

_COMPARISONS = {x.__name__: x for x in (operator.eq, operator.ge)}
_SHORT = 16  # characters; a longer text is stored once


def dumps(value: object, scope: Scope, classes: Collection[type]) -> bytes:
    """With the scope's symbols and guards. Fields that take no part in comparing are left out."""
    writer = _Writer(scope, classes)
    guards = scope.guards.values()
    whole = {
        "symbols": [symbol.example for symbol in scope.symbols],
        "guards": [[writer.value(x.difference), x.compare.__name__, x.answer] for x in guards],
        "value": writer.value(value),
        "shared": writer.shared,
        "sizes": writer.sizes,
    }
    return json.dumps(whole, separators=(",", ":")).encode()


def loads(data: bytes, classes: Iterable[type]) -> tuple[Any, Scope]:
    whole, scope = json.loads(data), Scope()
    for example in whole["symbols"]:
        scope.symbol(example)
    reader = _Reader(scope, whole["sizes"], whole["shared"], classes)
    for k, (difference, compare, answer) in enumerate(whole["guards"]):
        scope.guards[str(k)] = Guard(reader.size(difference), _COMPARISONS[compare], answer)
    return reader.value(whole["value"]), scope


class _Writer(SizeWriter):
    """An object that is met twice is stored once, so it is one object again after reading."""

    def __init__(self, scope: Scope, classes: Collection[type]) -> None:
        super().__init__(scope)
        self._classes = classes
        self.shared: list[Any] = []  # each after those that it holds
        self._places: dict[int | str, int] = {}

    def value(self, x: Any) -> Any:
        if type(x) is int:
            return x
        if type(x) in self._classes or (isinstance(x, str) and len(x) > _SHORT):
            identity = x if isinstance(x, str) else id(x)
            if identity not in self._places:
                self.shared.append(x if isinstance(x, str) else self._fields(x))
                self._places[identity] = len(self.shared) - 1
            return {"shared": self._places[identity]}
        if isinstance(x, float) and math.isnan(x):  # JSON would lose its sign
            return {"nan": super().value(np.float64(x))}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, Atom):
            return {"atom": self.atom(x)}
        if isinstance(x, frozenset):
            return {"set": list(map(self.value, x))}
        if isinstance(x, Mapping):
            return {"map": list(map(self.value, x.items()))}
        return super().value(x)

    def _fields(self, x: Any) -> list[Any]:
        names = (field.name for field in dataclasses.fields(x) if field.compare)
        return [type(x).__name__, {name: self.value(getattr(x, name)) for name in names}]


class _Reader(SizeReader):
    def __init__(self, scope: Scope, sizes: Any, shared: Any, classes: Iterable[type]) -> None:
        super().__init__(scope, sizes)
        known, self._shared = {x.__name__: x for x in classes}, list[Any]()
        for x in shared:
            if not isinstance(x, str):
                x = known[x[0]](**{name: self.value(field) for name, field in x[1].items()})
            self._shared.append(x)

    def value(self, x: Any) -> Any:
        if type(x) is list:
            return tuple(map(self.value, x))
        if type(x) is not dict:
            return x
        ((kind, content),) = x.items()
        match kind:
            case "shared":
                return self._shared[content]
            case "nan":
                return float(scalar(content))
            case "scalar":
                return scalar(x)
            case "dtype":
                return TYPES[content]
            case "atom":
                return self.atom(content)
            case "set":
                return frozenset(self.value(content))
            case "map":
                return dict(self.value(content))
        return self.size(x)
