"""Estimates of a line kernel's work, in clocks. They rank layouts and plans, and predict no times."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ...specs.windows import ceil_div, round_up
from ..devices import Device
from . import line_shapes
from .line_layout import Layout
from .line_shapes import ITEMSIZE, Sheets
from .step_costs import memory_cost, overlapped
from .tile_costs import LAUNCH
from .tile_shapes import CHAIN_PRODUCTS, UNIT_BYTES

# Of one block, in clocks: laying out its filters or storing its sums, and waiting at a stage's barrier or for a load.
_ENDS, _BARRIER, _LATENCY = 3000, 200, 600
_MOST_WAVES = 4


class Work(NamedTuple):
    """What a block does for one brick."""

    products: float
    wavefronts: float  # of shared memory
    instructions: float
    cache_bytes: float
    waiting: float  # in clocks


def shared_out(layout: Layout, clocks: float, workspace_bytes: int, device: Device) -> Layout | None:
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
        busy = ceil_div(tiles * sharers, slots) * (layout.resident * turns * clocks + _ENDS)
        options.append((busy + memory_cost(device, 2 * sharers * split_bytes), sharers))
    busy, sharers = min(options)
    memory = memory_cost(device, layout.geometry.problem.elements * ITEMSIZE)
    cost = (1 + layout.tile.reduces) * LAUNCH + overlapped(busy, memory)
    return dataclasses.replace(layout, sharers=sharers, cost=cost)


def brick_clocks(work: Work, layout: Layout, device: Device) -> float:
    """Of a multiprocessor. Each of its four schedulers wants an equal share of the warps, and more than one."""
    rates, warps = device.rates, layout.warps.total * layout.resident
    stalling = max(round_up(warps, 4), 6) / warps
    tensor, issue = work.products * 2048 / (rates.half * rates.warp_share), work.instructions / 4
    busy = overlapped(stalling * tensor, stalling * issue, work.wavefronts, work.cache_bytes / rates.cache)
    return busy + work.waiting / layout.resident  # other blocks work while one waits


def correlating_work(layout: Layout, sheets: list[Sheets], steps: int, stages: int) -> Work:
    tile, warps, channels, phases = layout.tile, layout.warps.total, layout.geometry.product.channels, len(sheets)
    eights, products = tile.filters // 8, len(tile.reads) // 2 * tile.filters // 8
    width = layout.geometry.source_width
    copies = [_copying(each, channels, stages, tile.source_count, width, warps) for each in sheets]
    wavefronts, instructions, cache_bytes, waiting = map(math.fsum, zip(*copies, strict=True))
    wavefronts += warps * (
        steps * (16 * _loads(layout) + 2 * tile.taps * eights + 4) + phases * 2 * tile.stretch * eights
    )
    for_step = products + 2 * len(set(tile.reads)) + 4 * tile.loads + tile.taps * eights + 20
    instructions += warps * (
        steps * for_step + phases * (eights * tile.stretch * (4 + 6 / tile.target_count) + 160 + 70 * stages)
    )
    stored = phases * layout.warps.filters * tile.filters * math.prod(layout.shape) * tile.stretch * ITEMSIZE
    waiting += phases * stages * _BARRIER
    return Work(warps * steps * products, wavefronts, instructions, cache_bytes + stored, waiting)


def reducing_work(layout: Layout) -> Work:
    geometry, tile, warps = layout.geometry, layout.tile, layout.warps
    rows, eights = min(warps.filters * tile.filters, geometry.product.rows), tile.filters // 8
    source = line_shapes.source_sheets(geometry, geometry.phases[0], tile, layout.shape)
    gradient = line_shapes.gradient_sheets(geometry, tile, layout.shape)
    copies = (
        _copying(source, layout.channels, 1, tile.source_count, geometry.source_width, warps.total),
        _copying(gradient, rows, 1, tile.target_count, geometry.positions[2], warps.total),
    )
    wavefronts, instructions, cache_bytes, waiting = map(math.fsum, zip(*copies, strict=True))
    steps = warps.total * ceil_div(math.prod(layout.shape), 4 * warps.positions)
    products = tile.stretch // 4 * eights * (tile.line_tiles * tile.taps + 1 / warps.lines)
    loads = 2 * tile.line_tiles * _loads(layout) + eights * tile.stretch // 8
    picks = tile.line_tiles * len(set(tile.reads)) * (1 + 2 * tile.ragged)
    instructions += steps * (products + picks + 2 * loads + 50) + warps.total * 120
    chains = steps / warps.total * 4 * tile.stretch / CHAIN_PRODUCTS
    cache_bytes += chains * 2 * layout.split_bytes / layout.tiles
    return Work(steps * products, wavefronts + steps * 4 * loads, instructions, cache_bytes, waiting + _BARRIER)


def _loads(layout: Layout) -> float:
    """For a stretch of one line. Conflicts add to them, unless some side of the brick goes round the banks."""
    planes, lines, stretches = layout.shape
    is_even = stretches * layout.tile.stretch_bytes % 128 == 0 or planes % 8 == 0 or lines % 8 == 0
    return layout.tile.loads + (0 if is_even else 1 + layout.tile.reduces) / 2


def _copying(sheets: Sheets, channels: int, stages: int, count: int, size: int, warps: int) -> tuple[float, ...]:
    """Wavefronts, instructions, bytes of whole sectors, and waiting. The array's lines have `size` elements."""
    lines, width, batch = sheets.shape[0] * sheets.shape[1], sheets.shape[2], line_shapes.together(count)
    copies = lines * width / count / 32
    wavefronts = channels * max(copies, lines * width * ITEMSIZE / 128)
    read = channels * lines * (min(width, size) * ITEMSIZE + (UNIT_BYTES if width < size else 0))
    if count > 1:
        return wavefronts, copies * (6 * channels + 45 * stages), read, 0
    taken = round_up(ceil_div(channels, stages), batch)  # single elements are not copied asynchronously
    turns = stages * math.ceil(copies * taken / (warps * batch**2))
    return wavefronts, copies * stages * (9 * taken + 45), read, turns * _LATENCY
