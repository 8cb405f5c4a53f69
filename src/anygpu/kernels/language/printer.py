"""The printer: all OpenCL C comes from here, apart from the fixed text in `library`."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from anygpu.ir.dtypes import FLOAT32
from anygpu.ir.symbolic import sizes
from anygpu.ir.symbolic.sizes import (
    Atom,
    Axis,
    Iteration,
    Size,
    by_position,
    ceil_div,
    never_negative,
    same,
)
from anygpu.kernels.language.library import floor_division
from anygpu.kernels.language.types import INDEX, Type, memory_type
from anygpu.kernels.language.values import Call, Lanes, Name, Number, Operation, Position, Value
from anygpu.kernels.profile import Profile
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer

# How many iterations to unroll. A "rolled" loop is not vectorised either. None leaves it open.
Unroll: TypeAlias = int | Literal["fully", "rolled"] | None

# How tightly text binds. Bitwise operators get more brackets than C needs, for the reader.
_ANY, _LOGICAL, _BITWISE, _COMPARISON, _SUM, _PRODUCT, _PREFIX, _PRIMARY = range(8)
_BINARY = {  # the level of the result, and the least of each operand
    **dict.fromkeys(("&&", "||"), (_LOGICAL, _COMPARISON, _COMPARISON)),
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), (_BITWISE, _PREFIX, _PREFIX)),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), (_COMPARISON, _SUM, _SUM)),
    **dict.fromkeys(("+", "-"), (_SUM, _SUM, _PRODUCT)),
    **dict.fromkeys(("*", "/", "//", "%"), (_PRODUCT, _PRODUCT, _PREFIX)),
}
_PROMOTED = frozenset(map(Type, ("char", "uchar", "short", "ushort")))  # C computes these as int
_FLOORED = {"//": "floor_quotient", "%": "floor_remainder"}  # see `floor_division`
_PRAGMAS = {"fully": "#pragma unroll", "rolled": "ROLLED"}


class Counter(NamedTuple):
    name: Name
    start: Value
    stride: Value


class Ending(NamedTuple):
    """How a block is closed."""

    allows_else: bool = False
    directive: str = ""


def suffix(width: int) -> str:
    return "" if width == 1 else str(width)


@functools.cache
def type_name(type_: Type) -> str:
    name, width, space = type_
    if width > 1:
        name = f"indices({width})" if name == "index" else f"{name}{width}"
    return f"__{space} {name}*" if space else name


def _number(number: float, type_: Type) -> str:
    name = type_.scalar
    if type_.is_float:
        if math.isfinite(real := float(number)):
            if real == -1:  # compilers turn a product with it into a negation
                return f"NEGATED({_number(1, type_)})"
            if name == "double":
                return repr(real)
            return f"{real}f" if abs(real) in (0, 1) else f"{FLOAT32.type(real)!s}f"
        return f"({name})({'NAN' if math.isnan(real) else '-INFINITY' if real < 0 else 'INFINITY'})"
    whole = int(number)
    if name == "index" or (name == "int" and whole > -(2**31)):
        return str(whole)
    return f"({name}){whole}" if abs(whole) < 2**31 else f"({name}){whole % 2**64:#x}ul"


class Printer:
    """Writes one section, and gathers the sizes and the definitions that its text needs.

    Each statement is printed at once. Kept as trees, they would keep the garbage collector busy.
    """

    def __init__(self, unsigned: bool) -> None:
        self._unsigned = unsigned
        self._lines: list[str] = []
        self._indent = ""
        self._after_branch = -1  # the number of lines at which an `else` may come
        self._sizes: dict[str, tuple[str, Size]] = {}
        self._definitions: dict[str, None] = {}
        self._iterations: dict[Iteration, None] = {}
        self._indices: dict[str, str] = {}  # the text of positions, which schedules repeat

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(size for _, size in self._sizes.values())

    @property
    def definitions(self) -> tuple[str, ...]:
        return tuple(self._definitions)

    def section(self, own: Container[Axis]) -> tuple[str, ...]:
        """The iteration of a loop that is not the section's `own` comes as an argument."""
        if self._indent:
            raise ValueError("a loop or a branch is still open")
        given = (x for x in self._iterations if x not in own)
        return (*(f"const index {x.name} = {self._size(x.expr())};" for x in given), *self._lines)

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def declare(self, name: Name, initial: Value | None, is_constant: bool) -> None:
        """For a pointer, `is_constant` is about what it points to."""
        declared = f"{'const ' * is_constant}{type_name(name.type)} {name.name}"
        self._line(f"{declared};" if initial is None else f"{declared} = {self._text(initial)};")

    def declare_array(self, address: Name, length: int, aligned: bool, zeroed: bool) -> None:
        scalar, width, space = address.type
        if space == "local" and self._indent:
            raise ValueError(f"the local array {address.name} must be outside loops and branches")
        self._line(
            f"{'__local ' * (space == 'local')}{type_name(Type(scalar, width))} {address.name}"
            f"[{length}]{' __attribute__((aligned(64)))' * aligned}{' = {0}' * zeroed};"
        )

    def assign(self, target: Value, value: Value) -> None:
        self._line(f"{self._text(target)} = {self._text(value)};")

    def perform(self, call: Value) -> None:
        self._line(f"{self._text(call)};")

    def jump(self, kind: Literal["continue", "break"]) -> None:
        self._line(f"{kind};")

    def barrier(self, orders_global_memory: bool) -> None:
        fences = "CLK_LOCAL_MEM_FENCE" + " | CLK_GLOBAL_MEM_FENCE" * orders_global_memory
        self._line(f"barrier({fences});")

    def _open(self, header: str) -> None:
        self._line(f"{header}{{")
        self._indent += "  "

    def close(self, ending: Ending) -> None:
        self._indent = self._indent[2:]
        self._line("}")
        if ending.directive:
            self._lines.append(ending.directive)
        if ending.allows_else:
            self._after_branch = len(self._lines)

    def open_branch(self, condition: Value | str | None) -> Ending:
        """On a value, or on a special instruction. Without a condition it is only a scope."""
        if isinstance(condition, str):
            self._lines.append(f"#ifdef HAS_{condition.upper()}")
        self._open(f"if ({self._text(condition)}) " if isinstance(condition, Value) else "")
        return Ending(condition is not None, "#endif" * isinstance(condition, str))

    def open_else(self) -> Ending:
        if self._after_branch != len(self._lines):
            raise ValueError("`otherwise` must directly follow a branch")
        if self._lines[-1] != "#endif":
            self._open("else ")
            return Ending()
        self._lines[-1] = "#else"
        self._open("")
        return Ending(directive="#endif")

    def open_loop(self, test: Value, unroll: Unroll, counter: Counter | None = None) -> Ending:
        if isinstance(unroll, int):
            self._line(f"#pragma unroll {unroll}")
        elif unroll:
            self._line(_PRAGMAS[unroll])
        if counter is None:
            self._open(f"while ({self._text(test)}) ")
        else:
            name, by = counter.name.name, self._text(counter.stride)
            first = f"{type_name(counter.name.type)} {name} = {self._text(counter.start)}"
            advance = f"{name}++" if by == "1" else f"{name} += {by}"
            self._open(f"for ({first}; {self._text(test)}; {advance}) ")
        return Ending()

    def _text(self, value: Value, least: int = _ANY) -> str:
        """In brackets, if it binds less tightly than `least`."""
        if isinstance(value, Name):
            return value.name
        if isinstance(value, Operation):
            text, level = self._operation(value)
        elif isinstance(value, Position):
            text = self._position(value.size, value.type, value.axes)
            level = _PRIMARY if text.isidentifier() or text.isdigit() else _SUM
        elif isinstance(value, Number):
            text, level = _number(value.number, value.type), _PREFIX
        elif isinstance(value, Lanes):
            which = f"s{value.which:x}" if isinstance(value.which, int) else value.which
            return f"{self._text(value.vector, _PRIMARY)}.{which}"
        else:
            assert isinstance(value, Call)
            for definition in value.definitions:
                self._definitions[definition] = None
            return f"{value.function}({', '.join(map(self._text, value.operands))})"
        return text if level >= least else f"({text})"

    def _operation(self, operation: Operation) -> tuple[str, int]:
        type_, operands, text = operation.type, operation.operands, self._text
        first, last = operands[0], operands[-1]
        match operation.operator:
            case "element":
                return f"{text(first, _PRIMARY)}[{text(last)}]", _PRIMARY
            case "vector":
                return f"({type_name(type_)})({', '.join(map(text, operands))})", _PREFIX
            case "cast":
                return f"({type_name(type_)}){text(first, _PREFIX)}", _PREFIX
            case "load":
                return f"vload{type_.width}(0, {text(first)})", _PRIMARY
            case "store":
                return f"vstore{type_.width}({text(first)}, 0, {text(last)})", _PRIMARY
            case "convert" if type_.scalar == "index":
                return f"to_index({suffix(type_.width)}, {text(first)})", _PRIMARY
            case "convert":
                return f"convert_{type_name(type_)}({text(first)})", _PRIMARY
            case "reinterpret":
                return f"as_{type_name(type_)}({text(first)})", _PRIMARY
            case "select":
                condition, chosen, otherwise = (text(x, _LOGICAL) for x in operands)
                result, level = f"{condition} ? {chosen} : {otherwise}", _ANY
            case "-" if len(operands) == 1 and type_.is_float:
                return f"NEGATED({text(first)})", _PREFIX
            case symbol if len(operands) == 1:
                result, level = f"{symbol}{text(first, _PRIMARY)}", _PREFIX
            case symbol:
                level, left, right = _BINARY[symbol]
                result = f"{text(first, left)} {symbol.replace('//', '/')} {text(last, right)}"
        return (f"({type_.scalar})({result})", _PREFIX) if type_ in _PROMOTED else (result, level)

    def _position(self, position: Size, type_: Type, axes: Mapping[Axis, Value] | None) -> str:
        """Whatever depends on symbols alone becomes an argument."""
        if isinstance(position, int):
            return str(position)
        if axes or type_ != INDEX:
            return self._sum(position, type_, axes)
        if position.key not in self._indices:
            self._indices[position.key] = self._sum(position, type_, axes)
        return self._indices[position.key]

    def _sum(self, position: Size, type_: Type, axes: Mapping[Axis, Value] | None) -> str:
        terms = []
        fixed: Size | None = None
        for varying, factor in by_position(position).items():
            if not varying:
                fixed = factor
                continue
            term = " * ".join([self._atom(atom, type_, axes) for atom in varying])
            terms.append(term if same(factor, 1) else f"{term} * {self._size(factor)}")
        if fixed is not None:
            terms.append(self._size(fixed))
        return " + ".join(terms).replace("+ -", "- ")

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self._sizes.setdefault(str(size), (f"n{len(self._sizes)}", size))[0]

    def _atom(self, atom: Atom, type_: Type, axes: Mapping[Axis, Value] | None) -> str:
        if isinstance(atom, Axis):
            if axes and atom in axes:
                return self._text(axes[atom], _PRIMARY)
            if isinstance(atom, Iteration):
                self._iterations[atom] = None
            return atom.name
        assert isinstance(atom, sizes.Call)
        texts = [self._position(operand, type_, axes) for operand in atom.operands]
        function = atom.function
        if function in _FLOORED and all(map(never_negative, atom.operands)):
            a, b = (x if x.isidentifier() or x.isdigit() else f"({x})" for x in texts)
            if self._unsigned and type_ == INDEX:
                divisor = b if b.isdigit() else f"(uindex){b}"
                return f"(index)((uindex){a} {function[0]} {divisor})"
            return f"({a} {function[0]} {b})"
        cast = type_name(type_)
        if function in _FLOORED:
            for scalar in ("int", "long") if type_.scalar == "index" else (type_.scalar,):
                self._definitions[floor_division(scalar + suffix(type_.width))] = None
            function = f"JOIN({_FLOORED[function]}_, {cast})"
        return f"{function}(({cast})({texts[0]}), ({cast})({texts[1]}))"


def local_arrays(sections: Iterable[Section]) -> dict[str, None]:
    """Their declarations, which OpenCL wants in a kernel's outermost block."""
    return dict.fromkeys(line for section in sections for line in section.body if _is_local(line))


def _is_local(line: str) -> bool:
    return line.startswith("__local ") and "=" not in line


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _chain_lines(
    chain: Sequence[Section],
    regions: Mapping[Buffer, int],
    names: Mapping[str, str],
    group: int,
    profile: Profile,
    is_alone: bool,
) -> list[str]:
    lines: list[str] = []
    first_item = "get_global_id(0)" if is_alone else f"work_group * {group} + get_local_id(0)"
    for section in chain:
        items = names.get(str(section.items), str(section.items))
        opening = [
            f"__global {'' if buffer in section.written else 'const '}{scalar} *const b{k} = "
            f"(__global {scalar} *)(region{regions[buffer]} + offset{regions[buffer]});"
            for k, buffer in enumerate(section.buffers)
            for scalar in [memory_type(buffer.dtype).scalar]
        ]
        opening += [f"const index n{k} = {names[str(x)]};" for k, x in enumerate(section.sizes)]
        if len(chain) == 1:
            opening.append(f"const index item = {first_item};")
            body = [line for line in section.body if not _is_local(line)]
            if same(section.items % group, 0):
                return [*opening, *body]
            if is_alone:
                return [*opening, f"if (item >= {items}) return;", *body]
            return [*opening, f"if (item < {items}) {{", *_indented(body), "}"]
        start = "get_local_id(0)" if profile.is_gpu else "0"
        opening.append(f"for (index item = {start}; item < {items}; item += {group}) {{")
        inside = [*opening, *_indented(section.body), "}"]
        lines += [f"{{  // {section.title}", *_indented(inside), "}"]
        if profile.is_gpu and section is not chain[-1]:
            lines.append("barrier(CLK_GLOBAL_MEM_FENCE);")
    return lines


def kernel_text(
    chains: Sequence[Sequence[Section]],
    buffers: Sequence[Buffer],
    arguments: Sequence[Size],
    index: Type,
    group: int,
    profile: Profile,
) -> tuple[str, str]:
    """What comes before a kernel's name, and what comes after it. Each chain has work-groups of
    its own."""
    regions = {buffer: k for k, buffer in enumerate(buffers)}
    names = {str(size): f"size{k}" for k, size in enumerate(arguments)}
    sections = [section for chain in chains for section in chain]
    lines = list(local_arrays(sections))
    if len(chains) == 1:
        lines += _chain_lines(sections, regions, names, group, profile, is_alone=True)
    else:  # a launch may come in pieces, whose groups each count from 0
        # Were it signed, Intel's CPU compiler would run `if (item == 0)` once for each vector.
        lines.append(f"uindex work_group = get_global_offset(0) / {group} + get_group_id(0);")
        for chain in chains:
            items = chain[0].items if len(chain) == 1 else 1
            count = str(ceil_div(items, group))
            if not isinstance(items, int):
                count = f"({names[str(items)]} + {group - 1}) / {group}"
            inside = _chain_lines(chain, regions, names, group, profile, is_alone=False)
            lines.append(f"if (work_group < {count}) {{  // {chain[0].title}")
            lines += [*_indented([*inside, "LEAVE;"]), "} REJOIN;", f"work_group -= {count};"]
        del lines[-1]

    parameters = [f"__global char *region{k}, const ulong offset{k}" for k in regions.values()]
    parameters += [f"const long {name}" for name in names.values()]
    attributes = f"reqd_work_group_size({group}, 1, 1)"
    if not profile.is_gpu:  # the code is vectorised already: Intel's compiler must not try again
        attributes += f", vec_type_hint(float{profile.simd_width})"
    waves = ""
    if lanes := max(section.wave for section in sections):
        waves = f" IN_WAVES_OF({lanes})"
        lines.insert(0, f"__local uint exchange[EXCHANGE_WORDS({lanes}, {group})];")
    signature, body = ",\n    ".join(parameters), "".join(f"  {x}\n" for x in lines)
    return (
        f"\n#undef index\n#define index {index.scalar}\n"
        f"#undef NEGATED\n#define NEGATED {'NEGATED_AMID_BARRIERS' if profile.is_gpu else '-'}\n"
        f"__kernel __attribute__(({attributes})){waves}\nvoid ",
        f"(\n    {signature}) {{\n{body}}}\n",
    )
