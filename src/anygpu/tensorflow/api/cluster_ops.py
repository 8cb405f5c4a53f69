"""Ops that exist only inside clusters. TensorFlow never sees them."""

from __future__ import annotations

from typing import Any

from tensorflow.core.framework import op_def_pb2, types_pb2

WHILE, IF = "_AnygpuWhile", "_AnygpuIf"
PARTS, FROM_PARTS = "_AnygpuListParts", "_AnygpuListFromParts"


def _composite(name: str, **attributes: str) -> Any:
    """`kinds` has each input's annotation, as a lowering would."""
    listed = {"Tin": "list(type)", "Tout": "list(type)", "kinds": "list(string)", **attributes}
    return op_def_pb2.OpDef(
        name=name,
        input_arg=[{"name": "inputs", "type_list_attr": "Tin"}],
        output_arg=[{"name": "outputs", "type_list_attr": "Tout"}],
        attr=[{"name": key, "type": kind} for key, kind in listed.items()],
    )


_LIST = [{"name": "list", "type": types_pb2.DT_VARIANT}]
_PARTS = [{"name": "table", "type_attr": "T"}, {"name": "description", "type": types_pb2.DT_INT32}]
_T = [{"name": "T", "type": "type"}]

DEFINITIONS = {
    # The first inputs are carried, one for each output. `counters` lists those that a plan knows.
    WHILE: _composite(WHILE, condition="string", body="string", counters="list(int)"),
    # The first input is the condition.
    IF: _composite(IF, then="string", otherwise="string"),
    PARTS: op_def_pb2.OpDef(name=PARTS, input_arg=_LIST, output_arg=_PARTS, attr=_T),
    FROM_PARTS: op_def_pb2.OpDef(name=FROM_PARTS, input_arg=_PARTS, output_arg=_LIST, attr=_T),
}
