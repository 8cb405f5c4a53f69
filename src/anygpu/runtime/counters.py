"""What anygpu has done in this process."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    programs: int = 0  # graphs made ready to run
    programs_loaded: int = 0  # those of them that came from the disk cache
    plans: int = 0  # programs bound to sizes
    kernels_built: int = 0  # from source
    kernels_loaded: int = 0  # from the disk cache
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)  # runs, by op and reason
    warned: set[str] = field(default_factory=set)  # the ops whose fallback the user has heard of
    lock: threading.Lock = field(default_factory=threading.Lock)  # for these two


counters = Counters()
