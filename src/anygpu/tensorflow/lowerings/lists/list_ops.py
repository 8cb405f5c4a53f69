"""Lowerings of the ops on TensorLists and Optionals. An Optional is its one tensor, or None."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from anygpu.ir.compose import full, literal, narrow
from anygpu.ir.dtypes import ALL, FLOAT32, INT32, DType
from anygpu.ir.graph import ViewNode
from anygpu.ir.symbolic.positions import axes
from anygpu.ir.symbolic.sizes import Iteration, Shape, as_factor, leaves, same, substitute
from anygpu.ir.value import Value
from anygpu.tensorflow.lowerings.arguments import scalar, vector
from anygpu.tensorflow.lowerings.data_errors import check_below
from anygpu.tensorflow.lowerings.lists.tensor_list import Formula, Index, TensorList, index_of
from anygpu.tensorflow.lowerings.registry import Static, Variant, lowers_variants, require

# How `_AnygpuListParts` describes a list.
DENSE, REPEATED, FORMULA, UNSET, UNSHAPED = range(5)


def _shape(element_shape: Static) -> Shape | None:
    if element_shape.ndim == 0 and element_shape.item() == -1:
        return None
    return tuple(vector(element_shape))


def _list(x: Variant, dtype: DType | None = None) -> TensorList:
    require(isinstance(x, TensorList), "the input is not a list")
    assert isinstance(x, TensorList)
    require(
        dtype not in ALL or x.dtype is None or x.dtype == dtype,
        f"the list holds {x.dtype}, not {dtype}",
    )
    return x


def _checked(index: Index, listed: TensorList) -> Index:
    """The list itself tests an index that compiling knows."""
    if isinstance(index, Value):
        check_below(index, listed.length, "index")
    return index


@lowers_variants("Identity")
def identity(x: Variant) -> list[Variant]:
    return [x]


@lowers_variants("EmptyTensorList")
def empty(element_shape: Static, limit: Static, *, element_dtype: DType) -> list[Variant]:
    if element_dtype not in ALL:  # of Optionals
        return [TensorList(0, None, None)]
    return [TensorList(0, element_dtype, _shape(element_shape))]


@lowers_variants("TensorListReserve")
def reserve(element_shape: Static, count: Static, *, element_dtype: DType) -> list[Variant]:
    require(scalar(count) >= 0, "a list's length must not be negative")
    return [TensorList(scalar(count), element_dtype, _shape(element_shape))]


@lowers_variants("TensorListFromTensor")
def from_tensor(x: Value, element_shape: Static) -> list[Variant]:
    require(x.rank > 0, "a scalar has no items")
    return [TensorList(x.shape[0], x.dtype, None, x).shaped(_shape(element_shape))]


@lowers_variants("TensorListStack")
def stack(
    items: Variant, element_shape: Static, *, element_dtype: DType, num_elements: int
) -> Value:
    listed = _list(items, element_dtype).shaped(_shape(element_shape))
    require(num_elements in (-1, listed.length), f"the list does not have {num_elements} items")
    return listed.dense(listed.length)


@lowers_variants("TensorListLength")
def length(items: Variant) -> Value:
    return full([], _list(items).length, INT32)


@lowers_variants("TensorListElementShape")
def element_shape_of(items: Variant, *, shape_type: DType) -> Value:
    shape = _list(items).shape
    return literal(-1 if shape is None else list(shape), shape_type)


@lowers_variants("TensorListGetItem")
def get_item(items: Variant, index: Value, element_shape: Static, *, element_dtype: DType) -> Value:
    listed = _list(items, element_dtype).shaped(_shape(element_shape))
    return listed.get(_checked(index_of(index), listed))


@lowers_variants("TensorListSetItem")
def set_item(
    items: Variant, index: Value, x: Value, *, resize_if_index_out_of_bounds: bool
) -> list[Variant]:
    listed, position = _list(items), index_of(index)
    if resize_if_index_out_of_bounds:
        require(not isinstance(position, Value), "a list's length depends on data")
        assert not isinstance(position, Value)
        if position >= listed.length - 1:
            listed = replace(listed, length=position + 1)
    return [listed.set(_checked(position, listed), x)]


@lowers_variants("TensorListPushBack")
def push_back(items: Variant, x: Value) -> list[Variant]:
    listed = _list(items)
    require(not isinstance(x, TensorList), "anygpu has no lowering for lists of lists")
    filler = full([], 0, FLOAT32)  # for an empty Optional, which nothing will read
    return [
        replace(listed, length=listed.length + 1).set(listed.length, filler if x is None else x)
    ]


@lowers_variants("TensorListPopBack")
def pop_back(items: Variant, element_shape: Static, *, element_dtype: DType) -> list[Variant]:
    listed = _list(items, element_dtype)
    shaped = listed.shaped(_shape(element_shape)) if element_dtype in ALL else listed
    return [replace(listed, length=listed.length - 1), shaped.get(listed.length - 1)]


@lowers_variants("TensorListResize")
def resize(items: Variant, count: Static) -> list[Variant]:
    listed = _list(items)
    require(scalar(count) >= 0, "a list's length must not be negative")
    if scalar(count) == listed.length:
        return [listed]
    is_unset = listed.base is None and not listed.writes
    base = None if is_unset else listed.dense(min(listed.length, scalar(count)))
    return [TensorList(scalar(count), listed.dtype, listed.shape, base)]


@lowers_variants("ZerosLike")
def zeros_like(x: Variant) -> list[Variant]:
    if isinstance(x, TensorList):
        return [TensorList(x.length, x.dtype, x.shape)]
    return [None if x is None else full(x.shape, 0, x.dtype)]


@lowers_variants("AddN")
def add_n(terms: list[Variant]) -> list[Variant]:
    return [functools.reduce(TensorList.plus, map(_list, terms))]


@lowers_variants("OptionalFromValue", when=lambda attributes: len(attributes["Toutput_types"]) == 1)
def optional_from_value(components: list[Value]) -> list[Variant]:
    require(isinstance(components[0], Value), "anygpu has no lowering for an Optional of a list")
    return [components[0]]


@lowers_variants("OptionalNone")
def optional_none() -> list[Variant]:
    return [None]


@lowers_variants("OptionalGetValue", when=lambda attributes: len(attributes["output_types"]) == 1)
def optional_get_value(x: Variant) -> list[Variant]:
    require(isinstance(x, Value), "the Optional has no value")
    return [x]


@lowers_variants("_AnygpuListParts")
def parts(items: Variant, *, T: DType) -> list[Value]:
    """A list on its way to another cluster: a tensor, and integers that select the plan there."""
    listed = replace(_list(items).settled(), dtype=T)
    count, base = listed.length, listed.base
    if base is None or count == 0:
        is_shaped = listed.shape is not None and -1 not in listed.shape
        table = listed.zeros(0) if is_shaped else full([0], 0, T)
        return [table, literal([count, UNSET if is_shaped else UNSHAPED], INT32)]
    if isinstance(base, Formula) and T == INT32 and base.elements.size <= 16:
        first, second = (
            [substitute(x, {base.iteration: k}) for x in base.elements.flat] for k in (0, 1)
        )
        slopes = [b - a for a, b in zip(first, second, strict=True)]
        lines = (a + slope * base.iteration.expr() for a, slope in zip(first, slopes, strict=True))
        if all(map(same, lines, base.elements.flat)):
            return [listed.zeros(0), literal([count, FORMULA, *first, *slopes], INT32)]
    table = listed.dense(count)
    step = set(leaves(axes(table.shape)[0]))
    if isinstance(table.node, ViewNode) and step.isdisjoint(
        x for i in table.node.coordinates for x in leaves(i)
    ):
        return [narrow(table, 0, 0, 1), literal([count, REPEATED], INT32)]
    return [table, literal([count, DENSE], INT32)]


@lowers_variants("_AnygpuListFromParts")
def from_parts(table: Value, description: Static) -> list[Variant]:
    count, form, *lines = vector(description)
    shape, base = table.shape[1:], None
    if form == FORMULA:
        iteration, half = Iteration("position", as_factor(count)), len(lines) // 2
        elements = [
            a + slope * iteration.expr()
            for a, slope in zip(lines[:half], lines[half:], strict=True)
        ]
        formula = Formula(
            np.array(elements, object).reshape([int(n) for n in shape]), table.dtype, iteration
        )
        return [TensorList(count, table.dtype, shape, formula)]
    if form in (DENSE, REPEATED):
        base = table.broadcast([count, *shape])
    return [TensorList(count, table.dtype, None if form == UNSHAPED else shape, base)]
