"""What a run needs from a layer, and how it names one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from ..core.arrays import Array
from ..core.tracing import Timers
from ..core.trees import Arguments, Tree
from .regularizers import L1L2Regularizer
from .slots import Slot

# How a container runs a child: (key, child, its input) -> its output.
Call: TypeAlias = Callable[[str, Any, Tree], Tree]


class Layer(Protocol):
    """The part of `Module` that a run uses. `Module` explains each member."""

    _name: str | None
    _slots: dict[str, Slot]
    _timers: Timers
    _training: bool
    _changed_at: int
    _is_container: ClassVar[bool]
    _is_free_form: ClassVar[bool]
    _arity: ClassVar[tuple[int, float]]
    _is_custom: ClassVar[bool]
    _multiplies: ClassVar[bool]
    _normalizes: ClassVar[bool]
    _takes_pending: ClassVar[bool]
    _folds: ClassVar[bool]
    _takes_addend: ClassVar[bool]
    inference_only: bool
    w_regularizer: L1L2Regularizer | None
    b_regularizer: L1L2Regularizer | None

    @property
    def input_count(self) -> int | str | None: ...
    @property
    def is_random(self) -> bool: ...
    @property
    def _uses_own_statistics(self) -> bool: ...
    def forward(self, *args: Any, **keywords: Any) -> Any: ...
    def compute(self, x: Tree) -> tuple[Tree, Any]: ...
    def gradients(
        self, saved: Any, grad_output: Tree, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Tree, Mapping[str, Array]]: ...
    def _gradients_onto(
        self, addend: Array, saved: Any, grad_output: Any, for_parameters: frozenset[str]
    ) -> tuple[Tree, Mapping[str, Array]]: ...
    def _route(self, x: Tree, call: Call) -> Tree: ...
    def _child_keys(self) -> Mapping[Any, str]: ...
    def _layers_as_last_run(self) -> list[Any]: ...
    def _scale_of(self, name: str) -> float: ...
    def _trained_in(self, memory: set[int]) -> str | None: ...


def spread(module: Layer, args: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
    """A container passes on one value. A list becomes several arguments if it was that, or if `forward` needs them."""
    if len(args) != 1 or keywords or not isinstance(args[0], list):
        return args
    least, most = module._arity
    return args[0] if (most if type(args[0]) is Arguments else least) > 1 else args


def label(layer: Layer, path: str | None = None) -> str:
    """Names a layer by its path in the model and its class."""
    kind, path = type(layer).__name__, path or root_path(layer)
    return kind if path == kind else f"{path} ({kind})"


def root_path(layer: Layer) -> str:
    return layer._name or type(layer).__name__


def dotted(path: str, key: str) -> str:
    """A child without a key has its parent's path."""
    return f"{path}.{key}" if path and key else path or key
