"""The list of ops: what it must hold, and the command and the page that show it."""

from __future__ import annotations

import collections
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from anygpu.cli import ops
from anygpu.cli.main import main
from anygpu.tensorflow.api import internals
from anygpu.tensorflow.api.nodes import type_name
from anygpu.tensorflow.api.references import UPDATES
from anygpu.tensorflow.diagnostics import coverage
from anygpu.tensorflow.subgraphs.placement import PORTABLE_GPU_KERNELS

PAGE = Path(__file__).parents[3] / "docs" / "ops.md"
REQUIRED = re.sub("#.*", "", Path(__file__).with_name("required_ops.txt").read_text()).split()
FAMILIES = re.compile(
    r"""(Resource)?(Sparse)?Apply.* | TensorScatter.* | (Resource)?ScatterNd.*
    | (Sparse|Unsorted)Segment(?!Join).* | Segment[A-Za-z]+
    | State(less|ful)(Random|Standard|Truncated|Uniform|Multinomial|Param|Shuffle).*""",
    re.VERBOSE,
)


@pytest.fixture(scope="module")
def supported(plugin):
    return coverage.supported()


def is_removed(op):
    return 0 < internals.op_definition(op).deprecation.version <= tf.version.GRAPH_DEF_VERSION


def test_the_required_ops_run_on_the_device(supported):
    on_cpu = {x.op for x in internals.registered_kernels() if x.device_type == "CPU"}
    wanted = {*REQUIRED, *filter(FAMILIES.fullmatch, on_cpu)}
    assert {op for op in wanted if not is_removed(op)} - supported.keys() == set()
    assert len(supported) >= 400


def test_the_page_names_the_ops_that_tensorflow_refuses(plugin):
    listed = re.search(r"(?s)refuses these(.*?)\n\n", PAGE.read_text())[1]
    assert re.findall(r"`(\w+)`", listed) == sorted(filter(is_removed, REQUIRED))
    with tf.device("/CPU:0"), pytest.raises(tf.errors.UnimplementedError, match="removed"):
        tf.raw_ops.BatchMatrixDiag(diagonal=[1.0])


def test_the_page_is_that_of_the_registry(supported):
    page = PAGE.read_text()
    if f"TensorFlow {tf.__version__.rpartition('.')[0]} " not in page:
        pytest.skip("the page describes another TensorFlow, whose kernels take other types")
    assert page.endswith(ops.section(supported)), "run: anygpu ops --page docs/ops.md"


def test_the_types_are_those_that_can_be_lowered(supported):
    assert {"bfloat16", "uint8", "complex64"} <= set(supported["AddV2"])
    assert sorted(supported["Erf"]) == ["bfloat16", "float16", "float32", "float64"]
    assert supported["LogicalAnd"] == supported["All"] == ["bool"]
    assert "Spence" not in supported


def test_no_listed_op_lacks_a_kernel(supported):
    """TensorFlow would move it to the CPU unseen. Some int32 work it keeps there anyway."""
    served = collections.defaultdict(set)
    for kernel in internals.registered_kernels():
        is_usable = kernel.priority == 2 or PORTABLE_GPU_KERNELS.fullmatch(kernel.op)  # not CUDA's
        serves = kernel.device_type == "DEFAULT" or (kernel.device_type == "GPU" and is_usable)
        if kernel.op in supported and serves and not kernel.label:
            name = coverage.main_attribute(internals.op_definition(kernel.op))
            limits = [x.allowed_values.list.type for x in kernel.constraint if x.name == name]
            served[kernel.op].update(map(type_name, limits[0]) if limits else supported[kernel.op])
    lacking = {
        op: missing
        for op, types in supported.items()
        if (missing := set(types) - served[op] - ({"int32"} if UPDATES.fullmatch(op) else set()))
    }
    assert lacking.keys() <= {"PreventGradient"}, lacking


def test_the_command(plugin, capsys, tmp_path):
    assert main(["ops", "erfi"]) == 0
    assert re.search(r"Erfinv +\| float32, float64\s+1 op ", capsys.readouterr().out)
    assert main(["ops", "--json", "logicalor"]) == 0
    assert json.loads(capsys.readouterr().out) == {"LogicalOr": ["bool"]}
    assert main(["ops", "nothing like it"]) == 1
    (notes := tmp_path / "notes.md").write_text("Mine.\n")
    assert main(["ops", "--page", str(notes)]) == 1
    assert notes.read_text() == "Mine.\n"


def test_parallel_stack_joins_its_cluster(gpu, plugin):
    function = tf.function(lambda x: tf.parallel_stack([x, x * x, -x]) + 1)
    x, device = np.float32([[1, 2], [3, 4]]), plugin.devices[int(gpu[-1])]
    with tf.device(gpu):
        given, before = tf.constant(x), device.launches
        np.testing.assert_array_equal(function(given), np.stack([x, x * x, -x]) + 1)
    assert device.launches == before + 1
