"""What must run before what, with reachability kept up to date as groups merge."""

from __future__ import annotations

from collections.abc import Container


class Order:
    """An acyclic graph on 0, 1, ... An edge is `tight` if its two ends may share a kernel."""

    def __init__(self) -> None:
        self.before: dict[int, dict[int, bool]] = {}
        self.after: dict[int, set[int]] = {}
        self._ancestors: dict[int, int] = {}  # a bit for each

    def add(self, vertex: int) -> None:
        self.before[vertex], self.after[vertex], self._ancestors[vertex] = {}, set(), 0

    def precedes(self, first: int, second: int) -> bool:
        return bool(self._ancestors[second] >> first & 1)

    def connect(self, first: int, second: int, tight: bool) -> None:
        self.before[second][first] = self.before[second].get(first, True) and tight
        self.after[first].add(second)
        pending = [(second, self._ancestors[first] | 1 << first)]
        while pending:
            vertex, gained = pending.pop()
            if gained := gained & ~self._ancestors[vertex]:
                self._ancestors[vertex] |= gained
                pending += [(later, gained) for later in self.after[vertex]]

    def ranks(self, small: Container[int] = ()) -> dict[int, int]:
        """A sequence in which values live briefly: the shallowest result is finished first, and
        what waits for little runs just before it is needed. What a `small` vertex reads costs
        nothing to keep, and counts as results: a loss scale's flag reads one for each gradient."""
        depth: dict[int, int] = {}
        for vertex in sorted(self.before, key=lambda x: self._ancestors[x].bit_count()):
            depth[vertex] = 1 + max((depth[x] for x in self.before[vertex]), default=0)
        last = (x for x in self.before if not self.after[x])
        pending = [(x, False) for x in sorted(last, key=lambda x: (depth[x], x), reverse=True)]
        found: dict[int, int] = {}
        while pending:
            vertex, is_ready = pending.pop()
            if is_ready:
                found[vertex] = len(found)
            elif vertex not in found:
                earlier = sorted(self.before[vertex], key=lambda x: (depth[x], -x))
                if vertex in small:
                    earlier.sort(key=lambda x: (depth[x], x), reverse=True)
                pending += [(vertex, True), *((x, False) for x in earlier)]
        return found

    def are_unrelated(self, first: int, second: int) -> bool:
        return not self.precedes(first, second) and not self.precedes(second, first)

    def is_only_path(self, first: int, second: int) -> bool:
        """Of an edge."""
        return not any(self.precedes(first, x) for x in self.before[second])

    def can_merge(self, first: int, second: int) -> bool:
        """Whether a tight edge is the only path from one to the other."""
        return self.before[second].get(first, False) and self.is_only_path(first, second)

    def merge(self, first: int, second: int) -> None:
        """`first` takes over the edges of `second`."""
        for earlier, tight in self.before.pop(second).items():
            self.after[earlier].discard(second)
            if earlier != first:
                self.connect(earlier, first, tight)
        for later in self.after.pop(second):
            self.connect(first, later, self.before[later].pop(second))
