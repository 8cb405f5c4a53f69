"""The register-tiled product. Every matrix product, convolution and recurrence goes through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from anygpu.kernels.language import Builder, Fragment, Operands, Tile


def tiled_product(
    kernel: Builder, tile: Tile, loads: Iterable[Operands], epilogue: Callable[[Fragment], None]
) -> None:
    """`loads` is a generator that opens the loops over k, and yields inside them."""
    totals = Fragment(kernel, tile)
    for operands in loads:
        totals.multiply_add(operands)
    epilogue(totals)
