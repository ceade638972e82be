"""Cutting the results of pooling and resampling into a slab for each block: the host's side of gather.cuh."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from typing import NamedTuple

from ...core.dtypes import DType
from ...specs.resampling import AxisMap
from ...specs.windows import Sizes, ceil_div, round_up
from ..launch import BLOCK, DEVICE_THREADS, Launch, kernel
from ..launch.teams import WARP, team_for

VOLUMES, _ALIGNMENT = 4, 16  # as in gather.cuh
_SHARED_BYTES = 44 * 1024  # leaves room for five blocks on a multiprocessor of an H100
_WANTED_BLOCKS = 3 * 132  # few, since every slab has a fixed cost
_MOST_JOBS_EACH = 8
_LEAST_TAPS_EACH = 8
_LEAST_PART, _MOST_PARTS = 1024, 65535
_LEAST_STAGED_JOBS = 16  # larger windows have rows long enough to be read in place
_MOST_STAGED_FOR_A_TAP = 4  # beyond this, windows skip most of what would be copied


class Bytes(NamedTuple):
    """What a kernel keeps in shared memory for each element read, each one written, and each coordinate of a slab."""

    source: int
    result: int
    table: int = 0


@dataclasses.dataclass(frozen=True)
class Crew:
    across: int
    down: int
    team: int

    @classmethod
    def of(cls, members: int, taps: Sizes) -> Crew:
        across = team_for(taps[-1], members)
        return cls(across, members // across, min(members, BLOCK))


@dataclasses.dataclass(frozen=True)
class Side:
    size: Sizes
    pitch: Sizes = ()
    room: int = 0
    copiers: int = 0

    @classmethod
    def staged(cls, size: Sizes, depth: int, box: Sizes, cut: int) -> Side:
        """For boxes of `depth` volumes that are whole along the axes after `cut`."""
        pitches, room = [], box[-1]
        for axis, count in (2, box[1]), (1, box[0]), (0, depth):
            pitches.append(room + (math.prod(size[axis:]) - room) % _ALIGNMENT)
            room = pitches[-1] * count
        runs = math.prod((depth, *box)[: cut + 1])
        copiers = max(BLOCK // team_for(runs, BLOCK), WARP // 2)
        return cls(size, tuple(reversed(pitches)), round_up(room + _ALIGNMENT - 1, _ALIGNMENT), copiers)


@dataclasses.dataclass(frozen=True)
class Slabs:
    volumes: int
    depth: int
    shape: Sizes
    counts: Sizes
    cut: int
    source: Side
    result: Side
    crew: Crew = Crew(1, 1, 1)
    shared_bytes: int = 0
    part: int = 0

    @property
    def staged(self) -> int:
        return int(self.shared_bytes > 0)

    @property
    def jobs(self) -> int:
        return self.depth // VOLUMES * math.prod(self.shape)

    @property
    def splits(self) -> int:
        """How many arrays of partial results there are, or 1 for final results."""
        if self.part:
            return ceil_div(self.source.size[-1], self.part)
        return self.crew.across * self.crew.down // self.crew.team

    def prepared(self, file: str, name: str, *values: object, **constants: int | DType) -> Launch:
        """The kernel's last parameter is this plan."""
        grid = ceil_div(self.volumes, self.depth) * math.prod(self.counts), self.splits
        function = kernel(file, name, **constants, STAGED=self.staged)
        return function.prepared(grid, BLOCK, *values, self, shared_bytes=self.shared_bytes)


def plan(
    volumes: int, axes: tuple[AxisMap, ...], adjoint: bool, taps: Sizes, each: Bytes, may_split: bool = True
) -> Slabs:
    """For results that read about `taps` elements of the stretches that `axes` give: staged, where that suits."""
    sources, results = zip(*(axis.sizes(adjoint) for axis in axes), strict=True)
    extents = (ceil_div(volumes, VOLUMES), *results)
    jobs, tap_count = math.prod(extents), math.prod(taps)

    def slabs(cut: int, thickness: int, staged: bool, part: int = 0) -> Slabs:
        sizes = (1,) * (cut + 1) + (thickness,) + extents[cut + 2 :]
        depth, shape = sizes[0] * VOLUMES, sizes[1:]
        layout = volumes, depth, shape, tuple(map(ceil_div, results, shape)), cut
        if not staged:
            return Slabs(*layout, Side(sources), Side(results))
        box = tuple(axes[axis].most_read(shape[axis], adjoint) if axis <= cut else sources[axis] for axis in range(3))
        box = (1, 1, part) if part else box
        source, result = Side.staged(sources, depth, box, cut), Side.staged(results, depth, shape, cut)
        size = source.room * each.source + (sum(shape) + adjoint * sum(box)) * each.table
        size += result.room * each.result * (2 if part else 1)  # partial sums of a half type are twice as wide
        return Slabs(*layout, source, result, shared_bytes=size, part=part)

    def members_for(crews: int, threads: int) -> int:
        """The largest power of two for which there are threads and taps enough."""
        return 1 << max(min(threads // crews, tap_count // _LEAST_TAPS_EACH).bit_length() - 1, 0)

    def most_jobs(team: int) -> int:
        """Enough for half a block's threads, and more once there are blocks enough."""
        return min(max(jobs // _WANTED_BLOCKS, BLOCK // (2 * team), 1), _MOST_JOBS_EACH * BLOCK)

    def largest(most: int, staged: bool) -> Slabs | None:
        def too_large(cut: int, thickness: int) -> bool:
            candidate = slabs(cut, thickness, staged)
            return candidate.jobs > most or candidate.shared_bytes > _SHARED_BYTES

        for cut, extent in enumerate(extents, -1):
            thicknesses = range(1, min(extent, most) + 1)
            if thickest := bisect.bisect(thicknesses, False, key=functools.partial(too_large, cut)):
                return slabs(cut, ceil_div(extent, ceil_div(extent, thickest)), staged)  # of about equal sizes
        return None

    # One window over a whole row is contiguous however large it is, so it is staged, in parts if need be.
    is_global = not adjoint and sources == (1, 1, tap_count) and results == (1, 1, 1)
    is_global &= (axes[-1].offset, axes[-1].width) == (0, tap_count)
    most_part = _SHARED_BYTES // (VOLUMES * each.source) - 4 * _ALIGNMENT
    part = min(max(jobs * tap_count // _WANTED_BLOCKS, _LEAST_PART), most_part)
    if is_global and part < tap_count <= part * _MOST_PARTS:
        return dataclasses.replace(slabs(2, 1, True, part), crew=Crew.of(BLOCK, taps))

    # Read in place, strided windows get a row's worth of lanes, which then read neighbouring taps.
    members = max(members_for(jobs, DEVICE_THREADS), team_for(taps[-1]) if sources[-1] > 1.25 * results[-1] else 1)
    if members <= BLOCK and math.prod(sources) <= _MOST_STAGED_FOR_A_TAP * math.prod(results) * tap_count:
        staged = largest(most_jobs(members_for(1, BLOCK)), True)
        if staged and (is_global or staged.jobs >= min(_LEAST_STAGED_JOBS, jobs)):
            return dataclasses.replace(staged, crew=Crew.of(members_for(staged.jobs, BLOCK), taps))
    crew = Crew.of(members if may_split else min(members, BLOCK), taps)
    in_place = largest(min(most_jobs(crew.team), _MOST_JOBS_EACH * BLOCK // crew.team), False)
    assert in_place  # one job always fits
    return dataclasses.replace(in_place, crew=crew)
