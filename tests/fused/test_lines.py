"""The line kernels: ragged bricks, any geometry, stray infinities, long sums and the moments of the output."""

import dataclasses
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulayers as gl
from gpulayers.cuda import planner
from gpulayers.cuda.devices import H100
from gpulayers.cuda.planner import PASSES, line_schedule, selection
from tests.convolution.geometries import Geometry, assert_matches_reference, geometries
from tests.fused import support
from tests.fused.test_geometry import SPECIAL
from tests.fused.test_long_sums import assert_loses_little
from tests.support.reference import TOLERANCES, assert_close

# The input's and the weight's shape, stride, padding, dilation and groups.
LAYERS = {
    "aligned": ((2, 19, 5, 7, 48), (37, 19, 3, 3, 3), 1, 1, 1, 1),
    "odd lines": ((2, 5, 9, 37), (11, 5, 3, 3), 1, 1, 1, 1),
    "strided": ((2, 6, 5, 9, 72), (12, 3, 3, 3, 3), 2, 1, 1, 2),
    "stem": ((2, 3, 13, 44), (20, 3, 7, 7), 2, 3, 1, 1),
    "dilated": ((2, 7, 6, 11, 28), (9, 7, 2, 3, 3), 1, (2, 4, 4), 4, 1),
    "far taps": ((2, 18, 300), (10, 18, 2), 1, 0, 66, 1),
    "pointwise with a stride": ((2, 20, 7, 32), (3, 20, 1, 1), 2, 0, 1, 1),
}


@pytest.fixture
def device(device, monkeypatch):
    """With one multiprocessor, a block takes several bricks of even a small problem."""
    small = dataclasses.replace(device, multiprocessors=1, shared_bytes=99 * 1024)
    monkeypatch.setattr("gpulayers.cuda.ops.conv.choosing.devices", types.SimpleNamespace(current=lambda: small))
    return small


def plan_for(problem, pass_name, device, precision="float16", **options):
    return planner.line_plans(support.request_of(problem, pass_name, precision, **options), device)[0]


def assert_right_beside(value, problem, pass_name, precision, plan):
    """With that value at both ends of the source, where it meets idle positions and the zeros that fill a step."""
    arrays = support.operands(problem, precision)
    source = arrays[3 if pass_name == "grad_input" else 0]
    source[-1, -1, ..., -1].flat[-1] = source.flat[0] = value
    with np.errstate(invalid="ignore"):
        expected = support.run_pass(problem, pass_name, support.in_double(arrays))
    assert 0 < np.isfinite(expected[0]).mean() < 1
    for actual, wanted in zip(
        support.run_pass(problem, pass_name, support.on_device(arrays), plan), expected, strict=True
    ):
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[~finite].astype(np.float64), wanted[~finite])
        assert_close(actual[finite], wanted[finite], TOLERANCES[actual.dtype.name])


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_results_are_right_and_keep_infinities_in_their_place(device, name, pass_name):
    problem = support.problem_of(*LAYERS[name])
    for value in (np.inf, np.nan):
        assert_right_beside(value, problem, pass_name, "float16", plan_for(problem, pass_name, device))


@pytest.mark.sweep
@pytest.mark.parametrize("pass_name", ["forward", "grad_weight"])
def test_every_tile_of_a_layer(device, pass_name):
    problem = support.problem_of(*LAYERS["aligned"])
    for tile in planner.line_shapes.Geometry(problem, pass_name).tiles():
        assert_right_beside(np.inf, problem, pass_name, "bfloat16", planner.Plan("implicit-gemm", line_tile=tile))


def on_lines(request, device):
    return next(iter(planner.line_plans(request, device)), planner.Plan("unfold"))


@pytest.mark.sweep
@settings(max_examples=15)
@given(st.tuples(st.integers(1, 4), st.integers(1, 2)), st.data())
def test_random_geometries_match_a_plain_loop(device, line, data):
    outer = data.draw(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), max_size=2))
    geometry = data.draw(geometries([tuple(zip(*outer, line, strict=True))], most_channels=12))
    wider = (*geometry.input_shape[:-1], geometry.input_shape[-1] + data.draw(st.integers(0, 40)))
    with selection.forced(on_lines):
        assert_matches_reference(Geometry(wider, geometry.weight_shape, geometry.settings), "float16")


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPECIAL)
def test_special_geometries(device, name):
    with selection.forced(on_lines):
        assert_matches_reference(SPECIAL[name], "float16")


def test_a_long_weight_gradient_is_summed_in_short_chains(device):
    problem = support.problem_of((3, 5, 110_000), (9, 5, 3), padding=1)
    assert_loses_little(problem, "grad_weight", "float16", plan_for(problem, "grad_weight", device))


def test_sums_longer_than_a_chain_are_left_to_other_kernels():
    def plans(channels):
        problem = support.problem_of((1, channels, 8, 8, 64), (1, channels, 4, 4, 4))
        return planner.line_plans(support.request_of(problem, "forward", "float16"), H100)

    assert plans(64)
    assert not plans(65)


@pytest.mark.parametrize(("stride", "is_offered"), [((2, 2, 1), True), ((2, 3, 1), False)])
def test_an_input_gradient_has_at_most_four_phases(stride, is_offered):
    problem = support.problem_of((1, 4, 12, 12, 64), (8, 4, 3, 3, 3), stride, 1)
    assert bool(planner.line_plans(support.request_of(problem, "grad_input", "float16"), H100)) == is_offered


def test_a_weight_gradient_may_have_more_taps_than_a_warp_has_lines(device):
    problem = support.problem_of((1, 2, 8, 9, 24), (5, 2, 6, 7, 3), padding=1)
    support.assert_right(problem, "grad_weight", "float16", plan_for(problem, "grad_weight", device))


@pytest.mark.parametrize("pass_name", ["forward", "grad_weight"])
@pytest.mark.parametrize(("channels", "width", "takes_lines"), [(4, 155, True), (32, 155, False), (32, 160, True)])
def test_only_very_narrow_layers_wait_for_odd_lines(pass_name, channels, width, takes_lines):
    problem = support.problem_of((1, channels, 240, 240, width), (32, channels, 3, 3, 3), padding=1)
    assert (
        bool(planner.choose(support.request_of(problem, pass_name, "float16"), "auto", H100).line_tile) == takes_lines
    )


@pytest.mark.parametrize("name", ["aligned", "odd lines", "strided"])
def test_the_output_comes_with_its_moments(cuda, device, name):
    from gpulayers.cuda.ops.conv import passes

    problem = support.problem_of(*LAYERS[name])
    request = dataclasses.replace(support.request_of(problem, "forward", "float16"), measures=True)
    steps = passes.prepared(request, planner.line_plans(request, device)[0], device, problem.output_shape)
    moments = cuda.full(steps.moments_shape, np.nan, "float32")
    y = steps.run(*support.on_device(support.operands(problem, "float16")[:3]), moments).get().astype(float)
    rows, (counts, means, squares) = y.reshape(*y.shape[:2], -1), moments.get().astype(float).swapaxes(1, 2)
    assert (counts.sum(2) == rows.shape[2]).all()
    np.testing.assert_allclose((counts * means).sum(2), rows.sum(2), atol=1e-2)
    np.testing.assert_allclose((squares + counts * means**2).sum(2), (rows**2).sum(2), rtol=1e-5)


@pytest.mark.parametrize("workspace", [2**28, 200_000, 100_000])
def test_partial_sums_stay_within_the_workspace(workspace):
    problem = support.problem_of((2, 21, 64, 64, 64), (21, 21, 3, 3, 3))
    request = support.request_of(problem, "grad_weight", "float16", workspace)
    layout = planner.layout_of(request, planner.line_plans(request, H100)[0], H100)
    assert 0 < layout.sharers * layout.split_bytes <= workspace
    assert not planner.line_plans(dataclasses.replace(request, workspace_bytes=layout.split_bytes - 1), H100)


@settings(max_examples=40)
@given(geometries(most_channels=40), st.integers(1, 300), st.sampled_from([99, 163, 227]), st.sampled_from(PASSES))
def test_layouts_fit_shared_memory_and_have_a_probe(cuda, geometry, more, kilobytes, pass_name):
    from gpulayers.cuda.ops.conv import probes

    device = dataclasses.replace(H100, shared_bytes=kilobytes * 1024)
    shape = (*geometry.input_shape[:2], *(size + more for size in geometry.input_shape[2:]))
    request = support.request_of(
        support.problem_of(shape, geometry.weight_shape, **geometry.settings), pass_name, "float16"
    )
    for plan in planner.line_plans(request, device):
        layout = planner.layout_of(request, plan, device)
        zeros_at = (
            2 * layout.buffer_bytes if layout.tile.reduces else line_schedule.correlation(layout).values[0]["zeros_at"]
        )
        assert zeros_at + 2 * layout.tile.span <= line_schedule.shared_bytes(layout, device) <= device.shared_bytes
        assert list(probes.of(request, plan, device))


@pytest.mark.simulated
def test_a_narrow_layer_takes_one_launch_for_each_result_and_no_pack(device):
    import cudasim

    problem = support.problem_of(*LAYERS["aligned"])
    arrays = support.on_device(support.operands(problem, "float16"))
    with selection.forced(on_lines), gl.options(check_kernels=False), cudasim.profile() as counts:
        for pass_name in PASSES:
            support.run_pass(problem, pass_name, arrays)
    assert [launch.name for launch in counts.launches] == [*["line_correlate"] * 2, "line_grad_weight", "sum_partials"]
    assert not any(launch.local_bytes for launch in counts.launches)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("name", LAYERS)
def test_the_first_use_check_passes_sound_kernels(device, name, pass_name):
    from gpulayers.cuda.ops.conv import checking

    problem = support.problem_of(*LAYERS[name])
    request = support.request_of(problem, pass_name, "float16")
    assert checking._fault(request, plan_for(problem, pass_name, device), device) is None
