"""Convolution by plain multiply-adds, for depthwise and few-channel layers."""

from __future__ import annotations

import math
from typing import Any

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....specs.windows import ConvProblem, Sizes, ceil_div
from ...launch import BLOCK, kernel
from ...launch.teams import team_for
from ...planner import Request, direct_plan


def prepared(request: Request, tile: direct_plan.Tile, shape: Sizes) -> Correlation | GradWeight:
    return (GradWeight if request.pass_name == "grad_weight" else Correlation)(request, tile, shape)


class Correlation:
    """The output from the input, or the input gradient from the output gradient."""

    def __init__(self, request: Request, tile: direct_plan.Tile, shape: Sizes) -> None:
        problem, tiling = request.problem, _tiling(request.problem, tile)
        tiles = problem.batch * problem.groups * tiling["plane_blocks"] * math.prod(tiling["tiles"])
        constants = tile.constants | {"ONE_SOURCE": tiling["source_planes"] == 1 and tile.unrolled_taps > 1}
        self.kernels = [kernel("conv/direct_conv.cu", "direct_conv", T=request.dtype, **constants)]
        self._launch = self.kernels[0].prepared(*_grid(ceil_div(tiles, tiling["lanes"])), problem.window, tiling, tiles)
        self._shape = shape

    def run(self, sources: Array, weight: Array, bias: Array | None) -> Array:
        targets = cupy.ndarray(self._shape, sources.dtype)
        self._launch(sources, weight, bias, targets)
        return targets


class GradWeight:
    """The gradients of the weight and, if wanted, of the bias. Each sum is split among warps, and added up in order."""

    def __init__(self, request: Request, tile: direct_plan.Tile, shape: Sizes) -> None:
        problem, tiling, weights = request.problem, _tiling(request.problem, tile), math.prod(shape)
        self._shape, self._filters, self._wide = shape, problem.filters, dtypes.accumulator(request.dtype)
        tiles = problem.batch * math.prod(tiling["tiles"])
        rounds = ceil_div(tiles, tiling["lanes"])
        warps_per_split = problem.channels * tiling["plane_blocks"] * (problem.window.taps // tile.unrolled_taps)
        # Sized as if with a bias, so that asking for its gradient leaves the order of the weight's sums alone.
        affordable = request.workspace_bytes // ((weights + problem.filters) * self._wide.itemsize)
        self._splits = splits = direct_plan.splits_of(rounds, warps_per_split, affordable)
        self.kernels = multiplying, summing = [
            kernel("conv/direct_grad_weight.cu", name, T=request.dtype, **tile.constants)
            for name in ("direct_grad_weight", "direct_sum_splits")
        ]
        grid, team = _grid(splits * warps_per_split), team_for(ceil_div(splits, 4), BLOCK)
        self._multiply = multiplying.prepared(*grid, problem.window, tiling, tiles, splits, *divmod(rounds, splits))
        self._sum_splits = [  # without and with the bias
            summing.prepared_for_each(count * team, weights, count, splits, team)
            for count in (weights, weights + problem.filters)
        ]

    def run(self, x: Array, grad_output: Array, with_bias: bool) -> tuple[Array, Array | None]:
        dw, db = cupy.ndarray(self._shape, self._wide), cupy.ndarray(self._filters, self._wide) if with_bias else None
        if self._splits == 1:
            self._multiply(x, grad_output, dw, db)
        else:
            partials = [it if it is None else cupy.ndarray((it.size, self._splits), self._wide) for it in (dw, db)]
            self._multiply(x, grad_output, *partials)
            self._sum_splits[with_bias](*partials, dw, db)
        return dw, db


def _grid(warps: int) -> tuple[int, int]:
    return ceil_div(warps * direct_plan.WARP, direct_plan.THREADS), direct_plan.THREADS


def _tiling(problem: ConvProblem, tile: direct_plan.Tile) -> dict[str, Any]:
    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
    sources, targets = (filters, channels) if tile.transposed else (channels, filters)
    tiles = tile.counts(problem.window)
    lanes = tile.computing_lanes(tiles[2])
    return {
        "groups": problem.groups,
        "source_planes": sources,
        "target_planes": targets,
        "plane_blocks": ceil_div(targets, tile.planes),
        "tiles": tiles,
        "first_lane": lanes.start,
        "lanes": len(lanes),
    }
