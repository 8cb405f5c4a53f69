"""Loops, conditionals and lists in graphs, against the CPU."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf
from against_cpu import assert_as_on_the_cpu, noise, with_gradients

from anygpu.tensorflow.execution import planner
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.subgraphs import placement

X, U = noise(4, 6, 5), noise(5, 5)
GPU = "/GPU:0"
pytestmark = pytest.mark.usefixtures("plugin")
COUNTED, LEFT_TO_THE_EXECUTOR = {}, {}


def among(table):
    return lambda function: table.setdefault(function.__name__, function)


@pytest.fixture
def ops(monkeypatch):
    """The ops that the graph hook has left to TensorFlow's executor."""
    found, original = [], rewrite.form_clusters

    def recording(graph, *rest):
        if changed := original(graph, *rest):
            found.extend(node.op for node in graph.node)
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recording)
    return found


@among(COUNTED)
def scan(x, u):
    return tf.scan(lambda h, row: tf.tanh(row + h @ u), x, tf.zeros_like(x[0]))


@among(COUNTED)
def scan_of_a_pair_in_reverse(x, u):
    return tf.scan(lambda s, row: (s[1] * row, tf.tanh(s[0] @ u)), x, (x[0], x[1]), reverse=True)


@among(COUNTED)
def map_fn(x, u):
    return tf.map_fn(lambda row: tf.nn.softmax(row @ u), x)


@among(COUNTED)
def folds(x, u):
    return [fold(lambda h, row: tf.tanh(h @ u) + row, x) for fold in (tf.foldl, tf.foldr)]


@among(COUNTED)
def slices_by_the_counter(x, u):
    h = x[:, 0]
    for t in tf.range(1, tf.shape(x)[1], 2):
        h = tf.tanh(h @ u + x[:, t] * tf.cast(t, tf.float32) / 4)
    return h


@among(COUNTED)
def counting_down(x, u):
    t, h = tf.shape(x)[0] - 1, x[0]
    while t >= 0:
        h, t = tf.tanh(h @ u) + tf.gather(x, t), t - 1
    return h, t


@among(COUNTED)
def no_steps(x, u):
    h = x[0] @ u
    for _ in tf.range(tf.shape(x)[0] - 4):
        h = h @ u
    return h


@among(COUNTED)
def an_array_that_grows(x, u):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for row in x:
        items = items.write(items.size(), row @ u)
    return items.stack()


@among(COUNTED)
def an_array_that_steps_read_back(x, u):
    items = tf.TensorArray(tf.float32, 6, clear_after_read=False).write(0, x[0]).write(1, x[1])
    for t in tf.range(2, 6):
        items = items.write(t, tf.tanh(items.read(t - 1) @ u) + items.read(t - 2))
    return items.stack()


@among(COUNTED)
def an_array_with_gaps(x, u):
    items = tf.TensorArray(tf.float32, 9, element_shape=[6, 5])
    for t in tf.range(4):
        items = items.write(7 - 2 * t, x[t] @ u)
    return items.stack(), items.read(3)


@among(COUNTED)
def a_condition_on_data(x, u):
    def step(h, row):
        return tf.cond(tf.reduce_sum(row) > 0, lambda: tf.tanh(h @ u), lambda: h * row)

    return tf.scan(step, x)


@among(COUNTED)
def a_condition_on_the_counter(x, u):
    h = x[0]
    for t in tf.range(4):
        h = tf.tanh(h @ u) if t % 2 == 0 else h + x[1]
    return h


@among(LEFT_TO_THE_EXECUTOR)
def a_slice_by_the_counter_in_a_branch(x, u):
    h = x[0]
    for t in tf.range(4):
        h = tf.tanh(h @ u) if t % 2 == 0 else h + x[t]
    return h


@among(COUNTED)
def an_untaken_branch_that_gives_nan(x, u):
    def step(h, row):
        total = tf.reduce_sum(row)
        return tf.cond(total > 0, lambda: h * tf.sqrt(total), lambda: h @ u)

    return tf.scan(step, x)


@among(COUNTED)
def a_condition_at_the_top(x, u):
    return [tf.cond(x[0, 0, 0] * sign > 0, lambda: x @ u, lambda: tf.exp(x)) for sign in (1, -1)]


@among(COUNTED)
def attention_decoder(x, u):
    def step(h, _):
        weights = tf.nn.softmax(tf.reduce_sum(x * (h @ u)[:, None], 2))
        return tf.tanh(tf.reduce_sum(weights[..., None] * x, 1) + h)

    return tf.scan(step, tf.zeros(3), x[:, 0])


@among(LEFT_TO_THE_EXECUTOR)
def nested_scans(x, u):
    def outer(h, rows):
        return tf.scan(lambda g, row: tf.tanh(row + tf.linalg.matvec(u, g)), rows + h)

    return tf.scan(outer, x)


@among(LEFT_TO_THE_EXECUTOR)
def a_shape_that_grows(x, u):
    h = x[0]
    for t in tf.range(3):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(h, tf.TensorShape(None))])
        h = tf.concat([h, tf.tanh(h[-2:] @ u) + x[t, :2]], 0)
    return h


@among(LEFT_TO_THE_EXECUTOR)
def an_end_that_depends_on_data(x, u):
    items, h = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False), x[0]
    while tf.reduce_max(tf.abs(h)) > 0.05:
        h = tf.tanh(h @ u) / 3
        items = items.write(items.size(), h)
        h += items.read(0) * items.read(items.size() - 1)
    return items.stack(), items.read(1)


@among(LEFT_TO_THE_EXECUTOR)
def a_break(x, u):
    h = x[0]
    for t in tf.range(4):
        h += x[t] @ u
        if tf.reduce_max(h) > 2:
            break
    return h


@among(LEFT_TO_THE_EXECUTOR)
def gathered_and_joined_arrays(x, u):
    items = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([2, 0, 3, 1], x)
    for t in tf.range(3):
        items = items.write(t, items.read(t + 1) @ u)
    return items.gather([3, 0]), items.concat()


@among(LEFT_TO_THE_EXECUTOR)
def a_loop_in_a_branch(x, u):
    return tf.cond(x[0, 0, 0] < 9, lambda: scan(x, u), lambda: x)


def traced(function):
    both = with_gradients(tf.function(function))
    return lambda: tf.function(both, autograph=False)(tf.constant(X), tf.constant(U))


@pytest.mark.parametrize("name", COUNTED)
def test_a_counted_loop_and_its_gradient_join_a_cluster(name, ops):
    assert_as_on_the_cpu(GPU, traced(COUNTED[name]))
    assert placement.CLUSTER_OP in ops
    assert "Merge" not in ops


@pytest.mark.parametrize("name", LEFT_TO_THE_EXECUTOR)
def test_other_control_flow_and_its_gradient(name):
    assert_as_on_the_cpu(GPU, traced(LEFT_TO_THE_EXECUTOR[name]))


@pytest.mark.parametrize("function", [scan, a_condition_on_data, attention_decoder])
def test_sizes_that_the_graph_leaves_open(gpu, function):
    def work():
        signature = [tf.TensorSpec([None, None, 5]), tf.TensorSpec([5, 5])]
        step = tf.function(with_gradients(function), signature, autograph=False)
        return [step(noise(*sizes, 5), U) for sizes in [(4, 6), (7, 3), (5, 5), (1, 2)]]

    assert_as_on_the_cpu(gpu, work)


@pytest.mark.parametrize("function", [scan, a_condition_on_data, an_array_that_steps_read_back])
def test_a_tape_over_a_function(function):
    both = with_gradients(tf.function(function))
    assert_as_on_the_cpu(GPU, lambda: both(tf.constant(X), tf.constant(U)))


def until(condition, body):
    def function(x):
        loose = [tf.TensorShape([None] * x.shape.rank)]
        return tf.while_loop(condition, lambda x: [body(x)], [x], loose)

    return function


def counting(formula, start=0, stop=9, stride=1, dtype=tf.int32):
    """Stacks `formula(counter, a size)`."""

    def function(x):
        size, items = tf.shape(x, dtype)[0], tf.TensorArray(tf.float64, 0, dynamic_size=True)

        def body(i, items):
            value = tf.cast(formula(i, size), tf.float64) + tf.cast(x[0, 0] > 9, tf.float64)
            return i + stride, items.write(items.size(), value)

        first = tf.constant(start, dtype)
        return tf.while_loop(lambda i, _: i < stop, body, (first, items))[1].stack()

    return function


def an_array_that_grows_late(x):
    items, t = tf.TensorArray(tf.float32, 2, dynamic_size=True), 0
    while items.size() < tf.shape(x)[0]:
        items, t = items.write(t, x[0]), t + 1
    return items.stack()


def an_array_that_stops_growing(x):
    items, t = tf.TensorArray(tf.float32, 0, dynamic_size=True), 0
    while items.size() < 3 and t < 7:
        items, t = items.write(t % 2, x[0] * tf.cast(t, tf.float32)), t + 1
    return items.stack()


def a_counter_that_wraps_past_its_limit(x):
    i = tf.constant(2**31 - 8)
    while i > 0:
        i, x = i + 3, x * 2
    return i, x


def an_inner_count_from_an_arrays_size(x):
    items = tf.TensorArray(tf.float32, 2, dynamic_size=True, element_shape=[None, 3])
    for _ in tf.range(3):
        for _ in tf.range(items.size()):
            x += 1
        items = items.write(items.size(), x)
    return x


def an_array_that_lags_behind_another(x):
    items = lagging = tf.TensorArray(tf.float32, 4).unstack(tf.stack([x] * 4))
    for t in tf.range(4):
        lagging, items = items, items.write(t, x * tf.cast(t, tf.float32))
    return items.stack(), lagging.stack()


SIZES_AND_COUNTERS = {
    "halving": until(lambda x: tf.shape(x)[0] > 1, lambda x: x[::2] * 2),
    "doubling": until(lambda x: tf.size(x) < 200, lambda x: tf.tile(x, [2, 1])),
    "trimming": until(lambda x: tf.shape(x)[0] > 2, lambda x: x[1:] + x[:-1]),
    "late array": an_array_that_grows_late,
    "full array": an_array_that_stops_growing,
    "lagging array": an_array_that_lags_behind_another,
    "inner count": an_inner_count_from_an_arrays_size,
    "wrapping counter": a_counter_that_wraps_past_its_limit,
    "int32 hash": counting(lambda i, n: (i * 1103515245 + 12345) % 1000),
    "int64 hash": counting(lambda i, n: i * 6364136223846793005 // 2**20, dtype=tf.int64),
    "int64 past int32": counting(lambda i, n: i * 1103515245 // 7 + n, dtype=tf.int64),
    "narrowing": counting(lambda i, n: tf.cast(i * 2**30, tf.int32) // 3, dtype=tf.int64),
    "int8": counting(lambda i, n: tf.cast(tf.cast(i * n * 9, tf.int8), tf.int32) // 2),
    "unsigned": counting(lambda i, n: tf.cast(tf.cast(i - n, tf.uint32), tf.int64) // 2),
    "bits": counting(lambda i, n: tf.bitwise.left_shift(n & 6, i + 24) + i**2 + n**2),
    "size hash": lambda x: tf.cast(tf.shape(x)[0] * 300000007 // 3, tf.float64),
    "size hash as a size": lambda x: x[: tf.size(x) * 100000007 % 5] * 2,
}


@pytest.mark.parametrize("name", SIZES_AND_COUNTERS)
def test_trip_counts_and_integers_are_the_cpus_at_every_size(name):
    def work():
        function = tf.function(SIZES_AND_COUNTERS[name], [tf.TensorSpec([None, 3])])
        return [function(noise(rows, 3)) for rows in (4, 5, 16, 1)]

    assert_as_on_the_cpu(GPU, work, tolerance=0)


def test_a_long_loop_whose_branch_gives_the_counter_as_a_float_is_not_unrolled():
    def function(x):
        total = x[0, 0, 0]
        for t in tf.range(1100):
            total = tf.cast(t, tf.float32) if total % 2 < 1 else tf.constant(4.0)
        return total

    assert_as_on_the_cpu(GPU, lambda: tf.function(function)(tf.constant(X)))


def test_a_loops_condition_runs_once_more_than_its_body():
    def work():
        tests = tf.Variable(0.0)

        def condition(i, x):
            tests.assign_add(1.0)
            return i < 3

        run = tf.function(lambda x: tf.while_loop(condition, lambda i, x: (i + 1, x * 2), (0, x)))
        return run(tf.constant(X)), tests

    assert_as_on_the_cpu(GPU, work)


def test_nested_loops_without_a_gradient_join_a_cluster(gpu, ops):
    assert_as_on_the_cpu(gpu, lambda: tf.function(nested_scans)(tf.constant(X), tf.constant(U)))
    assert "Merge" not in ops


def test_variables_that_steps_assign(gpu, ops):
    def work():
        total, late, count = tf.Variable(X[0]), tf.Variable(X[1]), tf.Variable(0, dtype=tf.int64)

        @tf.function
        def run(x):
            seen = tf.zeros_like(x[0])
            for t in tf.range(4):
                before = total.read_value()
                total.assign(tf.tanh(total @ U) + x[t])
                if t > 1:
                    late.assign_sub(before)
                count.assign_add(2)
                seen += total * before
            return seen

        return run(tf.constant(X)), run(tf.constant(-X)), total, late, count

    assert_as_on_the_cpu(gpu, work)
    assert "Merge" not in ops


def test_lists_cross_from_one_cluster_to_the_next(ops):
    def function(x, u):
        y = scan(x, u)
        scale = tf.numpy_function(np.square, [tf.stop_gradient(y)], tf.float32)
        return y * tf.ensure_shape(tf.stop_gradient(scale), y.shape)

    assert_as_on_the_cpu(GPU, traced(function))
    assert ops.count(placement.CLUSTER_OP) > 1
    assert "Merge" not in ops


@pytest.mark.parametrize("function", [scan, a_condition_on_data, an_array_that_grows])
def test_a_cluster_with_loops_can_fall_back(function, fallbacks, monkeypatch):
    def refuse(*_):
        raise planner.Refusal("While", "the test says so")

    def split(x, u):
        y = function(x, u)
        scale = tf.numpy_function(np.abs, [tf.stop_gradient(y)], tf.float32)
        return y * tf.ensure_shape(tf.stop_gradient(scale), y.shape)

    monkeypatch.setattr(planner.Planner, "plan", refuse)
    assert_as_on_the_cpu(GPU, traced(split))
    assert fallbacks()["While"]


@pytest.mark.parametrize("inner", ["conditional", "loop", "same condition"])
def test_a_branch_goes_on_after_control_flow_that_the_executor_keeps(inner):
    """A random op keeps the inner part with the executor."""

    def drawn(x):
        return x + tf.random.uniform([], 1.0, 1.0)

    @tf.function
    def function(x, first, second):
        def otherwise():
            if inner == "loop":
                y = tf.while_loop(lambda y: y < 9, lambda y: [drawn(y)], [x])[0]
            else:
                y = tf.cond(
                    second if inner == "conditional" else first, lambda: x, lambda: drawn(x)
                )
            return tf.sin(y) * 3

        return tf.cond(first, lambda: x * 2, otherwise)

    def work():
        truths = [tf.constant(True), tf.constant(False)]
        return [function(tf.constant(5.0), a, b) for a in truths for b in truths]

    assert_as_on_the_cpu(GPU, work)


def test_shapes_that_depend_on_a_condition_do_not_fall_back():
    def function(x, u):
        return tf.cond(x[0, 0, 0] < 9, lambda: x[:2] @ u, lambda: x)

    assert_as_on_the_cpu(GPU, traced(function))


def reads_past_the_end(x):
    items = tf.TensorArray(tf.float32, 4, clear_after_read=False).unstack(x)
    h = x[0]
    for t in tf.range(5):
        h += items.read(t)
    return h


def writes_past_the_end(x):
    items = tf.TensorArray(tf.float32, 3)
    for t in tf.range(4):
        items = items.write(t, x[t])
    return items.stack()


def slices_past_the_end(x):
    h = x[0]
    for t in tf.range(tf.shape(x)[0] + 1):
        h += x[t]
    return h


def multiplies_the_wrong_shapes(x):
    return tf.scan(lambda h, row: h @ row, x)


def asserts_in_a_step(x):
    h = x[0]
    for t in tf.range(4):
        tf.debugging.assert_less(t, 3)
        h += x[t]
    return h


@pytest.mark.parametrize(
    "function",
    [
        reads_past_the_end,
        writes_past_the_end,
        slices_past_the_end,
        multiplies_the_wrong_shapes,
        asserts_in_a_step,
    ],
)
def test_an_error_in_a_step_is_the_cpus(function):
    for device in ("/CPU:0", GPU):
        with tf.device(device), pytest.raises(tf.errors.InvalidArgumentError):
            tf.function(function, [tf.TensorSpec([None] * 3)])(X).numpy()


def test_each_trace_checks_the_sizes_that_it_states():
    def stacked(count, shape):
        @tf.function(input_signature=[tf.TensorSpec([None] * 3)])
        def function(x):
            items = tf.raw_ops.TensorListFromTensor(tensor=scan(x, U), element_shape=-1)
            _, items = tf.while_loop(lambda t, _: t < 1, lambda t, x: (t + 1, x), (0, items))
            stack = tf.raw_ops.TensorListStack(
                input_handle=items, element_shape=-1, element_dtype=x.dtype, num_elements=count
            )
            return tf.ensure_shape(stack * 2, shape) + 1

        return function

    for steps in (4, 7, 9):
        assert stacked(steps, [None, 6, 5])(noise(steps, 6, 5)).shape == (steps, 6, 5)
    for count, shape in [(8, [None, 6, 5]), (9, [None, 3, 5])]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            stacked(count, shape)(noise(9, 6, 5)).numpy()


def test_lengths_are_checked_only_in_the_branch_that_runs():
    @tf.function
    def reverse(x, lengths):
        return tf.cond(x[0, 0] > 0, lambda: tf.reverse_sequence(x, lengths, 1), lambda: -x)

    x, lengths = tf.constant([[1.0, 2.0, 3.0]]), tf.constant([7])
    np.testing.assert_array_equal(reverse(-x, lengths), x)
    np.testing.assert_array_equal(reverse(x, tf.constant([2])), [[2, 1, 3]])
    with pytest.raises(tf.errors.InvalidArgumentError):
        reverse(x, lengths).numpy()


def test_lengths_are_not_checked_in_a_branch_that_no_step_takes(ops):
    @tf.function
    def reverse(x, lengths):
        def step(h, row):
            return tf.cond(row[0, 0] > 9, lambda: tf.reverse_sequence(h, lengths, 1), lambda: -h)

        return tf.foldl(step, x)

    np.testing.assert_array_equal(reverse(X, tf.constant([7] * 6)), -X[0])
    assert "Merge" not in ops


def lists_of_any_length(x, u):
    items = tf.TensorArray(tf.float32, 4, clear_after_read=False).unstack(x)
    unused, t = items, 0
    while tf.reduce_max(items.read(t)) < 9 and t < 3:
        unused = unused.write(t, items.read(t) * 2)
        items = items.write(t + 1, items.read(t) @ u + items.read(0))
        t += 1
    return items.stack()


def test_lists_in_the_executors_loops_stay_on_the_device(monkeypatch):
    devices, original = {}, rewrite.form_clusters

    def recording(graph, *rest):
        changed = original(graph, *rest)
        on_lists = (x for x in graph.node if "T" in x.attr and x.attr["T"].type == tf.variant)
        devices.update({(x.op, x.device.split(":")[-2]): None for x in on_lists})
        return changed

    monkeypatch.setattr(rewrite, "form_clusters", recording)
    assert_as_on_the_cpu(GPU, traced(lists_of_any_length))
    assert {x for x in devices if x[0] in ("AddN", "ZerosLike")} == {
        ("AddN", "GPU"),
        ("ZerosLike", "GPU"),
    }


def test_stateful_random_ops_join_a_cluster_with_the_cpus_values(gpu, ops):
    def work():
        tf.random.set_seed(3)

        @tf.function
        def draw(x):
            first = x + tf.random.normal(tf.shape(x), seed=1)
            second = first * tf.random.uniform(tf.shape(x), seed=2)
            return second, tf.random.uniform([3], 0, 99, tf.int64), tf.nn.dropout(second, 0.5)

        return [draw(tf.constant(x)) for x in (X, X, X[:3], X[:2], X)]

    try:
        assert_as_on_the_cpu(gpu, work)
    finally:
        tf.random.set_seed(None)
    assert not [op for op in ops if "Random" in op]


def test_a_seeded_stream_in_a_session_goes_on_between_fetches():
    def work():
        device = tf.zeros(1).device
        with tf.Graph().as_default(), tf.device(device), tf.compat.v1.Session() as session:
            drawn = tf.exp(tf.random.uniform([4], seed=1) * 2)
            return [session.run(x) for x in (drawn + 1, drawn * 3, drawn + 1)]

    assert_as_on_the_cpu(GPU, work)


def test_unseeded_random_ops_differ_between_ops_calls_and_steps():
    @tf.function
    def draw(x):
        in_steps = tf.map_fn(lambda row: row + tf.random.uniform([8]), x)
        return tf.concat(
            [x + tf.random.uniform([3, 8]), x + tf.random.uniform([3, 8]), in_steps], 0
        )

    rows = np.concatenate([draw(tf.zeros([3, 8])) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 18


def _int32_arguments(op):
    x, y = tf.constant([7, -3, 4]), tf.constant([2, 5, -4])
    zero, one, three = (tf.constant([k]) for k in (0, 1, 3))
    special = {
        "AddN": {"inputs": [x, y]},
        "Concat": {"concat_dim": 0, "values": [x, y]},
        "ConcatV2": {"values": [x, y], "axis": 0},
        "DynamicStitch": {"indices": [[2, 0, 1]], "data": [x]},
        "Fill": {"dims": three, "value": x[0]},
        "Pack": {"values": [x, y]},
        "Range": {"start": x[1], "limit": x[0], "delta": y[0]},
        "Slice": {"input": x, "begin": one, "size": one},
        "StridedSlice": {"input": x, "begin": zero, "end": three, "strides": one + 1},
        "Unpack": {"value": x, "num": 3},
        **{name: {"input": x, "axis": 0} for name in ("Max", "Min", "Prod")},
        **{name: {"x": x} for name in ("Abs", "Neg", "OnesLike", "Sign", "Square", "ZerosLike")},
    }
    return special.get(op, {"x": x, "y": y})


@pytest.mark.parametrize("op", sorted(placement.NATIVE_INT32 | placement.HOST_INT32))
def test_shape_arithmetic_in_eager_mode(op):
    def work():
        results = tf.nest.flatten(getattr(tf.raw_ops, op)(**_int32_arguments(op)))
        return [tf.cast(x, tf.int64) for x in results], [tf.cast(x, tf.int32) + 1 for x in results]

    assert_as_on_the_cpu(GPU, work, tolerance=0)


def test_functions_that_are_built_on_shape_arithmetic():
    def work():
        shape = tf.shape(tf.constant(X))
        return tf.zeros_like(shape), tf.ones_like(shape), tf.linspace(0.0, 50.0, 200)

    assert_as_on_the_cpu(GPU, work)
