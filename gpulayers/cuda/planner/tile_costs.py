"""Estimates of a tile engine's work, in clocks of the whole device. They rank plans and predict no times."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from ...specs.windows import Sizes, ceil_div
from .step_costs import memory_cost, overlapped, stage_cost
from .tile_layout import MOST_PHASES, Job
from .tile_products import Phase

LAUNCH = 5000
# Of one block: starting up until the first stage has arrived.
_START = 600
# Scratch memory as large as a layer's input, weight and output together counts as this share of its cost.
_MEMORY_PRICE = 0.15
# A packed piece, or partial sums, of this size can stay in L2 until they are read, and are not cut further.
_SMALL_BYTES = 24 * 2**20


def split_reduction(job: Job, tiles: int, shape: Sizes) -> tuple[int, float]:
    """The stages in each split of a weight gradient, and its cost. More splits fill waves but add partial sums."""
    stages, options = job.stages(shape), []
    per_stage = job.brick(job.phases[0]).cost if job.tile.halo else _plain_stage_cost(job)
    for waves in range(1, job.most_waves + 1):
        wanted = min(waves * job.slots // tiles, job.most_splits, stages // job.least_split_stages)
        length = ceil_div(stages, max(1, wanted))
        splits = ceil_div(stages, length)
        partials = memory_cost(job.device, 2 * splits * math.prod(job.part_size) * job.row_bytes)
        options.append((_waves_cost(job, splits * tiles, length * per_stage) + partials, length))
    cost, length = min(options)
    return length, cost


def job_cost(job: Job) -> float:
    tile, device, (groups, rows), shape = job.tile, job.device, job.part_size, job.piece_shape
    results = groups * rows * math.prod(shape) * tile.run.phases * tile.itemsize
    # Gathering element by element is slower than the memory.
    packing = job.packs * LAUNCH + memory_cost(device, job.source_bytes * (2.5 if job.fold else 2))
    reading = groups * job.units * job.packed(shape).unit_bytes * (shape[0] if job.lies_packed else 1)
    if tile.reduces:
        multiplying = split_reduction(job, job.tiles(groups, rows), shape)[1]
        piece = 2 * LAUNCH + overlapped(multiplying, memory_cost(device, reading + results))
        return job.part_count * job.piece_count * (packing + piece)
    piece = 0.0
    for phase, members in job.launched.items():
        # Results that lie apart use only some of each memory sector.
        apart = phase[2].target_step // tile.run.phases
        waste = min(apart, tile.unit) if job.product.patch[2] < 8 else 2
        memory = memory_cost(device, reading + len(members) * results * waste)
        piece += LAUNCH + overlapped(_correlating_cost(job, phase, shape), memory)
    filters = ceil_div(len(job.phases), MOST_PHASES) * LAUNCH + memory_cost(device, 2 * job.filter_bytes)
    return job.part_count * (filters + job.piece_count * (packing + piece))


def _correlating_cost(job: Job, phase: Phase, shape: Sizes) -> float:
    if job.tile.halo:
        brick = job.brick(phase)
        per_block = ceil_div(brick.count(shape), job.sharers(phase, shape)) * brick.cost
    else:
        per_block = ceil_div(job.steps(phase), job.tile.steps) * _plain_stage_cost(job)
    return _waves_cost(job, job.blocks(shape, phase), per_block)


def _plain_stage_cost(job: Job) -> float:
    return stage_cost(job.tile, job.device, job.tile.steps, job.tile.stage_bytes)


def thrifty(job: Job, layer_bytes: int) -> Job:
    """The job in smaller pieces and fewer splits, as far as the memory saved is worth the launches and idle places."""
    options = (option for cut in _smaller_pieces(job) for option in _fewer_splits(cut))
    return min(options, key=lambda option: job_cost(option) * (1 + _MEMORY_PRICE * option.scratch_bytes / layer_bytes))


def _smaller_pieces(job: Job) -> Iterator[Job]:
    limit = math.prod(job.piece_shape)
    yield job
    if not job.packs:
        return
    while job.source_bytes + job.totals_bytes > _SMALL_BYTES and limit > job.tile.shape.columns:
        limit = min(limit, math.prod(job.piece_shape)) * 7 // 8
        yield (job := dataclasses.replace(job, position_limit=limit))


def _fewer_splits(job: Job) -> Iterator[Job]:
    """Each has room for only the partial sums that its largest piece writes."""
    if not job.tile.reduces:
        yield job
        return
    shape = job.piece_shape
    while True:
        splits = ceil_div(job.stages(shape), split_reduction(job, job.tiles(*job.part_size), shape)[0])
        yield (job := dataclasses.replace(job, position_limit=math.prod(shape), split_limit=splits))
        if splits == 1 or job.filter_bytes <= _SMALL_BYTES:
            return
        job = dataclasses.replace(job, split_limit=splits * 7 // 8)


def _waves_cost(job: Job, blocks: int, per_block: float) -> float:
    """A wave takes as long when it is partly empty. Other resident blocks work while one starts or ends."""
    tile = job.tile
    stores_once = tile.reduces or not tile.halo  # otherwise that is part of each brick's cost
    ends = (_START + stores_once * tile.sum_registers * tile.warps * 2) / tile.resident
    return ceil_div(blocks, job.slots) * tile.resident * (per_block + ends)
