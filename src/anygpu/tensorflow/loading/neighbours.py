"""The TensorFlow releases and the other plugins that anygpu can live beside.

Nothing here imports TensorFlow or loads a plugin.
"""

from __future__ import annotations

import mmap
import os
import site
import sys
from pathlib import Path

# 2.19 to 2.21 do not export the C functions through which a plugin reads and updates variables.
# On Windows, 2.18 is another build (tensorflow-intel), with other libraries.
RELEASES = ("2.18", "2.22") if sys.platform == "linux" else ("2.22",)
_DEVICE_ENTRIES = (b"SE_InitPlugin\0", b"TFNPD_InitPlugin\0")


def is_supported(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in RELEASES


def releases_text() -> str:
    return " or ".join(RELEASES)


def libraries() -> list[Path]:
    """What `import tensorflow` loads, our stub too."""
    roots = [x for x in map(str, sys.path) if "site-packages" in x or "dist-packages" in x]
    roots += [site.USER_SITE] if site.ENABLE_USER_SITE and site.USER_SITE else []
    places = [Path(root, "tensorflow-plugins") for root in roots]
    places += map(Path, filter(None, [os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH")]))
    files = (x for place in places for x in ([place] if os.path.isfile(place) else place.glob("*")))
    suffixes = {".so", ".dll", ".dylib"}
    return list(dict.fromkeys(x.resolve() for x in files if suffixes & set(x.suffixes)))


def device_plugins() -> list[Path]:
    """TensorFlow aborts if two plugins add a GPU, and only loading one would tell what it adds."""
    return list(filter(_adds_a_device, libraries()))


def _adds_a_device(library: Path) -> bool:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as x:
            return any(x.find(entry) >= 0 for entry in _DEVICE_ENTRIES)
    except (OSError, ValueError):  # TensorFlow cannot load it either
        return False
