"""Writing the text of one step: statements, loops and index arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anygpu.ir.positions import unravel
from anygpu.ir.ranges import magnitudes
from anygpu.ir.sizes import Atom, Axis, Call, Size, Turn, by_position, hint, never_negative, same
from anygpu.kernels.section import Access, Binding, Section
from anygpu.kernels.work import Buffer

CACHE_BYTES = 16 << 20  # what a CPU's last-level cache is taken to hold


class Code:
    def __init__(self, unsigned: bool = False) -> None:
        """`unsigned` divides positions as such, which halves the instructions on a GPU."""
        self._unsigned = unsigned
        self.lines: list[str] = []
        self.helpers: dict[str, None] = {}
        self._depth = 0
        self._buffers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._sizes: dict[str, tuple[str, Size]] = {}
        self._extents: list[Size] = []
        self._turns: dict[Turn, bool] = {}  # whether each is an argument, and not a loop's own
        self._variables = 0
        self._bindings: Binding | None = None
        self._accesses: list[Access] = []

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        outer = self._bindings
        yield
        self._bindings = outer
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, axis: Axis, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        self._extents.append(axis.extent)
        if isinstance(axis, Turn):
            self._turns[axis] = False
        name = axis.name
        advance = f"{name}++" if same(step, 1) else f"{name} += {self.index(step)}"
        first, end = self.index(start), self.index(stop)
        with self.block(f"for (index {name} = {first}; {name} < {end}; {advance})"):
            self._bindings = Binding(self._bindings, name, start, stop, step)
            yield axis.expr()

    def variable(self, c_type: str, text: str, stem: str = "v") -> str:
        self._variables += 1
        name = f"{stem}{self._variables}"
        self.line(f"const {c_type} {name} = {text};")
        return name

    def pointer(self, c_type: str, name: str, base: str, offset: Size) -> None:
        """`offset` counts the elements of `base`."""
        target = f"__global {c_type} *"
        self.line(f"{target}const {name} = ({target})({base} + ({self.index(offset)}));")

    def define(self, axis: Axis, position: Size) -> Size:
        self.line(f"const index {axis.name} = {self.index(position)};")
        self._bindings = Binding(self._bindings, axis.name, position)
        return axis.expr()

    def reach(self, position: Size) -> None:
        """Note a position that is an element's value: no buffer's size bounds it."""
        self._extents.extend(magnitudes(position))

    def widen(self, lane: Axis) -> None:
        """Note that an access which depends on this axis covers all of it."""
        self._bindings = Binding(self._bindings, lane.name, 0, lanes=int(lane.extent))

    def decode(self, axes: Sequence[Axis], flat: Size) -> None:
        """Define the axes from a position in their row-major product."""
        coordinates = unravel(flat, tuple(axis.extent for axis in axes))
        for axis, coordinate in zip(axes, coordinates, strict=True):
            self.define(axis, coordinate)

    def buffer(self, buffer: Buffer, written: bool = False) -> str:
        if written:
            self._written.add(buffer)
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def named(self, name: str) -> Buffer:
        return next(buffer for buffer, own in self._buffers.items() if own == name)

    def streams(self, buffer: Buffer) -> bool:
        """Whether a CPU should write a buffer past its caches."""
        return hint(buffer.nbytes) > CACHE_BYTES

    def address(self, buffer: Buffer, offset: Size, written: bool = False) -> tuple[str, Size]:
        """The pointer and the offset through which an element is reached."""
        self._accesses.append(Access(buffer, offset, written, self._bindings))
        return self.buffer(buffer, written), offset

    def index(
        self,
        position: Size,
        name: Callable[[Axis], str] = lambda axis: axis.name,
        cast: str = "index",
    ) -> str:
        """C for a position. Whatever depends on symbols alone becomes an argument."""
        terms = []
        for varying, factor in sorted(by_position(position).items(), key=lambda term: not term[0]):
            factors = [self._atom(atom, name, cast) for atom in varying]
            if not (factors and same(factor, 1)):
                factors.append(self._size(factor))
            terms.append(" * ".join(factors))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        return self._sizes.setdefault(str(size), (f"n{len(self._sizes)}", size))[0]

    def _atom(self, atom: Atom, name: Callable[[Axis], str], cast: str) -> str:
        if isinstance(atom, Turn):
            self._turns.setdefault(atom, True)
        if isinstance(atom, Axis):
            return name(atom)
        assert isinstance(atom, Call)
        texts = [self.index(operand, name, cast) for operand in atom.operands]
        if atom.function in ("min", "max"):
            return f"{atom.function}(({cast})({texts[0]}), ({cast})({texts[1]}))"
        a, b = (text if text.isidentifier() or text.isdigit() else f"({text})" for text in texts)
        if all(map(never_negative, atom.operands)):
            if self._unsigned and cast == "index":
                divisor = b if b.isdigit() else f"(uindex){b}"
                return f"(index)((uindex){a} {atom.function[0]} {divisor})"
            return f"({a} {atom.function[0]} {b})"
        floored = f"(({a} % {b} + {b}) % {b})"  # C rounds towards zero
        return floored if atom.function == "%" else f"(({a} - {floored}) / {b})"

    def finish(self, title: str, items: Size, effort: Size, group: int = 0) -> Section:
        given = [turn for turn, is_argument in self._turns.items() if is_argument]
        return Section(
            title,
            (*(f"const index {x.name} = {self._size(x.expr())};" for x in given), *self.lines),
            tuple(self._buffers),
            frozenset(self._written),
            tuple(size for _, size in self._sizes.values()),
            tuple(self.helpers),
            items,
            group,
            effort,
            tuple(self._extents),
            accesses=tuple(self._accesses),
        )
