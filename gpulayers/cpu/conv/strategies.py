"""The ways to lay a convolution out as a matrix product, and the choice among them.

A tap joins an input voxel to an output voxel. The textbook way applies every tap by unfolding the input, which copies
it 27 times for a 3x3x3 kernel. But on an axis with stride 1 the shift can as well come after the product: the axis's
taps are stacked into the rows of the weight matrix, and each one's share of the product is added to the output at its
own offset. That is a fold. So a strategy gives each axis to one side, and all strategies compute

    output      = fold_output(matrix  @ unfold_input(x))
    grad_input  = fold_input (matrix' @ unfold_output(grad_output))
    grad_matrix = unfold_output(grad_output) @ unfold_input(x)'

With one axis of three on the output's side, 9 copies and 3 additions replace the 27 copies, for the same arithmetic.

An axis with a stride is shared between the sides. With stride 2, unfolding sorts the input into even and odd voxels,
and the output's side takes the taps in pairs. If the taps do not come out even, the kernel is filled up with zeros.

    name             axes on the output's side    suits
    pointwise        (nothing is unfolded)        1x1 kernels
    unfold           none                         most strides, few input channels, weights larger than the data
    partial_unfold   some                         most layers, depthwise ones too
    unfold_output    all                          few filters, and the gradients of long kernels
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ...specs.windows import ConvProblem, Sizes, Window, ceil_div
from .. import threads
from ..blocks import widened
from ..columns import axes_of
from .pieces import blocks, preferred_positions

# Rough costs in nanoseconds. Only their ratios matter, and a choice never depends on a clock, so results repeat.
_MULTIPLY_ADD = 0.018
_UNFOLD_ENTRY, _FOLD_ENTRY = 0.25, 0.35
_VOXEL = 0.55  # of a large array, for each block that meets it
_SHARED_VOXEL = 1.0  # more, if blocks add to each other's
_START_ROW, _CLEAR_ROW = 7.0, 4.0
_REORDER_WEIGHT = 1.0
_NUMPY_CALL = 2000.0
# From (channels, then each axis's taps on the output's side and on the input's) to the matrices' order.
_BY_SIDE = (1, 3, 5, 0, 2, 4, 6)


class Strategy(NamedTuple):
    """Two windows with the same positions: strides of the input on the `stacked` axes, and outputs on the rest."""

    name: str
    stacked: Sizes
    over_input: Window
    over_output: Window
    kernel: Sizes
    filled_kernel: Sizes
    real_taps: tuple[slice, ...]  # of a weight with the filled kernel

    @property
    def has_zero_taps(self) -> bool:
        return self.filled_kernel != self.kernel

    def as_matrices(self, weight: Array, groups: int) -> Array:
        """(K, C, *kernel) -> (groups, filters * output's taps, channels * input's taps), in the accumulator's type."""
        if self.has_zero_taps:
            weight, given = np.zeros((*weight.shape[:2], *self.filled_kernel), weight.dtype), weight
            weight[self.real_taps] = given
        rows = weight.reshape(len(weight), -1)
        if self.stacked:
            rows = reordered(rows, orders(weight.shape[1], self.over_output.kernel, self.over_input.kernel)[0])
        return widened(rows).reshape(groups, len(weight) // groups * self.over_output.taps, -1)

    def as_weight(self, matrices: Array, shape: Sizes) -> Array:
        """The inverse of `as_matrices`."""
        rows = matrices.reshape(shape[0], -1)
        if self.stacked:
            rows = reordered(rows, orders(shape[1], self.over_output.kernel, self.over_input.kernel)[1])
        return np.ascontiguousarray(rows.reshape(*shape[:2], *self.filled_kernel)[self.real_taps])


@functools.lru_cache(maxsize=64)
def orders(channels: int, output_taps: Sizes, input_taps: Sizes) -> tuple[Array, Array]:
    """The indices that turn one filter into its rows of the matrix, and back."""
    by_axis = (channels, *(size for pair in zip(output_taps, input_taps, strict=True) for size in pair))
    order = np.arange(math.prod(by_axis)).reshape(by_axis).transpose(_BY_SIDE).ravel()
    return order, order.argsort()


def reordered(rows: Array, order: Array) -> Array:
    """rows[:, order]. A transposing copy would move only a few taps at a time."""
    out = np.empty(rows.shape, rows.dtype)
    threads.split(lambda part: rows[part].take(order, 1, out[part], "clip"), len(rows), rows.size * _REORDER_WEIGHT)
    return out


def choose(
    problem: ConvProblem, *, output: bool = False, grad_input: bool = False, grad_weight: bool = False
) -> Strategy:
    """The strategy that should give these results soonest."""
    channels, filters = problem.channels, problem.filters
    weights, passes = math.prod(problem.weight_shape), output + grad_input + grad_weight

    def cost(strategy: Strategy) -> float:
        over_input, over_output = strategy.over_input, strategy.over_output
        block = preferred_positions((channels * over_input.taps + filters * over_output.taps) // problem.groups * 4)
        box = next(blocks(1, 1, over_input.output, block)).shape[2:]
        products = filters * channels // problem.groups * over_input.taps * over_output.taps
        each = products * _MULTIPLY_ADD * passes
        for window, rows, unfolds, folds in (
            (over_input, channels, output or grad_weight, grad_input),
            (over_output, filters, grad_input or grad_weight, output),
        ):
            unfolding, folding = _moving_costs(window, box)
            each += rows * (unfolds * unfolding + folds * folding)
            each += folds * window.taps * problem.groups * _NUMPY_CALL / block
        reordering = weights * _REORDER_WEIGHT * passes if strategy.stacked else 0
        return each * problem.batch * over_input.positions + reordering

    return min(candidates(problem.window), key=cost)


def _moving_costs(window: Window, box: Sizes) -> tuple[float, float]:
    """To unfold and to fold one channel at one position, if a block has this box of positions."""
    voxels, is_shared = 1.0, False
    for count, (size, outputs, taps, stride, dilation, _) in zip(box, axes_of(window), strict=True):
        reach = abs(dilation) * (taps - 1)
        voxels *= min((count - 1) * stride + reach + 1, size, count * taps) / count
        is_shared |= count < outputs and reach >= stride
    rows = window.taps / box[2]
    both = voxels * _VOXEL + (window.kernel[2] > 1) * rows * _CLEAR_ROW
    rows_are_apart = window.stride[1:] != (1, 1) or window.input[2] != window.output[2]
    return (
        both + window.taps * _UNFOLD_ENTRY + rows_are_apart * rows * _START_ROW,
        both + window.taps * _FOLD_ENTRY + is_shared * voxels * _SHARED_VOXEL,
    )


def candidates(window: Window) -> list[Strategy]:
    free = tuple(axis for axis in range(3) if window.kernel[axis] > window.stride[axis] and can_stack(window, axis))
    # Blocks are cut along the first axes, and do not overlap if only the last ones are folded. So forward mostly wants
    # the last axes stacked, and backward the first.
    choices = [free[:count] for count in range(len(free) + 1)] + [free[count:] for count in range(1, len(free))]
    return [stacking(window, stacked) for stacked in choices]


def can_stack(window: Window, axis: int) -> bool:
    return 1 in (window.stride[axis], window.dilation[axis])


def stacking(window: Window, stacked: Sizes) -> Strategy:
    """The strategy with these axes on the output's side."""
    over_input, over_output, real_taps = [], [], [slice(None), slice(None)]
    for axis, (size, outputs, taps, stride, dilation, before) in enumerate(axes_of(window)):
        if axis in stacked:
            first, grid = -before % stride, ceil_div(size, stride)
            over_input.append((size, grid, stride, stride, 1, 0))
            # With stride 1, input `i` reaches output `i - tap * dilation + before`: the rule with two signs changed.
            over_output.append((outputs, grid, ceil_div(first + taps, stride), 1, -dilation, -before // stride))
        else:
            first = 0
            over_input.append((size, outputs, taps, stride, dilation, before))
            over_output.append((outputs, outputs, 1, 1, 1, 0))
        real_taps.append(slice(first, first + taps))
    one, other = (Window(*zip(*axes, strict=True)) for axes in (over_input, over_output))
    if not stacked:
        name = "pointwise" if window.is_pointwise else "unfold"
    else:
        name = "unfold_output" if one.taps == 1 else "partial_unfold"
    filled = tuple(map(operator.mul, one.kernel, other.kernel))
    return Strategy(name, stacked, one, other, window.kernel, filled, tuple(real_taps))
