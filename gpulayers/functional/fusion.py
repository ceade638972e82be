"""Making pending values on a GPU, and computing those that no convolution reads. See docs/fusion.md."""

from __future__ import annotations

import math
from typing import Any, TypeGuard

from ..core.arrays import Array, Place
from ..core.tracing import Span
from ..specs.activations import Function
from ..specs.pending import Packed, Pending, Receiver, Term, Waiting, sample_step, unpacked
from . import normalization, tables

# Without a normalization before them, only these are worth computing again in the backward pass.
_CHEAP = ("relu", "leaky_relu")


def of_gradient(x: Array) -> Array | Pending:
    """Some channels of a dense array, which a convolution reads where they are. Any other array as it is."""
    return described(Term(x)) if not x._c_contiguous and sample_step(x) else x


def described(term: Term) -> Pending:
    return Pending(term.x.shape, term.x.dtype, (term,), _computed)


def folded(x: Pending, **steps: Any) -> Pending:
    """For an x that `can_fold`: its value after further steps, which are fields of a `Term`."""
    value = Pending(x.shape, x.dtype, (x.terms[0]._replace(**steps),), x.compute)
    value.origin = x.origin
    return value


def can_fold(x: Array | Pending, normalizing: bool) -> TypeGuard[Pending]:
    """Whether the convolution that makes x can also normalize it with constants, or else activate it."""
    if type(x) is not Pending or type(x.compute) is not Waiting:
        return False
    return not x.terms[0].has_steps if normalizing else x.terms[0].function is None


def activated(x: Pending, function: Function) -> Term | None:
    """The term for `function(x)`, or None where waiting gains nothing."""
    if x.awaits_activation:
        return x.terms[0]._replace(function=function)
    return Term(x.array(), function=function) if function.kind in _CHEAP else None


def activation_gradient(term: Term, grad: Array) -> Pending:
    """The gradient of what the term's function was applied to."""
    compute = _computed if term.mean is None else _before_activation
    return Pending(grad.shape, grad.dtype, (term._replace(grad=grad),), compute)


def with_gradient(term: Term, grad: Array | Pending) -> Term:
    """A normalization's term with the gradient of its value. It takes over the activation that followed, if it can."""
    if type(grad) is not Pending:
        return term._replace(grad=grad)
    if grad.compute is _before_activation and grad.terms[0].mean is term.mean:
        return grad.terms[0]
    return term._replace(grad=grad.array())


def joined(parts: list[Pending]) -> Pending:
    return Pending.joined(parts, _computed)


def added(first: Pending, second: Pending) -> Array:
    """The sum of two values of one shape and type, which are computed on the way."""
    from ..cuda.ops.normalization import add_terms

    terms = [each.terms[0] if len(each.terms) == 1 else Term(each.array()) for each in (first, second)]
    if not (terms[0].has_steps or terms[1].has_steps):
        return tables.add([term.x for term in terms])
    if terms[0].function and terms[1].function:
        terms[1] = Term(second.array())
    return add_terms(*reversed(terms)) if terms[1].function else add_terms(*terms)


def to_save(x: Pending, terms: tuple[Term, ...]) -> Pending | Term:
    """What a convolution saves of its input `x`, which had these `terms` before it was read.

    If it packed a value that would have been a new array anyway, that is the packed form. Otherwise it is the array
    that another layer holds too. The next convolution that reads `x` finds it packed, and saves the same.
    """
    packed, x.packed = x.packed, None
    if len(terms) == 1 and ((packed is None and x.terms is terms) or not terms[0].is_affine):
        return terms[0]
    if x.terms is not terms:
        return Term(x.array())
    saved = _only_packed(x, packed)
    if packed is None:
        saved.halves = [_only_packed(half, half.packed) for half in x.halves or ()]
    x.packed = packed if x.is_recorded else None
    return saved


def _only_packed(x: Pending, packed: Packed | None) -> Pending:
    saved = Pending(x.shape, x.dtype, (), unpacked)
    saved.packed = packed
    return saved


def receiver_of(terms: tuple[Term, ...]) -> Receiver | None:
    """For the gradient of a value with these terms."""
    return Receiver(term=terms[0]) if len(terms) == 1 and terms[0].sums else None


def restored(saved: Term) -> Pending:
    """What `to_save` gave, as an operand again."""
    return described(saved) if saved.has_steps else Pending.of(saved.x)


def to_total(grad: Array | Pending) -> Array:
    """An array with the same sum in each channel. Its samples may lie apart."""
    if type(grad) is not Pending:
        return grad
    if grad.totals is not None:
        return grad.totals
    return grad.terms[0].x if grad.terms and grad.terms[0].grad is None else grad.array()


def _computed(value: Pending) -> Array:
    with Place.of(x=value.terms[0].x), _span(value):
        arrays = list(map(_array_of, value.terms))
        return arrays[0] if len(arrays) == 1 else tables.join(arrays, 1)


def _array_of(term: Term) -> Array:
    if term.has_steps:
        return normalization.normalize(term) if term.grad is None else normalization.input_gradient(term)
    return term.x if term.x._c_contiguous else tables.gathered(term.x)


def _before_activation(value: Pending) -> Array:
    """For a normalization whose output has other uses too, so that their gradients must be added to this one."""
    (term,) = value.terms
    with _span(value):
        normalized = normalization.normalize(term._replace(function=None))
        return normalization.input_gradient(Term(normalized, function=term.function, grad=term.grad))


def _span(value: Pending) -> Span:
    phase, layer, timers = value.origin or ("deferred", None, None)
    size = (2 if value.terms[0].grad is None else 3) * math.prod(value.shape) * value.dtype.itemsize
    return Span(phase, True, layer=layer, timers=timers, bytes_moved=size, algorithm="deferred" if layer else None)
