"""Choose each 3x3 convolution's method: Winograd's multiplies less, and moves more bytes."""

from __future__ import annotations

from dataclasses import replace

from anygpu.ir.graph import ConvolveNode, Graph, Node
from anygpu.ir.library.convolution import DIRECT, geometry_of, written_out
from anygpu.ir.library.winograd import WINOGRAD, transformed_area
from anygpu.ir.loops import LoopNode
from anygpu.ir.symbolic.expected import is_general
from anygpu.ir.symbolic.sizes import hint, product
from anygpu.kernels.profile import Profile
from anygpu.kernels.work import heavily_within

_FEWEST_POINTS = 48 * 36  # with fewer, transforming the filters costs more than it saves
_FEW_PAIRS = 48 * 48  # of channels; on a GPU, these hardly repay the transforms' bytes
_SHARE = 0.85  # of a product's instructions, those that are multiply-adds
_LAUNCH = 500_000  # multiply-adds of each compute unit


def write_out_convolutions(graph: Graph, profile: Profile) -> Graph:
    def rule(node: Node) -> Node:
        if isinstance(node, LoopNode):
            body = write_out_convolutions(node.loop.body, profile)
            return replace(node, loop=replace(node.loop, body=body))
        if isinstance(node, ConvolveNode):
            return written_out(node, WINOGRAD if _winograd_wins(node, profile) else DIRECT)
        return node

    return graph.rewrite(rule)


def _winograd_wins(node: ConvolveNode, profile: Profile) -> bool:
    """A convolution and its gradients get the same answer. Costs are in multiply-adds."""
    (batch, *_, channels), (*_, count), geometry = geometry_of(node)
    pixels = hint(batch * product(geometry.outputs))
    points = hint(all_points := batch * transformed_area(geometry.outputs))
    if profile.has_matrix_unit(node.dtype):
        return False
    if is_general(all_points):  # it serves other layers too, which may need the other method
        elements = all_points * channels * count // 128
        if heavily_within(all_points, _FEWEST_POINTS - 1, elements, True):
            return False
        if profile.is_gpu and heavily_within(channels * count, _FEW_PAIRS, elements, True):
            return False
    if not _FEWEST_POINTS <= points <= 1.5 * 2.25 * pixels:
        return False
    if not profile.is_gpu:
        return True
    pairs, sides = hint(channels * count), hint(channels + count)
    images = (pixels * sides + 9 * pairs) * node.dtype.itemsize * profile.balance
    transforms = (points * sides + 36 * pairs) * 4 * profile.balance
    direct = max(9 * pixels * pairs / _SHARE, images)
    around = images + transforms + 3 * _LAUNCH * profile.compute_units
    return around + max(points * pairs / _SHARE, transforms) < direct
