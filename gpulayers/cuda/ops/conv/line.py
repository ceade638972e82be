"""Runs the line kernels: narrow layers on tensor cores, straight from channels-first arrays."""

from __future__ import annotations

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....specs.windows import Sizes
from ... import planner
from ...devices import Device
from ...launch import kernel
from ...planner import Plan, Request, line_schedule


class _LinePass:
    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        layout = planner.layout_of(request, plan, device)
        assert layout
        self._layout, self._shape, tile = layout, shape, layout.tile
        main, *self._others = line_schedule.reduction(layout) if tile.reduces else [line_schedule.correlation(layout)]
        self.kernels = [kernel(f"conv/{tile.kernel}.cu", tile.kernel, T=request.dtype, **tile.constants)]
        shared_bytes = line_schedule.shared_bytes(layout, device)
        self._launch = self.kernels[0].prepared(main.grid, main.block, *main.values, shared_bytes=shared_bytes)


class Correlation(_LinePass):
    """The output from the input, or the input gradient from the output gradient. It needs no scratch memory."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        super().__init__(request, plan, device, shape)
        self._allocate = cupy.ndarray if self._layout.geometry.covers_target else cupy.zeros
        batch, bricks = request.problem.batch, self._layout.brick_count
        self.moments_shape = (3, request.problem.filters, batch, bricks // batch) if request.measures else None

    def run(self, source: Array, weight: Array, bias: Array | None, moments: Array | None = None) -> Array:
        """If there is a `moments_shape`, it can fill such `moments`."""
        result = self._allocate(self._shape, source.dtype)
        self._launch(source, weight, bias, result, moments)
        return result


class GradWeight(_LinePass):
    """The gradients of the weight and, if wanted, of the bias."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        super().__init__(request, plan, device, shape)
        (adding,) = self._others
        self.kernels.append(kernel("conv/tile_pack.cu", adding.kernel, T=request.dtype, ROUNDS=False))
        self._add = self.kernels[1].prepared(adding.grid, adding.block, *adding.values)
        self._partial_count = self._layout.sharers * self._layout.split_bytes // 4

    def run(self, x: Array, grad_output: Array, with_bias: bool) -> tuple[Array, Array | None]:
        dw = cupy.ndarray(self._shape, dtypes.FLOAT32)
        db = cupy.ndarray(self._shape[0], dtypes.FLOAT32) if with_bias else None
        partials = cupy.ndarray(self._partial_count, dtypes.FLOAT32)
        self._launch(x, grad_output, partials, db)
        self._add(partials, dw, db)
        return dw, db
