"""Ranks of which one fails: `python -m tests.distributed.failing_ranks HOW FOLDER`."""

import io
import os
import signal
import sys
import time
from pathlib import Path

import gpulayers as gl
from tests.training.support import batch, small_network, stepper


def failing(world, folder, how):
    """Rank 1 fails before the fourth step, unless the run was resumed."""
    gl.seed(0)
    optimizer, path = gl.optim.Adam(model := small_network()), folder / "net.safetensors"
    if resumed := path.exists():
        gl.load(path, model, optimizer=optimizer)
    world.attach(model, optimizer)
    for number in range(optimizer.steps, 5):
        if number == 3 and how == ("stalls", "stalls on its device")[world.rank]:
            world._job.watcher._timeout /= 500  # only here and now: on a busy machine any wait may take seconds
        if number == 3 and not resumed and (fail := (SURVIVALS, FAILURES)[world.rank].get(how)):
            fail(world)
        stepper(model, optimizer)(*world.shard(*batch(number)))
        if number % 2 == 1 or number == 4:
            world.save(path, model, optimizer=optimizer)
    if how == "finalizes":
        sys.modules["mpi4py.MPI"].Finalize()


def queue(world, is_done):
    """As if the latest exchange had gone to NCCL, which leaves the host free to go on and to finish."""
    world._job.watcher.keep_watching(lambda: True)
    world._job.watcher.keep_watching(is_done)


def raise_and_log(world):
    try:
        raise OSError("no data")
    finally:
        world.mean(1)


def interrupt(_):
    raise KeyboardInterrupt


def interrupt_twice(_):
    """The second interrupt comes while the rank writes its last words."""

    class Interrupting(io.StringIO):
        def write(self, text):
            signal.raise_signal(signal.SIGINT)
            return super().write(text)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    sys.stderr = Interrupting()
    raise KeyboardInterrupt


def wait_to_be_killed(world):
    world._job.gather("process", os.getpid())
    time.sleep(1000)


def stumble_when_interrupted(world):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # as if the launcher were late with its last signal
    sys.stderr = io.StringIO()  # a log of the script's own
    try:
        os.kill(world._job.gather("process", os.getpid())[1], signal.SIGKILL)
        time.sleep(1000)
    except KeyboardInterrupt:
        raise OSError("could not clean up") from None


FAILURES = {
    "raises": lambda _: 1 / 0,
    "exits": lambda _: sys.exit(),
    "logs alone": raise_and_log,
    "is killed": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "is killed and the other raises": wait_to_be_killed,
    "is interrupted": interrupt,
    "is interrupted twice": interrupt_twice,
    "stalls": lambda _: time.sleep(1000),
    "stalls on its device": lambda world: queue(world, lambda: False),
    "loses its device": lambda world: queue(world, lambda: 1 / 0),
    "finalizes": lambda _: None,
}
SURVIVALS = {"is killed and the other raises": stumble_when_interrupted}

if __name__ == "__main__":
    failing(gl.distributed.init(timeout=1000), Path(sys.argv[2]), sys.argv[1])
