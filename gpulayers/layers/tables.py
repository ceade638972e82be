"""Layers that combine a list of inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core import checks, dtypes
from ..core.arrays import Array, Place, dense
from ..functional import fusion, products, tables
from ..module.layouts import Shape
from ..module.module import Module
from ..module.record import label
from ..specs.pending import Pending, computed
from ..specs.reach import POINTWISE, Reach


class _ElementwiseTable(Module):
    input_count = "any"

    def output_shape(self, shape: list[Shape]) -> Shape:
        return tables.common_shape(shape)

    def reach(self, shape: list[Shape]) -> Reach:
        return POINTWISE


class _SummingTable(_ElementwiseTable):
    _averages: bool
    _takes_pending = True

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)

    def compute(self, x: list[Array | Pending]) -> tuple[Array, int]:
        if type(x[0]) is Pending:
            if len(x) == 2 and x[0].shape == x[1].shape and not self._averages:
                return fusion.added(*x), 2
            x = list(map(computed, x))
        return tables.add(x, len(x) if self._averages else 1), len(x)

    def input_gradient(self, count: int, grad_output: Array | Pending) -> list[Array]:
        grad_output = computed(grad_output)
        return [tables.add([grad_output], count) if self._averages else grad_output] * count

    def _run_alone(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        # Not inside a model, since another layer may still need that input.
        output = super()._run_alone(args, keywords)
        if not self.inplace:
            return output
        target = args[0][0]
        if not dtypes.is_float(target.dtype):
            raise TypeError(f"{label(self)}: with inplace=True the first input must hold floats, got {target.dtype}")
        repeats = any(size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True))
        if repeats or (isinstance(target, np.ndarray | np.generic) and not target.flags.writeable):
            raise ValueError(
                f"{label(self)}: with inplace=True the first input must be writable, but it is read-only or broadcast"
            )
        with Place.of(output=output):
            target[...] = output
        return target

    def __repr__(self) -> str:
        return self._heading()


class CAveTable(_SummingTable):
    """[a, b, ...] of one shape -> their element-wise mean.

    With `inplace`, a direct call writes the mean into `a` and returns that; inside a container nothing is overwritten.
    """

    _averages = True
    _parity_case = (), [(3, 11)] * 3


class CAddTable(_SummingTable):
    """[a, b, ...] of one shape -> their element-wise sum. `inplace` is as in `CAveTable`."""

    _averages = False


class CMulTable(_ElementwiseTable):
    """[a, b, ...] of one shape -> their element-wise product."""

    def compute(self, x: list[Array]) -> tuple[Array, list[Array]]:
        return tables.multiply(x), x

    def input_gradient(self, x: list[Array], grad_output: Array) -> list[Array]:
        return [tables.multiply([grad_output, *x[:index], *x[index + 1 :]]) for index in range(len(x))]


class CMaxTable(_ElementwiseTable):
    """[a, b, ...] of one shape -> their element-wise maximum. On a tie the earliest input gets the gradient."""

    _parity_case = (), [(3, 11)] * 2

    def compute(self, x: list[Array]) -> tuple[Array, list[Array]]:
        return tables.maximum(x), x

    def input_gradient(self, x: list[Array], grad_output: Array) -> list[Array]:
        return tables.maximum_gradients(x, grad_output)


class JoinTable(Module):
    """[a, b, ...], whose shapes differ only along `axis` -> their concatenation. Axes start at 0."""

    input_count = "any"
    _takes_pending = True
    _parity_case = (1,), [(2, 3), (2, 5)]

    def __init__(self, axis: int) -> None:
        self.axis = checks.integer("axis", axis)

    def _joined_axis(self, rank: int) -> int:
        return checks.axis("axis", self.axis, rank)

    def compute(self, x: list[Array | Pending]) -> tuple[Array | Pending, tuple[int, tuple[int, ...], bool]]:
        axis = self._joined_axis(x[0].ndim)
        _joined_shape(axis, *[part.shape for part in x])
        sizes = tuple([part.shape[axis] for part in x])
        if axis == 1 and type(x[0]) is Pending:
            return fusion.joined(x), (axis, sizes, True)
        return tables.join(list(map(computed, x)), axis), (axis, sizes, False)

    def input_gradient(self, saved: tuple[int, tuple[int, ...], bool], grad_output: Array | Pending) -> list[Array]:
        (axis, sizes, may_wait), whole = saved, computed(grad_output)
        if may_wait:
            return [whole[:, start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        return tables.split(whole, axis, sizes)

    def output_shape(self, shape: list[Shape]) -> Shape:
        return _joined_shape(self._joined_axis(len(shape[0])), *shape)

    def reach(self, shape: list[Shape]) -> Reach | None:
        return POINTWISE if self._joined_axis(len(shape[0])) == 1 else None


@functools.lru_cache(maxsize=1024)
def _joined_shape(axis: int, *shapes: Shape) -> Shape:
    try:
        rest = tables.common_shape([(*sizes[:axis], 0, *sizes[axis + 1 :])[: len(sizes)] for sizes in shapes])
    except ValueError:
        found = ", ".join(map(str, shapes))
        raise ValueError(f"expected shapes that differ only on axis {axis}, got {found}") from None
    lengths = [sizes[axis] for sizes in shapes]
    return (*rest[:axis], None if None in lengths else sum(lengths), *rest[axis + 1 :])


class BiasAdd(Module):
    """[value (..., C), bias (C,)] -> value + bias. The bias is an input, not a parameter."""

    input_count = 2
    _parity_case = (), [(70, 3), (3,)]

    def compute(self, x: list[Array]) -> tuple[Array, None]:
        value, bias = x
        self.output_shape([value.shape, bias.shape])
        return products.add_bias(value, bias, -1), None

    def input_gradient(self, saved: None, grad_output: Array) -> list[Array]:
        return [grad_output, dense(products.bias_gradient(grad_output, -1), grad_output.dtype)]

    def output_shape(self, shape: list[Shape]) -> Shape:
        value, bias = shape
        if not value or bias != value[-1:]:
            raise ValueError(f"expected a bias as long as the value's last axis, got shapes {value} and {bias}")
        return value
