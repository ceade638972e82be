"""The standard normal distribution function at full precision. NumPy has no erf, and SciPy is no dependency."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..core import dtypes
from ..core.arrays import Array
from ..core.dtypes import DType

# Outside this range the function rounds to 0 or 1 in float64.
_LOWEST, _HIGHEST = -39, 9
_NODES_PER_UNIT = 2048
_STEP = 1 / _NODES_PER_UNIT
_INDEX_BITS = 2**17 - 1


def normal_cdf(x: Array) -> Array:
    """For float32 or float64: the value at the nearest tabulated point, plus the density's integral from there to x.

    That integral is width * density(middle) * (1 + width^2 (middle^2 - 1) / 24 + ...). NaN stays NaN.
    """
    steps = x.clip(_LOWEST, _HIGHEST)
    steps *= _NODES_PER_UNIT
    # Adding a number whose last bit is worth 1 rounds to a node, and leaves that node's index in the low bits.
    rounder = 2 ** np.finfo(x.dtype).nmant - _LOWEST * _NODES_PER_UNIT
    nearest = steps + rounder
    index = nearest.view(f"i{x.itemsize}") & _INDEX_BITS
    nearest -= rounder
    width = steps - nearest
    exponent = np.square(np.add(steps, nearest, out=steps), out=steps)
    exponent *= -(_STEP**2) / 8  # -middle^2 / 2
    if x.dtype == dtypes.FLOAT64:  # the second term is below float32's rounding
        exponent -= (exponent + 0.5) * (_STEP**2 / 12) * width * width
    result = np.exp(exponent, out=exponent)
    result *= width
    result *= _STEP / math.sqrt(2 * math.pi)
    result += _table(x.dtype).take(index, out=width, mode="wrap")  # NaN gives any index
    return result


@functools.cache
def _table(dtype: DType) -> Array:
    nodes = range(_LOWEST * _NODES_PER_UNIT, _HIGHEST * _NODES_PER_UNIT + 1)
    return np.array([math.erfc(-node * _STEP * math.sqrt(0.5)) / 2 for node in nodes], dtype)
