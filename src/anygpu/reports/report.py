"""What `anygpu.profile()` gives: the figures, and the ways to show them."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from anygpu.reports import advice, page, text
from anygpu.reports.figures import Figures


class Report(Figures):
    """What ran where, in one process or one `with anygpu.profile()` block."""

    @property
    def advice(self) -> list[str]:
        return list(advice.for_report(self))

    def as_dict(self) -> dict[str, Any]:
        """For JSON. The plots' points are left out."""
        own = {k: x for k, x in asdict(self).items() if k not in ("timeline", "memory")}
        return {**own, "launches": self.launches, "times": self.times, "advice": self.advice}

    def html(self) -> str:
        """One self-contained page, with a timeline and a memory plot."""
        return page.of_reports("anygpu.profile()", [self])

    def __repr__(self) -> str:
        return "\n".join(text.lines(self))
