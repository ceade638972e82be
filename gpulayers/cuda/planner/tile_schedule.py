"""Turns a job of the tile engine into launches. The dictionaries are the structs of kernels/conv."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...specs.windows import Sizes, ceil_div, round_up
from ..devices import H100, Device
from . import bricks, halo_schedule
from .structs import carry, cells, dense_steps, divisor, dot, wrapped
from .tile_costs import split_reduction
from .tile_layout import MOST_PHASES, Box, Job, Packed, Part
from .tile_products import Axis, Phase, Product
from .tile_shapes import CHUNK_BYTES, UNIT_BYTES

PACKING_THREADS = 256
_MOST_BLOCKS_Y, _MOST_REPEATS = 65535, 16
_RESIDENT_THREADS = 2048  # of a multiprocessor, in the leanest kernels
_FEW_ITEMS = 128  # of filters, whose channels those threads could take singly
# The blocks whose registers fit a multiprocessor, by the size of an element. Only speed depends on them.
_PACKING_RESIDENT = {
    2: {"pack_lines": 3, "pack_positions": 8, "pack_windows": 4},
    4: {"pack_lines": 6, "pack_positions": 8, "pack_windows": 5},
    8: {"pack_lines": 8, "pack_positions": 8, "pack_windows": 6},
}


class Launch(NamedTuple):
    """A kernel's name, its grid, and its arguments: arrays by their names, then the rest."""

    kernel: str
    grid: tuple[int, ...]
    arrays: tuple[str, ...]
    values: tuple[Any, ...]
    block: tuple[int, ...] = (PACKING_THREADS,)


def launches(job: Job) -> Iterator[Launch]:
    for part in job.parts():
        yield from (_reduce if job.tile.reduces else _correlate)(job, part)


def _correlate(job: Job, part: Part) -> Iterator[Launch]:
    filters = [_filters(job, phase, part) for phase in job.phases]
    origins = list(itertools.accumulate((each["items"] * UNIT_BYTES for each in filters), initial=job.bias_bytes))
    for first in range(0, len(filters), MOST_PHASES):
        some = slice(first, first + MOST_PHASES)
        yield filter_packing(filters[some], origins[some], job.tile.itemsize, job.device)
    for box in job.boxes():
        if job.packs:
            yield _pack_source(job, part, box)
        for whole, phases in job.launched.items():
            if present := {phase: origins[job.phases.index(phase)] for phase in phases if min(_extent(phase, box)) > 0}:
                yield _correlation(job, whole, present, part, box)


def filter_packing(filters: list[dict[str, Any]], origins: list[int], itemsize: int, device: Device) -> Launch:
    """For the `Filters` of some phases, and the bytes at which they start in the packed array."""
    items, unit = max(each["items"] for each in filters), UNIT_BYTES // itemsize
    few = items * len(filters) <= device.multiprocessors * _FEW_ITEMS
    name, threads = ("pack_few_filters", unit * items) if few else ("pack_filters", 2 * items)
    grid = ceil_div(threads, PACKING_THREADS), len(filters)
    return Launch(name, grid, ("weight", "bias", "filters"), ({"firsts": origins, "jobs": filters},))


def _source_name(job: Job) -> str:
    return "source" if job.lies_packed else "packed"


def _extent(phase: Phase, box: Box) -> Sizes:
    """What the phase has of the box."""
    along = zip(phase, box.first[1:], box.shape[1:], strict=True)
    return box.shape[0], *(min(length, axis.positions - at) for axis, at, length in along)


def _correlation(job: Job, whole: Phase, filter_origins: dict[Phase, int], part: Part, box: Box) -> Launch:
    """Of the phases in `filter_origins`, whose cover is `whole`."""
    tile, row_tiles, extent = job.tile, ceil_div(len(part.rows), job.tile.shape.rows), _extent(whole, box)
    if tile.halo:
        correlation = halo_schedule.correlation(job, whole, list(filter_origins), part, box, extent)
        for (phase, origin), fields in zip(filter_origins.items(), correlation["phases"], strict=True):
            grid = _extent(phase, box)[1:]
            target, correlation["target_steps"] = _target(job, phase, part, box, grid)
            fields |= {"filter_origin": origin, "depth": grid[0], "height": grid[1], "target": target}
        along = job.sharers(whole, extent)
    else:
        along = ceil_div(math.prod(extent), tile.shape.columns)
        correlation = _plain_correlation(job, whole, box, extent) | {"position_tiles": divisor(along)}
        correlation |= {"filter_origin": filter_origins[whole], "target": _target(job, whole, part, box, extent[1:])[0]}
    correlation |= {"row_tiles": divisor(row_tiles), "rows": len(part.rows), "units": job.units}
    arrays = (_source_name(job), "filters", "result", "totals", *["moments"] * tile.halo)
    return Launch(tile.kernel, (len(part.groups) * row_tiles * along,), arrays, (correlation,), (32 * tile.warps,))


def can_receive(job: Job) -> bool:
    """Whether its results suit brick_gradients.cuh."""
    if not (halo_schedule.measured_bricks(job) and job.product.covers_target(job.tile.run)):
        return False
    part, box = next(job.parts()), next(job.boxes())
    targets = (_target(job, phase, part, box, _extent(phase, box)[1:])[0] for phase in job.phases)
    return math.prod(job.product.target) < 2**31 and all(each["aligned"] for each in targets)


def skips(job: Job, phase: Phase) -> bool:
    """Whether plain tiles look for taps that read only padding. They seldom lie within a thin border of lines."""
    by_planes = phase[0].taps > 1 and phase[0].start < 0
    by_lines = -phase[1].start * phase[2].positions >= job.tile.shape.columns
    return not job.tile.halo and job.fold < 2 and (by_planes or by_lines)


def _plain_correlation(job: Job, phase: Phase, box: Box, extent: Sizes) -> dict[str, Any]:
    packed, grid = job.packed(box.shape), extent[1:]
    reach = [
        {"start": axis.start + at * axis.stride, "stride": axis.stride, "dilation": axis.dilation, "size": axis.size}
        for axis, at in zip(phase[:2], box.first[1:], strict=False)
    ]
    position_steps, tap_steps = _source_steps(job, phase, packed)
    shifts = (axis.start - whole.start for axis, whole in zip(phase, job.axes, strict=True))
    return {
        "grid": cells(grid),
        "positions": math.prod(extent),
        "taps": job.walked_taps(phase),
        "source_origin": dot(shifts, packed.steps[1:]),
        "source_carry": wrapped(carry(grid, position_steps)),
        "source_tap": tap_steps,
        "source_unit": packed.unit_bytes,
        "skips": skips(job, phase),
        "reach": reach,
    }


def _target(job: Job, phase: Phase, part: Part, box: Box, grid: Sizes) -> tuple[dict[str, Any], Sizes]:
    """A Target, and the steps between its samples, planes, lines and positions."""
    product, phases = job.product, job.tile.run.phases
    volume, *lines = dense_steps(product.target)
    group_step = product.rows // math.prod(product.patch) * volume
    corner = [axis.first_target + at * axis.target_step for axis, at in zip(phase, box.first[1:], strict=True)]
    steps = (product.groups * group_step, *(axis.target_step * line for axis, line in zip(phase, lines, strict=True)))
    origin = box.first[0] * steps[0] + part.groups.start * group_step + dot(corner, lines)
    width = min(grid[2] * phases, product.target[2] - corner[2])
    # An axis of one position carries nothing, whatever its step.
    dense = [
        count == 1 or step == math.prod(grid[axis + 1 :])
        for axis, (count, step) in enumerate(zip(grid, steps[1:], strict=True))
    ]
    flat = all(dense) and not job.tile.halo
    bunch = 4 if job.tile.itemsize == 2 else 2 * phases
    lengths = (math.prod(grid),) if flat else (width, *steps[1:3], *_slot_lengths(job, phase))
    contiguous = (flat or steps[3] == phases) and math.prod(product.patch) == 1
    aligned = contiguous and all(length % bunch == 0 for length in (origin, volume, *lengths))
    target = {
        "origin": origin,
        "group_step": group_step,
        "position_carry": carry(grid, steps),
        "first_row": part.rows.start,
        "row_step": volume,
        "patches": math.prod(product.patch) > 1,
        "row_grid": cells(product.patch),
        "row_carry": carry(product.patch, (volume, *lines)),
        "width": width,
        "aligned": aligned,
        "flat": aligned and flat,
        "sample_positions": divisor(math.prod(grid)),
        "sample_step": steps[0],
    }
    return target, steps


def _slot_lengths(job: Job, phase: Phase) -> Sizes:
    """In results: what must be whole bunches, if a thread's neighbouring columns are to lie in one line."""
    if not job.tile.halo:
        return ()
    brick = job.brick(phase)
    lengths = (brick.shape[3], brick.sides[3].slots * (brick.group_step == bricks.FRAGMENT))
    return tuple(length * job.tile.run.phases for length in lengths)


def _reduce(job: Job, part: Part) -> Iterator[Launch]:
    tile, groups, rows = job.tile, len(part.groups), len(part.rows)
    filters, tiles, sum_bytes = _filters(job, job.phases[0], part), job.tiles(groups, rows), max(tile.itemsize, 4)
    in_place, pitch = job.reads_gradient_in_place(job.piece_shape), job.row_bytes // sum_bytes
    for index, box in enumerate(job.boxes()):
        if job.packs:
            yield _pack_source(job, part, box)
        if copies := not (job.arrives_packed or in_place):
            yield (_pack_gradient if tile.halo else _align_gradient)(job, part, box)
        length = split_reduction(job, tiles, box.shape)[0]
        splits = ceil_div(job.stages(box.shape), length)
        if tile.halo:
            reduction = halo_schedule.reduction(job, part, box, splits)
        else:
            reduction = _plain_reduction(job, part, box, length) | _gradient_rows(job, part, box, in_place)
        reduction |= {"row_tiles": divisor(ceil_div(rows, tile.shape.rows)), "groups": divisor(groups)}
        reduction |= {"rows": rows, "units": job.units, "partial_pitch": pitch}
        arrays = (_source_name(job), "gradient_copy" if copies else "gradient", "partials", "grad_bias")
        yield Launch(tile.kernel, (splits * tiles,), arrays, (reduction,), (32 * tile.warps,))
        partials = {"splits": splits, "all_rows": groups * rows, "pitch": pitch, "accumulate": index > 0}
        yield partial_sum(partials, filters, tile.unit * sum_bytes)


def partial_sum(partials: dict[str, Any], filters: dict[str, Any], item_bytes: int) -> Launch:
    """Teams of threads share the splits, as far as that fills a large device."""
    threads = filters["items"] * item_bytes // CHUNK_BYTES + partials["all_rows"]

    def duration(teams: int) -> float:
        waves = ceil_div(threads * teams, H100.multiprocessors * _RESIDENT_THREADS)
        return waves * (ceil_div(partials["splits"], teams) + 0.5)

    teams = min((1 << power for power in range(8)), key=duration)
    block, summed = (PACKING_THREADS // teams, teams), ("partials", "result", "grad_bias")
    return Launch("sum_partials", (ceil_div(threads, block[0]),), summed, (partials, filters), block)


def _plain_reduction(job: Job, part: Part, box: Box, split_stages: int) -> dict[str, Any]:
    (phase,), packed, grid = job.phases, job.packed(box.shape), box.shape[1:]
    taps, (position_steps, tap_steps) = job.walked_taps(phase), _source_steps(job, phase, packed)
    return {
        "strip_tiles": divisor(job.tiles(1, 1)),
        "grid": cells(grid),
        "positions": math.prod(box.shape),
        "split_positions": split_stages * job.tile.steps * job.tile.unit,
        "strips": job.steps(phase),
        "taps": cells(taps),
        "source_carry": wrapped(carry(grid, position_steps)),
        "strip_carry": wrapped(carry(taps, (packed.unit_bytes, *tap_steps))),
        "sample_positions": divisor(math.prod(grid)),
    }


def _gradient_rows(job: Job, part: Part, box: Box, in_place: bool) -> dict[str, int]:
    """Where the box's rows lie in the output gradient, or in their aligned copy."""
    product, (volume, *lines) = job.product, dense_steps(job.product.target)
    pitch, sample_step = round_up(math.prod(box.shape), job.tile.unit), product.groups * product.rows * volume
    origin = (part.groups.start * product.rows + part.rows.start) * volume + dot(box.first, (sample_step, *lines))
    steps = (origin, sample_step - math.prod(box.shape[1:]), volume, product.rows * volume)
    names = ("gradient_origin", "gradient_carry", "gradient_row", "gradient_group")
    return dict(zip(names, steps if in_place else (0, 0, pitch, len(part.rows) * pitch), strict=True))


def _align_gradient(job: Job, part: Part, box: Box) -> Launch:
    origin, between, row_step, group_step = _gradient_rows(job, part, box, True).values()
    positions, all_rows = math.prod(box.shape), len(part.groups) * len(part.rows)
    pitch, sample = round_up(positions, job.tile.unit), math.prod(box.shape[1:])
    copy = {"sample_positions": divisor(sample), "positions": positions, "pitch": pitch}
    copy |= {"rows": divisor(len(part.rows)), "all_rows": all_rows, "origin": origin}
    copy |= {"sample_step": between + sample, "group_step": group_step, "row_step": row_step}
    blocks = (ceil_div(pitch, PACKING_THREADS), min(ceil_div(all_rows, 16), _MOST_BLOCKS_Y))
    return Launch("align_rows", blocks, ("gradient", "gradient_copy"), (copy,))


def _pack_gradient(job: Job, part: Part, box: Box) -> Launch:
    axes = tuple(Axis(size, size, 1, 1, 1, 0, 0) for size in job.product.target)
    source = _Source(("gradient", "gradient_copy"), axes, job.product.rows, part.rows, (1, 1, 1))
    return _pack(job, source, part, box, Packed.unpadded(axes, box.shape, 0), box.first[1:])


def _pack_source(job: Job, part: Part, box: Box) -> Launch:
    channels = job.product.channels
    source = _Source(("source", "packed"), job.axes, channels, range(channels), job.folded_taps(job.phases[0]))
    return _pack(job, source, part, box, job.packed(box.shape), job.window(box))


class _Source(NamedTuple):
    arrays: tuple[str, str]
    axes: Phase
    channels: int  # of one group
    wanted: range  # of those
    folded: Sizes


def _pack(job: Job, source: _Source, part: Part, box: Box, packed: Packed, start: Sizes) -> Launch:
    axes, folded, groups = source.axes, source.folded, job.product.groups
    chunk, size = CHUNK_BYTES // job.tile.itemsize, [axis.size for axis in axes]
    step = [axis.stride if gathers else 1 for axis, gathers in zip(axes, packed.gathered, strict=True)]
    group_step, channels = source.channels * math.prod(size), len(source.wanted) * math.prod(folded)
    units, folds = len(part.groups) * ceil_div(channels, job.tile.unit), math.prod(folded) > 1
    by_lines = not folds and step[2] == 1 and size[2] % chunk == 0
    width = ceil_div(packed.pitch[2] + start[2] % chunk, chunk) if by_lines else packed.pitch[2]
    lines, rest = divmod(packed.positions, packed.pitch[2])
    count = lines * width + (ceil_div(rest + start[2] % chunk, chunk) if by_lines and rest else rest)
    packing = {
        "grid": cells((*packed.pitch[:2], width)),
        "cells": count,
        "samples": box.shape[0],
        "start": start,
        "step": step,
        "dilation": [axis.dilation for axis in axes],
        "size": size,
        "folded": cells(folded),
        "channels": channels,
        "units": divisor(units // len(part.groups)),
        "all_units": units,
        "unit_bytes": packed.unit_bytes,
        "pitch": packed.pitch[2],
        "origin": (box.first[0] * groups + part.groups.start) * group_step + source.wanted.start * math.prod(size),
        "sample_step": groups * group_step,
        "group_step": group_step,
        "channel_step": math.prod(size),
        "whole_chunks": axes[2].dilation == 1 and all(n % chunk == 0 for n in (folded[2], step[2], start[2], size[2])),
    }
    name = "pack_windows" if folds else "pack_lines" if by_lines else "pack_positions"
    slots = job.device.multiprocessors * _PACKING_RESIDENT[job.tile.itemsize][name]
    blocks = ceil_div(2 * count, PACKING_THREADS)
    # A thread repeats its work for several positions if taps are folded, and otherwise for several units.
    grid = (_sharers(blocks, units, slots), units) if folds else (blocks, _sharers(units, blocks, slots))
    return Launch(name, (grid[0], min(grid[1], _MOST_BLOCKS_Y)), source.arrays, (packing,))


def _sharers(turns: int, across: int, slots: int) -> int:
    """How many blocks share the turns, in each of `across` lines of a grid, so that the last wave ends soonest."""

    def duration(repeats: int) -> int:
        waves = ceil_div(across * ceil_div(turns, repeats), slots)
        return waves * (4 * repeats + 1)  # most of the work for a thread's first addresses is hidden

    return ceil_div(turns, min(range(_MOST_REPEATS, 0, -1), key=duration))


def _filters(job: Job, phase: Phase, part: Part) -> dict[str, Any]:
    return filters_of(job.product, phase, part, job.folded_taps(phase), job.tile.unit, job.tile.run.axes)


def filters_of(
    product: Product, phase: Phase, part: Part, folded: Sizes, unit: int, order: Sizes = (0, 1, 2)
) -> dict[str, Any]:
    """A Filters. The `folded` taps count as channels, and the others are numbered along the axes in `order`."""
    taps = tuple(axis.taps // count for axis, count in zip(phase, folded, strict=True))
    channels = product.channels * math.prod(folded)
    volume, *lines = dense_steps(product.kernel)
    tap_steps = [axis.tap_step * line for axis, line in zip(phase, lines, strict=True)]
    group_step = product.rows * product.channels * volume
    corner = dot((axis.first_tap for axis in phase), lines)
    taps, ordered_steps = (tuple(along[axis] for axis in order) for along in (taps, tap_steps))
    return {
        "items": len(part.groups) * len(part.rows) * ceil_div(channels, unit) * math.prod(taps),
        "rows": divisor(len(part.rows)),
        "units": divisor(ceil_div(channels, unit)),
        "all_taps": divisor(math.prod(taps)),
        "taps": cells(taps),
        "folded": cells(folded),
        "channels": channels,
        "origin": part.groups.start * group_step + part.rows.start * product.row_step + corner,
        "group_step": group_step,
        "row_step": product.row_step,
        "tap_carry": carry(taps, (0, *ordered_steps)),
        "channel_carry": carry(folded, (product.channel_step, *tap_steps)),
        "folds": math.prod(folded) > 1,
        "channel_step": product.channel_step,
        "bias_origin": part.groups.start * product.rows + part.rows.start,
        "bias_group_step": product.rows,
    }


def _source_steps(job: Job, phase: Phase, packed: Packed) -> tuple[list[int], list[int]]:
    """Bytes in the packed source between samples and positions, and between taps."""
    axes = list(zip(phase, packed.gathered, packed.steps[1:], job.walked_taps(phase), strict=True))
    positions = [step * (1 if gathered else axis.stride) for axis, gathered, step, _ in axes]
    return [packed.steps[0], *positions], [step * axis.dilation * (taps > 1) for axis, _, step, taps in axes]
