"""The boxes of positions that a halo kernel can work on at a time, and how their halos lie; see halo.cuh."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...specs.windows import Sizes, ceil_div, round_up
from .structs import dot
from .tile_products import Axis, Phase
from .tile_shapes import CHUNK_BYTES, Run

# In columns, as in halo_readers.cuh.
GROUP, FRAGMENT, STRIP, _PAIR = 8, 16, 64, 128


def covering(positions: int, length: int, spacing: int) -> int:
    """How many boxes cover an axis, if each takes `length` positions that lie `spacing` apart."""
    whole, rest = divmod(positions, length * spacing)
    return whole * spacing + min(rest, spacing)


class Side(NamedTuple):
    """One axis of a brick and its halo."""

    length: int  # in positions
    spacing: int
    step: int
    width: int
    slots: int
    offsets: Sizes  # of the inner taps, in slots

    def covering(self, positions: int) -> int:
        """How many bricks it takes."""
        return covering(positions, self.length, self.spacing)


@dataclasses.dataclass(frozen=True)
class Brick:
    sides: tuple[Side, ...]  # along samples, D, H and W
    outer: Sizes  # taps along D and H
    run: Run
    reach: int  # more than any slot lies from the corner, on any axis
    cost: float = 0  # of one block for one brick
    # Of a correlation.
    strips: Sizes = ()
    group_step: int = 0
    # Of a weight gradient: the units of the source that a block takes.
    units: int = 0

    @functools.cached_property
    def shape(self) -> Sizes:
        return tuple(side.length for side in self.sides)

    @functools.cached_property
    def slots(self) -> int:
        return math.prod(side.slots for side in self.sides)

    @functools.cached_property
    def slot_steps(self) -> Sizes:
        _, depth, height, width = (side.slots for side in self.sides)
        return depth * height * width, height * width, width, 1

    @functools.cached_property
    def inner_taps(self) -> int:
        return math.prod(len(side.offsets) for side in self.sides)

    @functools.cached_property
    def plane_bytes(self) -> int:
        """Idle columns may read beyond the halo."""
        last_column = max(self.strips, default=0) + (GROUP - 1) * (self.group_step + 1)
        last_tap = self.slot(tuple(max(side.offsets) for side in self.sides))
        return plane_bytes(max(self.slots, last_column + last_tap))

    def slot(self, cell: Sizes) -> int:
        return dot(cell, self.slot_steps)

    def corners(self, box: Sizes) -> Iterator[int]:
        """The first slot of each such box in the brick."""
        along = zip(self.shape, box, self.slot_steps, strict=True)
        return map(sum, itertools.product(*(range(0, length * step, side * step) for length, side, step in along)))

    def tap_offsets(self, taps: Iterable[Iterable[int]]) -> list[int]:
        """Of the inner ones among some taps along D, H and W, in the order of the packed filters."""
        along = [
            [side.offsets[tap] * step for tap in wanted if tap < len(side.offsets)]
            for side, step, wanted in zip(self.sides[1:], self.slot_steps[1:], taps, strict=True)
        ]
        return list(map(sum, itertools.product(*(along[axis] for axis in self.run.axes))))

    def grid(self, extent: Sizes) -> Sizes:
        return tuple(map(Side.covering, self.sides, extent))

    def count(self, extent: Sizes) -> int:
        return math.prod(self.grid(extent))


def plane_bytes(slots: int) -> int:
    """Warps copy 32 slots at a time, at least one of them zeros. Planes lie half the banks apart."""
    return round_up(slots + 1, 32) * CHUNK_BYTES + 64


class Geometry(NamedTuple):
    """What the bricks of a phase depend on. The axes are as the source has them."""

    axes: Phase
    batch: int
    outer: int  # leading axes whose taps are outer ones
    run: Run

    def spacing(self, index: int) -> int:
        """Along W it would scatter the results."""
        axis = self.axes[index]
        return axis.dilation if self.outer <= index < 2 and axis.stride == 1 and axis.taps > 1 else 1

    def shapes(self, multiples: Sizes, most: int, least_width: int) -> Iterator[Sizes]:
        """Of at most `most` positions. Only small samples share a brick."""
        counts = [ceil_div(axis.positions, self.spacing(index)) for index, axis in enumerate(self.axes)]
        is_small = math.prod(axis.positions for axis in self.axes) <= 16 * most
        shapes = even_shapes((self.batch if is_small else 1, *counts), multiples, most)
        return (shape for shape in shapes if shape[3] >= min(counts[2], least_width))


@functools.lru_cache(maxsize=8192)
def shaped(geometry: Geometry, shape: Sizes, line_multiple: int = 1) -> Brick:
    """From the end of one of its lines to the start of the next lie a multiple of `line_multiple` slots."""
    axes, runs = geometry.axes, (Run(), Run(), geometry.run)
    *sides, line = (
        _side(axis if index >= geometry.outer else axis._replace(taps=1), length, geometry.spacing(index), run)
        for index, (axis, length, run) in enumerate(zip(axes, shape[1:], runs, strict=True))
    )
    sides.append(line._replace(slots=line.length + round_up(line.slots - line.length, line_multiple)))
    along = zip(axes, sides, strict=True)
    reach = max(side.width * side.step + (side.slots - 1) // side.width * axis.dilation for axis, side in along)
    outer = tuple(axis.taps if index < geometry.outer else 1 for index, axis in enumerate(axes[:2]))
    return Brick((Side(shape[0], 1, 1, shape[0], shape[0], (0,)), *sides), outer, geometry.run, reach)


@functools.lru_cache(maxsize=4096)
def _side(axis: Axis, length: int, spacing: int, run: Run) -> Side:
    """Every `period`-th tap reads the same run of slots, `spread` further along."""
    step = axis.stride * spacing
    period, spread = (size // math.gcd(step, axis.dilation) for size in (step, axis.dilation))
    if run.phases > 1:
        return Side(length, 1, 1, length + run.reach, length + run.reach, tuple(map(run.shift, range(run.taps))))
    period = axis.taps if spread >= length else min(period, axis.taps)
    width = length + (axis.taps - 1) // period * spread
    offsets = tuple(tap % period * width + tap // period * spread for tap in range(axis.taps))
    return Side(length, spacing, step, width, max(offsets) + length, offsets)


@functools.lru_cache(maxsize=1024)
def even_shapes(counts: Sizes, multiples: Sizes, most: int) -> list[Sizes]:
    """Each side cuts its axis evenly into parts of at most a power of two, or of what the other sides leave."""
    if not counts:
        return [()]
    count, multiple = counts[-1], multiples[-1]
    room = most // math.prod(multiples)
    limits = [multiple * limit for limit in (room, *(2**power for power in range(room.bit_length())))] if room else []
    lengths = sorted({round_up(ceil_div(count, ceil_div(count, limit)), multiple) for limit in limits})
    return [(*rest, length) for length in lengths for rest in even_shapes(counts[:-1], multiples[:-1], most // length)]


@functools.lru_cache(maxsize=1024)
def in_columns(geometry: Geometry, columns: int) -> list[Brick]:
    """The bricks that a correlating tile of so many columns can take, with their strips.

    Of those that agree in width, number and strips, only the one with the smallest halo is worth weighing.
    """
    found = itertools.chain(_in_patches(geometry, columns), () if geometry.run.slides else _in_lines(geometry, columns))
    extent, smallest = (geometry.batch, *(axis.positions for axis in geometry.axes)), dict[Sizes, Brick]()
    for brick in found:
        if len(brick.strips) * STRIP <= columns:
            kind = brick.count(extent), brick.shape[3], len(brick.strips)
            if kind not in smallest or brick.slots < smallest[kind].slots:
                smallest[kind] = brick
    return list(smallest.values())


def _in_patches(geometry: Geometry, columns: int) -> Iterator[Brick]:
    """A strip is eight positions of eight lines, planes or samples."""
    for across in (2,) if geometry.run.slides else (2, 1, 0):
        multiples = tuple(GROUP if axis in (across, 3) else 1 for axis in range(4))
        for shape in fullest(geometry.shapes(multiples, columns, 1)):
            brick = shaped(geometry, shape)
            yield dataclasses.replace(
                brick, strips=tuple(brick.corners(multiples)), group_step=brick.slot_steps[across]
            )


def _in_lines(geometry: Geometry, columns: int) -> Iterator[Brick]:
    """A pair of strips is consecutive slots, of which those between the brick's lines are idle."""
    line = geometry.axes[2]
    bunch = 4 if line.positions % 4 == 0 else math.gcd(line.positions, 2)  # keeps the results aligned
    for shape in geometry.shapes((1, 1, 1, bunch), columns, _PAIR // 2):
        brick, strips, covered = shaped(geometry, shape, bunch), list[int](), 0
        for start in brick.corners((1, 1, 1, shape[3])):
            while covered < start + shape[3]:
                strips += [first := max(start, covered), first + GROUP]
                covered = first + _PAIR
            if len(strips) * STRIP > columns:
                break
        else:
            yield dataclasses.replace(brick, strips=tuple(strips), group_step=FRAGMENT)


def fullest(shapes: Iterable[Sizes]) -> list[Sizes]:
    """Those at least half as large as the largest."""
    sized = [(math.prod(shape), shape) for shape in shapes]
    most = max(sized, default=(0,))[0]
    return [shape for size, shape in sized if 2 * size >= most]
