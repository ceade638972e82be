"""From a pass and its operands to a plan that is checked and prepared."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....core.settings import Options
from ....specs.pending import Pending, Receiver, Receiving, first_array
from ....specs.windows import ConvProblem
from ... import devices, planner
from ...launch import cached
from ...planner import Plan, Request, selection
from . import checking, packing, passes


class Wishes(NamedTuple):
    """What a pass is asked to do for the layers around it (docs/fusion.md). Its plan need not grant any of it."""

    may_pack: bool = False  # its pending operands, computing them on the way
    seam: int = 0  # see `Request`
    measures: bool = False
    receiving: Receiving | None = None
    may_wait: bool = False  # for the norm and the activation after it; see folding.py
    prefers_lines: bool = False  # which can wait, since packing its input would do no other layer's work


class Ready(NamedTuple):
    """A prepared pass, and what a profile says of it."""

    steps: passes.Pass
    plan: Plan
    rounds: bool  # its operands to TF32
    flops: int
    bytes_moved: int


def wishes_for(
    problem: ConvProblem,
    pass_name: str,
    options: Options,
    first: Array | Pending,
    second: Array | Pending,
    measures: bool,
    receiver: Receiver | None,
) -> Wishes:
    """The operands are those of `Pass.run`."""
    operands = [first, second] if pass_name == "grad_weight" else [first]
    # Tuning unfolds, so it must be asked about packed passes even where it has made large arrays of their operands.
    may_pack = Pending in map(type, operands) and (
        selection.chooser.get() is not None or _have_room(operands, options.workspace_bytes)
    )
    receiving = receiver.layout() if receiver else None
    if type(first) is not Pending or pass_name == "grad_input":
        return Wishes(may_pack, 0, measures, receiving)
    seam = packing.seam_of(first) if first.halves and problem.groups == 1 else 0
    may_wait = pass_name == "forward" and not (first.is_recorded or measures)
    return Wishes(may_pack, seam, measures, receiving, may_wait, may_wait and first.compute is first_array)


def _have_room(operands: list[Any], workspace_bytes: int) -> bool:
    """In training, a packed value takes the place of an activation. Any other packed copy is scratch memory."""
    copied = 0
    for value in operands:
        if type(value) is Pending and not value.terms:
            return True
        if type(value) is not Pending or not (value.packed or (value.is_recorded and value.compute is not first_array)):
            copied += math.prod(value.shape) * value.dtype.itemsize
    return copied <= workspace_bytes


def chosen(problem: ConvProblem, pass_name: str, dtype: DType, options: Options, wishes: Wishes) -> Ready:
    request, device = _request(problem, pass_name, dtype, options), devices.current()
    packs = wishes.may_pack and selection.gains_by_packing(request, options.algorithm, device)
    if packs and wishes.prefers_lines:
        packs = not planner.choose(request, options.algorithm, device).line_tile
    request = dataclasses.replace(request, arrives_packed=packs, seam=wishes.seam)
    if dtypes.is_half(dtype):  # only their kernels take sums on the way
        request = dataclasses.replace(request, measures=wishes.measures, receiving=wishes.receiving)
    chooser = selection.chooser.get()
    forced = chooser(request, device) if chooser else None
    plans = iter([forced]) if forced else selection.plans_for(request, options.algorithm, device)
    if options.check_kernels:
        plan = checking.first_sound(request, plans, device, goes_on=options.algorithm == "auto" and not forced)
    else:
        plan = next(plans)
    steps = passes.prepared(request, plan, device, passes.result_shape(problem, pass_name))
    return Ready(steps, plan, request.allow_tf32, problem.flops, problem.elements * dtype.itemsize)


@cached
def remembered(device_number: int, tuning_revision: int, *call: Any) -> Ready:
    """`chosen(*call)`. Unless plans are being forced, the choice stands for as long as all the arguments do."""
    return chosen(*call)


@cached
def shares_gradient(problem: ConvProblem, dtype: DType, options: Options, device_number: int) -> bool:
    """Whether to pack a plain output gradient once, for both gradients."""
    request = _request(problem, "grad_weight", dtype, options)
    return selection.shares_gradient(request, options.algorithm, devices.current())


def _request(problem: ConvProblem, pass_name: str, dtype: DType, options: Options) -> Request:
    allow_tf32 = options.allow_tf32 and dtype == dtypes.FLOAT32
    return Request(problem.as_3d(), pass_name, dtype, allow_tf32, options.workspace_bytes)
