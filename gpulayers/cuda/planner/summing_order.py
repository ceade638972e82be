"""Which plans add the same numbers in the same order, and so give the same bits. Tuning chooses only among those."""

from __future__ import annotations

from collections.abc import Iterator

from .. import planner
from ..devices import Device
from . import Plan, Request, halo_schedule, tile_schedule
from .tile_costs import split_reduction
from .tile_layout import Job
from .tile_shapes import Math


def alike(request: Request, plan: Plan, device: Device) -> Iterator[Plan]:
    """The candidates that give the bits of `plan`, the most promising first."""
    order = _order(request, plan, device)
    for other in planner.candidates(request, device):
        if _kind(other) == _kind(plan) and _order(request, other, device) == order:
            yield other


def _kind(plan: Plan) -> object:
    """Nothing promises that wgmma rounds as mma.sync does. A sliding run takes the taps in another order."""
    tile = plan.tile
    return (
        plan.algorithm,
        plan.fold,
        plan.line_tile or (tile and (tile.math, tile.warpgroups, tile.run.phases, tile.run.slides)),
    )


def _order(request: Request, plan: Plan, device: Device) -> list[object]:
    jobs = planner.jobs_of(request, plan, device) if plan.tile else []
    order = [(_of_reduction if job.tile.reduces else _of_correlation)(job) for job in jobs]
    measures = request.measures and jobs and halo_schedule.measured_bricks(jobs[0])
    if measures or (request.takes_sums and len(jobs) == 1 and tile_schedule.can_receive(jobs[0])):  # brick by brick
        bricks, shape = map(jobs[0].brick, jobs[0].launched), jobs[0].tile.shape
        order.append(([(each.sides, each.strips, each.group_step) for each in bricks], shape.columns, shape.warps_n))
    return order


def _of_correlation(job: Job) -> object:
    """All tiles take units and taps in one order. They differ in what they skip, and where they end partial sums."""
    tile = job.tile
    skipped = any(tile_schedule.skips(job, phase) for phase in job.phases) and (tile.shape.columns, job.piece_shape)
    stages = [job.brick(phase).inner_taps for phase in job.phases] if tile.halo else tile.steps
    return skipped, tile.chains and stages, tile.math == Math.SPLIT and (tile.halo, tile.steps, tile.run.taps)


def _of_reduction(job: Job) -> object:
    """What counts is which positions each split takes, and how it groups them."""
    brick = job.brick(job.phases[0]) if job.tile.halo else None
    stage = [(side.length, side.spacing) for side in brick.sides] if brick else job.tile.steps
    shapes = sorted({box.shape for box in job.boxes()})
    tiles = sorted({job.tiles(len(part.groups), len(part.rows)) for part in job.parts()})
    return stage, job.part_size, shapes, [split_reduction(job, count, shape)[0] for count in tiles for shape in shapes]
