"""Patches of TF1 sessions."""

from __future__ import annotations

import copy
import functools
from typing import Any

from anygpu.tensorflow.patches.targets import check_uses, target


def configs_agree_with_the_device(module: Any) -> None:
    """The device overrides these settings anyway. Where a script's own config disagrees,
    TensorFlow logs a table for every graph."""
    session = target(module, "BaseSession")
    original = session.__init__
    check_uses(original, "ConfigProto", "TF_NewSessionOptions")

    @functools.wraps(original)
    def start(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if isinstance(config, module.config_pb2.ConfigProto) and config.device_count.get("GPU", 1):
            config = copy.deepcopy(config)
            passes = config.graph_options.rewrite_options
            passes.layout_optimizer = passes.remapping = passes.implementation_selector = passes.OFF
            passes.memory_optimization = passes.NO_MEM_OPT
        original(self, target, graph, config)

    session.__init__ = start


def full_traces_have_the_kernels(module: Any) -> None:
    """A session asks only CUDA's profiler for a hardware trace, and warns that it got none."""
    from anygpu.runtime.timeline import timeline
    from anygpu.tensorflow.diagnostics.profiler import Trace

    session = target(module, "BaseSession")
    original = session.run
    check_uses(original, "_run", "TF_NewBuffer")

    @functools.wraps(original)
    def run(
        self: Any,
        fetches: Any,
        feed_dict: Any = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        if not (options and run_metadata) or options.trace_level < options.HARDWARE_TRACE:
            return original(self, fetches, feed_dict, options, run_metadata)
        options, trace = copy.deepcopy(options), Trace()
        options.trace_level = options.SOFTWARE_TRACE
        timeline.listen(trace)
        try:
            results = original(self, fetches, feed_dict, options, run_metadata)
        finally:
            timeline.leave(trace)
        trace.add_to(run_metadata.step_stats)
        return results

    session.run = run
