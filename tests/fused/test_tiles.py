"""Every plain specialisation of the tile engine: its ragged edges, and what it needs of each architecture."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda import planner
from gpulayers.cuda.devices import H100
from gpulayers.cuda.planner import Plan, selection, tile_shapes
from gpulayers.cuda.planner.tile_shapes import Math
from tests.convolution.geometries import assert_matches_reference, geometries
from tests.fused import support
from tests.support.reference import TOLERANCES, assert_close

ARITHMETIC = [
    ("bfloat16", Math.HALF),
    ("tf32", Math.TF32),
    ("float32", Math.SPLIT),
    ("float32", Math.DOUBLE),
    ("float32", Math.SINGLE),
    ("float64", Math.DOUBLE),
]
QUICK_ARITHMETIC = (Math.HALF, Math.SPLIT, Math.SINGLE)


def every_tile():
    """Each shape once. A plain run tests the last shape, and wgmma's first, of each kind in two precisions."""
    for precision, math in ARITHMETIC:
        itemsize = dtypes.resolve(support.dtype_of(precision)).itemsize
        for reduces in (False, True):
            offered = tile_shapes.tiles(reduces, math, itemsize, H100)
            tiles = list({(tile.shape, tile.warpgroups): tile for tile in reversed(offered)}.values())[::-1]
            quick = [tile for tile in tiles if not tile.warpgroups][-1:] + [t for t in tiles if t.warpgroups][:1]
            for tile in tiles:
                is_quick = tile in quick and math in QUICK_ARITHMETIC
                name = f"{precision} {Plan('reduces' if reduces else 'correlates', tile).name}"
                yield pytest.param(precision, tile, id=name, marks=() if is_quick else pytest.mark.sweep)


def skip_unless_it_fits(tile, device):
    if tile.shared_bytes > device.shared_bytes or (tile.warpgroups and not device.compiles_wgmma):
        pytest.skip("this device is offered other tiles")


def assert_keeps_nan_in_its_place(problem, pass_name, precision, plan):
    arrays = support.operands(problem, precision)
    arrays[3 if pass_name == "grad_input" else 0][1, -1, -1, -1] = np.nan
    expected = support.run_pass(problem, pass_name, support.in_double(arrays))
    with gl.options(allow_tf32=precision == "tf32"):
        results = support.run_pass(problem, pass_name, support.on_device(arrays), plan)
    assert 0 < np.isnan(expected[0]).mean() < 0.2
    for actual, wanted in zip(results, expected, strict=True):
        lost = np.isnan(wanted)
        np.testing.assert_array_equal(np.isnan(actual.astype(np.float64)), lost)
        assert_close(actual[~lost], wanted[~lost], support.TOLERANCES.get(precision, TOLERANCES[actual.dtype.name]))


@pytest.mark.parametrize(("precision", "tile"), list(every_tile()))
def test_ragged_tiles_are_right_and_keep_nan_in_its_place(device, precision, tile):
    """More rows and positions than a tile has; lines that are whole chunks, and odd."""
    skip_unless_it_fits(tile, device)
    rows, channels = tile.shape.rows + 3, tile.unit + 1
    for width in [8, 13] if tile.reduces else [32, 29]:
        problem = support.problem_of((2, channels, 5, width), (rows, channels, 2, 3), padding=((1, 0), (1, 1)))
        pass_name = "grad_weight" if tile.reduces else "forward"
        assert_keeps_nan_in_its_place(problem, pass_name, precision, Plan("implicit-gemm", tile))


@pytest.mark.parametrize("pass_name", ["forward", "grad_weight"])
@pytest.mark.parametrize(("precision", "unit"), [("bfloat16", 16), ("float32", 8), ("tf32", 8)])
@pytest.mark.parametrize("lines", [8, 7])
def test_patches_one_unit_wide_are_read_as_they_lie(device, pass_name, precision, unit, lines):
    """Unless they must be rounded. The windows leave a rim, and the gradient's rows are whole chunks or not."""
    problem = support.problem_of((2, 3, 5, 3 * lines + 1, 3 * unit), (9, 3, 2, 3, unit), (2, 3, unit))
    request = support.request_of(problem, pass_name, precision)
    plan = next(plan for plan in support.usual_tile_plans(request, device) if plan.fold == 1)
    (job,) = planner.jobs_of(request, plan, device)
    assert job.packs == (precision == "tf32")
    with gl.options(allow_tf32=precision == "tf32"):
        results = support.run_pass(
            problem, pass_name, support.on_device(host := support.operands(problem, precision)), plan
        )
    for actual, wanted in zip(results, support.run_pass(problem, pass_name, support.in_double(host)), strict=True):
        assert_close(actual, wanted, support.TOLERANCES.get(precision, TOLERANCES[actual.dtype.name]))


@pytest.mark.sweep
@pytest.mark.parametrize(("precision", "tile"), list(every_tile()))
@settings(max_examples=4)
@given(st.data())
def test_every_tile_on_random_geometries(device, precision, tile, data):
    skip_unless_it_fits(tile, device)
    geometry, passes = data.draw(geometries()), ["grad_weight"] if tile.reduces else ["forward", "grad_input"]

    def choose(request, _):
        return Plan("implicit-gemm", tile) if request.pass_name in passes else Plan("unfold")

    with gl.options(allow_tf32=precision == "tf32"), selection.forced(choose):
        assert_matches_reference(geometry, precision)


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 163), (86, 99), (89, 99), (90, 227), (120, 99)])
def test_tiles_fit_each_architecture(capability, kilobytes):
    device = dataclasses.replace(H100, capability=capability, shared_bytes=kilobytes * 1024, compiles_wgmma=False)
    for precision, math in ARITHMETIC:
        itemsize = dtypes.resolve(support.dtype_of(precision)).itemsize
        for reduces in (False, True):
            plain = tile_shapes.tiles(reduces, math, itemsize, device)
            tiles = plain + tile_shapes.halo_tiles(reduces, math, itemsize, device, tile_shapes.Run(3))
            assert all(tile.resident * (tile.shared_bytes + 1024) <= (kilobytes + 1) * 1024 for tile in tiles)
            assert set(tile_shapes.USUAL_SHAPES[math.is_strict]) <= {tile.shape for tile in plain}
