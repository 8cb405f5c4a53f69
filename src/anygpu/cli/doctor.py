"""`anygpu doctor`."""

from __future__ import annotations

import argparse
import sys
import textwrap

from anygpu.doctor.findings import FAILED, findings
from anygpu.doctor.machine import this_machine


def run(_: argparse.Namespace) -> int:
    states = []
    for finding in findings(this_machine()):
        states.append(finding.state)
        _print(f"{finding.state:8}{finding.subject}: {finding.text}")
        for fix in finding.fixes:
            _print(f"{'':8}Fix: {fix}.")
    if FAILED in states:
        print("\nTensorFlow cannot use anygpu yet. Mend what FAILED, and run this again.")
        return 1
    print("\nanygpu works. `anygpu run SCRIPT` shows what a script does on the device.")
    return 0


def _print(line: str) -> None:
    wrapped = textwrap.fill(
        line, 100, subsequent_indent=" " * 10, break_long_words=False, break_on_hyphens=False
    )
    print(wrapped if sys.stdout.isatty() else line, flush=True)
