"""TensorFlow's own tools, which must tell the truth about the device."""

from __future__ import annotations

import json
import re
import time

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.client import timeline

CONVERT = """
import glob, json
from xprof.convert.raw_to_tool_data import xspace_to_tool_data

files = glob.glob("log/**/*.xplane.pb", recursive=True)
tools = ("trace_viewer", "kernel_stats", "overview_page")
data = {x: json.loads(xspace_to_tool_data(files, x, {"use_saved_result": False})[0]) for x in tools}
json.dump(data, open("converted.json", "w"))
"""


def test_xprof_reads_a_trace_with_the_devices_times(plugin, python, tmp_path):
    @tf.function
    def step(x):
        with tf.name_scope("block"):
            return tf.tanh(x @ x)

    with tf.device("/GPU:1"):
        step(x := tf.ones((64, 64)))
        before = plugin.devices[1].launches
        with tf.profiler.experimental.Profile(str(tmp_path / "log")):
            for number in range(3):
                with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                    step(x).numpy()
    python(CONVERT)
    data = json.loads((tmp_path / "converted.json").read_text())
    events = [x for x in data["trace_viewer"]["traceEvents"] if x]
    (device,) = {x["pid"] for x in events if x.get("args", {}).get("name") == "/device:GPU:1"}
    spans = [x for x in events if x["ph"] == "X"]
    kernels = [x for x in spans if x["pid"] == device and "kernel_details" in x.get("args", {})]
    assert len(kernels) == plugin.devices[1].launches - before > 0
    assert "block/matmul:MatMul" in {x["args"]["tf_op"] for x in kernels}
    steps = [x for x in spans if x["pid"] != device and x["name"].startswith("train")]
    for host in steps:  # each has its share of the kernels, so the two clocks agree
        inside = [
            x for x in kernels if host["ts"] <= x["ts"] + x["dur"] <= host["ts"] + host["dur"]
        ]
        assert len(inside) * len(steps) == len(kernels)
    assert len(steps) == 3
    assert sum(x["name"] == "MemcpyD2H" for x in spans if x["pid"] == device) == 3
    assert "block/matmul" in json.dumps(data["kernel_stats"])
    assert {x["args"].get("group_id") for x in kernels} == {x["args"]["group_id"] for x in steps}
    assert "No step time" not in data["overview_page"][1]["p"]["input_conclusion"]


def test_a_sessions_full_trace_has_the_kernels(plugin, capfd):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, metadata = v1.placeholder(tf.float32, (64, 64)), v1.RunMetadata()
        y = tf.tanh(tf.matmul(x, x, name="square") + 1)
        options, start = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), time.time()
        assert session.run(y, {x: np.eye(64)}, options, metadata)[0, 1] == np.float32(np.tanh(1))
    rows = {x.device: x.node_stats for x in metadata.step_stats.dev_stats}
    kernels = rows["/device:GPU:0/stream:all"]
    assert "square:MatMul" in [x.node_name for x in kernels]
    assert all(start < x.all_start_micros / 1e6 < time.time() for x in kernels)
    assert {"MemcpyH2D", "MemcpyD2H"} == {x.node_name for x in rows["/device:GPU:0/memcpy"]}
    chrome = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format())
    assert {"name": "square", "op": "MatMul"} in [x.get("args") for x in chrome["traceEvents"]]
    assert options.trace_level == options.FULL_TRACE
    assert "was not collected" not in capfd.readouterr().err


def test_memory_info_follows_a_tensor(gpu):
    name, info = gpu[1:], tf.config.experimental.get_memory_info
    tf.config.experimental.reset_memory_stats(name)
    with tf.device(gpu):
        tensor = tf.fill([1 << 20], 2.0)
    held = info(name)["current"]
    del tensor
    assert info(name)["peak"] >= held >= info(name)["current"] + (4 << 20)


def test_the_configuration_of_devices(python, device):
    script = """
        import numpy as np
        import pytest
        import tensorflow as tf

        import anygpu

        config = tf.config
        first, second = config.list_physical_devices("GPU")
        print(config.experimental.get_device_details(second))
        config.set_visible_devices(second, "GPU")
        config.experimental.set_memory_growth(second, True)
        limited = lambda *limits: [config.LogicalDeviceConfiguration(x) for x in limits]
        with pytest.raises(ValueError, match="above 0"):
            config.set_logical_device_configuration(second, limited(-5))
        config.set_logical_device_configuration(second, limited(1, 2, 3))
        config.set_logical_device_configuration(second, limited(300, 20))
        config.set_logical_device_configuration(first, limited(10, 10))
        tf.debugging.set_log_device_placement(True)

        with anygpu.profile() as report:
            tf.linalg.qr(tf.fill([2, 2], 1.0))
        names = [x.name for x in config.list_logical_devices("GPU")]
        assert names == ["/device:GPU:0", "/device:GPU:1"]
        assert config.list_physical_devices("GPU") == [first, second]
        with pytest.raises(RuntimeError, match="after being initialized"):
            config.set_logical_device_configuration(second, limited(100))
        with tf.device("GPU:1"), pytest.raises(tf.errors.ResourceExhaustedError):
            tf.fill([21 << 18], 1.0)
        used = report.devices[0]
        assert used.device == "GPU:0" and used.launches and used.reserved_bytes < 16 << 20
        assert tf.fill([280 << 18], 1.0)[-1] == 1
        assert config.experimental.get_memory_info("GPU:0")["peak"] >> 20 == 280
        assert config.experimental.get_memory_info("GPU:1")["peak"] >> 20 == 0
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf.constant(np.zeros(301 << 20, np.int8))
        with pytest.raises(tf.errors.ResourceExhaustedError, match=f"has {300 << 20} bytes"):
            tf.fill([301 << 18], 1.0)
    """
    ended = python(script, ANYGPU_VISIBLE_DEVICES="cpu,cpu", TF_CPP_MIN_LOG_LEVEL=0)
    assert str({"device_name": device.info.title}) in ended.stdout
    assert f"has no room for a tensor of {301 << 20} bytes: other tensors" in ended.stderr
    assert re.search(r"Executing op Fill in device \S*GPU:0", ended.stdout + ended.stderr)
    assert "Executing op Qr in device /device:CPU:0, as a fallback" in ended.stderr
    assert "NUMA" not in ended.stderr


@pytest.mark.slow
def test_a_sessions_memory_fraction_is_a_limit(python, device):
    script = f"""
        import pytest
        import tensorflow.compat.v1 as tf

        tf.disable_eager_execution()
        options = tf.GPUOptions(per_process_gpu_memory_fraction={200 << 20} / {device.info.memory})
        session = tf.Session(config=tf.ConfigProto(gpu_options=options))
        size = tf.placeholder("int32", [])
        filled = tf.fill([size], 1.0)
        assert session.run(filled, {{size: 190 << 18}})[-1] == 1
        with pytest.raises(tf.errors.ResourceExhaustedError):
            session.run(filled, {{size: 210 << 18}})
    """
    python(script)


def test_what_the_tests_of_the_build_answer(plugin):
    assert tf.test.is_built_with_cuda() == tf.sysconfig.get_build_info()["is_cuda_build"]
    assert not tf.test.is_built_with_rocm()
    assert tf.test.is_gpu_available() and tf.test.is_gpu_available(cuda_only=True)
    assert not tf.test.is_gpu_available(min_cuda_compute_capability=(3, 5))
    assert tf.test.gpu_device_name() == "/device:GPU:0"
