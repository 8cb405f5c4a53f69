"""The computations that `bench` times and `inspect` compiles."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.analysis.cases import attention, convolutions, memory, products, recurrent
from anygpu.analysis.cases.case import Case
from anygpu.analysis.errors import AnalysisError

CASES: tuple[Case, ...] = (
    *memory.CASES,
    *products.CASES,
    *recurrent.CASES,
    *convolutions.CASES,
    *attention.CASES,
)

# A few of each family.
OVERVIEW: tuple[Case, ...] = (
    *memory.CASES,
    products.Product(4096, 4096, 4096),
    products.Product(1024, 1024, 1024),
    products.Product(1, 4096, 4096),
    recurrent.Recurrent("lstm", 100, 32, 64, backward=True),
    convolutions.Convolution(28, 512, 128, 1),
    convolutions.Convolution(28, 128, 128, 3),
    attention.Attention(64, 128, 64, backward=True),
)


def matching(words: Sequence[str]) -> list[Case]:
    found = [case for case in CASES if not words or any(word in case.name for word in words)]
    if not found:
        raise AnalysisError(f"no case matches; they are {'; '.join(case.name for case in CASES)}")
    return found
