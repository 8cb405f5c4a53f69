"""The disk cache under faults. tests/runtime/test_builds.py has damaged and stale binaries."""

from __future__ import annotations

import errno
import os
import subprocess
import sys
import time

import pytest
from graphs import assert_same, computed, whole

from anygpu.runtime import cache
from anygpu.runtime.device import Device

FOLDER = cache.digest("a device")
NAME = f"{FOLDER}/{cache.digest(0)}.binary"
WRITER = """
import itertools, sys
from anygpu.runtime import cache
for iteration in itertools.count():
    cache.write(sys.argv[1], bytes([iteration % 256]) * (1 << 20))
    if iteration == 0:
        print(flush=True)
"""
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's files")


@pytest.fixture
def folder(device, setenv, tmp_path):
    setenv(ANYGPU_CACHE_DIR=tmp_path / "cache", ANYGPU_CACHE_LIMIT=None)
    return tmp_path / "cache"


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_costs_only_time(device, folder, monkeypatch, call, code):
    original, refused = getattr(os, call), []

    def refuse(path, *arguments, **named):
        if not str(path).endswith(".partial"):
            return original(path, *arguments, **named)
        refused.append(path)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, refuse)
    x = whole(99)
    assert_same(computed(Device(device.info, device.profile), lambda x: x * 3, x), [x * 3])
    assert refused and not list(folder.glob("*/*"))


def test_two_writers_that_are_killed_leave_whole_files(folder):
    command = [sys.executable, "-c", WRITER, NAME]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        reads = [cache.read(NAME) for _ in range(50)]
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    for data in (*reads, cache.read(NAME)):
        assert data == data[:1] * (1 << 20)


def test_what_a_killed_writer_left_is_swept_once_it_is_old(folder):
    cache.write(NAME, b"x")
    old, new = (folder / FOLDER / f"tmp{x}.partial" for x in ("old", "new"))
    for file in (old, new):
        file.write_bytes(b"half")
    os.utime(old, (time.time() - 7200,) * 2)
    cache.trim()
    assert (old.exists(), new.exists(), cache.read(NAME)) == (False, True, b"x")


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(folder, setenv):
    setenv(ANYGPU_CACHE_LIMIT="100K")
    names = [f"{FOLDER}/{cache.digest(k)}.binary" for k in range(30)]
    for age, name in enumerate(names):
        cache.write(name, bytes(10_000))
        os.utime(folder / name, (age, age))
        assert cache.read(names[0])
    assert cache.usage()[1] <= 100 << 10
    assert [bool(cache.read(x)) for x in (names[1], names[-1])] == [False, True]


@posix
def test_a_file_that_others_could_have_written_is_not_loaded(folder):
    cache.write(NAME, b"code")
    assert [x.stat().st_mode & 0o077 for x in (folder, folder / FOLDER, folder / NAME)] == [0] * 3
    assert cache.read(NAME) == b"code"
    (folder / NAME).chmod(0o666)
    assert cache.read(NAME) is None


@posix
def test_a_pipe_in_a_files_place_is_not_waited_for(folder):
    (folder / FOLDER).mkdir(parents=True)
    os.mkfifo(folder / NAME)
    assert cache.read(NAME) is None
