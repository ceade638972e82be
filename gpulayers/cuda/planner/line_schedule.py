"""Turns a layout into launches. The dictionaries are the structs of kernels/conv/line*."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from ...specs.windows import Sizes, ceil_div, round_up
from ..devices import Device
from . import line_shapes, tile_schedule
from .line_layout import Layout, filter_bytes
from .line_shapes import ITEMSIZE, STEP, Sheets, steps_of, taps_of
from .structs import carry, cells, dense_steps, divisor, dot
from .tile_layout import Part
from .tile_products import Phase
from .tile_schedule import Launch
from .tile_shapes import CHAIN_PRODUCTS, shared_room


def shared_bytes(layout: Layout, device: Device) -> int:
    """A block's whole share, so that blocks spread evenly over the multiprocessors."""
    return shared_room(device, layout.resident) // 128 * 128


def correlation(layout: Layout) -> Launch:
    geometry, tile, warps, product = layout.geometry, layout.tile, layout.warps, layout.geometry.product
    steps = [steps_of(phase, product.channels, layout.channels) for phase in geometry.phases]
    table_at = warps.total * tile.staging_bytes
    filters_at = table_at + sum(steps) * STEP * 4
    buffer_at = round_up(filters_at + sum(steps) * filter_bytes(tile, warps), 128)
    volume = math.prod(product.target)
    target_steps = [axis.target_step for axis in geometry.phases[0]]
    results: dict[str, Any] = {
        "stretches": _stretches(layout, 64, 2, _read_by(layout, 4)),
        "size": product.target,
        "step": target_steps,
    }
    results |= {"spacing": list(map(operator.mul, target_steps, geometry.spacing)), "row_step": volume}
    results |= {"sample_step": product.groups * product.rows * volume}
    results |= {"moments_plane": product.groups * product.rows * layout.brick_count}
    firsts = itertools.accumulate(steps, initial=0)
    job = _common(layout) | {
        "sharers": divisor(layout.sharers),
        "results": results,
        "stage_channels": layout.channels,
        "phase_count": len(steps),
        "phases": list(map(_phase, itertools.repeat(layout), geometry.phases, firsts, steps)),
        "weight_group": product.rows * product.channels * math.prod(product.kernel),
        "weight_row": product.row_step,
        "weight_tap": -1 if geometry.pass_name == "grad_input" else 1,
        "table_at": table_at,
        "filters_at": filters_at,
        "buffer_at": (buffer_at, buffer_at + layout.buffer_bytes),
        "zeros_at": buffer_at + 2 * layout.buffer_bytes,
    }
    return _launch(layout, ("source", "weight", "bias", "result", "moments"), job)


def _phase(layout: Layout, phase: Phase, first_step: int, steps: int) -> dict[str, Any]:
    product = layout.geometry.product
    _, *lines, _ = dense_steps(product.kernel)
    last_tap = (product.kernel[2] - 1) * (layout.geometry.pass_name == "grad_input")
    tap_steps = (axis.tap_step * line for axis, line in zip(phase, lines, strict=True))
    return _reading(layout, phase, "lines") | {
        "stage_steps": divisor(ceil_div(layout.channels * taps_of(phase), STEP)),
        "first_step": first_step,
        "steps": steps,
        "first_target": [axis.first_target for axis in phase],
        "weight_origin": dot((axis.first_tap for axis in phase), lines) + last_tap,
        "weight_carry": carry(_tap_grid(phase), (product.channel_step, *tap_steps, 0)),
    }


def reduction(layout: Layout) -> list[Launch]:
    geometry, tile, warps, product = layout.geometry, layout.tile, layout.warps, layout.geometry.product
    (phase,), sheets = geometry.phases, line_shapes.gradient_sheets(geometry, tile, layout.shape)
    steps, rows = ceil_div(math.prod(layout.shape), 4), warps.filters * tile.filters
    gradient = _lines(layout, sheets, product.target, product.rows, min(rows, product.rows), tile.target_count)
    rows_read = (*sheets.position_pitch, tile.stretch * ITEMSIZE), (0, sheets.pitch[0])
    job = _common(layout) | _reading(layout, phase, "source")
    job |= {
        "channel_tiles": divisor(layout.channel_tiles),
        "groups": divisor(product.groups),
        "line_warps": divisor(warps.lines),
        "step_warps": warps.positions,
        "splits": layout.sharers,
        "stretches": _stretches(layout, 128, 4, _read_by(layout, 2), rows_read),
        "gradient_pitch": sheets.position_pitch,
        "steps": steps,
        "chain_bricks": CHAIN_PRODUCTS // (ceil_div(steps, warps.positions) * 4 * tile.stretch),
        "gradient": gradient | {"start": (0, 0, 0), "stride": (1, 1, 1), "skipped_bytes": 0},
        "tile_channels": layout.channels,
        "source_at": rows * sheets.pitch[0],
        "buffer_bytes": layout.buffer_bytes,
        "partial_pitch": layout.partial_pitch,
        "bias_at": layout.partial_pitch - 8,
    }
    # To the kernel that adds partial sums, source lines are channels with the taps along D and H folded in.
    whole = Part(range(product.groups), range(product.rows))
    filters = tile_schedule.filters_of(product, product.phases[0], whole, _tap_grid(phase), STEP)
    partials = {"splits": layout.sharers, "all_rows": product.groups * product.rows, "pitch": layout.partial_pitch}
    return [
        _launch(layout, ("source", "gradient", "partials", "grad_bias"), job),
        tile_schedule.partial_sum(partials | {"accumulate": False}, filters, 4 * STEP),
    ]


def _read_by(layout: Layout, lanes: int) -> tuple[Sizes, Sizes]:
    """For `in_bank_order`: so many lanes read neighbouring source lines."""
    sheets = line_shapes.source_sheets(layout.geometry, layout.geometry.phases[0], layout.tile, layout.shape)
    return (*sheets.position_pitch, layout.tile.stretch_bytes), tuple(lane * sheets.pitch[2] for lane in range(lanes))


def _stretches(layout: Layout, count: int, at_once: int, *reads: tuple[Sizes, Sizes]) -> list[int]:
    """Each is a StretchPlace."""
    places = [dot(place, (1, 2**8, 2**16)) for place in line_shapes.in_bank_order(layout.shape, at_once, reads)]
    return places + [places[-1] | 2**24] * (count - len(places))


def _launch(layout: Layout, arrays: tuple[str, ...], job: dict[str, Any]) -> Launch:
    return Launch(layout.tile.kernel, (layout.tiles * layout.sharers,), arrays, (job,), (32 * layout.warps.total,))


def _common(layout: Layout) -> dict[str, Any]:
    geometry, product = layout.geometry, layout.geometry.product
    bricks = {"grid": cells(geometry.brick_grid(layout.shape, layout.tile)), "count": layout.brick_count}
    bricks |= {"shape": (1, *layout.shape[:2], layout.shape[2] * layout.tile.stretch)}
    bricks |= {"spacing": list(map(divisor, geometry.spacing)), "extent": (product.batch, *geometry.positions)}
    sizes = {"rows": product.rows, "channels": product.channels}
    return sizes | {
        "row_tiles": divisor(layout.row_tiles),
        "filter_warps": divisor(layout.warps.filters),
        "bricks": bricks,
    }


def _reading(layout: Layout, phase: Phase, name: str) -> dict[str, Any]:
    """The source's `Lines` under this name, and how positions and taps find theirs."""
    geometry, tile = layout.geometry, layout.tile
    sheets = line_shapes.source_sheets(geometry, phase, tile, layout.shape)
    size = (*(axis.size for axis in phase), geometry.source_width)
    skipped = min(tile.reads) // tile.source_count * tile.source_count
    unread = tile.span - round_up(max(tile.reads) + 1, tile.source_count) + skipped
    copied = sheets._replace(shape=(*sheets.shape[:2], sheets.shape[2] - unread))
    lines = _lines(layout, copied, size, geometry.product.channels, layout.channels, tile.source_count)
    lines |= {
        "start": (*(axis.start for axis in phase), geometry.line_start + skipped),
        "skipped_bytes": skipped * ITEMSIZE,
    }
    lines["stride"] = (*(axis.stride for axis in phase), tile.stride)
    taps = {"taps": cells(_tap_grid(phase)), "tap_pitch": sheets.tap_pitch}
    return {name: lines, "position_pitch": sheets.position_pitch, **taps}


def _lines(layout: Layout, sheets: Sheets, size: Sizes, channels: int, at_once: int, count: int) -> dict[str, Any]:
    """Of an array with `channels` in each group, of which a block copies `at_once`, in pieces of `count` elements."""
    grid, threads = (*sheets.shape[:2], sheets.shape[2] // count), 32 * layout.warps.total

    def instructions(teams: int) -> int:
        """Finding a piece takes about as many as copying it in eight channels."""
        batch = line_shapes.together(count)
        return ceil_div(teams * math.prod(grid), batch * threads) * (8 + round_up(ceil_div(at_once, teams), batch))

    teams, volume = min(range(1, at_once + 1), key=instructions), math.prod(size)
    return {
        "grid": cells(grid),
        "copies": teams * math.prod(grid),
        "teams": teams,
        "step": sheets.step,
        "size": size,
        "pitch": sheets.pitch,
        "channel_step": volume,
        "group_step": channels * volume,
        "sample_step": layout.geometry.product.groups * channels * volume,
    }


def _tap_grid(phase: Phase) -> Sizes:
    return phase[0].taps, phase[1].taps, 1
