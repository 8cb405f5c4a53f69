"""Memory, copies and launches."""

from __future__ import annotations

import dataclasses

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.ir import compose
from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.execution import standalone
from anygpu.runtime.native import lib


@pytest.fixture(scope="module", params=["in host memory", "in the driver's memory"])
def memory(request, device):
    """The second is how a GPU's buffers are made."""
    info = dataclasses.replace(device.info, is_gpu=request.param != "in host memory")
    return Device(info, device.profile)


@pytest.mark.parametrize("nbytes", [1, 1000, 3 << 20])
def test_a_write_to_new_memory_survives_a_busy_queue(memory, nbytes):
    arrays, data = [whole(300, 300)] * 2, whole(nbytes, dtype=np.uint8, low=1, high=256)
    graph = graph_of(compose.matmul, arrays)
    with standalone.loaded(memory, graph, standalone.build(memory, graph), [], arrays) as busy:
        for launches in (0, 1, 5) * 10:
            for _ in range(launches):
                busy.launch()
            address = memory.allocate(nbytes)
            memory.write(address, data)
            memory.finish()
            assert_same([memory.read(address, data.shape, data.dtype)], [data])
            memory.release(address)


def test_a_small_write_does_not_keep_its_source(memory):
    arrays = [whole(200, 200)] * 2
    graph = graph_of(compose.matmul, arrays)
    with standalone.loaded(memory, graph, standalone.build(memory, graph), [], arrays) as ready:
        source = np.eye(200, dtype=np.float32)
        ready.launch()
        memory.write(ready.slots[0], source)
        source[:] = 0
        ready.launch()
        assert_same(ready.results(), arrays[:1])


def test_too_large_an_allocation_fails(memory):
    with pytest.raises(MemoryError, match="no room"):
        memory.allocate(memory.info.largest_allocation + 1)


def test_a_heap_that_is_at_its_limit_can_be_compacted(device):
    full, limit = Device(device.info, device.profile), 32 << 20
    first, kept = (lib.ag_allocate_tensor(full.native, size << 20, limit) for size in (7, 7))
    full.write(kept, x := whole(7 << 18))
    lib.ag_release(first)
    assert full.reserved == limit and lib.ag_allocate_tensor(full.native, 25 << 20, limit)
    assert_same([full.read(kept, x.shape, x.dtype)], [x])


def test_released_memory_cannot_be_read(memory):
    address = memory.allocate(8)
    memory.release(address)
    with pytest.raises(DeviceError, match="a copy to the host failed"):
        memory.read(address, [2], np.dtype(np.int32))


def test_long_work_on_a_gpu_is_cut_into_launches(device_as):
    device, a, b = device_as("minimal"), whole(1100, 1500), whole(1500, 1400)
    before = device.launches
    assert_same(computed(device, compose.matmul, a, b), [a @ b])
    assert device.launches - before > 1
