"""A convolution as one product for each tap, over only the positions at which that tap meets the input.

With dilation 12 on a 33x33 map, 43% of all taps lie in the padding. Leaving them out is worth the copies if the layer
is wide. Problems are three-dimensional, and arrays are float32 or float64.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core import dtypes
from ...core.arrays import Array
from ...core.caching import cached
from ...core.dtypes import DType
from ...core.settings import get_options
from ...core.tracing import Span
from ...specs.windows import ConvProblem, Sizes
from .. import threads
from ..columns import copy, meeting
from .products import multiply
from .strategies import orders, reordered

# Rough costs in nanoseconds: of a multiply-add, of reordering a weight, and of copying or adding a voxel.
_MULTIPLY_ADD, _WEIGHT, _VOXEL = 0.015, 1.5, 0.6
_MOST_TAPS = 125


class _Tap(NamedTuple):
    weights: tuple[Any, ...]
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    positions: int


def suits(problem: ConvProblem, dtype: DType) -> bool:
    return _is_faster(problem) and dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and _room(problem, dtype) > 0


def forward(problem: ConvProblem, x: Array, weight: Array, bias: Array | None) -> Array:
    x, matrices = x.reshape(problem.input_shape), _matrices(problem, weight)
    y = np.empty(problem.output_shape, x.dtype)
    y[...] = 0 if bias is None else bias[:, None, None, None]

    def work(tap: _Tap) -> None:
        _add_product(y[tap.outputs], matrices[tap.weights], _columns(problem, x[tap.inputs]))

    _for_each_tap(work, problem, x.dtype)
    return y


def grad_input(problem: ConvProblem, grad_output: Array, weight: Array) -> Array:
    grad_output, matrices = grad_output.reshape(problem.output_shape), _matrices(problem, weight)
    dx = np.zeros(problem.input_shape, weight.dtype)

    def work(tap: _Tap) -> None:
        _add_product(dx[tap.inputs], matrices[tap.weights].mT, _columns(problem, grad_output[tap.outputs]))

    _for_each_tap(work, problem, dx.dtype)
    return dx


def grad_weight(problem: ConvProblem, grad_output: Array, x: Array) -> Array:
    x, grad_output = x.reshape(problem.input_shape), grad_output.reshape(problem.output_shape)
    matrices = np.zeros(_matrices_shape(problem), x.dtype)

    def work(tap: _Tap) -> None:
        gradients, patches = _columns(problem, grad_output[tap.outputs]), _columns(problem, x[tap.inputs])
        multiply(gradients, patches.mT, matrices[tap.weights])

    _for_each_tap(work, problem, x.dtype)
    return reordered(matrices.reshape(problem.filters, -1), _orders(problem)[1])


def _for_each_tap(work: Callable[[_Tap], None], problem: ConvProblem, dtype: DType) -> None:
    """With too few taps or too little room for all threads, they share each product instead."""
    taps, count = _taps(problem), threads.available()
    threads.each(work, taps, count if count <= min(len(taps) // 3, _room(problem, dtype)) else 1)


def _matrices(problem: ConvProblem, weight: Array) -> Array:
    return reordered(weight.reshape(problem.filters, -1), _orders(problem)[0]).reshape(_matrices_shape(problem))


def _matrices_shape(problem: ConvProblem) -> Sizes:
    groups = problem.groups
    return groups, problem.filters // groups, *problem.window.kernel, problem.channels // groups


def _orders(problem: ConvProblem) -> tuple[Array, Array]:
    return orders(problem.channels // problem.groups, problem.window.kernel, (1, 1, 1))


def _columns(problem: ConvProblem, voxels: Array) -> Array:
    """(N, channels, *box) -> (groups, channels of each, N * positions)"""
    by_channel = voxels.swapaxes(0, 1)
    with Span("unfold", False, bytes_moved=2 * voxels.nbytes):
        copy(columns := np.empty(by_channel.shape, voxels.dtype), by_channel)
    return columns.reshape(problem.groups, len(columns) // problem.groups, -1)


def _add_product(voxels: Array, matrices: Array, columns: Array) -> None:
    by_channel = voxels.swapaxes(0, 1)
    multiply(matrices, columns, product := np.empty((*matrices.shape[:2], columns.shape[2]), columns.dtype))
    threads.in_order(lambda: np.add(by_channel, product.reshape(by_channel.shape), out=by_channel))


def _room(problem: ConvProblem, dtype: DType) -> int:
    """The threads for which the workspace suffices. Each has a tap's operands, and the results of up to two."""
    elements = problem.elements - math.prod(problem.weight_shape)
    return get_options().workspace_bytes // (4 * elements * dtype.itemsize)


@cached
def _is_faster(problem: ConvProblem) -> bool:
    if problem.window.taps > _MOST_TAPS:
        return False
    met = problem.batch * sum(tap.positions for tap in _taps(problem.as_3d()))
    left_out = problem.batch * problem.window.taps * problem.window.positions - met
    saved = (left_out * _MULTIPLY_ADD - problem.window.taps * _WEIGHT) * math.prod(problem.weight_shape[:2])
    return saved > met * (problem.channels + problem.filters) * _VOXEL


@cached
def _taps(problem: ConvProblem) -> list[_Tap]:
    """Those that meet the input, with most positions first, so that threads end together."""
    window = problem.window
    axes = [
        [(tap, *found) for tap in range(window.kernel[axis]) if (found := meeting(window, axis, tap))]
        for axis in range(3)
    ]
    taps = []
    for parts in itertools.product(*axes):
        weights, outputs, inputs = zip(*parts, strict=True)
        positions = math.prod(cut.stop - cut.start for cut in outputs)
        taps.append(_Tap((..., *weights, slice(None)), (..., *outputs), (..., *inputs), positions))
    return sorted(taps, key=lambda tap: -tap.positions)
