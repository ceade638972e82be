"""The specialisations of the line kernels, and how a brick's lines lie in shared memory; see lines.cuh."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...specs.windows import ConvProblem, Sizes, ceil_div, round_up
from . import tile_products
from .bricks import covering
from .structs import dot
from .tile_products import Phase, Product
from .tile_shapes import CHUNK_BYTES

ITEMSIZE, CHUNK = 2, 8
STEP = 16  # source lines in a product
_BANK_BYTES = 128
# Beyond these, a stretch would not fit the registers, or would take too long to compile.
_MOST_TAPS, _MOST_STRIDE, _MOST_REACH = 7, 2, 512
# Of a thread: its sums, and those with the operands of a step.
_MOST_SUMS, _MOST_REGISTERS = 144, 194
_MOST_PHASES = 4  # as in line_correlate.cu


@dataclasses.dataclass(frozen=True)
class LineTile:
    """The constants of a kernel. Taps, stride and dilation are those along W."""

    taps: int
    stride: int
    spread: int
    dilation: int
    lead: int
    source_count: int  # elements in one copy
    target_count: int  # in one store, or one copy of the output gradient
    filters: int  # of a warp
    stretch: int  # in positions
    line_tiles: int = 0  # of a warp; only a weight gradient has them
    ragged: bool = False  # whether its lines end within a stretch
    phased: bool = False  # whether it has several phases along D and H

    @property
    def reduces(self) -> bool:
        return self.line_tiles > 0

    @property
    def kernel(self) -> str:
        return "line_grad_weight" if self.reduces else "line_correlate"

    @property
    def staging_bytes(self) -> int:
        """Of a warp, as in line_store.cuh."""
        return 4 * 8 * self.stretch * ITEMSIZE + 80

    @property
    def sums(self) -> int:
        """Of a thread, without those of the bias gradient."""
        return self.filters // 2 * (self.line_tiles * self.taps if self.reduces else self.stretch // 2)

    @property
    def resident_warps(self) -> int:
        """As many as the registers allow."""
        return 12 if self.reduces and self.sums <= 72 else 8

    @functools.cached_property
    def reads(self) -> list[int]:
        """The element of a line for each position of a stretch and each tap that meets it."""
        pairs = itertools.product(range(self.stretch), range(self.taps))
        places = (self.lead + position * self.stride + tap * self.dilation for position, tap in pairs)
        return [place // self.spread for place in places if place % self.spread == 0]

    @functools.cached_property
    def loads(self) -> int:
        """For a stretch of one line."""
        return len({element // CHUNK for element in self.reads})

    @functools.cached_property
    def span(self) -> int:
        """Of those loads, in elements."""
        return round_up((self.lead + (self.stretch - 1) * self.stride + self.reach) // self.spread + 1, CHUNK)

    @property
    def stretch_bytes(self) -> int:
        """From one stretch's source to the next."""
        return self.stretch * self.stride // self.spread * ITEMSIZE

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def constants(self) -> dict[str, int]:
        constants = {name.upper(): getattr(self, name) for name in self.__dataclass_fields__}
        return constants | {"MOST_WARPS": self.resident_warps}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A pass as the line kernels see it. Its phases are those along D and H."""

    problem: ConvProblem
    pass_name: str

    @functools.cached_property
    def product(self) -> Product:
        if self.pass_name == "grad_input":
            return tile_products.grad_input(self.problem)
        return tile_products.forward(self.problem, False)

    @functools.cached_property
    def phases(self) -> list[Phase]:
        return list(itertools.product(*self.product.axes[:2]))

    @functools.cached_property
    def spacing(self) -> Sizes:
        """A brick takes every so many planes and lines, so that a dilated layer looks dense to it."""
        along = zip(self.phases[0], self.product.most_taps, strict=False)
        return tuple(axis.dilation if axis.stride == 1 and taps > 1 else 1 for axis, taps in along)

    @functools.cached_property
    def positions(self) -> Sizes:
        """Of the largest phase."""
        return *(max(axis.positions for axis in phases) for phases in self.product.axes[:2]), self.product.target[2]

    @property
    def covers_target(self) -> bool:
        """Whether the phases write every result."""
        along = zip(self.product.axes[:2], self.product.target, strict=False)
        return all(sum(axis.positions for axis in phases) == size for phases, size in along)

    @property
    def source_width(self) -> int:
        return (self.problem.window.output if self.pass_name == "grad_input" else self.problem.window.input)[2]

    @functools.cached_property
    def _along_lines(self) -> tuple[int, int, int]:
        """The stride, the spread, and where the first position's first tap reads."""
        window = self.problem.window
        if self.pass_name == "grad_input":
            return 1, window.stride[2], -window.transposed().before[2]
        return window.stride[2], 1, -window.before[2]

    @property
    def line_start(self) -> int:
        """The first element that is copied. It starts a chunk."""
        _, spread, start = self._along_lines
        return start // (spread * CHUNK) * CHUNK

    def tiles(self) -> Iterator[LineTile]:
        """Those that can compute it."""
        window, (stride, spread, start) = self.problem.window, self._along_lines
        taps, width = window.kernel[2], self.product.target[2]
        if taps > _MOST_TAPS or window.stride[2] > _MOST_STRIDE or window.extent[2] > _MOST_REACH:
            return
        if not 0 < len(self.phases) <= _MOST_PHASES:
            return
        along = taps, stride, spread, window.dilation[2] if taps > 1 else 1, start - spread * self.line_start
        counts = math.gcd(self.source_width, CHUNK), math.gcd(width, CHUNK)
        # A weight gradient's lanes would meet in the banks if their stretches spanned more than 32 bytes.
        forms = (
            [(16 // stride, count) for count in (1, 2, 3)] if self.pass_name == "grad_weight" else [(16, 0), (32, 0)]
        )
        for filters in range(8, min(32, round_up(self.product.rows, 8)) + 1, 8):
            for stretch, line_tiles in forms:
                tile = LineTile(*along, *counts, filters, stretch, line_tiles, phased=len(self.phases) > 1)
                if tile.sums <= _MOST_SUMS and tile.sums + 2 * len(set(tile.reads)) <= _MOST_REGISTERS:
                    yield dataclasses.replace(tile, ragged=tile.reduces and width % tile.stretch > 0)

    def brick_grid(self, shape: Sizes, tile: LineTile) -> Sizes:
        """How many bricks of `shape` planes, lines and stretches cover a sample."""
        return tuple(map(covering, self.positions, (*shape[:2], shape[2] * tile.stretch), (*self.spacing, 1)))


class Sheets(NamedTuple):
    """The source lines of one brick and channel. Pitches are in bytes of shared memory."""

    shape: Sizes  # planes, lines and elements
    step: Sizes  # in the source, along D and H
    pitch: Sizes  # of a channel, a plane and a line
    position_pitch: Sizes
    tap_pitch: Sizes


@functools.lru_cache(maxsize=8192)
def sheets(phase: Phase, spacing: Sizes, lengths: Sizes, width: int) -> Sheets:
    """For `lengths` positions along D and H. Lines that follow each other in a product lie in different banks."""
    counts, steps, position_slots, tap_slots = [], [], [], []
    for axis, apart, length in zip(phase, spacing, lengths, strict=True):
        advance, dilation = axis.stride * apart * (length > 1), axis.dilation * (axis.taps > 1)
        steps.append(step := math.gcd(advance, dilation) or 1)
        position_slots.append(advance // step)
        tap_slots.append(dilation // step)
        counts.append(((length - 1) * advance + (axis.taps - 1) * dilation) // step + 1)
    line = _padded(width * ITEMSIZE, CHUNK_BYTES, 2 * CHUNK_BYTES)
    plane = _padded(counts[1] * line, phase[1].taps * line, _BANK_BYTES)
    channel = _padded(counts[0] * plane, phase[0].taps * plane, _BANK_BYTES)
    position_pitch, tap_pitch = ((d * plane, h * line) for d, h in (position_slots, tap_slots))
    return Sheets((*counts, width), tuple(steps), (channel, plane, line), position_pitch, tap_pitch)


def source_sheets(geometry: Geometry, phase: Phase, tile: LineTile, shape: Sizes) -> Sheets:
    width = (shape[2] - 1) * tile.stretch_bytes // ITEMSIZE + tile.span
    return sheets(phase, geometry.spacing, shape[:2], width)


def gradient_sheets(geometry: Geometry, tile: LineTile, shape: Sizes) -> Sheets:
    """Its stretches follow each other without gaps. Its rows fill the banks that a step's four stretches leave."""
    line = shape[2] * tile.stretch * ITEMSIZE
    gap = CHUNK_BYTES if tile.stretch > CHUNK else 4 * CHUNK_BYTES
    pitch = _padded(shape[0] * shape[1] * line, gap, 2 * gap), shape[1] * line, line
    return Sheets((*shape[:2], shape[2] * tile.stretch), geometry.spacing, pitch, pitch[1:], (0, 0))


def in_bank_order(shape: Sizes, at_once: int, reads: Sequence[tuple[Sizes, Sizes]]) -> list[Sizes]:
    """A brick's stretches, of which shared memory serves some `at_once`. Those should lie in different banks.

    Each of the `reads` has a stretch's pitches along D, H and W, and the offsets of the lanes that read it.
    """

    def banks(place: Sizes) -> set[tuple[int, int]]:
        starts = [
            (index, dot(place, pitch) + offset) for index, (pitch, offsets) in enumerate(reads) for offset in offsets
        ]
        return {(index, start % _BANK_BYTES) for index, start in starts}

    left = {place: banks(place) for place in itertools.product(*map(range, shape))}
    order, unmatched = list[Sizes](), list[Sizes]()
    while left:
        team, taken = list[Sizes](), set[tuple[int, int]]()
        for place, claimed in left.items():
            if len(team) < at_once and taken.isdisjoint(claimed):
                team.append(place)
                taken |= claimed
        is_whole = len(team) == at_once
        for place in team if is_whole else team[:1]:
            del left[place]
            (order if is_whole else unmatched).append(place)
    return order + unmatched


def together(count: int) -> int:
    """How many pieces a thread copies at once, and in how many channels, if a piece has `count` elements."""
    return 4 if count == 1 else 1


def taps_of(phase: Phase) -> int:
    return phase[0].taps * phase[1].taps


def steps_of(phase: Phase, channels: int, stage_channels: int) -> int:
    """Each stage fills up its last step with zeros."""
    stages, rest = divmod(channels, stage_channels)
    return stages * ceil_div(stage_channels * taps_of(phase), STEP) + ceil_div(rest * taps_of(phase), STEP)


def _padded(size: int, remainder: int, modulus: int) -> int:
    return size + (remainder - size) % modulus
