"""A failed check: what the script is told, when, and what becomes of its variables."""

from __future__ import annotations

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from anygpu.runtime.counters import counters

TABLE = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
Bad = tf.errors.InvalidArgumentError


def in_a_loop(table, indices):
    def body(k, total):
        return k + 1, tf.tanh(total) + tf.gather(table, indices[k])

    return tf.while_loop(lambda k, _: k < tf.size(indices), body, (0, table[0]))[1]


def by_state(table, indices):
    """Each index depends on the iteration before."""

    def body(k, at, total):
        return k + 1, tf.maximum(at, indices[k]), total + tf.gather(table, at)

    start = 0, tf.zeros([], tf.int64), table[0]
    return tf.while_loop(lambda k, *_: k < tf.size(indices), body, start)[2]


def from_an_array(table, indices):
    rows = tf.TensorArray(tf.float32, 3).unstack(table)

    def body(k, total):
        return k + 1, total + rows.read(tf.cast(indices[k], tf.int32))

    return tf.while_loop(lambda k, _: k < tf.size(indices), body, (0, table[0]))[1]


def asserted_in_a_loop(table, indices):
    def body(k, total):
        tf.Assert(indices[k] < 3, ["the index is", indices[k]])
        return k + 1, total * 2

    return tf.while_loop(lambda k, _: k < tf.size(indices), body, (0, table[0]))[1]


def scattered(table, indices):
    table.scatter_add(tf.IndexedSlices(tf.ones([4, 4]), indices))
    return tf.ones(4)


READERS = {
    "gather": (
        lambda table, indices: tf.reduce_sum(tf.gather(table, indices), 0),
        r"ResourceGather: indices\[1\] is 7, but must be in \[0, 3\).*ANYGPU_OUT_OF_RANGE=ignore",
    ),
    "labels": (
        lambda table, indices: tf.nn.sparse_softmax_cross_entropy_with_logits(
            indices, tf.transpose(table)
        ),
        r"labels\[1\] is 7, but must be in \[0, 3\)",
    ),
    "divisor": (
        lambda _, indices: tf.cast(12 // (indices - 7), tf.float32),
        r"FloorDiv: y\[1\] is 0",
    ),
    "scatter": (scattered, r"ResourceScatterAdd: indices\[1\] is 7"),
    "loop": (in_a_loop, r"indices is 7, but must be in \[0, 3\)"),
    "state": (by_state, r"indices is 7, but must be in \[0, 3\)"),
    "array": (from_an_array, r"TensorListGetItem: index is 7, but must be in \[0, 3\)"),
    "assertion": (asserted_in_a_loop, r"assertion failed: \[the index is\] \[7\]"),
}


class Trainer:
    def __init__(self, device, reader):
        with tf.device(device):
            self.variables = table, total = tf.Variable(TABLE), tf.Variable(np.zeros(4, "f"))

        self._device = device
        self._step = tf.function(lambda x: total.assign_add(reader(table, x)), autograph=False)

    def step(self, *indices):
        with tf.device(self._device):
            return self._step(tf.constant(indices, tf.int64))

    def state(self):
        return [x.numpy() for x in self.variables]


@pytest.mark.parametrize("name", READERS)
def test_the_failed_step_and_later_ones_change_nothing(gpu, name):
    reader, message = READERS[name]
    ours, reference = Trainer(gpu, reader), Trainer("/CPU:0", reader)
    programs = counters.programs
    for trainer in (ours, reference, ours, reference):
        trainer.step(0, 1, 2, 1)
    assert counters.programs - programs <= 1, "it is one cluster"
    failed, later = ours.step(0, 7, 9, 1), ours.step(0, 1, 2, 1)  # the host does not wait
    with pytest.raises(Bad, match=message):
        later.numpy()
    with pytest.raises(Bad):
        Trainer("/CPU:0", reader).step(0, 7, 9, 1)
    for trainer in (ours, reference):
        trainer.step(2, 2, 0, 1)
    for got, want in zip(ours.state(), reference.state(), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
    for spoiled in (failed, later):
        with pytest.raises(Bad, match="has no value"):
            spoiled.numpy()


def test_a_branch_that_is_not_taken_raises_nothing(gpu):
    @tf.function(autograph=False)
    def total(table, indices, limit):
        def body(k, so_far):
            at = indices[k]
            return k + 1, so_far + tf.cond(at < limit, lambda: tf.gather(table, at), lambda: so_far)

        return tf.while_loop(lambda k, _: k < 3, body, (0, table[0]))[1]

    indices = np.int64([1, 9, 2])
    with tf.device(gpu):
        table = tf.constant(TABLE)
        result = total(table, indices, np.int64(3))
        np.testing.assert_array_equal(result, 2 * (TABLE[0] + TABLE[1]) + TABLE[2])
        with pytest.raises(Bad, match="is 9"):
            total(table, indices, np.int64(10)).numpy()


@pytest.mark.parametrize("wild", [-(2**63), -(2**31), -1, 3, 2**32 + 1, 2**63 - 1])
def test_an_index_is_not_cut_short(gpu, wild):
    with tf.device(gpu), pytest.raises(Bad, match=rf"indices\[1, 0\] is {wild},"):
        tf.gather_nd(TABLE, np.int64([[1, 0], [wild, 0]])).numpy()


def failed_gather():
    tf.gather(TABLE, np.int64([0, 1])).numpy()  # a program's first run does wait
    return tf.gather(TABLE, np.int64([0, 5]))[0]


def test_eager_updates_after_a_failure_are_held_back(gpu):
    with tf.device(gpu):
        variable = tf.Variable(TABLE[0])
        spoiled = failed_gather()
        variable.assign_add(spoiled)
        variable.assign_add(TABLE[1])
        with pytest.raises(Bad, match="is 5"):
            variable.assign(TABLE[2])
        for update in (variable.assign, variable.assign_sub, lambda x: tf.linalg.qr([x, x])):
            with pytest.raises(Bad, match="has no value"):
                update(spoiled)
        np.testing.assert_array_equal(variable, TABLE[0])


def test_a_thread_gets_no_value_if_another_got_its_error(plugin):
    def read_something_else():
        with pytest.raises(Bad):
            other.numpy()
        was_raised.set()

    with tf.device("/GPU:0"):
        other, was_raised = tf.sin(TABLE), threading.Event()
        spoiled = failed_gather() + 1
    (thread := threading.Thread(target=read_something_else)).start()
    thread.join()
    assert was_raised.is_set()
    np.testing.assert_allclose(other, np.sin(TABLE), atol=1e-6)
    with pytest.raises(Bad, match="is 5"):
        spoiled.numpy()


@pytest.mark.parametrize("read", [np.array, np.asarray, float, lambda x: np.stack([x, x])])
def test_any_read_raises_once(plugin, read):
    with tf.device("/GPU:0"):
        other = tf.cos(0.0)
        failed_gather()
    with pytest.raises(Bad, match="is 5"):
        read(other)
    np.testing.assert_array_equal(read(other), 1)


def test_a_failure_does_not_reach_another_device(plugin):
    with tf.device("/GPU:0"):
        spoiled = failed_gather()
    with tf.device("/GPU:1"), pytest.raises(Bad, match="is 5"):
        tf.Variable(TABLE[0]).assign_add(spoiled)


def test_freed_memory_is_not_spoiled(plugin):
    with tf.device("/GPU:0"):
        for _ in range(3):
            with pytest.raises(Bad):
                failed_gather().numpy()
            fresh = [tf.constant(TABLE[1]), tf.zeros(4), tf.identity(TABLE[1]) * 2]
            np.testing.assert_array_equal(fresh, np.outer([1, 0, 2], TABLE[1]))


def test_more_runs_than_the_host_keeps_track_of(plugin):
    trainer = Trainer("/GPU:0", READERS["gather"][0])
    for _ in range(1100):
        trainer.step(0, 0, 0, 0)
    with pytest.raises(Bad, match="is 3"):
        trainer.step(0, 0, 3, 0)
        for _ in range(1100):
            trainer.step(0, 0, 0, 0)
    np.testing.assert_array_equal(trainer.state()[1], 4400 * TABLE[0])


def test_a_step_that_counts_on_the_host_fails_in_its_own_call(plugin):
    count = tf.Variable(0)

    @tf.function
    def step(indices):
        count.assign_add(1)
        return tf.gather(TABLE, indices)

    for _ in range(2):
        step(np.int64([1]))
    with pytest.raises(Bad, match="is 4"):
        step(np.int64([4]))


@pytest.mark.parametrize("verbose", [0, 1])
def test_fit_stops_at_a_bad_label_and_can_go_on(plugin, verbose):
    def trained(labels):
        keras.utils.set_random_seed(0)
        layers = keras.layers.Embedding(5, 3), keras.layers.Dense(4, "softmax")
        model = keras.Sequential([keras.Input([], dtype="int64"), *layers])
        model.compile("adam", "sparse_categorical_crossentropy")
        tokens = np.arange(len(labels)) % 5
        return model, lambda: model.fit(tokens, labels, 2, shuffle=False, verbose=verbose)

    labels = np.int64([0, 1, 2, 3, 3, 2, 1, 4, 0, 0, 1, 1])
    with tf.device("/CPU:0"):
        reference, fit = trained(labels[:6])
        fit()
    with tf.device("/GPU:0"):
        model, fit = trained(labels)
        with pytest.raises(Bad, match=r"labels\[1\] is 4, but must be in \[0, 4\)"):
            fit()
        assert int(model.optimizer.iterations) == 3
        for got, want in zip(model.get_weights(), reference.get_weights(), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-6)
        labels[7] = 3
        assert np.isfinite(fit().history["loss"][0])


def test_an_error_that_nothing_reads_fails_the_script(python):
    script = """
        import tensorflow as tf
        for index in (1, 3):
            tf.gather([1.0, 2.0], [index])
        print("the end")
    """
    ended = python(script, status=1)
    assert "the end" in ended.stdout
    assert "indices[0] is 3, but must be in [0, 2)" in ended.stderr


def test_the_switch_gives_what_cuda_documents(python):
    script = """
        import numpy as np, tensorflow as tf
        wild = np.array([-(2**63), -(2**31), -1, 1, 3, 2**32 + 1, 2**63 - 1])
        table, rows = np.arange(1.0, 13, dtype="f").reshape(3, 4), np.ones((7, 4), "f")
        variable, trained, slot = tf.Variable(table), tf.Variable(table), tf.Variable(table)

        @tf.function(autograph=False)
        def access(table, rows, indices):
            variable.scatter_add(tf.IndexedSlices(rows, indices))
            tf.raw_ops.ResourceSparseApplyMomentum(
                var=trained.handle, accum=slot.handle, lr=-1.0, momentum=0.0,
                grad=rows, indices=indices,
            )
            return [tf.gather(table, indices), tf.gather_nd(table, indices[:, None])], [
                tf.tensor_scatter_nd_add(table, indices[:, None], rows),
                table + tf.math.unsorted_segment_sum(rows, indices, 3),
            ]

        reads, writes = access(*map(tf.constant, (table, rows, wild)))
        np.testing.assert_array_equal(reads, [table[1] * (wild == 1)[:, None]] * 2)
        written = [*writes, variable.numpy(), trained.numpy()]
        np.testing.assert_array_equal(written, [table + np.float32([[0], [1], [0]])] * 4)
        with np.testing.assert_raises(tf.errors.InvalidArgumentError):
            tf.nn.sparse_softmax_cross_entropy_with_logits(wild, rows).numpy()
    """
    python(script, ANYGPU_OUT_OF_RANGE="ignore", ANYGPU_PROFILE="gfx803")


@pytest.mark.parametrize("shape", [[1], [3]])
def test_a_condition_must_be_a_scalar(gpu, shape):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def branch(x):
        return tf.cond(x > 0, lambda: x + 1, lambda: x * 2)

    def outcome(device):
        try:
            with tf.device(device):
                return branch(tf.ones(shape)).numpy().tolist()
        except Bad:
            return "refused"

    assert outcome(gpu) == outcome("/CPU:0")


@pytest.mark.parametrize("shares", [False, True], ids=["apart", "shared"])
def test_a_table_that_decays_before_its_scatter_is_updated_whole_or_not_at_all(plugin, gpu, shares):
    start = np.arange(40 * 70, dtype=np.float32).reshape(40, 70)

    def states(device):
        with tf.device(device):
            moment, other, weights = (tf.Variable(start + k) for k in range(3))

            @tf.function
            def step(rows, checked):
                updates = tf.gather(weights, rows) + tf.gather(start[0], checked)
                new = tf.tensor_scatter_nd_add(moment / 2, rows[:, None], updates)
                source = new if shares else tf.reverse(other, [0])
                other.assign(tf.tensor_scatter_nd_sub(source, rows[:, None], updates))
                weights.assign_sub(moment.assign(new))

            rows = tf.constant([3, 39, 3])
            step(rows, tf.constant(1))
            with pytest.raises(Bad):
                step(rows, tf.constant(70))
                weights.numpy()
            step(rows - 1, tf.constant(2))
            return [x.numpy() for x in (moment, other, weights)]

    np.testing.assert_array_equal(states(gpu), states("/CPU:0"))
