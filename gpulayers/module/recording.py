"""One call of a model on a tape of its own, for a caller who gives and gets plain arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..autodiff.structures import Rebuild, as_lists, flatten_call, mapped
from ..autodiff.tape import Source, Step, Sweep, Tape, active
from ..autodiff.tracked import Tracked
from ..core import memory, trees
from ..core.arrays import Array, is_array
from ..core.trees import Tree
from . import layouts, slots
from .forward import ForwardPass, evaluating
from .record import Layer


class Recording:
    """With `keep`, it holds what the backward pass will need. The other arguments are those of `ForwardPass`."""

    def __init__(
        self,
        keep: bool,
        repeating: bool = False,
        earlier_draws: Iterator[Any] | None = None,
        normalizes: bool | None = None,
    ) -> None:
        self._keep, self._repeating, self._earlier_draws, self._normalizes = keep, repeating, earlier_draws, normalizes

    def forward(
        self,
        model: Layer,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        guards_input: bool = True,
        flat: tuple[list[Any], Rebuild] | None = None,
    ) -> Any:
        """The output, which is tracked if it is `repeating`.

        `guards_input` can be off where the caller notices writes into the arguments by itself. `flat` is what
        `flatten_call` makes of them, if the caller has that already.
        """
        inputs, arguments = flat or flatten_call(args, keywords)
        self.input_layouts, given = layouts.of(inputs), memory.owners(inputs)
        tape = Tape(tracks_parameters=True) if self._keep else None
        run = ForwardPass(tape, self._repeating, self._earlier_draws)
        run.finishes, run.model_normalizes = not self._repeating, self._normalizes
        if tape:
            tape.guarded |= given if guards_input and not self._repeating else set()
            self._inputs = list(zip(map(Step, [tape] * len(inputs)), itertools.repeat(0)))
            with tape:
                result = run.start(model, *arguments(map(Tracked, inputs, [tape] * len(inputs), self._inputs)))
            if type(result) is Tracked:
                self._outputs: list[Source | None] = [result._source]
                self._output_layouts = layouts.of(result._held)
            else:
                outputs = as_lists(result)
                self._outputs = [leaf._source if type(leaf) is Tracked else None for leaf in trees.leaves(outputs)]
                self._output_layouts = layouts.of(outputs)
        else:
            result = run.start(model, args, keywords)
        self.place, self.options, self.time, self.edition = run.place, run.options, slots.now(), slots.edition()
        self.label, self._is_free_form = run.label, model._is_free_form
        if self._repeating:
            return result
        taken = given | run.exposed | (tape.held | tape.guarded if tape else set())
        with self.place:
            return mapped(functools.partial(_for_the_caller, taken), result)

    def checked(self, grad_output: Any) -> list[Array | None]:
        """A user's gradient for the output, as one entry for each of its arrays."""
        gradient = as_lists(grad_output)
        layouts.check_gradient(gradient, "grad_output", self._output_layouts, self.place, self._is_free_form)
        return layouts.aligned(gradient, self._output_layouts)

    def pull(self, gradients: Sequence[Array | None], wanted: Sequence[bool], sweep: Sweep) -> list[Array | None]:
        """From a gradient for each output, one for each wanted input; None stands for zeros."""
        seeds: list[tuple[Source, Array]] = []
        for source, gradient in zip(self._outputs, gradients, strict=True):
            if source and gradient is not None:
                seeds.append((source, gradient))
        found = sweep.run(seeds, list(itertools.compress(self._inputs, wanted)))
        for index, wants in enumerate(wanted):
            if not wants:
                found.insert(index, None)
        return found

    def backward(self, gradients: Sequence[Array | None], count: int, sweep: Sweep) -> list[Array]:
        """The gradients of the first `count` inputs, as new arrays. The device must be current."""
        found = self.pull(gradients, [True] * count + [False] * (len(self._inputs) - count), sweep)[:count]
        for index, gradient in enumerate(found):
            if gradient is None:
                found[index] = layouts.completed([None], self.input_layouts[index], self.place)
        result: list[Array] = memory.unshared(found, memory.owners(gradients))
        return result


def _for_the_caller(taken: set[int], leaf: Any) -> Any:
    if type(leaf) is Tracked:
        return memory.unshared(leaf._value, taken)
    return memory.unshared(leaf, taken) if is_array(leaf) else leaf


def evaluate(model: Layer, x: Tree) -> Tree:
    """The output in evaluation mode. It leaves no trace in the model, so threads may share that."""
    if (tape := active()) and tape.tracks_parameters:
        raise RuntimeError("a prediction in patches has no gradient; make it before the function and pass it in")
    with evaluating():
        return Recording(keep=False).forward(model, (trees.normalized(x),), {})
