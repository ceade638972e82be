"""Convolution in NumPy. Problems are not empty.

`strategies` explains how a convolution becomes unfolding, a matrix product and folding. Here those three steps run
for one block of `pieces` after another, so the columns stay in the cache and within `workspace_bytes`. Only wide layers
that read much padding take another way, `by_tap`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...core import dtypes
from ...core.arrays import Array
from ...core.caching import cached
from ...core.settings import get_options
from ...core.tracing import Span
from ...specs.windows import ConvProblem, Sizes, Window
from .. import bias as bias_sums
from .. import threads
from ..blocks import blocks as flat_blocks
from . import by_tap
from .pieces import Cut, Side, Target, blocks, column_blocks, over_box, positions_meeting
from .products import ProductSum
from .strategies import Strategy, choose, stacking

# A half-precision result is summed in float32 sections of at most this size.
_SECTION_BYTES = 32 * 2**20


class _Layout(NamedTuple):
    """What follows from a problem and the results that are wanted. Shapes `by_group` are (N, groups, -1, D, H, W)."""

    strategy: Strategy
    input_by_group: Sizes
    output_by_group: Sizes
    weight_shape: Sizes  # with three kernel axes
    flops: int
    elements: int

    def running(self, phase: str, operand: Array) -> contextlib.AbstractContextManager[None]:
        return _running(phase, self.strategy.name, operand, self.flops, self.elements)

    def matrices(self, weight: Array) -> Array:
        return self.strategy.as_matrices(weight.reshape(self.weight_shape), self.input_by_group[1])


@contextlib.contextmanager
def _running(phase: str, name: str, operand: Array, flops: int, elements: int) -> Iterator[None]:
    span = Span(phase, False, flops=flops, bytes_moved=elements * operand.itemsize, algorithm=name, dtype=operand.dtype)
    with span, threads.sharing(flops // 2):
        yield


@cached
def _layout(
    problem: ConvProblem, output: bool = False, grad_input: bool = False, grad_weight: bool = False, plain: bool = False
) -> _Layout:
    """The best strategy, or with `plain` the textbook one, for operands that are not finite.

    Others may multiply by zeros that the convolution does not have, which spreads NaNs and infinities.
    """
    problem, passes = problem.as_3d(), output + grad_input + grad_weight
    if plain:
        strategy = stacking(problem.window, ())
    else:
        strategy = choose(problem, output=output, grad_input=grad_input, grad_weight=grad_weight)
    shapes = [(problem.batch, problem.groups, -1, *size) for size in (problem.window.input, problem.window.output)]
    return _Layout(
        strategy, shapes[0], shapes[1], problem.weight_shape, passes * problem.flops, passes * problem.elements
    )


@np.errstate(all="ignore")
def forward(
    problem: ConvProblem, x: Array, weight: Array, bias: Array | None, measures: bool = False, receiver: object = None
) -> Array:
    if by_tap.suits(problem, x.dtype):
        return _by_tap("conv", by_tap.forward, problem, x, weight, bias).reshape(problem.output_shape)
    y, layout = np.empty(problem.output_shape, x.dtype), _layout(problem, output=True)
    _output(layout, y, x, weight, bias)
    if layout.strategy.has_zero_taps and not _is_finite(y):
        _output(_layout(problem, output=True, plain=True), y, x, weight, bias)
    return y


@np.errstate(all="ignore")
def backward(
    problem: ConvProblem,
    grad_output: Array,
    *,
    weight: Array | None,
    x: Array | None,
    with_bias: bool,
    receiver: object = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The gradients of the input (given `weight`), the weight (given `x`) and bias; the last two as accumulators."""
    dx = dw = db = None
    if by_tap.suits(problem, grad_output.dtype):
        if weight is not None:
            dx = _by_tap("conv_grad_input", by_tap.grad_input, problem, grad_output, weight).reshape(
                problem.input_shape
            )
        if x is not None:
            dw = _by_tap("conv_grad_weight", by_tap.grad_weight, problem, grad_output, x).reshape(problem.weight_shape)
    elif x is not None:
        # A half type's input gradient is made in sections, whose columns overlap and so cannot be shared.
        shares = weight is not None and not dtypes.is_half(x.dtype)
        layout = _layout(problem, grad_input=shares, grad_weight=True)
        dx, dw = _grad_weight(layout, grad_output, x, weight if shares else None)
        if layout.strategy.stacked and not _is_finite(dw):
            dx = None if layout.strategy.has_zero_taps else dx
            _, dw = _grad_weight(_layout(problem, grad_weight=True, plain=True), grad_output, x, None)
        dw = dw.reshape(problem.weight_shape)
    if weight is not None and dx is None:
        layout = _layout(problem, grad_input=True)
        if layout.strategy.has_zero_taps and not _is_finite(grad_output):
            layout = _layout(problem, grad_input=True, plain=True)
        _grad_input(layout, dx := np.empty(problem.input_shape, weight.dtype), grad_output, weight)
    if with_bias:
        db = bias_sums.gradient(grad_output.reshape(problem.batch, problem.filters, -1))
    return dx, dw, db


def _by_tap(phase: str, run: Callable[..., Array], problem: ConvProblem, *operands: Array | None) -> Array:
    with _running(phase, "by_tap", operands[0], problem.flops, problem.elements):
        return run(problem.as_3d(), *operands)


def _is_finite(array: Array) -> bool:
    flat = array.ravel()
    return all(np.isfinite(flat[block]).all() for block in flat_blocks(flat.size))


def _output(layout: _Layout, y: Array, x: Array, weight: Array, bias: Array | None) -> None:
    with layout.running("conv", x):
        strategy, outputs = layout.strategy, y.reshape(layout.output_by_group).swapaxes(0, 1)
        inputs = Side(x.reshape(layout.input_by_group).swapaxes(0, 1), strategy.over_input)
        biases = None if bias is None else bias.astype(inputs.dtype, copy=False).reshape(len(outputs), -1)
        _apply(strategy, layout.matrices(weight), inputs, outputs, strategy.over_output, biases)


def _grad_input(layout: _Layout, dx: Array, grad_output: Array, weight: Array) -> None:
    with layout.running("conv_grad_input", weight):
        strategy, inputs = layout.strategy, dx.reshape(layout.input_by_group).swapaxes(0, 1)
        gradients = Side(grad_output.reshape(layout.output_by_group).swapaxes(0, 1), strategy.over_output)
        _apply(strategy, layout.matrices(weight).mT, gradients, inputs, strategy.over_input, None)


def _grad_weight(layout: _Layout, grad_output: Array, x: Array, weight: Array | None) -> tuple[Array | None, Array]:
    """(dx, dw). Given `weight`, the input's gradient comes from the same columns of `grad_output`."""
    with layout.running("conv_grad_weight" if weight is None else "conv_backward", x):
        dx, strategy = None, layout.strategy
        inputs = Side(x.reshape(layout.input_by_group).swapaxes(0, 1), strategy.over_input)
        gradients = Side(grad_output.reshape(layout.output_by_group).swapaxes(0, 1), strategy.over_output)
        total = ProductSum(len(inputs.array), gradients.rows, inputs.rows, inputs.dtype)
        schedule = column_blocks(inputs, gradients, get_options().workspace_bytes)
        if weight is not None:
            dx, matrices = np.empty(x.shape, x.dtype), layout.matrices(weight).mT
            by_group = dx.reshape(layout.input_by_group).swapaxes(0, 1)
            target = Target(by_group, strategy.over_input, None, may_skip_fold=not strategy.stacked)
            target.scratch = inputs.scratch  # the input's columns are used up by then
            target.begin(schedule)

        def work(input_cut: Cut, output_cut: Cut) -> None:
            columns, patches = gradients.unfold(output_cut), inputs.unfold(input_cut)
            if x.dtype.kind == "c":  # into the scratch memory, since `patches` may be `x` itself
                patches = np.conjugate(patches, out=inputs.scratch.columns(input_cut, inputs.rows, x.dtype))
            total.add(input_cut.groups, columns, patches, is_first=input_cut.is_first)
            if weight is not None:
                target.add_product(input_cut, matrices, columns)

        schedule.run(work)
        return dx, strategy.as_weight(total.total, layout.weight_shape)


def _apply(strategy: Strategy, matrices: Array, source: Side, out: Array, window: Window, bias: Array | None) -> None:
    """out = bias + fold(matrices @ unfold(source)), where `window` lies over `out`."""
    workspace = get_options().workspace_bytes
    if not dtypes.is_half(out.dtype):
        target = Target(out, window, bias, may_skip_fold=not strategy.stacked)
        _fill(target, matrices, source, workspace)
        return
    # Folds overlap, so to round only once, each section is finished in float32 from all the positions that meet it.
    groups, batch, channels = out.shape[:3]
    room = min(workspace // 4, _SECTION_BYTES) // (channels * source.dtype.itemsize)
    for section in blocks(groups, batch, window.input, room):
        positions = positions_meeting(window, section.box)
        part = Side(source.array[section.groups, section.samples], source.window.part(positions))
        target = Target(
            np.empty((*section.shape[:2], channels, *section.shape[2:]), source.dtype),
            over_box(window.part(positions), section.box),
            None if bias is None else bias[section.groups],
            may_skip_fold=not strategy.stacked,
        )
        _fill(target, matrices[section.groups], part, workspace // 2)
        out[section.groups, section.samples, :, *section.box] = target.array
        del part, target  # before the next ones are allocated


def _fill(target: Target, matrices: Array, source: Side, workspace: int) -> None:
    schedule = column_blocks(source, target, workspace)
    target.begin(schedule)
    schedule.run(lambda source_cut, target_cut: target.add_product(target_cut, matrices, source.unfold(source_cut)))
