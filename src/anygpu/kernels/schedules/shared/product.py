"""The register-tiled product. Every matrix product, convolution and recurrence goes through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from anygpu.kernels.language import Builder, Fragment, Operands, Tile
from anygpu.kernels.language.matrix import MatrixCore, MatrixFragment, MatrixTile


def tiled_product(
    kernel: Builder,
    tile: Tile | tuple[MatrixCore, MatrixTile],
    loads: Iterable[Operands],
    epilogue: Callable[[Fragment], None],
) -> None:
    """`loads` is a generator that opens the loops over k, and yields inside them."""
    totals = Fragment(kernel, tile) if isinstance(tile, Tile) else MatrixFragment(*tile)
    for operands in loads:
        totals.multiply_add(operands)
    epilogue(totals if isinstance(totals, Fragment) else totals.by_rows())
