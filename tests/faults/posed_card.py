"""The runtime on a posed card. No TensorFlow. Each check needs the card that its test names."""

from __future__ import annotations

import contextlib
import random

import numpy as np
import pytest
from graphs import assert_same, graph_of, whole

from anygpu.runtime.device import Device, DeviceError
from anygpu.runtime.devices import discovery
from anygpu.runtime.devices.capacity import usable_memory
from anygpu.runtime.devices.info import profile_for
from anygpu.runtime.execution import standalone
from anygpu.runtime.native import lib
from faults import layer, run_checks
from faults.cards import MIB
from faults.layer import driver

(INFO,) = discovery.survey().devices
opened = []  # the layer may still name a device's queue


def card():
    opened.append(Device(INFO, profile_for(INFO)))
    return opened[-1]


def tensor(device, nbytes):
    """Its address, or 0."""
    return lib.ag_allocate_tensor(device.native, nbytes, usable_memory(INFO))


@contextlib.contextmanager
def tripling(device):
    x = whole(4096)
    graph = graph_of(lambda x: x * 3, [x])
    with standalone.loaded(device, graph, standalone.build(device, graph), [], [x]) as ready:
        yield ready
        assert_same(ready.results(), [x * 3])


@contextlib.contextmanager
def room_for(nbytes, uncounted=0):
    """Other programs hold the rest of the card."""
    budget = driver.budget
    driver.budget, driver.uncounted_bytes = driver.own_bytes + nbytes, uncounted
    yield
    driver.budget, driver.uncounted_bytes = budget, 0


def check_memory_stays_close_to_use_and_tensors_keep_their_values():
    device, choices, live = card(), random.Random(0), {}
    for number in range(600):
        if len(live) > choices.randrange(120):
            lib.ag_release(freed := choices.choice(list(live)))
            del live[freed]
            continue
        words = int(2 ** choices.uniform(number / 35, 18 + number / 120))  # old holes get too small
        address = tensor(device, 8 * words)
        live[address] = (number, 8 * (words - 1))
        for offset in (0, 8 * (words - 1)):
            device.write(address + offset, np.int64([number]))
        use = lib.ag_device_memory(device.native)
        assert use.tensors == sum(-(-(last + 8) // 256) * 256 for _, last in live.values())
        assert use.reserved - use.peak <= max(0.15 * use.peak, 128 * MIB)
    for address, (number, last) in live.items():
        assert [device.read(address + x, [], np.int64) for x in (0, last)] == [number] * 2
        lib.ag_release(address)
    print(f"{use.reserved >> 20} MiB are reserved for a peak of {use.peak >> 20}")


def check_memory_is_compacted_when_holes_are_of_no_use():
    device, values = card(), [whole(1 << 20) + k for k in range(64)]
    addresses = [tensor(device, x.nbytes) for x in values]
    for address, x in zip(addresses, values, strict=True):
        device.write(address, x)
    for address in set(addresses) - set(addresses[::4]):
        lib.ag_release(address)
    with layer.failing("clEnqueueCopyBuffer", skip=1, code=layer.NO_MEMORY) as failure:
        lib.ag_release(tensor(device, 150 * MIB))
    assert failure.hit and tensor(device, 192 * MIB)
    assert device.reserved <= (256 + 128) * MIB
    for address, x in list(zip(addresses, values, strict=True))[::4]:
        assert_same([device.read(address, x.shape, x.dtype)], [x])


def check_memory_settles_in_a_loop():
    device, made = card(), []
    for _ in range(4):
        for sizes in ([340] * 3, [500] * 2, [100] * 10):
            addresses = [tensor(device, size * MIB) for size in sizes]
            assert all(addresses) and device.reserved <= 1.15 * 1020 * MIB
            for address in addresses:
                lib.ag_release(address)
        made.append(driver.buffers_made)
    assert made[0] == made[-1]


def check_the_largest_allocation_fits_on_an_empty_card():
    device = card()
    for nbytes in (INFO.largest_allocation * 96 // 100, INFO.largest_allocation):
        address = tensor(device, nbytes)
        device.write(address + nbytes - 1, np.uint8([7]))
        assert device.read(address + nbytes - 1, [], np.uint8) == 7
        lib.ag_release(address)
    assert not tensor(device, INFO.largest_allocation + 1)


def check_a_full_card_never_spills():
    for uncounted in (0, 2048 * MIB):
        device = card()
        with room_for(1000 * MIB, uncounted):
            held = [address for _ in range(12) if (address := tensor(device, 100 * MIB))]
            assert len(held) == 9 + bool(uncounted) and not driver.spilled_bytes
            for address in held:
                lib.ag_release(address)
            assert tensor(device, 900 * MIB) and not driver.spilled_bytes


def check_an_apu_goes_on_in_the_hosts_memory():
    device, x = card(), whole(99)
    addresses = [tensor(device, 100 * MIB) for _ in range(10)]
    assert all(addresses) and not driver.spilled_bytes
    assert 0 < driver.own_bytes <= 384 * MIB and driver.host_bytes >= 616 * MIB
    device.write(addresses[-1], x)
    assert_same([device.read(addresses[-1], x.shape, x.dtype)], [x])


def check_launches_make_no_events():
    with tripling(card()) as ready:
        before = driver.events_made
        for _ in range(1000):
            ready.launch()
        assert driver.events_made - before < 100


def check_waits_sleep():
    with tripling(card()) as ready:
        ready.launch()
        driver.item_nanoseconds = 20_000_000 / ready.commands[3]
        before = driver.busy_waits
        for _ in range(30):
            ready.launch()
        ready.results()
        driver.item_nanoseconds = 0
        assert driver.busy_waits == before


def check_a_reset_is_found_by_the_next_download():
    device = card()
    with pytest.raises(DeviceError, match="the device is lost"), tripling(device) as ready:
        ready.launch()
        ready.results()
        driver.is_reset = True
        ready.launch()
    driver.is_reset = False


if __name__ == "__main__":
    run_checks(globals())
