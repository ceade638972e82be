"""NumPy's convolutions and products on several threads."""

import math
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulayers as gl
from gpulayers.cpu import bias, matmul, threads
from gpulayers.cpu.conv import pieces
from tests.convolution.geometries import geometries
from tests.convolution.test_host_strategies import (
    KERNELS,
    LARGE,
    STACKINGS,
    as_a_layer,
    assert_layer_matches_reference,
    layer,
    operands,
    peak_scratch,
    stacked,
    tap_by_tap,
)
from tests.support.reference import assert_close
from tests.support.threads import blas_threads, sharing_the_smallest_work, three_threads

MUCH_WORK = 2**30
VOLUME = layer((1, 8, 24, 24, 24), 8, (3, 3, 3))


@pytest.fixture(autouse=True)
def _on_three_threads():
    with three_threads():
        yield


def bits(arrays):
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("whole_blocks", [True, False], ids=["blocks", "steps"])
@settings(max_examples=40)
@given(
    geometries(KERNELS, most_channels=4),
    st.sampled_from(STACKINGS),
    st.sampled_from(["float64", "float16", "complex128"]),
    st.sampled_from([2**28, 200_000]),
)
def test_shared_work_matches_a_plain_loop(whole_blocks, geometry, axes, dtype, workspace):
    with sharing_the_smallest_work(whole_blocks), stacked(axes), gl.options(workspace_bytes=workspace):
        assert_layer_matches_reference(geometry, dtype)


@pytest.mark.parametrize("kernel", [(3, 3), (1, 3)], ids=["whole taps", "steps"])
def test_shared_taps_match_a_plain_loop(kernel):
    with sharing_the_smallest_work(True), tap_by_tap():
        assert_layer_matches_reference(layer((2, 6, 7, 8), 4, kernel, padding=3, dilation=3, groups=2), "float64")


@pytest.mark.parametrize(
    ("a", "b"),
    [((9, 4), (4, 2)), ((2, 4), (4, 9)), ((5, 2, 4), (5, 4, 3)), ((1, 7, 4), (5, 4, 3)), ((3, 2, 4), (4, 3))],
)
def test_shared_products(a, b, rng):
    a, b = rng.standard_normal(a), rng.standard_normal(b)
    with sharing_the_smallest_work(False):
        assert_close(matmul.matmul(a, b, a.dtype), a @ b)


@pytest.mark.parametrize("stride", [1, 2])
def test_bits_do_not_depend_on_which_thread_is_slow(stride, monkeypatch):
    geometry = layer((1, 4, 12, 6, 6), 4, (3, 3, 3), stride=stride)
    arrays, multiply, results, workers = operands(geometry), pieces.multiply, [], set()
    for main_is_slow in (True, False):

        def delayed(*arguments, main_is_slow=main_is_slow):
            workers.add(threading.get_ident())
            time.sleep(0.02 * (main_is_slow == (threading.current_thread() is threading.main_thread())) + 0.001)
            multiply(*arguments)

        monkeypatch.setattr(pieces, "multiply", delayed)
        with sharing_the_smallest_work(True), stacked((0,)), gl.options(workspace_bytes=2**17):
            results.append(bits(as_a_layer(geometry, *arrays)))
    assert len(workers) > 1
    assert results[0] == results[1]


def test_tasks_run_ahead_of_a_slow_one_but_not_far_and_their_steps_keep_the_order():
    started, seen, steps, ahead = [], [], [], threading.Event()

    def work(task):
        started.append(task)
        if task == 3:  # a fourth task, so one of the others has ended
            ahead.set()
        if task == 0:
            assert ahead.wait(30)
            time.sleep(0.1)
            seen.append((len(started), len(steps)))
        threads.in_order(lambda: steps.append(task))

    with threads.sharing(MUCH_WORK):
        threads.each(work, range(50), 3)
    assert seen in ([(4, 0)], [(5, 0)])
    assert steps == list(range(50))


def test_an_error_in_a_step_that_was_put_off_reaches_the_caller():
    with pytest.raises(ZeroDivisionError), threads.sharing(MUCH_WORK):
        threads.each(lambda task: threads.in_order(lambda: 1 / (task - 5)), range(50), 3)


def test_sharing_the_sums_for_a_bias_changes_no_bit(rng):
    grad_output = rng.standard_normal((3, 7, 1001), "float32")
    alone = bias.gradient(grad_output)
    with sharing_the_smallest_work(False):
        assert bits([bias.gradient(grad_output)]) == bits([alone])


@pytest.mark.parametrize(
    ("batch", "grid", "sizes"),
    [(1, (1, 33, 33), [17 * 33, 16 * 33]), (7, (1, 14, 14), [4 * 196, 3 * 196]), (1, (1, 1, 1001), [501, 500])],
)
def test_two_threads_get_two_blocks_of_an_odd_size(batch, grid, sizes):
    share = pieces._even_share(1, batch, grid, 1024, 2)
    assert [math.prod(block.shape) for block in pieces.blocks(1, batch, grid, share)] == sizes


def test_blas_has_one_thread_only_meanwhile():
    seen = []
    with threads.sharing(MUCH_WORK):
        assert threads.available() == 3
        threads.each(lambda _: seen.append((threads.available(), *blas_threads())), range(6), 3)
    assert seen == [(1, 1)] * 6
    assert blas_threads() == {3}


def test_a_limit_on_blas_limits_us():
    with threadpoolctl.threadpool_limits(1, "blas"), threads.sharing(MUCH_WORK):
        assert threads.available() == 1


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_any_thread_reaches_the_caller_and_stops_the_rest(failing):
    started, all_busy = [], threading.Barrier(3)

    def work(task):
        started.append(task)
        if task < 3:
            all_busy.wait(30)
        if task == failing:
            raise MemoryError("no room")
        threads.in_order(lambda: None)
        time.sleep(0.01)

    with pytest.raises(MemoryError, match="no room"), threads.sharing(MUCH_WORK):
        threads.each(work, range(1000), 3)
    assert len(started) < 1000
    assert blas_threads() == {3}


@pytest.mark.filterwarnings("error")
def test_helpers_neither_warn_nor_keep_arrays():
    x, weight, _, _ = operands(VOLUME)
    x[...] = np.inf
    alive = weakref.ref(x)
    assert np.isnan(gl.functional.conv(x, weight)).all()
    del x
    assert alive() is None


def test_callers_in_several_threads_get_the_same_bits():
    arrays = operands(VOLUME)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: bits(as_a_layer(VOLUME, *arrays)), range(4)))
    assert results == [bits(as_a_layer(VOLUME, *arrays))] * 4
    assert blas_threads() == {3}


@pytest.mark.parametrize("name", ["volume", "strided", "depthwise"])
def test_all_threads_together_stay_within_the_workspace(name):
    with sharing_the_smallest_work(True), gl.options(workspace_bytes=2**21):
        assert min(peak_scratch(LARGE[name], "float32") for _ in range(2)) <= 2**21


AFTER_FORK_AND_AT_EXIT = """
import atexit, os, threading, numpy as np, threadpoolctl, gpulayers as gl
threadpoolctl.ThreadpoolController().lib_controllers[0].set_num_threads(2)
x, weight = np.ones((1, 8, 24, 24, 24), "f"), np.ones((8, 8, 3, 3, 3), "f")
def report():
    print(gl.functional.conv(x, weight).mean(), threading.active_count(), flush=True)
report()
if not os.fork():
    report()
    os._exit(0)
os.wait()
atexit.register(report)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_threads_serve_after_a_fork_and_at_exit():
    result = subprocess.run([sys.executable, "-c", AFTER_FORK_AND_AT_EXIT], capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines() == ["216.0 2"] * 3, result.stderr
