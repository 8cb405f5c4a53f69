"""Reports as one HTML page that loads nothing. Names come from models, so all are escaped."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Sequence
from html import escape

from anygpu.messages import size_text, time_text
from anygpu.reports import advice, text
from anygpu.reports.figures import Figures, Lane, MemoryPlot

_TICKS = 5
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; --line: #8884 }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem } p { margin: .2rem 0 }
table { border-collapse: collapse; width: 100% }
td { padding: .15rem .6rem; border-top: 1px solid var(--line); text-align: right;
     white-space: nowrap; vertical-align: top; font-variant-numeric: tabular-nums }
td:last-child { width: 100%; text-align: left; white-space: normal; overflow-wrap: anywhere }
.rows { max-height: 24rem; overflow-y: auto }
.view { overflow-x: auto; border: 1px solid var(--line) }
.view h3 { position: sticky; left: 0; width: fit-content; margin: .4rem 0 0; padding: 0 .4rem;
           font-size: .8rem }
.lane, .axis { position: relative; height: 1.5rem; overflow: hidden; font-size: .75rem }
.lane div { position: absolute; height: 100%; min-width: 1px; overflow: hidden; line-height: 2;
            white-space: nowrap; text-indent: 3px; color: #000 }
.axis span { position: absolute; border-left: 1px solid var(--line); padding-left: 3px }
.kernels div { background: #6db3f2 } .copies div { background: #7fcf9a }
.builds div { background: #f2c14e } .fallbacks div { background: #f28b82 }
svg { display: block; width: 100%; height: 8rem }
.reserved { fill: #8884 } .used { fill: #6db3f2 }
"""
_SCRIPT = """
for (const section of document.querySelectorAll(".plots")) {
  const view = section.querySelector(".view"), sheet = view.firstElementChild;
  section.querySelector("input").addEventListener("input", (event) => {
    const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
    sheet.style.width = 100 * 2 ** event.target.value + "%";
    view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
  });
}
"""


def of_reports(title: str, reports: Sequence[Figures], notes: Sequence[str] = ()) -> str:
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        *(f"<p>{escape(note)}</p>" for note in notes),
        *(part for report in reports for part in _section(report)),
        f"<script>{_SCRIPT}</script></body></html>",
    ]
    return "\n".join(parts).encode("ascii", "xmlcharrefreplace").decode()


def _section(report: Figures) -> Iterator[str]:
    yield "<section><h2>Device</h2>"
    yield from (f"<p>{escape(line)}</p>" for line in text.summary(report))
    if sentences := list(advice.for_report(report)):
        yield f"<h2>Advice</h2><ul>{''.join(f'<li>{escape(x)}</li>' for x in sentences)}</ul>"
    if report.devices and report.seconds:
        yield from _plots(report)
    for title, rows, _ in text.tables(report):
        yield f'<h2>{escape(title)}</h2><div class="rows"><table>'
        yield from (f"<tr>{''.join(f'<td>{escape(x)}</td>' for x in row)}</tr>" for row in rows)
        yield "</table></div>"
    yield "</section>"


def _plots(report: Figures) -> Iterator[str]:
    yield '<div class="plots"><h2>Timeline and memory</h2>'
    yield '<label>Zoom <input type="range" min="0" max="13" step="0.25" value="0"></label>'
    yield '<div class="view"><div><div class="axis">'
    for tick in range(_TICKS):
        moment = time_text(report.seconds * tick / _TICKS)
        yield f'<span style="left:{tick / _TICKS:.0%}">{moment}</span>'
    yield "</div>"
    for lane in report.timeline:
        yield from _lane(lane, report.seconds)
    for plot in report.memory:
        yield from _memory(plot, report.seconds)
    yield "</div></div></div>"


def _lane(lane: Lane, seconds: float) -> Iterator[str]:
    yield f'<h3>{escape(lane.name)}</h3><div class="lane {escape(lane.name.split()[-1])}">'
    for start, end, busy, count, name in lane.spans:
        place = f"left:{start / seconds:.6%};width:{(end - start) / seconds:.6%}"
        place += f";opacity:{0.3 + 0.7 * busy:.2f}" * (count > 1)
        others = f" and {count - 1:,} more" * (count > 1)
        tip = f"{name}{others}: {time_text((end - start) * busy)} at {start:.4f} s"
        yield f'<div style="{place}" title="{escape(tip)}">{escape(name)}</div>'
    yield "</div>"


def _memory(plot: MemoryPlot, seconds: float) -> Iterator[str]:
    if not plot.points:
        return
    moments, used, reserved = zip(*plot.points, strict=True)
    top = max(*used, *reserved, 1)
    yield (
        f"<h3>{escape(plot.device)} memory: up to {size_text(max(used))} in use (blue) "
        f"and {size_text(max(reserved))} reserved (grey)</h3>"
    )
    yield '<svg class="memory" viewBox="0 0 1000 100" preserveAspectRatio="none" role="img">'
    for name, levels in (("reserved", reserved), ("used", used)):
        steps = (
            f"H{1000 * moment / seconds:.4f}V{100 - 100 * level / top:.2f}"
            for moment, level in zip(moments, levels, strict=True)
        )
        yield f'<path class="{name}" d="M0 100{"".join(steps)}H1000V100Z"/>'
    yield "</svg>"
