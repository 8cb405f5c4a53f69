"""Graphs as text, one line a node."""

from __future__ import annotations

import textwrap

from anygpu.ir.graph import Graph, Op


def show(graph: Graph) -> str:
    names = {node: str(node.detail) for node in graph.parameters}
    lines = [f"graph({', '.join(f'{name}: {node}' for node, name in names.items())}):"]
    for node in graph.nodes():
        if node in names:
            continue
        names[node] = f"%{len(names) - len(graph.parameters)}"
        arguments = [names[operand] for operand in node.operands]
        if node.op is Op.LOOP:
            iteration = node.detail.iteration.key
            lines.append(f"  {names[node]} = loop({', '.join(arguments)}) for {iteration}")
            lines.append(textwrap.indent(show(node.detail.body), "    "))
            continue
        if node.op is not Op.APPLY and node.detail is not None:
            arguments.append(str(node.detail))
        title = node.detail if node.op is Op.APPLY else node.op.name.lower()
        lines.append(f"  {names[node]}: {node} = {title}({', '.join(arguments)})")
    lines += [f"  {names[graph.parameters[k]]} <- {names[x]}" for k, x in graph.updates.items()]
    lines.append(f"  return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)
