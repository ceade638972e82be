"""Activation layers. Each keeps its input's shape, and lets NaN through."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from ..core import checks, dtypes
from ..core.arrays import Array
from ..core.dtypes import DTypeLike
from ..functional import activation, fusion, prelu
from ..functional.softmax import axis_of, softmax_along, softmax_gradient
from ..init import Constant
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.activations import Function
from ..specs.pending import Pending, Term, computed
from ..specs.reach import POINTWISE, Reach


class Activation(Module):
    """A function of each element on its own."""

    _kind: ClassVar[str]
    _takes_pending = _folds = True

    def _function(self) -> Function:
        return Function(self._kind)

    def compute(self, x: Array | Pending) -> tuple[Array | Pending, Term | tuple[Array, Function]]:
        function = self._function()
        if fusion.can_fold(x, normalizing=False):
            return fusion.folded(x, function=function), x.terms[0]
        if type(x) is Pending and (term := fusion.activated(x, function)):
            return fusion.described(term), term
        y, kept = activation.activate(function, computed(x))
        return y, (kept, function)

    def input_gradient(self, saved: Term | tuple[Array, Function], grad_output: Array | Pending) -> Array | Pending:
        if isinstance(saved, Term):
            return fusion.activation_gradient(saved, computed(grad_output))
        kept, function = saved
        return activation.gradient(function, kept, computed(grad_output))

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def reach(self, shape: Shape) -> Reach:
        return POINTWISE


class ReLU(Activation):
    """max(x, 0), for any shape. `inplace` permits overwriting the input; the layer does not make use of it."""

    _kind = "relu"

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)


class LeakyReLU(Activation):
    """x where it is positive, else negative_slope * x, for any shape. `inplace` is as in `ReLU`."""

    _adjustable: ClassVar = {"negative_slope": checks.real}

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope
        self.inplace = checks.flag("inplace", inplace)

    def _function(self) -> Function:
        return Function("leaky_relu", self.negative_slope)


class GELU(Activation):
    """x times the normal distribution function at x, for any shape. `approximate` is "none" or "tanh"."""

    _parity_case = (), (3, 11)

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate
        self._function()

    def _function(self) -> Function:
        return activation.described_gelu(self.approximate)


class SiLU(Activation):
    """x * sigmoid(x), for any shape. `inplace` is as in `ReLU`."""

    _kind = "silu"

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)


class Sigmoid(Activation):
    """1 / (1 + exp(-x)), for any shape."""

    _kind = "sigmoid"


class Tanh(Activation):
    """The hyperbolic tangent, for any shape."""

    _kind = "tanh"


class ReLU6(Activation):
    """min(max(x, 0), 6), for any shape. `inplace` is as in `ReLU`."""

    _kind = "relu6"

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)


class Hardswish(Activation):
    """x * ReLU6(x + 3) / 6, for any shape. `inplace` is as in `ReLU`."""

    _kind = "hardswish"

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)


class Mish(Activation):
    """x * tanh(Softplus(x)), for any shape. `inplace` is as in `ReLU`."""

    _kind = "mish"
    _parity_case = (), (3, 11)

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag("inplace", inplace)


class ELU(Activation):
    """x where it is positive, else alpha * (exp(x) - 1), for any shape. `inplace` is as in `ReLU`."""

    _adjustable: ClassVar = {"alpha": checks.real}

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        self.inplace = checks.flag("inplace", inplace)

    def _function(self) -> Function:
        return Function("elu", self.alpha)


class Softplus(Activation):
    """log(1 + exp(beta * x)) / beta, for any shape; x itself where beta * x exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        _, self.beta, self.threshold = activation.described_softplus(beta, threshold)

    def _function(self) -> Function:
        return Function("softplus", self.beta, self.threshold)


class PReLU(Module):
    """x where it is positive, else weight * x, with learned slopes that start at `init`.

    With one slope the input may have any shape. Otherwise it is (N, num_parameters, ...).
    """

    _parity_case = (3,), (2, 3, 11)

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = "float32") -> None:
        self.num_parameters = checks.integer("num_parameters", num_parameters, 1)
        self.add_parameter("weight", (self.num_parameters,), Constant(checks.real("init", init)), dtype)

    def compute(self, x: Array) -> tuple[Array, tuple[Array, Array]]:
        self.output_shape(x.shape)
        weight = self._cast("weight", dtypes.accumulator(x.dtype), to_save=True)
        return prelu.prelu(x, weight), (x, weight)

    def gradients(
        self, saved: tuple[Array, Array], grad_output: Array, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Array, Mapping[str, Array]]:
        dx, dweight = prelu.gradients(*saved, grad_output)
        return dx if for_input else None, {"weight": dweight} if for_parameters else {}

    def output_shape(self, shape: Shape) -> Shape:
        if self.num_parameters > 1 and shape[1:2] != (self.num_parameters,):
            raise ValueError(f"expected an input (batch, {self.num_parameters} channels, ...), got shape {shape}")
        return shape

    def reach(self, shape: Shape) -> Reach:
        return POINTWISE


class SoftmaxBase(Module):
    _logarithm: ClassVar[bool]
    _normalizes = True

    def __init__(self, dim: int | None = None) -> None:
        self.dim = None if dim is None else checks.integer("dim", dim)

    def _axis(self, shape: Shape) -> int:
        return axis_of(self.dim, len(shape))

    def compute(self, x: Array) -> tuple[Array, Array]:
        y = softmax_along(x, self._axis(x.shape), self._logarithm)
        return y, y

    def input_gradient(self, y: Array, grad_output: Array) -> Array:
        return softmax_gradient(y, grad_output, self._axis(y.shape), self._logarithm)

    def output_shape(self, shape: Shape) -> Shape:
        self._axis(shape)
        return shape

    def reach(self, shape: Shape) -> Reach | None:
        return POINTWISE if self._axis(shape) == 1 else None


class Softmax(SoftmaxBase):
    """exp(x) divided by its sum along `dim`, for any shape. As in PyTorch, None is axis 0 at ranks 1 and 3, else 1."""

    _logarithm = False
    _parity_case = (1,), (2, 5, 3)


class LogSoftmax(SoftmaxBase):
    """The logarithm of `Softmax(dim)`, for any shape, accurate where that would round to zero."""

    _logarithm = True
