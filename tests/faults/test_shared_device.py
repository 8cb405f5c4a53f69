"""Threads that share devices, without TensorFlow, whose own locks ThreadSanitizer cannot see."""

from __future__ import annotations

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from graphs import assert_same, graph_of, whole

from anygpu.runtime.device import Device
from anygpu.runtime.execution import standalone
from anygpu.runtime.native import lib


@pytest.mark.parametrize("is_gpu", [False, True], ids=["host memory", "the driver's memory"])
def test_threads_allocate_copy_and_launch_at_once(device, is_gpu):
    shared = Device(dataclasses.replace(device.info, is_gpu=is_gpu), device.profile)
    sizes = (9, 80_000)  # a small upload is staged, and a large one is not
    graphs = {n: graph_of(lambda x: x * 3, [whole(n)]) for n in sizes}
    programs = {n: standalone.build(shared, graph) for n, graph in graphs.items()}

    def work(number):
        size = sizes[number % 2]
        x = whole(size) + number
        with standalone.loaded(shared, graphs[size], programs[size], [], [x]) as ready:
            for _ in range(20):
                ready.launch()
            assert_same(ready.results(), [x * 3])
            assert shared.reserved >= 2 * x.nbytes

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(64)))
    assert (shared.launches, shared.reserved) == (64 * 20, 0)


@pytest.mark.parametrize("is_gpu", [False, True], ids=["host memory", "the driver's memory"])
def test_tensors_move_while_threads_use_them(device, is_gpu):
    """Under so low a limit, a larger tensor fits only after the regions have been compacted."""
    shared = Device(dataclasses.replace(device.info, is_gpu=is_gpu), device.profile)
    graph = graph_of(lambda x: x * 3, [whole(999)])
    program, limit = standalone.build(shared, graph), 40 << 20
    one_at_a_time = threading.Lock()

    def work(number):
        x = whole(999) + number
        with standalone.loaded(shared, graph, program, [], [x]) as ready:
            for slot in range(2):
                ready.slots[slot] = lib.ag_allocate_tensor(shared.native, x.nbytes, limit)
            shared.write(ready.slots[0], x)
            for mebibytes in range(30, 39, 2):
                ready.launch()
                with one_at_a_time:
                    large = lib.ag_allocate_tensor(shared.native, mebibytes << 20, limit)
                    assert large
                    lib.ag_release(large)
                assert_same(ready.results(), [x * 3])
            for slot in range(2):
                lib.ag_release(ready.slots[slot])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))
    assert lib.ag_device_memory(shared.native).tensors == 0
