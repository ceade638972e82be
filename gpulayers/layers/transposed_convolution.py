"""Transposed convolution: a convolution with its output and its input gradient exchanged."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from ..core import checks, dtypes
from ..core.arrays import Array
from ..core.dtypes import DTypeLike
from ..functional import convolution, fusion, int8, products
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.pending import Pending, Term, computed
from ..specs.reach import AxisReach, Reach
from ..specs.windows import (
    MOST_EXTENT,
    ConvProblem,
    PaddingLike,
    Pads,
    Sizes,
    SizesLike,
    Window,
    batched_shape,
    parse_padding,
    per_axis,
    require_addressable,
)
from .convolution import ConvolutionBase, Saved, batched_like
from .quantized import Quantized


@functools.lru_cache(maxsize=1024)
def _described(
    shape: Shape,
    in_channels: int,
    out_channels: int,
    groups: int,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Pads,
    output_padding: Sizes,
) -> ConvProblem:
    batch, channels, *spatial = batched_shape(shape, len(kernel))
    if channels != in_channels:
        raise ValueError(f"expected {in_channels} input channels, got {channels} in shape {shape}")
    axes = zip(spatial, kernel, strides, dilations, output_padding, strict=True)
    uncropped = [
        (size - 1) * stride + dilation * (taps - 1) + 1 + extra for size, taps, stride, dilation, extra in axes
    ]
    output = tuple(size - sum(pair) for size, pair in zip(uncropped, pads, strict=True))
    if min(*spatial, *output) < 1:
        raise ValueError(f"the output would be empty: the input {tuple(spatial)} gives the sizes {output}")
    if max(uncropped) > MOST_EXTENT:
        raise ValueError(f"the output {tuple(uncropped)} exceeds the limit of 2^30 on an axis")
    require_addressable("an output", (batch, out_channels, *output))
    window = Window(output, tuple(spatial), kernel, strides, dilations, tuple(before for before, _ in pads))
    return ConvProblem(batch, out_channels, in_channels, groups, window)


def _shaped(x: Array | Pending, shape: Sizes) -> Array | Pending:
    return x if x.shape == shape else computed(x).reshape(shape)


class TransposedConvolution(ConvolutionBase):
    """The one implementation behind every transposed convolution; subclasses fix the rank."""

    _takes_pending = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SizesLike,
        stride: SizesLike = 1,
        padding: PaddingLike = 0,
        output_padding: SizesLike = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: SizesLike = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        checks.one_of("padding_mode", padding_mode, ("zeros",))
        if isinstance(pads := parse_padding(padding, self._rank), str):
            raise ValueError(f"padding must be given in numbers, got {padding!r}")
        self.padding, self.output_padding = pads, per_axis("output_padding", output_padding, self._rank, 0)
        if any(
            extra >= max(rest) for extra, *rest in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise ValueError(f"output_padding must be below the stride or the dilation, got {output_padding}")
        self._add_parameters(self.in_channels, self.out_channels, bias, dtype)

    def _problem(self, shape: Shape) -> ConvProblem:
        """The convolution whose output has `shape`."""
        sizes = self.kernel_size, self.stride, self.dilation, self.padding, self.output_padding
        return _described(shape, self.in_channels, self.out_channels, self.groups, *sizes)

    def compute(self, x: Array | Pending) -> tuple[Array | Pending, Saved]:
        problem, weight = self._problem(x.shape), self._cast("weight", x.dtype, to_save=True)
        terms = x.terms if type(x) is Pending else ()
        y = convolution.gradients(problem, _shaped(x, problem.output_shape), weight=weight)[0]
        saved = (
            fusion.to_save(x, terms) if terms else x,
            weight,
            fusion.receiver_of(terms) if y.ndim == x.ndim else None,
        )
        if "bias" in self._slots and terms and y.ndim == x.ndim:
            bias = self._cast("bias", dtypes.accumulator(x.dtype), to_save=True)
            return fusion.described(Term(y, bias=bias)), saved
        if "bias" in self._slots:
            y = products.add_bias(y, self._cast("bias", x.dtype), 1)
        return y if y.ndim == x.ndim else y[0], saved

    def gradients(
        self, saved: Saved, grad_output: Array | Pending, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Array, Mapping[str, Array]]:
        x, weight, receiver = saved
        x = fusion.restored(x) if type(x) is Term else x
        problem = self._problem(x.shape)
        grad_output, dx, found = _shaped(grad_output, problem.input_shape), None, {}
        if type(x) is Pending and type(grad_output) is not Pending:
            grad_output = Pending.of(grad_output)  # so that both passes find it packed
        if type(grad_output) is Pending:
            grad_output.wants_totals = "bias" in for_parameters
        if "weight" in for_parameters:
            found["weight"] = convolution.gradients(problem, _shaped(x, problem.output_shape), x=grad_output)[1]
        if for_input:
            dx = _shaped(convolution.convolve(problem, grad_output, weight, None, receiver=receiver), x.shape)
        if "bias" in for_parameters:
            found["bias"] = products.bias_gradient(fusion.to_total(grad_output), 1)
        return dx, found

    def output_shape(self, shape: Shape) -> Shape:
        return batched_like(shape, self._problem(shape).input_shape)

    def flops(self, shape: Shape) -> int:
        return self._problem(shape).flops

    def reach(self, shape: Shape) -> Reach:
        # An output exists only if the input goes on past whatever is cropped ahead of it and behind it.
        return tuple(
            AxisReach(
                Fraction(1, stride),
                Fraction(max(0, extent - 1 - before), stride),
                Fraction(before + max(0, after + stride - extent), stride),
            )
            for stride, extent, (before, after) in zip(
                self.stride, self._problem(shape).window.extent, self.padding, strict=True
            )
        )

    def _quantized(self) -> Module | None:
        return QuantizedTransposedConvolution._from_float(self)


class QuantizedTransposedConvolution(Quantized, TransposedConvolution):
    def _rounded(self, weight: Array) -> tuple[Array, Array]:
        steps, scale = int8.quantize_weight(int8.swap_channels(weight, self.groups))
        return int8.swap_channels(steps, self.groups), scale

    def compute(self, x: Array) -> tuple[Array, Any]:
        problem = self._problem(x.shape)
        y = int8.convolve_transposed(
            problem, x.reshape(problem.output_shape), self.weight, self.weight_scale, self.bias
        )
        return y.reshape(batched_like(x.shape, y.shape)), None


class ConvTranspose1d(TransposedConvolution):
    """(N, in_channels, W) -> (N, out_channels, W'), or the same without N. See `ConvTranspose3d`."""

    _rank = 1


class ConvTranspose2d(TransposedConvolution):
    """(N, in_channels, H, W) -> (N, out_channels, H', W'), or the same without N. See `ConvTranspose3d`."""

    _rank = 2


class ConvTranspose3d(TransposedConvolution):
    """(N, in_channels, D, H, W) -> (N, out_channels, D', H', W'), or the same without N.

    The weight is (in_channels, out_channels / groups, *kernel_size). An axis of size n becomes `(n - 1) * stride +
    dilation * (kernel_size - 1) + 1 + output_padding`, less the padding before and after.

    `padding` takes numbers and (before, after) pairs, and `padding_mode` must be "zeros". `bias` and `dtype` are as in
    `Conv3d`.
    """

    _rank = 3
