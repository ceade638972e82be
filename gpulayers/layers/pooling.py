"""Max and average pooling, plain and adaptive, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ..core import checks
from ..core.arrays import Array
from ..functional import pooling
from ..functional.pooling import Geometry
from ..functional.resampling import resample
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.pending import Pending, computed
from ..specs.reach import POINTWISE, Reach, of_window
from ..specs.resampling import AxisMap
from ..specs.windows import (
    PaddingLike,
    Pads,
    Sizes,
    SizesLike,
    Window,
)


class WindowPooling(Module):
    """The geometry that max and average pooling have in common."""

    _rank: ClassVar[int]

    def _configure(self, geometry: Geometry) -> None:
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = geometry

    def _dilation(self) -> Sizes:
        return (1,) * self._rank

    def _geometry(self) -> Geometry:
        return Geometry(self.kernel_size, self.stride, self.padding, self._dilation(), self.ceil_mode)

    def _pads(self, shape: Shape) -> Pads:
        return self._geometry().pads(shape)

    def _window(self, shape: Shape) -> Window:
        return pooling.window_of(self._geometry(), shape)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self._rank], *self._window(shape).output)

    def reach(self, shape: Shape) -> Reach:
        return of_window(self._window(shape))


class MaxPool(WindowPooling):
    """The one implementation behind the max poolings; subclasses fix the rank."""

    _takes_pending = _takes_addend = True

    def __init__(
        self,
        kernel_size: SizesLike,
        stride: SizesLike | None = None,
        padding: PaddingLike = 0,
        dilation: SizesLike = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        pooling.require_no_indices(return_indices)
        geometry = Geometry.checked(self._rank, kernel_size, stride, padding, dilation, ceil_mode)
        self.dilation = geometry.dilation
        self._configure(geometry)

    def _dilation(self) -> Sizes:
        return self.dilation

    def compute(self, x: Array | Pending) -> tuple[Array, tuple[Array, Window]]:
        window = self._window(x.shape)
        y, saved = pooling.max_pool(x, window)
        return y, (saved, window)

    def input_gradient(self, saved: tuple[Array, Window], grad_output: Array | Pending) -> Array:
        return pooling.max_pool_gradient(saved[0], computed(grad_output), saved[1])

    def _gradients_onto(
        self, addend: Array, saved: tuple[Array, Window], grad_output: Array | Pending, for_parameters: frozenset[str]
    ) -> tuple[Array, Mapping[str, Array]]:
        return pooling.max_pool_gradient_onto(addend, saved[0], computed(grad_output), saved[1]), {}


class MaxPool1d(MaxPool):
    """(N, C, W) -> (N, C, W'), or the same without N. The arguments are those of `MaxPool3d`."""

    _rank = 1


class MaxPool2d(MaxPool):
    """(N, C, H, W) -> (N, C, H', W'), or the same without N. The arguments are those of `MaxPool3d`."""

    _rank = 2


class MaxPool3d(MaxPool):
    """The largest value of each window: (N, C, D, H, W) -> (N, C, D', H', W'), or the same without N.

    Sizes are one integer or one for each axis, and `stride` defaults to `kernel_size`. `padding` also takes
    (before, after) pairs, "valid", "same" and "full". `dilation` is the step between the voxels of one window, and
    `return_indices` must be False. `ceil_mode` keeps a last, partial window. NaN wins over any number, and the first of
    equal maxima gets the gradient.
    """

    _rank = 3
    _parity_case = (2,), (1, 2, 4, 5, 6)


class AvgPool(WindowPooling):
    """The one implementation behind the average poolings; subclasses fix the rank."""

    def __init__(
        self,
        kernel_size: SizesLike,
        stride: SizesLike | None = None,
        padding: PaddingLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self._configure(Geometry.checked(self._rank, kernel_size, stride, padding, 1, ceil_mode))
        self.count_include_pad = checks.flag("count_include_pad", count_include_pad)
        self.divisor_override = pooling.checked_divisor(divisor_override)

    def compute(self, x: Array) -> tuple[Array, tuple[tuple[AxisMap, ...], float]]:
        axes = self._geometry().averaging(x.shape, self.count_include_pad, self.divisor_override)
        scale = 1 / (self.divisor_override or 1)
        return resample(x, axes, scale), (axes, scale)

    def input_gradient(self, saved: tuple[tuple[AxisMap, ...], float], grad_output: Array) -> Array:
        return resample(grad_output, *saved, adjoint=True)


class AvgPool1d(AvgPool):
    """(N, C, W) -> (N, C, W'), or the same without N. The arguments are those of `AvgPool3d`."""

    _rank = 1


class AvgPool2d(AvgPool):
    """(N, C, H, W) -> (N, C, H', W'), or the same without N. The arguments are those of `AvgPool3d`."""

    _rank = 2
    _parity_case = (3, 2, 1), (1, 2, 5, 6)


class AvgPool3d(AvgPool):
    """The mean of each window: (N, C, D, H, W) -> (N, C, D', H', W'), or the same without N.

    Windows are as in `MaxPool3d`. Padding is zeros, which count with `count_include_pad`; what `ceil_mode` hangs over
    the end never counts. `divisor_override` replaces the count.
    """

    _rank = 3


class AdaptivePooling(Module):
    """The windows that adaptive max and average pooling have in common."""

    _rank: ClassVar[int]

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = pooling.checked_output_size(output_size, self._rank)

    def _axis_maps(self, shape: Shape) -> tuple[AxisMap, ...]:
        return pooling.adaptive_maps(shape, self.output_size)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self._rank], *(axis.output for axis in self._axis_maps(shape)))

    def reach(self, shape: Shape) -> Reach | None:
        """The windows stretch with the input's `shape`, so a part of it cannot be pooled alone."""
        return None if any(self.output_size) else POINTWISE


class AdaptiveAvgPool(AdaptivePooling):
    """The one implementation behind the adaptive average poolings; subclasses fix the rank."""

    def compute(self, x: Array) -> tuple[Array, tuple[AxisMap, ...]]:
        axes = self._axis_maps(x.shape)
        return resample(x, axes), axes

    def input_gradient(self, axes: tuple[AxisMap, ...], grad_output: Array) -> Array:
        return resample(grad_output, axes, adjoint=True)


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    """(N, C, W) -> (N, C, output_size), or the same without N. See `AdaptiveAvgPool3d`."""

    _rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    """(N, C, H, W) -> (N, C, *output_size), or the same without N. See `AdaptiveAvgPool3d`."""

    _rank = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool):
    """(N, C, D, H, W) -> (N, C, *output_size), or the same without N. A size of None keeps that axis.

    Output `o` of `m` is the mean of the inputs from floor(o * n / m) up to ceil((o + 1) * n / m).
    """

    _rank = 3


class AdaptiveMaxPool(AdaptivePooling):
    """The one implementation behind the adaptive max poolings; subclasses fix the rank."""

    def __init__(self, output_size: int | Sequence[int | None] | None, return_indices: bool = False) -> None:
        pooling.require_no_indices(return_indices)
        super().__init__(output_size)

    def compute(self, x: Array) -> tuple[Array, tuple[Array, tuple[AxisMap, ...]]]:
        return pooling.adaptive_max_pool(x, self._axis_maps(x.shape))

    def input_gradient(self, saved: tuple[Array, tuple[AxisMap, ...]], grad_output: Array) -> Array:
        return pooling.adaptive_max_pool_gradient(saved, grad_output)


class AdaptiveMaxPool1d(AdaptiveMaxPool):
    """(N, C, W) -> (N, C, output_size), or the same without N. See `AdaptiveMaxPool3d`."""

    _rank = 1


class AdaptiveMaxPool2d(AdaptiveMaxPool):
    """(N, C, H, W) -> (N, C, *output_size), or the same without N. See `AdaptiveMaxPool3d`."""

    _rank = 2
    _parity_case = ((3, 4),), (1, 2, 5, 6)


class AdaptiveMaxPool3d(AdaptiveMaxPool):
    """(N, C, D, H, W) -> (N, C, *output_size), or the same without N: the largest value of each window.

    The windows are those of `AdaptiveAvgPool3d`. NaN, ties and `return_indices` are as in `MaxPool3d`.
    """

    _rank = 3
