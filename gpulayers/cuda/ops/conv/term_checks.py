"""The first-use checks of the kernels that compute a `Term`, beside the plain kernels that they stand for."""

from __future__ import annotations

from typing import TypeAlias

import cupy
import numpy as np

from ....core import dtypes
from ....core.arrays import Array
from ....core.settings import get_options
from ....specs.pending import Pending, Term, unpacked
from ... import devices
from ...launch import BLOCK, cached
from ...planner import tile_shapes
from ..normalization import normalize
from . import checking, comparing, head, line, packing, probes

Variant: TypeAlias = packing.Variant | head.Variant | line.Variant

_GROUPS = 2
_STEPS = 65  # of a thread along a row: an odd number, and more than a block takes


def is_sound(variant: Variant) -> bool:
    """Whether to use that kernel. One that fails is an error under algorithm="fused"."""
    options = get_options()
    return not options.check_kernels or _remembered(variant, options.algorithm, cupy.cuda.runtime.getDevice())


@cached
def _remembered(variant: Variant, algorithm: str, device_number: int) -> bool:
    def fault() -> str | None:
        if isinstance(variant, line.Variant):
            return _folding_fault(variant)
        return _head_fault(variant) if isinstance(variant, head.Variant) else _packing_fault(variant)

    return checking.is_sound(variant.kernel(), devices.current(), fault, goes_on=algorithm == "auto")


def _packing_fault(variant: packing.Variant) -> str | None:
    generator, channels = np.random.default_rng(0), _GROUPS * (tile_shapes.UNIT_BYTES // variant.dtype.itemsize + 1)
    shape = 2, channels, _STEPS * variant.positions
    term = comparing.random_term(generator, variant.dtype, shape, (2, _GROUPS), variant.function)
    if variant.stage == 2:
        grad_means = comparing.random(generator, term.mean.dtype, (2, term.mean.size))
        term = term._replace(grad=comparing.random(generator, variant.dtype, shape), grad_means=grad_means)

    def packed(with_kernel: bool) -> list[Array]:
        value = Pending(shape, variant.dtype, (term if variant.stage else Term(term.x),), unpacked)
        value.wants_totals = variant.totals
        with comparing.poisoned_memory():
            array = packing.packed(value, _GROUPS, variant.rounds, lambda _: with_kernel)
        return [array.view(variant.dtype), *([] if value.totals is None else [value.totals.sum(2)])]

    expected, tolerance = packed(with_kernel=False), comparing.tolerance_for(variant.dtype, variant.rounds, 1e-5)
    _require_reference(expected[0])
    return checking.fault_in(lambda: _agree(packed(with_kernel=True), expected, tolerance), "packing")


def _head_fault(variant: head.Variant) -> str | None:
    generator, (dtype, function, filters) = np.random.default_rng(0), variant
    shape = 2, 2 * head.BAND, (3 * BLOCK + 1) * tile_shapes.CHUNK_BYTES // dtype.itemsize  # two shares of four blocks
    term = comparing.random_term(generator, dtype, shape, (2, _GROUPS), function)
    shapes = (filters, shape[1], 1), (filters,), (2, filters, shape[2])
    weight, bias, grad_output = arrays = [comparing.random(generator, dtype, each) for each in shapes]
    _require_reference(values := normalize(term))
    w, b, dy, x = (array.get().astype(float) for array in (*arrays, values))
    products = w[..., 0] @ x + b[:, None], w[..., 0].T @ dy, (dy @ x.transpose(0, 2, 1)).sum(0), dy.sum((0, 2))
    expected = [cupy.asarray(each.astype(dtypes.accumulator(dtype))) for each in products]

    def agrees() -> bool:
        with comparing.poisoned_memory():
            found = [head.forward(term, weight, bias), *head.gradients(term, weight, grad_output)]
        return _agree(found, expected, comparing.tolerance_for(dtype, False, 1e-4)) and comparing.has_right_sums(
            term, found[1]
        )

    return checking.fault_in(agrees, "a head")


def _folding_fault(variant: line.Variant) -> str | None:
    ((request, steps),) = probes.of(variant.request, variant.plan, devices.current())
    assert isinstance(steps, line.Correlation)
    generator, problem, dtype = np.random.default_rng(0), request.problem, request.dtype
    x, weight = (comparing.random(generator, dtype, shape) for shape in (problem.input_shape, problem.weight_shape))
    term = comparing.random_term(generator, dtype, steps.shape, (1, problem.filters), variant.function)
    _require_reference(expected := normalize(term._replace(x=steps.run(x, weight, None))))

    def agrees() -> bool:
        with comparing.poisoned_memory():
            return _agree(
                [steps.run_folding(term, x, weight, None)], [expected], comparing.tolerance_for(dtype, False, 0)
            )

    return checking.fault_in(agrees, "a folded normalization")


def _require_reference(values: Array) -> None:
    if not np.ptp(values.get().astype(float)) > 0:
        raise checking.NoReferenceError


def _agree(found: list[Array], expected: list[Array], tolerance: float) -> bool:
    return all(comparing.is_close(*pair, tolerance) for pair in zip(found, expected, strict=True))
