"""Files in the cache folder. One that is damaged, missing or unwritable costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from anygpu.settings import settings

_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096  # what the smallest file takes on a disk
_ABANDONED_SECONDS = 3600  # after which a partial file's writer is taken to be dead
_SWEEPS = 64  # on average, while the limit's worth of bytes is written
_COMPILED = re.compile(r"[0-9a-f]{32}\.(binary|kernel|program)")
_OUR_FOLDERS = re.compile(r"[0-9a-f]{32}|drivers|programs|tuning")
_OUR_FILES = re.compile(r"[0-9a-f]{32}(\.[a-z]+)?|tmp\w+\.partial")
# Without the second, opening a named pipe would wait for a writer.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _path(name: str) -> Path:
    return settings().cache_dir / name


def _is_private(status: os.stat_result) -> bool:
    """Binaries are code. On Windows, the user's own folders are private by their access lists."""
    return not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & 0o022
    )


def read(name: str) -> bytes | None:
    """None too if another user could have written it."""
    path = _path(name)
    try:
        with open(path, "rb", opener=lambda *_: os.open(path, _READ_FLAGS)) as file:
            if not _is_private(os.fstat(file.fileno())) or not path.is_file():
                return None
            stored = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # many file systems do not record reads
    data = stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_DIGEST_BYTES] else None


def write(name: str, data: bytes) -> None:
    """Other processes see the whole file or none of it. Only this user can read or change it."""
    path = _path(name)
    with contextlib.suppress(OSError):
        settings().cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    # Drawing lots by size spaces the sweeps however many processes share the cache.
    lot = int(digest(name), 16) / 16**32
    if lot * settings().cache_limit < _SWEEPS * _on_disk(len(data)):
        trim()


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


class _File(NamedTuple):
    used: float
    nbytes: int
    path: Path


def _files() -> Iterator[_File]:
    """The folder may hold the user's own files, so only names of ours are listed."""
    folders = (x for x in _entries(settings().cache_dir) if _OUR_FOLDERS.fullmatch(x.name))
    for entry in (x for folder in folders for x in _entries(Path(folder))):
        with contextlib.suppress(OSError):  # another process may be deleting too
            if _OUR_FILES.fullmatch(entry.name) and not entry.is_dir():
                status = entry.stat()
                yield _File(status.st_mtime, _on_disk(status.st_size), Path(entry))


def _delete(file: _File) -> bool:
    try:
        file.path.unlink()
    except OSError:
        return False
    return True


def trim() -> None:
    """Deletes the programs and binaries that were used longest ago, down to the limit."""
    files, abandoned = sorted(_files()), time.time() - _ABANDONED_SECONDS
    excess = sum(x.nbytes for x in files if _COMPILED.fullmatch(x.path.name))
    excess -= settings().cache_limit
    for file in files:
        if excess > 0 and _COMPILED.fullmatch(file.path.name):
            excess -= file.nbytes
            _delete(file)
        elif file.path.suffix == ".partial" and file.used < abandoned:
            _delete(file)


def usage() -> tuple[int, int]:
    """How many files of ours the cache has, and their bytes."""
    sizes = [file.nbytes for file in _files()]
    return len(sizes), sum(sizes)


def clear() -> tuple[int, int]:
    """Deletes our files, and returns their count and bytes."""
    deleted = list(filter(_delete, list(_files())))
    for folder in {file.path.parent for file in deleted}:
        with contextlib.suppress(OSError):  # unless it is empty
            folder.rmdir()
    return len(deleted), sum(file.nbytes for file in deleted)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
