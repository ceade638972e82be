"""Convolution over one to three spatial axes, and its two adjoints."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..autodiff.methods import dispatched
from ..autodiff.table import rule
from ..autodiff.tracked import Tracked, kept, operands_of, plain, record
from ..core import checks, dtypes
from ..core.arrays import Array, Place, dense, dense_alike, namespace
from ..core.settings import get_options, options, restored
from ..cpu import conv as cpu
from ..specs.pending import Pending, Receiver, computed
from ..specs.windows import (
    ConvProblem,
    PaddingLike,
    Pads,
    SizesLike,
    Window,
    parse_padding,
    require_addressable,
    resolve_padding,
)
from . import fourier
from .backends import Backends
from .padding import pad, pad_gradient, padded_shape
from .products import bias_gradient

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_Adjoint = Callable[[Array, Array], Array]


class Convolution(Protocol):
    """Problems are not empty. Of complex operands, a backend conjugates `x` in `backward`, and nothing else.

    On a GPU, `x` and `grad_output` may be pending, and there may be a `receiver`. `measures` is a wish, which only a
    GPU can grant.
    """

    def forward(
        self,
        problem: ConvProblem,
        x: Array,
        weight: Array,
        bias: Array | None,
        measures: bool,
        receiver: Receiver | None,
    ) -> Any: ...
    def backward(
        self,
        problem: ConvProblem,
        grad_output: Array,
        *,
        weight: Array | None,
        x: Array | None,
        with_bias: bool,
        receiver: Receiver | None,
    ) -> tuple[Array | None, Array | None, Array | None]: ...


def _cuda() -> Convolution:
    from ..cuda.ops import conv

    return conv


_backends = Backends[Convolution](cpu, _cuda)


@dispatched
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str | None = None,
) -> Array:
    """Cross-correlates `x` (N, C, *spatial) with `weight` (K, C / groups, *kernel), adds `bias` (K,): (N, K, *output).

    `stride`, `padding` and `dilation` take one integer or one for each axis. `padding` also takes (before, after)
    pairs, "valid", "same" and "full". `padding_mode` is "zeros", "reflect", "replicate" or "circular". Complex arrays
    are not conjugated. `algorithm` overrides the option of that name, also for the gradients: "fft" suits a large
    kernel.
    """
    Place.of_required(x=x, weight=weight)
    with Place.of(x=x, weight=weight, bias=bias), _using(algorithm):
        problem = describe(x.shape, weight.shape, stride, padding, dilation, groups)
        if bias is not None and bias.shape != (problem.filters,):
            raise ValueError(f"expected a bias of shape ({problem.filters},), got {bias.shape}")
        problem, border = _with_border(problem, padding, padding_mode)
        x, weight, bias = dense_alike(x, weight, bias, real=False)
        return convolve(problem, pad(x, border, padding_mode) if border else x, weight, bias)


@dispatched
def conv_grad_input(
    grad_output: Array,
    weight: Array,
    input_shape: Sequence[int],
    *,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str | None = None,
) -> Array:
    """The Hermitian adjoint of `conv` in its input: (N, K, *output) -> `input_shape`, (N, C, *spatial).

    `grad_output` is shaped like the result of `conv`. `weight` and the keywords are those of `conv`.
    """
    with Place.of_required(grad_output=grad_output, weight=weight), _using(algorithm):
        problem = describe(checks.sizes("input_shape", input_shape), weight.shape, stride, padding, dilation, groups)
        _require_output_shape(problem, grad_output)
        problem, border = _with_border(problem, padding, padding_mode)
        grad_output, weight = dense_alike(grad_output, weight, real=False)
        dx = gradients(problem, grad_output, weight=weight)[0]
        return pad_gradient(dx, border, padding_mode) if border else dx


@dispatched
def conv_grad_weight(
    x: Array,
    grad_output: Array,
    weight_shape: Sequence[int],
    *,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str | None = None,
) -> Array:
    """The Hermitian adjoint of `conv` in its weight: (N, K, *output) -> `weight_shape`, (K, C / groups, *kernel).

    `grad_output` is shaped like the result of `conv`. `x` and the keywords are those of `conv`.
    """
    with Place.of_required(x=x, grad_output=grad_output), _using(algorithm):
        problem = describe(x.shape, checks.sizes("weight_shape", weight_shape), stride, padding, dilation, groups)
        _require_output_shape(problem, grad_output)
        problem, border = _with_border(problem, padding, padding_mode)
        grad_output, x = dense_alike(grad_output, x, real=False)
        return dense(gradients(problem, grad_output, x=pad(x, border, padding_mode) if border else x)[1], x.dtype)


def _using(algorithm: str | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if algorithm is None else options(algorithm=algorithm)


def _bilinear(a: Any, b: Any, output: Array, for_a: _Adjoint, for_b: _Adjoint) -> Any:
    """Records an `output` that is linear in `a` and in `b`. Each adjoint gets the gradient and the other operand."""
    tape, chosen = operands_of(a, b)[0], get_options()
    left, right = kept(tape, a) if type(b) is Tracked else None, kept(tape, b) if type(a) is Tracked else None

    def pull(g: Array, wanted: list[bool]) -> list[Array | None]:
        with restored(chosen):
            return [for_a(g, right) if wanted[0] else None, for_b(g, left) if wanted[1] else None]

    return record(tape, (a, b), output, pull)


@rule(conv)
def _tracked_conv(x: Any, weight: Any, bias: Any = None, **settings: Any) -> Any:
    tape, output = operands_of(x, weight, bias)[0], conv(plain(x), plain(weight), plain(bias), **settings)
    if Tracked in (type(x), type(weight)):
        input_shape, weight_shape = x.shape, weight.shape
        output = _bilinear(
            x,
            weight,
            output,
            lambda g, weight: conv_grad_input(g, weight, input_shape, **settings),
            lambda g, x: conv_grad_weight(x, g, weight_shape, **settings),
        )
    if type(bias) is not Tracked:
        return output
    return record(tape, (output, bias), plain(output), lambda g, wanted: [g, np.moveaxis(g, 1, -1)])


@rule(conv_grad_input)
def _tracked_grad_input(grad_output: Any, weight: Any, input_shape: Sequence[int], **settings: Any) -> Any:
    output, weight_shape = conv_grad_input(plain(grad_output), plain(weight), input_shape, **settings), weight.shape
    return _bilinear(
        grad_output,
        weight,
        output,
        lambda g, weight: conv(g, weight, **settings),
        lambda g, grad_output: conv_grad_weight(g, grad_output, weight_shape, **settings),
    )


@rule(conv_grad_weight)
def _tracked_grad_weight(x: Any, grad_output: Any, weight_shape: Sequence[int], **settings: Any) -> Any:
    output, input_shape = conv_grad_weight(plain(x), plain(grad_output), weight_shape, **settings), x.shape
    return _bilinear(
        x,
        grad_output,
        output,
        lambda g, grad_output: conv_grad_input(grad_output, g, input_shape, **settings),
        lambda g, x: conv(x, g, **settings),
    )


def describe(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: SizesLike,
    padding: PaddingLike,
    dilation: SizesLike,
    groups: int,
) -> ConvProblem:
    """Checks that shapes and settings make a convolution."""
    if not 3 <= len(weight_shape) <= 5 or min(weight_shape) < 1:
        raise ValueError(
            f"expected a weight (filters, channels, *kernel) with 1 to 3 kernel axes, none empty; got {weight_shape}"
        )
    if len(input_shape) != len(weight_shape):
        raise ValueError(
            f"expected an input (batch, channels, *spatial) of rank {len(weight_shape)} "
            f"for the weight {weight_shape}, got shape {input_shape}"
        )
    (batch, channels, *spatial), (filters, group_channels, *kernel) = input_shape, weight_shape
    groups = checks.integer("groups", groups, 1)
    if filters % groups:
        raise ValueError(f"{filters} filters cannot be divided into {groups} groups")
    if channels != group_channels * groups:
        raise ValueError(f"expected {group_channels * groups} input channels, got {channels} in shape {input_shape}")
    problem = ConvProblem(batch, channels, filters, groups, Window.over(spatial, kernel, stride, padding, dilation))
    for what, shape in (("an input", input_shape), ("a weight", weight_shape), ("an output", problem.output_shape)):
        require_addressable(what, shape)
    return problem


def _with_border(problem: ConvProblem, padding: PaddingLike, mode: str) -> tuple[ConvProblem, Pads | None]:
    """The padding that must be written out, as all but zeros must, and the problem for an input that has it."""
    if checks.one_of("padding_mode", mode, PADDING_MODES) == "zeros":
        return problem, None
    window = problem.window
    pads = resolve_padding(parse_padding(padding, len(window.input)), window.input, window.extent, window.stride)
    spatial = padded_shape(problem.input_shape, pads, mode)[2:]
    padded = Window.over(spatial, window.kernel, window.stride, 0, window.dilation)
    return dataclasses.replace(problem, window=padded), pads


def convolve(
    problem: ConvProblem,
    x: Array | Pending,
    weight: Array,
    bias: Array | None,
    measures: bool = False,
    receiver: Receiver | None = None,
) -> Any:
    """For dense arrays of one type and of the problem's shapes, on the current device. `x` may be pending.

    With `measures`, the result may be pending too, and carry its moments for a normalization. If the result
    is a gradient on a GPU, it may have a `receiver`.
    """
    if not problem.batch:
        return namespace(x).empty(problem.output_shape, x.dtype)
    if get_options().algorithm == "fft":
        return fourier.forward(problem, computed(x), weight, bias)
    return _backends.of(x).forward(problem, x, weight, bias, measures, receiver)


def gradients(
    problem: ConvProblem,
    grad_output: Array,
    *,
    weight: Array = None,
    x: Array = None,
    with_bias: bool = False,
    receiver: Receiver | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of the input (given `weight`), the weight (given `x`) and the bias, or None.

    Takes arrays as `convolve` does. The last two results keep the type they were summed in.
    A `receiver` awaits the first.
    """
    if not problem.batch:
        xp, wide = namespace(grad_output), dtypes.accumulator(grad_output.dtype)
        return (
            None if weight is None else xp.empty(problem.input_shape, weight.dtype),
            None if x is None else xp.zeros(problem.weight_shape, wide),
            xp.zeros(problem.filters, wide) if with_bias else None,
        )
    if weight is not None and weight.dtype.kind == "c":
        weight = weight.conj()
    if get_options().algorithm == "fft":
        grad_output, x = computed(grad_output), computed(x)
        dx = None if weight is None else fourier.grad_input(problem, grad_output, weight)
        return (
            receiver.added_to(dx) if receiver else dx,
            None if x is None else fourier.grad_weight(problem, grad_output, x),
            bias_gradient(grad_output, 1) if with_bias else None,
        )
    return _backends.of(grad_output).backward(
        problem, grad_output, weight=weight, x=x, with_bias=with_bias, receiver=receiver
    )


def _require_output_shape(problem: ConvProblem, grad_output: Array) -> None:
    if grad_output.shape != problem.output_shape:
        raise ValueError(f"expected grad_output of shape {problem.output_shape}, got {grad_output.shape}")
