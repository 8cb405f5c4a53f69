"""The sort family on a CPU: by the keys' bytes, or by insertion if few positions are wanted."""

from __future__ import annotations

from anygpu.ir.dtypes import DType
from anygpu.ir.symbolic.sizes import Axis, ceil_div, least
from anygpu.kernels.language import INDEX, INT, Builder, Pointer, Value, all_of, index, minimum
from anygpu.kernels.profile import Profile
from anygpu.kernels.schedules.shared.emit import Emitter
from anygpu.kernels.section import Section
from anygpu.kernels.work import Buffer, Sort, effort, roughly_within

_MOST_INSERTED = 32


def schedule(work: Sort, title: str, profile: Profile) -> list[Section]:
    kernel, rows = Builder(), work.row_count
    items = least(rows, 4 * profile.compute_units)
    inserts = roughly_within(work.count, _MOST_INSERTED)
    room = work.count if inserts else 2 * work.along.extent
    item, share = kernel.item(items), ceil_div(rows, items)

    def scratch(name: str, dtype: DType) -> Pointer:
        memory = kernel.buffer(Buffer(dtype, items * room), written=True)
        return kernel.pointer(name, memory + item * room)

    keys = scratch("keys", work.key.dtype)
    positions = None if inserts else scratch("positions", work.target.dtype)
    with kernel.loop(Axis("row", rows), item * share, least(item * share + share, rows)) as row:
        kernel.decode(work.rows, row)
        result = kernel.pointer(
            "result", kernel.buffer(work.target, written=True) + row * work.count
        )
        if positions is None:
            _insert(kernel, work, keys, result)
        else:
            _by_bytes(kernel, work, keys, positions, result)
    total = rows * work.along.extent * (effort((), work.key) + 8 * work.key.dtype.itemsize)
    return [kernel.finish(title, items, total)]


def _insert(kernel: Builder, work: Sort, keys: Pointer, result: Pointer) -> None:
    wanted = index(work.count)
    with kernel.loop(work.along, 0, work.along.extent) as along:
        position, key = index(along), Emitter(kernel).value(work.key)
        with kernel.when(all_of(position >= wanted, key >= keys[wanted - 1])):
            kernel.continue_()
        place = kernel.variable("place", INDEX, minimum(position, wanted - 1))
        with kernel.while_(all_of(place > 0, keys[place - 1] > key)):
            keys[place] = keys[place - 1]
            result[place] = result[place - 1]
            place -= 1
        keys[place] = key
        result[place] = position.cast(result.element)


def _by_bytes(
    kernel: Builder, work: Sort, keys: Pointer, positions: Pointer, result: Pointer
) -> None:
    """The lowest byte first, to and fro between the halves of the scratch memory."""
    length, differing = index(work.along.extent), kernel.variable("differing", keys.element, 0)
    with kernel.loop(work.along, 0, work.along.extent) as along:
        key = Emitter(kernel).value(work.key)
        keys[along] = key
        positions[along] = index(along).cast(positions.element)
        differing |= key ^ keys[0]
    half, starts = kernel.variable("source", INDEX, 0), kernel.array("starts", INDEX, 256)
    with kernel.count("shift", INT, 0, 8 * work.key.dtype.itemsize, by=8) as shift:

        def digit_of(key: Value) -> Value:
            return kernel.let((key >> shift) & 255, "digit")

        with kernel.when(digit_of(differing).equals(0)):
            kernel.continue_()
        with kernel.count("digit", INT, 0, 256) as digit:
            starts[digit] = 0
        with kernel.count("at", INDEX, half, half + length) as at:
            starts[digit_of(keys[at])] += 1
        following = kernel.variable("following", INDEX, length - half)
        with kernel.count("digit", INDEX, 0, 256) as digit:
            found = kernel.let(starts[digit], "found")
            starts[digit] = following
            following += found
        with kernel.count("at", INDEX, half, half + length) as at:
            own = digit_of(keys[at])
            place = kernel.let(starts[own], "place")
            starts[own] = place + 1
            keys[place] = keys[at]
            positions[place] = positions[at]
        half.set(length - half)
    with kernel.count("at", INDEX, 0, work.count) as at:
        result[at] = positions[half + at]
