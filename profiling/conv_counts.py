"""Counts the work of the benchmark's convolutions on the simulated H100, and checks it against the targets.

    python -m profiling.conv_counts [--cases NAME ...] [--precisions NAME ...]

These are counts, not timings. A run over all cases updates its precisions in profiling/results/conv_counts.md.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpulayers as gl
from gpulayers.core import dtypes
from gpulayers.core.files import replaced_atomically
from gpulayers.cuda import devices, planner
from gpulayers.cuda.devices import Device
from gpulayers.cuda.planner import Plan, Request, selection
from gpulayers.functional import convolution

from .cases import CASES, Case
from .simulated import use_simulator
from .time_model import filled

RESULTS = Path(__file__).parent / "results" / "conv_counts.md"
TENSOR_PRECISIONS = ("bfloat16", "float16", "tf32")
PRECISIONS = (*TENSOR_PRECISIONS, "float32", "float64")
# Of a launch, as many blocks run as hold this many tensor-core instructions, within these bounds.
SAMPLE_PRODUCTS, LEAST_SAMPLE, MOST_SAMPLE = 150_000, 2, 12

MOST_CONFLICTS, LEAST_COALESCING, LEAST_BUSY = 1.1, 0.8, 0.75
LEAST_USEFUL, MOST_INSTRUCTIONS, MOST_WAVEFRONTS = 0.75, 4.5, 2.2

_HEADER = f"""# Counts of the fused convolutions

Made by `python -m profiling.conv_counts`, on a simulated H100, for the GPU inputs of
profiling/benchmarks.json with `algorithm="fused"`. **These are counts, not timings.** Each row covers all launches of a
pass, packing included. Of each launch about 1 to {MOST_SAMPLE} blocks run, and their counts are scaled up, so figures
are estimates where blocks differ, as they do in the padding that they skip.

| Column | Meaning | Target |
|---|---|---|
| auto | whether `algorithm="auto"` takes the same plan | |
| conflicts | shared-memory wavefronts over the least possible | at most {MOST_CONFLICTS} |
| coalesced | least possible global sectors over those touched | at least {LEAST_COALESCING:.0%} |
| busy | blocks over the places in their waves on 132 multiprocessors, as below | at least {LEAST_BUSY:.0%} |
| useful | the layer's nominal FLOPs over the tensor operations executed; skipped padding can lift it above 100% | at \
least {LEAST_USEFUL:.0%} (*) |
| instructions | PTX warp instructions for each m16n8k16 (m16n8k8 of 32-bit values, m16n8k4 of 64-bit ones) | at \
most {MOST_INSTRUCTIONS} (*) |
| wavefronts | shared-memory wavefronts for each of those | at most {MOST_WAVEFRONTS} (*) |
| global MB | bytes that threads read and write, whether L2 or the memory serves them | |
| least MB | input, weight and output, once each | |
| scratch MB | the tile engine's packed copies and partial sums | |

(*) In the 16-bit types and TF32, for dense layers with at least 32 channels and filters. No kernel may use local
memory.

**Busy** says how well blocks fill their waves, and is not occupancy. A wave has as many places on each multiprocessor
as registers, threads and shared memory allow, and the last wave counts in full. Launches are weighted by their
instructions.
"""


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of one pass."""

    case: Case
    precision: str
    request: Request
    plan: Plan
    device: Device
    launches: list[Any]

    def total(self, *counters: str) -> int:
        return sum(getattr(launch, counter) for launch in self.launches for counter in counters)

    @property
    def conflicts(self) -> float:
        return max(self.total("shared_wavefronts"), 1) / max(self.total("ideal_shared_wavefronts"), 1)

    @property
    def coalescing(self) -> float:
        return self.total("ideal_global_sectors") / self.total("global_sectors")

    @property
    def busy(self) -> float:
        occupied = sum(launch.instructions / filled(launch, self.device) for launch in self.launches)
        return float(self.total("instructions") / occupied)

    @property
    def useful(self) -> float:
        return self.request.problem.flops / self.total("tensor_flops")

    def per_product(self, counter: str) -> float:
        return self.total(counter) * (2 * 16 * 8 * 32 // self.request.dtype.itemsize) / self.total("tensor_flops")

    def misses(self) -> list[str]:
        met = {
            "local memory": not self.total("local_bytes"),
            "conflicts": self.conflicts <= MOST_CONFLICTS,
            "coalesced": self.coalescing >= LEAST_COALESCING,
            "busy": self.busy >= LEAST_BUSY,
        }
        problem = self.request.problem
        if self.precision in TENSOR_PRECISIONS and problem.groups == 1 and min(problem.channels, problem.filters) >= 32:
            met["useful"] = self.useful >= LEAST_USEFUL
            met["instructions"] = self.per_product("instructions") <= MOST_INSTRUCTIONS
            met["wavefronts"] = self.per_product("shared_wavefronts") <= MOST_WAVEFRONTS
        return [target for target, holds in met.items() if not holds]

    def row(self) -> dict[str, str]:
        request, plan, tensor = self.request, self.plan, self.total("tensor_flops")
        jobs = planner.jobs_of(request, plan, self.device) if plan.tile else []
        return {
            "case": self.case.name,
            "pass": request.pass_name,
            "plan": plan.name,
            "auto": "yes" if planner.choose(request, "auto", self.device) == plan else "no",
            "launches": str(len(self.launches)),
            "conflicts": f"{self.conflicts:.2f}",
            "coalesced": f"{self.coalescing:.0%}",
            "busy": f"{self.busy:.0%}",
            "useful": f"{self.useful:.0%}" if tensor else "",
            "instructions": f"{self.per_product('instructions'):.2f}" if tensor else "",
            "wavefronts": f"{self.per_product('shared_wavefronts'):.2f}" if tensor else "",
            "global MB": f"{self.total('global_bytes_read', 'global_bytes_written') / 1e6:.0f}",
            "least MB": f"{request.problem.elements * request.dtype.itemsize / 1e6:.0f}",
            "scratch MB": f"{max(job.scratch_bytes for job in jobs) / 1e6:.0f}" if jobs else "",
            "missed": ", ".join(self.misses()),
        }


def count(case: Case, precision: str, pass_name: str) -> Counts:
    """Runs one pass at full size, under the planner's fused plan."""
    import cudasim
    import cupy

    dtype, device = dtypes.resolve("float32" if precision == "tf32" else precision), devices.current()
    problem = case.problem
    request = Request(problem.as_3d(), pass_name, dtype, precision == "tf32", gl.get_options().workspace_bytes)
    plan = planner.choose(request, "fused", device)
    weight, bias = cupy.zeros(problem.weight_shape, dtype), cupy.zeros(problem.filters, dtype)
    x, grad_output = cupy.empty(problem.input_shape, dtype), cupy.empty(problem.output_shape, dtype)
    with (
        selection.forced(lambda *_: plan),
        gl.options(allow_tf32=request.allow_tf32),
        cudasim.profile(sample_blocks=_sample_blocks(request, plan, device)) as profile,
    ):
        if pass_name == "forward":
            convolution.convolve(problem, x, weight, bias)
        elif pass_name == "grad_input":
            convolution.gradients(problem, grad_output, weight=weight)
        else:
            convolution.gradients(problem, grad_output, x=x, with_bias=True)
    return Counts(case, precision, request, plan, device, profile.launches)


def _sample_blocks(request: Request, plan: Plan, device: Device) -> int:
    # Strict arithmetic takes three or four times as many instructions to simulate.
    least = 1 if plan.tile and plan.tile.math.is_strict else LEAST_SAMPLE
    if request.pass_name == "grad_weight" or plan.line_tile or (plan.tile and plan.tile.halo):  # long blocks, all alike
        return least
    if not plan.tile:
        return MOST_SAMPLE
    job = planner.jobs_of(request, plan, device)[0]
    products = job.steps(job.phases[0]) * plan.tile.shape.rows * plan.tile.shape.columns // (16 * 8)
    return max(least, min(SAMPLE_PRODUCTS // products, MOST_SAMPLE))


def record(precision: str, table: str) -> None:
    """Replaces one precision's table in the results."""
    earlier = RESULTS.read_text(encoding="utf-8").split("\n## ")[1:] if RESULTS.exists() else []
    tables = dict(section.strip().split("\n\n", 1) for section in earlier) | {precision: table}
    RESULTS.parent.mkdir(exist_ok=True)
    with replaced_atomically(RESULTS) as temporary:
        sections = (f"\n## {name}\n\n{tables[name]}\n" for name in PRECISIONS if name in tables)
        temporary.write_text(_HEADER + "".join(sections), encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS)
    chosen = parser.parse_args(arguments)
    if not use_simulator():
        parser.error("counts come from the simulator, which needs Linux and the `simulator` extra")
    import cupy

    cases, missed = [case for case in CASES if not chosen.cases or case.name in chosen.cases], list[str]()
    for precision in chosen.precisions or PRECISIONS:
        print(f"\n## {precision}\n")
        lines: list[str] = []
        for case, pass_name in itertools.product(cases, planner.PASSES):
            row = count(case, precision, pass_name).row()
            heading = "" if lines else f"| {' | '.join(row)} |\n|{'---|' * len(row)}\n"
            lines.append(f"{heading}| {' | '.join(row.values())} |")
            print(lines[-1], flush=True)
            missed += filter(None, [row["missed"]])
            cupy.get_default_memory_pool().free_all_blocks()
        if not chosen.cases:
            record(precision, "\n".join(lines))
    print(f"\nPasses that miss a target: {len(missed)}.")
    # The planner may miss the other targets where that saves memory traffic; modelled_time.py judges the whole.
    return int(any("local memory" in targets for targets in missed))


if __name__ == "__main__":
    sys.exit(main())
