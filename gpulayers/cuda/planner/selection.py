"""Which plans a pass gets: one that is forced, else those that were tuned, else the planner's."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TypeAlias

from ...core.scopes import scoped
from ...specs.windows import round_up
from .. import planner
from ..devices import Device
from . import Plan, Request, summing_order
from .tile_costs import LAUNCH
from .tile_shapes import UNIT_BYTES

# Smaller layers take microseconds in any way, and are not worth compiling halo kernels for.
_LEAST_PACKED_FLOPS = 2**27

Chooser: TypeAlias = Callable[[Request, Device], Plan | None]

chooser: ContextVar[Chooser | None] = ContextVar("gpulayers.chooser", default=None)
# The names of the plans that passed their trial, fastest first, by GPU model and the request's description.
tuned: dict[tuple[str, str], list[str]] = {}
# Counts the changes of `tuned`, so that no choice is remembered beyond one.
revision = 0


def forced(choose: Chooser) -> contextlib.AbstractContextManager[None]:
    """In this block and thread, each pass asks `choose` for one of `planner.candidates`; None leaves the choice."""
    return scoped(chooser, choose)


def adopt(device: Device, rankings: Mapping[str, list[str]]) -> None:
    """For gl.autotune and gl.load_tuning."""
    global revision
    tuned.update({(device.model, description): names for description, names in rankings.items()})
    revision += 1


def forget_tuning() -> None:
    global revision
    tuned.clear()
    revision += 1


def gains_by_packing(request: Request, algorithm: str, device: Device) -> bool:
    """Whether a layer should compute its pending operands as it packs them. The output's pass decides for all."""
    problem, forward = request.problem, dataclasses.replace(request, pass_name="forward")
    fills_units = 2 * problem.channels * request.dtype.itemsize >= problem.groups * UNIT_BYTES
    if algorithm == "unfold" or problem.flops < _LEAST_PACKED_FLOPS or not fills_units:
        return False
    plans, other = planner.packed_plans(forward, device), planner.choose(forward, "auto", device)
    is_cheap = bool(plans) and plans[0].cost < other.cost + 4 * LAUNCH  # the backward pass saves launches too
    return is_cheap and bool(planner.packed_plans(request, device))


def shares_gradient(request: Request, algorithm: str, device: Device) -> bool:
    """Whether both gradients would pack the output gradient, and there is room for one copy that serves both."""
    requests = [dataclasses.replace(request, pass_name=name) for name in ("grad_input", "grad_weight")]
    plans = [planner.choose(each, algorithm, device) for each in requests]
    if not all(plan.tile and plan.tile.halo and not plan.tile.in_place for plan in plans):
        return False
    if not all(gains_by_packing(each, algorithm, device) for each in requests):
        return False

    def scratch_bytes(each: Request, plan: Plan) -> int:
        return max((job.scratch_bytes for job in planner.jobs_of(each, plan, device)), default=0)

    x_bytes, gradient_bytes = (
        batch * round_up(channels * request.dtype.itemsize, request.problem.groups * UNIT_BYTES) * math.prod(spatial)
        for batch, channels, *spatial in (request.problem.input_shape, request.problem.output_shape)
    )
    others = max(scratch_bytes(each, planner.packed_plans(each, device)[0]) for each in requests)
    # The copy is alive beside the input gradient, where memory peaks.
    is_thrifty = gradient_bytes <= 2 * scratch_bytes(requests[0], plans[0])
    return is_thrifty and x_bytes + gradient_bytes + others <= request.workspace_bytes


def plans_for(request: Request, algorithm: str, device: Device) -> Iterator[Plan]:
    """The plan to use, and then those to fall back on if a kernel fails its check."""
    best = planner.choose(request, algorithm, device)
    if best.algorithm != "unfold" and (names := tuned.get((device.model, request.description))):
        if names == ["unfold"]:
            if algorithm == "fused":
                raise ValueError('algorithm="fused" cannot be used: autotune discarded every fused plan that it tried')
            yield Plan("unfold")
        alike = {plan.name: plan for plan in summing_order.alike(request, best, device)}
        if ranked := [alike[name] for name in names if name in alike]:
            yield from ranked
            return  # the planner's choice may be one that autotune discarded
    yield best
    others = (plan for plan in planner.candidates(request, device) if plan != best)
    yield from (plan for plan in others if algorithm == "auto" or plan.algorithm != "unfold")
