"""Chooses how a line kernel's blocks divide a pass: their warps, their bricks, and what shared memory holds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...specs.windows import Sizes, ceil_div, round_up
from ..devices import Device
from . import bricks, line_shapes
from .line_shapes import ITEMSIZE, STEP, Geometry, LineTile, Sheets, steps_of, taps_of
from .step_costs import memory_cost, overlapped
from .tile_costs import LAUNCH
from .tile_shapes import CHAIN_PRODUCTS, UNIT_BYTES, shared_room

# Of one block, in clocks: laying out its filters or storing its sums, and waiting at a stage's barrier.
_ENDS, _BARRIER = 3000, 200
# Wider layers keep the tensor cores busier with packed operands.
_MOST_ROWS, _MOST_CHANNELS = 256, 256
_MOST_WAVES = 4
# Of the ways to arrange a weight gradient's warps, so many are worth a search for their bricks.
_SEARCHED = 6


class Warps(NamedTuple):
    """How many warps of a block divide each dimension."""

    filters: int
    positions: int
    lines: int = 1

    @property
    def total(self) -> int:
        return math.prod(self)


@dataclasses.dataclass(frozen=True)
class Layout:
    geometry: Geometry
    tile: LineTile
    warps: Warps
    resident: int  # blocks on a multiprocessor
    shape: Sizes  # of a brick: planes, lines and stretches
    channels: int  # of a stage, or of a block of a weight gradient
    buffer_bytes: int
    sharers: int = 1  # blocks that take the bricks in turn
    cost: float = 0

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.geometry.product.rows, self.warps.filters * self.tile.filters)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.geometry.product.channels, self.channels) if self.tile.reduces else 1

    @property
    def tiles(self) -> int:
        """Blocks that read the same bricks."""
        return self.geometry.product.groups * self.row_tiles * self.channel_tiles

    @property
    def brick_count(self) -> int:
        return self.geometry.product.batch * math.prod(self.geometry.brick_grid(self.shape, self.tile))

    @property
    def partial_pitch(self) -> int:
        """A row of partial sums ends with its share of the bias gradient, in a sector of its own."""
        lines = self.geometry.product.channels * taps_of(self.geometry.phases[0])
        return round_up(lines, STEP) * self.tile.taps + 8

    @property
    def split_bytes(self) -> int:
        """Of one sharer's partial sums."""
        return self.tile.reduces * self.geometry.problem.filters * self.partial_pitch * 4


class _Work(NamedTuple):
    """What a block does for one brick."""

    products: float
    wavefronts: float  # of shared memory
    instructions: float
    cache_bytes: float
    stages: int = 1


@functools.lru_cache(maxsize=256)
def layouts(geometry: Geometry, workspace_bytes: int, device: Device) -> dict[LineTile, Layout]:
    """The cheapest for each tile that is worth weighing."""
    if geometry.product.rows > _MOST_ROWS or geometry.product.channels > _MOST_CHANNELS:
        return {}
    return _cheapest(geometry, list(geometry.tiles()), workspace_bytes, device)


def of_tile(geometry: Geometry, tile: LineTile, workspace_bytes: int, device: Device) -> Layout | None:
    found = layouts(geometry, workspace_bytes, device)
    return found.get(tile) or _cheapest(geometry, [tile], workspace_bytes, device).get(tile)


def filter_bytes(tile: LineTile, warps: Warps) -> int:
    """Of one step."""
    return warps.filters * tile.filters * tile.taps * UNIT_BYTES


def _cheapest(
    geometry: Geometry, tiles: list[LineTile], workspace_bytes: int, device: Device
) -> dict[LineTile, Layout]:
    found: dict[LineTile, Layout] = {}
    drafts = _reducing if geometry.pass_name == "grad_weight" else _correlating
    for draft, work in drafts(geometry, tiles, device):
        layout = _shared_out(draft, _clocks(work, draft, device), workspace_bytes, device)
        if layout and (layout.tile not in found or layout.cost < found[layout.tile].cost):
            found[layout.tile] = layout
    return found


def _shared_out(layout: Layout, brick_clocks: float, workspace_bytes: int, device: Device) -> Layout | None:
    """With as many blocks as end soonest."""
    count, tiles, split_bytes = layout.brick_count, layout.tiles, layout.split_bytes
    slots, affordable = device.multiprocessors * layout.resident, count
    if split_bytes:
        affordable = min(count, min(workspace_bytes - 512, 2**30) // split_bytes)  # CuPy's pool rounds sizes up
    if affordable < 1 or max(count, tiles * _MOST_WAVES * slots) >= 2**31:
        return None
    options = []
    for waves in range(1, _MOST_WAVES + 1):
        turns = ceil_div(count, max(1, min(waves * slots // tiles, affordable)))
        sharers = ceil_div(count, turns)
        busy = ceil_div(tiles * sharers, slots) * (layout.resident * turns * brick_clocks + _ENDS)
        options.append((busy + memory_cost(device, 2 * sharers * split_bytes), sharers))
    busy, sharers = min(options)
    memory = memory_cost(device, layout.geometry.problem.elements * ITEMSIZE)
    cost = (1 + layout.tile.reduces) * LAUNCH + overlapped(busy, memory)
    return dataclasses.replace(layout, sharers=sharers, cost=cost)


def _clocks(work: _Work, layout: Layout, device: Device) -> float:
    """Of a multiprocessor. Each of its four schedulers wants an equal share of the warps, and more than one."""
    rates, warps = device.rates, layout.warps.total * layout.resident
    stalling = max(round_up(warps, 4), 6) / warps
    tensor, issue = work.products * 2048 / (rates.half * rates.warp_share), work.instructions / 4
    busy = overlapped(stalling * tensor, stalling * issue, work.wavefronts, work.cache_bytes / rates.cache)
    return busy + work.stages * _BARRIER / layout.resident  # other blocks work while one waits


def _correlating(geometry: Geometry, tiles: list[LineTile], device: Device) -> Iterator[tuple[Layout, _Work]]:
    rows, channels = geometry.product.rows, geometry.product.channels
    for tile in tiles:
        for across in (count for count in (1, 2, 3, 4) if (count - 1) * tile.filters < rows):
            if 4 * round_up(rows, across * tile.filters) > 5 * round_up(rows, 8) and len(tiles) > 1:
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
                            yield layout, _correlating_work(layout, sheets, steps, ceil_div(channels, stage))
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
        kept += [(stage, total)] * all(stage < other or total < others for other, others in kept)
    return kept


def _correlating_work(layout: Layout, sheets: list[Sheets], steps: int, stages: int) -> _Work:
    tile, warps, channels, phases = layout.tile, layout.warps.total, layout.geometry.product.channels, len(sheets)
    eights, products = tile.filters // 8, len(tile.reads) // 2 * tile.filters // 8
    copies = [_copying(each, channels, stages, tile.source_count, layout.geometry.source_width) for each in sheets]
    wavefronts, instructions, cache_bytes = map(math.fsum, zip(*copies, strict=True))
    wavefronts += warps * (
        steps * (16 * _loads(layout) + 2 * tile.taps * eights + 4) + phases * 2 * tile.stretch * eights
    )
    for_step = products + 2 * len(set(tile.reads)) + 4 * tile.loads + tile.taps * eights + 20
    instructions += warps * (
        steps * for_step + phases * (eights * tile.stretch * (4 + 6 / tile.target_count) + 160 + 70 * stages)
    )
    stored = phases * layout.warps.filters * tile.filters * math.prod(layout.shape) * tile.stretch * ITEMSIZE
    return _Work(warps * steps * products, wavefronts, instructions, cache_bytes + stored, phases * stages)


def _loads(layout: Layout) -> float:
    """For a stretch of one line. Conflicts add to them, unless some side of the brick goes round the banks."""
    planes, lines, stretches = layout.shape
    is_even = stretches * layout.tile.stretch_bytes % 128 == 0 or planes % 8 == 0 or lines % 8 == 0
    return layout.tile.loads + (0 if is_even else 1 + layout.tile.reduces) / 2


def _copying(sheets: Sheets, channels: int, stages: int, count: int, size: int) -> tuple[float, float, float]:
    """Wavefronts, instructions, and bytes of whole sectors. The array's lines have `size` elements."""
    lines, width = sheets.shape[0] * sheets.shape[1], sheets.shape[2]
    copies = lines * width / count / 32
    read = channels * lines * (min(width, size) * ITEMSIZE + (UNIT_BYTES if width < size else 0))
    return channels * max(copies, lines * width * ITEMSIZE / 128), copies * (6 * channels + 45 * stages), read


def _reducing(geometry: Geometry, tiles: list[LineTile], device: Device) -> Iterator[tuple[Layout, _Work]]:
    drafts = [draft for tile in tiles for draft in _arrangements(geometry, tile)]

    def clocks_for_a_position(draft: Layout) -> float:
        clocks = _clocks(_reducing_work(draft), draft, device)
        return clocks * draft.tiles / (math.prod(draft.shape) * draft.tile.stretch)

    fitting = filter(None, (_with_bricks(draft, device) for draft in sorted(drafts, key=clocks_for_a_position)))
    for layout in itertools.chain(*itertools.islice(fitting, _SEARCHED)):
        yield layout, _reducing_work(layout)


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


def _reducing_work(layout: Layout) -> _Work:
    geometry, tile, warps = layout.geometry, layout.tile, layout.warps
    rows, eights = min(warps.filters * tile.filters, geometry.product.rows), tile.filters // 8
    source = line_shapes.source_sheets(geometry, geometry.phases[0], tile, layout.shape)
    copies = (
        _copying(source, layout.channels, 1, tile.source_count, geometry.source_width),
        _copying(
            line_shapes.gradient_sheets(geometry, tile, layout.shape), rows, 1, tile.target_count, geometry.positions[2]
        ),
    )
    wavefronts, instructions, cache_bytes = map(math.fsum, zip(*copies, strict=True))
    steps = warps.total * ceil_div(math.prod(layout.shape), 4 * warps.positions)
    products = tile.stretch // 4 * eights * (tile.line_tiles * tile.taps + 1 / warps.lines)
    loads = 2 * tile.line_tiles * _loads(layout) + eights * tile.stretch // 8
    picks = tile.line_tiles * len(set(tile.reads)) * (1 + 2 * tile.ragged)
    instructions += steps * (products + picks + 2 * loads + 50) + warps.total * 120
    chains = steps / warps.total * 4 * tile.stretch / CHAIN_PRODUCTS
    cache_bytes += chains * 2 * layout.split_bytes / layout.tiles
    return _Work(steps * products, wavefronts + steps * 4 * loads, instructions, cache_bytes)


def _shapes(geometry: Geometry, tile: LineTile, limits: Sizes) -> list[Sizes]:
    """Of bricks that nearly reach one of the `limits` in stretches."""
    counts = tuple(map(ceil_div, geometry.positions, (*geometry.spacing, tile.stretch)))
    found = (shape for most in limits if most for shape in bricks.fullest(bricks.even_shapes(counts, (1, 1, 1), most)))
    return [shape for shape in dict.fromkeys(found) if shape[2] >= min(counts[2], 2)]
