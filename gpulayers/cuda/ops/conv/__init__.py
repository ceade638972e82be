"""Convolution on a GPU. A pass is planned, checked and prepared once; after that it only allocates and launches.

The algorithms are `tile`, `line`, `direct` and `unfold`. Each has a class for each pass, whose constructor prepares
it and whose `run` takes the arrays. An operand that is pending (docs/fusion.md) is computed as it is packed.
"""

from __future__ import annotations

from typing import Any

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....core.settings import Options, get_options
from ....core.tracing import Span
from ....specs.pending import Pending, Receiver, computed
from ....specs.windows import ConvProblem
from ...planner import selection
from .. import bias as bias_kernels
from . import choosing, folding, head, line, packing, passes
from .term_checks import is_sound

_PHASES = {"forward": "conv", "grad_input": "conv_grad_input", "grad_weight": "conv_grad_weight"}
_NO_WISHES = choosing.Wishes()


def forward(
    problem: ConvProblem,
    x: Array | Pending,
    weight: Array,
    bias: Array | None,
    measures: bool = False,
    receiver: Receiver | None = None,
) -> Any:
    """With `measures`, the result may be a pending value that has its `moments`. A gradient may have a `receiver`."""
    if type(x) is Pending and _is_head(problem, x):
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
    if type(x) is Pending and _is_head(problem, x):
        with _head_span(problem, "grad_weight", x.dtype, 1 + (weight is not None)):
            dx, dw, db = head.gradients(x.terms[0], weight, computed(grad_output))
        return receiver.added_to(dx) if receiver else dx, dw, db if with_bias else None

    options, dtype, dx, dw, db = get_options(), grad_output.dtype, None, None, None
    if x is not None:  # first, so that its scratch memory is free again when dx is allocated
        if type(grad_output) is not Pending and (
            type(x) is Pending
            or (weight is not None and choosing.shares_gradient(problem, dtype, options, cupy.cuda.runtime.getDevice()))
        ):
            grad_output = Pending.of(grad_output)  # so that both passes find it packed
        if with_bias and type(grad_output) is Pending:  # the bias needs its sums from before it is rounded to TF32
            grad_output.wants_totals = options.allow_tf32 and dtype == dtypes.FLOAT32
        dw, db = _run(problem, "grad_weight", options, x, grad_output, with_bias)
    if type(grad_output) is Pending and grad_output.totals is not None:
        db = bias_kernels.gradient(grad_output.totals)
    elif with_bias and db is None:
        values = grad_output.array() if type(grad_output) is Pending else grad_output
        db = bias_kernels.gradient(values.reshape(problem.batch, problem.filters, -1))
    if weight is not None:
        dx = _run(problem, "grad_input", options, grad_output, weight, None, receiver=receiver)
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
    """The operands and the result are those of `Pass.run`, but may be pending."""
    dtype, is_pending, wishes = first.dtype, Pending in (type(first), type(second)), _NO_WISHES
    if is_pending or measures or receiver:
        wishes = choosing.wishes_for(problem, pass_name, options, first, second, measures, receiver)
    call = problem, pass_name, dtype, options, wishes
    steps, plan, rounds, flops, size = (
        choosing.chosen(*call)
        if selection.chooser.get()
        else choosing.remembered(cupy.cuda.runtime.getDevice(), selection.revision, *call)
    )
    if is_pending and not plan.arrives_packed:
        first, second = computed(first), computed(second)
    if wishes.may_wait and isinstance(steps, line.Correlation):
        return folding.waiting(steps, first, second, bias)

    with Span(_PHASES[pass_name], True, flops=flops, bytes_moved=size, algorithm=plan.name, dtype=dtype):
        extras = {}
        if plan.arrives_packed:
            if wishes.seam:
                early, first = first.halves
                extras["early"] = packing.packed(early, 1, rounds, is_sound)
            first = packing.packed(first, problem.groups, rounds, is_sound)
            if pass_name == "grad_weight":
                second = packing.packed(second, problem.groups, rounds, is_sound)
        if receiver:
            return passes.result_for(receiver, steps, first, second, bias)
        if measures:
            return passes.measured(steps, first, second, bias, **extras)
        return steps.run(first, second, bias, **extras)
