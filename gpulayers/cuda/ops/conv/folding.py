"""In evaluation, a line kernel waits for the batch norm and the activation after it, and applies them itself."""

from __future__ import annotations

from ....core.arrays import Array
from ....core.tracing import Span
from ....specs.pending import Pending, Term, Waiting
from ..normalization import normalize
from . import line
from .term_checks import is_sound


def waiting(steps: line.Correlation, x: Array, weight: Array, bias: Array | None) -> Pending:
    problem = steps.request.problem

    def launch(term: Term) -> Array:
        size = problem.elements * x.dtype.itemsize
        with Span("conv", True, flops=problem.flops, bytes_moved=size, algorithm=steps.plan.name, dtype=x.dtype):
            if term.has_steps and is_sound(line.Variant(steps.request, steps.plan, term.function)):
                return steps.run_folding(term, x, weight, bias)
            y = steps.run(x, weight, bias)
            return normalize(term._replace(x=y)) if term.has_steps else y

    return Pending(steps.shape, x.dtype, (Term(x),), Waiting(launch))
