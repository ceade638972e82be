"""Bounds the time of the benchmark's convolutions on an H100, by the model of time_model.py.

    python -m profiling.modelled_time [--cases NAME ...] [--launches]

This is a model, not a measurement. A run over all cases writes profiling/results/modelled_time.md.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Sequence
from typing import Any

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.cuda.devices import H100
from gpulayers.functional import convolution

from . import results, time_model
from .cases import CASES, Case
from .simulated import use_simulator

PRECISION = "bfloat16"
MOST_RATIO = 1.8
_HEADER = ["Layer", "Bound, us", "Limit, us", "Ratio", "Global traffic, GB", "DRAM, GB", "Launches", "Mostly bound by"]
# Each with the most instructions that its output should take for a useful product.
_NARROW = [
    (Case("3x3x3", 16, [3, 3, 3], 1, 1, 1, 1, [2, 16, 128, 128, 128], []), None),
    (Case("7x7x7 stem", 32, [7, 7, 7], 1, 3, 1, 1, [2, 1, 64, 64, 64], []), 6),
    (Case("7x7x7 stem, stride 2", 64, [7, 7, 7], [1, 2, 2], 3, 1, 1, [8, 3, 16, 112, 112], []), 6),
    (Case("3x3 in 32 groups", 256, [3, 3], 1, 1, 1, 32, [64, 256, 28, 28], []), 15),
    (Case("3x3x3 in 32 groups", 256, [3, 3, 3], 1, 1, 1, 32, [8, 256, 8, 28, 28], []), 15),
]
_NARROW_HEADER = ["Layer", "Sizes", "Bound, us", "Limit, us", "Output", "Input gradient", "Weight gradient", "Target"]


def launches_of(case: Case, apart: bool = False) -> list[list[Any]]:
    """The counts of the output and of all gradients at full size, with `algorithm="fused"`.

    One call makes the gradients, as in a layer. With `apart`, the input's gradient has a call of its own.
    """
    import cupy

    problem, dtype = case.problem, dtypes.resolve(PRECISION)
    weight, bias = cupy.zeros(problem.weight_shape, dtype), cupy.zeros(problem.filters, dtype)
    x, gradient = cupy.empty(problem.input_shape, dtype), cupy.empty(problem.output_shape, dtype)
    given = [(weight, None), (None, x)] if apart else [(weight, x)]
    calls = [
        functools.partial(
            convolution.gradients, problem, gradient, weight=first, x=second, with_bias=second is not None
        )
        for first, second in given
    ]
    with gl.options(algorithm="fused"):
        output = time_model.launches_of(lambda: convolution.convolve(problem, x, weight, bias))
        return [output, *map(time_model.launches_of, calls)]


def narrow_table() -> str:
    rows = []
    for case, most in _NARROW:
        passes, useful = launches_of(case, apart=True), case.problem.flops / (2 * 16 * 8 * 16)
        seconds = time_model.bound(itertools.chain(*passes)).seconds, limit_of(case)
        counts = [sum(launch.instructions for launch in launches) / useful for launches in passes]
        target = f"{most}{', missed' * (counts[0] > most)}" if most else ""
        sizes = f"{'x'.join(map(str, case.gpu_input))}, {case.filters} filters"
        rows.append([case.name, sizes, *(f"{t * 1e6:.0f}" for t in seconds), *(f"{n:.1f}" for n in counts), target])
    return results.markdown_table(_NARROW_HEADER, rows)


def limit_of(case: Case) -> float:
    return 3 * time_model.limit(case.problem.flops, case.problem.elements * dtypes.resolve(PRECISION).itemsize)


def recorded() -> dict[str, float]:
    """The seconds of each layer in the results, for a process that has a real GPU in the simulator's place."""
    page = (results.DIRECTORY / "modelled_time.md").read_text(encoding="utf-8")
    return {name: int(bound) / 1e6 for name, bound in re.findall(r"^\| (\w+) \| (\d+) \|", page, re.MULTILINE)}


def launch_table(launches: Sequence[Any]) -> str:
    """The microseconds that each launch needs of each resource."""
    rows = [
        [
            *(launch.name, launch.blocks, f"{time_model.filled(launch, H100):.0%}"),
            *(f"{seconds * 1e6:.0f}" for seconds in time_model.demands(launch).values()),
            f"{time_model.bound([launch]).seconds * 1e6:.0f}",
        ]
        for launch in launches
    ]
    return results.markdown_table(["Kernel", "Blocks", "Filled", *time_model.demands(launches[0]), "Bound, us"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--launches", action="store_true", help="also print what limits each launch")
    chosen = parser.parse_args(arguments)
    if not use_simulator():
        parser.error("counts come from the simulator, which needs Linux and the `simulator` extra")
    import cupy

    rows, ratios = [], []
    for case in (case for case in CASES if not chosen.cases or case.name in chosen.cases):
        launches = list(itertools.chain(*launches_of(case)))
        cupy.get_default_memory_pool().free_all_blocks()
        if chosen.launches:
            print(f"{case.name}\n\n{launch_table(launches)}\n", flush=True)
        bound, limit = time_model.bound(launches), limit_of(case)
        ratios.append(bound.seconds / limit)
        times = f"{bound.seconds * 1e6:.0f}", f"{limit * 1e6:.0f}", f"{ratios[-1]:.2f}"
        traffic = f"{bound.global_bytes / 1e9:.2f}", f"{bound.memory_bytes / 1e9:.2f}"
        rows.append([case.name, *times, *traffic, bound.launches, next(iter(bound.by_resource))])
    paragraphs = (
        time_model.DESCRIPTION,
        f'Each row is the output and all gradients in {PRECISION}, with `algorithm="fused"`. The limit is the '
        f"layer's nominal arithmetic at {time_model.PEAK_FLOPS / 1e12:.0f} TFLOPS, or each pass's three arrays at "
        f"{time_model.PEAK_MEMORY_BYTES / 1e12} TB/s if that takes longer.",
        results.markdown_table(_HEADER, rows),
        f"Geometric mean of the ratios: **{statistics.geometric_mean(ratios):.2f}** (target at most {MOST_RATIO}).",
        "Dense 3x3x3 layers should have a third of the global traffic of plain tiles: at most 2.2 GB for `c3d_conv2`, "
        "and 4.4 GB for `unet3d_encoder`.",
    )
    if chosen.cases:
        print("\n\n".join(paragraphs))
    else:
        narrow = (
            "Narrow layers fill only part of a tensor core. These are the PTX warp instructions of each pass, for "
            "every 2,048 multiply-adds that the layer needs. Wide dense layers take 2 to 4. The targets "
            "are for the output."
        )
        results.record("modelled_time", "Modelled time of convolutions", *paragraphs, narrow, narrow_table())


if __name__ == "__main__":
    main()
