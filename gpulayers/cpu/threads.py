"""Sharing one operation among the cores.

BLAS's own threads speed up only the products, and they spin while they wait for each other. Beside another busy
process, each product then lasts until the scheduler has given every one of them a turn. So for the length of an
operation BLAS is held to one thread, and as many threads as it had take whole tasks from a list. They sleep when they
wait, and one that is kept from running just takes fewer tasks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np

from ..core.scopes import scoped

Task = TypeVar("Task")

# BLAS does a product of up to so many multiply-adds on one thread anyway.
_SMALL = 2**18
# A thread's part of an array or a product is at least this long, in nanoseconds. Waking it takes a tenth of that.
LEAST_NANOSECONDS = 200_000
# Beyond this many, threads would mostly wait for the interpreter's lock.
MOST_THREADS = 16
_WITH_SMALL_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")

_available: ContextVar[int] = ContextVar("gpulayers.threads", default=0)  # 0 outside `sharing`
_current = threading.local()


class _Helpers:
    """Threads that sleep until they get a job. Unlike an executor's, they serve after the main thread has ended."""

    def __init__(self) -> None:
        self.in_use = threading.RLock()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._started = 0

    def send(self, job: Callable[[], None], copies: int) -> None:
        while self._started < copies:
            threading.Thread(target=self._serve, name="gpulayers", daemon=True).start()
            self._started += 1
        for _ in range(copies):
            self._jobs.put(job)

    def _serve(self) -> None:
        np.seterr(all="ignore")
        while True:
            self._jobs.get()()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=functools.partial(_Helpers.__init__, _helpers))


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return min((library.num_threads or 1 for library in _blas().lib_controllers), default=1)


def sharing(operations: float = math.inf) -> contextlib.AbstractContextManager[None]:
    """Within this, `each` and `split` use the cores, unless the count of multiply-adds says that the work is small."""
    return contextlib.nullcontext() if operations <= _SMALL or _available.get() else _instead_of_blas()


@contextlib.contextmanager
def _instead_of_blas() -> Iterator[None]:
    # The limit holds for the whole process, so callers take turns, as they do for BLAS's threads.
    with _helpers.in_use:
        if (count := _blas_threads()) > 1:
            # threadpoolctl ignores the limit while another thread of the program holds one. Then BLAS keeps the cores.
            with _blas().limit(limits=1), scoped(_available, count if _blas_threads() == 1 else 1):
                yield
            return
    with scoped(_available, 1):
        yield


def available() -> int:
    """The threads that `each` may use here. Within one of its tasks, that is one."""
    return _available.get() or 1


def each(work: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
    """Calls `work` for all tasks, on this thread and up to `threads - 1` others. Tasks start in their order."""
    if (threads := min(threads, available())) < 2:
        for task in tasks:
            work(task)
        return
    with scoped(_available, 1):
        _Job(work, tasks, threads).lead()


def split(work: Callable[[slice], object], length: int, nanoseconds: float) -> None:
    """Calls `work` for one part of `range(length)` on each thread. `nanoseconds` is a rough time for the whole."""
    count = min(available(), length, int(nanoseconds // LEAST_NANOSECONDS))
    if count < 2:
        work(slice(0, length))
    else:
        edges = (length * part // count for part in range(count + 1))
        each(work, itertools.starmap(slice, itertools.pairwise(edges)), count)


def in_order(step: Callable[[], object]) -> None:
    """Has `step` called once this task and all earlier ones have ended, so that sums repeat bit for bit.

    The task does not wait for that, or the fastest core would keep the pace of the slowest.
    """
    if job := getattr(_current, "job", None):
        job.put_off(step)
    else:
        step()


@functools.cache
def has_small_products() -> bool:
    """Whether BLAS has kernels that multiply small matrices where they lie. OpenBLAS has them for AVX-512."""
    return any(getattr(library, "architecture", None) in _WITH_SMALL_KERNELS for library in _blas().lib_controllers)


class _Job(Generic[Task]):
    def __init__(self, work: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
        self._calls: Iterator[tuple[int, Callable[[], object]]] = enumerate(
            functools.partial(work, task) for task in tasks
        )
        self._threads = threads
        self._changed, self._catching_up = threading.Condition(), threading.Lock()
        self._running: dict[int, float] = {}  # the number of each thread's task; infinite between tasks
        self._put_off: dict[float, list[Callable[[], object]]] = {}  # by the number of their task
        self._is_closed = False
        self._errors: list[BaseException] = []

    def lead(self) -> None:
        try:
            first = self._take()
            _helpers.send(self._help, self._threads - 1)
            self._work(first)
        finally:
            self._leave()
            with self._changed:  # helpers that have not woken yet are not waited for
                self._changed.wait_for(lambda: not self._running)
        if self._errors:
            raise self._errors.pop()

    def put_off(self, step: Callable[[], object]) -> None:
        with self._changed:
            self._put_off.setdefault(self._running[threading.get_ident()], []).append(step)

    def _help(self) -> None:
        try:
            if first := self._take():
                with _blas().limit(limits=1):  # a BLAS that is built on OpenMP has a limit for each thread
                    self._work(first)
        except BaseException as error:
            self._errors.append(error)
        finally:
            first = None
            self._leave()

    def _work(self, call: Callable[[], object] | None) -> None:
        _current.job = self
        while call:
            call()
            with self._changed:
                self._running[threading.get_ident()] = math.inf
            self._catch_up()
            call = self._take()

    def _catch_up(self) -> None:
        with self._catching_up:
            while True:
                with self._changed:
                    if not (first := min(self._put_off, default=math.inf)) < min(self._running.values()):
                        return
                    steps = self._put_off.pop(first)
                    self._changed.notify_all()
                for step in steps:
                    step()

    def _take(self) -> Callable[[], object] | None:
        with self._changed:
            # Steps that are put off hold memory, so no thread gets far ahead.
            self._changed.wait_for(lambda: self._is_closed or len(self._put_off) < self._threads)
            number, call = next(self._calls, (0, None))
            if call:
                self._running[threading.get_ident()] = number
            return call

    def _leave(self) -> None:
        """A thread leaves when no task is left or when it has failed. Either way, no more are to start."""
        _current.job = None
        with self._changed:
            self._calls, self._is_closed = iter(()), True
            self._running.pop(threading.get_ident(), None)
            self._changed.notify_all()
