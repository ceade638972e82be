"""Running a pass on random data, and comparing two ways to compute it."""

from __future__ import annotations

import copy
import math
from typing import Any

import cupy
import numpy as np

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....core.settings import options
from ....specs.activations import Function
from ....specs.pending import GradientSums, Receiver, Receiving, Term
from ....specs.windows import Sizes
from ...planner import Plan, Request
from .. import bias as bias_kernels
from .. import normalization
from . import packing, passes

# Of an element, relative to the largest: two roundings of the result, or of the operands to TF32.
_ROUNDING_ERRORS = {"float16": 2e-3, "bfloat16": 1.6e-2, "tf32": 4e-3}
# Random values repeat after this many. A prime, so that no two rows of an array are alike.
_PERIOD = 1_048_573
_COMPARED_AT_ONCE = 2**24
# CUDA's statuses for too much shared memory, no memory, a binary that does not load or is for another GPU, PTX that
# does not assemble, and too many registers.
_REFUSING_STATUSES = (1, 2, 200, 209, 218, 701)


class Trial:
    """Random operands for one pass, from a generator of its own."""

    def __init__(self, request: Request) -> None:
        problem, generator = request.problem, np.random.default_rng(0)
        shapes = {
            "forward": (problem.input_shape, problem.weight_shape, (problem.filters,)),
            "grad_input": (problem.output_shape, problem.weight_shape),
            "grad_weight": (problem.input_shape, problem.output_shape),
        }
        self._request = request
        self._operands = [random(generator, request.dtype, shape) for shape in shapes[request.pass_name]]
        shape = passes.result_shape(problem, request.pass_name)
        self._receiver = request.receiving and _random_receiver(generator, request.dtype, shape, request.receiving)

    def for_plan(self, plan: Plan) -> Trial:
        """With the same operands in the form that the plan takes."""
        if not plan.arrives_packed:
            return self
        trial, request = copy.copy(self), self._request
        count = 2 if request.pass_name == "grad_weight" else 1
        packed = [packing.packed(array, request.problem.groups, request.allow_tf32) for array in self._operands[:count]]
        trial._operands = [*packed, *self._operands[count:]]
        return trial

    def results(self, steps: passes.Pass) -> list[Array]:
        first, second, *bias = self._operands
        with options(allow_tf32=self._request.allow_tf32):
            if self._receiver:
                return [passes.result_for(self._receiver, steps, first, second, bias[0] if bias else None)]
            if self._request.pass_name != "grad_weight":
                return [steps.run(first, second, bias[0] if bias else None)]
            dw, db = steps.run(first, second, True)
        return [dw, bias_kernels.gradient(second.reshape(*second.shape[:2], -1)) if db is None else db]

    def fresh_results(self, steps: passes.Pass) -> list[Array]:
        with poisoned_memory():
            return self.results(steps)

    def agrees(self, steps: passes.Pass, expected: list[Array], summing_error: float) -> bool:
        """`summing_error` is what float32 sums may differ by, relative to the largest result."""
        tolerance = tolerance_for(self._request.dtype, self._request.allow_tf32, summing_error)
        pairs = [*zip(self.fresh_results(steps), expected, strict=True)]
        if self._receiver and self._receiver.term and not has_right_sums(self._receiver.term, pairs[0][0]):
            return False
        return all(is_close(*pair, tolerance) for pair in pairs) and self._has_right_moments(steps)

    def _has_right_moments(self, steps: passes.Pass) -> bool:
        """Those of the first sample, against its output."""
        if not (isinstance(steps, passes.Measuring) and steps.moments_shape):
            return True
        moments = cupy.asarray(np.full(steps.moments_shape, np.nan, np.float32))
        y = steps.run(*self._operands, moments=moments)[0]  # type: ignore[misc]
        rows, (counts, means, squares) = y.reshape(len(y), -1), moments.get()[:, :, 0].astype(float)
        found = counts.sum(1), (counts * means).sum(1), (squares + counts * means**2).sum(1)
        wanted = [[np.sum(row**power) for power in range(3)] for row in (it.get().astype(float) for it in rows)]
        return bool(np.allclose(np.transpose(found), wanted, rtol=1e-4, atol=1e-5 * rows.shape[1]))


def has_right_sums(term: Term, grad: Array) -> bool:
    """Whether the sums that were taken with a gradient, if any, are those of the plain kernel."""
    found, expected = (normalization.gradient_sums(term._replace(grad=grad, sums=sums)) for sums in (term.sums, None))
    return all(is_close(*pair, 1e-3) for pair in zip(found, expected, strict=True))


def random_term(
    generator: np.random.Generator, dtype: DType, shape: Sizes, statistics_shape: Sizes, function: Function | None
) -> Term:
    """About half of its normalized values are negative."""
    mean, variance, weight, bias = (
        cupy.asarray(generator.uniform(*ends, size).astype(dtypes.accumulator(dtype)))
        for ends, size in zip(
            [(0, 0.1), (0.05, 0.1), (0.5, 1), (0, 0.3)], [statistics_shape] * 2 + [shape[1:2]] * 2, strict=True
        )
    )
    return Term(random(generator, dtype, shape), mean, variance, 1e-3, weight, bias, function, sums=GradientSums())


def _random_receiver(generator: np.random.Generator, dtype: DType, shape: Sizes, receiving: Receiving) -> Receiver:
    (gap, statistics_shape, eps, function), size = receiving, math.prod(shape[1:])
    addend = random(generator, dtype, (shape[0], size + gap))[:, :size].reshape(shape)
    if not statistics_shape:
        return Receiver(addend)
    return Receiver(addend, random_term(generator, dtype, shape, statistics_shape, function)._replace(eps=eps))


def poisoned_memory() -> Any:
    """In this block all new memory holds NaN, or a kernel could pass on what the one before it left there."""
    allocate = cupy.cuda.get_allocator()

    def poisoned(size: int) -> Any:
        memory = allocate(size)
        memory.memset_async(0xFF, size, cupy.cuda.get_current_stream())
        return memory

    return cupy.cuda.using_allocator(poisoned)


def tolerance_for(dtype: DType, is_tf32: bool, in_float32: float) -> float:
    kind = "tf32" if is_tf32 else dtypes.name_of(dtype)
    return _ROUNDING_ERRORS.get(kind, in_float32 if kind == "float32" else 1e-11)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "status", None) == 2


def is_refusal(error: Exception) -> bool:
    """Whether a kernel could not be compiled or started. Unlike a fault, that leaves the device usable."""
    if isinstance(error, cupy.cuda.driver.CUDADriverError | cupy.cuda.runtime.CUDARuntimeError):
        return error.status in _REFUSING_STATUSES
    return isinstance(error, MemoryError | cupy.cuda.compiler.CompileException)


def random(generator: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Small enough that no sum overflows float16."""
    values = cupy.empty(math.prod(shape), dtype)
    period = cupy.asarray((generator.standard_normal(min(values.size, _PERIOD)) / 4).astype(dtype))
    for first in range(0, values.size, _PERIOD):
        values[first : first + _PERIOD] = period[: values.size - first]
    return values.reshape(shape)


def is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    """On the host, so that no kernel has a say. NaN never agrees."""
    errors, largest = [], 0.0
    for first in range(0, actual.size, _COMPARED_AT_ONCE):
        found, wanted = (
            array.ravel()[first : first + _COMPARED_AT_ONCE].get().astype(dtypes.accumulator(array.dtype), copy=False)
            for array in (actual, expected)
        )
        errors.append(np.abs(found - wanted).max())
        largest = max(largest, np.abs(wanted).max())
    return all(error <= tolerance * largest for error in errors)
