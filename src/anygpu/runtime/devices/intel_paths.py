"""Intel's CPU runtime finds its files beside its own library, and misreads some such paths."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path

from anygpu.runtime.cache import digest

_UTF8_CODE_PAGE = 65001


def readable(library: str) -> str:
    """A path from which the runtime works. Another driver's path stays as it is."""
    real = Path(os.path.realpath(library))
    if sys.platform == "linux" and real.name.startswith("libintelocl.so") and " " in str(real):
        return str(_without_spaces(real)) if os.path.isabs(library) else library
    if sys.platform == "win32" and not library.isascii():
        kernel32, folder = ctypes.WinDLL("kernel32"), ctypes.create_unicode_buffer(32768)
        if kernel32.GetShortPathNameW(os.path.dirname(library), folder, len(folder)):
            library = os.path.join(folder.value, os.path.basename(library))
        if not library.isascii() and kernel32.GetACP() != _UTF8_CODE_PAGE:
            raise OSError(
                "this drive has no short (8.3) names, so Intel's CPU runtime needs a Python "
                "environment whose path has only ASCII letters"
            )
    return library


def _without_spaces(library: Path) -> Path:
    """The runtime reads its path from /proc/self/maps, up to the first space.

    That file shows where a symbolic link leads, so the library needs a hard link or a copy.
    """
    name = digest(os.getuid(), str(library), library.stat().st_mtime_ns)
    folder = Path(tempfile.gettempdir(), f"anygpu-{name}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise OSError(f"{folder} is not private to this user, so no library is loaded from it")
    for file in library.parent.iterdir():
        if file != library:
            with contextlib.suppress(FileExistsError):
                (folder / file.name).symlink_to(file)
    if not (twin := folder / library.name).exists():
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            try:
                os.link(library, Path(partial, twin.name))
            except OSError:  # another file system
                shutil.copy(library, partial)
            os.replace(Path(partial, twin.name), twin)
    return twin
