"""Computes a pending value straight into the layout of the halo kernels: (units, N, positions, channels of a unit)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import cupy

from ....core.arrays import Array
from ....core.dtypes import DType, accumulator
from ....specs.activations import Function
from ....specs.pending import Packed, Pending, Term, unpacked
from ....specs.windows import Sizes, ceil_div, round_up
from ...launch import Kernel, Launch, cached, kernel
from ...launch.teams import WARP
from ...planner import structs, tile_shapes
from ..normalization import input_gradient, kind_of, layout_of, normalize, sets_of

_THREADS = 128


class Variant(NamedTuple):
    """What pack_term.cu is compiled for."""

    dtype: DType
    function: Function | None
    stage: int
    positions: int
    rounds: bool
    totals: bool

    def kernel(self) -> Kernel:
        constants = {"KIND": kind_of(self.function), "STAGE": self.stage, "POSITIONS": self.positions}
        return kernel(
            "conv/pack_term.cu", "pack_term", T=self.dtype, ROUNDS=self.rounds, TOTALS=self.totals, **constants
        )


def packed(
    value: Array | Pending, groups: int, rounds: bool, is_sound: Callable[[Variant], bool] = lambda _: True
) -> Array:
    """The array of `value.packed`, which it makes if need be. With `rounds`, the values are rounded to TF32.

    It does without a kernel for which `is_sound` says no.
    """
    value = value if type(value) is Pending else Pending.of(value)
    if value.packed and (len(value.packed.array), value.packed.is_rounded) == (groups, rounds):
        return value.packed.array
    (batch, channels, *spatial), unit = value.shape, tile_shapes.UNIT_BYTES // value.dtype.itemsize
    if len(value.terms) != 1 and (groups > 1 or not value.terms or any(t.x.shape[1] % unit for t in value.terms[:-1])):
        value.array()  # its parts do not start at whole units
    array = cupy.ndarray(
        (groups, ceil_div(channels // groups, unit), batch, math.prod(spatial), tile_shapes.UNIT_BYTES), "uint8"
    )
    first_unit = 0
    for term in value.terms:
        x, mean, variance, _, weight, bias, _, grad, grad_means, _ = term
        stage, step = 2 if grad is not None else int(term.has_steps), x.strides[0] // x.itemsize
        variant, launch, pieces = _launch(*layout_of(term), step, stage, groups, first_unit, rounds, value.wants_totals)
        if value.wants_totals:  # it is a gradient, so this is its only term
            value.totals = cupy.ndarray((1, channels, pieces), accumulator(x.dtype))
        if is_sound(variant):
            launch(x if x._c_contiguous else x[0], grad, mean, variance, weight, bias, grad_means, array, value.totals)
        else:
            _pack_plainly(term, variant, array.view(x.dtype)[:, first_unit:], value.totals)
        first_unit += x.shape[1] // unit
    value.packed = Packed(array, rounds)
    if grad is not None:  # only this convolution reads a gradient, so what it was made of can go
        value.terms, value.compute = (), unpacked
    return array


def seam_of(value: Pending) -> int:
    """The units in the first of its halves, if they can be packed one by one. Else 0."""
    assert value.halves
    units, rest = divmod(value.halves[0].shape[1] * value.dtype.itemsize, tile_shapes.UNIT_BYTES)
    return 0 if rest else units


def _pack_plainly(term: Term, variant: Variant, target: Array, totals: Array | None) -> None:
    values = term.x if not variant.stage else normalize(term) if variant.stage == 1 else input_gradient(term)
    if totals is not None:
        totals.fill(0)
        totals[0, :, 0] = values.astype(totals.dtype).sum((0, *range(2, values.ndim)))
    (groups, _, batch, positions, unit), channels = target.shape, values.shape[1] // len(target)
    rows = cupy.zeros((batch, groups, round_up(channels, unit), positions), values.dtype)
    rows[:, :, :channels] = values.reshape(batch, groups, channels, positions)
    if variant.rounds:
        rows = cupy.where(cupy.isnan(rows), rows, ((rows.view("uint32") + 0x1000) >> 13 << 13).view(rows.dtype))
    units = rows.reshape(batch, groups, -1, unit, positions).transpose(1, 2, 0, 4, 3)
    target[:, : units.shape[1]] = units


@cached
def _launch(
    shape: Sizes,
    dtype: DType,
    statistics_shape: Sizes,
    eps: float,
    function: Function | None,
    sample_step: int,
    stage: int,
    groups: int,
    first_unit: int,
    rounds: bool,
    totals: bool,
) -> tuple[Variant, Launch, int]:
    """Also how many parts each of the totals has."""
    (batch, channels, *spatial), chunk = shape, tile_shapes.CHUNK_BYTES // dtype.itemsize
    positions, units = math.prod(spatial), ceil_div(channels // groups, 2 * chunk)
    count = 1 if positions % chunk else chunk
    threads = min(round_up(2 * positions // count, WARP), _THREADS)
    blocks = ceil_div(2 * positions // count, threads)
    placing = {"positions": positions, "samples": batch, "sample_step": sample_step, "first_unit": first_unit}
    placing |= {"channels": channels // groups}
    divisors = {
        "blocks": structs.divisor(blocks),
        "units": structs.divisor(units),
        "all_units": structs.divisor(groups * units),
    }
    variant, sets = (
        Variant(dtype, function, stage, count, rounds, totals),
        sets_of(channels, statistics_shape, eps, function),
    )
    launch = variant.kernel().prepared(blocks * groups * units * batch, threads, placing | divisors, sets)
    return variant, launch, batch * blocks
