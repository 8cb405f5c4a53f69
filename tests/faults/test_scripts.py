"""Each of these scripts has several checks, which share its process."""

from __future__ import annotations

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest


def test_a_bad_driver(script, layer):
    script("bad_driver", OPENCL_LAYERS=layer)


def test_keras_on_a_bad_driver(script, layer):
    script("bad_step", devices=4, OPENCL_LAYERS=layer)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_processes(script):
    script("processes")


@pytest.mark.parametrize(
    "words",
    [["every", "collectives", "model"], pytest.param(["name"], marks=pytest.mark.slow)],
    ids=["defaults", "named reductions"],
)
def test_mirrored_strategy(script, words):
    script("replicas", *words, devices=2)


@pytest.mark.slow
def test_mirrored_strategy_on_the_halves_of_a_card(script):
    script("replicas", SPLIT="1")


def free_addresses(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def test_two_workers_on_loopback(script):
    cluster = {"worker": free_addresses(2)}

    def work(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        script("replicas", TF_CONFIG=config, no_proxy="127.0.0.1", no_grpc_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
