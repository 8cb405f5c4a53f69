"""A program as Python text. `harness` supplies the names that the text does not define."""

from __future__ import annotations

import re
from collections.abc import Iterable

from programs.grammar import BRANCH, LOOPS, NO_CONDITION, Program, Term

_FIRST_VALUES = {
    "t": "tf.constant(0)",
    "i": "tf.constant(1)",
    "j": "tf.shape(r)[0]",
    "items": "new_items(h)",
}


def text_of(program: Program) -> str:
    body = _block(program.body)
    used = set(re.findall(r"\w+", "\n".join(body)))
    start = [f"{name} = {value}" for name, value in _FIRST_VALUES.items() if name in used]
    results = [x.replace("items", "items.stack()") for x in _assigned(program.body)]
    lines = [
        f"SIZES, MODE = {list(program.sizes)}, {program.mode!r}",
        f"GRADIENTS, ALIASED = {program.has_gradients}, {program.is_aliased}",
        "def program(a, b, r, h, ids, k):",
        *_indented([*start, *body, f"return [{', '.join(results)}]"]),
    ]
    return "\n".join(lines) + "\n"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _expression(term: Term) -> str:
    """A remainder gets brackets where the template might bind tighter."""
    parts = map(_expression, term.parts)
    return term.template.format(*(f"({x})" if re.search(r"% \d$", x) else x for x in parts))


def _assigned(term: Term) -> list[str]:
    own = re.findall(r"^(\w+) = ", term.template)
    return sorted({*own, *(name for part in term.parts for name in _assigned(part))})


def _block(block: Term) -> list[str]:
    return [line for statement in block.parts for line in _statement(statement)]


def _function(name: str, parameters: list[str], body: Term, results: list[str]) -> list[str]:
    lines = [*_block(body), f"return [{', '.join(results)}]"]
    return [f"def {name}({', '.join(parameters)}):", *_indented(lines)]


def _statement(term: Term) -> list[str]:
    names = _assigned(term)
    if term.template == BRANCH:
        condition, then, otherwise = term.parts
        defaults = [f"{x}={x}" for x in names]
        return [
            *_function("then", defaults, then, names),
            *_function("otherwise", defaults, otherwise, names),
            f"[{', '.join(names)}] = branch({_expression(condition)}, then, otherwise)",
        ]
    if term.template in LOOPS:
        (start, test, following), (bound, further, body) = LOOPS[term.template], term.parts
        if further.template != NO_CONDITION:
            test = f"({test}) & ({_expression(further)})"
        # A bound that the body could move might never be reached, so it is taken beforehand.
        condition = f"lambda {', '.join(['t', *names])}, end=end: {test.format('end')}"
        first = ", ".join([start.format("end"), *names])
        return [
            *_function("body", ["t", *names], body, [following, *names]),
            f"end = {_expression(bound)}",
            f"[{', '.join(['_', *names])}] = loop({condition}, body, [{first}])",
        ]
    return [_expression(term)]
