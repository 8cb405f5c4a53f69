"""Each op as a composition in the IR, in a folder for each family.

Importing this package registers them all, and `lower` calls them.
"""

from __future__ import annotations

import importlib
import pkgutil

for _family in (x.name for x in pkgutil.iter_modules(__path__, f"{__name__}.") if x.ispkg):
    for _module in pkgutil.iter_modules(importlib.import_module(_family).__path__, f"{_family}."):
        importlib.import_module(_module.name)
