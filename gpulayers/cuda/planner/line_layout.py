"""How a line kernel's blocks divide a pass: their warps, their bricks, and what shared memory holds."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ...specs.windows import Sizes, ceil_div, round_up
from .line_shapes import STEP, Geometry, LineTile, taps_of
from .tile_shapes import UNIT_BYTES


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


def filter_bytes(tile: LineTile, warps: Warps) -> int:
    """Of one step."""
    return warps.filters * tile.filters * tile.taps * UNIT_BYTES
