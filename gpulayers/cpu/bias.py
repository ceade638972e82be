"""Adding one value for each channel, and its adjoint. Arrays are seen as (outer, channels, inner)."""

from __future__ import annotations

import numpy as np

from ..core import dtypes
from ..core.arrays import Array
from ..core.dtypes import DType
from . import threads

_NANOSECONDS_EACH = 0.3


@np.errstate(all="ignore")
def add(x: Array, bias: Array) -> Array:
    return x + bias[:, None]


@np.errstate(all="ignore")
def gradient(grad_output: Array) -> Array:
    """The sum for each channel, in the accumulator's type."""
    wide = dtypes.accumulator(grad_output.dtype)
    # NumPy sums pairwise along the last axis only, so the outer one gets double precision.
    planes = grad_output[..., 0] if grad_output.shape[2] == 1 else _plane_sums(grad_output, wide)
    return planes.sum(0, dtype=np.promote_types(wide, np.float64)).astype(wide)


def _plane_sums(array: Array, dtype: DType) -> Array:
    if (nanoseconds := array.size * _NANOSECONDS_EACH) < 2 * threads.LEAST_NANOSECONDS:
        return array.sum(2, dtype)
    sums = np.empty(array.shape[:2], dtype)
    with threads.sharing():
        threads.split(lambda part: array[:, part].sum(2, dtype, sums[:, part]), array.shape[1], nanoseconds)
    return sums
