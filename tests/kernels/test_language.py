"""The kernel language: what it refuses, and that what it prints computes what was written."""

from __future__ import annotations

import operator
import random
import re
from pathlib import Path

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.compiler.program import compile_graph
from anygpu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from anygpu.ir.symbolic.sizes import Axis
from anygpu.kernels import schedules
from anygpu.kernels.language import (
    FLOAT,
    INT,
    LONG,
    Builder,
    Fragment,
    Operands,
    Tile,
    call,
    index,
    select,
    subgroups,
    types,
)
from anygpu.kernels.schedules import families
from anygpu.kernels.work import Buffer


class Given:
    def __init__(self):
        self.kernel = kernel = Builder()
        self.real, self.reals = (kernel.variable("x", FLOAT.wide(n), 0) for n in (1, 4))
        self.whole, self.long = (kernel.variable("x", type_, 0) for type_ in (INT, LONG))
        self.source = kernel.buffer(Buffer(FLOAT32, 8))
        self.target = kernel.buffer(Buffer(FLOAT32, 8), written=True)
        self.fragment = Fragment(kernel, Tile(2, 1, FLOAT.wide(4), "fma"))


MISTAKES = {
    "float and int": lambda x: x.real + x.whole,
    "int and long": lambda x: x.whole * x.long,
    "scalar and vector": lambda x: x.real * x.reals,
    "two widths": lambda x: x.reals - x.real.splat(8),
    "a fraction as an int": lambda x: x.whole + 0.5,
    "the remainder of floats": lambda x: x.real % x.real,
    "true division of ints": lambda x: x.whole / 2,
    "a narrowing assignment": lambda x: x.whole.set(index(3)),
    "a position as a float": lambda x: x.real + Axis("i", 4).expr(),
    "a function of mixed types": lambda x: call("fmax", x.real, x.whole),
    "unlike branches": lambda x: select(x.whole, x.real, x.reals),
    "a vector that selects scalars": lambda x: select(x.reals < 0, x.real, x.real),
    "a vector as a condition": lambda x: x.kernel.when(x.reals < 0),
    "a Python branch": lambda x: bool(x.whole < 1),
    "a float as a subscript": lambda x: x.source[x.real],
    "a store of another type": lambda x: x.target.store(0, x.whole),
    "a store to an input": lambda x: x.source.store(0, x.real),
    "a lane past the end": lambda x: x.reals.lane(4),
    "bits of another size": lambda x: x.real.reinterpret(LONG),
    "a float as a lane": lambda x: subgroups.Wave(x.kernel, 8).shuffle(x.real, x.real),
    "a fragment's operand": lambda x: x.fragment.multiply_add(
        Operands(lambda _: x.whole, lambda _: x.reals)
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_type_error_shows_while_the_kernel_is_generated(mistake):
    given = Given()
    with pytest.raises(TypeError, match=r"cannot take|is no|not known in Python|written=True"):
        mistake(given)


def test_statements_that_c_would_misread_are_refused():
    kernel = Builder()
    kernel.variable("row", INT, 0)
    with pytest.raises(ValueError, match="would hide a variable"):
        kernel.define(Axis("row", 4), 0)
    with kernel.scope(), pytest.raises(ValueError, match="outside loops and branches"):
        kernel.array("shared", FLOAT, 4, "local")
    with pytest.raises(ValueError, match="follow a branch"):
        kernel.otherwise()


@pytest.fixture
def run(device_as, monkeypatch):
    """Runs `write(kernel, source, target, item)` in place of the schedule of a map."""

    def run(write, array, group=0):
        def schedule(work, title, profile):
            kernel, (store,) = Builder(), work.stores
            source = kernel.buffer(store.element.operands[0].buffer)
            write(kernel, source, kernel.buffer(store.buffer, True), kernel.item(array.size))
            return [kernel.finish(title, array.size, array.size, group)]

        monkeypatch.setattr(families, "schedule", schedule)
        return computed(device_as("gfx803"), operator.neg, array)

    return run


OPERATORS = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]


def expression(draw, x, choose, depth):
    """The same draws give the same tree, of a kernel's values or of NumPy's."""
    if not depth:
        return x + draw.randint(0, 9)
    a, b = (expression(draw, x, choose, draw.randrange(depth)) for _ in range(2))
    match draw.randrange(9):
        case 0:
            return -a
        case 1:
            return choose(a < b, a, ~b)
        case 2:
            return (a << 3) // (b | 1)
    return draw.choice(OPERATORS)(a, b)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_printing_keeps_the_order_of_operations_and_the_width_of_each(run, dtype):
    seeds, x = range(60), whole(60 * 16, dtype=dtype, low=0, high=256)

    def write(kernel, source, target, item):
        for seed in seeds:
            with kernel.when(index(item % len(seeds)).equals(seed)):
                target[item] = expression(random.Random(seed), source[item], select, 5)

    columns = x.reshape(-1, len(seeds)).T
    expected = [expression(random.Random(seed), columns[seed], np.where, 5) for seed in seeds]
    assert_same(run(write, x), [np.stack(expected, 1).ravel()])


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64, np.float64])
def test_a_shuffle_reads_another_lane_of_its_wave(run, dtype):
    def write(kernel, source, target, item):
        wave = subgroups.Wave(kernel, 16)
        target[item] = wave.shuffle(source[item], 15 - wave.lane)

    x = (np.arange(-64, 64) * 0x1_0000_0003).astype(dtype)
    assert_same(run(write, x, group=64), [x.reshape(-1, 16)[:, ::-1].ravel()])


@pytest.mark.parametrize("profile", ["cpu8", "gfx803"])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_one_setting_chooses_what_holds_16_bit_floats(device_as, monkeypatch, profile, dtype):
    def function(x):
        return x * x + x

    device, x = device_as(profile), whole(8, 36, dtype=dtype)
    monkeypatch.setattr(types, "HALF_ARITHMETIC", FLOAT64)
    assert (
        "const double" in compile_graph(graph_of(function, [x]), device.profile).kernels[0].source
    )
    assert_same(computed(device, function, x), [function(x)])


def test_no_schedule_writes_opencl():
    files = list(Path(schedules.__file__).parent.rglob("*.py"))
    opencl = re.compile(r'__local|__global|#pragma|CLK_|;"(?!")|language\.printer')
    assert files and [x.name for x in files if opencl.search(x.read_text())] == []
