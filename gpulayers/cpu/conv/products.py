"""The two matrix products of a convolution, in the forms that BLAS does fastest. The first axis counts groups.

BLAS repacks both operands of a product before it multiplies. With few channels, that takes a third of the time or more.
But for AVX-512, OpenBLAS has kernels that multiply small matrices where they lie. So there a thin product is cut into
tiles, all of which go to NumPy as one batch.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import DType
from ...core.tracing import Span
from ...specs.windows import Sizes, ceil_div, round_up
from .. import threads
from ..columns import unbuffered
from ..matmul import split_product

# What OpenBLAS takes as small: the multiply-adds, and the results if the second operand is transposed.
_SMALL_WORK, _SMALL_RESULTS = 1_000_000, 1200
# For a larger weight gradient than this, repacking costs less than it saves.
_MOST_TILED_BYTES = 2**17
# Those kernels make tiles of the weight's gradient from pieces of 6 by 4, and others from rows of 64.
_ROWS, _COLUMNS, _STRIP = 6, 4, 64
_TILE_COLUMNS = 32


def multiply(matrix: Array, columns: Array, out: Array) -> None:
    """out = matrix @ columns"""
    with _span(matrix, columns, out):
        split_product(_multiply, matrix, columns, out)


def _multiply(matrix: Array, columns: Array, out: Array) -> None:
    _, rows, terms = matrix.shape
    width = _SMALL_WORK // (rows * terms * _STRIP) * _STRIP
    if terms == 1:  # NumPy keeps this case from BLAS, and its own loop is slow
        with unbuffered():
            np.multiply(matrix, columns, out=out)
    elif 0 < width < columns.shape[2] and _has_small_kernels(out.dtype):
        _in_tiles(matrix, columns, out, (rows, width, terms))
    else:
        np.matmul(matrix, columns, out=out)


class ProductSum:
    """The sum of left @ right' over blocks of columns, in the blocks' order."""

    def __init__(self, groups: int, left_rows: int, right_rows: int, dtype: DType) -> None:
        # BLAS is faster with the taller operand first, but a large result would be slow to transpose back.
        self._swapped = left_rows < right_rows and left_rows <= 128 and not _is_tiled(left_rows * right_rows, dtype)
        shape = (groups, right_rows, left_rows) if self._swapped else (groups, left_rows, right_rows)
        self._total = np.empty(shape, dtype)
        self.total = self._total.mT if self._swapped else self._total

    def add(self, groups: slice, left: Array, right: Array, *, is_first: bool) -> None:
        """The first block of some groups sets their total."""
        if self._swapped:
            left, right = right, left
        total = self._total[groups]
        term = total if is_first else np.empty_like(total)
        with _span(left, right, term):
            split_product(_multiply_transposed, left, right.mT, term)
        if not is_first:
            threads.in_order(lambda: np.add(total, term, out=total))


def _multiply_transposed(left: Array, right: Array, out: Array) -> None:
    """out = left @ right, where `right` is the transpose of columns."""
    _, rows, terms = left.shape
    columns = out.shape[2]
    if rows * columns * terms <= _SMALL_WORK // 4 or not _is_tiled(rows * columns, out.dtype):
        np.matmul(left, right, out=out)
        return
    width = _even(columns, max(_TILE_COLUMNS, _SMALL_RESULTS // rows), _COLUMNS)
    height = _even(rows, _SMALL_RESULTS // width, _ROWS)
    _in_tiles(left, right, out, (height, width, _even(terms, _SMALL_WORK // (height * width), 16)))


def _has_small_kernels(dtype: DType) -> bool:
    return dtype.kind == "f" and threads.has_small_products()


def _is_tiled(weights: int, dtype: DType) -> bool:
    return weights * dtype.itemsize <= _MOST_TILED_BYTES and _has_small_kernels(dtype)


def _even(length: int, most: int, multiple: int) -> int:
    """The size of about equal parts of `length`: at most `most`, and a multiple of `multiple` if there are several."""
    if length <= most or most < multiple:
        return min(length, most)
    return round_up(ceil_div(length, ceil_div(length, most - most % multiple)), multiple)


def _in_tiles(a: Array, b: Array, out: Array, tile: Sizes) -> None:
    """out = a @ b, from products of at most `tile` rows, columns and terms."""
    # The tiles of the larger operand are the outer loop, so that each stays in the cache until it is used up.
    groups, (row, column) = len(out), (2, 3) if a.size > b.size else (3, 2)
    for (rows, down), (columns, across), (terms, deep) in _batches((*out.shape[1:], a.shape[2]), tile):
        left = a[:, rows, terms].reshape(groups, *down, *deep, 1).transpose(3, 0, 1, 5, 2, 4).swapaxes(2, row)
        right = b[:, terms, columns].reshape(groups, *deep, *across, 1).transpose(1, 0, 3, 5, 2, 4).swapaxes(2, column)
        results = (
            out[:, rows, columns].reshape((groups, *down, *across), copy=False).swapaxes(2, 3).swapaxes(1, row - 1)
        )
        if terms.start:
            results += (left @ right)[0]
        elif deep[0] > 1:
            np.add.reduce(np.matmul(left, right, order="C"), out=results)
        else:
            np.matmul(left[0], right[0], out=results, order="C")


@functools.lru_cache(maxsize=256)
def _batches(lengths: Sizes, tile: Sizes) -> list[tuple[tuple[slice, Sizes], ...]]:
    """Boxes of equal tiles: for each axis its range, and (tiles, their size). What is left of an axis comes last."""
    axes = []
    for length, size in zip(lengths, tile, strict=True):
        count, rest = divmod(length, size)
        parts = (slice(0, length - rest), (count, size)), (slice(length - rest, length), (1, rest))
        axes.append([part for part in parts if all(part[1])])
    return list(itertools.product(*axes))


def _span(a: Array, b: Array, out: Array) -> Span:
    return Span("gemm", False, flops=2 * out.size * a.shape[2], bytes_moved=a.nbytes + b.nbytes + out.nbytes)
