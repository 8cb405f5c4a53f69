"""Making a failing program small."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from programs.grammar import BLOCK, Program, Term, simplest
from programs.source import text_of


def shrunk(program: Program, fails: Callable[[Program], bool]) -> Program:
    """One that still fails, and that no single simplification leaves failing."""
    tried = {text_of(program)}
    while True:
        for candidate in _simpler_programs(program):
            if (text := text_of(candidate)) not in tried:
                tried.add(text)
                if fails(candidate):
                    program = candidate
                    break
        else:
            return program


def _simpler_programs(program: Program) -> Iterator[Program]:
    sizes = program.sizes
    for k in reversed(range(len(sizes)) if len(sizes) > 1 else []):
        yield replace(program, sizes=sizes[:k] + sizes[k + 1 :])
    yield replace(program, has_gradients=False)
    yield from (replace(program, body=x) for x in _simpler_terms(program.body))
    yield replace(program, is_aliased=False)


def _simpler_terms(term: Term) -> Iterator[Term]:
    def with_parts(k: int, new: tuple[Term, ...]) -> Term:
        return replace(term, parts=term.parts[:k] + new + term.parts[k + 1 :])

    if term.kind == BLOCK:
        yield from (with_parts(k, ()) for k in range(len(term.parts)))
        for k, statement in enumerate(term.parts):
            yield from (with_parts(k, x.parts) for x in statement.parts if x.kind == BLOCK)
    elif term.kind != "statement":
        yield simplest(term.kind)
        yield from (x for x in term.parts if x.kind == term.kind)
    for k, part in enumerate(term.parts):
        yield from (with_parts(k, (x,)) for x in _simpler_terms(part))
