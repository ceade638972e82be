"""Where the direct kernels are the right tool, and how they tile a pass. Pure functions that need no device."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from ...core import dtypes
from ...core.dtypes import DType
from ...specs.windows import ConvProblem, Sizes, Window, ceil_div
from .bricks import covering

THREADS = 128  # as in direct.cuh
WARP = 32
# Passes with fewer operations take microseconds whatever the tile, so they share one specialisation.
LEAST_UNROLLED_FLOPS = 2**25

# Channels times filters of a group. Beyond these, tensor cores win in spite of their padding.
_MOST_PAIRS_HALF, _MOST_PAIRS = 16, 64
_MOST_PACK_BYTES = 16
# Registers for a tile's targets and for its taps.
_TILE_REGISTERS, _TAP_REGISTERS = 64, 56
# For those and all its sources. A weight gradient keeps its targets throughout, and would spill beyond this.
_GRAD_WEIGHT_REGISTERS = 224
# Of one tile. They keep compiling under two seconds.
_MOST_PRODUCTS, _MOST_LOADS, _MOST_VISITS = 1800, 128, 7000
# Compiled-in offsets stay far from overflowing.
_MOST_OFFSET = 2**16
# Several waves of a large GPU. Fixed, so that the order of sums depends on shapes alone.
_REDUCING_WARPS = 132 * 48


class Sweep(NamedTuple):
    """What is compiled in about one axis; see direct.cuh. The defaults describe a rolled axis."""

    kernel: int = 0
    stride: int = 1
    dilation: int = 1
    before: int = 0
    tile: int = 1


@dataclasses.dataclass(frozen=True)
class Tile:
    """One thread's work: a box of targets in `planes` channels, and the elements that it moves at once."""

    transposed: bool
    planes: int = 1
    source_pack: int = 1
    target_pack: int = 1
    sweeps: tuple[Sweep, ...] = (Sweep(),) * 3
    shuffles: bool = False  # whether lanes hand each other the sources that their tiles share along W

    @property
    def unrolled_taps(self) -> int:
        return math.prod(sweep.kernel or 1 for sweep in self.sweeps)

    @property
    def targets(self) -> int:
        return self.planes * math.prod(sweep.tile for sweep in self.sweeps)

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        by_axis = {
            f"{name.upper()}_{axis}": value
            for axis, sweep in zip("DHW", self.sweeps, strict=True)
            for name, value in sweep._asdict().items()
        }
        packs = {"SOURCE_PACK": self.source_pack, "TARGET_PACK": self.target_pack}
        return {"TRANSPOSED": self.transposed, "PLANES": self.planes, "SHUFFLES": self.shuffles, **packs, **by_axis}

    def pitch(self, axis: int) -> int:
        sweep = self.sweeps[axis]
        return sweep.dilation if sweep.stride == 1 and (axis < 2 or self.source_pack == 1) else 1

    @property
    def own(self) -> int:
        """The sources from one tile to the next along W."""
        along = self.sweeps[2]
        return along.tile // along.stride if self.transposed else along.tile * along.stride

    def counts(self, window: Window) -> Sizes:
        """How many tiles cover the targets on each axis. With shuffles, a row's tiles must cover its sources too."""
        sources, targets = (window.output, window.input) if self.transposed else (window.input, window.output)
        counts = [covering(targets[axis], sweep.tile, self.pitch(axis)) for axis, sweep in enumerate(self.sweeps)]
        return *counts[:2], max(counts[2], ceil_div(sources[2], self.own) * self.shuffles)

    def span(self, axis: int) -> tuple[int, int]:
        """The first and the last source that the first tile reads on an axis."""
        kernel, stride, dilation, before, tile = self.sweeps[axis]
        reach, last_target = max(kernel - 1, 0) * dilation, (tile - 1) * self.pitch(axis)
        if self.transposed:
            return ceil_div(before - reach, stride), (last_target + before) // stride
        return -before, last_target * stride + reach - before

    def packs(self, axis: int) -> int:
        """How many packs of sources the tile spans on an axis."""
        (first, last), pack = self.span(axis), self.source_pack if axis == 2 else 1
        return (last - first // pack * pack) // (self.pitch(axis) * pack) + 1

    @property
    def loads_in_row(self) -> int:
        return self.own // self.source_pack if self.shuffles else self.packs(2)

    @property
    def rows(self) -> int:
        """Of sources."""
        return self.packs(0) * self.packs(1)

    @property
    def inner_lanes(self) -> range:
        """The lanes that find in their own warp all the neighbours that they need."""
        first, last = self.span(2) if self.shuffles else (0, 0)
        return range(max(0, -(first // self.own)), WARP - max(0, last // self.own))

    def computing_lanes(self, tiles_in_row: int) -> range:
        """The inner lanes or, if that is more, as many whole rows as a warp holds."""
        return max(range(WARP // tiles_in_row * tiles_in_row), self.inner_lanes, key=len)


def applies(problem: ConvProblem, dtype: DType, pass_name: str) -> bool:
    """Whether the direct kernels can do "forward", "grad_input" or "grad_weight" and tensor cores would mostly idle."""
    if not dtypes.is_float(dtype) or max(problem.channels, problem.filters) >= 2**31:
        return False
    channels, filters = problem.channels // problem.groups, problem.filters // problem.groups
    if channels * filters > (_MOST_PAIRS_HALF if dtypes.is_half(dtype) else _MOST_PAIRS):
        return False
    if pass_name == "grad_weight":
        return True
    # A thread adds up a whole window by itself, which is slow and imprecise when windows are huge.
    return problem.window.taps * (channels if pass_name == "forward" else filters) <= 4096


@functools.lru_cache(maxsize=1024)
def choose_tile(problem: ConvProblem, dtype: DType, pass_name: str) -> Tile:
    """Of the tiles that fit in registers and compile quickly, the one with the fewest instructions for each product."""
    transposed, window = pass_name == "grad_input", problem.window
    rolled = Tile(transposed)
    # The rolled tile of an input gradient also visits the taps that a stride skips.
    if problem.flops * (math.prod(window.stride) if transposed else 1) < LEAST_UNROLLED_FLOPS:
        return rolled
    planes = (problem.channels if transposed else problem.filters) // problem.groups
    tiles = (
        Tile(transposed, block, *((outputs, inputs) if transposed else (inputs, outputs)), sweeps, shuffles)
        for inputs, outputs in _packs(window, dtype)
        for block in range(1, min(planes, 4) + 1)
        for sweeps in _sweeps(window, transposed, outputs, may_roll_width=inputs == outputs == 1)
        for shuffles in ((False, True) if sweeps[2].kernel > 1 else (False,))
    )
    most_products = _MOST_PRODUCTS
    if not problem.channels == problem.filters == problem.groups:  # walking several planes takes registers of its own
        most_products = _MOST_PRODUCTS * 2 // (3 * _words(dtype))
    fitting = (tile for tile in tiles if _products(tile) <= most_products and _fits(tile, dtype))
    if pass_name == "grad_weight":
        fitting = (tile for tile in fitting if _all_registers(tile, dtype) <= _GRAD_WEIGHT_REGISTERS)
    return min(fitting, key=lambda tile: _cost(tile, planes, window, dtype), default=rolled)


def splits_of(rounds: int, warps_per_split: int, affordable: int) -> int:
    """Into how many parts the weight gradient's sum is split. A single part needs no scratch memory."""
    return max(1, min(_REDUCING_WARPS // warps_per_split, affordable, rounds))


def _packs(window: Window, dtype: DType) -> list[tuple[int, int]]:
    """Each length for the output's packs, after the longest for the input's that keeps every tile's aligned."""
    longest = _MOST_PACK_BYTES // dtype.itemsize
    lengths = [length for length in (8, 4, 2, 1) if math.gcd(longest, window.output[2]) % length == 0]
    pairs = [(math.gcd(longest, window.input[2], length * window.stride[2]), length) for length in lengths]
    return list(dict.fromkeys([*((inputs, outputs) for inputs, outputs in pairs if inputs >= outputs), (1, 1)]))


def _sweeps(window: Window, transposed: bool, outputs: int, may_roll_width: bool) -> list[tuple[Sweep, ...]]:
    """Every way to roll the leading axes and tile the others."""
    options = []
    for axis, geometry in enumerate(zip(window.kernel, window.stride, window.dilation, window.before, strict=True)):
        kernel, stride, _, _ = geometry
        lengths = (outputs,) if axis == 2 else (1, 2, 4, 8)[: 3 + (axis == 1 and outputs < 8)] if kernel > 1 else (1,)
        options.append([Sweep(*geometry, length * (stride if transposed else 1)) for length in lengths])
    return [
        (Sweep(),) * rolled + unrolled
        for rolled in range(4 if may_roll_width else 3)
        for unrolled in itertools.product(*options[rolled:])
    ]


def _products(tile: Tile) -> float:
    spread = math.prod(sweep.stride for sweep in tile.sweeps) if tile.transposed else 1
    return tile.targets * tile.unrolled_taps / spread


def _words(dtype: DType) -> int:
    """The registers that one sum takes."""
    return dtypes.accumulator(dtype).itemsize // 4


def _all_registers(tile: Tile, dtype: DType) -> int:
    sources = tile.rows * tile.loads_in_row * ceil_div(tile.source_pack * dtype.itemsize, 4)
    return sources + (tile.targets + tile.planes * tile.unrolled_taps) * _words(dtype)


def _fits(tile: Tile, dtype: DType) -> bool:
    words, rows = _words(dtype), tile.rows
    return (
        all(max(sweep.stride, sweep.dilation, abs(sweep.before)) <= _MOST_OFFSET for sweep in tile.sweeps)
        and tile.targets * words <= _TILE_REGISTERS
        and tile.planes * tile.unrolled_taps * words <= _TAP_REGISTERS
        and tile.packs(2) * tile.source_pack * words <= 48
        and rows * tile.packs(2) <= _MOST_LOADS
        and (not tile.shuffles or (len(tile.inner_lanes) >= WARP // 2 and tile.own * words <= 48))
        and rows * tile.targets * tile.sweeps[2].kernel <= _MOST_VISITS
    )


def _cost(tile: Tile, planes: int, window: Window, dtype: DType) -> float:
    """About the issue slots spent for each useful product. A load also pays for its address and its time in L1."""
    along = tile.sweeps[2]
    # That time goes by how far apart the lanes' packs lie, gaps included.
    row = tile.loads_in_row * (8 + min(tile.own * dtype.itemsize, 128) / 2)
    if tile.shuffles:
        first, last = tile.span(2)
        row += 2 * _words(dtype) * sum(not 0 <= source < tile.own for source in range(first, last + 1, tile.pitch(2)))
    steps = window.taps // tile.unrolled_taps
    step = _products(tile) + tile.rows * row + 4 * tile.planes * tile.unrolled_taps + 20
    gaps = tile.targets * (min(along.tile / tile.target_pack, 8) - 1) * dtype.itemsize  # in what its stores touch
    return (
        (steps * step + gaps + 150)
        / (tile.targets * len(tile.inner_lanes))
        * tile.planes
        * ceil_div(planes, tile.planes)
    )
