"""Running programs on stock TensorFlow and under some profiles, and keeping count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from programs import labels
from programs.grammar import Program
from programs.outcomes import difference
from programs.shrinking import shrunk
from programs.source import text_of
from programs.workers import STOCK, Worker

_TRACING_ERRORS = {"AttributeError", "IndexError", "LookupError", "TypeError", "ValueError"}


class Checker:
    def __init__(self, profiles: Sequence[str], patience: float = 120) -> None:
        self._stock = Worker(STOCK, patience)
        self.workers = {name: Worker(name, patience) for name in profiles}
        self.counts = {name: Counter() for name in profiles}

    def check(self, text: str) -> dict[str, str]:
        """The first difference, for each profile that has one."""
        stock, outcomes = self._run(text, list(self.workers))
        errors = {call.error for call in stock.calls if call.error}
        faults = {}
        for name, ours in outcomes.items():
            if stock.death:
                self.counts[name][labels.NO_REFERENCE] += 1
                continue
            if fault := difference(stock, ours):
                faults[name] = fault
            facts = {
                labels.COMPARED: True,
                labels.FAILED: fault,
                labels.UNTRACED: errors & _TRACING_ERRORS,
                labels.ERROR: errors - _TRACING_ERRORS,
            }
            self.counts[name].update([*ours.evidence, *(x for x in facts if facts[x])])
        return faults

    def shrink(self, program: Program, profile: str, fault: str) -> tuple[Program, str]:
        """A small program with the same kind of difference, and that difference."""
        faults = [fault]

        def fails(candidate: Program) -> bool:
            stock, outcomes = self._run(text_of(candidate), [profile])
            found = None if stock.death else difference(stock, outcomes[profile])
            if is_alike := bool(found) and found.split(":")[0] == fault.split(":")[0]:
                faults.append(found)
            return is_alike

        return shrunk(program, fails), faults[-1]

    def _run(self, text, profiles):
        workers = [self._stock, *(self.workers[name] for name in profiles)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.send(text)
        stock, *ours = [worker.receive() for worker in workers]
        return stock, dict(zip(profiles, ours, strict=True))

    def close(self) -> None:
        for worker in (self._stock, *self.workers.values()):
            worker.close()
