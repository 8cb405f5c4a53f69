"""The environment variables, read once."""

from __future__ import annotations

import enum
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs


class SettingError(ValueError):
    """A variable has a value that means nothing to anygpu."""


class Log(enum.IntEnum):
    """Each level prints what the ones before it do."""

    SILENT = 0
    NORMAL = 1
    BUILDS = 2
    LAUNCHES = 3
    SOURCE = 4
    IR = 5


class Check(enum.IntEnum):
    """What is compared with TensorFlow's CPU kernels."""

    OFF = 0
    CLUSTERS = 1
    OPS = 2  # no clusters are formed


class OutOfRange(enum.IntEnum):
    """What an index out of range does in a gather or a scatter."""

    RAISE = 0
    IGNORE = 1


@dataclass(frozen=True)
class Settings:
    visible_devices: str | None
    profile: str | None
    strict: bool
    cache_dir: Path
    cache_limit: int  # bytes
    log: Log
    cpu_ops: tuple[str, ...]  # patterns, in lower case
    check: Check
    report_dir: Path | None  # where `anygpu run` collects each process's report
    save_steps: Path | None
    tune_seconds: float | None
    ignores_out_of_range: bool  # a gather gives zeros and a scatter drops the update, as on CUDA
    speed_patches: bool


_TRUTHS = {"false": 0, "no": 0, "off": 0, "true": 1, "yes": 1, "on": 1}
_LOG_WORDS = {"quiet": Log.SILENT, "none": Log.SILENT, "info": Log.BUILDS, "debug": Log.LAUNCHES}


def unquoted(text: str) -> str:
    return text.strip().strip("\"'").strip()


def _read(name: str) -> str | None:
    # `set NAME = "value" ` in a Windows console keeps the quotes and all three spaces.
    loose = (value for key, value in os.environ.items() if key.strip() == name)
    value = os.environ.get(name, next(loose, None))
    return None if value is None else unquoted(value)


def is_set(name: str) -> bool:
    return _read(name) is not None


def _switch(name: str, default: bool = False) -> bool:
    if not (value := (_read(name) or "").lower()):
        return default
    if value not in _TRUTHS and not value.isdecimal():
        raise SettingError(f"{name}={value} is not a number; use 0 or 1")
    return bool(_TRUTHS[value] if value in _TRUTHS else int(value))


def _choice(name: str, levels: type[enum.IntEnum], **others: int) -> int | None:
    if not (value := (_read(name) or "").lower()):
        return None
    named = {level.name.lower(): level.value for level in levels}
    if value.isdecimal():
        return min(int(value), max(named.values()))
    if (level := {**_TRUTHS, **others, **named}.get(value)) is None:
        raise SettingError(f"{name}={value} is unknown; the choices are {', '.join(named)}")
    return level


def _word(name: str, words: type[enum.IntEnum]) -> int | None:
    """For choices that have no order, where a number or "on" could mean either."""
    named = {word.name.lower(): word.value for word in words}
    if (value := (_read(name) or "").lower()) and value not in named:
        raise SettingError(f"{name}={value} is unknown; the choices are {', '.join(named)}")
    return named.get(value)


def _log() -> Log:
    level = _choice("ANYGPU_LOG", Log, **_LOG_WORDS)
    return Log.NORMAL if level is None else Log(level)


def _bytes(name: str, default: int) -> int:
    if not (value := _read(name)):
        return default
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])i?)?b?", value.lower())):
        raise SettingError(f"{name}={value} is not a size; write it as 500M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _seconds(name: str) -> float | None:
    if not (value := _read(name)):
        return None
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", value):
        raise SettingError(f"{name}={value} is not a number of seconds")
    return float(value)


def _folder(name: str) -> Path | None:
    return Path(value).expanduser().absolute() if (value := _read(name)) else None


@functools.cache
def settings() -> Settings:
    visible = _read("ANYGPU_VISIBLE_DEVICES")
    cache = _read("ANYGPU_CACHE_DIR") or platformdirs.user_cache_dir("anygpu", appauthor=False)
    return Settings(
        visible_devices=_read("DML_VISIBLE_DEVICES") if visible is None else visible,
        profile=(_read("ANYGPU_PROFILE") or "").lower() or None,
        strict=_switch("ANYGPU_STRICT"),
        cache_dir=Path(cache).expanduser().absolute(),
        cache_limit=_bytes("ANYGPU_CACHE_LIMIT", 1 << 30),
        log=_log(),
        cpu_ops=tuple(re.findall(r"[^\s,;\"']+", (_read("ANYGPU_CPU_OPS") or "").lower())),
        check=Check(_choice("ANYGPU_CHECK", Check) or 0),
        report_dir=_folder("ANYGPU_REPORT_DIR"),
        save_steps=_folder("ANYGPU_SAVE_STEPS"),
        tune_seconds=_seconds("ANYGPU_TUNE"),
        ignores_out_of_range=_word("ANYGPU_OUT_OF_RANGE", OutOfRange) == OutOfRange.IGNORE,
        speed_patches=_switch("ANYGPU_SPEED_PATCHES", default=True),
    )
