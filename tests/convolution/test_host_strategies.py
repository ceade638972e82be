"""The NumPy convolution: each strategy, each way of cutting it up, and its scratch memory."""

import contextlib
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulayers as gl
from gpulayers.core import tracing
from gpulayers.cpu import columns, conv, threads
from gpulayers.cpu.conv import by_tap
from gpulayers.cpu.conv import pieces as conv_blocks
from gpulayers.cpu.conv import products as conv_products
from gpulayers.cpu.conv import strategies as conv_strategies
from gpulayers.functional.convolution import convolve, describe, gradients
from tests.convolution.geometries import SPECIALISATIONS, Geometry, assert_matches_reference, geometries
from tests.support.reference import assert_close, conv_with_gradients, random_array

# Nothing is compiled here, so the list can be longer: runs of taps, phases of a stride, and patches.
KERNELS = [
    *SPECIALISATIONS,
    ((3, 3, 3), (2, 2, 2)),
    ((3, 2, 5), (1, 1, 2)),
    ((3, 1, 3), (1, 1, 1)),
    ((9, 2), (1, 1)),
    ((2, 8), (2, 8)),
    ((11,), (1,)),
    ((13,), (3,)),
]
STACKINGS = [(), (0,), (0, 1), (1, 2), (2,), (0, 1, 2)]


@pytest.fixture(autouse=True)
def _unfolding_as_large_layers_do(monkeypatch):
    monkeypatch.setattr(columns, "_MOST_GATHERED", 0)


def layer(input_shape, filters, kernel, stride=1, padding=1, dilation=1, groups=1):
    rank = len(kernel)
    window = {"stride": (stride,) * rank, "padding": ((padding, padding),) * rank, "dilation": (dilation,) * rank}
    return Geometry(input_shape, (filters, input_shape[1] // groups, *kernel), {**window, "groups": groups})


def operands(geometry, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = geometry.input_shape, geometry.weight_shape, geometry.weight_shape[:1], geometry.output_shape
    return [random_array(rng, shape, dtype) for shape in shapes]


def problem_of(geometry):
    return describe(geometry.input_shape, geometry.weight_shape, **geometry.settings)


def as_a_layer(geometry, x, weight, bias, grad_output):
    """(y, dx, dw, db), with all gradients from one call."""
    problem = problem_of(geometry)
    return convolve(problem, x, weight, bias), *gradients(problem, grad_output, weight=weight, x=x, with_bias=True)


def assert_layer_matches_reference(geometry, dtype):
    arrays = operands(geometry, dtype)
    expected = conv_with_gradients(*arrays, **geometry.settings)
    for pair in zip(as_a_layer(geometry, *arrays), expected, strict=True):
        assert_close(*pair)


@contextlib.contextmanager
def stacked(axes):
    """Puts those of these axes that can go there on the output's side, whatever that costs."""

    def choose(problem, **_):
        window = problem.window
        return conv_strategies.stacking(window, tuple(axis for axis in axes if conv_strategies.can_stack(window, axis)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv, "choose", choose)
        patch.setattr(conv, "_layout", conv._layout.__wrapped__)
        yield


@contextlib.contextmanager
def tap_by_tap():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(by_tap, "_is_faster", lambda _: True)
        yield


def spans_of(geometry, dtype="float32"):
    token = tracing.recording.set(spans := [])
    try:
        as_a_layer(geometry, *operands(geometry, dtype))
    finally:
        tracing.recording.reset(token)
    return spans


@pytest.mark.parametrize("axes", STACKINGS, ids=str)
@settings(max_examples=30)
@given(
    geometries(KERNELS, most_channels=3),
    st.sampled_from(["float64", "float32", "float16", "bfloat16", "complex128"]),
    st.sampled_from([2**28, 40_000, 6000]),
)
def test_every_strategy_matches_a_plain_loop(axes, geometry, dtype, workspace):
    with stacked(axes), gl.options(workspace_bytes=workspace):
        assert_matches_reference(geometry, dtype)
        assert_layer_matches_reference(geometry, dtype)


@settings(max_examples=60)
@given(geometries(KERNELS, most_channels=3), st.sampled_from(["float64", "float32", "float16", "complex128"]))
def test_a_product_for_each_tap_matches_a_plain_loop(geometry, dtype):
    with tap_by_tap():
        assert_matches_reference(geometry, dtype)
        assert_layer_matches_reference(geometry, dtype)


def test_a_wide_layer_leaves_out_the_taps_in_its_padding_if_the_workspace_allows():
    geometry = layer((2, 128, 16, 16), 128, (3, 3), padding=12, dilation=12)
    spans = spans_of(geometry)
    assert [span.algorithm for span in spans if span.parent is None] == ["by_tap"] * 3
    assert sum(span.flops for span in spans if span.phase == "gemm") == 3 * problem_of(geometry).flops // 4
    weights = 2 * 4 * math.prod(geometry.weight_shape)
    for workspace, is_used in (2**21, True), (2**20, False):
        with gl.options(workspace_bytes=workspace):
            assert (spans_of(geometry)[0].algorithm == "by_tap") == is_used
    with gl.options(workspace_bytes=2**21):
        assert peak_scratch(geometry, "float32") <= 2**21 + weights


@pytest.mark.sweep
@settings(max_examples=1500)
@given(
    geometries(KERNELS, most_channels=3),
    st.sampled_from(STACKINGS),
    st.sampled_from(["float64", "float16"]),
    st.sampled_from([2**28, 100_000, 20_000, 5000, 1000]),
)
def test_many_more_geometries_match_a_plain_loop(geometry, axes, dtype, workspace):
    with stacked(axes), gl.options(workspace_bytes=workspace):
        assert_layer_matches_reference(geometry, dtype)


CHOICES = {
    "pointwise": (layer((2, 4, 3, 4, 5), 6, (1, 1, 1), padding=0), "pointwise", "pointwise"),
    "large pointwise": (layer((2, 96, 10, 10), 96, (1, 1), padding=0), "pointwise", "pointwise"),
    "volume": (layer((2, 8, 6, 7, 8), 8, (3, 3, 3), padding=2, dilation=2), "partial_unfold", "partial_unfold"),
    "depthwise": (layer((1, 6, 6, 7, 8), 6, (3, 3, 3), groups=6), "partial_unfold", "partial_unfold"),
    "strided": (layer((2, 3, 8, 8, 10), 64, (3, 3, 3), stride=2), "unfold", "unfold"),
    "strided depthwise": (
        layer((2, 3, 8, 7, 10), 3, (3, 3, 3), stride=2, groups=3),
        "partial_unfold",
        "partial_unfold",
    ),
    "strided 1x1": (layer((2, 3, 8, 8), 4, (1, 1), stride=2, padding=0), "unfold", "unfold"),
    "patches": (layer((2, 3, 16, 24), 4, (8, 8), stride=8, padding=0), "unfold", "unfold"),
    "many filters": (layer((2, 1, 9, 9), 32, (3, 3)), "unfold", "unfold"),
    "few filters": (layer((2, 32, 9, 9), 1, (3, 3)), "unfold_output", "unfold_output"),
    "long kernel": (layer((1, 1, 150), 1, (41,), padding=20), "unfold", "unfold_output"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_kind_of_layer_gets_its_strategy_and_spans(name):
    geometry, forward, backward = CHOICES[name]
    assert_layer_matches_reference(geometry, "float32")
    spans, flops = spans_of(geometry), problem_of(geometry).flops
    passes = [(span.phase, span.algorithm, span.flops) for span in spans if span.parent is None]
    assert passes == [("conv", forward, flops), ("conv_backward", backward, 2 * flops)]
    assert all(span.bytes_moved > 0 for span in spans)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", CHOICES)
def test_all_but_pointwise_layers_unfold_and_fold(name, dtype):
    geometry, strategy, _ = CHOICES[name]
    steps = {span.phase for span in spans_of(geometry, dtype) if span.parent}
    assert steps == ({"gemm"} if strategy == "pointwise" else {"unfold", "gemm", "fold"})


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("axes", STACKINGS, ids=str)
def test_blocks_are_cut_along_every_axis(axes, dtype, monkeypatch):
    geometry, cut_axes = layer((2, 4, 3, 4, 4), 2, (3, 2, 3), groups=2), set()
    arrays = operands(geometry, dtype)
    expected = conv_with_gradients(*arrays, **geometry.settings)

    def watched(one, other, workspace):
        whole = (*one.array.shape[:2], *one.window.output)
        found = conv_blocks.column_blocks(one, other, workspace)
        first, _ = next(iter(found.cuts))
        cut_axes.add(max((axis for axis in range(5) if first.shape[axis] < whole[axis]), default=None))
        return found

    monkeypatch.setattr(conv, "column_blocks", watched)
    for workspace in [1, *(2**power for power in range(10, 20))]:
        with stacked(axes), gl.options(workspace_bytes=workspace):
            for pair in zip(as_a_layer(geometry, *arrays), expected, strict=True):
                assert_close(*pair)
    assert cut_axes == {None, 0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("groups", "rows", "terms"), [(1, 24, 72), (2, 72, 24), (3, 20, 20), (1, 60, 60), (2, 5, 1), (2, 101, 57)]
)
@pytest.mark.parametrize("positions", [576 * 5, 3001, 300])
@pytest.mark.parametrize("tiled", [True, False])
def test_products_cut_into_tiles_equal_whole_ones(tiled, groups, rows, terms, positions, rng, monkeypatch):
    monkeypatch.setattr(threads, "has_small_products", lambda: tiled)
    matrix, right = rng.standard_normal((groups, rows, terms)), rng.standard_normal((groups, terms, positions))
    left = np.full((groups, rows, positions + 3), np.nan)[..., :positions]
    conv_products.multiply(matrix, right, left)
    assert_close(left, matrix @ right)
    total = conv_products.ProductSum(groups, rows, terms, left.dtype)
    for is_first in (True, False):
        total.add(slice(0, groups), left, right, is_first=is_first)
    assert_close(total.total, 2 * left @ right.mT)


@settings(max_examples=60)
@given(geometries(KERNELS, most_channels=3), st.sampled_from(STACKINGS), st.sampled_from(["float32", "bfloat16"]))
def test_gathering_small_columns_changes_no_bit(geometry, axes, dtype):
    results = []
    for most in (0, 2**30):
        with stacked(axes), pytest.MonkeyPatch.context() as patch:
            patch.setattr(columns, "_MOST_GATHERED", most)
            results.append([array.tobytes() for array in as_a_layer(geometry, *operands(geometry, dtype))])
    assert results[0] == results[1]


@pytest.mark.parametrize("axes", STACKINGS, ids=str)
@pytest.mark.parametrize("workspace", [2**28, 60_000])
@pytest.mark.parametrize(
    "window",
    [{"padding": 0}, {"stride": 2}, {"stride": 2, "padding": 0}, {"stride": 3}, {"dilation": 2, "padding": 3}],
    ids=str,
)
def test_merged_and_interleaved_taps_are_exact_on_small_integers(window, workspace, axes, rng):
    geometry = layer((2, 2, 5, 8, 13), 3, (3, 4, 5), **window)
    arrays = [rng.integers(-8, 9, array.shape).astype("float32") for array in operands(geometry)]
    with stacked(axes), gl.options(workspace_bytes=workspace):
        actual = as_a_layer(geometry, *arrays)
    for pair in zip(actual, conv_with_gradients(*arrays, **geometry.settings), strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("workspace", [1, 1000, 2000, 4000, 8000])
@pytest.mark.parametrize("shape", [(1, 1, 1, 2, 3), (1, 1, 3, 5, 9)])
def test_a_strided_fold_into_parts_of_rows(shape, workspace):
    with stacked(()), gl.options(workspace_bytes=workspace):
        assert_layer_matches_reference(layer(shape, 1, (4, 4, 4), stride=2, padding=2), "float64")


def test_folding_leaves_the_callers_columns_alone(rng):
    entries = rng.standard_normal((1, 27, 64))
    kept = entries.copy()
    gl.functional.col2vol(entries, (4, 4, 4), 3, padding=1)
    np.testing.assert_array_equal(entries, kept)


@pytest.mark.parametrize(("taps", "stride", "most_moves"), [(4001, 1, 1), (400, 160, 3)])
def test_a_long_kernel_takes_few_moves(taps, stride, most_moves):
    window = describe((1, 1, 20_000), (1, 1, taps), stride, 0, 1, 1).window.as_3d()
    assert len(columns._plan(window, adding=stride > 1, may_wrap=True).moves) <= most_moves


def test_many_tiny_samples_share_their_products():
    steps = Counter(span.phase for span in spans_of(layer((140_000, 1, 2), 1, (2,), padding=0)))
    assert steps["gemm"] == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("axes", [*STACKINGS, "by_tap"], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_bad_voxel_reaches_only_what_depends_on_it(stride, axes, poison):
    geometry = layer((2, 2, 4, 6, 6), 2, (3, 3, 3), stride=stride)
    x, weight, bias, grad_output = operands(geometry)
    bad_x, bad_gradient = x.copy(), grad_output.copy()
    bad_x[0, 1, 0, 2, -1] = bad_gradient[1, 0, -1, 1, 0] = poison  # where a flat shift wraps to the next row
    with np.errstate(all="ignore"):
        y, _, dw, _ = conv_with_gradients(bad_x, weight, bias, grad_output, **geometry.settings)
        dx = conv_with_gradients(x, weight, bias, bad_gradient, **geometry.settings)[1]
    with tap_by_tap() if axes == "by_tap" else stacked(axes):
        actual_y, _, actual_dw, _ = as_a_layer(geometry, bad_x, weight, bias, grad_output)
        actual_dx = as_a_layer(geometry, x, weight, bias, bad_gradient)[1]
    for actual, expected in (actual_y, y), (actual_dx, dx), (actual_dw, dw):
        np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("axes", STACKINGS, ids=str)
@pytest.mark.parametrize("workspace", [2**28, 3000])
def test_half_types_are_rounded_once(axes, workspace, rng):
    """Small integers sum exactly in float32, and to more than bfloat16 can count."""
    geometry = layer((1, 3, 4, 4, 5), 3, (3, 3, 3))
    arrays = [gl.asarray(rng.integers(0, 16, array.shape), "bfloat16") for array in operands(geometry)]
    y, dx, dw, _ = conv_with_gradients(*arrays, **geometry.settings)
    with stacked(axes), gl.options(workspace_bytes=workspace):
        actual = as_a_layer(geometry, *arrays)
    for result, exact in zip(actual, (y, dx, dw), strict=False):
        np.testing.assert_array_equal(result.astype(float), exact.astype(result.dtype).astype(float))


@pytest.mark.parametrize("name", CHOICES)
def test_results_repeat_bit_for_bit(name):
    geometry = CHOICES[name][0]
    first, second = (as_a_layer(geometry, *operands(geometry)) for _ in range(2))
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]


def peak_scratch(geometry, dtype):
    """The most memory that either pass holds besides its results."""
    x, weight, bias, grad_output = operands(geometry, dtype)
    problem, peaks = problem_of(geometry), []
    for run in (
        lambda: [convolve(problem, x, weight, bias)],
        lambda: gradients(problem, grad_output, weight=weight, x=x, with_bias=True),
    ):
        tracemalloc.start()
        try:
            results = run()
            peaks.append(tracemalloc.get_traced_memory()[1] - sum(result.nbytes for result in results))
        finally:
            tracemalloc.stop()
    return max(peaks)


LARGE = {
    "volume": layer((1, 8, 40, 40, 40), 8, (3, 3, 3)),
    "wide dilation": layer((1, 8, 40, 40, 40), 8, (3, 3, 3), padding=16, dilation=16),
    "strided": layer((1, 8, 48, 48, 48), 8, (3, 3, 3), stride=2),
    "depthwise": layer((2, 32, 24, 24, 24), 32, (3, 3, 3), groups=32),
    "one plane": layer((1, 4, 400, 400), 4, (3, 3)),
    "one row": layer((1, 4, 150_000), 4, (9,), stride=2),
    "patches": layer((1, 3, 512, 512), 8, (16, 16), stride=16, padding=0),
    "small samples": layer((4000, 4, 6, 6), 4, (3, 3)),
    "pointwise": layer((1, 8, 40, 40, 40), 8, (1, 1, 1), padding=0),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex64"])
@pytest.mark.parametrize("name", LARGE)
def test_scratch_memory_stays_within_the_workspace(name, dtype):
    geometry, workspace = LARGE[name], 2**20
    assert math.prod(geometry.input_shape) * 4 > 1.5 * workspace
    with gl.options(workspace_bytes=workspace):
        # Twice, because now and then the interpreter rebuilds a table of its own that is as large as this workspace.
        assert min(peak_scratch(geometry, dtype) for _ in range(2)) <= workspace


def test_a_pointwise_convolution_builds_no_columns():
    geometry = layer((3, 8, 24, 24, 24), 8, (1, 1, 1), padding=0)
    peak_scratch(geometry, "float32")  # a process's first convolution imports modules
    assert peak_scratch(geometry, "float32") < 8 * 24**3 * 4 // 4
