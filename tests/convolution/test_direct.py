"""The direct kernels, called without the planner."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda.devices import H100
from gpulayers.cuda.planner import Plan, Request, direct_plan
from gpulayers.functional.convolution import describe
from tests.support.reference import assert_close, conv_with_gradients, random_array

PASSES = ("forward", "grad_input", "grad_weight")
BENCHMARKS = json.loads((Path(__file__).parents[2] / "profiling" / "benchmarks.json").read_text())["cases"]


class DirectKernels:
    """Prepares each pass anew, so that tests may change which tile is chosen."""

    def forward(self, problem, x, weight, bias):
        return self._prepared(problem, "forward", x.dtype).run(x, weight, bias)

    def grad_input(self, problem, grad_output, weight):
        return self._prepared(problem, "grad_input", weight.dtype).run(grad_output, weight, None)

    def grad_weight(self, problem, x, grad_output, with_bias):
        return self._prepared(problem, "grad_weight", x.dtype).run(x, grad_output, with_bias)

    def _prepared(self, problem, pass_name, dtype):
        from gpulayers.cuda.ops.conv import passes

        request = Request(problem, pass_name, dtype, False, gl.get_options().workspace_bytes)
        return passes.prepared.__wrapped__(request, Plan("direct"), H100, passes.result_shape(problem, pass_name))


@pytest.fixture
def direct(cuda):
    return DirectKernels()


@pytest.fixture
def unrolled(monkeypatch):
    """Gives small problems the tiles of large ones."""
    monkeypatch.setattr(direct_plan, "LEAST_UNROLLED_FLOPS", 0)
    direct_plan.choose_tile.cache_clear()
    yield
    direct_plan.choose_tile.cache_clear()


def problem_of(input_shape, weight_shape, stride=1, padding=0, dilation=1):
    return describe(input_shape, weight_shape, stride, padding, dilation, input_shape[1] // weight_shape[1]).as_3d()


def benchmark(name):
    case = next(case for case in BENCHMARKS if case["name"] == name)
    weight_shape = (case["filters"], case["gpu_input"][1] // case["groups"], *case["kernel"])
    return problem_of(case["gpu_input"], weight_shape, case["stride"], case["padding"], case["dilation"])


def operands(rng, problem, dtype):
    shapes = problem.input_shape, problem.weight_shape, (problem.filters,), problem.output_shape
    return [random_array(rng, shape, dtype) for shape in shapes]


def run(direct, problem, host):
    x, weight, bias, grad_output = map(gl.asarray, host)
    y, dx = direct.forward(problem, x, weight, bias), direct.grad_input(problem, grad_output, weight)
    return [gl.to_numpy(result) for result in (y, dx, *direct.grad_weight(problem, x, grad_output, True))]


def reference(problem, host):
    window = problem.window
    axes = zip(window.input, window.output, window.stride, window.extent, window.before, strict=True)
    padding = [(before, max(0, (out - 1) * step + extent - size - before)) for size, out, step, extent, before in axes]
    settings = {"stride": window.stride, "dilation": window.dilation, "groups": problem.groups}
    return conv_with_gradients(*host, padding=padding, **settings)


def check(direct, rng, problem, dtype):
    host = operands(rng, problem, dtype)
    results = run(direct, problem, host)
    assert [result.dtype for result in results] == [host[0].dtype] * 2 + [dtypes.accumulator(host[0].dtype)] * 2
    for actual, expected in zip(results, reference(problem, host), strict=True):
        assert_close(actual, expected)


def random_problem(rng, widths_in=1):
    rank = rng.integers(1, 4)
    kernel, stride, dilation = rng.integers(1, 4, (3, rank))
    padding = rng.integers(0, 4, (rank, 2))
    spatial = np.maximum(1, dilation * (kernel - 1) + 1 - padding.sum(1)) + rng.integers(0, 12 // rank + 2, rank)
    if widths_in > 1:
        output = widths_in * rng.integers(2, 4)
        spatial[-1] = output * stride[-1]
        total = max(0, (output - 1) * stride[-1] + dilation[-1] * (kernel[-1] - 1) + 1 - spatial[-1])
        padding[-1] = (before := rng.integers(0, total + 1)), total - before
    batch, groups, channels, filters = rng.integers(1, (3, 4, 4, 6)).tolist()
    shapes = (batch, groups * channels, *spatial.tolist()), (groups * filters, channels, *kernel.tolist())
    return problem_of(*shapes, stride.tolist(), padding.tolist(), dilation.tolist())


@pytest.mark.parametrize("dtype", dtypes.FLOAT_NAMES)
def test_small_problems_of_any_geometry_match_a_plain_loop(direct, rng, dtype):
    for _ in range(15):
        check(direct, rng, random_problem(rng), dtype)


@pytest.mark.usefixtures("unrolled")
@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [
        ("bfloat16", ((2, 3, 3, 5, 16), (3, 1, 3, 3, 3), 1, 1)),
        ("float16", ((2, 4, 7, 24), (10, 2, 3, 3), 2, 1)),
        ("float32", ((1, 3, 11, 9), (2, 3, 3, 2), 1, [(4, 1), (0, 5)], (2, 3))),
        ("float32", ((1, 2, 6, 5, 8), (2, 1, 5, 5, 3), (2, 1, 1), (2, 2, 1))),
        ("float64", ((2, 2, 8, 10), (2, 1, 2, 3), (3, 2), [(0, 0), (2, 2)])),
    ],
)
def test_ragged_unrolled_tiles_match_a_plain_loop(direct, rng, dtype, geometry):
    problem = problem_of(*geometry)
    assert all(direct_plan.choose_tile(problem, dtypes.resolve(dtype), name).unrolled_taps > 1 for name in PASSES)
    check(direct, rng, problem, dtype)


@pytest.mark.sweep
@pytest.mark.usefixtures("unrolled")
@pytest.mark.parametrize("seed", range(48))
def test_unrolled_tiles_of_any_geometry_match_a_plain_loop(direct, seed):
    rng = np.random.default_rng(seed)
    check(direct, rng, random_problem(rng, widths_in=(1, 4, 8)[seed % 3]), dtypes.FLOAT_NAMES[seed % 4])


@pytest.mark.parametrize("tiles", ["rolled", "unrolled"])
@pytest.mark.parametrize("poisoned", [0, 3], ids=["input", "grad_output"])
def test_nan_reaches_only_the_results_that_depend_on_it(direct, rng, request, tiles, poisoned):
    if tiles == "unrolled":
        request.getfixturevalue("unrolled")
    problem = problem_of((2, 3, 3, 5, 16), (3, 1, 3, 3, 3), 1, 1)
    host = operands(rng, problem, "bfloat16")
    # The last input is what the missing rows of a ragged tile would read.
    host[poisoned][(1, 1, -1, -1, -1) if poisoned == 0 else (1, 1, 1, 2, 8)] = np.nan
    spoiled = 0
    for actual, expected in zip(run(direct, problem, host), reference(problem, host), strict=True):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        assert_close(actual[~np.isnan(expected)], expected[~np.isnan(expected)])
        spoiled += np.isnan(expected).sum()
    assert spoiled >= 16


@pytest.mark.parametrize("tiles", ["rolled", "unrolled"])
@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [
        ("float16", ((2, 4, 7, 24), (10, 2, 3, 3), 2, 1)),
        ("float32", ((1, 3, 11, 9), (2, 3, 3, 2), 1, [(4, 1), (0, 5)], (2, 3))),
        ("float32", ((1, 2, 6, 5, 8), (2, 1, 5, 5, 3), (2, 1, 1), (2, 2, 1))),
    ],
)
def test_an_infinite_weight_spoils_only_the_input_gradients_it_reaches(direct, rng, request, tiles, dtype, geometry):
    if tiles == "unrolled":
        request.getfixturevalue("unrolled")
    problem = problem_of(*geometry)
    host = operands(rng, problem, dtype)
    host[1][-1, -1, 0, 0, 0] = np.inf
    _, weight, _, grad_output = map(gl.asarray, host)
    actual, expected = direct.grad_input(problem, grad_output, weight).get(), reference(problem, host)[1]
    finite = np.isfinite(expected)
    assert 0 < finite[:, -1].sum() < finite[:, -1].size
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert_close(actual[finite], expected[finite])


def test_the_biases_are_optional(direct, rng):
    problem = problem_of((3, 2, 90), (3, 2, 3))
    host = operands(rng, problem, "float32")
    x, weight, _, grad_output = map(gl.asarray, host)
    assert_close(direct.forward(problem, x, weight, None), reference(problem, [*host[:2], None, host[3]])[0])
    dw, db = direct.grad_weight(problem, x, grad_output, False)
    assert db is None
    np.testing.assert_array_equal(dw.get(), run(direct, problem, host)[2])


@pytest.mark.parametrize("workspace", [1, 2000, 40_000])
def test_the_weight_gradient_stays_within_the_workspace(direct, cuda, rng, workspace):
    class Counter(cuda.cuda.MemoryHook):
        total = 0

        def malloc_preprocess(self, size, **_):
            self.total += size

    problem = problem_of((40, 2, 200), (6, 2, 7))
    host = operands(rng, problem, "float32")
    x, _, _, grad_output = map(gl.asarray, host)
    pool = cuda.cuda.MemoryPool()
    with gl.options(workspace_bytes=workspace), cuda.cuda.using_allocator(pool.malloc), Counter() as counter:
        dw, db = direct.grad_weight(problem, x, grad_output, True)
    assert 0 < counter.total <= workspace + dw.nbytes + db.nbytes
    for actual, expected in zip((dw, db), reference(problem, host)[2:], strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(70_000, 1, 2), (1, 70_000, 2)])
@pytest.mark.sweep
def test_more_than_65535_samples_or_channels(direct, rng, shape):
    check(direct, rng, problem_of(shape, (shape[1], 1, 2)), "float64")


def test_only_real_layers_with_small_groups_go_direct():
    def chosen(dtype):
        names = (case["name"] for case in BENCHMARKS)
        return {name for name in names if direct_plan.applies(benchmark(name), dtypes.resolve(dtype), "forward")}

    assert chosen("float16") == {"x3d_depthwise"}
    assert chosen("float32") == chosen("float64") == {"x3d_depthwise", "unet3d_stem"}
    assert not chosen("complex64")
    long_filter = problem_of((1, 1, 9000), (1, 1, 8000))
    assert [direct_plan.applies(long_filter, dtypes.FLOAT32, name) for name in PASSES] == [False, False, True]


def test_a_new_batch_or_volume_size_keeps_the_tile():
    shapes = (16, 54, 16, 56, 56), (3, 54, 13, 37, 80)
    for name in PASSES:
        problems = (problem_of(shape, (54, 1, 3, 3, 3), 1, 1) for shape in shapes)
        assert len({direct_plan.choose_tile(problem, dtypes.FLOAT32, name) for problem in problems}) == 1


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("x3d_depthwise", "bfloat16"),
        *(pytest.param("x3d_depthwise", dtype, marks=pytest.mark.sweep) for dtype in ("float16", "float32", "float64")),
        *(pytest.param("unet3d_stem", dtype, marks=pytest.mark.sweep) for dtype in ("float32", "float64")),
    ],
)
def test_counts_at_full_size(direct, cuda, name, dtype):
    import cudasim

    problem, shapes = benchmark(name), ("input_shape", "weight_shape", "output_shape")
    x, weight, grad_output = (cuda.empty(getattr(problem, shape), dtypes.resolve(dtype)) for shape in shapes)
    weight.data.memset(0, weight.nbytes)  # new arrays hold NaN, which takes the careful path
    with cudasim.profile(sample_blocks=6) as counts:
        direct.forward(problem, x, weight, None)
        direct.grad_input(problem, grad_output, weight)
        direct.grad_weight(problem, x, grad_output, True)
    launches = [launch for launch in counts.launches if launch.name.startswith("direct_")]
    assert len(launches) == 4  # the last adds up the weight gradient's splits
    assert len(counts.launches) == 4
    for launch in launches[:3]:
        assert launch.local_bytes == launch.shared_wavefronts == 0
        assert launch.ideal_global_sectors >= 0.8 * launch.global_sectors
        resident = 65536 // (math.ceil(launch.registers / 8) * 8 * launch.threads_per_block)
        waves = launch.blocks / (132 * resident)
        assert waves >= 0.75 * math.ceil(waves)
