"""Runs the line kernels: narrow layers on tensor cores, straight from channels-first arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....specs.activations import Function
from ....specs.pending import Term
from ....specs.windows import Sizes
from ... import planner
from ...devices import Device
from ...launch import Kernel, Launch, cached, kernel
from ...planner import Plan, Request, line_layout, line_schedule, tile_schedule
from ..normalization import kind_of, sets_of


class Variant(NamedTuple):
    """A correlation that also normalizes its results with constants, and applies the function to them."""

    request: Request
    plan: Plan
    function: Function | None

    def kernel(self) -> Kernel:
        return _kernel(self.request, self.plan, FOLDS=True, KIND=kind_of(self.function))


class Correlation:
    """The output from the input, or the input gradient from the output gradient. It needs no scratch memory."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        layout = _layout(request, plan, device)
        self.request, self.plan, self.shape = request, plan, shape
        self._step, self._shared_bytes = line_schedule.correlation(layout), line_schedule.shared_bytes(layout, device)
        self.kernels = [_kernel(request, plan, FOLDS=False, KIND=kind_of(None))]
        self._launch = self._prepared(self.kernels[0], 0, None)
        self._allocate = cupy.ndarray if layout.geometry.covers_target else cupy.zeros
        batch, bricks = request.problem.batch, layout.brick_count
        self.moments_shape = (3, request.problem.filters, batch, bricks // batch) if request.measures else None

    def run(self, source: Array, weight: Array, bias: Array | None, moments: Array | None = None) -> Array:
        """If there is a `moments_shape`, it can fill such `moments`."""
        result = self._allocate(self.shape, source.dtype)
        self._launch(source, weight, bias, result, moments, None, None, None, None)
        return result

    def run_folding(self, term: Term, source: Array, weight: Array, bias: Array | None) -> Array:
        """The term's value with the output as its x. Its statistics are those of each channel."""
        result = cupy.ndarray(self.shape, source.dtype)
        self._folding(term.eps, term.function)(source, weight, bias, result, None, *term.arrays[1:])
        return result

    @cached
    def _folding(self, eps: float, function: Function | None) -> Launch:
        return self._prepared(Variant(self.request, self.plan, function).kernel(), eps, function)

    def _prepared(self, main: Kernel, eps: float, function: Function | None) -> Launch:
        sets = sets_of(self.shape[1], (1, self.shape[1]), eps, function)
        return _prepared(main, self._step, sets, shared_bytes=self._shared_bytes)


class GradWeight:
    """The gradients of the weight and, if wanted, of the bias."""

    def __init__(self, request: Request, plan: Plan, device: Device, shape: Sizes) -> None:
        layout = _layout(request, plan, device)
        summing, adding = line_schedule.reduction(layout)
        self.kernels = [
            _kernel(request, plan),
            kernel("conv/tile_pack.cu", adding.kernel, T=request.dtype, ROUNDS=False),
        ]
        self._sum = _prepared(self.kernels[0], summing, shared_bytes=line_schedule.shared_bytes(layout, device))
        self._add = _prepared(self.kernels[1], adding)
        self._shape, self._partial_count = shape, layout.sharers * layout.split_bytes // 4

    def run(self, x: Array, grad_output: Array, with_bias: bool) -> tuple[Array, Array | None]:
        dw = cupy.ndarray(self._shape, dtypes.FLOAT32)
        db = cupy.ndarray(self._shape[0], dtypes.FLOAT32) if with_bias else None
        partials = cupy.ndarray(self._partial_count, dtypes.FLOAT32)
        self._sum(x, grad_output, partials, db)
        self._add(partials, dw, db)
        return dw, db


def _layout(request: Request, plan: Plan, device: Device) -> line_layout.Layout:
    layout = planner.layout_of(request, plan, device)
    assert layout
    return layout


def _kernel(request: Request, plan: Plan, **constants: int) -> Kernel:
    assert plan.line_tile
    name = plan.line_tile.kernel
    return kernel(f"conv/{name}.cu", name, T=request.dtype, **plan.line_tile.constants, **constants)


def _prepared(function: Kernel, step: tile_schedule.Launch, *values: Any, shared_bytes: int = 0) -> Launch:
    return function.prepared(step.grid, step.block, *step.values, *values, shared_bytes=shared_bytes)
