"""Layers that only rearrange their input."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..core import checks
from ..core.arrays import Array, dense
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.reach import POINTWISE, Reach


class _Reshaping(Module):
    def compute(self, x: Array) -> tuple[Array, Shape]:
        return x.reshape(self.output_shape(x.shape)), x.shape

    def input_gradient(self, shape: Shape, grad_output: Array) -> Array:
        return grad_output.reshape(shape)


class Identity(Module):
    """Passes on an array of any shape."""

    _takes_pending = _folds = True

    def compute(self, x: Array) -> tuple[Array, None]:
        return x, None

    def input_gradient(self, saved: None, grad_output: Array) -> Array:
        return grad_output

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def reach(self, shape: Shape) -> Reach:
        return POINTWISE


class Flatten(_Reshaping):
    """Merges the axes from `start_dim` to `end_dim`: by default (N, ...) -> (N, features)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = checks.integer("start_dim", start_dim), checks.integer("end_dim", end_dim)

    def output_shape(self, shape: Shape) -> Shape:
        start, end = (
            checks.axis("start_dim", self.start_dim, len(shape)),
            checks.axis("end_dim", self.end_dim, len(shape)),
        )
        if start > end:
            raise ValueError(f"start_dim {self.start_dim} lies after end_dim {self.end_dim} in shape {shape}")
        merged = shape[start : end + 1]
        return (*shape[:start], None if None in merged else math.prod(merged), *shape[end + 1 :])


class Reshape(_Reshaping):
    """(N, ...) -> (N, *shape); or, unless `batched`, the whole array -> `shape`. One size may be -1."""

    def __init__(self, shape: Sequence[int], batched: bool = True) -> None:
        self.shape, self.batched = checks.sizes("shape", shape, -1), checks.flag("batched", batched)
        if self.shape.count(-1) > 1 or 0 in self.shape:
            raise ValueError(f"sizes must be positive, with at most one -1; got {self.shape}")

    def output_shape(self, shape: Shape) -> Shape:
        if self.batched and not shape:
            raise ValueError("expected an input with a batch axis, got shape ()")
        batch, rest = (shape[:1], shape[1:]) if self.batched else ((), shape)
        if None in rest:
            if self.shape[:1] != (-1,):
                raise ValueError(f"cannot reshape {shape}, whose batch size is unknown, to {self.shape}")
            return (None, *self.shape[1:])
        count, known = math.prod(rest), abs(math.prod(self.shape))
        if count % known if -1 in self.shape else count != known:
            raise ValueError(f"cannot reshape {'each sample of ' if self.batched else ''}{shape} to {self.shape}")
        return (*batch, *(count // known if size == -1 else size for size in self.shape))


class Permute(Module):
    """Reorders all axes, the batch's too: `shape` -> `(shape[axes[0]], shape[axes[1]], ...)`."""

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = checks.sizes("axes", axes)
        if sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError(f"axes must hold each of 0 to {len(self.axes) - 1} once, got {self.axes}")

    def compute(self, x: Array) -> tuple[Array, None]:
        self.output_shape(x.shape)
        return dense(x.transpose(self.axes)), None

    def input_gradient(self, saved: None, grad_output: Array) -> Array:
        return dense(grad_output.transpose([self.axes.index(axis) for axis in range(len(self.axes))]))

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.axes):
            raise ValueError(f"expected an input of rank {len(self.axes)}, got shape {shape}")
        return tuple(shape[axis] for axis in self.axes)
