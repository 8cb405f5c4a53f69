"""The runtime on a driver that fails, runs short of memory or is slow. No TensorFlow."""

from __future__ import annotations

import itertools
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from graphs import assert_same, computed, graph_of, whole

from anygpu.ir import compose
from anygpu.runtime import cache
from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.devices import discovery
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.execution import standalone
from faults import layer, run_checks
from faults.layer import driver

SECOND = 10**9
(INFO,) = discovery.select(discovery.survey(), "cpu")
opened = []  # the layer may still name a device's queue


def gpu(profile="minimal", **changes):
    opened.append(Device(layer.as_gpu(INFO, **changes), profile_for(INFO, profile)))
    return opened[-1]


def first_run(**fault):
    """From opening the device to the result. Returns the call that failed."""
    x = whole(99)
    with layer.failing(**fault) as failure:
        try:
            assert_same(computed(gpu(), lambda x: x * 3, x), [x * 3])
        except (DeviceError, MemoryError) as error:
            assert INFO.name in str(error), error
            assert (
                str(failure.code) in str(error)
                or "_OF_RESOURCES" in str(error)
                or ("ALLOCATION_FAILURE" in str(error) or "no room" in str(error))
            ), error
    return failure.hit


def check_every_call_of_a_first_run():
    first_run(times=0)
    hits = Counter()
    for fault in layer.KINDS.values():
        walk = (first_run(skip=skip, **fault) for skip in itertools.count())
        hits.update(itertools.takewhile(bool, walk))
    assert {"clCreateContext", "clCreateProgramWithBinary", "clSetKernelArg"} < set(hits), hits
    assert {"clCreateBuffer", "clEnqueueNDRangeKernel", "clEnqueueReadBuffer"} < set(hits), hits
    print(f"{hits.total()} faults in a first run")


def check_every_call_of_a_build():
    calls = ("clCreateProgramWithSource", "clBuildProgram", "clCreateKernel", "clGetProgramInfo")
    original = cache._path
    for only in calls:
        with tempfile.TemporaryDirectory() as folder:
            cache._path = Path(folder).joinpath
            assert first_run(only=only) == only
            assert first_run(times=0) is None
    cache._path = original


def check_only_an_integrated_gpu_goes_on_in_the_hosts_memory():
    data = whole(1 << 18)
    for is_lazy, shares_memory in itertools.product([False, True], repeat=2):
        device, own, host = gpu(shares_memory=shares_memory), driver.own_bytes, driver.host_bytes
        driver.budget, driver.is_lazy = own + data.nbytes, is_lazy
        addresses = [device.allocate(data.nbytes)]
        assert driver.host_bytes == host
        if shares_memory:
            assert_same(computed(device, lambda x: x * 3, data), [data * 3])
            addresses.append(device.allocate(data.nbytes))
            assert driver.host_bytes == host + data.nbytes
        else:
            with pytest.raises(MemoryError, match="no room"):
                device.allocate(data.nbytes)
        for address in addresses:
            device.write(address, data)
            assert_same([device.read(address, data.shape, data.dtype)], [data])
            device.release(address)
        assert (driver.own_bytes, driver.host_bytes) == (own, host)
    driver.budget = 2**62


def slowed(device, ready, seconds):
    """From now on, all of one run's work-items together take so long."""
    driver.item_nanoseconds, driver.longest_backlog, driver.longest_launch = 0, 0, 0
    items = ready.commands[3]
    driver.item_nanoseconds = seconds * SECOND / items


def check_no_launch_nears_two_seconds():
    device, arrays = gpu(), [whole(1024, 256), whole(256, 1024)]
    graph = graph_of(compose.matmul, arrays)
    with standalone.loaded(device, graph, standalone.build(device, graph), [], arrays) as ready:
        slowed(device, ready, 2.5)
        ready.launch()
        assert_same(ready.results(), [arrays[0] @ arrays[1]])
    driver.item_nanoseconds = 0
    print(
        f"2.5 s of work: {device.launches} launches, the longest {driver.longest_launch / SECOND} s"
    )
    assert 0 < driver.longest_launch < SECOND / 2


def check_the_host_stays_close_to_a_slow_device():
    device, arrays, events = gpu(), [whole(4096)], driver.events
    graph = graph_of(lambda x: x * 3, arrays)
    with standalone.loaded(device, graph, standalone.build(device, graph), [], arrays) as ready:
        slowed(device, ready, 0.005)
        for _ in range(400):
            ready.launch()
        np.testing.assert_array_equal(ready.results()[0], arrays[0] * 3)
    driver.item_nanoseconds = 0
    print(f"2 s of short launches: at most {driver.longest_backlog / SECOND} s was queued")
    assert driver.longest_backlog < SECOND
    assert driver.events == events


if __name__ == "__main__":
    run_checks(globals())
