"""Tensor cores cut their sums towards zero, so positive numbers lose a little with every product of a chain."""

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.cuda import planner
from gpulayers.cuda.planner import tile_layout
from tests.fused import support
from tests.support.reference import assert_close

# A product loses at most 2^-24 of its chain's running sum, which is half of the final sum on average. The sums here
# have ten times 4,096 products, and would lose about 2e-4 on an H100 if they were one chain.
MOST_LOSS = 4096 * 2**-24 / 2
MOST_LOSSES = {"float16": MOST_LOSS, "bfloat16": MOST_LOSS, "tf32": MOST_LOSS, "float32": 2**-22}


def positive_operands(problem, precision):
    """TF32 gets numbers that it holds exactly."""
    arrays = support.operands(problem, "float16" if precision == "tf32" else precision)
    return [np.abs(array).astype(np.float32 if precision == "tf32" else array.dtype) for array in arrays]


def assert_loses_little(problem, pass_name, precision, plan, **options):
    arrays = positive_operands(problem, precision)
    with gl.options(allow_tf32=precision == "tf32", **options):
        results = support.run_pass(problem, pass_name, support.on_device(arrays), plan)
    for actual, exact in zip(results, support.run_pass(problem, pass_name, support.in_double(arrays)), strict=True):
        # Rounding to float16 is unbiased, and averages out.
        assert abs(np.mean(1 - actual.astype(np.float64) / exact)) < MOST_LOSSES[precision]
        assert_close(actual, exact, 2**-11 * (actual.dtype == np.float16) + 2 * MOST_LOSSES[precision])


def narrowest(request, device, wanted):
    offered = (*planner.candidates(request, device), *planner.halo_plans(request, device))
    plans = [plan for plan in offered if plan.tile and not plan.fold and wanted(plan.tile)]
    if not plans:
        pytest.skip("this device is offered other tiles")
    return min(plans, key=lambda plan: (not plan.tile.math.cuts, plan.tile.shape))


@pytest.mark.parametrize(
    ("precision", "halo"),
    [("bfloat16", False), ("float16", True), ("tf32", False), ("float32", False), ("float32", True)],
)
def test_a_long_split_of_a_weight_gradient(device, monkeypatch, precision, halo):
    monkeypatch.setattr(tile_layout.Job, "most_splits", 1)  # as in a layer that has enough tiles to fill the device
    problem = support.problem_of((3, 5, 13_760), (19, 5, 3), padding=1)
    plan = narrowest(support.request_of(problem, "grad_weight", precision), device, lambda tile: tile.halo == halo)
    assert_loses_little(problem, "grad_weight", precision, plan)


@pytest.mark.parametrize(
    ("pass_name", "precision", "stride", "halo", "wgmma"),
    [
        ("forward", "float16", 1, False, False),
        ("forward", "float16", 1, True, True),
        ("forward", "float32", 1, False, False),
        ("grad_input", "tf32", 1, True, False),
        ("grad_input", "float16", 2, True, False),
        pytest.param("grad_input", "tf32", 1, False, True, marks=pytest.mark.sweep),
    ],
)
def test_outputs_and_input_gradients_of_very_many_channels(device, pass_name, precision, stride, halo, wgmma):
    rows = 35 if wgmma else 13
    filters, channels = (rows, 13_700) if pass_name == "forward" else (13_700 * stride, rows)
    problem = support.problem_of((1, channels, 24), (filters, channels, 3), stride, padding=1)
    kind = (halo, stride, wgmma)
    request = support.request_of(problem, pass_name, precision)
    plan = narrowest(request, device, lambda tile: (tile.halo, tile.run.phases, tile.warpgroups) == kind)
    assert_loses_little(problem, pass_name, precision, plan)


@pytest.mark.parametrize("halo", [False, True])
def test_the_totals_of_chains_have_a_place_for_each_block_within_the_workspace(device, halo):
    problem, workspace = support.problem_of((1, 2 * 130, 600), (2 * 3, 130, 32), groups=2), 330_000
    request = support.request_of(problem, "forward", "float16", workspace)
    plan = narrowest(request, device, lambda tile: tile.chains and tile.halo == halo)
    (job,) = planner.jobs_of(request, plan, device)
    assert job.blocks(job.piece_shape, job.phases[0]) > 1
    assert job.part_count * job.piece_count > 1
    assert job.scratch_bytes <= workspace
    assert_loses_little(problem, "forward", "float16", plan, workspace_bytes=workspace)
