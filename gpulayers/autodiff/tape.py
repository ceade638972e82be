"""The record of a computation, and the sweep that goes back through it. Layers and array operations share both."""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ..core import dtypes
from ..core.arrays import Array, dense, namespace, owner
from ..core.errors import locate
from ..core.ranks import Observer
from ..core.tracing import Span, Timers
from ..cpu.elementwise import in_blocks
from ..specs.pending import computed
from .foreign import explained

# One output of one step.
Source: TypeAlias = tuple["Step", int]
# The modules that a step was recorded inside, outermost first, each as (label, timers, whether on a GPU).
Scope: TypeAlias = tuple[tuple[str, Timers | None, bool], ...]

current: ContextVar[Tape | None] = ContextVar("gpulayers.tape", default=None)
_FIRST = operator.itemgetter(0)
_next_serial = itertools.count().__next__


class Tape:
    """One recording, open inside its `with` block.

    Steps point at their sources and nothing lists them, so a result that is dropped takes its saved arrays with it.
    """

    def __init__(self, tracks_parameters: bool) -> None:
        self.tracks_parameters = tracks_parameters
        self.observer: Observer | None = None
        self.thread = threading.get_ident()
        self.arguments: set[int] = set()  # the memory of the arrays that `grad` or `vjp` differentiates by
        self.is_open = False
        self.is_paused = False  # while an operation's own code runs, on plain arrays
        self.scope: Scope = ()
        self.guarded: set[int] = set()  # memory that the user can write to, so it is copied before it is saved
        self.held: set[int] = set()  # memory that is saved, so it is copied before the user gets it
        self.copies: dict[object, weakref.ref[Array]] = {}  # of large host arrays, by where those lie

    def __enter__(self) -> Self:
        self.is_open, self._token = True, current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.is_open = False
        current.reset(self._token)
        if error is not None and (better := explained(error)):
            raise better from error


def active() -> Tape | None:
    """The tape that is recording in this thread, if any. Another thread may have inherited the context."""
    tape = current.get()
    return None if tape is None or tape.is_paused or tape.thread != threading.get_ident() else tape


def require_no_tape(what: str) -> None:
    if active():
        raise RuntimeError(
            f"{what} was called inside a function that is itself being differentiated. gpulayers has no second "
            "derivatives; if this gradient is meant as a constant, take it before the function and pass it in"
        )


class Step:
    """One recorded operation with `count` outputs. This base class is where tracking starts: an argument."""

    __slots__ = ("count", "scope", "serial", "sources")

    def __init__(self, tape: Tape, sources: Sequence[Source | None] = (), count: int = 1) -> None:
        self.sources, self.count, self.scope, self.serial = sources, count, tape.scope, _next_serial()

    def trains(self, sweep: Any) -> bool:
        """Whether the sweep wants the gradient of a parameter that this step used."""
        return False

    def pull(self, gradients: list[Array | None], wanted: list[bool], sweep: Any) -> Sequence[Array | None]:
        """From a gradient for each output, one for each source. None stands for zeros, or for one not wanted."""
        return ()

    def release(self) -> None:
        """Lets go of what the step saved."""


class Patch(NamedTuple):
    """A gradient of `shape` that is zero but for `values` at `key`. It is added without making the zeros."""

    shape: tuple[int, ...]
    key: Any
    values: Array


class Sweep:
    """One backward pass. With `releases`, each step lets go of its saved arrays as soon as it has used them."""

    def __init__(self, releases: bool) -> None:
        self.releases = releases
        self.parts: dict[Source, _Total] = {}  # the gradients found so far
        self._order: list[Step] = []  # the steps that are still to come, from the last on

    def run(self, seeds: Sequence[tuple[Source, Array]], targets: Sequence[Source]) -> list[Array | None]:
        """The gradient of each target, or None if nothing depends on it, from the gradients of some results."""
        ends = set(map(_FIRST, targets))
        order = steps_behind(list(map(_FIRST, map(_FIRST, seeds))))
        needed = set(ends)
        for step in order:
            if not needed.isdisjoint(map(_FIRST, filter(None, step.sources))) or step.trains(self):
                needed.add(step)
        parts: dict[Source, _Total] = {}
        for source, gradient in seeds:
            _add_part(parts, source, gradient)
        spans, outer = _OpenSpans(), (self.parts, self._order)  # a step may sweep a tape of its own
        self.parts, self._order = parts, order
        try:
            while order:
                step = order.pop()
                if step in needed and step not in ends:
                    if step.scope is not spans.scope:
                        spans.move_to(step.scope)
                    self._go_back(step, parts, needed)
                if self.releases:
                    step.sources = ()
                    step.release()
        except Exception as error:
            if spans.scope:
                locate(error, spans.scope[-1][0])
            raise
        finally:
            self.parts, self._order = outer
            if spans.scope:
                spans.move_to(())
        return [parts[target].result() if target in parts else None for target in targets]

    def take_addend(self, source: Source, dtype: dtypes.DType) -> Array | None:
        """Of a source in `parts`: its one gradient, if only the present step's is missing. The step must add it."""
        if self._order[-1] is not source[0]:
            return None
        if (addend := self.parts[source].only_part(dtype)) is not None:
            del self.parts[source]
        return addend

    def _go_back(self, step: Step, parts: dict[Source, _Total], needed: set[Step]) -> None:
        if step.count == 1:
            if (step, 0) not in parts:
                return
            gradients = [parts.pop((step, 0)).result()]
        else:
            gradients = [parts.pop((step, i)).result() if (step, i) in parts else None for i in range(step.count)]
            if all(gradient is None for gradient in gradients):
                return
        wanted = [source is not None and source[0] in needed for source in step.sources]
        for source, is_wanted, gradient in zip(step.sources, wanted, step.pull(gradients, wanted, self), strict=False):
            if source and is_wanted and gradient is not None:
                _add_part(parts, source, gradient)


def steps_behind(results: list[Step]) -> list[Step]:
    """These steps and all that they depend on, in the order of recording."""
    found = set(results)
    pending = list(found)
    for step in pending:
        for source in step.sources:
            if source and source[0] not in found:
                found.add(source[0])
                pending.append(source[0])
    pending.sort(key=operator.attrgetter("serial"))
    return pending


def _add_part(parts: dict[Source, _Total], source: Source, gradient: Array | Patch) -> None:
    if source in parts:
        parts[source].add(gradient)
    else:
        parts[source] = _Total(gradient)


class _Total:
    """The sum of the gradients that have reached one output. Half types are summed in float32, and rounded once."""

    __slots__ = ("_dtype", "_is_own", "_second", "_sum")

    def __init__(self, first: Any) -> None:
        self._sum: Any = first
        self._dtype: dtypes.DType = (first.values if type(first) is Patch else first).dtype
        self._is_own = False  # whether nobody else has the array, so that it can be added into
        self._second: Array | None = None  # waits, since just two parts of a half type need no float32 copies

    def add(self, part: Any) -> None:
        self._sum, part, second, self._second = computed(self._sum), computed(part), self._second, None
        if second is not None:
            self._add(second)
        are_arrays = not self._is_own and Patch not in (type(part), type(self._sum))
        if are_arrays and dtypes.is_half(self._dtype) and part.dtype == self._dtype:
            self._second = part
        else:
            self._add(part)

    def only_part(self, dtype: dtypes.DType) -> Array | None:
        is_single = self._second is None and not self._is_own and type(self._sum) is not Patch
        return computed(self._sum) if is_single and self._dtype == dtype and 0 not in self._sum.shape else None

    @np.errstate(all="ignore")
    def _add(self, part: Any) -> None:
        key, values = (part.key, part.values) if type(part) is Patch else (Ellipsis, part)
        if values.dtype != self._dtype:
            self._dtype, self._is_own = dtypes.common(self._dtype, values.dtype), False
        wide = dtypes.accumulator(self._dtype)
        if not self._is_own and Patch not in (type(part), type(self._sum)) and self._sum.dtype == values.dtype == wide:
            self._sum = namespace(values).asarray(in_blocks(np.add, (self._sum, values)))
        else:
            self._sum = self._sum if self._is_own else self._as_own(wide)
            target = self._sum[key]
            if owner(target) == owner(self._sum):
                in_blocks(np.add, (target, values), target)
            else:  # a mask has picked a copy
                self._sum[key] = target + values.astype(wide, copy=False)
        self._is_own = True

    def result(self) -> Array:
        if self._second is not None:
            with np.errstate(all="ignore"):
                return namespace(self._sum).asarray(self._sum + self._second)
        if type(self._sum) is Patch:
            return self._as_own(self._dtype)
        return self._sum if self._sum.dtype == self._dtype else dense(self._sum, self._dtype)

    def _as_own(self, dtype: dtypes.DType) -> Array:
        if type(self._sum) is not Patch:
            return namespace(self._sum).array(self._sum, dtype, order="C")
        whole = namespace(self._sum.values).zeros(self._sum.shape, dtype)
        whole[self._sum.key] = self._sum.values
        return whole


class _OpenSpans:
    """Keeps a backward span open for each module that the sweep is inside, as the forward pass had."""

    def __init__(self) -> None:
        self.scope: Scope = ()
        self._spans: list[Span] = []

    def move_to(self, scope: Scope) -> None:
        shared = 0
        while shared < min(len(scope), len(self.scope)) and scope[shared] is self.scope[shared]:
            shared += 1
        while len(self._spans) > shared:
            self._spans.pop().__exit__()
        for label, timers, on_device in scope[shared:]:
            self._spans.append(Span("backward", on_device, layer=label, timers=timers).__enter__())
        self.scope = scope
