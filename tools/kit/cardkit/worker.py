"""One part's items, in a process that may be lost. `supervisor` has the protocol."""

from __future__ import annotations

import faulthandler
import importlib
import json
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import TypeAlias

from cardkit.supervisor import GOOD, Result

Items: TypeAlias = dict[str, Callable[[], Result]]


class Skipped(Exception):
    """This machine cannot do an item, or a whole part, and that is no fault."""


def _ending(error: Exception) -> Result:
    if isinstance(error, Skipped):
        return {"status": "skipped", "reason": str(error)}
    reason = " ".join(f"{type(error).__name__}: {error}".split())
    return {"status": "failed", "reason": reason, "log": traceback.format_exc().splitlines()[-30:]}


def serve(listing: Callable[[], Items], path: str, first: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    with open(path, "a", encoding="utf-8", buffering=1) as lines:
        try:
            items = listing()
        except Exception as error:
            print(json.dumps(_ending(error)), file=lines)
            return
        print(json.dumps(list(items)), file=lines)
        for item in list(items.values())[first:]:
            start = time.monotonic()
            try:
                result = item()
            except Exception as error:
                result = _ending(error)
            print(json.dumps(result | {"took": time.monotonic() - start}), file=lines)
            if result["status"] not in GOOD:
                return


def main() -> None:
    part, path, first = sys.argv[1:]
    module, function = part.split(":")
    serve(lambda: getattr(importlib.import_module(module), function)(), path, int(first))
