"""The compiler's entry point and its result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from anygpu.compiler.attention.fuse import fuse_attention
from anygpu.compiler.fusion.fuse import fuse
from anygpu.compiler.fusion.inline import Memory
from anygpu.compiler.fusion.stages import is_given
from anygpu.compiler.launches import launches_of
from anygpu.compiler.loops.blocks import hoist_out_of_loops
from anygpu.compiler.loops.gates import gate_loops
from anygpu.compiler.loops.masked_rows import flag_masked_rows
from anygpu.compiler.loops.prune import prune_loops
from anygpu.compiler.passes.activation_masks import recompute_masks
from anygpu.compiler.passes.broadcasts import hoist_above_broadcasts
from anygpu.compiler.passes.convolutions import write_out_convolutions
from anygpu.compiler.passes.layout import follow_layouts
from anygpu.compiler.passes.simplify import simplify
from anygpu.compiler.passes.statistics import take_statistics_at_once
from anygpu.compiler.passes.summed_products import join_summed_products
from anygpu.compiler.passes.thin_products import expand_thin_products
from anygpu.compiler.scheduler import Announce, Scheduler
from anygpu.ir.graph import Graph, LiteralNode
from anygpu.ir.loops import has_loops
from anygpu.ir.symbolic.sizes import Expr
from anygpu.kernels.kernel import Kernel, Launches, kernels_in
from anygpu.kernels.profile import Profile
from anygpu.kernels.work import Buffer


@dataclass(frozen=True)
class Program:
    """Kernels to launch in order. A buffer that is not listed here is scratch memory."""

    launches: Launches
    parameters: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    literals: Mapping[Buffer, tuple[float | Expr, ...]]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(kernels_in(self.launches))


def optimize(graph: Graph, profile: Profile) -> Graph:
    """The passes, in order."""
    graph = write_out_convolutions(graph, profile)
    if has_loops(graph):
        graph = simplify(prune_loops(graph))
        graph = hoist_out_of_loops(graph, profile)
        graph = prune_loops(graph)
    graph = fuse_attention(graph, profile)
    graph = join_summed_products(graph)
    graph = follow_layouts(graph)
    graph = expand_thin_products(graph)
    graph = simplify(hoist_above_broadcasts(graph))
    graph = gate_loops(graph)
    graph = take_statistics_at_once(graph)
    graph = recompute_masks(graph)
    return flag_masked_rows(graph) if profile.is_gpu and has_loops(graph) else graph


def compile_graph(graph: Graph, profile: Profile, announce: Announce | None = None) -> Program:
    """`announce` gets the large kernels as they are scheduled, so that their builds can begin."""
    fusion = fuse(optimize(graph, profile))
    buffers = fusion.buffers
    literals = {
        b: x.elements for x, b in buffers.items() if isinstance(x, LiteralNode) and is_given(x)
    }
    parameters = tuple(buffers[node] for node in graph.parameters)
    launches = launches_of(fusion, Memory(buffers), Scheduler(profile, announce))
    return Program(launches, parameters, fusion.outputs, literals)
