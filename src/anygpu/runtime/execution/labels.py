"""A number for each use of a kernel, which a launch carries into the timeline."""

from __future__ import annotations

import threading
from typing import NamedTuple

from anygpu.kernels.kernel import Kernel


class Label(NamedTuple):
    kernel: str
    group: int  # work-items
    origins: tuple[int, ...]


class Labels:
    def __init__(self) -> None:
        self._numbers: dict[Label, int] = {}
        self._labels: list[Label] = []
        self._lock = threading.Lock()

    def number_of(self, kernel: Kernel) -> int:
        label = Label(kernel.name, kernel.group, kernel.origins)
        with self._lock:
            if label not in self._numbers:
                self._numbers[label] = len(self._labels)
                self._labels.append(label)
            return self._numbers[label]

    def label_of(self, number: int) -> Label:
        return self._labels[number]


labels = Labels()  # one for the process, as the timeline is
