import dataclasses
import subprocess
import sys
import types

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.cuda import planner
from gpulayers.cuda.devices import H100, Device
from gpulayers.cuda.planner import PASSES, brick_choice, tile_costs, tile_layout, tile_schedule
from gpulayers.cuda.planner.tile_shapes import Math
from profiling import conv_counts
from profiling.cases import CASES
from tests.fused.support import PRECISIONS, problem_of, request_of

GEFORCE = Device("GeForce", 89, 128, 99 * 1024)
A100 = Device("A100", 80, 108, 163 * 1024)
BY_NAME = {case.name: case for case in CASES}


def benchmark(name):
    case = BY_NAME[name]
    return problem_of(case.gpu_input, case.weight_shape(case.gpu_input), **case.settings)


def fused_job(request):
    (job,) = planner.jobs_of(request, next(plan for plan in planner.candidates(request, H100) if plan.tile), H100)
    return job


def test_planning_needs_no_cupy():
    script = "import sys, gpulayers.cuda.planner, gpulayers.cuda.planner.tile_schedule; sys.exit('cupy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", BY_NAME)
def test_every_benchmark_case_has_a_fused_plan_within_the_workspace(name):
    for precision, device in (("bfloat16", H100), ("tf32", H100), ("float32", GEFORCE), ("float64", H100)):
        for pass_name in PASSES:
            request = request_of(benchmark(name), pass_name, precision)
            plan = planner.choose(request, "fused", device)
            assert plan.algorithm != "unfold"
            assert not plan.tile or all(job.scratch_bytes <= 2**28 for job in planner.jobs_of(request, plan, device))
            names = [plan.name for plan in planner.candidates(request, device)]
            assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("name", "precision", "algorithm"),
    [
        ("unet3d_encoder", "bfloat16", "implicit-gemm"),
        ("unet3d_encoder", "float64", "implicit-gemm"),  # columns bound the unfold path
        ("c3d_conv4", "float64", "unfold"),  # arithmetic does
        ("x3d_depthwise", "float32", "direct"),
    ],
)
def test_auto_fuses_where_it_gains(name, precision, algorithm):
    assert planner.choose(request_of(benchmark(name), "forward", precision), "auto", H100).algorithm == algorithm


@pytest.mark.parametrize("device", [H100, A100, GEFORCE], ids=lambda device: device.name)
@pytest.mark.parametrize("pass_name", PASSES)
def test_narrow_layers_get_line_kernels_in_the_half_types(device, pass_name):
    for name in ("unet3d_stem", "meshnet_dilated"):
        assert planner.choose(request_of(benchmark(name), pass_name, "bfloat16"), "auto", device).line_tile
        assert not planner.choose(request_of(benchmark(name), pass_name, "tf32"), "auto", device).line_tile


def test_phases_that_differ_only_in_their_start_share_a_search_for_bricks():
    request = request_of(problem_of((2, 32, 64, 64, 64), (64, 32, 7, 7, 7), 4, 3), "grad_input", "bfloat16")
    plan = planner.halo_plans(request, H100)[0]
    brick_choice.best.cache_clear()
    assert planner.is_possible(request, plan, H100)
    assert len(planner.product_of(request, plan).phases) == 64
    assert 0 < brick_choice.best.cache_info().misses <= 8  # one or two taps along each axis


def test_patches_are_a_plain_product():
    for pass_name in PASSES:
        assert (
            planner.choose(request_of(benchmark("video_patches"), pass_name, "tf32"), "fused", H100).algorithm == "gemm"
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_auto_leaves_small_and_pointwise_layers_unfolded(precision):
    small, pointwise = problem_of((2, 8, 9, 9), (8, 8, 3, 3)), problem_of((8, 512, 64, 64), (512, 512, 1, 1))
    for problem in (small, pointwise) if precision != "float32" else (small,):
        assert planner.choose(request_of(problem, "forward", precision), "auto", H100).algorithm == "unfold"


@pytest.mark.parametrize("device", [H100, A100, GEFORCE], ids=lambda device: device.name)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_auto_fuses_the_weight_gradients_at_both_ends_of_a_unet(precision, device):
    """cuBLAS would get one tile for each sample, with a sum of two million terms."""
    for channels, filters, kernel in ((1, 32, 3), (4, 32, 3), (1, 16, 3), (32, 3, 1), (32, 14, 1), (16, 3, 1)):
        problem = problem_of((2, channels, 128, 128, 128), (filters, channels, *[kernel] * 3), padding=kernel // 2)
        assert planner.choose(request_of(problem, "grad_weight", precision), "auto", device).algorithm != "unfold"


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 103, 120])
def test_short_float32_sums_use_float64_only_where_it_is_fast(capability):
    device = dataclasses.replace(GEFORCE, capability=capability)
    expected = Math.DOUBLE if capability in (80, 90, 100) else Math.SINGLE
    wide, narrow = problem_of((8, 64, 56, 56), (64, 64, 1, 1)), problem_of((2, 64, 7, 7), (64, 64, 3, 3))
    for problem, pass_name in ((wide, "forward"), (wide, "grad_input"), (narrow, "grad_weight")):
        plans = planner.candidates(request_of(problem, pass_name, "float32"), device)
        assert {plan.tile.math for plan in plans if plan.tile} == {expected}


@pytest.mark.parametrize(("channels", "chains"), [(4096, False), (4097, True)])
def test_only_long_sums_pay_for_chains(channels, chains):
    job = fused_job(request_of(problem_of((2, channels, 64), (64, channels, 1)), "forward", "bfloat16"))
    assert (job.tile.chains, job.totals_bytes > 0) == (chains, chains)


@pytest.mark.parametrize("pass_name", PASSES)
def test_auto_takes_wgmma_on_hopper_alone(pass_name):
    request = request_of(benchmark("c3d_conv2"), pass_name, "bfloat16")
    assert planner.choose(request, "auto", H100).uses_wgmma
    assert not any(plan.uses_wgmma for plan in planner.candidates(request, GEFORCE))


@pytest.mark.parametrize("device", [H100, A100, GEFORCE], ids=lambda device: device.name)
@pytest.mark.parametrize("pass_name", PASSES)
def test_dense_layers_get_halo_tiles_also_for_packed_operands(device, pass_name):
    request = request_of(benchmark("unet3d_encoder"), pass_name, "bfloat16")
    assert planner.choose(request_of(benchmark("c3d_conv2"), pass_name, "bfloat16"), "auto", device).tile.halo
    (job,) = planner.jobs_of(request, planner.packed_plans(request, device)[-1], device)
    assert (job.piece_count, job.source_bytes, job.tile.warpgroups) == (1, 0, False)
    stem = request_of(benchmark("unet3d_stem"), pass_name, "bfloat16")
    assert bool(planner.packed_plans(stem, device)) == (pass_name == "grad_input")


def test_fused_says_why_it_cannot_apply():
    turing, problem = dataclasses.replace(GEFORCE, name="T4", capability=75), benchmark("unet3d_encoder")
    for precision, device, reason in (("complex64", H100, "complex64"), ("float16", turing, "sm_80.*T4 is sm_75")):
        request = request_of(problem, "forward", precision)
        assert planner.choose(request, "auto", device).algorithm == "unfold"
        with pytest.raises(ValueError, match=reason):
            planner.choose(request, "fused", device)


@pytest.mark.parametrize("pass_name", PASSES)
def test_new_batch_and_volume_sizes_seldom_need_a_new_kernel(pass_name):
    def tiles(shapes):
        requests = (
            request_of(problem_of(shape, (32, 32, 3, 3, 3), padding=1), pass_name, "float16") for shape in shapes
        )
        plans = (planner.choose(request, "fused", H100) for request in requests)
        return {plan.tile or plan.line_tile for plan in plans}

    assert len(tiles((batch, 32, side, side + 1, side + 2) for batch in (1, 2, 5) for side in (3, 8, 11))) == 1
    assert len(tiles((batch, 32, *[side] * 3) for batch in (1, 2, 5) for side in (64, 128, 192))) == 1


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("workspace", [2**20, 2**28, 2**40])
def test_scratch_is_bounded_at_any_volume_size(pass_name, workspace):
    request = request_of(problem_of((1, 32, 2048, 2048, 2048), (32, 32, 3, 3, 3)), pass_name, "float16", workspace)
    assert fused_job(request).scratch_bytes <= min(workspace, 2**31)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_small_weight_gradient_takes_little_scratch_memory(precision):
    request = request_of(problem_of((2, 16, 20, 20), (16, 16, 3, 3), padding=1), "grad_weight", precision)
    assert fused_job(request).scratch_bytes < 2**20


@pytest.mark.parametrize("name", ["resnet_block1", "video_patches", "wavenet"])
def test_partial_sums_get_only_the_memory_that_is_written(name):
    job = fused_job(request_of(benchmark(name), "grad_weight", "bfloat16"))
    sums = [launch.values[0] for launch in tile_schedule.launches(job) if launch.kernel == "sum_partials"]
    assert job.filter_bytes == max(
        4 * partials["splits"] * partials["all_rows"] * partials["pitch"] for partials in sums
    )


def test_a_pass_is_cut_where_that_saves_much_memory_for_little_work():
    job = fused_job(request_of(benchmark("deeplab_block4"), "grad_weight", "bfloat16"))
    (roomy,) = tile_layout.jobs(job.product, job.tile, job.fold, job.workspace_bytes, H100)
    assert job.scratch_bytes < roomy.scratch_bytes / 2
    assert tile_costs.job_cost(job) < 1.1 * tile_costs.job_cost(roomy)


@pytest.mark.parametrize("pass_name", PASSES)
def test_saving_memory_ends_where_a_piece_cannot_shrink(pass_name):
    problem = problem_of((1, 2**18, 1, 256), (32, 2**18, 1, 3), padding=(0, 1))
    request = request_of(problem, pass_name, "float32", 2**40)
    for plan in planner.candidates(request, H100):
        assert not plan.tile or all(job.piece_count for job in planner.jobs_of(request, plan, H100))


def test_the_option_decides_and_the_profile_names_the_plan(device):
    from gpulayers.core import tracing

    x, weight = (gl.asarray(np.ones(shape, "f2")) for shape in ((1, 9, 5), (9, 9, 3)))
    for algorithm, expected in (("unfold", "unfold"), ("auto", "unfold"), ("fused", "implicit-gemm half")):
        token = tracing.recording.set(spans := [])
        with gl.options(algorithm=algorithm):
            gl.functional.conv(x, weight)
        tracing.recording.reset(token)
        assert spans[0].algorithm.startswith(expected)


@pytest.mark.parametrize(("blocks", "share"), [(132, 1 / 3), (198, 0.5), (396, 1), (397, 397 / 792)])
def test_busy_follows_the_rule_that_the_results_state(blocks, share):
    launch = types.SimpleNamespace(blocks=blocks, threads_per_block=128, registers=64, shared_bytes=70_000)  # 3 fit
    assert conv_counts.filled(launch, H100) == share
    assert conv_counts.RESULTS.read_text(encoding="utf-8").startswith(conv_counts._HEADER)


@pytest.mark.simulated
@pytest.mark.parametrize("pass_name", PASSES)
def test_the_counting_benchmark_passes_a_tuned_plan_and_notices_waste(device, pass_name):
    if (device.capability, device.multiprocessors) != (90, 132):
        pytest.skip("the targets are those of an H100")
    counts = conv_counts.count(BY_NAME["deeplab_block4"], "bfloat16", pass_name)
    assert counts.misses() == []
    wasteful = [
        dataclasses.replace(launch, instructions=3 * launch.instructions, local_bytes=8) for launch in counts.launches
    ]
    assert dataclasses.replace(counts, launches=wasteful).misses() == ["local memory", "instructions"]
