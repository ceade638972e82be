"""Chooses the brick that fits a halo tile's buffers and costs least."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from ...specs.windows import ceil_div, round_up
from ..devices import Device
from . import bricks
from .bricks import FRAGMENT, GROUP, Brick, Geometry, plane_bytes
from .step_costs import stage_cost
from .tile_products import Phase
from .tile_shapes import CHAIN_PRODUCTS, CHUNK_BYTES, UNIT_BYTES, Tile, planes_bytes

# As in the kernels, which note a slot's distance from the corner in 16 bits.
_MOST_INNER_TAPS, _MOST_REACH, TABLE_BYTES = 64, 2**16, 4096


@functools.lru_cache(maxsize=4096)
def best(tile: Tile, axes: Phase, batch: int, channels: int, device: Device) -> Brick | None:
    """The one with which all positions cost least, if any fits. `axes` are as the source has them."""
    extent, found = (batch, *(axis.positions for axis in axes)), list[tuple[float, Brick, float, int]]()
    for outer in range(3):
        inner = math.prod(axis.taps for axis in axes[outer:])
        if (outer and axes[outer - 1].taps == 1) or inner > _MOST_INNER_TAPS or inner % tile.run.taps:
            continue
        geometry = Geometry(axes, batch, outer, tile.run)
        for brick, cost, units in (_reducing if tile.reduces else _correlating)(tile, geometry, channels, device):
            blocks = ceil_div(channels, units * tile.unit) * math.prod(brick.outer) if tile.reduces else 1
            found.append((brick.count(extent) * blocks * cost, brick, cost, units))
    if not found:
        return None
    _, brick, cost, units = min(found, key=lambda option: option[0])
    return dataclasses.replace(brick, cost=cost, units=units)


def gradient_bytes(tile: Tile, positions: int) -> int:
    """In a stage of halo_grad_weight.cu."""
    if tile.in_place:
        return round_up(2 * ceil_div(positions, tile.unit) * (tile.shape.rows + 1) * CHUNK_BYTES, 128)
    return 2 * tile.shape.rows // tile.unit * plane_bytes(positions)


def _correlating(tile: Tile, geometry: Geometry, channels: int, device: Device) -> Iterator[tuple[Brick, float, int]]:
    """Each brick that fits, its cost, and the units in a stage."""
    rows, units = tile.shape.rows, ceil_div(channels, tile.unit)
    for brick in bricks.in_columns(geometry, tile.shape.columns):
        stages, filter_bytes = units * math.prod(brick.outer), brick.inner_taps * planes_bytes(rows)
        if _fits(tile, brick, filter_bytes + 2 * brick.plane_bytes):
            stored = rows * math.prod(brick.shape[:3]) * _in_sectors(brick.shape[3] * tile.run.phases * tile.itemsize)
            copied = brick.slots * UNIT_BYTES + filter_bytes * (stages > 2)
            cost = stage_cost(tile, device, brick.inner_taps, copied, stored / stages)
            yield brick, stages * cost, 1


def _reducing(tile: Tile, geometry: Geometry, channels: int, device: Device) -> Iterator[tuple[Brick, float, int]]:
    (rows, columns, _, _), inner = tile.shape, math.prod(axis.taps for axis in geometry.axes[geometry.outer :])
    taken = min(columns // FRAGMENT // inner, ceil_div(channels, FRAGMENT)) * FRAGMENT // tile.unit
    multiples = (1, 1, 1, CHUNK_BYTES // tile.itemsize if tile.in_place else 1)
    most_positions, fitting = min(TABLE_BYTES // 4, tile.buffer_bytes // (rows * tile.itemsize)), {}
    for shape in geometry.shapes(multiples, most_positions, GROUP) if taken else ():
        brick, stage_bytes = bricks.shaped(geometry, shape), TABLE_BYTES + gradient_bytes(tile, math.prod(shape))
        if _fits(tile, brick, stage_bytes + 2 * taken * plane_bytes(brick.slots)):
            fitting[shape] = brick
    units = min(taken, ceil_div(channels, tile.unit))
    for shape in bricks.fullest(fitting):
        brick, positions, line_bytes = fitting[shape], math.prod(shape), shape[3] * tile.itemsize
        line_bytes = _in_sectors(line_bytes) if tile.in_place else line_bytes
        copied = rows * math.prod(shape[:3]) * line_bytes + units * brick.slots * UNIT_BYTES
        chained = 8 * rows * columns * positions / CHAIN_PRODUCTS
        cost = stage_cost(tile, device, ceil_div(positions, tile.unit), copied, chained)
        yield brick, cost * (1.1 if shape[3] % GROUP else 1), taken  # a group that spans two lines meets in the banks


def _fits(tile: Tile, brick: Brick, stage_bytes: int) -> bool:
    """Each buffer also holds half of the notes on the slots."""
    return stage_bytes + 4 * (brick.slots + 32) <= tile.buffer_bytes and brick.reach < _MOST_REACH


def _in_sectors(size: int) -> int:
    return round_up(size, UNIT_BYTES)
