"""Max pooling of volumes (count, D, H, W), and its gradient."""

from __future__ import annotations

import math
from typing import Any

import cupy
import numpy as np

from ...core.arrays import ALIGNMENT, Array
from ...core.dtypes import DType
from ...specs.activations import Function
from ...specs.pending import Term, sample_step
from ...specs.resampling import AxisMap, Rule
from ...specs.windows import MOST_EXTENT, Sizes, Window
from ..launch import Launch, cached, kernel
from ..launch.teams import WARP
from .gather import VOLUMES, Bytes, Slabs, plan
from .normalization import NO_TERM, kind_of, layout_of, sets_of

_MOST_OVERLAP = 3  # a term's value is computed again for each window that holds it


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """(y, what the gradient needs): here each output's choice of input."""
    pool, choose, splits, choice = _pooling(len(x), x.dtype, window)
    y = cupy.ndarray((len(x), *window.output), x.dtype)
    choices = cupy.ndarray(y.shape, choice)
    if splits == 1:
        pool(x, *NO_TERM[1:], y, choices)
    else:
        partials = cupy.ndarray((splits, y.size), y.dtype), cupy.ndarray((splits, y.size), choice)
        pool(x, *NO_TERM[1:], *partials)
        choose(*partials, y, choices)
    return y, choices


def max_pool_of_term(term: Term, window: Window) -> tuple[Array, Array] | None:
    """The same for a term's value, of which each row is a volume. None where that had better be computed first."""
    if not (pool := _pooling_of_term(*layout_of(term), window)):
        return None
    y = cupy.ndarray((math.prod(term.x.shape[:2]), *window.output), term.x.dtype)
    pool(*term.arrays, y, choices := cupy.ndarray(y.shape, _choice(window)))
    return y, choices


def max_pool_gradient(saved: Array, grad_output: Array, window: Window) -> Array:
    dx = cupy.ndarray((len(grad_output), *window.input), grad_output.dtype)
    _unpooling(len(dx), dx.dtype, saved.dtype, window, 0, 0)[0](grad_output, saved, None, dx)
    return dx


def max_pool_gradient_onto(addend: Array, saved: Array, grad_output: Array, window: Window) -> Array:
    """That gradient plus `addend`, in the shape of the latter."""
    step, size = sample_step(addend), math.prod(addend.shape[1:])
    launch, is_staged = _unpooling(len(grad_output), addend.dtype, saved.dtype, window, size, step - size)
    if not (step and is_staged) or size * addend.itemsize % ALIGNMENT:
        return max_pool_gradient(saved, grad_output, window).reshape(addend.shape) + addend
    launch(grad_output, saved, addend[0], dx := cupy.ndarray(addend.shape, addend.dtype))
    return dx


def _choice(window: Window) -> DType:
    return np.dtype(np.uint8 if math.prod(window.extent) < 256 else np.int32)


def _constants(dtype: DType, choice: DType) -> dict[str, Any]:
    return {"T": dtype, "CHOICE": choice, "OF_TERM": False, "KIND": kind_of(None)}


def _slabs(volumes: int, dtype: DType, choice: DType, window: Window) -> Slabs:
    return plan(volumes, _boxes(window), False, window.kernel, Bytes(dtype.itemsize, dtype.itemsize + choice.itemsize))


@cached
def _pooling(volumes: int, dtype: DType, window: Window) -> tuple[Launch, Launch, int, DType]:
    """Two launches, the number of partial results that the second chooses among, and the type of a choice."""
    choice, window, size = _choice(window), _flattened(window), volumes * window.positions
    slabs, constants = _slabs(volumes, dtype, choice, window), _constants(dtype, choice)
    pool = slabs.prepared("pooling.cu", "max_pool", sets_of(1, (1, 1), 0, None), window, **constants)
    choose = kernel("pooling.cu", "best_of_splits", **constants, STAGED=slabs.staged)
    return pool, choose.prepared_for_each(size * WARP, size, slabs.splits), slabs.splits, choice


@cached
def _pooling_of_term(
    shape: Sizes, dtype: DType, statistics_shape: Sizes, eps: float, function: Function | None, window: Window
) -> Launch | None:
    slabs = _slabs(math.prod(shape[:2]), dtype, _choice(window), window)
    overlaps = window.taps > _MOST_OVERLAP * math.prod(window.stride)
    if overlaps or not slabs.staged or slabs.depth > VOLUMES or slabs.splits > 1:
        return None
    constants = _constants(dtype, _choice(window)) | {"OF_TERM": True, "KIND": kind_of(function)}
    return slabs.prepared(
        "pooling.cu", "max_pool", sets_of(shape[1], statistics_shape, eps, function), window, **constants
    )


@cached
def _unpooling(
    volumes: int, dtype: DType, choice: DType, window: Window, sample_size: int, gap: int
) -> tuple[Launch, int]:
    """Also whether its slabs are staged."""
    window = _flattened(window)
    axes = _boxes(window)
    taps = tuple(axis.most_read(1, adjoint=True) for axis in axes)
    slabs = plan(volumes, axes, True, taps, Bytes(dtype.itemsize + choice.itemsize, dtype.itemsize), may_split=False)
    launch = slabs.prepared("pooling.cu", "max_pool_gradient", sample_size, gap, window, **_constants(dtype, choice))
    return launch, slabs.staged


def _flattened(window: Window) -> Window:
    """A window over the whole volume as one long row, which reads better than many short ones."""
    is_global = window.kernel == window.extent == window.input and not any(window.before) and max(window.output) == 1
    return Window.over((1, 1, window.taps), (1, 1, window.taps)) if is_global and window.taps <= MOST_EXTENT else window


def _boxes(window: Window) -> tuple[AxisMap, ...]:
    """Maps that read the same stretches as the window."""
    axes = zip(window.input, window.output, window.stride, window.before, window.extent, strict=True)
    return tuple(AxisMap(Rule.SUM, size, out, step, -before, width=extent) for size, out, step, before, extent in axes)
