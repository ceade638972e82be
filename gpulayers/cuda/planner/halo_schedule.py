"""The arguments of kernels/conv/halo_*.cu that say where bricks and their halos lie."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ...specs.windows import Sizes, ceil_div
from . import brick_choice, bricks
from .bricks import Brick
from .structs import carry, cells, dense_steps, divisor, dot, wrapped
from .tile_layout import Box, Job, Packed, Part
from .tile_products import Phase, taps_in
from .tile_shapes import CHAIN_PRODUCTS, CHUNK_BYTES, UNIT_BYTES, Math


def correlation(job: Job, whole: Phase, phases: list[Phase], part: Part, box: Box, extent: Sizes) -> dict[str, Any]:
    """`whole` is the cover of the phases, and `extent` what it has of the box."""
    brick = job.brick(whole)
    offsets = [brick.tap_offsets(map(taps_in, whole, phase)) for phase in phases]
    firsts, rounds = itertools.accumulate(map(len, offsets), initial=0), ceil_div(brick.slots + 1, 32 * job.tile.warps)
    runs = [len(each) // job.tile.run.taps for each in offsets]
    return _common(job, whole, offsets, part, box, extent) | {
        "sharers": divisor(job.sharers(whole, extent)),
        "moment_places": _moment_places(job, whole, part, box),
        "strips": {"starts": brick.strips, "group_step": brick.group_step, "count": len(brick.strips)},
        "chain_stages": CHAIN_PRODUCTS // (brick.inner_taps * job.tile.unit),
        "phase_count": len(phases),
        "phases": [
            {"first_tap": first, "runs": count, "rounds": ceil_div(rounds, count)}
            for count, first in zip(runs, firsts, strict=False)
        ],
    }


def measured_bricks(job: Job) -> int:
    """Of one sample, in a result that the kernel can take sums of: one of a half type, in whole samples. Else 0."""
    if not job.tile.halo or job.tile.math != Math.HALF or job.piece_shape[1:] != job.counts:
        return 0
    return sum(_bricks_each(job)) if all(job.brick(whole).shape[0] == 1 for whole in job.launched) else 0


def _bricks_each(job: Job) -> list[int]:
    """In one sample, for all phases of each launch."""
    launched = job.launched.items()
    return [
        len(phases) * job.brick(whole).count((1, *(axis.positions for axis in whole))) for whole, phases in launched
    ]


def _moment_places(job: Job, whole: Phase, part: Part, box: Box) -> dict[str, int]:
    product, counts, number = job.product, _bricks_each(job), list(job.launched).index(whole)
    row_step, phase_step = product.batch * sum(counts), counts[number] // len(job.launched[whole])
    origin = (part.groups.start * product.rows + part.rows.start) * row_step + box.first[0] * sum(counts)
    places = {"origin": origin + sum(counts[:number]), "phase_step": phase_step, "sample_gap": sum(counts) - phase_step}
    group_step = product.rows * row_step
    return places | {"group_step": group_step, "row_step": row_step, "plane": product.groups * group_step}


def reduction(job: Job, part: Part, box: Box, splits: int) -> dict[str, Any]:
    tile, product, (phase,) = job.tile, job.product, job.phases
    brick = job.brick(phase)
    positions = math.prod(brick.shape)
    steps = ceil_div(positions, tile.unit)
    # Each warp copies 32 slots, 32 entries of the table, and eight chunks of the rows in a round.
    rounds = ceil_div(max(brick.slots + 1, positions + 32, 8 * steps * tile.in_place), 32 * tile.warps)
    volume, *lines = dense_steps(product.target)
    gradient_steps = (product.groups * product.rows * volume, *lines)
    row_bytes = volume * tile.itemsize
    if tile.in_place:
        origin = (part.groups.start * product.rows + part.rows.start) * volume + dot(box.first, gradient_steps)
        layout = {"origin": origin * tile.itemsize, "group_bytes": product.rows * row_bytes, "unit_bytes": 0}
    else:
        rows = product.rows if job.arrives_packed else len(part.rows)
        layout = _packed(
            job, math.prod(box.shape) * UNIT_BYTES, ceil_div(rows, tile.unit), part.groups, part.rows.start
        )
    lattices = [
        {"start": 0, "stride": 1, "width": divisor(side.length), "step": side.spacing, "dilation": 0, "size": size}
        for side, size in zip(brick.sides[1:], box.shape[1:], strict=True)
    ]
    gradient = {"grid": cells(brick.shape[1:]), "slots": positions, "plane_bytes": bricks.plane_bytes(positions)}
    gradient |= {"axes": lattices, "samples": box.shape[0], **layout}
    offsets = brick.tap_offsets(range(axis.taps) for axis in phase)
    return _common(job, phase, [offsets], part, box, box.shape) | {
        "unit_tiles": divisor(ceil_div(job.units, brick.units)),
        "splits": splits,
        "inner_taps": divisor(brick.inner_taps),
        "slot_carry": wrapped(carry(brick.shape[1:], [step * CHUNK_BYTES for step in brick.slot_steps])),
        "halo_at": brick_choice.TABLE_BYTES + brick_choice.gradient_bytes(tile, positions),
        "steps": steps,
        "rounds": rounds,
        "round_steps": ceil_div(steps, rounds),
        "chain_bricks": CHAIN_PRODUCTS // positions if tile.math.cuts else 2**31,
        "tile_units": brick.units,
        "gradient": gradient,
        "gradient_steps": gradient_steps,
        "row_bytes": row_bytes,
    }


def _common(job: Job, phase: Phase, offsets: list[list[int]], part: Part, box: Box, extent: Sizes) -> dict[str, Any]:
    """`offsets` are those of the inner taps of each phase."""
    brick = job.brick(phase)
    taps = {"inner": max(map(len, offsets)), "offsets": [at * CHUNK_BYTES for at in itertools.chain(*offsets)]}
    taps |= {"outer": divisor(math.prod(brick.outer)), "outer_height": divisor(brick.outer[1])}
    tiling = {"grid": cells(brick.grid(extent)[1:]), "count": brick.count(extent), "shape": brick.shape}
    tiling |= {"spacing": [divisor(side.spacing) for side in brick.sides[1:3]], "extent": extent}
    return {"bricks": tiling, "taps": taps, "halo": _halo(job, phase, part, box, job.packed(box.shape), brick)}


def _halo(job: Job, phase: Phase, part: Part, box: Box, packed: Packed, brick: Brick) -> dict[str, Any]:
    along = zip(job.seen(phase), brick.sides[1:], box.first[1:], job.window(box), packed.gathered, strict=True)
    lattices = [
        {"start": 0 if gathered else axis.start + at * axis.stride - start, "stride": axis.stride}
        | {"width": divisor(side.width), "step": side.step, "dilation": axis.dilation, "size": size}
        for (axis, side, at, start, gathered), size in zip(along, packed.pitch, strict=True)
    ]
    return _packed(job, packed.unit_bytes, job.units, part.groups, 0) | {
        "grid": cells([side.slots for side in brick.sides[1:]]),
        "slots": brick.slots,
        "plane_bytes": brick.plane_bytes,
        "axes": lattices,
        "samples": box.shape[0],
    }


def _packed(job: Job, unit_bytes: int, units: int, groups: range, first_channel: int) -> dict[str, Any]:
    """A job's own copy holds only what it wants."""
    units_before = job.arrives_packed * (groups.start * units + first_channel // job.tile.unit)
    return {"origin": units_before * unit_bytes, "group_bytes": units * unit_bytes, "unit_bytes": unit_bytes}
