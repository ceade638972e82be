"""The halo kernels: every specialisation on ragged bricks, any geometry, and operands that arrive packed."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda import planner
from gpulayers.cuda.devices import H100
from gpulayers.cuda.planner import PASSES, Plan, brick_choice, selection, tile_shapes
from gpulayers.cuda.planner.tile_products import Axis
from gpulayers.cuda.planner.tile_shapes import SLIDING, Math, Run
from gpulayers.functional import convolution
from tests.convolution.geometries import assert_matches_reference, geometries
from tests.fused import support
from tests.fused.test_geometry import SPECIAL, WINDOWS
from tests.fused.test_tiles import ARITHMETIC, assert_keeps_nan_in_its_place, skip_unless_it_fits
from tests.support.reference import assert_close

INTERLEAVING = Run(3, phases=2, first_phase=1)
KINDS = [
    (False, Run(3), {}),
    (False, INTERLEAVING, {}),
    (False, SLIDING, {}),
    (True, SLIDING, {}),
    (True, SLIDING, {"in_place": True}),
    (True, Run(), {}),
    (True, Run(), {"in_place": True}),
]


@pytest.fixture
def device(device, monkeypatch):
    """With one multiprocessor, a block takes several bricks of even a small problem."""
    small = dataclasses.replace(device, multiprocessors=1)
    monkeypatch.setattr("gpulayers.cuda.devices.current", lambda: small)
    return small


def every_halo_tile():
    """Each shape in some way in bfloat16, and the last in every way and arithmetic. A plain run tests a few."""
    for (precision, kind), (reduces, run, way) in itertools.product(ARITHMETIC, KINDS):
        offered = tile_shapes.halo_tiles(reduces, kind, dtypes.resolve(support.dtype_of(precision)).itemsize, H100, run)
        last = {tile.warpgroups: tile for tile in offered}.values()
        for tile in offered if kind == Math.HALF and (way or not reduces) else last:
            is_quick = tile in last and (kind == Math.HALF or (kind == Math.SPLIT and (way or run == Run(3))))
            tile = dataclasses.replace(tile, **way)
            name = f"{precision} {Plan('reduces' if reduces else 'correlates', tile).name}"
            yield pytest.param(precision, tile, id=name, marks=() if is_quick else pytest.mark.sweep)


@pytest.mark.parametrize(("precision", "tile"), list(every_halo_tile()))
def test_ragged_bricks_are_right_and_keep_nan_in_its_place(device, precision, tile):
    """More rows and positions than a tile has, three units, and lines that are whole chunks or odd."""
    skip_unless_it_fits(tile, device)
    pass_name = "grad_weight" if tile.reduces else "grad_input" if tile.run.phases > 1 else "forward"
    sides = (tile.shape.rows + 3, 2 * tile.unit + 1)[:: -1 if pass_name == "grad_input" else 1]
    for width in [24] if tile.in_place else [24, 19]:
        lines = (500 if tile.run.slides else 300 if tile.reduces else tile.shape.columns) // (2 * width) + 3
        shape = (2, sides[1], lines, width * tile.run.phases)
        problem = support.problem_of(
            shape, (*sides, 3 if tile.run.slides else 2, 3), (1, tile.run.phases), ((1, 0), (1, 1))
        )
        assert_keeps_nan_in_its_place(problem, pass_name, precision, Plan("implicit-gemm", tile))


def compare(precision, geometry, workspace=2**28, index=0):
    with gl.options(workspace_bytes=workspace, allow_tf32=precision == "tf32"), support.on_halo_tiles(index):
        assert_matches_reference(geometry, precision)


FEW_WINDOWS = [((3, 3, 3), (1, 1, 1)), ((3, 3, 3), (2, 2, 2)), ((2, 3), (3, 1)), ((3,), (1,))]
WORKSPACES = st.sampled_from([2**28, 2**28, 40_000])


@pytest.mark.parametrize("precision", ["float16", pytest.param("float64", marks=pytest.mark.sweep)])
@settings(max_examples=12)
@given(geometries(FEW_WINDOWS, most_channels=12), WORKSPACES, st.integers(0, 2))
def test_random_geometries_match_a_plain_loop(device, precision, geometry, workspace, index):
    compare(precision, geometry, workspace, index)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float16", "tf32", "float32"])
@settings(max_examples=15)
@given(WINDOWS.flatmap(lambda window: geometries([window], most_channels=20)), WORKSPACES, st.integers(0, 4))
def test_any_kernel_and_stride_match_a_plain_loop(device, precision, geometry, workspace, index):
    compare(precision, geometry, workspace, index)


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("index", range(2))
def test_special_geometries(device, name, index):
    compare("float16", SPECIAL[name], index=index)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize(("kernel", "outer"), [((8, 3, 3), (8, 1)), ((2, 22, 3), (2, 22))])
def test_taps_that_do_not_fit_have_halos_of_their_own(device, pass_name, kernel, outer):
    problem = support.problem_of((1, 3, kernel[0] + 1, kernel[1] + 2, 10), (3, 3, *kernel), padding=1)
    request = support.request_of(problem, pass_name, "float16")
    plan = support.narrowest_halo_plans(request, device)[0]
    (job,) = planner.jobs_of(request, plan, device)
    assert job.brick(job.phases[0]).outer == outer
    support.assert_right(problem, pass_name, "float16", plan)


def test_gaps_between_short_lines_keep_their_slots_in_different_banks(device):
    problem = support.problem_of((2, 16, 2, 14, 14), (16, 16, 3, 3, 3), padding=1)
    request = support.request_of(problem, "grad_weight", "float16")
    plans = (plan for plan in planner.halo_plans(request, device) if not plan.tile.run.slides)
    (job,) = planner.jobs_of(request, plan := next(plans), device)
    line = job.brick(job.phases[0]).sides[3]
    assert (line.length, line.slots) == (14, 22)
    support.assert_right(problem, "grad_weight", "float16", plan)


@pytest.mark.parametrize("workspace", [2**28, 60_000])
@pytest.mark.parametrize(("kernel", "padding"), [((3, 3, 3), 1), ((2, 4, 3), (0, 1, 1)), ((3, 1, 3), (2, 0, 1))])
def test_one_launch_takes_all_phases(device, kernel, padding, workspace):
    """The sizes are odd, so that the phases differ in their positions too."""
    problem = support.problem_of((2, 5, 9, 13, 19), (20, 5, *kernel), 2, padding)
    request = support.request_of(problem, "grad_input", "float16", workspace)
    for plan in support.narrowest_halo_plans(request, device):
        (job,) = planner.jobs_of(request, plan, device)
        assert len(job.phases) > len(job.launched) == 1
        with gl.options(workspace_bytes=workspace):
            support.assert_right(problem, "grad_input", "float16", plan)


def test_the_last_piece_may_have_no_position_of_some_phases(device):
    problem, workspace = support.problem_of((1, 5, 7, 23, 40), (20, 5, 3, 3, 3), (3, 1, 1), 1), 24_000
    request = support.request_of(problem, "grad_input", "float16", workspace)
    (job,) = planner.jobs_of(request, plan := support.narrowest_halo_plans(request, device)[0], device)
    assert max(box.first[1] for box in job.boxes()) >= min(phase[0].positions for phase in job.phases)
    with gl.options(workspace_bytes=workspace):
        support.assert_right(problem, "grad_input", "float16", plan)


@pytest.mark.parametrize("pass_name", PASSES)
@pytest.mark.parametrize("width", [16, 13])
def test_a_pass_in_pieces_stays_within_the_workspace(device, pass_name, width):
    problem, workspace = support.problem_of((2, 20, 9, 10, width), (36, 10, 3, 3, 3), padding=1, groups=2), 40_000
    request = support.request_of(problem, pass_name, "float16", workspace)
    plan = support.narrowest_halo_plans(request, device)[0]
    (job,) = planner.jobs_of(request, plan, device)
    assert (job.piece_count > 1, job.part_count > 1, job.scratch_bytes <= workspace) == (True,) * 3
    with gl.options(workspace_bytes=workspace):
        for way in support.narrowest_halo_plans(request, device):
            support.assert_right(problem, pass_name, "float16", way)


def packed(array, groups):
    """(units, N, D, H, W, channels of a unit), each group's channels filled up with zeros."""
    unit, grouped = 32 // array.itemsize, array.reshape(len(array), groups, -1, math.prod(array.shape[2:]))
    filled = np.pad(grouped, [(0, 0), (0, 0), (0, -grouped.shape[2] % unit), (0, 0)])
    units = filled.reshape(len(array), -1, unit, grouped.shape[3]).transpose(1, 0, 3, 2)
    return gl.asarray(np.ascontiguousarray(units).view(np.uint8).ravel())


@pytest.mark.parametrize("workspace", [2**28, 120_000])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "groups"), [(3, 1, 1, 2), (3, 2, 1, 1), (2, 2, 0, 1), (1, 2, 0, 2)]
)
def test_operands_may_arrive_packed(device, kernel, stride, padding, groups, workspace):
    from gpulayers.cuda.ops.conv import passes

    problem = support.problem_of((2, 18, 4, 6, 7), (20, 18 // groups, *[kernel] * 3), stride, padding, 1, groups)
    host = support.operands(problem, "float16")
    x, (weight, bias), gradient = packed(host[0], groups), support.on_device(host[1:3]), packed(host[3], groups)
    operands = {
        "forward": (x, weight, bias),
        "grad_input": (gradient, weight, None),
        "grad_weight": (x, gradient, True),
    }
    for pass_name in PASSES:
        request = support.request_of(problem, pass_name, "float16", workspace)
        plan = min(planner.halo_plans(request, device, arrives_packed=True), key=lambda plan: plan.tile.shape)
        results = passes.prepared(request, plan, device, passes.result_shape(problem, pass_name)).run(
            *operands[pass_name]
        )
        expected = support.run_pass(problem, pass_name, support.in_double(host))
        for actual, wanted in zip(results if pass_name == "grad_weight" else [results], expected, strict=True):
            assert_close(actual, wanted, 2e-3)


@pytest.fixture
def halos_everywhere(device, monkeypatch):
    """The planner takes the narrowest halo tile, and packs whole arrays where it is asked to."""

    def choose(request, *_):
        plans = planner.halo_plans(request, device, request.arrives_packed)
        return min(plans, key=lambda plan: (plan.tile.shape, plan.tile.run.slides))

    monkeypatch.setattr(planner, "choose", choose)
    monkeypatch.setattr(selection, "gains_by_packing", lambda *_: True)
    with selection.forced(choose), gl.options(check_kernels=False):
        yield


@pytest.mark.parametrize(("workspace", "packs"), [(2**28, 2), (100_000, 0)])
def test_both_gradients_share_one_packed_copy_if_there_is_room(halos_everywhere, monkeypatch, workspace, packs):
    from gpulayers.cuda import launch

    problem = support.problem_of((2, 18, 29, 19), (20, 18, 2, 3), padding=1)
    host, launched, enqueue = support.operands(problem, "float16"), [], launch.enqueue
    monkeypatch.setattr(
        launch, "enqueue", lambda kernel, *a, **k: launched.append(kernel.name) or enqueue(kernel, *a, **k)
    )
    with gl.options(workspace_bytes=workspace):
        found, expected = (
            convolution.gradients(problem, gradient, weight=weight, x=x, with_bias=True)
            for x, weight, _, gradient in (support.on_device(host), support.in_double(host))
        )
    assert (launched.count("pack_term"), "pack_positions" in launched) == (packs, not packs)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(gl.to_numpy(actual), wanted, 2e-3)


@pytest.mark.parametrize(("width", "with_weight"), [(24, False), (19, False), (19, True)])
def test_the_bias_gradient_is_summed_before_rounding_to_tf32(halos_everywhere, width, with_weight):
    """The gradient is read in place, packed piece by piece, and packed once for both passes."""
    problem = support.problem_of((2, 9, 5, width), (19, 9, 2, 3), padding=(0, 1))
    x, weight, _, gradient = support.operands(problem, "tf32")
    gradient[:] = (np.arange(1, 20) * (1 + 2.0**-13)).reshape(-1, 1, 1)
    with gl.options(allow_tf32=True):
        given = {"x": gl.asarray(x), "weight": gl.asarray(weight) if with_weight else None}
        db = convolution.gradients(problem, gl.asarray(gradient), **given, with_bias=True)[2]
    np.testing.assert_allclose(gl.to_numpy(db), gradient.sum((0, 2, 3), dtype=np.float64), rtol=1e-5)


@settings(max_examples=60)
@given(
    st.tuples(*[st.tuples(st.integers(1, 70), st.integers(1, 3), st.integers(1, 2), st.integers(1, 5))] * 3),
    st.integers(1, 9),
    st.sampled_from(tile_shapes.halo_tiles(False, Math.HALF, 2, H100, Run())),
)
def test_columns_cover_a_brick_once_and_taps_find_their_slots(sizes, batch, tile):
    axes = tuple(Axis(999, count, taps, stride, far, 0, (taps - 1) * far) for count, taps, stride, far in sizes)
    brick = brick_choice.best(tile, axes, batch, 32, H100)
    groups = (start + group * brick.group_step for start in brick.strips for group in range(8))
    columns = [first + column for first in groups for column in range(8)]
    wanted = set(map(brick.slot, itertools.product(*map(range, brick.shape))))
    assert sorted(slot for slot in columns if slot in wanted) == sorted(wanted)
    assert (max(columns) + max(brick.tap_offsets(range(axis.taps) for axis in axes))) * 16 < brick.plane_bytes
    for axis, side in zip(axes, brick.sides[1:], strict=True):
        for at, (tap, offset) in itertools.product(range(side.length), enumerate(side.offsets)):
            run, slot = divmod(at + offset, side.width)
            assert slot * side.step + run * axis.dilation == at * side.spacing * axis.stride + tap * axis.dilation
            assert at + offset < side.slots


@pytest.mark.simulated
def test_a_halo_is_read_once_for_all_taps(device):
    import cudasim

    problem = support.problem_of((1, 32, 16, 16, 32), (32, 32, 3, 3, 3), padding=1)
    arrays = support.on_device(support.operands(problem, "float16"))
    for pass_name in PASSES:
        with selection.forced(lambda *given: planner.halo_plans(*given)[0]), cudasim.profile(99) as counts:
            support.run_pass(problem, pass_name, arrays)
        read = sum(launch.global_bytes_read for launch in counts.launches if launch.name.startswith("halo_"))
        assert arrays[0].nbytes < read < 4 * arrays[0].nbytes
