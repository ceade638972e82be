"""Convolution on a GPU. A pass is planned, checked and prepared once; after that it only allocates and launches.

The algorithms are `tile`, `line`, `direct` and `unfold`. Each has a class for each pass, whose constructor prepares
it and whose `run` takes the arrays. An operand that is pending (docs/fusion.md) is computed as it is packed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....core.settings import Options, get_options
from ....core.tracing import Span
from ....specs.pending import Pending, Receiver, Receiving, computed, first_array
from ....specs.windows import ConvProblem
from ... import devices, planner
from ...launch import cached
from ...planner import Plan, Request, selection
from .. import bias as bias_kernels
from . import checking, folding, head, line, packing, passes
from .term_checks import is_sound

_PHASES = {"forward": "conv", "grad_input": "conv_grad_input", "grad_weight": "conv_grad_weight"}
# Whether to pack, and the other fields of a `Request` that fusing sets.
_Wishes: TypeAlias = tuple[bool, bool, Receiving | None, int]


def forward(
    problem: ConvProblem,
    x: Array | Pending,
    weight: Array,
    bias: Array | None,
    measures: bool = False,
    receiver: Receiver | None = None,
) -> Any:
    """With `measures`, the result may be a pending value that has its `moments`. A gradient may have a `receiver`."""
    if type(x) is Pending and problem.filters <= head.MOST_FILTERS and _is_head(problem, x):
        with _head_span(problem, "forward", x.dtype):
            return head.forward(x.terms[0], weight, bias)
    return _run(problem, "forward", get_options(), x, weight, bias, measures, receiver)


def backward(
    problem: ConvProblem,
    grad_output: Array,
    *,
    weight: Array | None,
    x: Array | None,
    with_bias: bool,
    receiver: Receiver | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The gradients of the input (given `weight`), the weight (given `x`) and bias; the last two as accumulators."""
    dx = dw = db = None
    if type(x) is Pending and problem.filters <= head.MOST_FILTERS and _is_head(problem, x):
        with _head_span(problem, "grad_weight", x.dtype, 1 + (weight is not None)):
            dx, dw, db = head.gradients(x.terms[0], weight, computed(grad_output))
        return receiver.added_to(dx) if receiver else dx, dw, db if with_bias else None
    options, dtype = get_options(), grad_output.dtype
    if type(grad_output) is not Pending and x is not None:
        shares = weight is not None and _shares(problem, dtype, options, cupy.cuda.runtime.getDevice())
        if shares or type(x) is Pending:
            grad_output = Pending.of(grad_output)  # so that both passes find it packed
    # Packing would round what the bias gradient is summed from.
    totals_first = with_bias and type(grad_output) is Pending and options.allow_tf32 and dtype == dtypes.FLOAT32
    if totals_first:
        grad_output.wants_totals = True
    if x is not None:  # first, so that its scratch memory is free again when dx is allocated
        dw, db = _run(problem, "grad_weight", options, x, grad_output, with_bias)
    if totals_first and grad_output.totals is not None:
        db = bias_kernels.gradient(grad_output.totals)
    if with_bias and db is None:
        values = grad_output.array() if type(grad_output) is Pending else grad_output
        db = bias_kernels.gradient(values.reshape(problem.batch, problem.filters, -1))
    if weight is not None:
        dx = _run(problem, "grad_input", options, grad_output, weight, None, False, receiver)
    return dx, dw, db


def _is_head(problem: ConvProblem, x: Pending) -> bool:
    variant = head.variant_for(problem, x)
    return variant is not None and get_options().algorithm != "unfold" and is_sound(variant)


def _head_span(problem: ConvProblem, pass_name: str, dtype: DType, passes: int = 1) -> Span:
    flops, size = passes * problem.flops, passes * problem.elements * dtype.itemsize
    return Span(_PHASES[pass_name], True, flops=flops, bytes_moved=size, algorithm="head", dtype=dtype)


def _run(
    problem: ConvProblem,
    pass_name: str,
    options: Options,
    first: Any,
    second: Any,
    bias: Any,
    measures: bool = False,
    receiver: Receiver | None = None,
) -> Any:
    dtype, chooser = first.dtype, selection.chooser.get()
    operands = [first, second] if pass_name == "grad_weight" else [first]
    # Tuning unfolds, so it must be asked about packed passes even where it has made large arrays of their operands.
    is_pending = Pending in map(type, operands)
    may_pack = is_pending and (chooser is not None or _may_pack(operands, options.workspace_bytes))
    may_wait = pass_name == "forward" and is_pending and not (first.is_recorded or measures)
    if may_wait and first.compute is first_array:  # packing it would do no other layer's work
        may_pack = may_pack and not _takes_lines(problem, dtype, options, cupy.cuda.runtime.getDevice())
    has_halves = type(first) is Pending and first.halves and pass_name != "grad_input" and problem.groups == 1
    seam = packing.seam_of(first) if has_halves else 0
    call = problem, pass_name, dtype, (may_pack, measures, receiver and receiver.layout(), seam), options
    ready = (
        _chosen(*call, chooser) if chooser else _remembered(*call, cupy.cuda.runtime.getDevice(), selection.revision)
    )
    phase, plan, steps, extras = _PHASES[pass_name], ready.plan, ready.steps, {}
    if is_pending and not plan.arrives_packed:
        first, second = computed(first), computed(second)
    if may_wait and isinstance(steps, line.Correlation):
        return folding.waiting(steps, first, second, bias)
    with Span(phase, True, flops=ready.flops, bytes_moved=ready.bytes_moved, algorithm=plan.name, dtype=dtype):
        if plan.arrives_packed:
            if seam:
                extras["early"], first = packing.packed(first.halves[0], 1, ready.rounds, is_sound), first.halves[1]
            first = packing.packed(first, problem.groups, ready.rounds, is_sound)
            second = packing.packed(second, problem.groups, ready.rounds, is_sound) if len(operands) > 1 else second
        if receiver:
            return passes.result_for(receiver, steps, first, second, bias)
        if not (measures and isinstance(steps, passes.Measuring) and steps.moments_shape):
            return steps.run(first, second, bias, **extras)
        moments = cupy.ndarray(steps.moments_shape, dtypes.FLOAT32)
        output = Pending.of(steps.run(first, second, bias, moments, **extras))
        output.moments = moments
        return output


@cached
def _takes_lines(problem: ConvProblem, dtype: DType, options: Options, device_number: int) -> bool:
    request = Request(problem.as_3d(), "forward", dtype, False, options.workspace_bytes)
    return dtypes.is_half(dtype) and bool(planner.choose(request, options.algorithm, devices.current()).line_tile)


@cached
def _shares(problem: ConvProblem, dtype: DType, options: Options, device_number: int) -> bool:
    allow_tf32 = options.allow_tf32 and dtype == dtypes.FLOAT32
    request = Request(problem.as_3d(), "grad_weight", dtype, allow_tf32, options.workspace_bytes)
    return selection.shares_gradient(request, options.algorithm, devices.current())


def _may_pack(operands: list[Any], workspace_bytes: int) -> bool:
    """In training, a packed value takes the place of an activation. Any other packed copy is scratch memory."""
    copied = 0
    for value in operands:
        if type(value) is Pending and not value.terms:
            return True
        if type(value) is not Pending or not (value.packed or (value.is_recorded and value.compute is not first_array)):
            copied += math.prod(value.shape) * value.dtype.itemsize
    return copied <= workspace_bytes


class _Ready(NamedTuple):
    """A prepared pass, and what a profile says of it."""

    steps: passes.Pass
    plan: Plan
    rounds: bool  # its operands to TF32
    flops: int
    bytes_moved: int


@cached
def _remembered(
    problem: ConvProblem,
    pass_name: str,
    dtype: DType,
    wishes: _Wishes,
    options: Options,
    device_number: int,
    tuning_revision: int,
) -> _Ready:
    """The choice stands for as long as all of these do."""
    return _chosen(problem, pass_name, dtype, wishes, options, None)


def _chosen(
    problem: ConvProblem,
    pass_name: str,
    dtype: DType,
    wishes: _Wishes,
    options: Options,
    chooser: selection.Chooser | None,
) -> _Ready:
    may_pack, measures, receiving, seam = wishes
    allow_tf32, device = options.allow_tf32 and dtype == dtypes.FLOAT32, devices.current()
    request = Request(problem.as_3d(), pass_name, dtype, allow_tf32, options.workspace_bytes)
    may_pack = may_pack and selection.gains_by_packing(request, options.algorithm, device)
    request = dataclasses.replace(request, arrives_packed=may_pack, measures=measures and dtypes.is_half(dtype))
    request = dataclasses.replace(request, receiving=receiving if dtypes.is_half(dtype) else None, seam=seam)
    forced = chooser(request, device) if chooser else None
    plans = iter([forced]) if forced else selection.plans_for(request, options.algorithm, device)
    if options.check_kernels:
        plan = checking.first_sound(request, plans, device, goes_on=options.algorithm == "auto" and not forced)
    else:
        plan = next(plans)
    steps = passes.prepared(request, plan, device, passes.result_shape(problem, pass_name))
    return _Ready(steps, plan, allow_tf32, problem.flops, problem.elements * dtype.itemsize)
