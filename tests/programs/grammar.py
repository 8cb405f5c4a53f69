"""Random programs, as trees of templates.

A program has a fixed set of names, each of one kind, and every statement keeps their kinds. So any
statement may be dropped or moved, and any expression swapped for another of its kind.

| Kind | Names | Type |
|---|---|---|
| rows | a, b | float32[n, 3] |
| ragged | r | float32[any, 3] |
| vector | h; the variables v and u | float32[3] |
| int | i, j; k, which is data; t, the innermost loop's counter | int32 |
| | items | A TensorArray of vectors, with at least 2 |
| | ids | int32[n], from 0 to 3 |
| | the variables table and count | float32[4, 3] and int64 |

Floats stay small whole numbers, so no order of a sum and no rounding can decide a condition.
"""

from __future__ import annotations

import random
import re
from dataclasses import dataclass

BLOCK, BRANCH = "block", "branch"
# A loop's parts are its bound, a further condition and its body.
LOOPS = {
    "up": ("0", "t < {}", "t + 1"),
    "by two": ("1", "t <= {}", "t + 2"),
    "down": ("{}", "t > 0", "t - 1"),
    "doubling": ("1", "t < 2 * {}", "t * 2"),
}
NO_CONDITION = "True"

# One choice to a line, after its weight. `<kind>` is a part, and ! marks what may raise an error.
# A kind's first line is its simplest.
_RULES = {
    "rows": """
        5 a
        3 b
        3 (<rows> + <rows>) % 5
        3 (<rows> * <vector> + 1) % 5
        2 (<rows> - <scalar>) % 5
        2 (<rows> @ table[:3]) % 5
        1 <rows>[::-1]
        1 tf.cumsum(<rows>) % 5
        1 tf.roll(<rows>, <int> % 3, 0)
        1 tf.where(<rows> > <scalar>, <rows>, <rows>)
        1 tf.gather(table, ids)
        1 tf.map_fn(lambda h: <vector>, <rows>)
        1 tf.scan(lambda h, row: (<vector> + row) % 5, <rows>, h)
        !2 tf.gather(table, ids + <int> % 2)
        !1 tf.gather(<rows>, ids)
        !1 (<rows> + tf.nn.sparse_softmax_cross_entropy_with_logits(ids, a)[:, None] // 99)
    """,
    "ragged": """
        6 r
        1 <rows>
        3 <ragged>[::2]
        2 <ragged>[1:]
        1 <ragged>[: <int> % 4]
        2 tf.concat([<ragged>, [<vector>]], 0)
        1 tf.tile(<ragged>, [2, 1])[:11]
        1 tf.pad(<ragged>, [[1, 0], [0, 0]])
        2 (<ragged> + <vector>) % 5
        1 tf.boolean_mask(<rows>, ids > 1)
        1 items.stack()
        !1 (<ragged> + r) % 5
    """,
    "vector": """
        6 h
        2 v.read_value()
        2 u.read_value()
        3 (<vector> + <vector>) % 5
        3 (<vector> * 2 + <scalar>) % 5
        2 tf.reduce_sum(<rows>, 0) % 5
        2 tf.reduce_sum(<ragged>, 0) % 5
        1 <vector>[::-1]
        1 tf.linalg.matvec(table[1:], <vector>) % 5
        1 table[<int> % 4]
        2 tf.gather(table, <int> % 4)
        2 items.read(<int> % 2)
        1 items.read(items.size() - 1)
        !2 <rows>[t]
        !1 <ragged>[<int> % 3]
        !2 tf.gather(<ragged>, <int> % 4)
        !2 items.read(<int> % 4)
        !1 items.read(t)
    """,
    "scalar": """
        2 h[0]
        4 tf.cast(<int> % 5, tf.float32)
        1 tf.reduce_max(<vector>)
        1 tf.reduce_sum(<rows>) % 5
    """,
    "int": """
        6 t
        2 i
        2 j
        2 k
        2 tf.shape(a)[0]
        1 tf.size(r)
        1 items.size()
        2 (<int> + 1)
        2 (<int> - <int>)
        1 (<int> * <int>)
        2 (<int> * 1103515245 + 12345)
        1 (<int> + 2147483645)
        2 (<int> // 3)
        1 (<int> % 7)
        1 tf.truncatemod(<int>, 4)
        1 tf.minimum(<int>, <int>)
        1 tf.abs(<int> - 2)
        1 tf.bitwise.bitwise_xor(<int>, <int>)
        1 tf.cast(tf.cast(<int> * 50, tf.int8), tf.int32)
        1 tf.cast(tf.cast(<int>, tf.int64) * 3000000019 // 11, tf.int32)
        1 tf.cast(<scalar>, tf.int32)
        1 tf.cast(count, tf.int32)
        1 tf.where(<condition>, <int>, <int>)
        !2 (<int> // (<int> % 3))
    """,
    "bound": """
        5 3
        5 tf.shape(a)[0]
        1 tf.minimum(tf.shape(r)[0], 5)
        1 k
        1 <int> % 4
    """,
    "condition": """
        3 k > 1
        3 <scalar> > 1
        2 <int> % 2 < 1
        1 <int> > <int>
        2 tf.shape(a)[0] > 1
        2 tf.size(r) > 6
    """,
    "going on": f"""
        12 {NO_CONDITION}
        2 tf.shape(r)[0] > 1
        1 tf.size(r) < 20
        2 items.size() < 4
        1 i < 5
        1 <condition>
    """,
    "statement": """
        4 h = <vector>
        4 a = <rows>
        1 b = <rows>
        3 r = <ragged>
        2 i = <int>
        1 j = <int>
        1 i = i + 2
        2 items = items.write(<int> % 2, <vector>)
        2 items = items.write(items.size(), <vector>)
        1 items = items.write(t % 6, <vector>)
        2 items = items.write(t, <vector>)
        2 v.assign(<vector>)
        2 u.assign_add(<vector>)
        1 u.assign(v)
        1 add_through_another_handle(v, <vector>)
        1 table.scatter_add(tf.IndexedSlices(<rows>, ids))
        1 table.scatter_nd_update([[<int> % 4]], [<vector>])
        1 count.assign_add(tf.cast(<int>, tf.int64))
        !1 table.scatter_add(tf.IndexedSlices(<rows>, ids + <int> % 2))
        !1 tf.debugging.Assert(<condition>, ["no"])
    """,
}
_PART = re.compile(r"<([a-z]+)>")
_SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5]


@dataclass(frozen=True)
class Term:
    kind: str
    template: str  # with {} for each part; or BLOCK, BRANCH, or a key of LOOPS
    parts: tuple[Term, ...] = ()


@dataclass(frozen=True)
class Program:
    body: Term
    sizes: tuple[tuple[int, int], ...]  # of `a` and of `r`, for each call
    mode: str  # "any size" is traced once, "each size" for each size, and "eager" never
    has_gradients: bool
    is_aliased: bool  # `u` is `v`, and `b` starts as `a`


@dataclass(frozen=True)
class _Rule:
    weight: int
    may_raise: bool
    template: str
    kinds: tuple[str, ...]


def _rule(line: str) -> _Rule:
    weight, text = line.split(maxsplit=1)
    kinds = tuple(_PART.findall(text))
    return _Rule(int(weight.lstrip("!")), weight[0] == "!", _PART.sub("{}", text), kinds)


RULES = {kind: list(map(_rule, text.strip().splitlines())) for kind, text in _RULES.items()}


def simplest(kind: str) -> Term:
    first = RULES[kind][0]
    return Term(kind, first.template, tuple(map(simplest, first.kinds)))


class _Maker:
    def __init__(self, pick: random.Random, may_raise: bool) -> None:
        self._pick, self._may_raise = pick, may_raise

    def term(self, kind: str, depth: int) -> Term:
        rules = [x for x in RULES[kind] if self._may_raise or not x.may_raise]
        rules = [x for x in rules if depth > 0 or not x.kinds]
        (rule,) = self._pick.choices(rules, [x.weight * (1 + x.may_raise) for x in rules])
        return Term(kind, rule.template, tuple(self.term(x, depth - 1) for x in rule.kinds))

    def block(self, length: int, nesting: int, controls: int) -> Term:
        """`controls` of its statements are loops or branches."""
        statements = [self.term("statement", self._pick.choice([2, 3, 3])) for _ in range(length)]
        statements += [self._control(nesting) for _ in range(controls)]
        self._pick.shuffle(statements)
        return Term(BLOCK, BLOCK, tuple(statements))

    def _control(self, nesting: int) -> Term:
        pick = self._pick
        nested = int(nesting < 2 and pick.random() < (0.35, 0.1)[nesting])
        body = self.block(pick.choice([1, 1, 2, 2, 3]) - nested, nesting + 1, nested)
        if pick.random() < (0.25, 0.6, 0.6)[nesting]:
            otherwise = self.block(pick.randrange(2), nesting + 1, 0)
            return Term("statement", BRANCH, (self.term("condition", 2), body, otherwise))
        (form,) = pick.choices(list(LOOPS), [10, 2, 3, 1])
        return Term("statement", form, (self.term("bound", 2), self.term("going on", 2), body))


def generate(seed: int, bad_indices: bool = True) -> Program:
    pick = random.Random(seed)
    maker = _Maker(pick, may_raise=pick.random() < 0.35 and bad_indices)
    body = maker.block(pick.choice([0, 1, 1, 2]), 0, pick.choice([1, 1, 1, 1, 2]))
    (mode,) = pick.choices(["any size", "each size", "eager"], [8, 1, 1])
    calls = pick.choice([2, 2, 3, 3, 4])
    sizes = tuple((pick.choice(_SIZES), pick.choice(_SIZES)) for _ in range(calls))
    return Program(body, sizes, mode, pick.random() < 0.2, pick.random() < 0.3)
