"""Running passes under chosen plans."""

import contextlib

import numpy as np

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda import planner
from gpulayers.cuda.planner import selection
from gpulayers.functional import convolution
from tests.support.reference import assert_close, random_array

PRECISIONS = ("float16", "bfloat16", "tf32", "float32", "float64")
# TF32 rounds both factors as float16 does. The others keep the tolerance of their type.
TOLERANCES = {"tf32": 2e-3}


def dtype_of(precision):
    return "float32" if precision == "tf32" else precision


def problem_of(input_shape, weight_shape, stride=1, padding=0, dilation=1, groups=1):
    return convolution.describe(input_shape, weight_shape, stride, padding, dilation, groups)


def request_of(problem, pass_name, precision, workspace_bytes=2**28):
    dtype = dtypes.resolve(dtype_of(precision))
    return planner.Request(problem.as_3d(), pass_name, dtype, precision == "tf32", workspace_bytes)


def usual_tile_plans(request, device):
    return [plan for plan in planner.candidates(request, device) if plan.tile and plan.usual]


def on_the_tile_engine(index=0):
    """Forces one of the plans that differ in folding alone, also where the direct kernels would be chosen."""

    def choose(request, device):
        plans = usual_tile_plans(request, device)
        return plans[index % len(plans)]

    return selection.forced(choose)


def narrowest_halo_plans(request, device):
    """One for each way to interleave and slide, so that few kernels are compiled."""
    plans = sorted(planner.halo_plans(request, device), key=lambda plan: (plan.tile.math, plan.tile.shape))
    ways = {(-plan.tile.run.phases, plan.tile.run.slides): plan for plan in reversed(plans)}
    return [ways[way] for way in sorted(ways)]


def on_halo_tiles(index=0):
    """Also for small passes. Plain matrix products stay on plain tiles."""

    def choose(request, device):
        plans = narrowest_halo_plans(request, device) or usual_tile_plans(request, device)
        return plans[index % len(plans)]

    return selection.forced(choose)


def operands(problem, precision):
    """x, weight, bias and grad_output on the host."""
    rng, shapes = np.random.default_rng(0), (problem.input_shape, problem.weight_shape, (problem.filters,))
    return [random_array(rng, shape, dtype_of(precision)) for shape in (*shapes, problem.output_shape)]


def run_pass(problem, pass_name, arrays, plan=None):
    """The pass's results on the host. The weight gradient comes with that of the bias."""
    x, weight, bias, grad_output = arrays
    with selection.forced(lambda *_: plan) if plan else contextlib.nullcontext():
        if pass_name == "forward":
            results = [convolution.convolve(problem, x, weight, bias)]
        elif pass_name == "grad_input":
            results = convolution.gradients(problem, grad_output, weight=weight)[:1]
        else:
            results = convolution.gradients(problem, grad_output, x=x, with_bias=True)[1:]
    return [gl.to_numpy(result) for result in results]


def on_device(arrays):
    return [gl.asarray(array) for array in arrays]


def in_double(arrays):
    """For the NumPy backend, which is checked against a plain loop elsewhere."""
    return [array.astype(np.float64) for array in arrays]


def assert_right(problem, pass_name, precision, plan):
    host = operands(problem, precision)
    results = run_pass(problem, pass_name, on_device(host), plan)
    for actual, expected in zip(results, run_pass(problem, pass_name, in_double(host)), strict=True):
        assert_close(actual, expected)
