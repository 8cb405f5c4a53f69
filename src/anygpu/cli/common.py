"""What the commands share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anygpu.cli.main import CommandError
from anygpu.runtime.devices import discovery
from anygpu.runtime.devices.info import DeviceInfo
from anygpu.settings import settings


def best_device() -> tuple[DeviceInfo, str]:
    """A GPU if there is one, else the CPU device; and the ANYGPU_VISIBLE_DEVICES that names it."""
    found, wanted = discovery.survey(), settings().visible_devices
    if wanted is None:
        wanted = "0" if any(device.is_gpu for device in found.devices) else "cpu"
    if not (chosen := discovery.select(found, wanted)):
        raise CommandError(f"the visible devices are set to {wanted!r}, which hides them all")
    return chosen[0], wanted


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` is aligned right."""
    table = Table(box=box.ASCII, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading[0] == ">" else "left")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(table)
