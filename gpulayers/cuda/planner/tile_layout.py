"""How the tile engine lays out its scratch memory, and cuts a pass into portions that fit the workspace."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...specs.windows import Sizes, ceil_div, pieces, round_up
from ..devices import Device
from . import brick_choice
from .bricks import Brick
from .tile_products import Phase, Product, cover, envelope, has_unit_patches
from .tile_shapes import CHUNK_BYTES, UNIT_BYTES, Math, Tile

# Kernels address each scratch array with 32 bits.
MOST_BYTES = 2**30
# CuPy's pool rounds each of up to three arrays up to a multiple of 512 bytes.
_ROUNDING_BYTES = 3 * 512
# Beyond this, and beyond enough waves of blocks, a larger piece would only raise the peak of memory.
_AMPLE_BYTES, _AMPLE_WAVES = 32 * 2**20, 16
# A shorter split of a weight gradient would end before its pipeline has filled.
_LEAST_SPLIT_STAGES = 4
# Blocks that take more bricks save little, and adapt less to a device that has other work too.
_MOST_TURNS = 16
# That one launch computes, or packs the filters of.
MOST_PHASES = 8


class Box(NamedTuple):
    """Where a piece starts, and its size, along samples, D, H and W."""

    first: Sizes
    shape: Sizes


class Part(NamedTuple):
    """Some whole groups, or some rows of one."""

    groups: range
    rows: range


@dataclasses.dataclass(frozen=True)
class Packed:
    """The packed copy of what a piece reads: (units, samples, *pitch, channels of a unit), and zeros beyond."""

    pitch: Sizes
    gathered: tuple[bool, ...]  # whether an axis holds the piece's positions, rather than a stretch of the source
    positions: int
    inner_units: int = 1  # of a source that is (samples, units, ...) instead

    @classmethod
    def of(cls, axes: Phase, shape: Sizes, fold: int) -> Packed:
        """The last `fold` axes have their taps folded into the channels."""
        gathered = tuple(index >= 3 - fold or not axis.reach for index, axis in enumerate(axes))
        pitch, last = [], shape[0] - 1
        for axis, count, gathers in zip(axes, shape[1:], gathered, strict=True):
            span = count if gathers else (count - 1) * axis.stride + axis.reach + 1
            # The zeros that end one line, plane or sample also begin the next.
            shared = min(-axis.start, axis.start + span - axis.size) if count == axis.positions and not gathers else 0
            pitch.append(span - max(shared, 0))
            last = last * pitch[-1] + span - 1
        return cls(tuple(pitch), gathered, last + 1)

    @classmethod
    def unpadded(cls, axes: Phase, shape: Sizes, fold: int) -> Packed:
        """For the halo kernels, which supply the zeros themselves."""
        gathered = cls.of(axes, shape, fold).gathered
        pitch = tuple(
            count if gathers else min((count - 1) * axis.stride + axis.reach + 1, axis.size)
            for axis, count, gathers in zip(axes, shape[1:], gathered, strict=True)
        )
        return cls(pitch, gathered, shape[0] * math.prod(pitch))

    @property
    def unit_bytes(self) -> int:
        overrun = 7 if self.positions % self.pitch[2] else 0  # packing writes whole chunks of positions
        return (self.positions + overrun) * UNIT_BYTES

    @property
    def steps(self) -> Sizes:
        """In bytes, from one sample, plane, line and position to the next."""
        sample, *others = (math.prod(self.pitch[axis:]) * UNIT_BYTES for axis in range(4))
        return sample * self.inner_units, *others


@dataclasses.dataclass(frozen=True)
class Job:
    """Phases that share one packed copy of the source, and the sizes of their portions."""

    product: Product
    phases: tuple[Phase, ...]
    tile: Tile
    fold: int
    workspace_bytes: int
    device: Device
    arrives_packed: bool = False  # whether the caller has packed the whole batch
    # Limits that save memory which the workspace would allow; see `tile_costs.thrifty`.
    position_limit: int = sys.maxsize  # of a piece
    split_limit: int = sys.maxsize

    @functools.cached_property
    def axes(self) -> Phase:
        return envelope(list(self.phases))

    @functools.cached_property
    def counts(self) -> Sizes:
        return tuple(axis.positions for axis in self.axes)

    def folded_taps(self, phase: Phase) -> Sizes:
        return tuple(axis.taps if index >= 3 - self.fold else 1 for index, axis in enumerate(phase))

    def walked_taps(self, phase: Phase) -> Sizes:
        return tuple(1 if index >= 3 - self.fold else axis.taps for index, axis in enumerate(phase))

    @functools.cached_property
    def channels(self) -> int:
        """Of one group, folded taps included."""
        return self.product.channels * math.prod(self.folded_taps(self.phases[0]))

    @property
    def units(self) -> int:
        return ceil_div(self.channels, self.tile.unit)

    @functools.cached_property
    def lies_packed(self) -> bool:
        """Whether the source, as it is, has the units that folding the taps along W would make."""
        return self.fold == 1 and self.tile.math != Math.TF32 and has_unit_patches(self.product, self.tile.unit)

    @property
    def packs(self) -> bool:
        """If not, the whole batch is one piece."""
        return not (self.arrives_packed or self.lies_packed)

    def packed(self, shape: Sizes) -> Packed:
        if not self.packs:
            size = tuple(axis.size for axis in self.axes)
            if self.lies_packed:
                pitch = *size[:2], size[2] // self.tile.unit
                return Packed(pitch, (False, False, True), math.prod(pitch), self.units)
            return Packed(size, (False,) * 3, shape[0] * math.prod(size))
        return (Packed.unpadded if self.tile.halo else Packed.of)(self.axes, shape, self.fold)

    def window(self, box: Box) -> Sizes:
        """Where in the source the box's packed copy starts."""
        packed, starts = self.packed(box.shape), []
        for axis, at, pitch, gathers in zip(self.axes, box.first[1:], packed.pitch, packed.gathered, strict=True):
            start = axis.start + at * axis.stride
            starts.append(max(0, min(start, axis.size - pitch)) if self.tile.halo and not gathers else start)
        return tuple(starts)

    def seen(self, phase: Phase) -> Phase:
        """The phase's axes in the packed copy."""
        along = zip(phase, self.walked_taps(phase), self.packed((1,) * 4).gathered, strict=True)
        return tuple(axis._replace(taps=taps, stride=1 if gathers else axis.stride) for axis, taps, gathers in along)

    def _best_brick(self, phase: Phase, phase_taps: Sizes = ()) -> Brick | None:
        product = self.product
        row_tiles = product.groups * ceil_div(product.rows, self.tile.shape.rows)
        # A brick does not depend on where a phase starts, so the 64 phases of a stride of 4 share a few searches.
        axes = tuple(axis._replace(start=0, first_tap=0, first_target=0) for axis in self.seen(phase))
        return brick_choice.best(self.tile, axes, product.batch, self.channels, self.device, row_tiles, phase_taps)

    @functools.cached_property
    def _merged(self) -> tuple[Phase, Brick] | None:
        """The cover of all phases and its brick, if one halo can serve them."""
        whole = cover(list(self.phases)) if self.tile.halo and 1 < len(self.phases) <= MOST_PHASES else None
        brick = whole and self._best_brick(whole, tuple(math.prod(self.walked_taps(phase)) for phase in self.phases))
        return (whole, brick) if whole and brick else None

    @property
    def launched(self) -> dict[Phase, tuple[Phase, ...]]:
        """The phases of each launch, by their cover."""
        return {self._merged[0]: self.phases} if self._merged else {phase: (phase,) for phase in self.phases}

    @functools.cached_property
    def _bricks(self) -> dict[Phase, Brick | None]:
        if self._merged:
            return dict.fromkeys((self._merged[0], *self.phases), self._merged[1])
        return {phase: self._best_brick(phase) for phase in self.phases}

    @property
    def is_possible(self) -> bool:
        if self.tile.halo and not all(self._bricks.values()):
            return False
        if not self.packs and self.product.batch * math.prod(self.counts) >= 2**31:  # bricks are numbered in 32 bits
            return False
        rows = self.part_size[1]
        cuts_units = self.arrives_packed and self.tile.reduces and rows < self.product.rows and rows % self.tile.unit
        return not cuts_units and max(self.filter_bytes, self.source_bytes) < 2 * MOST_BYTES

    def brick(self, phase: Phase) -> Brick:
        brick = self._bricks[phase]
        assert brick
        return brick

    def sharers(self, phase: Phase, shape: Sizes) -> int:
        """How many blocks take a correlation's bricks in turn, so that the last wave ends soonest."""
        count, tiles = self.brick(phase).count(shape), self.tiles(*self.part_size)
        if self.tile.chains:
            return ceil_div(count, ceil_div(count, self._most_chaining_sharers))

        def duration(turns: int) -> float:
            return ceil_div(tiles * ceil_div(count, turns), self.slots) * (turns + 0.25)

        return ceil_div(count, min(range(1, _MOST_TURNS + 1), key=duration))

    @functools.cached_property
    def _most_chaining_sharers(self) -> int:
        """Each block needs room for its totals, so there is a second wave only if that ends clearly sooner."""
        count, tiles = self.brick(self.phases[0]).count((self.product.batch, *self.counts)), self.tiles(*self.part_size)
        one, two = (max(1, waves * self.slots // tiles) for waves in (1, 2))
        return two if 2.2 * ceil_div(count, two) < ceil_div(count, one) else one

    def stages(self, shape: Sizes) -> int:
        """Of a weight gradient, in all splits."""
        if self.tile.halo:
            return self.brick(self.phases[0]).count(shape)
        return ceil_div(math.prod(shape), self.tile.steps * self.tile.unit)

    @property
    def least_split_stages(self) -> int:
        return 1 if self.tile.halo else _LEAST_SPLIT_STAGES

    def steps(self, phase: Phase) -> int:
        """Units times taps: the length of a row's reduction."""
        return self.units * math.prod(self.walked_taps(phase))

    @functools.cached_property
    def row_bytes(self) -> int:
        """Of one row's packed filters and bias, or of its partial sums and bias gradient."""
        steps = sum(map(self.steps, self.phases))
        if self.tile.reduces:
            return steps * self.tile.unit * max(self.tile.itemsize, 4) + 32
        return steps * UNIT_BYTES + 8

    @functools.cached_property
    def part_size(self) -> tuple[int, int]:
        """Groups, and rows of each, whose filters or partial sums take at most half of the workspace."""
        room, rows = min(self.workspace_bytes // 2 - self._overrun_bytes, MOST_BYTES), self.product.rows
        if rows * self.row_bytes > room:
            rows, whole = max(1, room // self.row_bytes), self.tile.shape.rows
            return 1, rows // whole * whole or rows
        least_piece = (
            self._source_bytes((1, 1, 1, self._granule), 1, rows) + self.tiles(1, rows) * self.tile.totals_bytes
        )
        group_bytes = max(rows * self.row_bytes, least_piece)
        return max(1, min(self.product.groups, (room - _ROUNDING_BYTES) // group_bytes)), rows

    def parts(self) -> Iterator[Part]:
        (groups, rows), product = self.part_size, self.product
        for group in range(0, product.groups, groups):
            for row in range(0, product.rows, rows):
                yield Part(range(product.groups)[group : group + groups], range(product.rows)[row : row + rows])

    @property
    def part_count(self) -> int:
        return ceil_div(self.product.groups, self.part_size[0]) * ceil_div(self.product.rows, self.part_size[1])

    @functools.cached_property
    def most_splits(self) -> int:
        """Of a weight gradient: as many as fill the device a few times, within a quarter of the workspace."""
        if not self.tile.reduces:
            return 1
        affordable = min(self.workspace_bytes // 4, MOST_BYTES) // (math.prod(self.part_size) * self.row_bytes)
        stages = self.stages((self.product.batch, *self.counts))
        filling = ceil_div(self.most_waves * self.slots, self.tiles(*self.part_size))
        return max(1, min(affordable, filling, stages // self.least_split_stages, self.split_limit))

    @property
    def most_waves(self) -> int:
        """Of a weight gradient. Slow blocks that overflow one wave need more to fill the last, and can afford them."""
        return 8 if self.tile.math == Math.SPLIT and self.tiles(*self.part_size) > self.slots else 4

    @property
    def slots(self) -> int:
        """Blocks in a wave."""
        return self.device.multiprocessors * self.tile.resident

    def tiles(self, groups: int, rows: int) -> int:
        """Blocks for each tile of positions, or for each split of a weight gradient."""
        across = 1
        if self.tile.reduces and self.tile.halo:
            brick = self.brick(self.phases[0])
            across = ceil_div(self.units, brick.units) * math.prod(brick.outer)
        elif self.tile.reduces:
            across = ceil_div(self.steps(self.phases[0]) * self.tile.unit, self.tile.shape.columns)
        return groups * ceil_div(rows, self.tile.shape.rows) * across

    def blocks(self, shape: Sizes, phase: Phase) -> int:
        """That correlate a piece of this shape."""
        along = self.sharers(phase, shape) if self.tile.halo else ceil_div(math.prod(shape), self.tile.shape.columns)
        return self.tiles(*self.part_size) * along

    @property
    def filter_bytes(self) -> int:
        """Of the packed filters, or of the partial sums."""
        return self.most_splits * math.prod(self.part_size) * self.row_bytes + self._overrun_bytes

    @property
    def bias_bytes(self) -> int:
        """The packed filters start with the bias."""
        return round_up(8 * math.prod(self.part_size), UNIT_BYTES)

    @functools.cached_property
    def piece_shape(self) -> Sizes:
        """Of the largest piece."""
        return next(self._boxes(self._granules)).shape

    def boxes(self) -> Iterator[Box]:
        return self._boxes(self._granules)

    @property
    def piece_count(self) -> int:
        return math.prod(map(ceil_div, (self.product.batch, *self.counts), self.piece_shape))

    @property
    def source_bytes(self) -> int:
        """Of the largest piece's packed source, and its aligned gradient if it needs one."""
        return self._source_bytes(self.piece_shape, *self.part_size)

    @property
    def totals_bytes(self) -> int:
        """Of all blocks of the largest piece."""
        return self._totals_bytes(self.piece_shape)

    @property
    def scratch_bytes(self) -> int:
        """At most. It exceeds the workspace only if that cannot hold one row, a few positions and their totals."""
        return self.filter_bytes + self.source_bytes + self.totals_bytes + _ROUNDING_BYTES

    def reads_gradient_in_place(self, shape: Sizes) -> bool:
        """Whether pieces of this shape are whole, aligned chunks of the output gradient's rows."""
        if self.tile.halo:
            return self.tile.in_place
        cut = max((axis for axis in range(3) if shape[axis + 1] < self.counts[axis]), default=-1)
        whole = self._granule if cut == 2 else math.prod(self.counts[cut + 1 :])
        return whole * self.tile.itemsize % CHUNK_BYTES == 0

    @property
    def _overrun_bytes(self) -> int:
        """The last tile of rows reads past the filters, and the bias is rounded up."""
        return 0 if self.tile.reduces else self.tile.shape.rows * UNIT_BYTES

    @functools.cached_property
    def _granule(self) -> int:
        """Lines are cut at multiples of this."""
        chunk = CHUNK_BYTES // self.tile.itemsize
        return 1 if self.counts[2] % chunk else chunk

    def gradient_bytes(self, shape: Sizes, rows: int) -> int:
        """Of one group's packed or aligned output gradient."""
        if not self.tile.reduces or self.arrives_packed or self.reads_gradient_in_place(shape):
            return 0
        if self.tile.halo:
            return ceil_div(rows, self.tile.unit) * math.prod(shape) * UNIT_BYTES
        return rows * round_up(math.prod(shape) * self.tile.itemsize, UNIT_BYTES)

    def _source_bytes(self, shape: Sizes, groups: int, rows: int) -> int:
        packed = self.packs * self.units * self.packed(shape).unit_bytes
        return groups * (packed + self.gradient_bytes(shape, rows))

    def _totals_bytes(self, shape: Sizes) -> int:
        if not self.tile.chains:
            return 0
        tiles = self.tiles(*self.part_size)
        if not self.tile.halo:
            return self.blocks(shape, self.phases[0]) * self.tile.totals_bytes
        count = max(self.brick(phase).count(shape) for phase in self.phases)
        return tiles * min(count, self._most_chaining_sharers) * self.tile.totals_bytes

    def _boxes(self, granules: int) -> Iterator[Box]:
        scales = (1, 1, 1, self._granule)
        for piece in pieces(self.product.batch, (*self.counts[:2], self.counts[2] // self._granule), granules):
            cuts = list(zip((piece.samples, *piece.box), scales, strict=True))
            yield Box(tuple(cut.start * by for cut, by in cuts), tuple((cut.stop - cut.start) * by for cut, by in cuts))

    @functools.cached_property
    def _granules(self) -> int:
        """How many a piece may have, found by bisection."""
        room = min(self.workspace_bytes - self.filter_bytes - _ROUNDING_BYTES, MOST_BYTES)
        product, ample_bytes = self.product, _AMPLE_BYTES
        ample_positions = _AMPLE_WAVES * self.slots * self.tile.shape.columns // self.tiles(*self.part_size)
        if self.tile.reduces:  # it runs before the input gradient is allocated, so that much memory is free
            source = product.batch * product.groups * product.channels * math.prod(axis.size for axis in self.axes)
            ample_bytes, ample_positions = 2 * ample_bytes + source * self.tile.itemsize, 0

        def fits(granules: int) -> bool:
            shape = next(self._boxes(granules)).shape
            needed = self._source_bytes(shape, *self.part_size) + self._totals_bytes(shape)
            return needed <= room and (needed <= ample_bytes or math.prod(shape) <= ample_positions)

        positions = min(product.batch * math.prod(self.counts), self.position_limit)
        low, high = 1, max(1, positions // self._granule)
        if not self.packs or fits(high):
            return high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low


def jobs(
    product: Product, tile: Tile, fold: int, workspace_bytes: int, device: Device, arrives_packed: bool = False
) -> list[Job]:
    """Phases differ in their taps, so they can share a packed source only if it holds no folded ones."""
    batches = [(phase,) for phase in product.phases] if fold else [tuple(product.phases)]
    return [Job(product, phases, tile, fold, workspace_bytes, device, arrives_packed) for phases in batches if phases]
