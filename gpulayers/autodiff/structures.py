"""Taking the arrays out of nested lists, tuples and dicts, and putting others in their places."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ..core.trees import MOST_DEPTH

Rebuild: TypeAlias = Callable[[Iterable[Any]], Any]

_HOLE = object()


def flatten(value: Any) -> tuple[list[Any], Rebuild]:
    """The arrays in `value`, tracked or plain, and a function that makes the same structure from as many others.

    Whatever else the structure holds stays in it. The function holds none of the arrays.
    """
    if hasattr(type(value), "ndim"):
        return [value], _first
    if type(value) is tuple and len(value) == 1 and hasattr(type(value[0]), "ndim"):  # the usual arguments of a call
        return [*value], _first_in_tuple
    arrays: list[Any] = []

    def take(leaf: Any) -> Any:
        if not hasattr(type(leaf), "ndim"):
            return leaf
        arrays.append(leaf)
        return _HOLE

    return arrays, functools.partial(_filled, mapped(take, value))


def flatten_call(args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], Rebuild]:
    """`flatten((args, keywords))`, but quick for the usual call."""
    if len(args) == 1 and not keywords and hasattr(type(args[0]), "ndim"):
        return [*args], _only_argument
    return flatten((args, keywords))


def mapped(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """`value`, with `function` applied to all that is no list, tuple or dict."""
    if not isinstance(value, list | tuple | dict):
        return function(value)
    if depth == MOST_DEPTH:
        raise ValueError(f"lists may be nested at most {MOST_DEPTH} deep")
    if isinstance(value, dict):
        return {key: mapped(function, item, depth + 1) for key, item in value.items()}
    return getattr(value, "_make", type(value))([mapped(function, item, depth + 1) for item in value])


def as_lists(value: Any) -> Any:
    """`value` with a list for each tuple and, in the order of its keys, each dict. Two such can be compared."""
    if isinstance(value, dict):
        return [as_lists(value[key]) for key in sorted(value, key=str)]
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _first(arrays: Iterable[Any]) -> Any:
    return next(iter(arrays))


def _first_in_tuple(arrays: Iterable[Any]) -> Any:
    return (next(iter(arrays)),)


def _only_argument(arrays: Iterable[Any]) -> Any:
    return (next(iter(arrays)),), {}


def _filled(template: Any, arrays: Iterable[Any]) -> Any:
    remaining: Iterator[Any] = iter(arrays)
    return mapped(lambda leaf: next(remaining) if leaf is _HOLE else leaf, template)
