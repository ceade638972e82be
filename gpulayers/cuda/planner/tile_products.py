"""Each pass of a convolution as the tile engine sees it: rows by positions, reduced over channels and taps."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple, TypeAlias

from ...specs.windows import ConvProblem, Sizes, Window, ceil_div
from .tile_shapes import SLIDING, UNIT_BYTES, Run

# Longer runs take too long to compile.
_MOST_RUN = 7


class Axis(NamedTuple):
    """Tap t of position p reads the source at `p * stride + t * dilation + start`; t = `taps - 1` adds `reach`.

    It is tap `first_tap + t * tap_step` of the weight, and the result belongs at `first_target + p * target_step`.
    """

    size: int
    positions: int
    taps: int
    stride: int
    dilation: int
    start: int
    reach: int
    first_tap: int = 0
    tap_step: int = 1
    first_target: int = 0
    target_step: int = 1

    def trimmed(self) -> Axis:
        """Without the taps at either end that read only padding. One always stays."""
        first = min(max(0, ceil_div(-self.start - (self.positions - 1) * self.stride, self.dilation)), self.taps - 1)
        taps = max(1, min(self.taps, ceil_div(self.size - self.start, self.dilation)) - first)
        return self._replace(
            taps=taps,
            start=self.start + first * self.dilation,
            reach=(taps - 1) * self.dilation,
            first_tap=self.first_tap + first * self.tap_step,
        )


# The axes D, H and W of one dense correlation.
Phase: TypeAlias = tuple[Axis, ...]


@dataclasses.dataclass(frozen=True)
class Product:
    """`rows` and `channels` are those of one group. The steps say where they lie in the weight."""

    batch: int
    groups: int
    rows: int
    channels: int
    kernel: Sizes
    row_step: int
    channel_step: int
    target: Sizes  # the spatial shape of the result, or of the output gradient in a weight gradient
    axes: tuple[tuple[Axis, ...], ...]  # for each axis, its phases
    patch: Sizes = (1, 1, 1)  # the taps that are rows of their own

    @functools.cached_property
    def phases(self) -> list[Phase]:
        return list(itertools.product(*self.axes))

    @functools.cached_property
    def most_taps(self) -> Sizes:
        """Of any phase, on each axis."""
        return tuple(max((axis.taps for axis in phases), default=1) for phases in self.axes)

    def covers_target(self, run: Run) -> bool:
        """Whether the phases write every result."""
        spans = (*self.patch[:2], self.patch[2] * run.phases)
        return all(
            sum(axis.positions for axis in phases) * span >= size
            for phases, span, size in zip(self.axes, spans, self.target, strict=True)
        )


@functools.lru_cache(maxsize=1024)
def forward(problem: ConvProblem, trims: bool = True) -> Product:
    """The output. The weight gradient pairs the same positions with the same taps."""
    window, channels = problem.window, problem.channels // problem.groups
    sizes = zip(window.input, window.output, window.kernel, window.stride, window.dilation, window.before, strict=True)
    axes = [
        Axis(size, count, taps, stride, dilation, -before, (taps - 1) * dilation)
        for size, count, taps, stride, dilation, before in sizes
    ]
    return Product(
        *(problem.batch, problem.groups, problem.filters // problem.groups, channels, window.kernel),
        row_step=channels * window.taps,
        channel_step=window.taps,
        target=window.output,
        axes=tuple((axis.trimmed() if trims else axis,) for axis in axes),
    )


@functools.lru_cache(maxsize=1024)
def grad_input(problem: ConvProblem, interleaves: bool = False) -> Product:
    """Inputs whose coordinates leave the same remainders by the strides meet the same taps: they form one phase.

    With `interleaves`, both phases along W are computed together; see `interleaving_run`.
    """
    window, channels = problem.window, problem.channels // problem.groups
    axes = [_phases(window, axis) for axis in range(3)]
    if interleaves and (run := interleaving_run(window)):
        start = ceil_div(window.before[2] - run.taps + 1, 2)
        axes[2] = (Axis(window.output[2], ceil_div(window.input[2], 2), run.taps, 1, 1, start, run.reach),)
        axes[2] = (axes[2][0]._replace(first_tap=run.taps - 1, tap_step=-1, target_step=2),)
    return Product(
        *(problem.batch, problem.groups, channels, problem.filters // problem.groups, window.kernel),
        row_step=window.taps,
        channel_step=channels * window.taps,
        target=window.input,
        axes=tuple(axes),
    )


def grad_patches(problem: ConvProblem) -> Product:
    """The input gradient where `has_patches`: a plain product, with one row for each channel and tap."""
    window, rows = problem.window, math.prod(problem.weight_shape[1:])
    axes = tuple(
        (Axis(count, count, 1, 1, 1, 0, 0, target_step=stride),)
        for count, stride in zip(window.output, window.stride, strict=True)
    )
    return Product(
        *(problem.batch, problem.groups, rows, problem.filters // problem.groups, (1, 1, 1)),
        row_step=1,
        channel_step=rows,
        target=window.input,
        axes=axes,
        patch=window.kernel,
    )


def has_patches(window: Window) -> bool:
    """Whether the windows lie side by side, all within the input."""
    within = all(
        count * taps <= size for count, taps, size in zip(window.output, window.kernel, window.input, strict=True)
    )
    return window.kernel == window.stride == window.extent and window.taps > 1 and not any(window.before) and within


def has_unit_patches(product: Product, unit: int) -> bool:
    """Whether each line of each window is one aligned unit of the source, at an offset of 31 bits."""
    axes, *others = product.phases
    line, elements = axes[2], product.batch * product.channels * math.prod(axis.size for axis in axes)
    within = all(axis.start == 0 and (axis.positions - 1) * axis.stride + axis.reach < axis.size for axis in axes)
    fills_units = (line.taps, line.stride, line.dilation, line.size % unit) == (unit, unit, 1, 0)
    return within and fills_units and not others and product.groups == 1 and elements // unit * UNIT_BYTES < 2**31


def unrolled_run(product: Product) -> Run:
    """Taps of the last axis that has several in all phases."""
    common = [math.gcd(*(axis.taps for axis in phases)) for phases in product.axes]
    taps = next((taps for taps in reversed(common) if taps > 1), 1)
    return Run(next(length for length in range(_MOST_RUN, 0, -1) if taps % length == 0))


def may_slide(product: Product) -> bool:
    """Whether neighbouring lines of results read the same lines of the source, with the taps of a sliding run."""
    return [(height.taps, height.stride) for _, height, _ in product.phases] == [(SLIDING.taps, 1)]


def interleaving_run(window: Window) -> Run | None:
    """At stride 2, a block that computes the even and the odd inputs of a line writes whole memory sectors."""
    taps = window.kernel[2]
    if window.stride[2] != 2 or window.dilation[2] != 1 or not 1 < taps <= _MOST_RUN:
        return None
    return Run(taps, phases=2, first_phase=(window.before[2] - taps + 1) % 2)


def envelope(phases: list[Phase]) -> Phase:
    """Axes that read everything that any of the phases reads."""
    axes = []
    for alike in zip(*phases, strict=True):
        start, stop = min(axis.start for axis in alike), max(axis.start + axis.reach for axis in alike)
        positions = max(axis.positions for axis in alike)
        axes.append(alike[0]._replace(start=start, reach=stop - start, positions=positions))
    return tuple(axes)


def cover(phases: list[Phase]) -> Phase | None:
    """The envelope with the taps of all phases, if those lie on one lattice."""
    axes = []
    for whole, alike in zip(envelope(phases), zip(*phases, strict=True), strict=True):
        if any((axis.start - whole.start) % whole.dilation for axis in alike):
            return None
        axes.append(whole._replace(taps=max(taps_in(whole, axis).stop for axis in alike)))
    return tuple(axes)


def taps_in(whole: Axis, axis: Axis) -> range:
    """Which of a cover's taps are those of a phase."""
    first = (axis.start - whole.start) // whole.dilation
    return range(first, first + axis.taps)


def _phases(window: Window, axis: int) -> tuple[Axis, ...]:
    """Each phase is a correlation of stride 1 with some of the taps, flipped."""
    kernel, stride, dilation = window.kernel[axis], window.stride[axis], window.dilation[axis]
    common = math.gcd(stride, dilation)
    period, spread = stride // common, dilation // common
    phases = []
    for first in range(min(kernel, period)):
        taps = ceil_div(kernel - first, period)
        shift, first_target = divmod(first * dilation - window.before[axis], stride)
        count, reach = ceil_div(window.input[axis] - first_target, stride), (taps - 1) * spread
        if count > 0:
            source = window.output[axis], count, taps, 1, spread, -shift - reach, reach
            phases.append(Axis(*source, first + (taps - 1) * period, -period, first_target, stride).trimmed())
    return tuple(phases)
