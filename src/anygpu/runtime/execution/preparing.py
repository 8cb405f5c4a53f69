"""From a graph to an executable that the driver accepts, with the best schedules known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.program import compile_graph
from anygpu.ir.graph import Graph
from anygpu.ir.symbolic.sizes import Scope
from anygpu.kernels.profile import plainer
from anygpu.messages import say
from anygpu.runtime.device import Device
from anygpu.runtime.errors import BuildError
from anygpu.runtime.execution.binding import Executable, Slot
from anygpu.runtime.measuring import tuning


def prepare(
    device: Device,
    graph: Graph,
    scope: Scope,
    parameters: Sequence[Slot],
    outputs: Sequence[Slot],
    *,
    may_tune: bool = False,
    may_reorder: bool = True,
) -> Executable:
    """`may_reorder` admits the tuned schedules that change the order of sums."""
    profile = replace(device.profile, choices=tuning.known(device, may_reorder))
    program = compile_graph(graph, profile, device.builder.begin)
    if may_tune and tuning.tune_briefly(device, program, scope):
        program = compile_graph(graph, replace(profile, choices=tuning.known(device, may_reorder)))
    try:
        return Executable(program, scope, device, parameters, outputs)
    except BuildError as error:
        refusal = error
    for simpler in plainer(device.profile):
        try:
            executable = Executable(
                compile_graph(graph, simpler), scope, device, parameters, outputs
            )
        except BuildError:
            continue
        if simpler.name not in device.retreats:
            device.retreats.add(simpler.name)
            say(f"{refusal}. Slower schedules ({simpler.name}) take over wherever that happens")
        return executable
    raise refusal
