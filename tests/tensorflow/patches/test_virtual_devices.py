"""TF1's way to choose and split cards. That holds for a process, so each test has its own."""

from __future__ import annotations

import textwrap

import pytest
import tensorflow as tf

START = """
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.client import device_lib

def split(*cards, visible="", **fields):
    virtual = [{"memory_limit_mb": limits} for limits in cards]
    options = {"visible_device_list": visible, "experimental": {"virtual_devices": virtual}}
    return tf.ConfigProto(gpu_options=options, **fields)

def gpus(devices):
    return [x for x in devices if x.device_type == "GPU"]

def filled(device, megabytes, *arguments, **options):
    with tf.Graph().as_default(), tf.device(device), tf.Session(*arguments, **options) as session:
        size = tf.placeholder(tf.int32, [])
        return session.run(tf.fill([size], 1.0), {size: megabytes << 18}).all()
"""


def test_each_part_is_a_device_with_its_limit(python):
    script = """
        config = split([40, 10], visible="1", device_count={"GPU": 1})
        given = config.SerializeToString()
        assert filled("GPU:0", 30, config=config) and filled("GPU:1", 5, config=config)
        with pytest.raises(tf.errors.ResourceExhaustedError, match=f"has {10 << 20} bytes"):
            filled("GPU:1", 30, config=config)
        listed = gpus(device_lib.list_local_devices(config))
        assert [x.memory_limit >> 20 for x in listed] == [40, 10]
        assert config.SerializeToString() == given
        assert len(tf.config.list_physical_devices("GPU")) == 2
        with pytest.raises(RuntimeError, match="after being initialized"):
            tf.Session(config=split([10, 10], [10]))
    """
    python(START + textwrap.dedent(script), ANYGPU_VISIBLE_DEVICES="cpu,cpu")


@pytest.mark.slow
def test_the_visible_list_chooses_the_card(python):
    script = """
        config = split(visible="1")
        with tf.Graph().as_default(), tf.device("GPU:0"), tf.Session(config=config) as session:
            x = tf.placeholder(tf.float32, [1, 1])
            assert abs(session.run(tf.linalg.qr(x @ x)[1], {x: [[3]]})) == 9  # by a fallback
        (listed,) = gpus(device_lib.list_local_devices(config))
        assert listed.physical_device_desc.startswith("device: 1,")
    """
    python(START + textwrap.dedent(script), ANYGPU_VISIBLE_DEVICES="cpu,cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        """
        assert tf.ones(2).device.endswith("GPU:0")
        assert filled("GPU:1", 5, config=split([40, 10])) and filled("GPU:1", 5)
        assert (tf.ones(2) + 1).numpy().tolist() == [2, 2]
        """,
        """
        server = tf.train.Server.create_local_server(split([40, 10]))
        assert filled("GPU:1", 5, server.target)
        with pytest.raises(tf.errors.ResourceExhaustedError):
            filled("GPU:1", 30, server.target)
        """,
        """
        from tensorflow.python.eager import context

        (card,) = tf.config.list_physical_devices("GPU")
        parts = [tf.config.LogicalDeviceConfiguration(x) for x in (40, 10)]
        tf.config.set_logical_device_configuration(card, parts)
        assert filled("GPU:1", 5, config=context.context().config)
        """,
    ],
    ids=["after eager ops", "in a server", "from tf.config"],
)
def test_other_ways_to_the_parts(python, script):
    python(START + textwrap.dedent(script))


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ([[9]] * 3, {}, "an entry for each GPU, but has 3 for 2"),
        ([[9]], {"visible_device_list": "0,1"}, "an entry for each GPU, but has 1 for 2"),
        ([[9]] * 2, {"visible_device_list": "1,1"}, "visible_device_list is '1,1'"),
        ([], {"visible_device_list": "2"}, "visible_device_list is '2'"),
        ([[9], [0]], {}, "GPU:1 must be above 0 MB"),
        ([[9]], {"per_process_gpu_memory_fraction": 0.5}, "exclude each other"),
    ],
)
def test_a_bad_split_is_refused_and_changes_nothing(plugin, cards, options, message):
    virtual = {"virtual_devices": [{"memory_limit_mb": limits} for limits in cards]}
    config = tf.compat.v1.ConfigProto(gpu_options={"experimental": virtual, **options})
    with pytest.raises(ValueError, match=message):
        tf.compat.v1.Session(config=config)
    for card in tf.config.list_physical_devices("GPU"):
        assert not tf.config.get_logical_device_configuration(card)
