"""Run small kernels that do not depend on each other side by side, in one launch.

Alone, each would leave most of a GPU idle, and its launch would take as long as its work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anygpu.ir.symbolic.sizes import same
from anygpu.kernels.kernel import Repeat, argument_bytes, fit_side_by_side
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, looks_within

_SMALL_BYTES = 24 << 20  # of a kernel's tensors; with more, its launch costs under a tenth
_SHARED_BYTES = 1 << 16  # neighbours may both read this much
_REACH = 24  # launches by which a kernel may move; its tensors live that much longer
_ARGUMENTS, _SHORT_ARGUMENTS = 272, 352  # bytes; the second if no section has over _SHORT lines
_SHORT = 36
_MOST_LINES = 1500  # build time grows faster than a kernel's length


@dataclass
class _Launch:
    chains: list[Sequence[Section]]
    used: set[Buffer]
    written: set[Buffer]
    lines: int
    is_small: bool

    @staticmethod
    def of(chain: Sequence[Section]) -> _Launch:
        used = {buffer for section in chain for buffer in section.buffers}
        written = {buffer for section in chain for buffer in section.written}
        lines = sum(len(section.body) + len(section.buffers) for section in chain)
        is_small = looks_within(sum(buffer.nbytes for buffer in used), _SMALL_BYTES)
        # A product's registers would leave room for few work-items of its neighbours.
        is_light = lines <= _MOST_LINES // 6 and all(same(x.multiply_adds, 0) for x in chain)
        is_loop = chain[0].span is not None
        return _Launch([chain], used, written, lines, is_loop or (is_small and is_light))

    def is_independent_of(self, other: _Launch) -> bool:
        return self.written.isdisjoint(other.used) and self.used.isdisjoint(other.written)

    def has_room_for(self, other: _Launch, profile: Profile) -> bool:
        if self.chains[0][0].span:  # a loop waits at its barriers, whatever its size
            chains = [*self.chains, *other.chains]
            return len(chains) == 2 and fit_side_by_side(chains, profile)
        return (
            self.is_small
            and self.lines + other.lines <= _MOST_LINES
            and all(looks_within(x.nbytes, _SHARED_BYTES) for x in self.used & other.used)
            and _has_few_arguments([*self.chains, *other.chains])
            and fit_side_by_side([*self.chains, *other.chains], profile)
        )

    def take(self, other: _Launch) -> None:
        self.chains += other.chains
        self.used |= other.used
        self.written |= other.written
        self.lines += other.lines


def _has_few_arguments(chains: Sequence[Sequence[Section]]) -> bool:
    """All are loaded before the first branch, and AMD's cards have 104 registers for them and
    for a section's own scalars."""
    sections = [section for chain in chains for section in chain]
    limit = _SHORT_ARGUMENTS if all(len(x.body) <= _SHORT for x in sections) else _ARGUMENTS
    return len(chains) <= 2 or argument_bytes(sections) <= limit


def may_be_bundled(section: Section, profile: Profile) -> bool:
    return profile.is_gpu and not profile.is_plain and _Launch.of([section]).is_small


def bundles(
    launches: Sequence[Sequence[Section] | Repeat], profile: Profile
) -> list[list[Sequence[Section]] | Repeat]:
    """The chains of each launch. Kernels first wait for a later launch, then seek an earlier."""
    if not profile.is_gpu or profile.is_plain:
        return [x if isinstance(x, Repeat) else [x] for x in launches]
    listed = [x if isinstance(x, Repeat) else _Launch.of(x) for x in launches]
    listed = _moved_up(_moved_up(listed[::-1], profile)[::-1], profile)
    return [x if isinstance(x, Repeat) else x.chains for x in listed]


def _moved_up(launches: Sequence[_Launch | Repeat], profile: Profile) -> list[_Launch | Repeat]:
    """Each goes as far as it can, which leaves the launches between for what depends on it."""
    found: list[_Launch | Repeat] = []
    for launch in launches:
        passed: list[_Launch] = []
        if isinstance(launch, _Launch) and launch.is_small:
            for earlier in reversed(found[-_REACH:]):
                if isinstance(earlier, Repeat) or not launch.is_independent_of(earlier):
                    break
                passed.append(earlier)
            if host := next((x for x in reversed(passed) if x.has_room_for(launch, profile)), None):
                host.take(launch)
                continue
        found.append(launch)
    return found
