"""A 1x1 convolution with few filters, which reads its pending input in place."""

from __future__ import annotations

import math
from typing import NamedTuple

import cupy

from ....core import dtypes
from ....core.arrays import Array
from ....core.dtypes import DType
from ....specs.activations import Function
from ....specs.pending import Pending, Term
from ....specs.windows import ConvProblem, Sizes, ceil_div
from ...launch import BLOCK, Kernel, Launch, cached, kernel
from ...planner import tile_shapes
from .. import bias as bias_kernels
from ..normalization import kind_of, layout_of, sets_of

MOST_CHANNELS, BAND = 256, 4  # as in head.cu
_MOST_FILTERS = 8  # whose sums a thread has registers for
_LEAST_POSITIONS = 2**16  # fewer would leave most of a GPU idle
_GRADIENT_BLOCKS = 6 * 132  # fixed, so that the order of sums depends on shapes alone


class Variant(NamedTuple):
    """What head.cu is compiled for."""

    dtype: DType
    function: Function | None
    filters: int

    def kernel(self, name: str = "head_forward") -> Kernel:
        return kernel("conv/head.cu", name, T=self.dtype, KIND=kind_of(self.function), FILTERS=self.filters)


def variant_for(problem: ConvProblem, x: Pending) -> Variant | None:
    """None unless these kernels suit the layer and its input."""
    if problem.filters > _MOST_FILTERS or len(x.terms) != 1 or x.packed or not _suits(problem, x.dtype):
        return None
    (term,) = x.terms
    return Variant(x.dtype, term.function, problem.filters) if term.has_steps and term.grad is None else None


def _suits(problem: ConvProblem, dtype: DType) -> bool:
    channels, positions = problem.channels, problem.window.positions
    fits = (
        channels <= MOST_CHANNELS and not channels % BAND and not positions * dtype.itemsize % tile_shapes.CHUNK_BYTES
    )
    return (
        fits and problem.window.is_pointwise and problem.groups == 1 and problem.batch * positions >= _LEAST_POSITIONS
    )


def forward(term: Term, weight: Array, bias: Array | None) -> Array:
    y = cupy.ndarray((len(term.x), len(weight), *term.x.shape[2:]), weight.dtype)
    _launches(*layout_of(term), len(weight))[0](*term.arrays, weight, bias, y)
    return y


def gradients(term: Term, weight: Array | None, grad_output: Array) -> tuple[Array | None, Array, Array]:
    """Those of the input (given `weight`), the weight and the bias."""
    (filters, *spatial), channels = grad_output.shape[1:], term.x.shape[1]
    _, launch, pieces = _launches(*layout_of(term), filters)
    dx = None if weight is None else cupy.ndarray(term.x.shape, weight.dtype)
    partials = cupy.ndarray((1, filters * channels + filters, pieces), dtypes.accumulator(term.x.dtype))
    sums = term.sums.allocated(dx, pieces) if term.sums and dx is not None else None
    launch(*term.arrays, weight, grad_output, dx, partials, sums)
    totals = bias_kernels.gradient(partials)
    return dx, totals[:-filters].reshape(filters, channels, *[1] * len(spatial)), totals[-filters:]


@cached
def _launches(
    shape: Sizes, dtype: DType, statistics_shape: Sizes, eps: float, function: Function | None, filters: int
) -> tuple[Launch, Launch, int]:
    """Also how many partial sums the second leaves for each result."""
    (batch, channels, *spatial), variant = shape, Variant(dtype, function, filters)
    chunks, bands = math.prod(spatial) * dtype.itemsize // tile_shapes.CHUNK_BYTES, channels // BAND
    sets, blocks = sets_of(channels, statistics_shape, eps, function), ceil_div(chunks, BLOCK)
    splits = max(min(_GRADIENT_BLOCKS // (batch * bands), blocks // 2), 1)
    return (
        variant.kernel().prepared(batch * blocks, BLOCK, chunks, blocks, sets),
        variant.kernel("head_gradients").prepared(batch * splits * bands, BLOCK, chunks, splits, sets),
        batch * splits,
    )
