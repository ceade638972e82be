"""Pooling windows, and max pooling of the last axes of a dense array. Averages are in `resampling`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from ..core import checks
from ..core.arrays import Array, namespace
from ..core.caching import cached
from ..cpu import pooling as cpu
from ..specs.pending import Pending
from ..specs.resampling import AxisMap, Rule
from ..specs.windows import (
    MOST_EXTENT,
    PaddingLike,
    Pads,
    Sizes,
    SizesLike,
    Window,
    batched_shape,
    ceil_div,
    parse_padding,
    per_axis,
    require_addressable,
    resolve_padding,
)
from .backends import Backends
from .resampling import resample

_MOST_WINDOW = 2**31 - 1


class Pooling(Protocol):
    """Of volumes (count, D, H, W) that are not empty. Each backend saves what suits it."""

    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]: ...
    def max_pool_gradient(self, saved: Array, grad_output: Array, window: Window) -> Array: ...


def _cuda() -> Pooling:
    from ..cuda.ops import pooling

    return pooling


_backends = Backends[Pooling](cpu, _cuda)


@cached
def extent_of(kernel_size: Sizes, dilation: Sizes) -> Sizes:
    extent = tuple(spread * (taps - 1) + 1 for taps, spread in zip(kernel_size, dilation, strict=True))
    if math.prod(extent) > _MOST_WINDOW:
        raise ValueError(f"a window that spans {extent} exceeds the limit of 2^31 - 1 elements")
    return extent


class Geometry(NamedTuple):
    """The windows of max and average pooling, for an input of any size."""

    kernel_size: Sizes
    stride: Sizes
    padding: Pads | str
    dilation: Sizes
    ceil_mode: bool

    @classmethod
    def checked(
        cls,
        rank: int,
        kernel_size: SizesLike,
        stride: SizesLike | None,
        padding: PaddingLike,
        dilation: SizesLike,
        ceil_mode: bool,
    ) -> Geometry:
        kernel, spread = per_axis("kernel_size", kernel_size, rank), per_axis("dilation", dilation, rank)
        steps, pads = kernel if stride is None else per_axis("stride", stride, rank), parse_padding(padding, rank)
        extent = extent_of(kernel, spread)
        if not isinstance(pads, str) and any(max(pair) >= size for pair, size in zip(pads, extent, strict=True)):
            raise ValueError(f"padding must be smaller than the window {extent}, got {padding!r}")
        return cls(kernel, steps, pads, spread, checks.flag("ceil_mode", ceil_mode))

    def pads(self, shape: Sizes) -> Pads:
        """(before, after) on each axis for an input of `shape`, without what `ceil_mode` hangs over the end."""
        extent = extent_of(self.kernel_size, self.dilation)
        return resolve_padding(self.padding, _spatial(shape, len(extent)), extent, self.stride)

    def averaging(self, shape: Sizes, count_include_pad: bool, divisor: int | None) -> tuple[AxisMap, ...]:
        """With a divisor, these give sums."""
        counted = self.pads(shape) if count_include_pad else ((0, 0),) * len(self.stride)
        return averaging_maps(window_of(self, shape), None if divisor else counted)


@cached
def window_of(geometry: Geometry, shape: Sizes) -> Window:
    kernel_size, stride, _, dilation, ceil_mode = geometry
    return describe(_spatial(shape, len(stride)), kernel_size, stride, geometry.pads(shape), dilation, ceil_mode)


def checked_divisor(divisor_override: int | None) -> int | None:
    if divisor_override is not None and not checks.integer("divisor_override", divisor_override):
        raise ValueError("divisor_override must not be 0")
    return divisor_override and int(divisor_override)


def require_no_indices(return_indices: bool) -> None:
    if checks.flag("return_indices", return_indices):
        raise ValueError("return_indices must be False: pooling gives the maxima only")


def checked_output_size(output_size: Any, rank: int) -> tuple[int | None, ...]:
    sizes = list(output_size) if checks.is_sequence(output_size) else [output_size] * rank
    checked = per_axis("output_size", [1 if size is None else size for size in sizes], rank)
    return tuple(None if size is None else kept for size, kept in zip(sizes, checked, strict=True))


def adaptive_maps(shape: Sizes, output_size: tuple[int | None, ...]) -> tuple[AxisMap, ...]:
    pairs = zip(_spatial(shape, len(output_size)), output_size, strict=True)
    return tuple(AxisMap.adaptive(size, output or size) for size, output in pairs)


@cached
def regular_windows(axes: tuple[AxisMap, ...]) -> tuple[tuple[AxisMap, ...], Window]:
    """For adaptive maps: the maps that make their windows alike, or none if they are, and the window after that."""
    copies = tuple(AxisMap.windows(axis.input, axis.output) for axis in axes)
    sizes, kernel = tuple(axis.output for axis in copies), tuple(axis.width for axis in copies)
    if max(sizes) > MOST_EXTENT:
        raise ValueError(f"the windows together span {sizes}, which exceeds the limit of 2^30")
    window = describe(sizes, kernel, kernel, ((0, 0),) * len(axes), (1,) * len(axes), False)
    return copies if any(axis.input % axis.output for axis in axes) else (), window


@cached
def describe(spatial: Sizes, kernel_size: Sizes, stride: Sizes, pads: Pads, dilation: Sizes, ceil_mode: bool) -> Window:
    """`ceil_mode` adds a last window that hangs over the end, if it starts inside the input."""
    grown = []
    for size, extent, step, (before, after) in zip(
        spatial, extent_of(kernel_size, dilation), stride, pads, strict=True
    ):
        last_start = ceil_div(size + before + after - extent, step) * step
        overhangs = ceil_mode and 0 <= last_start < size + before
        grown.append((before, last_start + extent - size - before if overhangs else after))
    return Window.over(spatial, kernel_size, stride, grown, dilation)


@cached
def averaging_maps(window: Window, counted: Pads | None) -> tuple[AxisMap, ...]:
    """For means that count this much padding, or with None for sums."""
    rule, pads = (Rule.SUM, ((0, 0),) * len(window.input)) if counted is None else (Rule.MEAN, counted)
    axes = zip(window.input, window.output, window.stride, window.before, window.kernel, pads, strict=True)
    return tuple(
        AxisMap(rule, size, output, step, -before, width=taps, counted_first=-pad[0], counted_stop=size + pad[1])
        for size, output, step, before, taps, pad in axes
    )


def max_pool(x: Array | Pending, window: Window) -> tuple[Array, Array]:
    """(y, what `max_pool_gradient` needs). Padding never wins, and NaN always does."""
    shape, solid = _sizes(x.shape, window)
    if isinstance(x, Pending):
        from ..cuda.ops.pooling import max_pool_of_term

        is_term = len(x.terms) == 1 and x.terms[0].has_steps and x.ndim == len(window.input) + 2
        if is_term and (results := max_pool_of_term(x.terms[0], solid)):
            return results[0].reshape(shape), results[1]
        x = x.array()
    if not x.size:
        return namespace(x).empty(shape, x.dtype), None
    y, saved = _backends.of(x).max_pool(x.reshape(-1, *solid.input), solid)
    return y.reshape(shape), saved


def max_pool_gradient(saved: Array, grad_output: Array, window: Window) -> Array:
    shape = grad_output.shape[: -len(window.input)] + window.input
    if not grad_output.size:
        return namespace(grad_output).empty(shape, grad_output.dtype)
    _, solid = _sizes(shape, window)
    return _backends.of(saved).max_pool_gradient(saved, grad_output.reshape(-1, *solid.output), solid).reshape(shape)


def max_pool_gradient_onto(addend: Array, saved: Array, grad_output: Array, window: Window) -> Array:
    """That gradient plus `addend`, on a GPU and not empty."""
    from ..cuda.ops import pooling

    _, solid = _sizes(addend.shape, window)
    return pooling.max_pool_gradient_onto(addend, saved, grad_output.reshape(-1, *solid.output), solid)


def adaptive_max_pool(x: Array, axes: tuple[AxisMap, ...]) -> tuple[Array, tuple[Array, tuple[AxisMap, ...]]]:
    """(y, what `adaptive_max_pool_gradient` needs)."""
    copies, window = regular_windows(axes)
    y, saved = max_pool(resample(x, copies) if copies else x, window)
    return y, (saved, axes)


def adaptive_max_pool_gradient(saved: tuple[Array, tuple[AxisMap, ...]], grad_output: Array) -> Array:
    copies, window = regular_windows(saved[1])
    grad = max_pool_gradient(saved[0], grad_output, window)
    return resample(grad, copies, adjoint=True) if copies else grad


def _spatial(shape: Sizes, rank: int) -> Sizes:
    spatial = batched_shape(shape, rank)[2:]
    if not all(1 <= size <= MOST_EXTENT for size in spatial):
        raise ValueError(f"every spatial size of the input must be from 1 to 2^30, got {spatial}")
    return spatial


@cached
def _sizes(input_shape: Sizes, window: Window) -> tuple[Sizes, Window]:
    """The output's shape, and the window in 3-D."""
    shape = input_shape[: -len(window.input)] + window.output
    require_addressable("an output", shape)
    return shape, window.as_3d()
