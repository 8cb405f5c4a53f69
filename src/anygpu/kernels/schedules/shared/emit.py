"""Writing elements as statements, one at a time or as vectors along an axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from anygpu.ir.dtypes import INT64, DType, computed_in
from anygpu.ir.sizes import Atom, Axis, Size, leaves, same, substitute
from anygpu.kernels.language import functions
from anygpu.kernels.language.code import Code
from anygpu.kernels.language.functions import Spelling
from anygpu.kernels.profile import Profile
from anygpu.kernels.work import Buffer, Element, Lookup, Store, elements_of, stride


class Emitter:
    """Statements for one C scope. What does not vary along `axis` stays scalar."""

    def __init__(
        self,
        code: Code,
        renamed: Mapping[Atom, Size] | None = None,
        axis: Axis | None = None,
        width: int = 1,
    ) -> None:
        self.code, self.renamed, self.width = code, renamed or {}, width
        self.axis = axis if width > 1 else None
        self.spelling = Spelling(width, code.helpers)
        self._scalar = Spelling(1, code.helpers)
        self._names: dict[Element, str] = {}
        self._vectors: set[Element] = set()
        self._totals: Sequence[str] = ()

    def value(self, element: Element) -> str:
        """The element at the emitter's full width."""
        for needed in elements_of([element], self._names):
            self._names[needed] = self._compute(needed)
        return self._wide(element)

    def provide(self, element: Element, name: str) -> None:
        """A scalar that is at hand already."""
        self._names[element] = name

    def run(self, stores: Sequence[Store], *totals: str) -> None:
        """The totals are at full width. Every load comes first, since a store may be in place."""
        self._totals = totals
        values = [self.value(store.element) for store in stores]
        loaded = {x.detail for x in self._names if x.kind == "load"}
        for store, value in zip(stores, values, strict=True):
            dtype, offset = store.buffer.dtype, substitute(store.offset, self.renamed)
            buffer, offset = self.code.address(store.buffer, offset, written=True)
            raw = self.spelling.to_memory(value, dtype)
            if store.buffer not in loaded and self._streams(store.buffer, offset):
                vector = f"{functions.memory_type(dtype)}{self.width}"
                self.code.line(
                    f"STREAM({raw}, (__global {vector} *)({buffer} + ({self._index(offset)})));"
                )
                continue
            if self.width == 1 or self._is_contiguous(offset):
                self.code.line(self.write(raw, buffer, self._index(offset)))
                continue
            lanes = self.code.variable(f"{functions.memory_type(dtype)}{self.width}", raw)
            at = self._lane_offsets(offset)
            for lane in range(self.width):
                self.code.line(f"{buffer}[{at}.s{lane:x}] = {lanes}.s{lane:x};")

    def _streams(self, buffer: Buffer, offset: Size) -> bool:
        """Whole, aligned vectors of a result that no cache could keep need not be read first."""
        if (
            self.axis is None
            or buffer.dtype.itemsize * self.width < 32
            or not self.code.streams(buffer)
        ):
            return False
        return self._is_contiguous(offset) and same((offset - self.axis.expr()) % self.width, 0)

    def read(self, pointer: str, at: str) -> str:
        return (
            f"{pointer}[{at}]" if self.width == 1 else f"vload{self.width}(0, {pointer} + ({at}))"
        )

    def write(self, value: str, pointer: str, at: str) -> str:
        if self.width == 1:
            return f"{pointer}[{at}] = {value};"
        return f"vstore{self.width}({value}, 0, {pointer} + ({at}));"

    def _wide(self, element: Element) -> str:
        name = self._names[element]
        return name if element in self._vectors else self.spelling.splat(name, element.dtype)

    def _compute(self, element: Element) -> str:
        if element.kind == "constant":
            return functions.constant(element.detail, element.dtype)
        offset = substitute(element.offset, self.renamed)
        is_vector = self.width > 1 and (
            element.kind == "total"
            or self.axis in [*leaves(offset)]
            or any(operand in self._vectors for operand in element.operands)
        )
        if is_vector:
            self._vectors.add(element)
        spelling = self.spelling if is_vector else self._scalar
        operands = [self._wide(x) if is_vector else self._names[x] for x in element.operands]
        match element.kind:
            case "total":
                return self._totals[element.detail or 0]
            case "position":
                self.code.reach(offset)
                text = self._position(offset, spelling)
            case "load":
                text = spelling.from_memory(self._load(element, offset, is_vector), element.dtype)
            case "apply":
                text = spelling.apply(element.detail, operands, element.operands[-1].dtype)
            case "cast":
                text = spelling.cast(operands[0], element.operands[0].dtype, element.dtype)
            case "bitcast":
                text = spelling.bitcast(operands[0], element.operands[0].dtype, element.dtype)
        return self.code.variable(spelling.type(element.dtype), text)

    def _load(self, element: Element, offset: Size, is_vector: bool) -> str:
        buffer, offset = self.code.address(element.detail, offset)
        if not is_vector:
            return f"{buffer}[{self._index(offset)}]"
        if self._is_contiguous(offset):
            return self.read(buffer, self._index(offset))
        at = self._lane_offsets(offset)
        lanes = ", ".join(f"{buffer}[{at}.s{lane:x}]" for lane in range(self.width))
        return f"({functions.memory_type(element.dtype)}{self.width})({lanes})"

    def _is_contiguous(self, offset: Size) -> bool:
        assert self.axis is not None
        step = stride(offset, self.axis)
        gathers = any(isinstance(x, Lookup) and x.element in self._vectors for x in leaves(offset))
        return step is not None and same(step, 1) and not gathers

    def _index(self, offset: Size) -> str:
        return self.code.index(offset, self._axis_name)

    def _axis_name(self, axis: Axis) -> str:
        if not isinstance(axis, Lookup):
            return axis.name
        width = self.width if axis.element in self._vectors else 1
        wide, last = functions.register_type(INT64, width), self.code.index(axis.extent - 1)
        clamped = f"clamp({self._names[axis.element]}, ({wide})(0), ({wide})({last}))"
        return f"to_index({functions.suffix(width)}, {clamped})"

    def _lanes(self, axis: Axis) -> str:
        if axis != self.axis:
            return self._axis_name(axis)
        return f"({axis.name} + (indices({self.width}))({', '.join(map(str, range(self.width)))}))"

    def _lane_offsets(self, offset: Size) -> str:
        vector = f"indices({self.width})"
        return self.code.variable(vector, self.code.index(offset, self._lanes, vector), "at")

    def _position(self, offset: Size, spelling: Spelling) -> str:
        """In 64 bits: unlike an offset, the value of a position is not bounded by a buffer."""
        wide = spelling.type(INT64)
        return self.code.index(
            offset,
            lambda axis: f"convert_{wide}((indices({spelling.suffix}))({self._lanes(axis)}))",
            wide,
        )


def aligned(
    code: Code, renamed: Mapping[Atom, Size], axis: Axis, chunk: Size, width: int
) -> Emitter:
    """For the vector at `chunk * width`. Knowing that start, remainders often stay contiguous."""
    lane = Axis(code.variable("index", "0", "lane"), width)
    return Emitter(code, {**renamed, axis: chunk * width + lane.expr()}, lane, width)


def prefetch(code: Code, element: Element, at: Mapping[Atom, Size]) -> None:
    """For reads that jump further than a CPU's own prefetcher follows."""
    for load in elements_of([element]):
        if load.kind == "load" and not load.operands:
            offset = code.index(substitute(load.offset, at))
            code.line(f"PREFETCH({code.buffer(load.detail)} + ({offset}));")


def vector_width(profile: Profile, extent: Size, dtype: DType | None = None) -> int:
    """The widest CPU vector that an axis fills."""
    width = profile.simd_width // (2 if dtype and computed_in(dtype).itemsize == 8 else 1)
    while isinstance(extent, int) and width > extent:
        width //= 2
    return width


def sweep(
    code: Code,
    renamed: Mapping[Atom, Size],
    axis: Axis,
    bounds: tuple[Size, Size],
    width: int,
    body: Callable[[Emitter], None],
) -> None:
    """Run `body` along an axis: in vectors, then singly. The start is a multiple of the width."""
    name = axis.name
    with code.block():
        code.line(f"index {name} = {code.index(bounds[0])};")
        code.line(f"const index {name}end = {code.index(bounds[1])};")
        with code.block(f"for (; {name} + {width} <= {name}end; {name} += {width})"):
            body(Emitter(code, renamed, axis, width))
        if not same(axis.extent % width, 0):
            code.line("ROLLED")
            with code.block(f"for (; {name} < {name}end; {name}++)"):
                body(Emitter(code, renamed))
