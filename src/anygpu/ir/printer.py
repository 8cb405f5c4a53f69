"""Graphs as text, one line a node."""

from __future__ import annotations

import textwrap

from anygpu.ir.graph import ApplyNode, Graph, function_of
from anygpu.ir.loops import LoopNode


def show(graph: Graph) -> str:
    names = {node: str(node.attributes[0]) for node in graph.parameters}
    lines = [f"graph({', '.join(f'{name}: {node}' for node, name in names.items())}):"]
    for node in graph.nodes():
        if node in names:
            continue
        names[node] = f"%{len(names) - len(graph.parameters)}"
        arguments = [names[operand] for operand in node.operands]
        if isinstance(node, LoopNode):
            iteration = node.loop.iteration.key
            lines.append(f"  {names[node]} = loop({', '.join(arguments)}) for {iteration}")
            lines.append(textwrap.indent(show(node.loop.body), "    "))
            continue
        if not isinstance(node, ApplyNode):
            arguments += map(str, node.attributes)
        title = function_of(node) or node.op.name.lower()
        lines.append(f"  {names[node]}: {node} = {title}({', '.join(arguments)})")
    lines += [f"  {names[graph.parameters[k]]} <- {names[x]}" for k, x in graph.updates.items()]
    lines.append(f"  return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)
