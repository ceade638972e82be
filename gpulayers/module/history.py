"""A model's memory of its forward calls, from which `backward(x, ...)` finds or redoes the one that it belongs to."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..autodiff.structures import Rebuild, flatten, flatten_call
from ..core import loss_scale, ranks
from ..core.arrays import Array, Place
from ..core.errors import locate
from ..core.scopes import scoped
from ..core.settings import Options, get_options, restored
from ..core.trees import Tree
from . import layouts, samples
from .backward import ParameterSweep, unfrozen
from .forward import forced_modes
from .record import Layer, label
from .recording import Recording
from .slots import Parameter


class Call(NamedTuple):
    """The circumstances of one forward call. It does not hold its inputs."""

    time: int
    options: Options
    modes: list[bool]  # of each layer in the model
    layouts: Tree  # of its inputs
    arguments: Rebuild  # the positional and keyword arguments, from the inputs and the `constants`
    constants: list[Array]  # arrays that were passed by keyword
    references: list[object]  # weak ones to its inputs, which make the history forget the call with them
    samples: list[Array]  # of its output


class History:
    """Only the latest call keeps its activations. Any other is recomputed, if that would give what it gave."""

    def __init__(self) -> None:
        self.kept: tuple[Call, Recording] | None = None
        self._calls: dict[tuple[int, ...], Call] = {}  # by the identities of their inputs, for as long as those live
        # The latest call, and the latest in training, until a backward call has followed.
        self._latest: Call | None = None
        self._latest_in_training: Call | None = None

    def forward(self, model: Layer, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.kept = None  # first, so that its memory serves this call
        recording = Recording(keep=model._training)
        arrays, arguments = flat = flatten_call(args, keywords)
        output = recording.forward(model, args, keywords, flat=flat)
        constants = flatten(keywords)[0] if keywords else []
        inputs = arrays[: len(arrays) - len(constants)]
        key = tuple(map(id, inputs))
        forget = functools.partial(self._calls.pop, key)
        references: list[object] = []
        for each in inputs:
            if type(each).__weakrefoffset__:
                references.append(weakref.ref(each, forget))
        circumstances = recording.time, recording.options, _modes(model), recording.input_layouts[: len(inputs)]
        try:
            sampled = samples.taken(output)
        except MemoryError:  # the call has changed the running statistics, so it must not fail now
            sampled = []
        self._latest = call = Call(*circumstances, arguments, constants, references, sampled)
        if len(references) == len(inputs):
            self._calls[key] = call
        if model._training:
            self.kept, self._latest_in_training = (call, recording), call
        if ranks.listener:
            ranks.listener.forward(model)
        return output

    def backward(
        self, model: Layer, x: Tree, grad_output: Any, for_input: bool, for_parameters: bool, release: bool
    ) -> Tree:
        inputs, like_x = flatten(x)
        call = self._calls.get(tuple(map(id, inputs)))
        with restored(call.options) if call and call.options is not get_options() else contextlib.nullcontext():
            is_kept = self.kept is not None and self.kept[0] is call
            recording = self.kept[1] if self.kept and is_kept else self._repeated(model, x, inputs, call)
            gradients, scale = _checked(model, recording, grad_output)
            if is_kept and release:
                self.kept = None
            sweep = ParameterSweep(unfrozen if for_parameters else lambda layer: {}, release)
            with recording.place:
                found = recording.backward(gradients, len(inputs) if for_input else 0, sweep)
                sweep.accumulate(scale, recording.edition)
        loss_scale.pass_on(found, model)
        if ranks.listener and (given := [each for each in gradients if each is not None]):
            ranks.listener.backward(model, given[0], for_parameters)
        if release:
            self._latest = None if call is None or call is self._latest else self._latest
            if call is None or call is self._latest_in_training:
                self._latest_in_training = None
        return like_x(found) if for_input else None

    def _repeated(self, model: Layer, x: Tree, inputs: list[Array], call: Call | None) -> Recording:
        try:
            if call is None:
                self._require_no_doubt(model, layouts.of(inputs))
            elif _has_changed(model, call):
                raise RuntimeError(
                    "the model has changed since the forward call on this input, by an optimizer's step, a load or an "
                    "assignment, so backward cannot recompute that call; call backward first, or forward again"
                )
        except Exception as error:
            locate(error, label(model))
            raise
        recording = Recording(keep=True, repeating=True)
        args, keywords = call.arguments([*inputs, *call.constants]) if call else ((x,), {})
        modes = dict(zip(model._layers_as_last_run(), call.modes, strict=True)).get if call else forced_modes.get()
        with scoped(forced_modes, modes):
            output = recording.forward(model, args, keywords)
        if call and samples.differ(model, call.samples, output):
            changed = RuntimeError(
                "backward had to repeat the forward call on this input, and got another output. The input, a weight "
                "or an attribute has changed since, or the code draws random numbers. Call backward right after "
                "forward, or use gl.backpropagate"
            )
            locate(changed, label(model))
            raise changed
        return recording

    def _require_no_doubt(self, model: Layer, given: Tree) -> None:
        """An array that no forward call was given may still be a copy or a view of one that was."""
        for call in (self._latest, self._latest_in_training):
            if call and call.layouts == given and (call.modes != _modes(model) or _has_changed(model, call)):
                raise RuntimeError(
                    "the model's mode or state has changed since a forward call on another array of this shape, so "
                    "backward cannot tell which you mean; pass it the very array that forward was given"
                )


def _checked(model: Layer, recording: Recording, grad_output: Any) -> tuple[list[Array | None], Array | None]:
    """The gradient of each output, and the loss scale that they carry."""
    try:
        gradients = recording.checked(grad_output)
        given = [gradient for gradient in gradients if gradient is not None]
        if (scale := loss_scale.carried_by(given, model)) is not None and given:
            Place.of(**{"the gradient": given[0], "the loss scale": scale})
    except Exception as error:
        locate(error, recording.label)
        raise
    return gradients, scale


def _modes(model: Layer) -> list[bool]:
    return [layer._training for layer in model._layers_as_last_run()]


def _has_changed(model: Layer, call: Call) -> bool:
    """Buffers count only in evaluation. In training, each forward call updates them and none depends on them."""
    layers = model._layers_as_last_run()
    return len(layers) != len(call.modes) or any(
        layer._changed_at > call.time
        or any(slot.changed_at > call.time for slot in layer._slots.values() if type(slot) is Parameter or not training)
        for layer, training in zip(layers, call.modes, strict=True)
    )
