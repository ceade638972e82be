"""Runs the tile engine: convolution as matrix products on tensor cores, without columns."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....core.schedules import schedule
from ....specs.pending import Receiver
from ....specs.windows import Sizes, ceil_div
from ... import planner
from ...devices import Device
from ...launch import BLOCK, Kernel, Launch, kernel
from ...planner import Plan, Request, halo_schedule, tile_layout, tile_schedule, tile_shapes
from ..normalization import NO_TERM, kind_of, sets_of

_RECEIVER = "addend", "x", "means", "variances", "scales", "shifts"


class _TilePass:
    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        assert plan.tile
        jobs = planner.jobs_of(request, plan, device)
        # Of a sample, if the kernel can take sums of its results.
        self._bricks = 0 if plan.tile.reduces else sum(map(halo_schedule.measured_bricks, jobs))
        self._tile, self._dtype, self._shape = plan.tile, request.dtype, shape
        name, flags = plan.tile.kernel, ("-arch=sm_90a",) * plan.tile.warpgroups
        file, constants = f"conv/{name}.cu", plan.tile.constants
        # The last arrays and values of the main kernel, which are not the planner's business.
        seam = request.seam if plan.arrives_packed else 0
        self._last: tuple[Sequence[str], Sequence[Any]] = (["early"], [seam]) if plan.tile.halo else ((), ())
        self.receives = bool(request.receiving and len(jobs) == 1 and tile_schedule.can_receive(jobs[0]))
        if self.receives and request.receiving:
            gap, statistics_shape, eps, function = request.receiving
            sets = sets_of(shape[1], statistics_shape or (1, 1), eps, function)
            name, constants = f"{name}_received", constants | {"KIND": kind_of(function)}
            self._last = _RECEIVER, [{"addend_gap": gap, "sets": sets}]
        main = kernel(file, name, flags, T=request.dtype, **constants)
        self._source = "packed" if plan.arrives_packed else "source"
        # All packing kernels are compiled together, so one stands for them.
        self.kernels = [main, self._packing("pack_lines")]
        self._jobs = [
            (list(_scratch(job, request.dtype)), schedule(functools.partial(self._steps, job))) for job in jobs
        ]

    def _launch_all(self, arrays: dict[str, Array | None]) -> None:
        for scratch, steps in self._jobs:
            for name, size, dtype in scratch:
                arrays[name] = cupy.ndarray(size, dtype)
            for launch, arguments in steps:
                launch(*arguments(arrays))
            for name, _, _ in scratch:  # before the next job allocates
                del arrays[name]

    def _steps(self, job: tile_layout.Job) -> Iterator[tuple[Launch, Callable[[Any], Sequence[Array]]]]:
        """Each launch, and what picks its arrays by their names."""
        for launch in tile_schedule.launches(job):
            is_main = launch.kernel == self._tile.kernel
            function = self.kernels[0] if is_main else self._packing(launch.kernel)
            shared_bytes = self._tile.shared_bytes if is_main else 0
            arrays, values = self._last if is_main else ((), ())
            prepared = function.prepared(launch.grid, launch.block, *launch.values, *values, shared_bytes=shared_bytes)
            yield prepared, operator.itemgetter(*launch.arrays, *arrays)

    def _packing(self, name: str) -> Kernel:
        return kernel("conv/tile_pack.cu", name, T=self._dtype, ROUNDS=self._tile.math == tile_shapes.Math.TF32)


class Correlation(_TilePass):
    """The output from the input, or the input gradient from the output gradient."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        super().__init__(request, plan, device, shape)
        problem, transposed = request.problem, request.pass_name == "grad_input"
        covered = planner.product_of(request, plan).covers_target(self._tile.run)
        self._allocate = cupy.ndarray if covered else cupy.zeros
        self._redo_nonfinite: Launch | None = None
        measures = self._bricks and request.measures
        self.moments_shape = (3, problem.filters, problem.batch, self._bricks) if measures else None
        if not self._tile.math.is_strict or plan.arrives_packed:
            return
        self.kernels.append(redo := kernel("conv/tile_nonfinite.cu", "redo_nonfinite", T=request.dtype))
        if plan.algorithm != "gemm" and not problem.window.is_pointwise:
            channels, sources = shape[1], problem.filters if transposed else problem.channels
            sizes = {"batch": problem.batch, "groups": problem.groups, "transposed": transposed}
            sizes |= {"rows": channels // problem.groups, "sources": sources // problem.groups}
            slices = min(ceil_div(4 * device.multiprocessors, channels), ceil_div(math.prod(shape) // channels, BLOCK))
            self._redo_nonfinite = redo.prepared((channels, slices), BLOCK, problem.window, sizes)

    def run(
        self, source: Array, weight: Array, bias: Array | None, moments: Array | None = None, early: Array | None = None
    ) -> Array:
        """If there is a `moments_shape`, it can fill such `moments`. `early` has the units before a seam."""
        result = self._allocate(self._shape, self._dtype)
        arrays = {self._source: source, "weight": weight, "bias": bias, "result": result, "moments": moments}
        self._launch_all(arrays | {"totals": None, "early": early})
        if self._redo_nonfinite:
            self._redo_nonfinite(source, weight, bias, result)
        return result

    def run_for(self, receiver: Receiver, source: Array, weight: Array, bias: Array | None) -> Array:
        """In place of `run`, if it `receives`."""
        result, (addend, term) = cupy.ndarray(self._shape, self._dtype), receiver
        sums = term.sums.allocated(result, len(result) * self._bricks) if term and term.sums else None
        arrays = {
            self._source: source,
            "weight": weight,
            "bias": bias,
            "result": result,
            "moments": sums,
            "totals": None,
        }
        received = None if addend is None else addend[0], *(term.arrays if term else NO_TERM)
        self._launch_all(arrays | dict(zip(_RECEIVER, received, strict=True)))
        return result


class GradWeight(_TilePass):
    """The gradients of the weight and, if wanted, of the bias."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        super().__init__(request, plan, device, shape)
        (phase,) = planner.product_of(request, plan).phases
        all_taps = math.prod(axis.taps for axis in phase) == request.problem.window.taps
        self._allocate, self._wide = cupy.ndarray if all_taps else cupy.zeros, dtypes.accumulator(request.dtype)
        # A packed gradient is rounded to TF32. Where the caller still has the exact one, it sums that instead.
        is_rounded = self._tile.halo and self._tile.math == tile_shapes.Math.TF32 and not self._tile.in_place
        self._sums_bias = plan.arrives_packed or not is_rounded

    def run(
        self, x: Array, grad_output: Array, with_bias: bool, early: Array | None = None
    ) -> tuple[Array, Array | None]:
        dw = self._allocate(self._shape, self._wide)
        db = cupy.ndarray(self._shape[0], self._wide) if with_bias and self._sums_bias else None
        self._launch_all({self._source: x, "gradient": grad_output, "result": dw, "grad_bias": db, "early": early})
        return dw, db


def _scratch(job: tile_layout.Job, dtype: DType) -> Iterator[tuple[str, int, DType]]:
    """The name, size and type of each array that a job needs for itself."""
    (groups, rows), shape, byte = job.part_size, job.piece_shape, np.dtype(np.uint8)
    if job.packs:
        yield "packed", groups * job.units * job.packed(shape).unit_bytes, byte
    if not job.tile.reduces:
        yield "filters", job.filter_bytes, byte
        if job.tile.chains:
            yield "totals", job.totals_bytes // 4, dtypes.FLOAT32
        return
    wide = dtypes.accumulator(dtype)
    yield "partials", job.filter_bytes // wide.itemsize, wide
    if size := groups * job.gradient_bytes(shape, rows):
        yield ("gradient_copy", size, byte) if job.tile.halo else ("gradient_copy", size // dtype.itemsize, dtype)
