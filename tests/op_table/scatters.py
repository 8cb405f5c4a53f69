from __future__ import annotations

import numpy as np

from op_table.data import BFLOAT16, bools, floats, ints, positive
from op_table.row import Var, exact_row, row

SEGMENTS = [f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Min", "Max")]
ROW_UPDATES = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")
COORDINATE_UPDATES = ("Add", "Sub", "Min", "Max", "Update")
REPEATED = [[3, 0, 3], [1, 3, 0]]
PAIRS = [[[0, 2], [3, 1]], [[0, 2], [1, 0]]]
NOTHING = np.zeros((0, 2), np.int32)
SORTED, VALUES, UNCHECKED = [[0, 2], [1, 0], [3, 1]], [1.5, -2, 3], {"validate_indices": False}

ROWS = [
    *(row(op, floats(2, 3, 19), [[3, 0, 3], [-1, 3, 0]], 5) for op in SEGMENTS),
    *(row(op, ints(7, dtype=np.int64), ints(7, low=0, high=3), np.int64(4)) for op in SEGMENTS),
    row("UnsortedSegmentMax", floats(3, 2, dtype=np.float16), [0, 0, 2], 3),
    row("UnsortedSegmentMin", floats(3, 2, dtype=BFLOAT16), [0, 0, 2], 3),
    row("UnsortedSegmentSum", floats(3, 2), 1, 2),
    row("UnsortedSegmentSum", floats(0, 2), [], 3),
    row("UnsortedSegmentSum", floats(2, 2), [-1, -1], 0),
    *(
        row(f"ResourceScatter{name}", Var(floats(5, 19)), REPEATED, positive(2, 3, 19))
        for name in ROW_UPDATES
    ),
    row("ResourceScatterAdd", Var(floats(5, 2, 3)), np.array([4, 4, 1]), 0.5),
    row("ResourceScatterSub", Var(floats(5, dtype=np.float16)), 2, np.float16(0.5)),
    row("ResourceScatterDiv", Var(np.array([100, -100, 7])), [0, 1, 0, 1], np.array([3, 3, -4, 7])),
    row("ResourceScatterUpdate", Var(bools(4, 3)), [2, 0], bools(2, 3)),
    row("ScatterNd", PAIRS, floats(2, 2, 19), [4, 3, 19]),
    row("ScatterNd", [[2], [0], [2]], [True, True, False], [4]),
    row("ScatterNd", NOTHING, floats(0), [4, 3]),
    row("ScatterNd", [[0, 3], [1, 1], [-1, 4]], floats(3), [4, 3], bad_indices_policy="IGNORE"),
    *(
        row(f"TensorScatter{name}", floats(4, 3, 19), PAIRS, floats(2, 2, 19))
        for name in COORDINATE_UPDATES
    ),
    row("TensorScatterSub", ints(4, 3, dtype=np.uint8, low=0), PAIRS, ints(2, 2, dtype=np.uint8)),
    row("TensorScatterUpdate", ints(4, 3), np.array(PAIRS), ints(2, 2)),
    *(
        row(f"ResourceScatterNd{name}", Var(floats(4, 3, 19)), PAIRS, floats(2, 2, 19))
        for name in COORDINATE_UPDATES
    ),
    exact_row("ReverseSequence", floats(4, 5, 19), [5, 0, 1, 4], seq_dim=1),
    exact_row("ReverseSequence", floats(5, 3), np.array([2, 5, 3]), seq_dim=0, batch_dim=1),
    exact_row("ReverseSequence", bools(2, 5, 3, 4), [2, 0, 5, 3], seq_dim=1, batch_dim=3),
    exact_row("ReverseSequence", floats(0, 5), [], seq_dim=1),
    exact_row("ReverseSequence", floats(2, 0), [0, 0], seq_dim=1),
    row("ScatterNdNonAliasingAdd", floats(4, 3), PAIRS, floats(2, 2)),
    exact_row("SparseToDense", SORTED, [4, 3], VALUES, 0.5),
    exact_row("SparseToDense", [[3, 1], [0, 2], [3, 1]], [4, 3], VALUES, 0.5, **UNCHECKED),
    row("SparseToDense", np.array(SORTED), np.array([4, 3]), np.array([7, 8, 9]), np.int64(-1)),
    row("SparseToDense", [1, 4], [6], True, False),
    row("SparseToDense", 2, [3], 7, 1),
    row("SparseToDense", NOTHING, [2, 3], np.float32([]), 1.0),
    row("SparseToDense", NOTHING, [2, 0], 2.0, 1.0),
]

BAD_ROWS = [
    row("UnsortedSegmentSum", floats(3, 2), [0, 1], 2),
    row("UnsortedSegmentMax", floats(2), [0, 1], -1),
    row("ResourceScatterAdd", Var(floats(5, 3)), [0, 1], floats(3)),
    row("ResourceScatterUpdate", Var(floats(5, 3)), [0, 1], floats(3, 3)),
    row("ScatterNd", [[0, 1]], floats(2), [4, 3]),
    row("ScatterNd", [[0, 1, 2]], floats(1), [4, 3]),
    row("ScatterNd", [[0]], floats(1), [0]),
    row("TensorScatterAdd", floats(4, 3), [[0]], floats(1, 2)),
    row("ResourceScatterNdAdd", Var(floats(4, 3)), [[0]], floats(2, 3)),
    row("ReverseSequence", floats(2, 3), [1, 1, 1], seq_dim=1),
    row("ReverseSequence", floats(2, 3), [1, 1], seq_dim=0),
    row("ReverseSequence", floats(2, 3), [1, 1], seq_dim=2),
    row("SparseToDense", SORTED[::-1], [4, 3], VALUES, 0.0),
    row("SparseToDense", [1, 1], [4], 1.0, 0.0),
    row("SparseToDense", SORTED, [4, 2], VALUES, 0.0),
    row("SparseToDense", [0, -1], [4], 1.0, 0.0, **UNCHECKED),
    row("SparseToDense", [0], [0], 1.0, 0.0, **UNCHECKED),
    row("SparseToDense", SORTED, [4, -3], VALUES, 0.0),
    row("SparseToDense", SORTED, [12], VALUES, 0.0),
    row("SparseToDense", 1, 4, 1.0, 0.0),
    row("SparseToDense", SORTED, [4, 3], [1.0], 0.0),
    row("SparseToDense", SORTED, [4, 3], VALUES, [0.0]),
    row("SparseToDense", PAIRS, [4, 3], 1.0, 0.0),
]
