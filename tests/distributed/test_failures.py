"""Real ranks that fail in training."""

import signal

import numpy as np
import pytest
import safetensors.numpy

from gpulayers.checkpoint import describe
from tests.distributed import failing_ranks
from tests.distributed.support import launch, needs_launcher

pytestmark = needs_launcher


def scenario(name, folder, backend="numpy"):
    return launch(2, backend, "-m", failing_ranks.__name__, name, folder)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    status, output = scenario("finalizes", folder)
    assert (status, output) == (0, ""), output
    return safetensors.numpy.load_file(folder / "net.safetensors")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "gpulayers: rank 1 raised ZeroDivisionError: division by zero; ending all 2 ranks"),
        ("exits", "gpulayers: rank 1 exited while rank 0 was still training"),
        ("is killed", "signaled with Killed"),
        ("is interrupted", "gpulayers: rank 1 was interrupted"),
        ("is interrupted twice", "gpulayers: rank 1 was interrupted"),
        ("logs alone", "rank 0 called step (of 35 values) where rank 1 called mean after OSError('no data')"),
        ("stalls", "rank 0 has waited more than 2 s for the others in step"),
        ("stalls on its device", "rank 1 has waited more than 2 s for the others in step"),
        ("loses its device", "rank 1 met ZeroDivisionError"),
    ],
)
def test_a_failing_rank_ends_the_job_which_then_resumes(tmp_path, uninterrupted, how, message):
    status, output = scenario(how, tmp_path)
    assert status != 0 or message.startswith("signaled")  # this launcher reports a signal in words alone
    assert message in output
    if how in ("raises", "is killed"):
        assert describe(tmp_path / "net.safetensors").steps == 2
        assert scenario(how, tmp_path) == (0, "")
        np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "net.safetensors"), uninterrupted)


def test_a_survivor_that_raises_hides_neither_its_error_nor_the_killed_rank(tmp_path):
    output = scenario("is killed and the other raises", tmp_path)[1]
    assert "rank 0 raised OSError: could not clean up" in output
    assert "signaled with Killed" in output


def test_an_error_after_an_interrupt_ends_no_other_rank_once_mpi_is_finalized():
    script = """
import sys, gpulayers as gl
world = gl.distributed.init()
try:
    raise KeyboardInterrupt
except KeyboardInterrupt:
    sys.modules["mpi4py.MPI"].Finalize()
    print("saved", 1 / (1 - world.rank))
"""
    output = launch(2, "numpy", "-c", script)[1]
    assert ("saved 1.0" in output, "ZeroDivisionError" in output, "ending all" in output) == (True, True, False)


def test_a_killed_rank_ends_a_job_that_a_shell_started_in_the_background(tmp_path):
    earlier = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, earlier)
    try:
        assert "signaled with Killed" in scenario("is killed", tmp_path)[1]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in earlier.items():
            signal.signal(number, handler)


@pytest.mark.cuda
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("how", "message"), [("raises", "rank 1 raised"), ("exits", "rank 1 exited"), ("is killed", "signaled with Killed")]
)
def test_a_failing_rank_ends_a_job_on_devices(tmp_path, how, message):
    assert message in scenario(how, tmp_path, "cupy")[1]
    assert describe(tmp_path / "net.safetensors").steps == 2
    assert scenario(how, tmp_path, "cupy")[0] == 0
    assert describe(tmp_path / "net.safetensors").steps == 5
