"""Searches for the layouts with which a line kernel costs least."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from ...specs.windows import Sizes, ceil_div, round_up
from ..devices import Device
from . import bricks, line_costs, line_shapes
from .line_layout import Layout, Warps, filter_bytes
from .line_shapes import ITEMSIZE, STEP, Geometry, LineTile, steps_of, taps_of
from .tile_shapes import CHAIN_PRODUCTS, shared_room

# Wider layers keep the tensor cores busier with packed operands.
_MOST_ROWS, _MOST_CHANNELS = 256, 256
# Of the ways to arrange a weight gradient's warps, so many are worth a search for their bricks.
_SEARCHED = 6


@functools.lru_cache(maxsize=256)
def layouts(geometry: Geometry, workspace_bytes: int, device: Device) -> dict[LineTile, Layout]:
    """The cheapest for each tile that is worth weighing."""
    if geometry.product.rows > _MOST_ROWS or geometry.product.channels > _MOST_CHANNELS:
        return {}
    return _cheapest(geometry, list(geometry.tiles()), workspace_bytes, device)


def of_tile(geometry: Geometry, tile: LineTile, workspace_bytes: int, device: Device) -> Layout | None:
    found = layouts(geometry, workspace_bytes, device)
    return found.get(tile) or _cheapest(geometry, [tile], workspace_bytes, device).get(tile)


def _cheapest(
    geometry: Geometry, tiles: list[LineTile], workspace_bytes: int, device: Device
) -> dict[LineTile, Layout]:
    found: dict[LineTile, Layout] = {}
    drafts = _reducing if geometry.pass_name == "grad_weight" else _correlating
    for draft, work in drafts(geometry, tiles, device):
        layout = line_costs.shared_out(draft, line_costs.brick_clocks(work, draft, device), workspace_bytes, device)
        if layout and (layout.tile not in found or layout.cost < found[layout.tile].cost):
            found[layout.tile] = layout
    return found


def _correlating(geometry: Geometry, tiles: list[LineTile], device: Device) -> Iterator[tuple[Layout, line_costs.Work]]:
    rows, channels = geometry.product.rows, geometry.product.channels
    for tile in tiles:
        for across in (count for count in (1, 2, 3, 4) if (count - 1) * tile.filters < rows):
            is_wasteful = round_up(rows, across * tile.filters) > 1.25 * round_up(rows, 8)
            if is_wasteful and len(tiles) > 1:
                continue
            for shape in _shapes(geometry, tile, tuple(8 * (most // across) for most in (1, 2, 4, 8))):
                warps = Warps(across, ceil_div(math.prod(shape), 8))
                sheets = [line_shapes.source_sheets(geometry, phase, tile, shape) for phase in geometry.phases]
                channel_bytes = max(each.pitch[0] for each in sheets)
                for resident in {tile.resident_warps // warps.total, max(1, 4 // warps.total)}:
                    room = shared_room(device, resident) - warps.total * tile.staging_bytes - tile.span * ITEMSIZE - 128
                    for stage, steps in _stages(geometry):
                        if steps * (filter_bytes(tile, warps) + 4 * STEP) + 2 * stage * channel_bytes <= room:
                            layout = Layout(geometry, tile, warps, resident, shape, stage, stage * channel_bytes)
                            yield layout, line_costs.correlating_work(layout, sheets, steps, ceil_div(channels, stage))
                            break


@functools.lru_cache(maxsize=256)
def _stages(geometry: Geometry) -> list[tuple[int, int]]:
    """The channels that a stage may have, with the steps of all phases; the best first. No sum exceeds a chain."""
    channels, phases = geometry.product.channels, geometry.phases
    most_steps = CHAIN_PRODUCTS // (STEP * geometry.problem.window.kernel[2])
    options = []
    for stage in range(1, channels + 1):
        steps = [steps_of(phase, channels, stage) for phase in phases]
        if max(steps) <= most_steps:
            options.append((2 * sum(steps) + len(phases) * ceil_div(channels, stage), stage, sum(steps)))
    kept: list[tuple[int, int]] = []
    for _, stage, total in sorted(options):
        if all(stage < other or total < others for other, others in kept):  # else a better one would fit too
            kept.append((stage, total))
    return kept


def _reducing(geometry: Geometry, tiles: list[LineTile], device: Device) -> Iterator[tuple[Layout, line_costs.Work]]:
    drafts = [draft for tile in tiles for draft in _arrangements(geometry, tile)]

    def clocks_for_a_position(draft: Layout) -> float:
        clocks = line_costs.brick_clocks(line_costs.reducing_work(draft), draft, device)
        return clocks * draft.tiles / (math.prod(draft.shape) * draft.tile.stretch)

    fitting = filter(None, (_with_bricks(draft, device) for draft in sorted(drafts, key=clocks_for_a_position)))
    for layout in itertools.chain(*itertools.islice(fitting, _SEARCHED)):
        yield layout, line_costs.reducing_work(layout)


def _with_bricks(draft: Layout, device: Device) -> list[Layout]:
    """Each that fits a weight gradient's buffers."""
    geometry, tile, warps, found = draft.geometry, draft.tile, draft.warps, []
    room = (shared_room(device, draft.resident) - tile.span * ITEMSIZE - 128) // 2
    # Warps with other steps hand over their sums in a buffer.
    handed = (warps.total - warps.total // warps.positions) * (tile.sums + tile.filters // 2) * 128
    for shape in _shapes(geometry, tile, (8, 16, 32, 64, 128)) if handed <= room else ():
        source = draft.channels * line_shapes.source_sheets(geometry, geometry.phases[0], tile, shape).pitch[0]
        gradient = warps.filters * tile.filters * line_shapes.gradient_sheets(geometry, tile, shape).pitch[0]
        if source + gradient <= room:
            found.append(dataclasses.replace(draft, shape=shape, buffer_bytes=max(source + gradient, handed)))
    return found


def _arrangements(geometry: Geometry, tile: LineTile) -> Iterator[Layout]:
    """Of a weight gradient's warps, each with a middling brick."""
    rows, channels, taps = geometry.product.rows, geometry.product.channels, taps_of(geometry.phases[0])
    shape = min(geometry.positions[0], 2), min(geometry.positions[1], 4), 4
    for across in range(1, min(ceil_div(rows, tile.filters), tile.resident_warps) + 1):
        for down in range(1, min(ceil_div(channels * taps, tile.line_tiles * STEP), tile.resident_warps // across) + 1):
            if taken := down * tile.line_tiles * STEP // taps:
                evenly = ceil_div(channels, ceil_div(channels, taken))
                for along in {most // (across * down) for most in (4, 8, tile.resident_warps)} - {0}:
                    warps = Warps(across, along, down)
                    yield Layout(geometry, tile, warps, tile.resident_warps // warps.total, shape, evenly, 0)
                yield Layout(geometry, tile, Warps(across, 1, down), 1, shape, evenly, 0)  # it has the most room


def _shapes(geometry: Geometry, tile: LineTile, limits: Sizes) -> list[Sizes]:
    """Of bricks that nearly reach one of the `limits` in stretches."""
    counts = tuple(map(ceil_div, geometry.positions, (*geometry.spacing, tile.stretch)))
    found = (shape for most in limits if most for shape in bricks.fullest(bricks.even_shapes(counts, (1, 1, 1), most)))
    return [shape for shape in dict.fromkeys(found) if shape[2] >= min(counts[2], 2)]
