"""Layers and parameters as steps on the tape, and the sweep that finds the parameters' gradients."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ..autodiff.tape import Source, Step, Sweep, Tape
from ..autodiff.tracked import Tracked
from ..core import dtypes, trees
from ..core.arrays import Array, Place, dense, owner
from ..core.dtypes import DType
from ..core.errors import locate
from ..core.settings import Options, get_options, restored
from ..core.tracing import Span
from ..core.trees import Tree
from ..functional import fusion
from ..functional.accumulation import accumulate
from ..specs.pending import Origin, Pending, computed
from . import layouts, samples, slots
from .record import Layer
from .slots import Parameter, Slot

# Which of a layer's parameters get a gradient, by name.
Choice: TypeAlias = Callable[[Layer], dict[str, Parameter]]
_AS_IT_IS = contextlib.nullcontext()


def unfrozen(layer: Layer) -> dict[str, Parameter]:
    found = {}
    for name, slot in layer._slots.items():
        if type(slot) is Parameter and layer._scale_of(name):
            found[name] = slot
    return found


def bytes_of(values: Tree) -> int:
    """For a profile. A pending value is never in memory."""
    return trees.total_bytes([leaf for leaf in trees.leaves(values) if type(leaf) is not Pending])


class ParameterSweep(Sweep):
    """Also finds gradients of parameters. They are only collected, so a sweep that fails changes nothing."""

    def __init__(self, trained: Choice, releases: bool) -> None:
        super().__init__(releases)
        self.trained = trained
        self.found: list[tuple[Layer, str, Parameter, Array]] = []  # one entry for each use of a parameter

    def add(self, layer: Layer, name: str, parameter: Parameter, gradient: Array) -> None:
        self.found.append((layer, name, parameter, dense(gradient, dtypes.accumulator(parameter.value.dtype))))

    def accumulate(self, loss_scale: Array | None, edition: int) -> None:
        """Adds what was found to the parameters' gradients, with their scales and penalties."""
        if slots.edition() != edition:  # a layer may have moved since the forward pass
            for _, name, parameter, gradient in self.found:
                Place.of(**{"the gradient": gradient, name: parameter.value})
        # Those that are treated alike are added in one launch. A parameter's later uses wait for later launches.
        uses: dict[Parameter, int] = {}
        batches: dict[tuple[int, float, float, float, DType], list[tuple[Array, Array, Array]]] = {}
        penalized = set()
        for layer, name, parameter, gradient in self.found:
            regularizer, l1, l2 = layer.b_regularizer if name == "bias" else layer.w_regularizer, 0.0, 0.0
            if regularizer and regularizer.enabled and parameter not in penalized:
                l1, l2 = regularizer.l1, regularizer.l2
                penalized.add(parameter)
            uses[parameter] = use = uses.get(parameter, 0) + 1
            key = use, layer._scale_of(name), l1, l2, parameter.value.dtype
            batches.setdefault(key, []).append((parameter.value, parameter.grad, gradient))
        for key in sorted(batches, key=operator.itemgetter(0)):
            accumulate(batches[key], *key[1:4], loss_scale)


def trained_by(sweep: Sweep, layer: Layer) -> dict[str, Parameter]:
    return sweep.trained(layer) if layer._slots and isinstance(sweep, ParameterSweep) else {}


class LayerUse(Step):
    """One call of a layer's `compute`."""

    __slots__ = ("borrowed", "input", "label", "layer", "options", "output", "parameters", "place", "saved", "time")

    input: Tree  # of (shape, dtype)
    output: Tree

    def __init__(
        self, tape: Tape, sources: Sequence[Source | None], layer: Layer, label: str, place: Place, options: Options
    ) -> None:
        super().__init__(tape, sources)
        self.layer, self.label, self.place, self.options = layer, label, place, options
        self.saved: Any = None
        # For a user's layer: its parameters as they were, and the slots whose own memory it saved at `time`.
        self.parameters: Mapping[Slot, Array] | None = None
        self.borrowed: Sequence[Slot] = ()
        self.time = 0

    def trains(self, sweep: Sweep) -> bool:
        return bool(trained_by(sweep, self.layer))

    def pull(self, gradients: list[Array | None], wanted: list[bool], sweep: Sweep) -> Sequence[Array | None]:
        layer, for_input, trained = self.layer, True in wanted, trained_by(sweep, self.layer)
        try:
            with (
                _AS_IT_IS if self.options is get_options() else restored(self.options),
                Span("backward", self.place.device is not None, layer=self.label, timers=layer._timers) as span,
            ):
                if layer.inference_only:
                    raise RuntimeError("it is for inference only and has no backward pass; train the float model")
                grad_output = self._grad_output(gradients)
                gradients.clear()
                if layer._is_custom:
                    grad_input, found = self._custom_gradients(grad_output, for_input, trained)
                elif for_input and self.sources[0] in sweep.parts and (addend := self._addend(sweep)) is not None:
                    grad_input, found = layer._gradients_onto(addend, self.saved, grad_output, frozenset(trained))
                else:
                    grad_input, found = layer.gradients(self.saved, grad_output, for_input, frozenset(trained))
                for name, parameter in trained.items():
                    sweep.add(layer, name, parameter, found[name])  # type: ignore[attr-defined]
                results = grad_input if isinstance(grad_input, list) else [grad_input]
                if layer._takes_pending and self.place.device is not None:
                    results = list(map(self._handed_over, results, self.sources))
                if span.is_recorded:
                    span.bytes_moved = bytes_of([grad_output, results])
        except Exception as error:
            locate(error, self.label)
            raise
        return results

    def _addend(self, sweep: Sweep) -> Array | None:
        """The gradient from another reader of the input, if the layer can add that as it writes its own."""
        source = self.sources[0]
        takes = self.layer._takes_addend and self.place.device is not None
        return sweep.take_addend(source, self.output[1]) if takes and source else None

    def _grad_output(self, gradients: list[Array | None]) -> Tree:
        """Dense and of the output's type; or pending, for a layer that takes that."""
        if self.place.device is not None and self.count == 1 and (gradient := gradients[0]) is not None:
            if type(gradient) is not Pending and not gradient._c_contiguous:
                gradient = fusion.of_gradient(gradient)
            if type(gradient) is Pending:
                if self.layer._takes_pending and gradient.dtype == self.output[1]:
                    return gradient
                gradients = [gradient.array()]
        return layouts.completed(gradients, self.output, self.place)

    def _handed_over(self, gradient: Any, source: Source | None) -> Array | Pending | None:
        """Only a layer's step knows what to do with a pending gradient, or with a view of a joined one."""
        if gradient is None or source is None:
            return None
        if type(source[0]) is LayerUse and source[0].count == 1:
            if type(gradient) is Pending and gradient.origin is None:
                gradient.origin = Origin("backward", self.label, self.layer._timers)
            return gradient
        if type(gradient) is Pending:
            return gradient.array()
        return gradient if gradient.base is None else dense(computed(fusion.of_gradient(gradient)))

    def release(self) -> None:
        self.saved = self.parameters = None

    def _custom_gradients(
        self, grad_output: Tree, for_input: bool, trained: Mapping[str, Parameter]
    ) -> tuple[Tree, Mapping[str, Array]]:
        """Kernels trust the arrays they get, so whatever a user's layer returns is checked."""
        if any(slot.changed_at > self.time for slot in self.borrowed):
            raise RuntimeError("it saved one of its own arrays, which has changed since; call forward again")
        with slots.lent(self.parameters or {}), samples.unwritten(self.layer, "grad_output", grad_output, self.place):
            grad_input, found = self.layer.gradients(self.saved, grad_output, for_input, frozenset(trained))
        if trained and not isinstance(found, Mapping):
            raise TypeError(f"expected the parameters' gradients as a mapping by name, got {type(found).__name__}")
        for name, parameter in trained.items():
            if (shape := getattr(found.get(name), "shape", None)) != parameter.value.shape:
                raise ValueError(f"expected a gradient of shape {parameter.value.shape} for {name}, got {shape}")
            layouts.check_place(found[name], f"the gradient of {name}", self.place)
            dtypes.common_real(found[name].dtype)
        grad_input = trees.normalized(grad_input) if for_input else None
        if for_input:
            layouts.check_gradient(grad_input, "the input's gradient", self.input, self.place, may_lack_items=True)
        return grad_input, found


class _ParameterUse(Step):
    __slots__ = ("layer", "name")

    def __init__(self, tape: Tape, layer: Layer, name: str) -> None:
        super().__init__(tape)
        self.layer, self.name = layer, name

    def trains(self, sweep: Sweep) -> bool:
        return self.name in trained_by(sweep, self.layer)

    def pull(self, gradients: list[Array | None], wanted: list[bool], sweep: Any) -> Sequence[Array | None]:
        sweep.add(self.layer, self.name, self.layer._slots[self.name], gradients[0])
        return ()


def require_no_argument(tape: Tape, layer: Layer) -> None:
    """What a layer does with its parameters never reaches the gradient of an argument."""
    if tape.arguments and (name := layer._trained_in(tape.arguments)):
        raise TypeError(
            f"the function is differentiated by {name}, but also uses that layer, whose part in the gradient would be "
            "lost. Use gl.backpropagate for the gradients of layers, or pass a copy of the array"
        )


def tracked_parameter(tape: Tape, layer: Layer, name: str) -> Tracked:
    """A parameter as array code reads it."""
    value = layer._slots[name].value
    tape.guarded.add(owner(value))
    return Tracked(value, tape, (_ParameterUse(tape, layer, name), 0))
