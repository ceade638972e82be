"""The direct kernels where lanes hand each other their sources."""

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda.planner import PASSES, Plan, direct_plan
from gpulayers.functional import convolution
from profiling import modelled_time, time_model
from profiling.cases import CASES, Case
from tests.convolution.test_direct import DirectKernels, check, operands, problem_of, run
from tests.support.launches import watch_kernels
from tests.support.reference import assert_close

from . import support


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture
def shuffling(cuda, monkeypatch):
    """Gives small problems the best tile that shuffles."""
    monkeypatch.setattr(direct_plan, "LEAST_UNROLLED_FLOPS", 0)
    monkeypatch.setattr(
        direct_plan, "_fits", lambda tile, dtype, fits=direct_plan._fits: tile.shuffles and fits(tile, dtype)
    )
    monkeypatch.setattr(direct_plan, "choose_tile", direct_plan.choose_tile.__wrapped__)
    return DirectKernels()


@pytest.mark.parametrize(
    ("dtype", "kernel", "stride", "padding", "dilation", "widths"),
    [
        ("bfloat16", (1, 3), 1, 1, 1, (8, 56, 64, 264)),
        ("float32", (1, 5), 1, 0, 1, (5, 7, 33, 71)),  # more sources than targets in a row, or fewer
        ("float16", (2, 3), 2, 1, 1, (7, 31, 67)),
        slow("float64", (1, 7), 1, [(0, 0), (6, 0)], 1, (2, 14, 70)),
        slow("float32", (1, 3), 1, [(0, 0), (5, 3)], 2, (1, 9, 45)),
        slow("bfloat16", (1, 4), 3, [(0, 0), (0, 2)], 1, (24, 120, 792)),
        slow("float16", (7, 7), 1, 3, 1, (14, 28, 112)),
    ],
)
def test_rows_within_and_across_warps_match_a_plain_loop(
    shuffling, rng, dtype, kernel, stride, padding, dilation, widths
):
    layouts = set()
    for width in widths:
        problem = problem_of((2, 3, 5, width), (3, 1, *kernel), stride, padding, dilation)
        for tile in (direct_plan.choose_tile(problem, dtypes.resolve(dtype), name) for name in PASSES):
            assert tile.shuffles
            layouts.add(tile.computing_lanes(tile.counts(problem.window)[2]) == tile.inner_lanes)
        check(shuffling, rng, problem, dtype)
    assert layouts == {False, True}


@pytest.mark.parametrize("poisoned", [0, 1, 3], ids=["input", "weight", "grad_output"])
def test_an_infinity_does_not_pass_to_the_row_or_channel_in_the_next_lane(shuffling, rng, poisoned):
    problem = problem_of((2, 3, 5, 56), (3, 1, 1, 3), 1, 1)
    host = operands(rng, problem, "bfloat16")
    host[poisoned][(1, 0, 0, 0, 0) if poisoned == 1 else (1, 1, 0, [1, 3], [0, -1])] = np.inf
    x, weight, bias, grad_output = map(gl.asarray, host)
    with gl.options(algorithm="unfold"):
        y = convolution.convolve(problem, x, weight, bias)
        gradients = convolution.gradients(problem, grad_output, weight=weight, x=x, with_bias=True)
    unfolded = [gl.to_numpy(result).astype(float) for result in (y, *gradients)]
    assert sum(not np.isfinite(result).all() for result in unfolded) >= 2
    for actual, expected in zip(run(shuffling, problem, host), unfolded, strict=True):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite].astype(float), expected[~finite])
        assert_close(actual[finite], expected[finite])


@pytest.mark.parametrize("kernel", [(3, 3), (1, 1)])
def test_the_first_use_check_launches_both_kernels_of_a_weight_gradient(device, monkeypatch, kernel):
    from gpulayers.cuda.ops.conv import checking

    request = support.request_of(
        support.problem_of((64, 32, 112, 112), (32, 1, *kernel), 2, 1, 1, 32), "grad_weight", "bfloat16"
    )
    launched = watch_kernels(monkeypatch)
    assert checking._fault(request, Plan("direct"), device) is None
    assert {"direct_grad_weight", "direct_sum_splits"} <= {each.name for each in launched()}


@pytest.mark.parametrize("pass_name", PASSES)
def test_the_first_use_check_shuffles_even_if_the_layer_has_one_tile_in_a_row(device, pass_name):
    from gpulayers.cuda.ops.conv import probes

    request = support.request_of(
        support.problem_of((64, 512, 8, 8), (512, 1, 3, 3), 1, 1, 1, 512), pass_name, "bfloat16"
    )
    tile = direct_plan.choose_tile(request.problem, request.dtype, pass_name)
    assert tile.shuffles
    assert tile.counts(request.problem.window)[2] == 1
    ((small, _),) = probes.of(request, Plan("direct"), device)
    assert tile.counts(small.problem.window)[2] == 2


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("case", "most"),
    [
        (next(case for case in CASES if case.name == "x3d_depthwise"), 1.7),
        slow(Case("3x3", 192, [3, 3], 1, 1, 1, 192, [128, 192, 28, 28], []), 1.5),
        slow(Case("strided", 96, [3, 3], 2, 1, 1, 96, [64, 96, 112, 112], []), 1.5),
    ],
)
def test_depthwise_layers_stay_near_their_limit_in_the_time_model(device, case, most):
    launches = [launch for each in modelled_time.launches_of(case) for launch in each]
    assert not any(launch.local_bytes for launch in launches)
    assert time_model.bound(launches).seconds <= most * modelled_time.limit_of(case)
