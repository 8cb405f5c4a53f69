"""The GPU profiles that the quick tests run under, and those left to the slow ones."""

from __future__ import annotations

from anygpu.kernels.profile import PROFILES

# Each of the others differs from one of these only in its number of compute units.
QUICK_PROFILES = ("gfx803", "gfx1100", "gen9", "dg2", "sm61", "minimal")
SLOW_PROFILES = tuple(name for name in PROFILES if name not in QUICK_PROFILES)
