"""Batch, instance and group normalization. They differ in which elements share a mean and a variance."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ..core import checks, dtypes, ranks
from ..core.arrays import Array, namespace
from ..core.dtypes import DTypeLike
from ..functional import fusion, normalization
from ..functional.normalization import LEAST_EPS, Statistics
from ..init import Ones, Zeros
from ..module.layouts import Shape
from ..module.module import Module
from ..module.slots import mark_changed
from ..specs.pending import GradientSums, Pending, Term, computed, first_array
from ..specs.reach import POINTWISE, Reach
from ..specs.windows import MOST_EXTENT, batched_shape

_RUNNING = ("running_mean", "running_var")


class _Saved(NamedTuple):
    term: Term  # without statistics for an empty batch
    measured: bool  # whether they depend on the input
    may_wait: bool  # whether the gradient may be pending


class Normalization(Module):
    """(x - mean) / sqrt(variance + eps) * weight + bias. Statistics and the arithmetic are at least float32."""

    _normalizes = _takes_pending = _folds = True
    _adjustable: ClassVar = {
        "eps": functools.partial(checks.real, least=LEAST_EPS),
        "momentum": lambda name, value: None if value is None else checks.real(name, value, 0, 1),
    }

    def _configure(self, channels: int, eps: float, affine: bool, bias: bool, dtype: DTypeLike) -> None:
        self.eps, self.affine = eps, checks.flag("affine", affine)
        with_bias, dtype = checks.flag("bias", bias), dtypes.floating(dtype)
        if self.affine:
            self.add_parameter("weight", (channels,), Ones(), dtype)
            if with_bias:
                self.add_parameter("bias", (channels,), Zeros(), dtype)

    @property
    def _uses_own_statistics(self) -> bool:
        return True

    def _batched(self, shape: Shape) -> Shape:
        """Checks the shape and gives it a batch axis."""
        raise NotImplementedError

    def _statistics(self, x: Array, partials: Array | None) -> Statistics:
        raise NotImplementedError

    def compute(self, x: Array | Pending) -> tuple[Array | Pending, _Saved]:
        is_batched = len(self._batched(x.shape)) == x.ndim
        may_wait = is_batched and type(x) is Pending
        folds = may_wait and not self._uses_own_statistics and fusion.can_fold(x, normalizing=True)
        given, partials, x = x, x.moments if may_wait else None, first_array(x) if folds else computed(x)
        batch = x if is_batched else x[None]
        if not x.size:
            return x, _Saved(Term(batch), False, False)
        (mean, variance, set_size), wide = self._statistics(batch, partials), dtypes.accumulator(x.dtype)
        weight, bias = self._cast("weight", wide, to_save=True), self._cast("bias", wide, to_save=may_wait)
        if folds:
            y = fusion.folded(given, mean=mean, variance=variance, eps=self.eps, weight=weight, bias=bias)
            return y, _Saved(y.terms[0], False, True)
        term = Term(
            batch, mean, variance, self.eps, weight, bias, sums=GradientSums() if may_wait and set_size else None
        )
        if may_wait:
            return fusion.described(term), _Saved(term, bool(set_size), True)
        y = normalization.normalize(term)
        return y if is_batched else y[0], _Saved(term._replace(bias=None), bool(set_size), False)

    def gradients(
        self, saved: _Saved, grad_output: Array | Pending, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Array | Pending, Mapping[str, Array]]:
        (term, measured, may_wait), shape, found = saved, grad_output.shape, {}
        if term.mean is None:
            return grad_output, {name: namespace(term.x).zeros_like(self.weight) for name in for_parameters}
        term = fusion.with_gradient(term, grad_output if may_wait else computed(grad_output).reshape(term.x.shape))
        if for_parameters or (for_input and measured):
            found["weight"], found["bias"], grad_means = normalization.gradient_sums(term)
            term = term._replace(grad_means=grad_means) if measured else term
        if not for_input:
            return None, found
        return fusion.described(term) if may_wait else normalization.input_gradient(term).reshape(shape), found

    def output_shape(self, shape: Shape) -> Shape:
        self._batched(shape)
        return shape


class TrackingNormalization(Normalization):
    """A normalization of each channel, which may keep running statistics for evaluation."""

    _rank: ClassVar[int]
    num_features: int
    running_mean: Array
    running_var: Array
    num_batches_tracked: Array

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.num_features = checks.integer("num_features", num_features, 1, MOST_EXTENT)
        self._configure(self.num_features, eps, affine, bias, dtype)
        self.momentum = momentum
        self.track_running_stats = checks.flag("track_running_stats", track_running_stats)
        if self.track_running_stats:
            wide = dtypes.accumulator(dtypes.floating(dtype))
            self.add_buffer("running_mean", np.zeros(self.num_features, wide))
            self.add_buffer("running_var", np.ones(self.num_features, wide))
            self.add_buffer("num_batches_tracked", np.zeros((), np.int64))

    @property
    def _uses_own_statistics(self) -> bool:
        return self.training or "running_mean" not in self._slots

    def _measured(
        self, x: Array, partials: Array | None, groups: int | None, momentum: float | None, counts: bool
    ) -> Statistics:
        if not self._uses_own_statistics:
            mean, variance = (self._cast(name, dtypes.accumulator(x.dtype), to_save=True) for name in _RUNNING)
            return normalization.constants(x, mean, variance)
        if math.prod(x.shape[2:]) * (1 if groups else len(x)) == 1:
            raise ValueError(f"expected more than one value for each mean and variance, got shape {x.shape}")
        statistics = normalization.measure(x, groups, partials)
        if self.track_running_stats:
            running = self.running_mean, self.running_var, self.num_batches_tracked if counts else None
            update = functools.partial(self._move_running, normalization.running_update(*running, statistics, momentum))
            if ranks.listener and groups is None:
                update = functools.partial(ranks.listener.measured, self, statistics, update)
            self.after_forward(update)
        return statistics

    def _move_running(self, update: Callable[[], None]) -> None:
        update()
        mark_changed([self._slots[name] for name in _RUNNING])

    def reach(self, shape: Shape) -> Reach | None:
        return None if self._uses_own_statistics else POINTWISE


class BatchNorm(TrackingNormalization):
    """The one implementation behind the batch normalizations; subclasses fix the rank."""

    def _batched(self, shape: Shape) -> Shape:
        if len(shape) != self._rank + 2 and (self._rank, len(shape)) != (1, 2):
            axes = ", ".join(("depth", "height", "width")[-self._rank :])
            optional = " or (batch, channels)" if self._rank == 1 else ""
            raise ValueError(f"expected an input (batch, channels, {axes}){optional}, got shape {shape}")
        return _with_channels(self.num_features, shape, shape)

    def _statistics(self, x: Array, partials: Array | None) -> Statistics:
        return self._measured(x, partials, None, self.momentum, counts=True)


class BatchNorm1d(BatchNorm):
    """Keeps the shape (N, num_features, W) or (N, num_features). The arguments are those of `BatchNorm3d`."""

    _rank = 1


class BatchNorm2d(BatchNorm):
    """Keeps the shape (N, num_features, H, W). The arguments are those of `BatchNorm3d`."""

    _rank = 2
    _parity_case = (3,), (2, 3, 4, 5)


class BatchNorm3d(BatchNorm):
    """Normalizes each channel of (N, num_features, D, H, W) over the batch and the volume.

    - `eps` is added to the variance before its root is taken. It must be positive.
    - `momentum` is how far training moves `running_mean` and `running_var` towards each batch's statistics. With None,
      they are the average of all batches. Evaluation uses them.
    - Without `track_running_stats`, both modes use the batch's own statistics.
    - `affine` adds a learned `weight` (num_features,), and a learned `bias` of that shape unless `bias` is False.
    - `dtype` is the type of those parameters and of the output.
    """

    _rank = 3


class InstanceNorm(TrackingNormalization):
    """The one implementation behind the instance normalizations, whose defaults differ; subclasses fix the rank."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias, dtype=dtype)

    def _batched(self, shape: Shape) -> Shape:
        return _with_channels(self.num_features, batched_shape(shape, self._rank), shape)

    def _statistics(self, x: Array, partials: Array | None) -> Statistics:
        return self._measured(x, partials, self.num_features, self.momentum or 0.0, counts=False)


class InstanceNorm1d(InstanceNorm):
    """Keeps the shape (N, num_features, W), or the same without N. The arguments are those of `InstanceNorm3d`."""

    _rank = 1


class InstanceNorm2d(InstanceNorm):
    """Keeps the shape (N, num_features, H, W), or the same without N. The arguments are those of `InstanceNorm3d`."""

    _rank = 2


class InstanceNorm3d(InstanceNorm):
    """Normalizes each channel of each sample of (N, num_features, D, H, W), or the same without N, over the volume.

    With `track_running_stats`, evaluation uses running statistics. As in PyTorch, `num_batches_tracked` stays at zero,
    and `momentum=None` leaves the running statistics as they are. `eps`, `affine`, `bias` and `dtype` are as in
    `BatchNorm3d`.
    """

    _rank = 3


class GroupNorm(Normalization):
    """Normalizes each sample of (N, num_channels, ...) over each of `num_groups` runs of channels, in either mode.

    `eps`, `affine`, `bias` and `dtype` are as in `BatchNorm3d`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        self.num_groups = checks.integer("num_groups", num_groups, 1)
        self.num_channels = checks.integer("num_channels", num_channels, 1, MOST_EXTENT)
        if self.num_channels % self.num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        self._configure(self.num_channels, eps, affine, bias, dtype)

    def _batched(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise ValueError(f"expected an input (batch, channels, ...), got shape {shape}")
        return _with_channels(self.num_channels, shape, shape)

    def _statistics(self, x: Array, partials: Array | None) -> Statistics:
        return normalization.measure(x, self.num_groups, partials)


def _with_channels(channels: int, batched: Shape, given: Shape) -> Shape:
    if batched[1] != channels:
        raise ValueError(f"expected {channels} channels, got {batched[1]} in an input of shape {given}")
    return batched
