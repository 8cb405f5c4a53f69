"""From `import tensorflow` to the interpreter's exit, each time in a new process."""

from __future__ import annotations

import re

import pytest

STOCK = """
import tensorflow as tf

assert not tf.config.list_physical_devices("GPU")
assert tf.function(lambda x: x * 2, jit_compile=True)(tf.constant(3.0)) == 6
assert tf.function(abs, jit_compile=True)._jit_compile
"""


def complaints(process):
    """TensorFlow's warnings and errors."""
    return re.findall(r"(?m)^[WE]\d{4} .*\.cc:.*", process.stderr)


def said(process):
    return [line for line in process.stderr.splitlines() if line.startswith("anygpu: ")]


def assert_stock(process, reason):
    (line,) = said(process)
    assert re.fullmatch(f"anygpu: not in use: .*{reason}.*", line)


def test_hidden_devices(python):
    assert_stock(python(STOCK, ANYGPU_VISIBLE_DEVICES=None, DML_VISIBLE_DEVICES="-1"), "'-1'")


def test_no_driver(python, tmp_path):
    process = python(STOCK, ANYGPU_VISIBLE_DEVICES=None, OCL_ICD_VENDORS=tmp_path)
    assert_stock(process, "no working OpenCL GPU was found; `anygpu doctor` says what")


def test_a_driver_that_crashes(python, mock_driver):
    process = python(STOCK, ANYGPU_VISIBLE_DEVICES=None, OCL_ICD_VENDORS=mock_driver("abort();"))
    assert_stock(process, "libmock.so crashed")


def test_a_device_that_computes_wrongly(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from anygpu.kernels.language import library\n"
        "library.PRELUDE += '#undef exp\\n#define exp(x) (x)\\n'\n"
    )
    process = python(STOCK, PYTHONPATH=tmp_path, ANYGPU_CACHE_DIR=tmp_path / "cache")
    assert_stock(process, "failed its self-test: it computed a wrong result")


def test_an_unsupported_tensorflow(python):
    older = """
import wrapt

@wrapt.when_imported("tensorflow.python.framework.versions")
def pretend(module):
    module.__version__ = "2.19.1"
"""
    assert_stock(python(older + STOCK), r"it needs TensorFlow .*, and this is 2\.19\.1")


def test_an_unknown_profile(python):
    assert_stock(python(STOCK, ANYGPU_PROFILE="gfx1"), "no profile 'gfx1'; the choices are gfx803")


PRODUCT = """
import sys
import tensorflow as tf

assert "pyopencl" not in sys.modules
(gpu,) = tf.config.list_physical_devices("GPU")
product = tf.function(lambda x: x @ x)(tf.ones((100, 100)))
assert product.device.endswith("GPU:0") and (product.numpy() == 100).all()
assert tf.config.experimental.get_device_details(gpu)["device_name"]
"""


def test_one_line_names_the_device_and_tensorflow_has_no_complaint(python, device):
    process = python(PRODUCT, TF_CPP_MIN_LOG_LEVEL=0)
    assert said(process) == [f"anygpu: GPU:0 is {device.info.name} ({device.info.platform})"]
    assert not complaints(process)


def test_a_forced_profile_changes_the_kernel_source(python):
    plain, forced = (
        python(PRODUCT, ANYGPU_LOG="source", ANYGPU_PROFILE=x).stderr for x in (None, "gfx803")
    )
    assert "__kernel" in plain
    assert "__local" not in plain
    assert "__local" in forced
    assert "scheduling as for gfx803" in forced


def test_a_script_can_hide_the_device(python):
    python("""
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        function, x = tf.function(lambda x: x * 2, jit_compile=True), tf.ones(3)
        assert function(x).device.endswith("CPU:0")
        assert "HloModule" in function.experimental_get_compiler_ir(x)()
    """)


def test_the_interpreter_exits_while_threads_use_the_device(python):
    script = """
        import itertools, sys, threading
        import tensorflow as tf

        def work(step, ready):
            try:
                for size in itertools.count(2):
                    step(tf.ones((size % 300 + 2,) * 2))
                    ready.set()
            except tf.errors.CancelledError:
                pass

        def on_device(x):
            return tf.math.special.spence(x @ x)

        for step in (lambda x: x @ x, tf.function(on_device, reduce_retracing=True)):
            ready = threading.Event()
            threading.Thread(target=work, args=(step, ready), daemon=True).start()
            ready.wait()
        batches = tf.data.Dataset.range(10**9).map(lambda k: tf.fill([k + 1], 1.0))
        iterator = iter(batches.apply(tf.data.experimental.prefetch_to_device("/GPU:0", 1000)))
        next(iterator)
        sys.exit(7)
    """
    process = python(script, status=7, ANYGPU_STRICT=None)
    assert re.fullmatch(r"anygpu: ran on the CPU: Spence x\d+", said(process)[-1])


def test_a_full_device_raises_and_the_process_goes_on(python):
    python("""
        import dataclasses
        from anygpu.runtime.devices import discovery

        (info,) = discovery.select(discovery.survey(), "cpu")
        discovery.select = lambda *_: [dataclasses.replace(info, memory=512 << 20)]
        import tensorflow as tf

        count, held = tf.Variable(0.0), []
        step = tf.function(lambda: tf.fill([16 << 20], count.assign_add(1.0)))
        try:
            while len(held) < 9:
                held.append(step())
        except tf.errors.ResourceExhaustedError:
            pass
        filled = len(held)
        assert 0 < filled < 9 and count == filled
        held.clear()
        assert step()[-1] == filled + 1
    """)


def test_a_session_and_a_frozen_graph_draw_no_complaint_and_a_real_fault_does(python, tmp_path):
    script = """
        import sys
        import pytest
        import tensorflow.compat.v1 as tf
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2 as freeze,
        )

        with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto()) as session:
            x = tf.placeholder(tf.float32, [2, 2])
            assert session.run(tf.reduce_sum(x @ x + x * 2), {x: [[1, 0], [0, 1]]}) == 6
        freeze(tf.function(lambda x: x @ x).get_concrete_function(tf.TensorSpec([2, 2])))
        tf.io.write_file("log", sys.argv[1])
        with pytest.raises(tf.errors.NotFoundError):
            tf.io.read_file("failed call to cuInit: missing")
    """
    line = "W0000 00:00:1.0 1 prefetch_dataset_op.cc:1] SEVERE STARVATION: in a file\n"
    process = python(script, line, TF_CPP_MIN_LOG_LEVEL=0)
    (complaint,) = complaints(process)
    assert "failed call to cuInit: missing" in complaint
    assert "] Starting new session" in process.stderr
    assert (tmp_path / "log").read_text() == line


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cpu", "-1"])
def test_a_batch_that_waits_is_logged_only_by_stock_tensorflow(python, devices):
    script = """
        import time
        import tensorflow as tf

        batches = iter(tf.data.Dataset.range(3).prefetch(2))
        next(batches)
        time.sleep(12)
        assert next(batches) == 1
    """
    process = python(script, TF_CPP_MIN_LOG_LEVEL=0, ANYGPU_VISIBLE_DEVICES=devices)
    assert ("SEVERE STARVATION" in process.stderr) == (devices == "-1")


@pytest.mark.slow
@pytest.mark.parametrize("legacy", [0, 1], ids=["keras", "tf_keras"])
def test_a_models_life_logs_no_error(python, legacy):
    script = """
        import numpy as np
        import tensorflow as tf

        keras, x = tf.keras, np.ones((8, 4), "float32")
        for strategy in tf.distribute.MirroredStrategy(), tf.distribute.get_strategy():
            with strategy.scope():
                model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
                model.compile("sgd", "mse")
            model.fit(x, x, verbose=0)
        model.export("exported")
        converter, function = tf.lite.TFLiteConverter, tf.function(lambda x: x * 2)
        assert converter.from_saved_model("exported").convert()
        assert converter.from_keras_model(model).convert()
        assert converter.from_concrete_functions([function.get_concrete_function(x)]).convert()
    """
    variables = {"TF_USE_LEGACY_KERAS": legacy, "ANYGPU_VISIBLE_DEVICES": "cpu,cpu"}
    process = python(script, TF_CPP_MIN_LOG_LEVEL=0, **variables)
    assert not re.findall(r"(?m)^E\d{4} .*|(?i:.*(?:cuda|dlopen).*)", process.stderr)
