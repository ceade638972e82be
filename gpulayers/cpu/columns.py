"""Unfolding volumes into columns and folding them back. Windows are three-dimensional.

NumPy is quick on long runs of memory and slow on short ones, so both directions follow a `_Plan` of few, long moves.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..core import dtypes
from ..core.arrays import Array
from ..core.tracing import Span
from ..specs.windows import Sizes, Window, ceil_div

_Index: TypeAlias = tuple[Any, ...]

# An axis with more taps than this is moved in runs of taps, not tap by tap.
_FEW_TAPS = 7
# Rows shorter than this are cleared faster one column at a time.
_SHORT_ROW = 5
# Small columns are gathered through an index instead: so many lookups take as long as starting one move.
_ENTRIES_PER_MOVE, _MOST_GATHERED = 640, 2**14
_BUFFER_ELEMENTS = 256
# NumPy takes twice as long to start a row as to copy an element of any size, so shorter rows are moved as elements.
_SHORT_ROW_BYTES = 512


def unfold(x: Array, window: Window) -> Array:
    """(N, C, D, H, W) -> (N, C * taps, positions)"""
    columns = np.empty((*x.shape[:2], *window.kernel, *window.output), x.dtype)
    with Span("unfold", False, bytes_moved=x.nbytes + columns.nbytes):
        unfold_into(columns, x, window)
    return columns.reshape(x.shape[0], x.shape[1] * window.taps, window.positions)


@np.errstate(all="ignore")
def fold(columns: Array, window: Window) -> Array:
    """(N, C * taps, positions) -> (N, C, D, H, W)"""
    leading = columns.shape[0], columns.shape[1] // window.taps
    x = np.zeros((*leading, *window.input), dtypes.accumulator(columns.dtype))
    with Span("fold", False, bytes_moved=x.nbytes + columns.nbytes):
        fold_into(x, columns.reshape(*leading, *window.kernel, *window.output), window, is_zero=True)
    return x.astype(columns.dtype, copy=False)


def unfold_into(columns: Array, x: Array, window: Window) -> None:
    """Fills (..., *kernel, *output) from (..., D, H, W). Both are boxes of dense arrays, cut as `pieces` cuts."""
    if 0 < x.size <= columns.size <= min(_MOST_GATHERED, _ENTRIES_PER_MOVE * window.taps):
        extended = np.zeros((*x.shape[:-3], math.prod(window.input) + 1), columns.dtype)
        extended[..., :-1].reshape(x.shape, copy=False)[...] = x
        columns[...] = extended.take(_sources(window), -1)
    elif _gains_from_phases(columns, x, window):
        for entries, voxels, phase in _phases(window, (2,)):
            _move_taps(columns[entries], x[voxels].astype(columns.dtype, order="C"), phase)
    else:  # converting a half type is slow, so do it once and not for each tap
        _move_taps(columns, x.astype(columns.dtype, copy=False) if x.size < columns.size else x, window)


def _move_taps(columns: Array, x: Array, window: Window) -> None:
    plan = _plan(window, adding=False, may_wrap=True)
    for entries, voxels in _views(columns, x, window, plan):
        copy(entries, voxels)
    for index in plan.padding:
        columns[index] = 0


def fold_into(x: Array, columns: Array, window: Window, *, may_overwrite: bool = False, is_zero: bool = False) -> None:
    """Adds (..., *kernel, *output) to (..., D, H, W). It is faster if it may overwrite the columns or `x` is zero."""
    if is_zero and meets_no_voxel_twice(window):
        for entries, voxels in _views(columns, x, window, _plan(window, adding=True, may_wrap=False)):
            copy(voxels, entries)
    elif is_zero and _gains_from_phases(columns, x, window):
        for entries, voxels, phase in _phases(window, (0, 1, 2)):
            if phase.is_pointwise:
                x[voxels] = columns[entries][..., 0, 0, 0, :, :, :]
                continue
            sums = np.zeros((*x.shape[:-3], *phase.input), x.dtype)
            fold_into(sums, columns[entries], phase, may_overwrite=may_overwrite)
            x[voxels] = sums
    else:
        plan = _plan(window, adding=True, may_wrap=may_overwrite)
        for index in plan.padding:
            columns[index] = 0
        with unbuffered():
            for entries, voxels in _views(columns, x, window, plan):
                voxels += entries


def axes_of(window: Window) -> list[Sizes]:
    """For each axis: (input, output, kernel, stride, dilation, before)."""
    return list(zip(*vars(window).values(), strict=True))


def copy(out: Array, source: Array) -> None:
    """out[...] = source, for equal shapes, and quicker if the rows are short."""
    size = out.itemsize
    row = out.shape[-1] * size
    if (
        size < row < _SHORT_ROW_BYTES
        and out.dtype == source.dtype
        and out.strides[-1] == source.strides[-1] == size
        and not out.strides[-2] == source.strides[-2] == row
    ):
        out, source = out.view(f"V{row}"), source.view(f"V{row}")
    out[...] = source


@contextlib.contextmanager
def unbuffered() -> Iterator[None]:
    """NumPy computes on runs that are shorter than its buffer by copying them there. That pays only for tiny ones."""
    with np.errstate():  # which also restores the size of the buffer
        np.setbufsize(_BUFFER_ELEMENTS)
        yield


def meets_no_voxel_twice(window: Window) -> bool:
    return all(abs(d) * (k - 1) < s for k, s, d in zip(window.kernel, window.stride, window.dilation, strict=True))


@functools.lru_cache(maxsize=128)
def _sources(window: Window) -> Array:
    """(*kernel, *output): the flat index of the voxel behind each column entry, or -1 for padding."""
    index, inside = np.zeros((), np.intp), np.ones((), bool)
    grids = np.indices((*window.kernel, *window.output), sparse=True)
    for axis, size in enumerate(window.input):
        at = grids[3 + axis] * window.stride[axis] + grids[axis] * window.dilation[axis] - window.before[axis]
        index, inside = index * size + at, inside & (at >= 0) & (at < size)
    return np.where(inside, index, -1)


def _gains_from_phases(columns: Array, x: Array, window: Window) -> bool:
    """Whether rows are read with a stride, and often enough to be worth gathering first."""
    return 1 < window.stride[2] < min(window.output[2], window.kernel[2] + 1, _FEW_TAPS) and x.size <= columns.size


@functools.lru_cache(maxsize=64)
def _phases(window: Window, split: Sizes) -> list[tuple[_Index, _Index, Window]]:
    """A window as several with stride 1 on the `split` axes: each has some of the taps, and every `stride`-th voxel."""
    axes = []
    for axis, (size, _, taps, stride, dilation, before) in enumerate(axes_of(window)):
        if axis not in split:
            axes.append([(slice(None), slice(None), size, taps, stride, dilation, before)])
            continue
        period = stride // math.gcd(stride, dilation)  # taps this far apart read the same phase
        phases = []
        for tap in range(min(period, taps)):
            shift, first = divmod(tap * dilation - before, stride)
            sizes = len(range(first, size, stride)), len(range(tap, taps, period)), 1, period * dilation // stride
            phases.append((slice(tap, None, period), slice(first, None, stride), *sizes, -shift))
        axes.append(phases)
    found = []
    for parts in itertools.product(*axes):
        entries, voxels, spatial, kernel, strides, spread, padding = zip(*parts, strict=True)
        phase = Window(spatial, window.output, kernel, strides, spread, padding)
        found.append(((..., *entries, *[slice(None)] * 3), (..., *voxels), phase))
    return found


class _Run(NamedTuple):
    """Neighbouring taps on one axis, the outputs for which they all meet the input, and what the first one reads."""

    taps: slice
    outputs: slice
    inputs: slice


class _Plan(NamedTuple):
    moves: list[tuple[_Index, _Index]]  # column entries, and the voxels that the first tap among them stands for
    padding: list[_Index]  # column entries to clear
    flat_from: int  # the moves see this spatial axis and those after it as one
    has_runs: bool  # whether any move takes several taps


def _views(columns: Array, x: Array, window: Window, plan: _Plan) -> list[tuple[Array, Array]]:
    """For each move, its column entries and their voxels, in shapes that match."""
    pitches, leading = x.strides[-3:], x.ndim - 3
    if plan.flat_from < 2:
        flat = plan.flat_from - 3
        columns = columns.reshape((*columns.shape[:flat], math.prod(columns.shape[flat:])), copy=False)
        x = x.reshape((*x.shape[:flat], math.prod(x.shape[flat:])), copy=False)
    views = [(columns[entries], x[voxels]) for entries, voxels in plan.moves]
    if plan.has_runs:
        tap_strides = tuple(pitch * spread for pitch, spread in zip(pitches, window.dilation, strict=True))
        for move, (entries, voxels) in enumerate(views):
            if entries.ndim > voxels.ndim:
                strides = voxels.strides[:leading] + tap_strides + voxels.strides[leading:]
                views[move] = entries, as_strided(voxels, entries.shape, strides)
    return views


@functools.lru_cache(maxsize=256)
def _plan(window: Window, *, adding: bool, may_wrap: bool) -> _Plan:
    """Where input and output have equal rows, a tap is one shift of flat memory.

    Such a move wraps around from the end of a row to the start of the next. The entries for which it does are those in
    the padding, so it is right once they are cleared: after unfolding, and before folding.
    """
    runs = [_runs(window, axis, adding) for axis in range(3)]
    flat_from = 2
    while may_wrap and flat_from and _continues_flat(window, flat_from):
        flat_from -= 1
    moves = []
    for parts in itertools.product(*runs):
        taps, outputs, inputs = zip(*parts, strict=True)
        if all(run.stop - run.start == 1 for run in taps):
            taps = tuple(run.start for run in taps)
        moves.append(
            (
                (..., *taps, *_flatten(outputs, window.output, flat_from)),
                (..., *_flatten(inputs, window.input, flat_from)),
            )
        )
    clears = not adding or flat_from < 2
    padding = [index for axis in range(3) for index in _padding(window, axis, runs[axis])] if clears else []
    return _Plan(moves, padding, flat_from, any(run.taps.stop > run.taps.start + 1 for axis in runs for run in axis))


def _continues_flat(window: Window, axis: int) -> bool:
    """Whether this axis and the one before it can be walked as one."""
    if math.prod(window.output[:axis]) == 1:  # nothing to gain, and this axis may be cut short of its memory
        return False
    return window.input[axis] == window.output[axis] and window.stride[axis - 1 : axis + 1] == (1, 1)


def _flatten(box: tuple[slice, ...], shape: Sizes, axis: int) -> tuple[slice, ...]:
    """The box with its axes from `axis` on replaced by the flat range from its first corner to its last."""
    first = last = 0
    for cut, size in zip(box[axis:], shape[axis:], strict=True):
        first, last = first * size + cut.start, last * size + cut.stop - 1
    return (*box[:axis], slice(first, last + 1, box[-1].step))


def meeting(window: Window, axis: int, tap: int) -> tuple[slice, slice] | None:
    """On one axis, the outputs at which this tap meets the input, and the inputs that it meets. None if none."""
    size, stride = window.input[axis], window.stride[axis]
    offset = tap * window.dilation[axis] - window.before[axis]
    first, end = max(0, ceil_div(-offset, stride)), min(window.output[axis], ceil_div(size - offset, stride))
    if first >= end:
        return None
    return slice(first, end), slice(first * stride + offset, (end - 1) * stride + offset + 1, stride)


def _runs(window: Window, axis: int, adding: bool) -> list[_Run]:
    taps, stride, dilation = window.kernel[axis], window.stride[axis], window.dilation[axis]
    # One addition must not meet a voxel twice, so its taps stay within one stride.
    longest = 1 if taps <= _FEW_TAPS else ceil_div(stride, abs(dilation)) if adding else taps
    runs: list[_Run] = []
    for tap in range(taps):
        if not (found := meeting(window, axis, tap)):
            continue
        if runs and runs[-1].outputs == found[0] and runs[-1].taps.stop == tap < runs[-1].taps.start + longest:
            runs[-1] = runs[-1]._replace(taps=slice(runs[-1].taps.start, tap + 1))
        else:
            runs.append(_Run(slice(tap, tap + 1), *found))
    return runs


def to_clear(axis: int, start: int, stop: int) -> Sequence[slice | int]:
    """The indices through which this range of an axis is cleared fastest."""
    return range(start, stop) if stop - start < (_SHORT_ROW if axis == 2 else 1) else [slice(start, stop)]


def _padding(window: Window, axis: int, runs: list[_Run]) -> Iterator[_Index]:
    """The column entries that lie outside the input on this axis."""

    def index(taps: slice, outputs: slice | int) -> _Index:
        return (..., taps, slice(None), slice(None), outputs, *[slice(None)] * (2 - axis))

    next_tap = 0
    for run in runs:
        if next_tap < run.taps.start:
            yield index(slice(next_tap, run.taps.start), slice(None))
        next_tap = run.taps.stop
        for start, stop in (0, run.outputs.start), (run.outputs.stop, window.output[axis]):
            yield from (index(run.taps, outputs) for outputs in to_clear(axis, start, stop))
    if next_tap < window.kernel[axis]:
        yield index(slice(next_tap, None), slice(None))
