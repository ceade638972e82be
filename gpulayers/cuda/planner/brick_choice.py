"""Chooses the brick that fits a halo tile's buffers and costs least."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from ...specs.windows import Sizes, ceil_div, round_up
from ..devices import Device
from . import bricks
from .bricks import FRAGMENT, GROUP, STRIP, Brick, Geometry, plane_bytes
from .step_costs import stage_cost
from .tile_products import Phase
from .tile_shapes import CHAIN_PRODUCTS, CHUNK_BYTES, SLIDING_STEPS, UNIT_BYTES, Tile, planes_bytes

# As in the kernels, which note a slot's distance from the corner in 16 bits.
_MOST_INNER_TAPS, _MOST_REACH, TABLE_BYTES = 64, 2**16, 4096


@functools.lru_cache(maxsize=4096)
def best(
    tile: Tile, axes: Phase, batch: int, channels: int, device: Device, row_tiles: int = 1, phase_taps: Sizes = ()
) -> Brick | None:
    """The one with which all positions cost least, if any fits. `axes` are as the source has them.

    With `phase_taps`, a block takes several phases that have so many taps each, and `axes` are their cover.
    """
    extent, found = (batch, *(axis.positions for axis in axes)), list[tuple[tuple[float, ...], Brick, float, int]]()
    for outer in range(1 if phase_taps else 2 if tile.run.slides else 3):
        taps = phase_taps or (math.prod(axis.taps for axis in axes[outer:]),)
        if (outer and axes[outer - 1].taps == 1) or sum(taps) > _MOST_INNER_TAPS or taps[0] % tile.run.taps:
            continue
        geometry = Geometry(axes, batch, outer, tile.run)
        for brick, cost, units in (_reducing if tile.reduces else _correlating)(tile, geometry, channels, device, taps):
            if tile.reduces:
                turns = brick.count(extent) * ceil_div(channels, units * tile.unit) * math.prod(brick.outer)
            else:
                turns = ceil_div(brick.count(extent) * row_tiles, device.multiprocessors * tile.resident)
            # Among equals, long lines keep a brick's memory together.
            found.append(((turns * cost, -brick.shape[3], -brick.shape[2]), brick, cost, units))
    if not found:
        return None
    _, brick, cost, units = min(found, key=lambda option: option[0])
    return dataclasses.replace(brick, cost=cost, units=units)


def gradient_bytes(tile: Tile, positions: int) -> int:
    """In a stage of halo_grad_weight.cu."""
    if tile.in_place:
        return round_up(2 * ceil_div(positions, tile.unit) * (tile.shape.rows + 1) * CHUNK_BYTES, 128)
    return 2 * tile.shape.rows // tile.unit * plane_bytes(positions)


def _correlating(
    tile: Tile, geometry: Geometry, channels: int, device: Device, taps: Sizes
) -> Iterator[tuple[Brick, float, int]]:
    """Each brick that fits, its cost, and the units in a stage. `taps` are the inner ones of each phase."""
    (rows, columns, _, _), units = tile.shape, ceil_div(channels, tile.unit)
    for brick in bricks.in_columns(geometry, columns):
        if _fits(tile, brick, max(taps) * planes_bytes(rows) + 2 * brick.plane_bytes):
            stages, mean_taps = units * math.prod(brick.outer), sum(taps) / len(taps)
            stored = rows * math.prod(brick.shape[:3]) * _in_sectors(brick.shape[3] * tile.run.phases * tile.itemsize)
            copied = brick.slots * UNIT_BYTES + mean_taps * planes_bytes(rows) * (stages * len(taps) > 2)
            skips_strip = tile.warpgroups and not tile.run.slides and len(brick.strips) * STRIP < columns
            steps = mean_taps * (1 - skips_strip * STRIP / columns)
            cost = stage_cost(tile, device, steps, copied, stored / stages - _padding_bytes(geometry, brick))
            yield brick, len(taps) * stages * cost, 1


def _reducing(
    tile: Tile, geometry: Geometry, channels: int, device: Device, taps: Sizes
) -> Iterator[tuple[Brick, float, int]]:
    (rows, columns, _, _), (inner,) = tile.shape, taps
    taken = min(columns // FRAGMENT // inner, ceil_div(channels, FRAGMENT)) * FRAGMENT // tile.unit
    multiples = (1, 1, 1, CHUNK_BYTES // tile.itemsize if tile.in_place else 1)
    multiples = (1, 1, SLIDING_STEPS, tile.unit) if tile.run.slides else multiples
    most_positions, fitting = (
        min(TABLE_BYTES // 4, tile.buffer_bytes // (rows * tile.itemsize)),
        dict[Sizes, list[Brick]](),
    )
    for shape in geometry.shapes(multiples, most_positions, GROUP) if taken else ():
        if tile.run.slides and shape[3] > tile.unit:  # a step is a whole line
            continue
        stage_bytes = TABLE_BYTES + gradient_bytes(tile, math.prod(shape))
        # A group that spans two lines meets in the banks, unless whole groups of slots lie between them.
        for gap in (1, GROUP) if shape[3] % GROUP else (1,):
            brick = bricks.shaped(geometry, shape, gap)
            if _fits(tile, brick, stage_bytes + 2 * taken * plane_bytes(brick.slots)):
                fitting.setdefault(shape, []).append(brick)
    units = min(taken, ceil_div(channels, tile.unit))
    for brick in (brick for shape in bricks.fullest(fitting) for brick in fitting[shape]):
        (*others, width), positions = brick.shape, math.prod(brick.shape)
        line_bytes = _in_sectors(width * tile.itemsize) if tile.in_place else width * tile.itemsize
        copied = rows * math.prod(others) * line_bytes + units * brick.slots * UNIT_BYTES
        chained = 8 * rows * columns * positions / CHAIN_PRODUCTS
        steps = ceil_div(positions, tile.unit)
        cost = stage_cost(tile, device, steps, copied, chained - units * _padding_bytes(geometry, brick))
        # Of the groups, the share that span lines, or else planes.
        stretch = width if (brick.sides[3].slots - width) % GROUP else width * others[2]
        spanning = min(1, (GROUP - math.gcd(stretch, GROUP)) / stretch)
        yield brick, cost * (1 + 0.3 * spanning), taken


def _fits(tile: Tile, brick: Brick, stage_bytes: int) -> bool:
    """A buffer also holds half of the notes on the slots' distances, and in a correlation those on their positions."""
    return (
        stage_bytes + (4 if tile.reduces else 8) * (brick.slots + 32) <= tile.buffer_bytes and brick.reach < _MOST_REACH
    )


def _padding_bytes(geometry: Geometry, brick: Brick) -> float:
    """About how much of a unit of the halo is zeros, which do not come from L2."""
    share = 1.0
    for axis, side in zip(geometry.axes, brick.sides[1:], strict=True):
        count = side.covering(axis.positions)
        overlaps = max(0, count - side.spacing) * max(0, side.slots - side.length * axis.stride)
        share *= min(1, (axis.size + overlaps) / (count * side.slots))
    return (1 - share) * brick.slots * UNIT_BYTES


def _in_sectors(size: int) -> int:
    return round_up(size, UNIT_BYTES)
