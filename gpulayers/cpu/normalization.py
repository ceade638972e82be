"""Normalizing (N, C, *spatial). Statistics are (1 or N, groups), and like the parameters in the accumulator's type.

The work goes block by block, so that each array crosses the memory bus once however many operations it takes.
"""

from __future__ import annotations

import functools

import numpy as np

from ..core import dtypes
from ..core.arrays import Array
from ..specs.pending import Term
from ..specs.windows import Sizes, ceil_div, pieces
from .blocks import BLOCK_ELEMENTS

_MOST_ROWS = 256  # NumPy adds up rows one after another, which loses digits in float32

_Index = tuple[slice, ...]


@np.errstate(all="ignore")
def moments(x: Array, groups: int | None) -> tuple[Array, Array]:
    sets = (1, x.shape[1]) if groups is None else (len(x), groups)
    x = x.reshape(len(x) // sets[0], sets[0] * sets[1], -1)
    wide, (outer, lines, inner) = dtypes.accumulator(x.dtype), x.shape
    # Squares are taken around the mean of an eighth, which lies within three deviations of the true one.
    eighth = ceil_div(inner, 8)
    centre = (np.add.reduce(x[:, :, :eighth], (0, 2), np.float64) / (outer * eighth)).astype(wide)
    plain, squares = np.zeros(lines), np.zeros(lines)
    for block, _ in _blocks(x.shape, 1):
        centred = x[block].astype(wide, copy=False) - centre[block[1], None]
        plain[block[1]] += np.einsum("ncs->c", centred)
        squares[block[1]] += np.einsum("ncs,ncs->c", centred, centred)
    offset = plain / (outer * inner)
    variance = np.maximum(squares / (outer * inner) - offset * offset, 0)
    return (centre + offset).astype(wide).reshape(sets), variance.astype(wide).reshape(sets)


@np.errstate(all="ignore")
def normalize(term: Term) -> Array:
    x, mean, variance, eps, weight, bias, *_ = term
    shape, wide, x = x.shape, mean.dtype, x.reshape(*x.shape[:2], -1)
    y, centre, scale = np.empty_like(x), _for_rows(mean, x), _for_rows(1 / np.sqrt(variance + eps), x, weight)
    for block, rows in _blocks(x.shape, len(mean)):
        out = y[block]
        part = np.subtract(x[block].astype(wide, copy=False), centre[rows], out=out if out.dtype == wide else None)
        part *= scale[rows]
        if bias is not None:
            part += bias[block[1], None]
        if part is not out:
            out[...] = part
    return y.reshape(shape)


@np.errstate(all="ignore")
def gradient_sums(term: Term) -> tuple[Array, Array, Array]:
    x, mean, variance, eps, weight, _, _, grad_output, *_ = term
    rows_each, wide = x.shape[1] // mean.shape[1], mean.dtype
    shape, centre = (len(x) // len(mean), mean.size * rows_each, -1), mean.repeat(rows_each)
    x, grad_output, sums = x.reshape(shape), grad_output.reshape(shape), np.zeros((2, len(centre)))
    for block, _ in _blocks(x.shape, 1):
        grad, lines = grad_output[block].astype(wide, copy=False), block[1]
        sums[0, lines] += np.einsum("ncs->c", grad)
        sums[1, lines] += np.einsum("ncs,ncs->c", grad, x[block].astype(wide, copy=False) - centre[lines, None])
    sums[1] /= np.sqrt(variance + eps).repeat(rows_each)
    by_sample = sums.reshape(2, len(mean), -1)
    grad_bias, grad_weight = np.add.reduce(by_sample, 1).astype(wide)
    weighted = by_sample if weight is None else by_sample * weight
    means = weighted.reshape(2, mean.size, -1).sum(2) / (x.size // mean.size)
    return grad_weight, grad_bias, means.astype(wide)


@np.errstate(all="ignore")
def input_gradient(term: Term) -> Array:
    x, mean, variance, eps, weight, _, _, grad_output, grad_means, _ = term
    shape, wide, x = x.shape, mean.dtype, x.reshape(*x.shape[:2], -1)
    grad_output, dx, inverse = grad_output.reshape(x.shape), np.empty_like(x), 1 / np.sqrt(variance + eps)
    scale, centre = _for_rows(inverse, x, weight), _for_rows(mean, x)
    if grad_means is not None:
        means = grad_means.reshape(2, *mean.shape)
        offset, slope = _for_rows(means[0] * inverse, x), _for_rows(means[1] * inverse * inverse, x)
    for block, rows in _blocks(x.shape, len(mean)):
        out, grad = dx[block], grad_output[block].astype(wide, copy=False)
        part = np.multiply(grad, scale[rows], out=out if out.dtype == wide else None)
        if grad_means is not None:
            through_statistics = x[block].astype(wide, copy=False) - centre[rows]
            through_statistics *= slope[rows]
            through_statistics += offset[rows]
            part -= through_statistics
        if part is not out:
            out[...] = part
    return dx.reshape(shape)


@np.errstate(all="ignore")
def update_running(
    running: tuple[Array, Array], batches: Array, mean: Array, variance: Array, unbiasing: float, momentum: float | None
) -> None:
    measured = np.add.reduce(mean) / len(mean), np.add.reduce(variance) / len(mean) * unbiasing
    if not np.isfinite(measured).all():
        return
    if batches is not None:
        batches += 1
    share = 1 / int(batches) if momentum is None else momentum
    for old, new in zip(running, measured, strict=True):
        old[...] = (1 - share) * old + share * new


@functools.lru_cache(maxsize=256)
def _blocks(shape: Sizes, samples: int) -> list[tuple[_Index, _Index]]:
    """The blocks of (N, C, inner), each with the index of its rows in an array (samples, C, 1)."""
    most = min(BLOCK_ELEMENTS, _MOST_ROWS * shape[1] * shape[2])
    return [
        ((piece.samples, *piece.box), (piece.samples if samples > 1 else slice(None), piece.box[0]))
        for piece in pieces(shape[0], shape[1:], most)
    ]


def _for_rows(of_sets: Array, x: Array, weight: Array = None) -> Array:
    """(1 or N, groups) -> (1 or N, C, 1), times any weight."""
    values = of_sets.repeat(x.shape[1] // of_sets.shape[1], 1)
    return (values if weight is None else values * weight)[..., None]
