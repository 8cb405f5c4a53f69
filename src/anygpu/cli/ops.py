"""`anygpu ops`."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from anygpu.cli.common import print_table
from anygpu.cli.main import CommandError
from anygpu.ir import dtypes
from anygpu.messages import counted
from anygpu.tensorflow.loading import startup

HEADING = "## Ops and types\n"
_GROUPS = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="only ops with this in the name")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument("--page", type=Path, help="for developers: rewrite the list in this page")


def _short(types: Sequence[str]) -> str:
    words = sorted(types, key=lambda name: (name.rstrip("0123456789"), len(name), name))
    for group, members in reversed(_GROUPS.items()):
        if (names := {x.name for x in members}) <= set(words):
            words = [group, *(x for x in words if x not in names)]
    return ", ".join(words) or "-"


def section(ops: Mapping[str, Sequence[str]]) -> str:
    """The generated part of docs/ops.md."""
    rows = "".join(f"| `{op}` | {_short(types)} |\n" for op, types in ops.items())
    return f"{HEADING}\n{len(ops)} ops run on the device.\n\n| Op | Types |\n|---|---|\n{rows}"


def _rewrite(page: Path, ops: Mapping[str, Sequence[str]]) -> None:
    try:
        before, heading, _ = page.read_text().partition(HEADING)
        if not heading:
            raise CommandError(f"{page} has no heading {HEADING.strip()!r}")
        page.write_text(before + section(ops))
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot rewrite {page}: {error}") from None


def run(options: argparse.Namespace) -> int:
    if not importlib.util.find_spec("tensorflow"):
        raise CommandError("the list of ops needs TensorFlow: pip install tensorflow")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    startup.keep_stock()
    from anygpu.tensorflow.diagnostics.coverage import supported

    ops = supported()
    if options.page:
        _rewrite(options.page, ops)
        return 0
    patterns = [f"*{word.lower()}*" for word in options.words] or ["*"]
    ops = {x: ops[x] for x in ops if any(fnmatch.fnmatchcase(x.lower(), p) for p in patterns)}
    if not ops:
        raise CommandError(f"no op on the device matches {' or '.join(options.words)}")
    if options.json:
        print(json.dumps(ops, indent=2))
    else:
        print_table(("Op", "Types"), [(op, _short(types)) for op, types in ops.items()])
        print(f"{counted(len(ops), 'op')} on the device. Any other falls back to the CPU.")
    return 0
