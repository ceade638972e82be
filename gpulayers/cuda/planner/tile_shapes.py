"""The specialisations of the tile engine: which exist, and what each needs of a multiprocessor."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...specs.windows import ceil_div
from ..devices import Device

CHUNK_BYTES, UNIT_BYTES = 16, 32  # as in tile.cuh
CHAIN_PRODUCTS = 4096  # as in mma.cuh
# The driver keeps this much shared memory for each block.
_RESERVED_SHARED_BYTES = 1024
# A thread's sums may fill a little over half of its registers.
_MOST_SUM_REGISTERS = 144


class Math(enum.IntEnum):
    """As in mma.cuh."""

    HALF, TF32, SPLIT, DOUBLE, SINGLE = range(5)

    @property
    def is_strict(self) -> bool:
        return self not in (Math.HALF, Math.TF32)

    @property
    def cuts(self) -> bool:
        """Whether tensor cores cut its sums towards zero, so that chains of products must stay short."""
        return self not in (Math.DOUBLE, Math.SINGLE)


class Shape(NamedTuple):
    rows: int
    columns: int
    warps_m: int
    warps_n: int


class Run(NamedTuple):
    """The taps that a halo kernel unrolls. With two phases, they feed even and odd results of a line in turn."""

    taps: int = 1
    phases: int = 1
    first_phase: int = 0
    slides: bool = False  # whether they lie along H, so that neighbouring lines share what they load

    @property
    def axes(self) -> tuple[int, ...]:
        """The order in which taps are numbered."""
        return (0, 2, 1) if self.slides else (0, 1, 2)

    def shift(self, tap: int) -> int:
        """How much further along the source a tap reads than the first, with two phases."""
        return (tap + self.first_phase + 1) // 2 - self.first_phase

    @property
    def reach(self) -> int:
        return self.shift(self.taps - 1)


SLIDING = Run(3, slides=True)
SLIDING_STEPS = 8  # as in halo_grad_weight.cu


def _shapes(*entries: tuple[int, int, int, int]) -> tuple[Shape, ...]:
    return tuple(Shape(*entry) for entry in entries)


# By whether the arithmetic is strict. The first with enough rows, or else the last, serves all small problems.
USUAL_SHAPES = {
    False: _shapes((16, 256, 1, 4), (32, 256, 1, 4), (64, 256, 1, 4), (128, 128, 2, 2)),
    True: _shapes((16, 128, 1, 4), (32, 128, 1, 4), (64, 64, 2, 2)),
}
# These fit odd channel counts, fill the last wave of blocks, or load less for each product.
_CORRELATING_SHAPES = {
    False: _shapes(
        *((144, 256, 3, 4), (64, 128, 2, 2), (64, 192, 1, 4), (128, 160, 4, 2), (128, 192, 2, 4), (192, 192, 2, 4)),
        (128, 256, 2, 4),
    ),
    True: _shapes((16, 256, 1, 4), (32, 256, 1, 8), (64, 128, 2, 4), (128, 128, 4, 2), (128, 80, 8, 1)),
}
_REDUCING_SHAPES = {
    False: _shapes(
        (32, 32, 2, 2), (64, 96, 2, 2), (64, 128, 2, 2), (64, 192, 1, 4), (192, 192, 2, 4), (128, 256, 2, 4)
    ),
    True: _shapes((32, 32, 2, 2), (64, 128, 2, 4), (128, 128, 4, 2)),
}
_WARPGROUP_SHAPES = _shapes((64, 256, 4, 1), (128, 128, 4, 1), (128, 256, 8, 1))

# Of shapes with the same size, a halo tile takes the first whose sums fit the registers. A weight gradient's columns
# suit 27, 9 or a few taps of 16 channels.
_HALO_SHAPES = {
    "correlating": _shapes(
        *((16, 512, 1, 4), (16, 1024, 1, 8), (32, 256, 1, 4), (32, 512, 1, 4), (32, 512, 1, 8), (32, 1024, 1, 8)),
        *((48, 512, 1, 8), (64, 128, 2, 2), (64, 256, 2, 2), (64, 256, 2, 4), (64, 512, 2, 4), (128, 256, 4, 2)),
    ),
    "correlating strict": _shapes(
        (16, 256, 1, 4), (16, 256, 1, 8), (32, 128, 1, 4), (32, 128, 2, 4), (32, 256, 1, 8), (64, 128, 2, 4)
    ),
    "correlating wgmma": _shapes(
        (64, 128, 4, 1), (64, 256, 4, 1), (64, 256, 4, 2), (64, 384, 4, 3), (64, 512, 4, 2), (128, 256, 4, 2)
    ),
    "correlating sliding": _shapes(
        (16, 512, 1, 4), (16, 1024, 1, 8), (32, 256, 1, 4), (32, 512, 1, 4), (32, 1024, 1, 8)
    ),
    "correlating sliding wgmma": _shapes((32, 512, 1, 8), (32, 1024, 1, 8)),
    "reducing": _shapes(
        *((16, 192, 1, 4), (16, 448, 1, 4), (16, 896, 1, 8), (32, 128, 1, 4), (32, 192, 1, 4), (32, 320, 1, 4)),
        *((32, 448, 1, 4), (32, 896, 1, 8), (64, 128, 2, 2), (64, 448, 2, 4), (64, 576, 2, 6), (128, 288, 4, 2)),
    ),
    "reducing strict": _shapes((16, 432, 1, 9), (32, 288, 2, 6), (64, 144, 4, 3)),
    "reducing wgmma": _shapes((64, 256, 1, 4), (64, 512, 1, 8), (64, 576, 1, 12), (128, 256, 1, 8)),
    "reducing sliding": _shapes((16, 448, 1, 4), (16, 896, 1, 8), (32, 448, 1, 4), (32, 896, 1, 8)),
    "reducing sliding wgmma": _shapes((32, 448, 1, 4), (32, 896, 1, 8), (64, 576, 1, 12)),
}


@dataclasses.dataclass(frozen=True)
class Tile:
    """The constants of a kernel that correlates or, for a weight gradient, `reduces` over positions."""

    reduces: bool
    math: Math
    itemsize: int
    shape: Shape
    steps: int = 1  # units of the reduction in a stage
    stages: int = 3
    resident: int = 1  # blocks on a multiprocessor
    warpgroups: bool = False
    chains: bool = False  # whether it correlates in several chains of products; one that `reduces` always can
    # Only the halo kernels have these.
    buffer_bytes: int = 0
    run: Run = Run()  # noqa: RUF009  (it is immutable)
    in_place: bool = False  # whether the output gradient's lines are whole chunks, which it copies as they are

    @property
    def halo(self) -> bool:
        return self.buffer_bytes > 0

    @property
    def kernel(self) -> str:
        return f"{'halo' if self.halo else 'tile'}_{'grad_weight' if self.reduces else 'correlate'}"

    @property
    def unit(self) -> int:
        return UNIT_BYTES // self.itemsize

    @property
    def warps(self) -> int:
        return self.shape.warps_m * self.shape.warps_n

    @property
    def sum_registers(self) -> int:
        words = {Math.SPLIT: 3, Math.DOUBLE: 2, Math.SINGLE: 2}.get(self.math, 1)
        return self.shape.rows * self.shape.columns * self.run.phases * words // (32 * self.warps)

    @property
    def stage_bytes(self) -> int:
        rows, columns = self.shape.rows, self.shape.columns
        if self.reduces:
            return self.steps * planes_bytes(rows) + 64 + columns // self.unit * planes_bytes(self.steps * self.unit)
        return self.steps * (planes_bytes(rows) + planes_bytes(columns))

    @property
    def staging_bytes(self) -> int:
        """STAGING_BYTES in tile_store.cuh, for all warps."""
        return 0 if self.reduces else self.warps * 16 * 32 * max(self.itemsize, 4)

    @property
    def shared_bytes(self) -> int:
        return self.staging_bytes + 2 * self.buffer_bytes if self.halo else self.stages * self.stage_bytes

    @property
    def totals_bytes(self) -> int:
        """Of the float32 sums that a block puts aside between chains."""
        return 4 * self.shape.rows * self.shape.columns * self.run.phases if self.chains else 0

    @property
    def constants(self) -> dict[str, int]:
        shape, run = self.shape, self.run
        return {
            **{"TILE_M": shape.rows, "TILE_N": shape.columns, "WARPS_M": shape.warps_m, "WARPS_N": shape.warps_n},
            **{"STEPS": self.steps, "STAGES": self.stages, "SHARED_BYTES": self.shared_bytes},
            **{"MATH": self.math, "RESIDENT": self.resident, "WARPGROUPS": self.warpgroups, "CHAINS": self.chains},
            **{"HALO": self.halo, "BUFFER_BYTES": self.buffer_bytes, "IN_PLACE": self.in_place},
            **{"RUN": run.taps, "PHASES": run.phases, "FIRST_PHASE": run.first_phase, "SLIDES": run.slides},
        }


def usual_shape(math: Math, rows: int) -> Shape:
    shapes = USUAL_SHAPES[math.is_strict]
    return next((shape for shape in shapes if shape.rows >= rows), shapes[-1])


@functools.cache
def tiles(reduces: bool, math: Math, itemsize: int, device: Device, chains: bool = False) -> tuple[Tile, ...]:
    """Every plain tile that the device has room for; of each shape the one with the longest stages first."""
    strict = math.is_strict
    shapes = USUAL_SHAPES[strict]
    if math != Math.SINGLE:  # its shuffles take the same time in any tile
        shapes += (_REDUCING_SHAPES if reduces else _CORRELATING_SHAPES)[strict]
    drafts = [Tile(reduces, math, itemsize, shape, chains=chains) for shape in shapes]
    if device.compiles_wgmma and not (reduces or strict):
        drafts += [dataclasses.replace(drafts[0], shape=shape, warpgroups=True) for shape in _WARPGROUP_SHAPES]
    return tuple(
        tile for draft in drafts if draft.sum_registers <= _MOST_SUM_REGISTERS for tile in _pipelines(draft, device)
    )


@functools.cache
def halo_tiles(reduces: bool, math: Math, itemsize: int, device: Device, run: Run) -> tuple[Tile, ...]:
    """Their two buffers take all the shared memory that there is, with about eight warps on a multiprocessor."""
    if run.slides and math != Math.HALF:
        return ()
    family = ("reducing" if reduces else "correlating") + " sliding" * run.slides
    offered = [(shape, False) for shape in _HALO_SHAPES[f"{family} strict" if math.is_strict else family]]
    if device.compiles_wgmma and (math == Math.HALF or (math == Math.TF32 and not reduces)):
        offered += [(shape, True) for shape in _HALO_SHAPES[f"{family} wgmma"]]
    found: dict[tuple[int, int, bool], Tile] = {}
    for shape, warpgroups in offered:
        draft = Tile(reduces, math, itemsize, shape, stages=2, warpgroups=warpgroups, run=run)
        if math != Math.SINGLE and draft.sum_registers <= (_MOST_SUM_REGISTERS if draft.warps <= 8 else 96):
            resident = max(1, 8 // draft.warps)
            buffer_bytes = (shared_room(device, resident) - draft.staging_bytes) // 256 * 128
            tile = dataclasses.replace(draft, resident=resident, buffer_bytes=buffer_bytes)
            found.setdefault((shape.rows, shape.columns, warpgroups), tile)
    return tuple(found.values())


def shared_room(device: Device, resident: int) -> int:
    return (device.shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES


def _pipelines(draft: Tile, device: Device) -> Iterator[Tile]:
    """Blocks that share a multiprocessor hide each other's barriers, so that comes before long stages."""
    other_registers = 96 if not draft.math.cuts and draft.itemsize == 4 else 64  # widened or shuffled operands
    other_registers += 16 * (draft.chains and not draft.math.is_strict)
    # Twelve warps leave room for 96 sums only in the leanest loop.
    lean = not (draft.reduces or draft.math.is_strict)
    for resident in range(ceil_div(12 if draft.sum_registers <= (96 if lean else 64) else 8, draft.warps), 0, -1):
        if resident * draft.warps * 32 * (draft.sum_registers + other_registers) > 2**16:
            continue
        room = shared_room(device, resident)
        fitting = [
            dataclasses.replace(tile, stages=min(room // tile.stage_bytes, 6), resident=resident)
            for tile in (dataclasses.replace(draft, steps=steps) for steps in (4, 2, 1))
            if 3 * tile.stage_bytes <= room
        ]
        if fitting:
            yield from fitting[:1] + [tile for tile in fitting[1:] if tile.steps > 1]
            return


def planes_bytes(rows: int) -> int:
    """Planes::BYTES in pipeline.cuh."""
    return 2 * ((rows + 3) // 8 * 128 + 64)
