"""Whether a package has the source that a speed patch was written for.

The hash is of text, since bytecode and syntax trees differ between Pythons. Line endings,
docstrings, blank lines and lines of comment do not count.
"""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import json
import re
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path

from anygpu.tensorflow.patches.speed import catalog

KNOWN = Path(__file__).with_name("known_hashes.json")  # tools/patch_hashes.py writes it
Root = Path | zipfile.Path  # what holds a package: site-packages, or a wheel
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def known() -> dict[str, dict[str, str]]:
    """For each patch, its hashes, each with the releases that have it."""
    table: dict[str, dict[str, str]] = json.loads(KNOWN.read_bytes())
    return table


def installed(package: str) -> Path | None:
    """The folder from which Python would import the package."""
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parents[1] if spec and spec.origin else None


def is_known(patch: catalog.SpeedPatch) -> bool:
    root = installed(patch.package)
    try:
        return root is not None and digest(patch, root) in known()[patch.name]
    except (OSError, SyntaxError, ValueError):  # no known release has such a file
        return False


def known_releases(patch: catalog.SpeedPatch) -> str:
    versions = " ".join(known()[patch.name].values()).split()
    versions.sort(key=lambda x: [*map(int, re.findall(r"\d+", x))])
    return f"{versions[0]} to {versions[-1]}"


def digest(patch: catalog.SpeedPatch, root: Root) -> str:
    return hashlib.sha256("\n".join(source(patch, root)).encode()).hexdigest()[:16]


def source(patch: catalog.SpeedPatch, root: Root) -> Iterator[str]:
    """The lines that are hashed."""
    for module, names in patch.sources.items():
        file = root / f"{module.replace('.', '/')}.py"
        text = file.read_text(encoding="utf-8") if file.is_file() else ""
        for name in names.split():
            yield f"# {module}: {name}"
            yield from _code(_definition(text, name))


def _definition(text: str, name: str) -> str:
    """The text of `function`, `Class` or `Class.method`. Parsing whole files would slow imports."""
    for depth, part in enumerate(name.split(".")):
        indent = " {1,4}" if depth else ""
        head = rf"^(?:{indent}@.*\n)*({indent})(?:def|class) {part}\b"
        if not (found := re.search(head, text, re.MULTILINE)):
            return ""
        end = re.compile(rf"^ {{0,{len(found[1])}}}[^\s#)]", re.MULTILINE).search(text, found.end())
        text = text[found.start() : end.start() if end else None]
    return text


def _code(definition: str) -> Iterator[str]:
    """Parsing also raises if the definition was cut short."""
    text = textwrap.dedent(definition)
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node, clean=False) is not None:
            for number in range(node.body[0].lineno - 1, node.body[0].end_lineno or 0):
                lines[number] = ""
    yield from (x.rstrip() for x in lines if x.strip() and not x.lstrip().startswith("#"))
