"""Small problems that run the very kernels of a large one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from ....specs.windows import ConvProblem, Window, ceil_div
from ... import planner
from ...devices import Device
from ...planner import Plan, Request, direct_plan, line_shapes, tile_shapes
from . import direct, passes

_WORKSPACE_BYTES = 2**26
# Rows of any type that are a multiple of this long take the kernels' widest loads and stores.
_ALIGNED = 8
# More than the largest brick of a weight gradient has.
_MOST_LINES = 66


def of(request: Request, plan: Plan, device: Device) -> Iterator[tuple[Request, passes.Pass]]:
    """Each problem, with the plan's kernels prepared for it."""
    shape = passes.result_shape(request.problem, request.pass_name)
    receiving = request.receiving if passes.receives(passes.prepared(request, plan, device, shape)) else None
    request = Request(request.problem, request.pass_name, request.dtype, request.allow_tf32, _WORKSPACE_BYTES)
    if plan.tile:
        device = dataclasses.replace(device, multiprocessors=1)  # so that a block takes several bricks
        for problem, pass_name, same_tile in tile_problems(plan.tile):
            small = dataclasses.replace(request, problem=problem, pass_name=pass_name, measures=pass_name == "forward")
            if planner.is_possible(small, same_tile, device):  # little shared memory holds only some halos
                shape = passes.result_shape(problem, pass_name)
                if receiving:
                    receiving = receiving._replace(addend_gap=0, statistics_shape=shape[:2], eps=1e-3)
                    small = dataclasses.replace(small, measures=False, receiving=receiving)
                if passes.receives(steps := passes.prepared(small, same_tile, device, shape)) == bool(receiving):
                    yield small, steps
    elif plan.line_tile:
        device, problem = dataclasses.replace(device, multiprocessors=1), _line_problem(request, plan.line_tile)
        small = dataclasses.replace(request, problem=problem, measures=request.pass_name == "forward")
        if planner.layout_of(small, plan, device):
            yield small, passes.prepared(small, plan, device, passes.result_shape(problem, request.pass_name))
    else:
        tile = direct_plan.choose_tile(request.problem, request.dtype, request.pass_name)
        small = dataclasses.replace(request, problem=_direct_problem(request.problem, tile))
        yield small, direct.prepared(small, tile, passes.result_shape(small.problem, request.pass_name))


def tile_problems(tile: tile_shapes.Tile) -> Iterator[tuple[ConvProblem, str, Plan]]:
    """Each with its pass and its plan. Together they reach every packing kernel that the tile can be used with.

    The first has aligned lines, a ragged tile of rows, more positions than a block takes at once, and a sum that goes
    round the buffers more than once. The others are tiny, but for one that fills more than a chain.
    """
    run, (rows, columns, _, _), depth = tile.run, tile.shape, (tile.stages + 1) * tile.steps
    taps, stride, width = run.taps if run.taps > 1 else 3, run.phases, 2 * _ALIGNED
    kernel = (1, taps, 2) if run.slides else (1, 2, taps)
    # The padding decides which of two phases comes first.
    before = run.first_phase + taps - 1 if stride > 1 else (taps - 1) // 2
    pass_name = "grad_weight" if tile.reduces else "grad_input" if stride > 1 else "forward"

    def problem(rows: int, channels: int, lines: int, width: int, planes: int = 1, apart: int = 1) -> ConvProblem:
        """`width` is that of the kernel's positions, and `apart` the stride along H."""
        lines = max(lines, kernel[1])
        if pass_name == "grad_input":
            rows, channels = channels, rows
        sizes = (planes, apart * (lines - 1) + 1, stride * width), (1, lines, width), (planes, *kernel[1:])
        return ConvProblem(1, channels, rows, 1, Window(*sizes, (1, apart, stride), (1, 1, 1), (0, 1, before)))

    if tile.reduces:  # columns are channels times taps, and the sum goes over positions
        positions = tile.buffer_bytes * (tile.resident + 1) // (rows * tile.itemsize) or depth * tile.unit
        channels, lines = columns // (2 * taps) + 1, min(ceil_div(positions, width) + 1, _MOST_LINES)
    else:
        channels = (2 if tile.halo else ceil_div(depth, 2 * taps)) * tile.unit + 1
        lines = columns * (tile.resident if tile.halo else 1) // width + 1
    plan, odd = Plan("implicit-gemm", tile), width if tile.in_place else width + 1
    yield problem(rows - 1, channels, lines, width), pass_name, plan
    yield problem(3, 3, 3, odd), pass_name, plan
    if not tile.halo:
        yield problem(3, 3, 3, odd), pass_name, dataclasses.replace(plan, fold=1)
    if tile.halo:  # too many taps for one halo
        yield problem(3, 3, 3, width, 64 // taps + 1), pass_name, plan
    if stride > 1:  # several phases in one launch
        yield problem(3, 3, 3, width, apart=2), pass_name, plan
    if tile.chains:
        yield problem(3, 64, 2, width, tile_shapes.CHAIN_PRODUCTS * stride // (48 * taps) + 1), pass_name, plan


def _line_problem(request: Request, tile: line_shapes.LineTile) -> ConvProblem:
    """Lines keep their geometry and alignment. There are several bricks, steps and warps of filters, all ragged."""
    size, count, *along = (entry[2] for entry in dataclasses.astuple(request.problem.window))
    _, stride, _, before = along
    cut = max(0, min(count - ceil_div(before, stride) - 2 * tile.stretch, (size - 1) // stride))
    cut, height_stride = cut // tile.stretch * tile.stretch, 1 + tile.phased
    axes = (
        (3, 2, 2, 1, 1, 0),
        (11 * height_stride, 11, 3, height_stride, 1, 1),
        (size - cut * stride, count - cut, *along),
    )
    channels, filters = (7, tile.filters + 3)[:: -1 if request.pass_name == "grad_input" else 1]
    return ConvProblem(2, channels, filters, 1, Window(*zip(*axes, strict=True)))


def _direct_problem(problem: ConvProblem, tile: direct_plan.Tile) -> ConvProblem:
    """Axes whose geometry is compiled in keep it, and are cut down to a little more than one tile."""
    window, axes = problem.window, []
    for axis, sweep in enumerate(tile.sweeps):
        if not sweep.kernel:
            axes.append((5, 3, 3, 2, 1, 1))
            continue
        size, count, step = window.input[axis], window.output[axis], _ALIGNED if axis == 2 else 1
        wanted = ceil_div(sweep.before, sweep.stride) + sweep.tile * tile.pitch(axis) + 1
        least_cut = -step * (axis == 2 and tile.shuffles)  # a row of one tile grows, so that lanes have neighbours
        cut = max(least_cut, min(count - wanted, (size - 1) // sweep.stride)) // step * step
        axes.append((size - cut * sweep.stride, count - cut, sweep.kernel, sweep.stride, sweep.dilation, sweep.before))
    # A single source channel has a specialisation of its own.
    sources = min(2, (problem.filters if tile.transposed else problem.channels) // problem.groups)
    channels, filters = (tile.planes + 1, sources) if tile.transposed else (sources, tile.planes + 1)
    small = Window(*zip(*axes, strict=True))
    batch = max(2, direct_plan.WARP // math.prod(tile.counts(small)) + 1)  # so that a weight gradient has two splits
    return ConvProblem(batch, 2 * channels, 2 * filters, 2, small)
