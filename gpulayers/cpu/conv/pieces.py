"""Cutting a convolution into blocks whose columns fit the cache and the workspace."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from ...core import dtypes
from ...core.arrays import Array
from ...core.dtypes import DType
from ...core.schedules import schedule
from ...core.tracing import Span
from ...specs.windows import Sizes, Window, ceil_div, pieces, round_up
from .. import threads
from ..columns import meets_no_voxel_twice, unbuffered, unfold_into
from .folding import ONLY_TAP, SAMPLES_FIRST, add_fold, covers_once, set_to_fold
from .products import multiply

# Columns of this size are still in the last-level cache when the product reads them.
_CACHE_BYTES = 4 * 2**20
# With fewer positions, a product spends its time on reading the weights.
_LEAST_POSITIONS = 1024
# Threads take whole blocks if there is at least this much for each.
_LEAST_SHARED_POSITIONS, _LEAST_SHARED_BYTES = 384, 2**20
# Twice as many blocks take this much longer. With many blocks for each thread, any cut is even enough.
_COST_OF_ROUND, _MANY_ROUNDS = 0.08, 16
_NANOSECONDS_PER_ENTRY = 0.4
# From this size on, a 1x1 convolution multiplies each sample where it lies and does not gather several.
_LARGE_SAMPLE_BYTES = 2**16
_LINE_BYTES, _LINE = 64, 16  # a cache line, and its elements in float32
_TINY = 2**14  # elements, for which finding a line's start takes longer than it saves


class Block(NamedTuple):
    groups: slice
    samples: slice
    box: tuple[slice, ...]

    @property
    def shape(self) -> Sizes:
        return tuple(cut.stop - cut.start for cut in (self.groups, self.samples, *self.box))


def blocks(groups: int, batch: int, grid: Sizes, most_positions: int) -> Iterator[Block]:
    """Covers every group's positions, largest block first: whole groups, else samples, planes, rows or parts of one."""
    for cut, (samples, *box), _ in pieces(groups, (batch, *grid), most_positions):
        yield Block(cut, samples, tuple(box))


def preferred_positions(bytes_per_position: int) -> int:
    return max(_CACHE_BYTES // bytes_per_position, _LEAST_POSITIONS)


class Cut(NamedTuple):
    """One side's share of a block."""

    groups: slice
    shape: Sizes  # of the block: groups, samples and a box of positions
    voxels: tuple[slice, ...]  # the index of those that the block meets
    window: Window  # over those voxels
    positions: int  # in all its samples
    pitch: int  # between rows of its columns
    by_tap: Sizes  # its columns as (groups, channels, *kernel, samples, *box)
    is_first: bool  # among its groups' blocks

    @classmethod
    def of(cls, block: Block, window: Window) -> Cut:
        box, part = _crop(window, tuple((cut.start, cut.stop) for cut in block.box))
        shape, positions = block.shape, math.prod(block.shape[1:])
        pitch = _pitch(positions)
        voxels, by_tap = (block.groups, block.samples, slice(None), *box), (shape[0], -1, *window.kernel, *shape[1:])
        is_first = not any(cut.start for cut in (block.samples, *block.box))
        return cls(block.groups, shape, voxels, part, positions, pitch, by_tap, is_first)


def _pitch(positions: int) -> int:
    """An odd number of cache lines, so that rows start on a line and do not crowd a few cache sets."""
    return positions if positions < 8 * _LINE else round_up(positions, _LINE) | _LINE


class Blocks(NamedTuple):
    """Each block's cuts of two sides. With fewer than two `threads` for whole blocks, each step is split instead."""

    cuts: Iterable[tuple[Cut, Cut]]
    threads: int
    cut_axes: Sizes  # along which samples are cut

    def run(self, work: Callable[[Cut, Cut], None]) -> None:
        threads.each(lambda cuts: work(*cuts), self.cuts, self.threads)


def column_blocks(one: Side, other: Side, workspace: int) -> Blocks:
    """Blocks for which both sides' columns fit together, in all threads."""
    rows, itemsize = (one.rows, other.rows), one.dtype.itemsize
    return _column_blocks(
        *one.array.shape[:2], one.window, other.window, rows, itemsize, workspace, threads.available()
    )


@functools.lru_cache(maxsize=512)
def _column_blocks(
    groups: int, batch: int, one: Window, other: Window, rows: Sizes, itemsize: int, workspace: int, cores: int
) -> Blocks:
    # The rest is for widened voxels, the gaps between rows, and sums that wait for their turn.
    budget, position_bytes = workspace // 4, sum(rows) * itemsize
    count, room = min(cores, threads.MOST_THREADS), preferred_positions(position_bytes)
    least = max(_LEAST_SHARED_POSITIONS, _LEAST_SHARED_BYTES // position_bytes)
    # Each thread has columns of its own, and a term of the weight's gradient.
    room_each = min(room, (budget // count - math.prod(rows) * itemsize) // position_bytes)
    if count > 1 and room_each >= least and groups * batch * one.positions >= count * least:
        room = _even_share(groups, batch, one.output, room_each, count)
    else:
        room, count = min(room, budget // position_bytes), 1
    if one.is_pointwise and other.is_pointwise and one.positions * position_bytes >= _LARGE_SAMPLE_BYTES:
        room = min(room, one.positions)
    cuts = schedule(
        lambda: ((Cut.of(block, one), Cut.of(block, other)) for block in blocks(groups, batch, one.output, room))
    )
    box = next(blocks(groups, batch, one.output, room)).shape[2:]
    return Blocks(cuts, count, tuple(axis for axis in range(3) if box[axis] < one.output[axis]))


def _even_share(groups: int, batch: int, grid: Sizes, room: int, count: int) -> int:
    """The positions in a block with which `count` threads end at about the same time. Fewer blocks cost less."""
    total = groups * batch * math.prod(grid)
    fewest = ceil_div(total, room * count)
    if fewest >= _MANY_ROUNDS:
        return room

    def last_end(share: int) -> float:
        ends, sizes = [0] * count, [math.prod(block.shape) for block in blocks(groups, batch, grid, share)]
        for size in sizes:
            heapq.heapreplace(ends, ends[0] + size)
        return max(ends) * (1 + _COST_OF_ROUND * len(sizes) / (count * fewest))

    # Blocks are whole rows, planes, samples or groups, so a share that falls short of one makes a block too many.
    units = [math.prod((batch, *grid)[axis:]) for axis in range(5)]
    shares = {round_up(ceil_div(total, (fewest + more) * count), unit) for more in range(4) for unit in units}
    return min(sorted(share for share in shares if share <= room), key=last_end)


class Scratch(threading.local):
    """Each thread's memory for one block's columns after another."""

    _memory: Array = None

    def columns(self, cut: Cut, rows: int, dtype: DType) -> Array:
        groups, positions = cut.shape[0], cut.positions
        size = groups * rows * cut.pitch
        if self._memory is None or self._memory.size < size:
            self._memory = None
            memory = np.empty(size + _LINE, dtype)
            self._memory = memory[-memory.ctypes.data % _LINE_BYTES // dtype.itemsize :] if size > _TINY else memory
        return self._memory[:size].reshape(groups, rows, cut.pitch)[..., :positions]


class Side:
    """The input or the output of a convolution as (groups, N, channels, D, H, W), with a window over it.

    A block's columns are (groups, channels * taps, samples * positions), so that small samples share one product.
    They have the accumulator's type, and last until the same thread makes the next block's.
    """

    def __init__(self, array: Array, window: Window) -> None:
        self.array, self.window = array, window
        self.rows, self.dtype = array.shape[2] * window.taps, dtypes.accumulator(array.dtype)
        self.is_own_columns = window.is_pointwise
        self.scratch = Scratch()

    def unfold(self, cut: Cut) -> Array:
        voxels = self.array[cut.voxels]
        if self.is_own_columns and cut.shape[1] == 1 and voxels.dtype == self.dtype:
            return voxels.reshape(len(voxels), self.rows, -1)
        columns = self.scratch.columns(cut, self.rows, self.dtype)
        entries = columns.reshape(cut.by_tap).transpose(SAMPLES_FIRST)
        if self.is_own_columns:
            entries[ONLY_TAP] = voxels
            return columns
        with Span("unfold", False, bytes_moved=voxels.nbytes + columns.nbytes):
            _by_channels(lambda part, source: unfold_into(part, source, cut.window), entries, voxels)
        return columns


class Target(Side):
    """A side in the accumulator's type, which receives `bias` (groups, channels), if any, plus all folded products.

    With `may_skip_fold`, a side that is its own column matrix takes the products directly.
    """

    def __init__(self, array: Array, window: Window, bias: Array | None, *, may_skip_fold: bool) -> None:
        super().__init__(array, window)
        self._bias = None if bias is None else bias[:, None, :, None, None, None]
        self._skips_fold = may_skip_fold and self.is_own_columns
        self._is_shared = self._meets_only_zeros = False

    def begin(self, blocks: Blocks) -> None:
        """Where blocks add to each other's voxels or leave some out, those must be set before the first."""
        self._is_shared = not covers_once(self.window, blocks.cut_axes)
        if self._is_shared:
            self._meets_only_zeros = self._bias is None and meets_no_voxel_twice(self.window)
            start = np.zeros((), self.dtype) if self._bias is None else self._bias
            _by_channels(np.copyto, self.array, np.broadcast_to(start, self.array.shape))

    def add_product(self, cut: Cut, matrices: Array, columns: Array) -> None:
        voxels = self.array[cut.voxels]
        bias = None if self._bias is None or self._is_shared else self._bias[cut.groups]
        if self._skips_fold and cut.shape[1] == 1:
            multiply(matrices[cut.groups], columns, voxels.reshape(len(voxels), self.rows, -1, copy=False))
            if bias is not None:
                with unbuffered():
                    voxels += bias
            return
        products = self.scratch.columns(cut, self.rows, self.dtype)
        multiply(matrices[cut.groups], columns, products)
        entries = products.reshape(cut.by_tap)

        def fold(part: slice) -> None:
            if self._is_shared:
                add_fold(voxels[:, :, part], entries[:, part], cut.window, onto_zeros=self._meets_only_zeros)
            else:
                set_to_fold(
                    voxels[:, :, part], entries[:, part], cut.window, None if bias is None else bias[:, :, part]
                )

        with nullcontext() if self._skips_fold else Span("fold", False, bytes_moved=voxels.nbytes + products.nbytes):
            threads.split(fold, entries.shape[1], products.size * _NANOSECONDS_PER_ENTRY)


def _by_channels(step: Callable[[Array, Array], None], out: Array, source: Array) -> None:
    """`step(out, source)`, split among the threads that are not busy with blocks."""
    if threads.available() == 1:
        step(out, source)
    else:
        nanoseconds = max(out.size, source.size) * _NANOSECONDS_PER_ENTRY
        threads.split(lambda part: step(out[:, :, part], source[:, :, part]), out.shape[2], nanoseconds)


@functools.lru_cache(maxsize=128)
def _crop(window: Window, box: tuple[tuple[int, int], ...]) -> tuple[tuple[slice, ...], Window]:
    cuts = []
    for axis, (start, stop) in enumerate(box):
        size, stride = window.input[axis], window.stride[axis]
        low, high = _offsets(window, axis)
        first, end = (min(max(edge, 0), size) for edge in (start * stride + low, (stop - 1) * stride + high + 1))
        cuts.append(slice(0, size) if stop - start == window.output[axis] else slice(first, end))
    return tuple(cuts), over_box(window.part([slice(*ends) for ends in box]), cuts)


def over_box(window: Window, box: Sequence[slice]) -> Window:
    """The window over only this box of its input."""
    before = tuple(pad + cut.start for pad, cut in zip(window.before, box, strict=True))
    return dataclasses.replace(window, input=tuple(cut.stop - cut.start for cut in box), before=before)


def positions_meeting(window: Window, box: Sequence[slice]) -> tuple[slice, ...]:
    """A box of positions outside which none meets this box of the input. It is never empty."""
    found = []
    for axis, cut in enumerate(box):
        (low, high), stride, count = _offsets(window, axis), window.stride[axis], window.output[axis]
        first = min(max(ceil_div(cut.start - high, stride), 0), count - 1)
        found.append(slice(first, min(max(ceil_div(cut.stop - low, stride), first + 1), count)))
    return tuple(found)


def _offsets(window: Window, axis: int) -> tuple[int, int]:
    """The lowest and the highest coordinate that position 0 meets. The dilation may be negative."""
    span = window.dilation[axis] * (window.kernel[axis] - 1)
    return min(span, 0) - window.before[axis], max(span, 0) - window.before[axis]
