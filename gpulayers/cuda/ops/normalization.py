"""Normalizing (N, C, *spatial). Statistics are (1 or N, groups), and like the parameters in the accumulator's type."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cupy

from ...core import dtypes
from ...core.arrays import Array
from ...core.dtypes import DType
from ...specs.activations import KINDS, Function
from ...specs.pending import Term
from ...specs.windows import Sizes, ceil_div
from ..launch import BLOCK, Kernel, Launch, cached, kernel
from ..launch.teams import Rows, team_for

NO_TERM = Term(None).arrays


def moments(x: Array, groups: int | None) -> tuple[Array, Array]:
    partial, final, partials_size, sets = _measuring(x.shape, x.dtype, groups)
    wide = dtypes.accumulator(x.dtype)
    mean, variance = cupy.ndarray(sets, wide), cupy.ndarray(sets, wide)
    partial(x, partials := cupy.ndarray(partials_size, wide) if final else None, mean, variance)
    if final:
        final(partials, mean, variance)
    return mean, variance


def joined_moments(partials: Array, dtype: DType, groups: int | None) -> tuple[Array, Array]:
    """The same from the moments (3, C, N, bricks) that a convolution took of its results."""
    launch, sets = _joining(partials.shape, dtype, groups)
    mean, variance = cupy.ndarray(sets, partials.dtype), cupy.ndarray(sets, partials.dtype)
    launch(partials, mean, variance)
    return mean, variance


def normalize(term: Term) -> Array:
    y = cupy.ndarray(term.x.shape, term.x.dtype)
    _launches(*layout_of(term)).normalize(*term.arrays, y)
    return y


def add_terms(term: Term, other: Term) -> Array:
    """The sum of their values. The `other` has no function."""
    y = cupy.ndarray(term.x.shape, term.x.dtype)
    _adding(*layout_of(term), *layout_of(other)[2:4])(*term.arrays, *other.arrays, y)
    return y


def gradient_sums(term: Term) -> tuple[Array, Array, Array]:
    wide, channels = term.mean.dtype, term.x.shape[1]
    partials = term.sums.taken_of(term.grad) if term.sums else None
    if partials is None:
        launches = _launches(*layout_of(term))
        partials = cupy.ndarray((channels, launches.pieces, 2), wide)
        launches.gradient_sums(*term.arrays, term.grad, partials)
    results = cupy.ndarray(channels, wide), cupy.ndarray(channels, wide), cupy.ndarray((2, term.mean.size), wide)
    _final_sums(*layout_of(term), partials.shape[1])(partials, term.weight, *results)
    return results


def input_gradient(term: Term) -> Array:
    dx, launch = cupy.ndarray(term.x.shape, term.x.dtype), _launches(*layout_of(term)).input_gradient
    launch(term.x, term.grad, term.mean, term.variance, term.weight, term.bias, term.grad_means, dx)
    return dx


def update_running(
    running: tuple[Array, Array], batches: Array, mean: Array, variance: Array, unbiasing: float, momentum: float | None
) -> None:
    _updating(mean.shape, mean.dtype, unbiasing, momentum)(*running, batches, mean, variance)


def layout_of(term: Term) -> tuple[Sizes, DType, Sizes, float, Function | None]:
    """All of a term that a prepared launch depends on."""
    return term.x.shape, term.x.dtype, (1, 1) if term.mean is None else term.mean.shape, term.eps, term.function


def sets_of(channels: int, statistics_shape: Sizes, eps: float, function: Function | None) -> dict[str, Any]:
    """The struct of term.cuh."""
    _, factor, threshold = function or Function("")
    sets = {"channels": channels, "rows_each": channels // statistics_shape[1], "count": math.prod(statistics_shape)}
    return sets | {"eps": eps, "factor": factor, "threshold": threshold}


def kind_of(function: Function | None) -> int:
    return KINDS.index(function.kind) if function else -1


def _kernel(name: str, dtype: DType, function: Function | None = None) -> Kernel:
    return kernel("normalization.cu", name, T=dtype, KIND=kind_of(function))


@cached
def _measuring(shape: Sizes, dtype: DType, groups: int | None) -> tuple[Launch, Launch | None, int, Sizes]:
    """The one or two launches, the size of what one hands to the other, and the shape of the statistics."""
    outer, sets = (shape[0], (1, shape[1])) if groups is None else (1, (shape[0], groups))
    rows = Rows.of(outer, math.prod(sets), math.prod(shape) // (outer * math.prod(sets)), dtype, summed=True)
    final = _final(dtype, (1, rows.lines), 1, rows.splits, (0, 1, 0, rows.lines))
    return (
        _kernel("partial_moments", dtype).prepared_for_each(rows.splits * rows.lines * rows.team, rows, rows.splits),
        final if rows.splits > 1 else None,
        3 * rows.splits * rows.lines,
        sets,
    )


@cached
def _joining(shape: Sizes, dtype: DType, groups: int | None) -> tuple[Launch, Sizes]:
    _, channels, batch, bricks = shape
    sets = (1, channels) if groups is None else (batch, groups)
    runs, row = channels // sets[1], batch * bricks
    return _final(dtype, sets, runs, row // sets[0], (bricks, runs * row, row, 1)), sets


def _final(dtype: DType, sets: Sizes, runs: int, length: int, steps: Sizes) -> Launch:
    count, team = math.prod(sets), team_for(ceil_div(length, 2), BLOCK)
    pieces = {"plane": count * runs * length, "sets": count, "groups": sets[1], "runs": runs, "length": length}
    return _kernel("final_moments", dtype).prepared_for_each(count * team, pieces | {"steps": steps}, team)


class _Launches(NamedTuple):
    normalize: Launch
    gradient_sums: Launch
    input_gradient: Launch
    pieces: int  # how many partial sums gradient_sums leaves for each channel


@cached
def _launches(shape: Sizes, dtype: DType, statistics_shape: Sizes, eps: float, function: Function | None) -> _Launches:
    def prepared(name: str, threads: int, *values: object) -> Launch:
        return _kernel(name, dtype, function).prepared_for_each(threads, *values)

    (batch, channels, *spatial), samples = shape, statistics_shape[0]
    sets, rows = sets_of(channels, statistics_shape, eps, function), Rows.of(batch, channels, math.prod(spatial), dtype)
    summed = Rows.of(batch // samples, samples * channels, rows.inner, dtype, summed=True)
    return _Launches(
        prepared("normalize", rows.threads, rows, sets),
        prepared("gradient_sums", summed.splits * summed.lines * summed.team, summed, sets, summed.splits),
        prepared("input_gradient", rows.threads, rows, sets),
        samples * summed.splits,
    )


@cached
def _adding(
    shape: Sizes,
    dtype: DType,
    statistics_shape: Sizes,
    eps: float,
    function: Function | None,
    other_shape: Sizes,
    other_eps: float,
) -> Launch:
    rows = Rows.of(shape[0], shape[1], math.prod(shape[2:]), dtype)
    sets = sets_of(shape[1], statistics_shape, eps, function), sets_of(shape[1], other_shape, other_eps, None)
    return _kernel("add_terms", dtype, function).prepared_for_each(rows.threads, rows, *sets)


@cached
def _final_sums(
    shape: Sizes, dtype: DType, statistics_shape: Sizes, eps: float, function: Function | None, pieces: int
) -> Launch:
    sets, samples = sets_of(shape[1], statistics_shape, eps, function), statistics_shape[0]
    splits, set_size = pieces // samples, math.prod(shape) // sets["count"]
    teams = [team_for(ceil_div(splits * lines, 4), BLOCK) for lines in (samples, sets["rows_each"])]
    threads = max(shape[1] * teams[0], sets["count"] * teams[1])
    return _kernel("final_sums", dtype, function).prepared_for_each(threads, sets, samples, splits, set_size, *teams)


@cached
def _updating(shape: Sizes, dtype: DType, unbiasing: float, momentum: float | None) -> Launch:
    return _kernel("update_running", dtype).prepared(1, BLOCK, *shape, unbiasing, -1 if momentum is None else momentum)
