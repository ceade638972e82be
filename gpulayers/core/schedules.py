"""Keeping the steps of an operation from one call to the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Step = TypeVar("Step")

_MOST_KEPT = 128


def schedule(steps: Callable[[], Iterator[Step]]) -> Iterable[Step]:
    """What `steps` yields, to go over any number of times.

    A tiny workspace can cut an operation into millions of steps. So long a schedule is worked out anew as it runs.
    """
    first = list(itertools.islice(steps(), _MOST_KEPT + 1))
    return first if len(first) <= _MOST_KEPT else _Repeated(steps)


class _Repeated(Generic[Step]):
    def __init__(self, steps: Callable[[], Iterator[Step]]) -> None:
        self._steps = steps

    def __iter__(self) -> Iterator[Step]:
        return self._steps()
