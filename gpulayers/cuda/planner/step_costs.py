"""What the parts of a multiprocessor need for a tile's work, in clocks. They rank plans and predict no times."""

from __future__ import annotations

from ..devices import Device
from .tile_shapes import SLIDING_STEPS, UNIT_BYTES, Math, Tile

# Of one block: waiting at a stage's barrier.
_BARRIER = 40
_SHARED_BYTES_PER_CLOCK = 128
# What wgmma reaches of the tensor cores' rate, with 32 columns and with more.
_WGMMA_SHARES = 0.75, 0.81
# Multiply-adds in a clock with Math.SINGLE: a warp shuffles 48 times, once a clock, for 16 x 16 x 8 of them.
SHUFFLED_RATE = 2048 / 48


def overlapped(*costs: float) -> float:
    """Of work on different units, which hides most but not all of what the busiest does not do."""
    return max(costs) + 0.15 * (sum(costs) - max(costs))


def memory_cost(device: Device, size: float) -> float:
    return size / (device.rates.memory * device.multiprocessors)


def stage_cost(tile: Tile, device: Device, steps: float, copied_bytes: float, other_bytes: float = 0) -> float:
    """Of a block that has a multiprocessor to itself. A step is one unit of the reduction for the whole tile.

    `copied_bytes` go from L2 into shared memory, and `other_bytes` pass through L2 alone.
    """
    (rows, columns, warps_m, warps_n), rates = tile.shape, device.rates
    products = steps * rows * columns * tile.unit
    if tile.math == Math.DOUBLE:
        tensor = products / rates.double
    elif tile.math == Math.SINGLE:
        tensor = products / SHUFFLED_RATE
    else:
        share = _WGMMA_SHARES[rows >= 64] if tile.warpgroups else rates.warp_share
        tensor = products / (rates.half * share * 2 / tile.itemsize)
    if tile.math == Math.SPLIT:  # three products, and splitting each operand that a warp loads
        tensor *= 2 + 24 * (warps_m / rows + warps_n / columns)
    loaded_columns = columns * warps_m * _loaded_share(tile)
    loaded = rows * warps_n + loaded_columns
    if tile.warpgroups:  # four warps share what they read of the right side
        loaded = rows * columns // 64 + (loaded_columns if tile.reduces or tile.run.slides else rows * warps_n)
    shared = (steps * loaded * UNIT_BYTES + copied_bytes) / _SHARED_BYTES_PER_CLOCK
    return overlapped(tensor, shared, (copied_bytes + other_bytes) / rates.cache) + _BARRIER


def _loaded_share(tile: Tile) -> float:
    """Of the source's fragments. A sliding run loads its first and last lines besides those of the results."""
    if not tile.run.slides:
        return 1
    fragments, taps = tile.shape.columns // tile.shape.warps_n // 16, tile.run.taps
    lines, in_runs = (SLIDING_STEPS, 1 - fragments % taps / fragments) if tile.reduces else (fragments, 1)
    return 1 - in_runs * (1 - (lines + taps - 1) / (lines * taps))
