"""From a plan to the object that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeGuard

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....specs.pending import Pending, Receiver
from ....specs.windows import ConvProblem, Sizes
from ...devices import Device
from ...launch import Kernel, cached
from ...planner import Plan, Request, direct_plan
from . import direct, line, tile, unfold


class Pass(Protocol):
    """`run` takes dense arrays of any shape with the right number of elements:

    forward      (x, weight, bias or None)      -> y
    grad_input   (grad_output, weight, None)    -> dx
    grad_weight  (x, grad_output, with_bias)    -> (dw, db), in the accumulator's type; db may be left None
    """

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The fused kernels that it may launch, the main one first."""

    def run(self, first: Array, second: Array, bias: Any, /) -> Any: ...


# Those that have a `moments_shape`.
Measuring = tile.Correlation | line.Correlation


@cached
def prepared(request: Request, plan: Plan, device: Device, shape: Sizes) -> Pass:
    """`shape` is that of the result."""
    if plan.tile:
        kind = tile.GradWeight if request.pass_name == "grad_weight" else tile.Correlation
        return kind(request, plan, device, shape)
    if plan.line_tile:
        return (line.GradWeight if plan.line_tile.reduces else line.Correlation)(request, plan, device, shape)
    if plan.algorithm == "direct":
        return direct.prepared(
            request, direct_plan.choose_tile(request.problem, request.dtype, request.pass_name), shape
        )
    return unfold.prepared(request, shape)


def receives(steps: Pass) -> TypeGuard[tile.Correlation]:
    return isinstance(steps, tile.Correlation) and steps.receives


def result_for(receiver: Receiver, steps: Pass, source: Array, weight: Array, bias: Array | None) -> Array:
    """Runs a pass whose result is a gradient."""
    if receives(steps):
        return steps.run_for(receiver, source, weight, bias)
    return receiver.added_to(steps.run(source, weight, bias))


def measured(steps: Pass, x: Array, weight: Array, bias: Array | None, **extras: Array) -> Array | Pending:
    """Runs a forward pass. If its kernel can take the output's moments, that is pending and carries them."""
    if not (isinstance(steps, Measuring) and steps.moments_shape):
        return steps.run(x, weight, bias, **extras)
    moments = cupy.ndarray(steps.moments_shape, dtypes.FLOAT32)
    output = Pending.of(steps.run(x, weight, bias, moments, **extras))
    output.moments = moments
    return output


def result_shape(problem: ConvProblem, pass_name: str) -> Sizes:
    if pass_name == "forward":
        return problem.output_shape
    return problem.input_shape if pass_name == "grad_input" else problem.weight_shape
