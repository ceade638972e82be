"""Folding a block's columns (groups, channels, *kernel, samples, *box) into voxels (groups, samples, channels, *box).

With stride 1, a tap meets at position p the voxel that the tap before it meets at p + 1. So it can be added to that tap
by one shift of flat memory, once the entries that would wrap around a row's end are cleared. Such additions are long,
and stay in the cache. They leave one entry for each voxel, so the large array is written once and never read.
A fold overwrites its columns.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from ...specs.windows import Sizes, Window, ceil_div
from .. import threads
from ..columns import axes_of, copy, fold_into, to_clear, unbuffered

# Turns columns into (groups, samples, channels, *kernel, *box).
SAMPLES_FIRST = (0, 5, 1, 2, 3, 4, 6, 7, 8)
ONLY_TAP = np.s_[:, :, :, 0, 0, 0]
# An axis with more taps or a longer stride is left to `fold_into`, which moves its taps in runs.
_MOST_TAPS, _MOST_STRIDE = 32, 4
# `fold_into` is slow on rows below this length. If they have more voxels than positions, the columns are widened.
_SHORT_ROW = 256


class _Merge(NamedTuple):
    """On one axis."""

    clears: list[tuple[Any, ...]]  # of the columns
    additions: list[tuple[tuple[Any, ...], tuple[Any, ...]]]  # to and from, with positions as one axis
    kept: tuple[Any, ...]
    window: Window  # of the kept taps


def set_to_fold(voxels: Array, columns: Array, window: Window, bias: Array | None) -> None:
    """voxels = bias + fold(columns)"""
    with unbuffered():
        _store(voxels, *_interleave(*_merge_taps(columns, window), 2), bias)


def add_fold(voxels: Array, columns: Array, window: Window, *, onto_zeros: bool) -> None:
    """voxels += fold(columns), after the earlier blocks. `onto_zeros` says that each tap meets a zero of its own."""
    with unbuffered():
        merged, window = _interleave(*_merge_taps(columns, window), 2)
        if voxels.strides[-2] == voxels.shape[-1] * voxels.itemsize:  # whole rows, which are then added as one run
            merged, window = _interleave(merged, window, 1)
        is_scratch = np.may_share_memory(merged, columns)  # which the next block will overwrite
        if onto_zeros:
            fold_into(voxels, merged.transpose(SAMPLES_FIRST), window, is_zero=True)
        elif is_scratch and voxels.size <= merged.size:
            _store(sums := np.empty(voxels.shape, voxels.dtype), merged, window, None)
            threads.in_order(lambda: np.add(voxels, sums, out=voxels))
        else:
            entries = (merged.copy() if is_scratch else merged).transpose(SAMPLES_FIRST)
            threads.in_order(lambda: fold_into(voxels, entries, window, may_overwrite=True))


@functools.lru_cache(maxsize=256)
def covers_once(window: Window, axes: Sizes = (0, 1, 2)) -> bool:
    """Whether along these axes each voxel is met by exactly one tap of one position."""
    return all(
        taps == stride and 1 in (taps, dilation) and 0 <= before <= count * stride - size
        for size, count, taps, stride, dilation, before in (axes_of(window)[axis] for axis in axes)
    )


def _store(voxels: Array, columns: Array, window: Window, bias: Array | None) -> None:
    entries = columns.transpose(SAMPLES_FIRST)
    if window.is_pointwise and bias is None:
        voxels[...] = entries[ONLY_TAP]
    elif window.is_pointwise and bias is not None:
        np.add(entries[ONLY_TAP], bias, out=voxels)
    else:
        if not covers_once(window):
            voxels[...] = 0
        fold_into(voxels, entries, window, may_overwrite=True, is_zero=True)
        if bias is not None:
            voxels += bias


def _merge_taps(columns: Array, window: Window) -> tuple[Array, Window]:
    """Fewer columns, and a window with which they fold to the same."""
    for axis in range(3):
        if window.kernel[axis] <= window.stride[axis]:
            continue
        if axis == 2 and window.output[2] < (width := ceil_div(window.input[2], window.stride[2])):
            if width > min(_SHORT_ROW, 3 * window.output[2] // 2):
                break
            columns, narrow = np.zeros((*columns.shape[:-1], width), columns.dtype), columns
            copy(columns[..., : window.output[2]], narrow)
            window = _changed(window, 2, output=width)
        if merge := _merge(window, axis):
            for index in merge.clears:
                columns[index] = 0
            flat = columns.reshape((*columns.shape[:-4], -1), copy=False)
            for to, source in merge.additions:
                sums = flat[to]
                sums += flat[source]
            columns, window = columns[merge.kept], merge.window
    return columns, window


def _interleave(columns: Array, window: Window, axis: int) -> tuple[Array, Window]:
    """If an axis has one tap for each step of a short stride, puts their entries in the order of the voxels.

    Here, all rows together are one run of memory. In the large array, each row would be a run of its own.
    """
    stride, count = window.stride[axis], window.output[axis]
    if not (1 < stride == window.kernel[axis] <= _MOST_STRIDE and window.dilation[axis] == 1):
        return columns, window
    shape, later = list(columns.shape), [slice(None)] * (2 - axis)
    shape[axis - 7], shape[axis - 3] = 1, count * stride
    joined: Array = np.empty(shape, columns.dtype)
    for tap in range(stride):
        copy(joined[..., tap::stride, *later], columns[..., tap : tap + 1, *later, :, :, :, :])
    return joined, _changed(window, axis, output=count * stride, kernel=1, stride=1)


@functools.lru_cache(maxsize=256)
def _changed(window: Window, axis: int, **sizes: int) -> Window:
    old = vars(window)
    return Window(**old | {name: (*old[name][:axis], size, *old[name][axis + 1 :]) for name, size in sizes.items()})


@functools.lru_cache(maxsize=256)
def _merge(window: Window, axis: int) -> _Merge | None:
    """The taps that position 0 has on the first `stride` voxels are kept. None if they cannot take all the others."""
    size, count, taps, stride, dilation, before = axes_of(window)[axis]
    if taps > _MOST_TAPS or size > count * stride or (stride > 1 and dilation != 1):
        return None
    places = [divmod(tap * dilation - before, stride) for tap in range(taps)]
    kept = {phase: tap for tap, (shift, phase) in enumerate(places) if not shift}
    if len(kept) < stride:
        return None
    every, inner = slice(None), math.prod(window.output[axis + 1 :])
    later = [every] * (2 - axis)
    clears: list[tuple[Any, ...]] = []
    additions = []
    for tap, (shift, phase) in enumerate(places):
        if 0 < abs(shift) < count:
            wrapping = (count - shift, count) if shift > 0 else (0, -shift)
            clears += [(..., tap, every, every, every, at, *later) for at in to_clear(axis, *wrapping)]
            ahead, behind = slice(abs(shift) * inner, None), slice(None, -abs(shift) * inner)
            to, source = (ahead, behind) if shift > 0 else (behind, ahead)
            additions.append(((..., kept[phase], *later, to), (..., tap, *later, source)))
    index = (..., slice(kept[0], kept[0] + stride), *later, *[every] * 4)
    return _Merge(clears, additions, index, _changed(window, axis, kernel=stride, dilation=1, before=0))
