"""The device as TensorFlow sees it: variables, memory, threads, and the kernels that it lacks."""

from __future__ import annotations

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from anygpu.runtime.devices import drivers
from anygpu.runtime.devices.capacity import usable_memory

X = np.arange(12, dtype=np.float32).reshape(3, 4)
pytestmark = pytest.mark.usefixtures("plugin")
modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "function"])


def test_the_two_devices_have_their_own_schedules(plugin):
    assert [x.profile.name for x in plugin.devices.values()] == ["cpu", "gfx803"]


@modes
def test_tensors_pass_between_devices(mode):
    def function(x):
        with tf.device("/GPU:0"):
            y = x + 1
        with tf.device("/GPU:1"):
            return y * y

    np.testing.assert_array_equal(mode(function)(tf.constant(X)), (X + 1) ** 2)


def test_one_variable_passed_twice(gpu):
    @tf.function(input_signature=[tf.TensorSpec([], tf.resource)] * 3)
    def update(*handles):
        last = []
        for handle in handles:
            # TensorFlow orders only the ops on one handle by itself.
            with tf.control_dependencies(last):
                seen = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
                last = [tf.raw_ops.AssignAddVariableOp(resource=handle, value=seen)]

    with tf.device(gpu):
        a, b, c = (tf.Variable(X) for _ in range(3))
        for variables in ((a, b, c), (a, a, b), (a, b, a), (a, b, c)):
            update(*(x.handle for x in variables))
    np.testing.assert_array_equal([a, b, c], [64 * X, 16 * X, 4 * X])


def test_one_variable_as_two_slots_of_an_optimizer(gpu):
    with tf.device(gpu):
        weights, slot = tf.Variable(X), tf.Variable(X * 0)
        zero = {"grad": X * 0, "rho": 0.5, "momentum": 0.5, "lr": 1.0, "epsilon": 1.0}
        tf.raw_ops.ResourceApplyRMSProp(var=weights.handle, ms=slot.handle, mom=slot.handle, **zero)
    np.testing.assert_array_equal([weights, slot], [X, X * 0])


@modes
def test_an_update_leaves_an_earlier_read_alone(gpu, mode):
    def update():
        before = variable.read_value()
        variable.assign_add(before + 1)
        return before

    with tf.device(gpu):
        source = tf.constant(X)
        variable, function = tf.Variable(source), mode(update)
        reads = [source, function(), function(), variable]
    np.testing.assert_array_equal(reads, [X, X, 2 * X + 1, 4 * X + 3])


def test_threads_lose_no_update():
    a, b = tf.Variable(np.zeros(5000, np.float32)), tf.Variable(np.zeros(5000, np.float32))
    steps = [
        lambda pair=pair: [x.assign_add(tf.ones(5000), read_value=False) for x in pair] and None
        for pair in ((a, b), (b, a))
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: step(), [*steps, *map(tf.function, steps)] * 50))
    np.testing.assert_array_equal([a, b], np.full((2, 5000), 200))


def variants(x):
    """The gradient of a list that is used twice adds lists, and starts from one of zeros."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[4])
        twice = tf.add_n([items, items, tf.raw_ops.ZerosLike(x=items)])
        y = tf.raw_ops.TensorListStack(input_handle=twice, element_shape=[4], element_dtype=x.dtype)
    return y, tape.gradient(y, x)


def loop_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        rows = tf.map_fn(lambda row: row * row, x)
        y = tf.cond(x[0, 1] > 0, lambda: rows * x, lambda: rows)
    return tape.gradient(y, x)


def as_int32(x):
    return tf.cast(x, tf.int32)


# Ops whose kernels are shared out between TensorFlow and anygpu by type.
SHARED = {
    "int32 unstack": lambda x: tf.unstack(as_int32(x)),
    "float unstack": lambda x: tf.unstack(x, axis=1),
    "int64 unstack": lambda x: tf.unstack(tf.cast(x, tf.int64)),
    "int32 fill": lambda x: tf.fill(tf.shape(x), as_int32(x)[1, 1]),
    "int32 fill, int64 sizes": lambda x: tf.fill(tf.shape(x, tf.int64), as_int32(x)[1, 1]),
    "float fill, int64 sizes": lambda x: tf.fill(tf.shape(x, tf.int64), x[1, 1]),
    "int32 arithmetic": lambda x: tf.reduce_prod(tf.stack([as_int32(x) // 2 + 1] * 2)[:, 1:], 0),
    "int32 product": lambda x: tf.matmul(as_int32(x), as_int32(x), transpose_b=True),
    "int32 sum": lambda x: tf.reduce_sum(tf.tile(as_int32(x), [2, 1]), 0),
    "a shape from data": lambda x: tf.ones(as_int32(x)[0, 2:] * 2) * x[1, 1],
    "variants": variants,
    "loop gradient": loop_gradient,
}


@modes
@pytest.mark.parametrize("name", SHARED)
def test_shared_kernels(name, mode):
    with tf.device("/CPU:0"):
        expected = tf.nest.flatten(SHARED[name](tf.constant(X)))
    with tf.device("/GPU:0"):
        actual = tf.nest.flatten(mode(SHARED[name])(tf.constant(X)))
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)


XLA_OPS = {
    "slice": (lambda x: xla.dynamic_slice(x, [1, 1], [2, 2]), X[1:, 1:3]),
    "pad": (lambda x: xla.pad(x, 0.0, [1, 0], [0, 2], [0, 0]), np.pad(X, [(1, 0), (0, 2)])),
    "sort": (lambda x: xla.sort(-x), np.sort(-X)),
}


@pytest.mark.parametrize("jit_compile", [None, True])
@pytest.mark.parametrize("name", XLA_OPS)
def test_ops_that_only_xla_has(fallbacks, name, jit_compile):
    function, expected = XLA_OPS[name]
    function = tf.function(function, jit_compile=True) if jit_compile else function
    np.testing.assert_array_equal(function(tf.constant(X)), expected)


def test_memory_is_counted_and_comes_back():
    def used(which="current"):
        return tf.config.experimental.get_memory_info("GPU:0")[which]

    gc.collect()
    tf.ones(3) * 2  # TensorFlow keeps the constants
    tf.config.experimental.reset_memory_stats("GPU:0")
    before, size = used(), 4 << 22
    tensor = tf.ones(size // 4) * 2
    assert size <= used() - before < 3 * size
    del tensor
    assert used() <= before
    assert used("peak") >= before + size


def test_sync_devices_waits_for_the_queue(plugin):
    opencl, x = drivers.opencl(), tf.ones((1500, 1500))
    tf.matmul(x, x)
    event = opencl.enqueue_marker(plugin.devices[0]._queue)
    tf.matmul(x, x)
    tf.test.experimental.sync_devices()
    assert event.command_execution_status == opencl.command_execution_status.COMPLETE


@modes
def test_the_process_goes_on_after_running_out_of_memory(mode):
    def update(size):
        variable.assign_add(1.0)
        return tf.fill([size, size], variable.read_value())

    variable, function = tf.Variable(0.0), mode(update)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        function(tf.constant(1 << 20))
    variable.assign(0.0)
    np.testing.assert_array_equal(function(tf.constant(2)), np.ones((2, 2)))


def test_batches_are_prefetched_to_the_device():
    dataset = tf.data.Dataset.from_tensor_slices(X)
    rows = list(dataset.apply(tf.data.experimental.prefetch_to_device("/GPU:0")))
    assert rows[0].device.endswith("GPU:0")
    np.testing.assert_array_equal([row * 2 for row in rows], X * 2)


def test_a_step_that_cannot_fit_says_so_at_once_and_changes_nothing(plugin):
    count, there = tf.Variable(0.0), usable_memory(plugin.infos[0])

    @tf.function
    def step(rows):
        count.assign_add(1.0)
        return [tf.fill([rows, 1024], count + k) for k in range(8)]

    with pytest.raises(tf.errors.ResourceExhaustedError, match=rf"needs \d+ bytes.* has {there} "):
        step(tf.constant(there // 4096 // 6))
    assert step(tf.constant(2))[0][0, 0] == 1
