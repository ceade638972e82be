"""Runs a model forward: converts each layer's input, puts the layer on the tape, times it, and names it in errors.

Running statistics change only once the whole pass has succeeded. Random state must advance along the way, so a pass
that fails puts it back.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from ..autodiff.aliases import require_constant
from ..autodiff.structures import flatten, mapped
from ..autodiff.tape import Source, Tape
from ..autodiff.tracked import Tracked, held, plain, tape_of
from ..core import memory, trees
from ..core.arrays import Array, Place, dense, is_array, on_device, owner
from ..core.backend import place_for
from ..core.dtypes import DType
from ..core.errors import is_located, locate
from ..core.scopes import scoped
from ..core.settings import get_options
from ..core.tracing import Span
from ..core.trees import Tree
from ..functional.casting import converted
from ..specs.pending import Origin, Pending, computed, first_array, launched
from . import layouts, samples, slots
from .backward import LayerUse, bytes_of, require_no_argument, unfrozen
from .copies import Copies
from .precision import types_for
from .record import Layer, dotted, label, root_path, spread
from .slots import Parameter
from .subclasses import is_ours

running: ContextVar[ForwardPass | None] = ContextVar("gpulayers.forward", default=None)
# For this thread, the mode to run each layer in. None, or a result of None, leaves the layer its own.
forced_modes: ContextVar[Callable[[Any], bool | None] | None] = ContextVar("gpulayers.modes", default=None)
# Functions that are shown each layer and its output.
watchers: ContextVar[tuple[Callable[[Any, Any], None], ...]] = ContextVar("gpulayers.watchers", default=())
_DTYPE = operator.attrgetter("dtype")


class ForwardPass:
    """One call of a model, on `tape` if gradients will be wanted.

    With `repeating`, it only redoes an earlier call for a backward pass that follows at once, and changes no state.

    On a GPU, a layer's output may be pending (docs/fusion.md). A user's code gets such a value only behind `Tracked`.
    Bare ones stay inside a *sealed* module, which is one that holds no `forward` of a user's.
    """

    place: Place
    label: str  # of the model
    stand_in: Callable[[Any], Any] | None = None  # what a module's own `forward` gets for a parameter's array

    def __init__(self, tape: Tape | None, repeating: bool = False, earlier_draws: Iterator[Any] | None = None) -> None:
        self.tape, self.repeating, self.options = tape, repeating, get_options()
        self.updates: list[Callable[[], object]] = []  # run when the pass has succeeded
        self.undos: list[Callable[[], object]] = []  # run, latest first, if it fails; they must need no memory
        self.layers_by_key: dict[int, dict[Layer, int]] = {}  # the random layers met so far
        self.draws: list[Any] = []  # what they drew,
        self.earlier_draws = earlier_draws  # or must use again
        # A run that must leave no trace lets a module's own `forward` update these copies of its buffers.
        self.scratch_buffers: dict[Any, Any] | None = {} if repeating else None
        self.exposed: set[int] = set()  # the memory of layers' arrays that a user's code may have passed on
        self.inside: Layer | None = None  # the module whose own `forward` is running
        self.is_computing = False  # whether a layer's `compute` is running,
        self.takes_copies = False  # and whether the caller can write into what it saves before it is used
        self.finishes = False  # whether the model's output is wanted at once, so that it need not be left pending
        self._sealed: Copies | None = None  # inside a sealed module, the copies of its arrays
        self._tracked: Copies | None = None  # and of all parameters, if a user's code sees them only as tracked values
        self.model_normalizes: bool | None = None
        self._path = ""
        self._keys: Mapping[Layer, str] = {}
        self._watchers = () if repeating else watchers.get()

    def start(self, model: Layer, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        try:
            self.place = _place_of(model, args) or _place_of_arrays(model)
        except Exception as error:
            locate(error, label(model))
            raise
        self._model, is_model = model, model._is_container or model._is_free_form
        if is_model and self.place.device is not None and self.tape and self.tape.tracks_parameters:
            self._tracked = Copies(model)
        token = running.set(self)
        try:
            with self.place:
                output = self._run("", root_path(model), model, *args, **keywords)
                for update in () if self.repeating else self.updates:
                    update()
        except BaseException:
            for undo in reversed(self.undos):
                with contextlib.suppress(RuntimeError), self.place:  # a lost device must not hide the first error
                    undo()
            raise
        finally:
            running.reset(token)
        return output

    def call(self, layer: Layer, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Runs a layer that a module's own `forward` has called. For that module itself, its base class's work."""
        key = "" if layer is self.inside else self._keys.get(layer, root_path(layer))
        try:
            if (place := _place_of(layer, args)) and place != self.place:
                raise TypeError(f"its input is on {place}, but the model runs on {self.place}")
        except Exception as error:
            locate(error, label(layer, dotted(self._path, key)))
            raise
        options, self.options = self.options, get_options()
        try:
            if layer is self.inside:
                return self._run_base(layer, self._path, label(layer, self._path), *args)
            output = self._run(self._path, key, layer, *args, **keywords)
            return mapped(computed, output) if self._sealed and not self.inside._takes_pending else output  # type: ignore[union-attr]
        finally:
            self.options = options

    @functools.cached_property
    def measures(self) -> bool:
        """Whether the model has a layer that could use the moments of a convolution's output."""
        return any(layer._uses_own_statistics for layer in self._model._layers_as_last_run() if layer._normalizes)

    def copy_of(self, layer: Layer, name: str, dtype: DType) -> Array:
        """One of the layer's arrays as `dtype`. The copy may be shared."""
        slot = layer._slots[name]
        copies = self._tracked if self._tracked and self.tape and type(slot) is Parameter else self._sealed
        return copies.of(layer, name, dtype) if copies and not layer._is_custom else converted(slot.value, dtype)

    def _run(self, path: str, key: str, layer: Layer, /, *args: Any, **keywords: Any) -> Any:
        path = dotted(path, key) if path else key
        name, timers, on_gpu = (
            label(layer, path),
            None if self.repeating else layer._timers,
            self.place.device is not None,
        )
        if layer is self._model:
            self.label = name
        is_model = layer._is_container or layer._is_free_form
        tape, seals = self.tape if is_model else None, is_model and on_gpu and not self._sealed and _is_ours(layer)
        if seals:
            self._sealed = Copies(layer)
        if tape:
            outer_scope, tape.scope = tape.scope, (*tape.scope, (name, layer._timers, on_gpu))
        try:
            with Span("forward", on_gpu, layer=name, timers=timers) as span:
                if layer._is_free_form:
                    output = self._run_free_form(layer, path, args, keywords)
                else:
                    output = self._run_base(layer, path, name, *args)
                    if span.is_recorded and not layer._is_container:
                        span.bytes_moved = bytes_of(trees.apply(held, [*args, output]))
                if seals:
                    output = mapped(computed, output)
                if is_model and on_gpu and self.finishes and layer is self._model:
                    mapped(plain, output)
        except Exception as error:
            if layer._is_custom or layer._is_free_form:
                _suggest_buffers(error, layer, self.place)
            locate(error, name)
            raise
        finally:
            if tape:
                tape.scope = outer_scope
            if seals:
                self._sealed = None
        for watcher in self._watchers:
            watcher(layer, mapped(computed, output) if self._sealed else output)
        return output

    def _run_base(self, layer: Layer, path: str, name: str, x: Tree) -> Tree:
        if layer._is_container:
            return layer._route(x, functools.partial(self._run_child, path))
        return self._compute(layer, name, x)

    def _run_child(self, path: str, key: str, child: Layer, x: Tree) -> Tree:
        output = self._run(path, key, child, x)
        return trees.normalized(output) if child._is_free_form else output

    def _run_free_form(self, layer: Layer, path: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        args = spread(layer, args, keywords)
        self._require_repeatable(layer)
        self.exposed |= memory.owners([slot.value for slot in layer._slots.values()])
        args, keywords = mapped(_integers_as_plain, (args, keywords))
        if self._sealed and not layer._takes_pending:
            args, keywords = mapped(computed, (args, keywords))
        outer = self.inside, self._path, self._keys
        self.inside, self._path, self._keys = layer, path, layer._child_keys()
        try:
            return layer.forward(*args, **keywords)
        finally:
            self.inside, self._path, self._keys = outer

    def _compute(self, layer: Layer, name: str, x: Tree) -> Tree:
        several, tape = isinstance(x, list), self.tape
        if several or layer.input_count is not None:
            layouts.check_count(layer.input_count, x)
        if self.repeating:
            self._require_repeatable(layer)
        given = x if several else [x]
        sources: list[Source | None] = []
        arrays = []
        for each in given:
            sources.append(each._source if type(each) is Tracked else None)
            arrays.append(each._held if type(each) is Tracked else each)
        parameters = self._parameter_type(layer, arrays[0]) if layer._slots else None
        narrow = self.options.compute_dtype
        normalizes = narrow is not None and (self.model_normalizes or self.find_normalization())
        wanted, result = types_for(type(layer), parameters, narrow, normalizes, *map(_DTYPE, arrays))
        if tape and not tape.tracks_parameters:
            require_no_argument(tape, layer)
        elif tape and None in sources:
            require_constant([each for each in given if type(each) is not Tracked], "its input")
        use = None
        if tape and (any(sources) or (tape.tracks_parameters and unfrozen(layer))):
            use = LayerUse(tape, sources, layer, name, self.place, self.options)
            use.input = layouts.of(arrays if several else arrays[0])
        guarded = tape.guarded if tape and use and not self.repeating else set()
        if use and None in sources and not self.repeating:  # the user's code still holds its plain arrays
            guarded = guarded | memory.owners([computed(each) for each in given if type(each) is not Tracked])
        could_fuse = layer._takes_pending and result is None and self.place.device is not None
        if could_fuse and not (self.finishes and layer is self._model) and self._may_fuse(arrays, wanted, use, guarded):
            arrays = arrays if layer._folds else list(map(launched, arrays))
            inputs: Tree = list(map(_as_pending, arrays, wanted, [use is not None] * len(arrays)))
        else:
            inputs = list(map(dense, map(computed, arrays) if Pending in map(type, arrays) else arrays, wanted))
        inputs = inputs if several else inputs[0]
        self.is_computing, self.takes_copies = True, use is not None and not self.repeating
        if tape:
            tape.is_paused = True
        try:
            output, saved = (
                self._compute_custom(layer, inputs, use, guarded) if layer._is_custom else layer.compute(inputs)
            )
        finally:
            self.is_computing = False
            if tape:
                tape.is_paused = False
        if type(output) is Pending and output.origin is None:
            output.origin = Origin("forward", name, None if self.repeating else layer._timers)
        if use is None or tape is None:
            return output if result is None else converted(output, result)
        kept = memory.owners(saved)
        use.saved = saved if layer._is_custom or kept.isdisjoint(guarded) else memory.detached(saved, guarded)
        tape.held |= kept
        use.output = layouts.of(output)
        if isinstance(output, list):
            leaves, rebuild = flatten(output)
            use.count = len(leaves)
            return rebuild(Tracked(leaf, tape, (use, index)) for index, leaf in enumerate(leaves))
        if guarded is not tape.guarded and owner(output) in guarded:
            output = output.copy()
        return Tracked(output if result is None else converted(output, result), tape, (use, 0))

    def _may_fuse(self, inputs: list[Any], wanted: Sequence[DType], use: LayerUse | None, guarded: set[int]) -> bool:
        """A pending value reads its arrays later, so the user's code must have no way to write into them meanwhile."""
        if not (use or self._sealed):
            return False
        for index, x in enumerate(inputs):
            if x.ndim < 3 or 0 in x.shape:
                return False
            if use and x.dtype == wanted[index] and (not use.sources[index] or owner(first_array(x)) in guarded):
                return False
        return True

    def _compute_custom(self, layer: Layer, x: Tree, use: LayerUse | None, guarded: set[int]) -> tuple[Tree, Any]:
        """A user's layer may save anything in any form, return anything, and read its parameters again going back."""
        with samples.unwritten(layer, "its input", x := memory.detached(x, guarded), self.place):
            result = layer.compute(x)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"compute must return the pair (output, saved), got {type(result).__name__}")
        output, saved, own = trees.normalized(result[0]), result[1], layer._slots.values()
        layouts.check_place(output, "the output", self.place)
        self.exposed |= (own_memory := memory.owners([slot.value for slot in own]))
        if self.tape and use:
            self.tape.held |= memory.owners([x, output])
            self.tape.guarded |= own_memory
        if use and self.takes_copies:
            use.parameters = {slot: slot.value.copy() for slot in own if isinstance(slot, Parameter)}
            use.borrowed = [slot for slot in own if owner(slot.value) in memory.owners(saved)]
            use.time = slots.now()
        return output, saved

    def _parameter_type(self, layer: Layer, x: Any) -> DType | None:
        """That of the first parameter. All the layer's arrays must be where the input is."""
        dtype, device, x = None, self.place.device, x.terms[0].x if type(x) is Pending else x
        for name, slot in layer._slots.items():
            if type(slot.value) is not type(x) or (device is not None and slot.value.data.device_id != device):
                Place.of(**{"the input": x, f"the layer's {name}": slot.value})
            if dtype is None and type(slot) is Parameter:
                dtype = slot.value.dtype
        return dtype

    def find_normalization(self) -> bool:
        """Whether the model may normalize, as a user's `forward` can without any layer for it."""
        if self.model_normalizes is None:
            has_layer = True in [layer._normalizes for layer in self._model._layers_as_last_run()]
            self.model_normalizes = has_layer or not _is_ours(self._model)
        return self.model_normalizes

    def _require_repeatable(self, layer: Layer) -> None:
        is_ours = not (layer._is_custom or layer._is_free_form)
        if self.repeating and layer.is_random and not (is_ours and self.earlier_draws):
            raise RuntimeError(
                "the forward call was random, so backward cannot recompute it; "
                "call backward once, on the very array that the latest forward call in training mode was given"
            )


def _is_ours(model: Layer) -> bool:
    return False not in [is_ours(layer.forward) for layer in model._layers_as_last_run() if layer._is_free_form]


def _as_pending(x: Array | Pending, dtype: DType, is_recorded: bool) -> Pending:
    value = x if type(x) is Pending and x.dtype == dtype else Pending.of(dense(computed(x), dtype))
    value.is_recorded = is_recorded
    return value


def _place_of(layer: Layer, args: Sequence[Any]) -> Place | None:
    """Checks the arguments of a call from a user's code. None if there is no array among them."""
    if layer._is_free_form:
        given = flatten(args)[0]
        tape_of(given)
        return layouts.place_of([first_array(held(each)) for each in given], "input") if given else None
    if type(x := args[0]) is Tracked:
        if not x._tape.is_open:
            tape_of(args)
        return Place.of(input=x._held.terms[0].x if type(x._held) is Pending else x._held)
    tape_of(trees.leaves(x))
    return layouts.place_of(trees.apply(first_array, trees.apply(held, x)), "input")


def _place_of_arrays(model: Layer) -> Place:
    own = (slot.value for layer in model._layers_as_last_run() for slot in layer._slots.values())
    return next((Place.of(array=array) for array in own), None) or place_for()


def _integers_as_plain(value: Any) -> Any:
    """Indices, labels and masks have no gradient, so a module's own code gets them as they are."""
    return value._value if type(value) is Tracked and value.dtype.kind in "biu" else value


def after_forward(update: Callable[[], object]) -> None:
    """From inside `compute`: runs `update` once the whole forward call has succeeded, and never on a recomputation."""
    if not callable(update):
        raise TypeError(f"after_forward takes a function, got {type(update).__name__}")
    if run := running.get():
        run.updates.append(update)
    else:  # `compute` was called directly
        update()


def evaluating() -> contextlib.AbstractContextManager[None]:
    """In this block and thread, every layer is in evaluation mode. Other threads see no change."""
    return scoped(forced_modes, lambda layer: False)


def _suggest_buffers(error: Exception, layer: Layer, place: Place) -> None:
    """`to` moves parameters and buffers only, so a plain attribute gets left behind."""
    for name, value in vars(layer).items():
        if is_array(value) and value.ndim and on_device(value) != (place.device is not None) and not is_located(error):
            error.args = (f"{error}. Its array {name!r} is not on {place}; make it with add_buffer, so that it moves",)
            return
