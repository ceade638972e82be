"""The base class of every layer and model."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, overload

from ..autodiff.tape import active, require_no_tape
from ..autodiff.tracked import plain
from ..core import checks, dtypes, trees
from ..core.arrays import Array, Place, owner
from ..core.backend import move, place_for, to_numpy
from ..core.dtypes import DType, DTypeLike
from ..core.trees import Tree
from ..functional.casting import converted
from ..init import InitMethod
from ..specs.reach import Reach
from ..specs.windows import require_addressable
from . import attributes, blanks, children, entries, forward, layouts, slots, state
from .backward import unfrozen
from .history import History
from .node import Node
from .record import Call, dotted, label, root_path
from .regularizers import L1L2Regularizer
from .slots import Buffer, Parameter, Slot
from .state import Mismatch
from .subclasses import is_ours
from .training import note_call
from .walking import Visit, Walk

_WORKING_METHODS = ("forward", "compute", "gradients", "input_gradient", "parameter_gradients")


class Module(children.Child):
    """The base of all layers and models. `x` is an array of the shape that the subclass states, or a list of arrays.

    For a model, keep layers in attributes (or in lists, tuples and dicts there) and write `forward` in ordinary array
    code, as in PyTorch. Gradients follow by themselves.

    For a layer with hand-written gradients, write `compute` and `input_gradient`, with parameters also
    `parameter_gradients`, and for shape inference `output_shape`. These get dense arrays of the type that the layer
    computes in, and must not change them.
    """

    #: How many arrays the layer takes as a list: a number, "any" for one or more, or None for one bare array.
    input_count: int | str | None = None
    #: Whether the layer has no backward pass, so that a model holding it refuses one.
    inference_only = False
    #: What the gradients of the weights and of the bias are multiplied by. 0 freezes them.
    scale_w: float = 1.0
    scale_b: float = 1.0
    #: Penalties that each backward call adds to those gradients.
    w_regularizer: L1L2Regularizer | None = None
    b_regularizer: L1L2Regularizer | None = None

    _is_container: ClassVar[bool] = False  # it runs other layers by `_route`, and has no `compute`
    _is_free_form: ClassVar[bool] = False  # its own `forward` does the work
    _arity: ClassVar[tuple[int, float]] = (1, 1)  # how few and how many arguments that takes by position
    _holds_layers: ClassVar[bool] = False  # the layers in its attributes are its children
    _computes: ClassVar[bool] = False  # it has a `compute`, which reads `weight` and `bias` as arrays
    _is_custom: ClassVar[bool] = False  # a user wrote its arithmetic, so the run checks what it returns
    _multiplies: ClassVar[bool] = False  # it gains from a half type although it has no parameters
    _normalizes: ClassVar[bool] = False  # its input must not be rounded to a half type
    _takes_pending: ClassVar[bool] = False  # it may be given pending values, and then return some; see docs/fusion.md
    _folds: ClassVar[bool] = False  # it also takes one that is `Waiting`
    _takes_addend: ClassVar[bool] = False  # it also has a `_gradients_onto` that saves a pass over memory
    _adjustable: ClassVar[Mapping[str, Callable[[str, Any], Any]]] = {}  # settings that may be assigned, with checks
    # (arguments, input shape) with which `gpulayers check` compares an exported layer's kernels with NumPy.
    _parity_case: ClassVar[tuple[tuple[Any, ...], Any]]

    _name: str | None = None
    _training = True
    _changed_at = 0  # when a setting, a child or the whole state was last replaced
    _inside: tuple[int, list[Module]] = (-1, [])  # an edition, and the layers in here at that time
    _tag: str
    _slots: dict[str, Slot]
    _thawed: dict[str, float]
    _timers: Counter[str]
    _history: History

    if TYPE_CHECKING:
        weight: Array
        bias: Array
        grad_weight: Array
        grad_bias: Array

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Set up here, so that a subclass's constructor need not call ours.
        layer = super().__new__(cls)
        vars(layer).update(_tag=os.urandom(4).hex(), _slots={}, _thawed={}, _timers=Counter(), _history=History())
        return layer

    def __init__(self) -> None:
        super().__init__()  # without a constructor, a layer that has no settings would accept any arguments

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        arithmetic = cls.compute, cls.gradients, cls.input_gradient, cls.parameter_gradients
        cls._is_custom = not all(map(is_ours, arithmetic))
        # A user who writes `compute` or `backward` has taken the gradients in hand.
        cls._is_free_form = cls.forward is not Module.forward and is_ours(cls.compute) and is_ours(cls.backward)
        cls._computes = cls.compute is not Module.compute
        only_groups = cls.forward is Module.forward and not (cls._computes or cls._is_container)
        cls._holds_layers = cls._is_free_form or only_groups
        if cls._is_free_form and not hasattr(cls.forward, "is_entry"):
            cls._arity = children.arity(cls.forward)
            cls.forward = entries.as_forward(cls.forward)  # type: ignore[method-assign]
        promising = next(kind for kind in cls.__mro__ if "_takes_pending" in vars(kind))
        if any(getattr(cls, name) is not getattr(promising, name) for name in _WORKING_METHODS):
            cls._takes_pending = cls._takes_addend = False
        if "__init__" in vars(cls):
            cls.__init__ = entries.as_constructor(cls.__init__)  # type: ignore[method-assign]

    # What a subclass writes

    def compute(self, x: Tree) -> tuple[Tree, Any]:
        """(output, saved) for the input `x`, where `saved` is whatever the gradients need from this one call."""
        raise NotImplementedError(f"{type(self).__name__} defines neither `forward` nor `compute`")

    def input_gradient(self, saved: Any, grad_output: Tree) -> Tree:
        """The input's gradient, shaped like the input, from what `compute` `saved` and from `grad_output`."""
        raise NotImplementedError(f"{type(self).__name__} defines no `input_gradient`")

    def parameter_gradients(self, saved: Any, grad_output: Tree) -> Mapping[str, Array]:
        """This call's gradient for each parameter, by name, from what `compute` `saved` and from `grad_output`.

        Scales, penalties and accumulation are done for you.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no `parameter_gradients`")

    def gradients(
        self, saved: Any, grad_output: Tree, for_input: bool, for_parameters: frozenset[str]
    ) -> tuple[Tree, Mapping[str, Array]]:
        """(the input's gradient, the parameters' by name) from `saved` and `grad_output`, for when they share work.

        The first is needed only if `for_input` is set, and of the others only those named in `for_parameters`.
        """
        return (
            self.input_gradient(saved, grad_output) if for_input else None,
            self.parameter_gradients(saved, grad_output) if for_parameters else {},
        )

    def _gradients_onto(
        self, addend: Array, saved: Any, grad_output: Any, for_parameters: frozenset[str]
    ) -> tuple[Tree, Mapping[str, Array]]:
        """`gradients`, with `addend` added to the input's."""
        grad_input, found = self.gradients(saved, grad_output, True, for_parameters)
        return grad_input + addend, found

    def output_shape(self, shape: Tree) -> Tree:
        """The output's shape for an input's; the batch size may be None."""
        raise NotImplementedError(f"{type(self).__name__} defines no `output_shape`")

    def flops(self, shape: Tree) -> int:
        """The operations in the matrix products of a forward call on an input of `shape`, for `gl.summary`."""
        return 0

    def reach(self, shape: Tree) -> Reach | None:
        """How far an output looks along the last axes of an input of `shape`.

        It is `()` for an element-wise layer, and None for one that is not local.
        """
        return None

    @property
    def is_random(self) -> bool:
        """Whether a forward call draws random numbers in the present mode, and so cannot be repeated."""
        return False

    @property
    def _uses_own_statistics(self) -> bool:
        """Whether, in the present mode, it takes the mean and variance of its input's channels."""
        return False

    def settings(self) -> dict[str, Any]:
        """What `repr` shows and `equals` compares: by default, the public attributes."""
        return attributes.public(self)

    def _quantized(self) -> Module | None:
        """A layer that does this one's work with int8 weights, if there is one."""
        return None

    def _route(self, x: Tree, call: Call) -> Tree:
        """For a container: passes `x`, whose leaves may be of any kind, through the children by `call`."""
        raise NotImplementedError

    # What a subclass calls

    def add_parameter(
        self, name: str, shape: tuple[int, ...], init: InitMethod, dtype: DTypeLike = "float32", groups: int = 1
    ) -> None:
        """Makes the arrays `self.<name>` and `self.grad_<name>` of `shape` on the current backend. The first has
        `dtype`.

        `init` draws the first values, for a first axis that is divided into `groups`.
        """
        attributes.require_free(self, name, f"grad_{name}")
        require_addressable(f"a {name}", shape := checks.sizes("shape", shape, 1))
        self._slots[name] = Parameter.drawn(name, shape, init, dtypes.floating(dtype), groups)
        slots.new_edition()

    def add_buffer(self, name: str, value: Any, *, private: bool = False, resets: bool = True) -> None:
        """Makes `self.<name>`, a copy of `value` that is saved and moved with the layer but not trained.

        `state_dict` leaves a `private` buffer out. With `resets`, `reset` puts `value` back.
        """
        attributes.require_free(self, name)
        values = to_numpy(value)
        self._slots[name] = Buffer(move(values.copy(), place_for()), values.copy() if resets else None, private)
        slots.new_edition()

    def after_forward(self, update: Callable[[], object]) -> None:
        """From inside `compute`: runs `update` once the model's forward call has succeeded.

        Change buffers this way, since `backward` may call `compute` again. `update` must not fail.
        """
        forward.after_forward(update)

    def _cast(self, name: str, dtype: DType, to_save: bool = False) -> Array:
        """An array of this layer as `dtype`, or None. If it is `to_save`, later changes of the layer leave it alone."""
        if (slot := self._slots.get(name)) is None:
            return None
        run = forward.running.get()
        if slot.value.dtype == dtype and not (to_save and run and run.takes_copies):
            return slot.value
        return run.copy_of(self, name, dtype) if run else converted(slot.value, dtype)

    # Forward and backward

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """`forward`; or, for graph nodes, the node that stands for the result."""
        if len(args) == 1 and hasattr(type(args[0]), "strides"):  # one array
            return self.forward(*args, **keywords)
        x = trees.of_arguments(args)
        nodes = [isinstance(leaf, Node) for leaf in trees.leaves(x)]
        if not any(nodes):
            return self.forward(*args, **keywords)
        if not all(nodes) or keywords:
            raise TypeError(f"{label(self)}: got both graph nodes and data; make each array a gl.Input")
        return Node(self, x)

    def forward(self, x: Any) -> Any:
        """The output for `x`, as new arrays. In training it keeps what `backward` needs, until the next call."""
        return self._enter((trees.normalized(x) if isinstance(x, list | tuple) else x,), {})

    def _enter(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A call is part of another module's, or of a function that is being differentiated, or stands alone."""
        run, tape = forward.running.get(), active()
        if run and run.tape is tape and not run.is_computing:
            return run.call(self, args, keywords)
        if tape:
            return forward.ForwardPass(tape).start(self, args, keywords)
        note_call(self)
        return self._run_alone(args, keywords)

    def _run_alone(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self._history.forward(self, args, keywords)

    def backward(self, x: Any, grad_output: Any, *, input_grad: bool = True) -> Any:
        """Adds to the parameter gradients and returns the gradient for `x`, or None without `input_grad`.

        `grad_output` is shaped like the output. The gradients are those of the latest forward call on this very `x`.
        For a call with several arguments, `x` is the list of its arrays.
        That call is recomputed if it kept nothing, or is an error if the model has changed since.
        """
        return self._backward(x, grad_output, checks.flag("input_grad", input_grad), for_parameters=True, release=True)

    def update_output(self, x: Any) -> Any:
        """The first of BigDL's three steps: the same as `forward`."""
        return self.forward(x)

    def update_grad_input(self, x: Any, grad_output: Any) -> Any:
        """Like `backward`, for the gradient of `x` alone. Releases nothing."""
        return self._backward(x, grad_output, for_input=True, for_parameters=False, release=False)

    def acc_grad_parameters(self, x: Any, grad_output: Any) -> None:
        """Like `backward`, for the parameter gradients alone. Releases nothing."""
        self._backward(x, grad_output, for_input=False, for_parameters=True, release=False)

    def _backward(self, x: Any, grad_output: Any, for_input: bool, for_parameters: bool, release: bool) -> Any:
        if active():
            require_no_tape(f"{label(self)}.backward")
        self._require_trainable()
        if isinstance(x, list | tuple) or isinstance(grad_output, list | tuple):
            x, grad_output = trees.normalized(x), trees.normalized(grad_output)
        return self._history.backward(self, x, grad_output, for_input, for_parameters, release)

    def _require_trainable(self) -> None:
        for layer in self._layers_as_last_run():
            if layer.inference_only:
                where = self._label_of(layer)
                raise RuntimeError(f"{where} is for inference only and has no backward pass; train the float model")

    def clear_state(self) -> Self:
        """Releases what forward calls saved. Parameters and gradients stay."""
        for layer in self._layers():
            layer._history.kept = None
        return self

    def compute_output_shape(self, shape: Any, *more: Any) -> Any:
        """The output's shape for an input of `shape`, a list of shapes, or `more` arguments. A batch may be None."""
        return blanks.output_shape(self, layouts.checked_shapes(shape, *more))

    def _walk(self, value: Tree, visit: Visit) -> Any:
        """Sends any kind of value through the model. `visit(path, layer, value)` stands in for each plain layer."""
        return Walk(visit).through(self, root_path(self), (value,), {})

    def get_times(self) -> list[tuple[Module, int, int]]:
        """(layer, forward ns, backward ns), children first, and a container without its children's time.

        On a GPU, times are taken only inside `gl.profile()`.
        """
        inside = {entry[0]: entry for _, child in self.named_children() for entry in child.get_times()}
        return [*inside.values(), (self, self._timers["forward"], self._timers["backward"])]

    def reset_times(self) -> Self:
        """Zeroes all timers, those for unfolding and folding too."""
        for layer in self._layers():
            layer._timers.clear()
        return self

    # Names and children

    @property
    def name(self) -> str:
        """The name that was set, which is also the layer's key in a container; else the class and a random tag."""
        return self._name or f"{type(self).__name__}{self._tag}"

    @name.setter
    def name(self, name: str) -> None:
        self._name = attributes.checked_name(name) or None

    def set_name(self, name: str) -> Self:
        """Sets `name` and returns the layer."""
        self.name = name
        return self

    def named_children(self) -> list[tuple[str, Module]]:
        """The (key, layer) pairs directly inside: a container's in execution order, others in that of assignment."""
        return children.in_attributes(vars(self)) if self._holds_layers else []

    def named_modules(self) -> list[tuple[str, Module]]:
        """(dotted key, layer) for this layer, whose key is "", and all inside it; a shared layer once."""
        found: dict[Module, str] = {}
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            key, layer = pending.pop()
            if layer not in found:
                found[layer] = key
                pending += [(dotted(key, inner), child) for inner, child in reversed(layer.named_children())]
        return [(key, layer) for layer, key in found.items()]

    def find(self, name: str) -> Module:
        """The one layer in here that has this name or dotted key."""
        attributes.checked_name(name)
        matches = [layer for key, layer in self.named_modules() if name in (key, layer.name)]
        wrapped = [child for layer in matches for key, child in layer.named_children() if not key]
        if len(matches := [layer for layer in matches if layer not in wrapped]) != 1:
            raise ValueError(f"expected one layer named {name!r} in {self.name}, found {len(matches)}")
        return matches[0]

    def _layers(self) -> list[Module]:
        return [layer for _, layer in self.named_modules()]

    def _layers_as_last_run(self) -> list[Module]:
        """`_layers` for each training step. A layer appended to a list attribute shows once its holder has run."""
        if (self._is_container or self._holds_layers) and self._inside[0] != slots.edition():
            vars(self)["_inside"] = slots.edition(), self._layers()[1:]
        return [self, *self._inside[1]]

    def _child_keys(self) -> Mapping[Module, str]:
        if (keys := {child: key for key, child in reversed(self.named_children())}) != vars(self).get("_keys"):
            vars(self)["_keys"] = keys
            slots.new_edition()
        return keys

    def _label_of(self, layer: Module) -> str:
        key = next(key for key, inner in self.named_modules() if inner is layer)
        return label(layer, f"{root_path(self)}.{key}" if key else None)

    # Modes

    @property
    def training(self) -> bool:
        """False in evaluation mode. Setting it on a container sets it on every layer inside."""
        forced = forward.forced_modes.get()
        mode = forced(self) if forced else None
        return self._training if mode is None else mode

    @training.setter
    def training(self, mode: bool) -> None:
        self._pass_down("_training", checks.flag("training", mode))

    def train(self, mode: bool = True) -> Self:
        """Switches to training, or to evaluation if `mode` is False."""
        vars(self)["_training"] = checks.flag("training", mode)
        for _, child in self.named_children():
            child.train(mode)  # a subclass may keep a part of itself in evaluation
        return self

    def eval(self) -> Self:
        """Switches to evaluation, in which forward calls keep no activations."""
        return self.train(False)

    def freeze(self, *names: str) -> Self:
        """Stops training all layers, or those with these `names`: sets their scales to 0. Gradients still pass.

        A name may also be a layer's dotted key or its beginning, such as "encoder" for "encoder.0" and "encoder.1".
        """
        for layer in self._selected(names):
            for scale in ("scale_w", "scale_b"):
                if getattr(layer, scale):
                    layer._thawed[scale], vars(layer)[scale] = getattr(layer, scale), 0.0
        slots.new_edition()
        return self

    def unfreeze(self, *names: str) -> Self:
        """Puts back the scales that `freeze` replaced, in the layers with these names or keys, or in all."""
        for layer in self._selected(names):
            vars(layer).update(layer._thawed)
            layer._thawed.clear()
        slots.new_edition()
        return self

    def _selected(self, names: tuple[str, ...]) -> list[Module]:
        if (tape := active()) and tape.tracks_parameters and not forward.running.get():
            raise RuntimeError("freeze and unfreeze hold for a whole backward pass, so call them outside the function")
        chosen = [] if names else self._layers()
        for name in map(attributes.checked_name, names):
            prefix = f"{name.removesuffix('.')}."
            below = [layer for key, layer in self.named_modules() if f"{key}.".startswith(prefix)]
            chosen += [inner for layer in below or [self.find(name)] for inner in layer._layers()]
        return chosen

    def _scale_of(self, name: str) -> float:
        return self.scale_b if name == "bias" else self.scale_w

    def _pass_down(self, name: str, value: Any) -> None:
        for layer in self._layers():
            vars(layer)[name] = value

    # Parameters and state

    def parameters(self) -> tuple[list[Array], list[Array]]:
        """(values, gradients): the arrays themselves, in execution order, weight before bias, a shared layer once."""
        owners = {slot: (layer, name) for layer in self._layers() for name, slot in layer._own_parameters().items()}
        return [attributes.read(*owner) for owner in owners.values()], [parameter.grad for parameter in owners]

    def zero_grad_parameters(self) -> Self:
        """Zeroes the gradients, which `backward` only adds to."""
        for parameter in self._distinct_parameters():
            with Place.of(grad=parameter.grad):
                parameter.grad.fill(0)
        return self

    def reset(self) -> Self:
        """Draws all parameters again, zeroes their gradients and restarts running statistics."""
        state.reset(self, {})
        return self

    def set_init_method(self, weight: InitMethod | None = None, bias: InitMethod | None = None) -> Self:
        """Replaces the init methods of the `weight` and the `bias`, as far as they are given, and resets.

        A container passes them on to its convolutions and linear layers.
        """
        state.reset(self, state.init_methods(self, weight, bias))
        return self

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and running statistics as they are now, under PyTorch's dotted keys."""
        arrays = self._arrays(private=False)
        copies = {id(array): slots.copy_of(array) for array in arrays.values()}
        if (tape := active()) and tape.tracks_parameters:
            copies |= {id(plain(each)): each.copy() for each in self.parameters()[0]}
        return {key: copies[id(array)] for key, array in arrays.items()}

    @overload
    def load_state_dict(self, arrays: Mapping[str, Any], strict: Literal[True] = True) -> Self: ...
    @overload
    def load_state_dict(self, arrays: Mapping[str, Any], strict: Literal[False]) -> Mismatch: ...
    def load_state_dict(self, arrays: Mapping[str, Any], strict: bool = True) -> Self | Mismatch:
        """Copies in `arrays` of either backend with the keys and shapes of `state_dict`. Changes nothing if it fails.

        Without `strict`, it loads the keys that both sides have, and returns (missing_keys, unexpected_keys).
        """
        mismatch = state.load(self, arrays, checks.flag("strict", strict))
        return self if strict else mismatch

    def to(self, backend: str | None = None, *, dtype: DTypeLike = None, device: int | None = None) -> Self:
        """Moves all arrays to a `backend`, a floating `dtype` or the GPU numbered `device`, and returns the layer.

        Gradients and statistics stay at least float32.
        """
        place = None if backend is None and device is None else place_for(backend or "cupy", device)
        slots.move_all(self._distinct_slots(), place, None if dtype is None else dtypes.floating(dtype))
        return self.clear_state()

    def quantize(self) -> Module:
        """A copy for inference in which convolutions and linear layers hold int8 weights. Shapes stay the same."""
        quantized: Module = state.quantized_copy(self)
        return quantized.eval()

    def _own_parameters(self) -> dict[str, Parameter]:
        return {name: slot for name, slot in self._slots.items() if isinstance(slot, Parameter)}

    def _trained_in(self, memory: set[int]) -> str | None:
        """Names a parameter of this layer that lies in `memory` and is not frozen, if there is one."""
        names = (name for name, slot in unfrozen(self).items() if owner(slot.value) in memory)
        return next((f"the {name} of {self._heading()}" for name in names), None)

    def _distinct_slots(self) -> list[Slot]:
        return list(dict.fromkeys([slot for layer in self._layers() for slot in layer._slots.values()]))

    def _distinct_parameters(self) -> list[Parameter]:
        return [slot for slot in self._distinct_slots() if isinstance(slot, Parameter)]

    def _keyed_slots(self, prefix: str = "") -> Iterator[tuple[str, Module, str, Slot]]:
        """(key, owner, name, slot); a shared slot under each of its keys, as in PyTorch."""
        for name, slot in self._slots.items():
            yield prefix + name, self, name, slot
        for key, child in self.named_children():
            yield from child._keyed_slots(f"{prefix}{key}." if key else prefix)

    def _arrays(self, private: bool) -> dict[str, Array]:
        """The arrays themselves, by their keys."""
        arrays: dict[str, Array] = {}
        for key, _, _, slot in self._keyed_slots():
            wanted = private or not (isinstance(slot, Buffer) and slot.private)
            if wanted and arrays.setdefault(key, slot.value) is not slot.value:
                raise ValueError(f"two layers in {self.name} give the key {key!r}; rename one")
        return arrays

    def _overwritten(self) -> Self:
        """For code that has written into all the arrays in here."""
        slots.mark_changed(self._distinct_slots())
        self._pass_down("_changed_at", slots.now())
        return self.clear_state()

    # Comparing, printing, copying and assigning

    def equals(self, other: object) -> bool:
        """Whether `other` has the same class, given name, settings, regularizers and values, on whichever backend."""
        if not isinstance(other, type(self)) or type(other) is not type(self):
            return False
        if state.traits(self) != state.traits(other):
            return False
        pairs = zip(self.named_children(), other.named_children(), strict=True)
        return all(mine.equals(theirs) for (_, mine), (_, theirs) in pairs)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in type(self).settings(self).items())
        heading = f"{self._heading()}({settings})" if settings else self._heading()
        inside = [f"({key}): {child!r}" for key, child in self.named_children()]
        return children.listed(heading, inside) if inside else heading

    def _heading(self) -> str:
        return f"{type(self).__name__}[{self._name or self._tag}]"

    def __getstate__(self) -> dict[str, Any]:
        # Times and editions mean nothing in another process.
        return {name: plain(it) for name, it in vars(self).items() if name not in children.CACHES}

    if not TYPE_CHECKING:  # these would switch off the checking of attribute names
        __getattr__, __setattr__ = attributes.read, attributes.assign
