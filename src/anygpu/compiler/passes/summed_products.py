"""Turn a sum of matrix products into one longer product.

That is how TensorFlow writes the gradient of a weight matrix that a batched product broadcasts.
"""

from __future__ import annotations

from collections import Counter

from anygpu.ir import build
from anygpu.ir.dtypes import FLOATS
from anygpu.ir.graph import ContractNode, Graph, Node, Op, ReduceNode
from anygpu.ir.symbolic.sizes import product, same
from anygpu.ir.value import Value


def join_summed_products(graph: Graph) -> Graph:
    uses = Counter([*graph.roots, *(x for node in graph.nodes() for x in node.operands)])
    # Rewriting makes new nodes, but visits them in the same order.
    chosen = iter([_summed_product(node, uses) for node in graph.nodes()])
    return graph.rewrite(lambda node: _joined(node) if next(chosen) else node)


def _behind_casts(node: Node) -> list[Node]:
    """From a node to the first operand that is more than its reshape or its rounding."""
    path = [node]
    while path[-1].op is Op.RESHAPE or (path[-1].op is Op.CAST and path[-1].dtype in FLOATS):
        path.append(path[-1].operands[0])
    return path


def _summed_product(node: Node, uses: Counter[Node]) -> bool:
    if not isinstance(node, ReduceNode) or node.function != "add":
        return False
    path, over = _behind_casts(node.operands[0]), node.axes
    stack, leading = path[-1], node.operands[0].shape[: over[-1] + 1]
    return (
        stack.op is Op.CONTRACT
        and stack.dtype == node.dtype
        and all(uses[x] == 1 for x in path)
        and same(product(leading), stack.shape[0])
        and same(product(stack.shape[1:]), node.size)
    )


def _joined(node: Node) -> Node:
    stack = _behind_casts(node.operands[0])[-1]
    assert isinstance(stack, ContractNode)
    a, b = map(Value, stack.operands)
    (batch, m, n), k = stack.shape, a.shape[2]
    left = a.transpose([0, 2, 1]).reshape([1, batch * k, m]).transpose([0, 2, 1])
    joined = build.contract(left.node, b.reshape([1, batch * k, n]).node, stack.is_masked)
    return build.reshape(joined, node.shape)
