"""Arrays that have been described but not computed, so that the layer which reads one can do that work on its way."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.arrays import ALIGNMENT, Array, namespace
from ..core.dtypes import DType, accumulator
from ..core.tracing import Span, Timers
from .activations import Function
from .windows import Sizes


class GradientSums:
    """Where the kernel that makes the gradient of a normalized value leaves the sums that the normalization needs."""

    __slots__ = ("_grad", "_partials")

    def __init__(self) -> None:
        self._partials: Array | None = None

    def allocated(self, grad: Array, pieces: int) -> Array:
        """An array (C, pieces, 2) for the partial sums of `grad`; see term.cuh."""
        self._grad = weakref.ref(grad)
        self._partials = namespace(grad).empty((grad.shape[1], pieces, 2), accumulator(grad.dtype))
        return self._partials

    def taken_of(self, grad: Array) -> Array | None:
        """None if the gradient that has arrived is another array, as it is when something was added to it."""
        partials, self._partials = self._partials, None
        return partials if partials is not None and self._grad() is grad else None


class Term(NamedTuple):
    """`function((x - mean) / sqrt(variance + eps) * weight + bias)` for x (N, C, ...), without the steps that are None.

    With `grad`, the gradient of that value, it is the gradient of x instead. Each step rounds to the type of x, as if
    it were a layer of its own. The statistics are (1 or N, groups), and like the parameters in the accumulator's type.
    """

    x: Array  # dense; but where it stands alone, its samples may lie apart
    mean: Array = None
    variance: Array = None
    eps: float = 0.0
    weight: Array = None
    bias: Array = None
    function: Function | None = None
    grad: Array = None
    # For statistics that were measured on x: (2, sets), the means that carry the gradient through them.
    grad_means: Array = None
    sums: GradientSums | None = None  # from which those are found

    @property
    def arrays(self) -> tuple[Array, ...]:
        """As kernels take them."""
        return self.x, self.mean, self.variance, self.weight, self.bias

    @property
    def has_steps(self) -> bool:
        """Whether it is anything but x."""
        return self.mean is not None or self.bias is not None or self.function is not None

    @property
    def is_affine(self) -> bool:
        """Whether it has statistics or a bias."""
        return self.mean is not None or self.bias is not None


class Packed(NamedTuple):
    """Values in the layout of the convolution kernels."""

    array: Array  # bytes, (groups, units of a group, N, positions, bytes of a unit); zeros fill a group's last unit
    is_rounded: bool  # to TF32


class Receiving(NamedTuple):
    """All of a `Receiver` that a prepared launch depends on."""

    addend_gap: int  # the elements between its samples
    statistics_shape: Sizes = ()  # of the term, if there is one
    eps: float = 0.0
    function: Function | None = None


class Receiver(NamedTuple):
    """What awaits a layer's input gradient. The kernel that makes the gradient may see to both."""

    addend: Array = None  # the gradient from another reader of that input, which the result must include
    term: Term | None = None  # the input, if it has `sums`

    def layout(self) -> Receiving | None:
        """None if no kernel can read the addend where it is."""
        gap = 0 if self.addend is None else sample_step(self.addend) - math.prod(self.addend.shape[1:])
        if gap < 0:
            return None
        term = self.term
        return Receiving(gap, term.mean.shape, term.eps, term.function) if term else Receiving(gap)

    def added_to(self, grad: Array) -> Array:
        """For a kernel that cannot."""
        return grad if self.addend is None else grad + self.addend


class Origin(NamedTuple):
    """The pass of a layer that left a value pending. A profile counts the work there, unless another layer does it."""

    phase: str
    layer: str
    timers: Timers | None


@dataclasses.dataclass(frozen=True)
class Waiting:
    """The `compute` of a convolution's output whose kernel can still take on the steps of its one term.

    The term's x says only where the output will be, so none but layers with `_folds` may be given such a value.
    """

    launch: Callable[[Term], Array]

    def __call__(self, value: Pending) -> Array:
        phase, layer, timers = value.origin or ("forward", None, None)
        with Span(phase, True, layer=layer, timers=timers):
            return self.launch(value.terms[0])


class Pending:
    """Stands for its `terms` side by side along axis 1. `compute` makes a dense array of it."""

    __slots__ = (
        "compute",
        "dtype",
        "halves",
        "is_recorded",
        "moments",
        "ndim",
        "origin",
        "packed",
        "shape",
        "terms",
        "totals",
        "wants_totals",
    )

    def __init__(
        self, shape: Sizes, dtype: DType, terms: tuple[Term, ...], compute: Callable[[Pending], Array]
    ) -> None:
        self.shape, self.ndim, self.dtype, self.terms, self.compute = shape, len(shape), dtype, terms, compute
        self.is_recorded = True  # whether it is read for the sake of gradients, so that its terms stay in memory anyway
        self.origin: Origin | None = None
        self.packed: Packed | None = None  # once a convolution has read it
        self.halves: list[Pending] | None = None  # of a join, if one is packed already, so that only the other need be
        self.moments: Array | None = None  # (3, C, N, bricks): counts, means and squares, from the kernel that made it
        self.wants_totals = False  # whether a bias needs the sum of each channel,
        self.totals: Array | None = None  # and their parts (1, C, pieces), once it has been packed

    @classmethod
    def of(cls, x: Array) -> Pending:
        """A dense array as it is. A layer that is given a pending value may return one."""
        return cls(x.shape, x.dtype, (Term(x),), first_array)

    @classmethod
    def joined(cls, parts: list[Pending], compute: Callable[[Pending], Array]) -> Pending:
        """The parts have one type, and differ in shape only along axis 1."""
        (batch, _, *spatial), channels = parts[0].shape, sum([part.shape[1] for part in parts])
        whole = cls((batch, channels, *spatial), parts[0].dtype, sum([part.terms for part in parts], ()), compute)
        whole.halves = parts if len(parts) == 2 and (parts[0].packed or parts[1].packed) else None
        return whole

    @property
    def awaits_activation(self) -> bool:
        """Whether an activation can become part of its one term."""
        return len(self.terms) == 1 and self.terms[0].function is None and self.terms[0].is_affine

    def array(self) -> Array:
        """The values. From then on they are the one term, so nothing is computed twice or kept for longer."""
        if self.compute is not first_array:
            self.terms, self.compute, self.halves = (Term(self.compute(self)),), first_array, None
        return self.terms[0].x


def unpacked(value: Pending) -> Array:
    """The `compute` of a value that is left only in its packed form. Few passes cannot read that."""
    if value.halves:
        halves = list(map(unpacked, value.halves))
        return namespace(halves[0]).concatenate(halves, 1)
    assert value.packed
    units, (batch, channels, *_) = value.packed.array.view(value.dtype), value.shape
    rows = units.transpose(2, 0, 1, 4, 3).reshape(batch, len(units), -1, units.shape[3])
    return rows[:, :, : channels // len(units)].copy().reshape(value.shape)


def sample_step(x: Array) -> int:
    """How many elements apart the samples of a device array (N, C, ...) lie. Zero unless each is dense and aligned."""
    if x.ndim < 3 or not x.size or not x[0]._c_contiguous or x.strides[0] < 0:
        return 0
    return 0 if (x.data.ptr | x.strides[0]) % ALIGNMENT else int(x.strides[0] // x.itemsize)


def first_array(value: Any) -> Any:
    """An array that is in the same place as a pending value; anything else as it is."""
    return value.terms[0].x if type(value) is Pending else value


def launched(value: Any) -> Any:
    """The same value, which is no longer `Waiting`."""
    if type(value) is Pending and type(value.compute) is Waiting:
        value.array()
    return value


def computed(value: Any) -> Any:
    """The array for a pending value; anything else as it is."""
    return value.array() if type(value) is Pending else value
