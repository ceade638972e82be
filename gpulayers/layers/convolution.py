"""Convolution layers with PyTorch's arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from ..core import checks
from ..core.arrays import Array
from ..core.dtypes import DTypeLike
from ..functional import convolution, fusion, int8, padding
from ..init import RandomUniform
from ..module.forward import running
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.pending import Pending, Receiver, Term, computed
from ..specs.reach import Reach, of_window, with_border
from ..specs.windows import (
    ConvProblem,
    PaddingLike,
    Pads,
    SizesLike,
    batched_shape,
    parse_padding,
    per_axis,
    resolve_padding,
)
from .quantized import Quantized

# The input in some form, the weight, and what awaits the input's gradient.
Saved: TypeAlias = tuple[Any, Array, Receiver | None]


@functools.lru_cache(maxsize=1024)
def _described(shape: Shape, weight_shape: Shape, *settings: Any) -> ConvProblem:
    return convolution.describe(batched_shape(shape, len(weight_shape) - 2), weight_shape, *settings)


def batched_like(shape: Shape, batched: tuple[int, ...]) -> Shape:
    """Undoes `batched_shape(shape)` on a result's shape."""
    return (*shape[: len(shape) + 1 - len(batched)], *batched[1:])


class ConvolutionBase(Module):
    """The settings and parameters that convolutions and transposed convolutions have in common."""

    _rank: ClassVar[int]

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SizesLike,
        stride: SizesLike,
        dilation: SizesLike,
        groups: int,
    ) -> None:
        self.in_channels = checks.integer("in_channels", in_channels, 1)
        self.out_channels = checks.integer("out_channels", out_channels, 1)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._rank)
        self.stride = per_axis("stride", stride, self._rank)
        self.dilation = per_axis("dilation", dilation, self._rank)
        self.groups = checks.integer("groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{in_channels} input and {out_channels} output channels do not both divide into {groups} groups"
            )

    def _add_parameters(self, rows: int, columns: int, bias: bool, dtype: DTypeLike) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        with_bias = checks.flag("bias", bias)
        self.add_parameter("weight", shape, RandomUniform(-bound, bound), dtype, self.groups)
        if with_bias:
            self.add_parameter("bias", (self.out_channels,), RandomUniform(-bound, bound), dtype)

    def get_im2col_time(self) -> int:
        """Nanoseconds spent unfolding. On a GPU, times are taken only inside `gl.profile()`."""
        return self._timers["unfold"]

    def get_col2im_time(self) -> int:
        """Nanoseconds spent folding. On a GPU, times are taken only inside `gl.profile()`."""
        return self._timers["fold"]


class Convolution(ConvolutionBase):
    """The one implementation behind every convolution layer; subclasses fix the rank."""

    _takes_pending = _takes_addend = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: SizesLike,
        stride: SizesLike = 1,
        padding: PaddingLike = 0,
        dilation: SizesLike = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = "float32",
    ) -> None:
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = parse_padding(padding, self._rank)
        modes = ("zeros", "reflect", "replicate", "circular")
        self.padding_mode = checks.one_of("padding_mode", padding_mode, modes)
        self._add_parameters(self.out_channels, self.in_channels, bias, dtype)

    def _problem(self, shape: Shape, padded: bool = False) -> ConvProblem:
        """The convolution for an input of `shape`; with `padded`, for one that has its padding already."""
        weight_shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        pads = 0 if padded else self.padding
        return _described(shape, weight_shape, self.stride, pads, self.dilation, self.groups)

    def _pads(self, shape: Shape) -> Pads:
        """(before, after) on each axis for an input of `shape`."""
        return resolve_padding(self.padding, shape[-self._rank :], self._problem(shape).window.extent, self.stride)

    def _padded(self, x: Array | Pending) -> tuple[ConvProblem, Array | Pending]:
        """The batched input with any padding but zeros written out."""
        if explicit := self.padding_mode != "zeros":
            x = padding.pad(computed(x), self._pads(x.shape), self.padding_mode)
        return self._problem(x.shape, padded=explicit), x if x.ndim == self._rank + 2 else computed(x)[None]

    def compute(self, x: Array | Pending) -> tuple[Array | Pending, Saved]:
        terms, (problem, padded) = x.terms if type(x) is Pending else (), self._padded(x)
        weight = self._cast("weight", x.dtype, to_save=True)
        measures = type(padded) is Pending and (run := running.get()) is not None and run.measures
        y = convolution.convolve(problem, padded, weight, self._cast("bias", x.dtype), measures)
        saved = (fusion.to_save(x, terms), weight, fusion.receiver_of(terms)) if terms else (x, weight, None)
        return y if y.ndim == x.ndim else y[0], saved

    def gradients(
        self, saved: Saved, grad_output: Array | Pending, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Array, Mapping[str, Any]]:
        x, weight, receiver = saved
        x = fusion.restored(x) if type(x) is Term else x
        problem, padded = self._padded(x)
        dx, dw, db = convolution.gradients(
            problem,
            grad_output if x.ndim == padded.ndim else computed(grad_output)[None],
            weight=weight if for_input else None,
            x=padded if "weight" in for_parameters else None,
            with_bias="bias" in for_parameters,
            receiver=receiver if padded is x else None,
        )
        if for_input and self.padding_mode != "zeros":
            dx = padding.pad_gradient(dx, self._pads(x.shape), self.padding_mode)
        return dx[0] if for_input and dx.ndim > x.ndim else dx, {"weight": dw, "bias": db}

    def _gradients_onto(
        self, addend: Array, saved: Saved, grad_output: Array | Pending, for_parameters: frozenset[str]
    ) -> tuple[Array, Mapping[str, Any]]:
        x, weight, receiver = saved
        if self.padding_mode != "zeros" or addend.ndim != self._rank + 2:
            return super()._gradients_onto(addend, saved, grad_output, for_parameters)
        return self.gradients(
            (x, weight, Receiver(addend, receiver and receiver.term)), grad_output, True, for_parameters
        )

    def output_shape(self, shape: Shape) -> Shape:
        if self.padding_mode != "zeros":
            padding.padded_shape(shape, self._pads(shape), self.padding_mode)
        return batched_like(shape, self._problem(shape).output_shape)

    def flops(self, shape: Shape) -> int:
        return self._problem(shape).flops

    def reach(self, shape: Shape) -> Reach | None:
        return with_border(of_window(self._problem(shape).window), self._pads(shape), self.padding_mode)

    def _quantized(self) -> Module | None:
        return QuantizedConvolution._from_float(self)


class QuantizedConvolution(Quantized, Convolution):
    def compute(self, x: Array) -> tuple[Array, Any]:
        y = int8.convolve(*self._padded(x), self.weight, self.weight_scale, self.bias)
        return y.reshape(batched_like(x.shape, y.shape)), None


class Conv1d(Convolution):
    """(N, in_channels, W) -> (N, out_channels, W'), or the same without N. See `Conv3d`."""

    _rank = 1


class Conv2d(Convolution):
    """(N, in_channels, H, W) -> (N, out_channels, H', W'), or the same without N. See `Conv3d`."""

    _rank = 2


class Conv3d(Convolution):
    """(N, in_channels, D, H, W) -> (N, out_channels, D', H', W'), or the same without N.

    The weight is (out_channels, in_channels / groups, *kernel_size). Sizes are one integer, or one for each axis.

    - `stride` is the step between windows, and `dilation` the step between the voxels of one window.
    - `padding` is added on both sides. It also takes (before, after) pairs, "valid", "same" (at any stride) and "full".
    - `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    - `groups` divides the channels into that many separate convolutions.
    - `bias` says whether a learned bias (out_channels,) is added.
    - `dtype` is the parameters' type, in which the layer computes.
    """

    _rank = 3
