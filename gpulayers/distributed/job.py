"""This process's part in an MPI job, which ends as a whole when one rank fails."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from .watcher import Watcher

# At an abort, a launcher drops the output that it has not yet read, and no longer names a rank that was killed.
# mpiexec.gforker takes one second to end the survivors of such a rank.
_PAUSE_SECONDS = 2.0
_LOOK_SECONDS = 0.02
_EXIT = "exit"


class _Post(NamedTuple):
    """What a rank tells the others when it gets to an exchange."""

    call: str
    value: Any
    position: tuple[int, ...] | None  # in the script, for a call that other ranks may leave out
    cause: str  # the exception that it is handling, which an abort could leave unprinted


class Job:
    """The launcher notices a killed rank, a hook one that raises, `gather` one that has left, and `watcher` a stall."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        self.mpi, self.rank, self.size = mpi, mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise RuntimeError("gl.distributed needs MPI to be initialized with MPI_THREAD_MULTIPLE, mpi4py's default")
        self._communicator, self._process = mpi.COMM_WORLD.Dup(), os.getpid()
        self.watcher = Watcher(self.rank, timeout, self._abort)
        self._has_left = False
        atexit.register(self._leave)
        _obey_the_launcher()
        self._earlier_finalize, mpi.Finalize = mpi.Finalize, self._finalize
        # The next best, for code that reaches MPI_Finalize another way: it begins by deleting these attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)

    @contextlib.contextmanager
    def exchange(self, call: str) -> Iterator[Any]:
        """Encloses one operation that all ranks take part in, for the script's `call`, and gives their communicator."""
        with self.watcher.watching(call):
            yield self._communicator

    def gather(self, call: str, value: Any) -> list[Any]:
        """Every rank's small Python value, on every rank."""
        return list(self._meet(call, None, value).values())

    def gather_some(self, call: str, position: tuple[int, ...], value: Any) -> dict[int, Any]:
        """The values, by rank, of those ranks whose next call is at this `position`. The others go on waiting."""
        return self._meet(call, position, value)

    def _meet(self, call: str, position: tuple[int, ...] | None, value: Any) -> dict[int, Any]:
        """Only the hosts meet here; none waits for its device."""
        own = _Post(call, value, position, f" after {error!r:.200}" if (error := sys.exception()) else "")
        while True:
            with contextlib.nullcontext() if call == _EXIT else self.watcher.watching(call):
                arrival = self._communicator.Ibarrier()
                while call == _EXIT and not arrival.Test():  # MPI would spin, perhaps for hours
                    time.sleep(_LOOK_SECONDS)
                arrival.Wait()
                posts: list[_Post] = self._communicator.allgather(own)
            first = min((post.position for post in posts if post.position is not None), default=None)
            due = {rank: post for rank, post in enumerate(posts) if post.position == first}
            _require_one_call(due)
            if self.rank in due:
                return {rank: post.value for rank, post in due.items()}

    def local_rank(self) -> int:
        """This rank's position among those on its machine."""
        with self.exchange("init") as communicator:
            local = communicator.Split_type(self.mpi.COMM_TYPE_SHARED, key=self.rank)
        rank: int = local.rank
        local.Free()
        return rank

    def _finalize(self) -> None:
        """No other thread may be inside MPI when MPI_Finalize starts. MPICH aborts if the watcher is."""
        self._leave()
        self._earlier_finalize()

    def _leave(self) -> None:
        if os.getpid() == self._process and not self._has_left:  # not in a forked data loader
            self._has_left = True
            try:
                self.gather(_EXIT, None)
            except RuntimeError as error:
                self._abort(str(error))
            self.watcher.leave()

    def _on_exception(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            if threading.current_thread() is threading.main_thread() and not self.mpi.Is_finalized():
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C comes twice: from the terminal and the launcher
            self._earlier_hook(kind, error, traceback)
        finally:
            if issubclass(kind, KeyboardInterrupt):
                self._end_by_interrupt(f"rank {self.rank} was interrupted, by a user or by the launcher")
            elif not self.mpi.Is_finalized():
                end = self._end_by_interrupt if isinstance(error.__context__, KeyboardInterrupt) else self._abort
                end(f"rank {self.rank} raised {kind.__name__}: {error}".removesuffix(": "))

    def _end_by_interrupt(self, reason: str) -> None:
        """A launcher may interrupt the survivors of a killed rank. An abort would keep it from naming that rank."""
        try:
            self._announce(reason)
        finally:
            os._exit(128 + signal.SIGINT)  # mpiexec.gforker would take death by the signal itself for success

    def _abort(self, reason: str) -> None:
        try:
            self._announce(reason)
            self.mpi.COMM_WORLD.Abort(1)
        finally:
            os._exit(1)  # MPICH's Abort may return

    def _announce(self, reason: str) -> None:
        os.write(2, f"gpulayers: {reason}; ending all {self.size} ranks\n".encode(errors="replace"))
        with contextlib.suppress(AttributeError, OSError, ValueError):  # a script may have closed or replaced them
            sys.stdout.flush()
            sys.stderr.flush()
        time.sleep(_PAUSE_SECONDS)


def _require_one_call(posts: dict[int, _Post]) -> None:
    (first, expected), *others = posts.items()
    for rank, found in others:
        if found.call == expected.call:
            continue
        if _EXIT in (found.call, expected.call):
            gone, left = (rank, first) if found.call == _EXIT else (first, rank)
            raise RuntimeError(f"rank {gone} exited while rank {left} was still training")
        raise RuntimeError(
            f"rank {first} called {expected.call}{expected.cause} where rank {rank} called {found.call}{found.cause}, "
            "but all ranks must make the same calls in the same order"
        )


def _obey_the_launcher() -> None:
    """A shell starts background jobs deaf to SIGINT and SIGQUIT, with which some launchers end surviving ranks."""
    if not hasattr(signal, "SIGQUIT") or threading.current_thread() is not threading.main_thread():
        return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGQUIT})
    if signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN:
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
