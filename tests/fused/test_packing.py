"""Convolutions that compute their pending operands as they pack them."""

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda import devices, planner
from gpulayers.cuda.planner import selection
from gpulayers.functional import convolution, fusion, normalization
from gpulayers.specs.activations import Function
from gpulayers.specs.pending import Pending, Term, unpacked
from tests.fused.support import narrowest_halo_plans, on_device, operands, problem_of, request_of
from tests.support.fusion import assert_same, in_plain_order, launches, random, results, shaken, unfused

pytestmark = pytest.mark.usefixtures("device")


def packed_wherever_possible():
    """The planner keeps these plans for large layers."""
    return selection.forced(lambda request, device: next(reversed(planner.packed_plans(request, device)), None))


def term_of(shape, dtype, sets, is_gradient):
    x, grad = (random(*shape, seed=seed).astype(dtypes.resolve(dtype)) for seed in range(2))
    sizes = sets, sets, shape[1:2], shape[1:2], (2, np.prod(sets))
    mean, variance, weight, bias, grad_means = (
        abs(random(*size, seed=seed)).astype(dtypes.accumulator(x.dtype)) for seed, size in enumerate(sizes)
    )
    term = Term(x, mean, variance, 1e-3, weight, bias, Function("leaky_relu", 0.25))
    return term._replace(grad=grad, grad_means=grad_means) if is_gradient else term


def assert_packs(make, groups=1):
    from gpulayers.cuda.ops.conv import packing

    expected, array = make().array(), packing.packed(value := make(), groups, False)
    assert_same([gl.to_numpy(unpacked(value))], [gl.to_numpy(expected)])
    assert np.count_nonzero(gl.to_numpy(array).view(value.dtype)) == np.count_nonzero(gl.to_numpy(expected))


@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "sets", "groups"),
    [
        ((2, 19, 3, 200), "bfloat16", (2, 19), 1),
        ((3, 36, 67), "bfloat16", (3, 3), 2),
        ((2, 9, 4, 4), "float32", (1, 9), 1),
        ((1, 6, 3), "float64", (1, 2), 3),
    ],
)
def test_packing_gives_the_values_and_fills_up_with_zeros(shape, dtype, sets, groups, is_gradient):
    assert_packs(lambda: fusion.described(term_of(shape, dtype, sets, is_gradient)), groups)


@pytest.mark.parametrize(("first", "copies"), [(8, 0), (5, 2)])
def test_the_parts_of_a_join_are_packed_in_place_if_they_are_whole_units(first, copies):
    def join():
        return fusion.joined([fusion.described(term_of((2, first, 8), "float32", (1, 1), False)), Pending.of(last)])

    from gpulayers.cuda.ops.conv import packing

    last = random(2, 3, 8)
    assert_packs(join)
    assert launches(packing.packed, join(), 1, False)["join"] == copies


def test_some_channels_of_a_gradient_are_packed_in_place():
    whole = random(3, 20, 8)
    assert_packs(lambda: fusion.of_gradient(whole[:, 5:15]))


@pytest.mark.simulated
def test_packing_has_offsets_past_two_to_the_31(cuda):
    import cudasim

    from gpulayers.cuda.ops.conv import packing

    with cudasim.profile(sample_blocks=4) as profile:
        x = cuda.empty((2, 16, 2**26 + 2**24), "float16")
        packing.packed(x, 1, False)
    assert profile.launches[-1].global_bytes_written == x.nbytes


def small_unet():
    def block(channels, stride=1):
        return gl.Sequential(gl.Conv2d(channels, 16, 3, stride, 1), gl.InstanceNorm2d(16, affine=True), gl.LeakyReLU())

    source = gl.Input()
    skip = block(16)(source)
    joined = gl.JoinTable(1)([skip, gl.ConvTranspose2d(16, 16, 2, 2)(block(16, 2)(skip))])
    return shaken(gl.Graph(source, gl.Conv2d(16, 3, 1)(block(32)(joined))))


def test_a_unet_packs_each_value_once_and_writes_none_in_between():
    model, x = small_unet(), random(2, 16, 4, 8)
    with gl.options(compute_dtype="float16"), packed_wherever_possible():
        with in_plain_order():
            assert_same(results(model, x), unfused(results, model, x))
        counts = launches(results, model, x)
        gl.testing.check_parity(model, x)
        assert launches(model.eval(), x)["normalize"] == 0
    assert not counts.keys() & {"normalize", "input_gradient", "activate", "join", "split", "bias_add", "pack_lines"}
    # Five inputs, of which the join's first half is packed already; five gradients; and the model's input again.
    assert counts["pack_term"] == 11


@pytest.mark.parametrize(
    "norm",
    [gl.BatchNorm2d, gl.InstanceNorm2d, lambda channels: gl.GroupNorm(4, channels)],
    ids=["batch", "own", "group"],
)
def test_statistics_come_from_the_convolutions_own_results(norm):
    """Far from zero, as rounded, with idle columns and several bricks. The last filter's results are all equal."""
    conv, x = gl.Conv2d(16, 20, 3, padding=1), random(2, 16, 29, 37)
    conv.bias, conv.weight[-1] = np.linspace(-99.9, 100.1, 20, dtype=np.float32), 0
    model = gl.Sequential(conv, norm(20))
    with gl.options(compute_dtype="float16"), packed_wherever_possible():
        with gl.watch(model, "0") as seen:
            outputs = []
            assert not launches(lambda: outputs.append(model(x)))["partial_moments"]
        expected = model[1](seen["0"])
    np.testing.assert_allclose(gl.to_numpy(outputs[0]), gl.to_numpy(expected), rtol=2e-3, atol=1e-3)
    assert isinstance(model[1], gl.GroupNorm) or not outputs[0][:, -1].any()


@pytest.mark.parametrize(("workspace", "is_cut"), [(2**28, False), (48_000, True)])
def test_moments_find_their_places_among_groups_rows_and_pieces(device, workspace, is_cut):
    problem = problem_of((3, 32, 19, 27), (80, 16, 3, 3), padding=1, groups=2)
    request = request_of(problem, "forward", "float16", workspace)
    plan = narrowest_halo_plans(request, device)[0]
    (job,) = planner.jobs_of(request, plan, device)
    assert (job.part_count > 1 and job.piece_count > 1) == is_cut
    x, weight, bias, _ = on_device(operands(problem, "float16"))
    with gl.options(workspace_bytes=workspace), selection.forced(lambda *_: plan):
        y = convolution.convolve(problem, Pending.of(x), weight, bias, measures=True)
    for groups in (None, 80, 5):
        found, expected = (normalization.measure(y.array(), groups, partials)[:2] for partials in (y.moments, None))
        np.testing.assert_allclose(*([gl.to_numpy(it) for it in pair] for pair in (found, expected)), 1e-5, 1e-6)


def test_tuning_tries_the_packed_plans_and_keeps_the_bits(monkeypatch):
    monkeypatch.setattr(selection, "gains_by_packing", lambda *_: True)
    monkeypatch.setattr(selection, "tuned", {})
    model, x = gl.Sequential(gl.ReLU(), gl.Conv2d(16, 16, 3, padding=1), gl.InstanceNorm2d(16)), random(1, 16, 5, 8)
    with gl.options(compute_dtype="float16", workspace_bytes=2**27):  # options for which no plan is remembered
        before = results(model, x.astype("float16"))
        found = gl.autotune(model, x.astype("float16"), candidates=1)
        assert [("packed" in each.winner, each.discarded) for each in found] == [(True, [])] * 3
        assert_same(results(model, x.astype("float16")), before)
    selection.forget_tuning()


def test_tuning_covers_every_pass_of_a_unet_and_keeps_the_bits(monkeypatch):
    """Tuning unfolds, so it meets the join whole. The step itself finds one half packed already."""
    monkeypatch.setattr(selection, "gains_by_packing", lambda it, _, device: bool(planner.packed_plans(it, device)))
    monkeypatch.setattr(selection, "tuned", {})
    model, x, asked, plans_for = small_unet(), random(2, 16, 4, 8), [], selection.plans_for
    with gl.options(compute_dtype="float16", workspace_bytes=2**27 + 1):  # options for which no plan is remembered
        before, found = results(model, x), gl.autotune(model, x, candidates=1)
        monkeypatch.setattr(selection, "plans_for", lambda it, *rest: asked.append(it) or plans_for(it, *rest))
        assert_same(results(model, x), before)
    selection.forget_tuning()
    assert any(request.seam for request in asked)
    assert {request.description for request in asked} == {each.description for each in found if not each.discarded}


@pytest.mark.simulated
def test_evaluation_takes_line_kernels_where_a_pack_would_do_no_other_work(cuda):
    import cudasim

    layers = (layer for _ in range(2) for layer in (gl.Conv3d(32, 32, 3, padding=1), gl.BatchNorm3d(32), gl.ReLU()))
    with cudasim.profile(sample_blocks=1):
        counts = launches(gl.Sequential(*layers).to(dtype="float16").eval(), cuda.empty((2, 32, 32, 32, 32), "float16"))
    assert (counts["line_correlate"], counts["pack_term"], counts["normalize"]) == (2, 0, 0)


@pytest.mark.simulated
@pytest.mark.parametrize(("training", "workspace", "packs"), [(False, 2**22, 1), (False, 2**21, 0), (True, 2**21, 1)])
def test_evaluation_packs_only_within_the_workspace(cuda, training, workspace, packs):
    import cudasim

    model = gl.Sequential(gl.InstanceNorm3d(32), gl.ReLU(), gl.Conv3d(32, 32, 3, padding=1)).to(dtype="float16")
    with gl.options(workspace_bytes=workspace), cudasim.profile(sample_blocks=1):
        x = cuda.empty((2, 32, 32, 32, 32), "float16")
        assert launches(model.train(training), x)["pack_term"] == packs


def test_a_pass_that_cannot_read_packed_arrays_gets_plain_ones():
    model, x = shaken(gl.Sequential(gl.InstanceNorm2d(16), gl.Conv2d(16, 16, 3, 1, 1))), random(2, 16, 4, 8)

    def only_forward(request, device):
        return planner.packed_plans(request, device)[-1] if request.pass_name == "forward" else None

    with gl.options(compute_dtype="float16"), selection.forced(only_forward):
        assert_same(results(model, x), unfused(results, model, x))


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "groups", "algorithm", "expected"),
    [
        ((2, 32, 64, 64, 64), (32, 32, 3, 3, 3), 1, "auto", True),
        ((2, 32, 64, 64, 64), (32, 32, 3, 3, 3), 1, "unfold", False),
        ((2, 1, 64, 64, 64), (32, 1, 3, 3, 3), 1, "auto", False),
        ((2, 32, 64, 64, 64), (32, 1, 3, 3, 3), 32, "auto", False),
        ((1, 32, 4, 4, 4), (32, 32, 3, 3, 3), 1, "fused", False),
    ],
)
def test_which_layers_are_packed(input_shape, weight_shape, groups, algorithm, expected):
    request = request_of(problem_of(input_shape, weight_shape, padding=1, groups=groups), "forward", "float16")
    assert selection.gains_by_packing(request, algorithm, devices.H100) == expected
