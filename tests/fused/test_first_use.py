"""The check of a fused kernel before its first use."""

import concurrent.futures
import dataclasses
import warnings

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.core import rng, tracing
from gpulayers.cuda import devices, planner, sources
from gpulayers.cuda.planner import selection, tile_products, tile_schedule, tile_shapes
from gpulayers.cuda.planner.tile_shapes import SLIDING, Run
from gpulayers.functional import convolution, fusion
from gpulayers.specs.activations import Function
from gpulayers.specs.pending import Receiving, unpacked
from profiling.cases import CASES
from tests.fused import support
from tests.fused.test_halo import every_halo_tile
from tests.fused.test_packing import term_of
from tests.fused.test_tiles import every_tile, skip_unless_it_fits
from tests.support.reference import assert_close

pytestmark = pytest.mark.filterwarnings("error")

DENSE = support.problem_of((2, 9, 12), (9, 9, 3))
DEPTHWISE = support.problem_of((2, 3, 12), (3, 1, 3), groups=3)


class Machine:
    """A kernel cache without verdicts, and the checks that were run."""

    def __init__(self, folder, monkeypatch):
        from gpulayers.cuda.ops.conv import checking

        self.folder, self.checked, self._patch = folder, [], monkeypatch
        fault = checking._fault
        monkeypatch.setenv("CUPY_CACHE_DIR", str(folder))
        monkeypatch.setattr(checking, "_fault", lambda *given: self.checked.append(given[1].name) or fault(*given))
        self.restart()

    def restart(self):
        """Forgets what a new process would not know."""
        from gpulayers.cuda import launch
        from gpulayers.cuda.ops import conv

        for cache in (launch.kernel, conv.choosing.remembered, conv.passes.prepared):
            cache.cache_clear()
        conv.packing._launch.cache_clear()
        conv.head._launches.cache_clear()
        conv.term_checks._remembered.cache_clear()
        conv.checking._verdicts.clear()
        conv.checking._reported.clear()
        selection.forget_tuning()
        self.checked.clear()

    def damage(self, file, old, new):
        read = sources.read
        assert old in read(file)
        self._patch.setattr(sources, "read", lambda name: read(name).replace(old, new) if name == file else read(name))
        self.restart()

    def verdicts(self):
        return sorted(path.read_text()[:6] for path in self.folder.glob("*.verdict"))


@pytest.fixture
def machine(device, tmp_path, monkeypatch):
    with gl.options(check_kernels=True):
        yield (machine := Machine(tmp_path, monkeypatch))
    machine.restart()


def forward(problem, precision="float16"):
    """The name of the plan that ran, after its result was found right."""
    host = support.operands(problem, precision)
    token = tracing.recording.set(spans := [])
    try:
        (result,) = support.run_pass(problem, "forward", support.on_device(host))
    finally:
        tracing.recording.reset(token)
    assert_close(result, *support.run_pass(problem, "forward", support.in_double(host)))
    return spans[0].algorithm


def offer(monkeypatch, *algorithms):
    """Has the first plan of each algorithm tried in this order, and returns their names."""

    def plans_for(request, _, device):
        plans = planner.candidates(request, device)
        return (next(plan for plan in plans if plan.algorithm == algorithm) for algorithm in algorithms)

    monkeypatch.setattr(selection, "plans_for", plans_for)
    selection.forget_tuning()
    return [plan.name for plan in plans_for(support.request_of(DEPTHWISE, "forward", "float16"), "", devices.current())]


def test_a_kernel_is_checked_once_for_all_sizes_and_processes(machine):
    with gl.options(algorithm="fused"):
        name = forward(DENSE)
        assert forward(dataclasses.replace(DENSE, batch=3)) == name
        assert (machine.checked, machine.verdicts()) == ([name], ["passed"])
        machine.restart()
        assert (forward(DENSE), machine.checked) == (name, [])


@pytest.mark.parametrize("change", ["card", "driver", "nvrtc", "source", "verdict"])
def test_it_is_checked_again_when_anything_has_changed(cuda, device, machine, monkeypatch, change):
    with gl.options(algorithm="fused"):
        forward(DEPTHWISE)
        if change == "card":
            monkeypatch.setattr("gpulayers.cuda.devices.current", lambda: dataclasses.replace(device, name="Other"))
        elif change == "driver":
            monkeypatch.setattr(cuda.cuda.runtime, "driverGetVersion", lambda: 99_000)
        elif change == "nvrtc":
            major, minor = cuda.cuda.nvrtc.getVersion()
            monkeypatch.setattr(cuda.cuda.nvrtc, "getVersion", lambda: (major, minor + 1))
        elif change == "source":
            machine.damage("conv/direct_conv.cu", "__global__", "__global__ ")
        else:
            next(machine.folder.glob("*.verdict")).write_bytes(b"pass\xff")
        machine.restart()
        assert [forward(DEPTHWISE)] == machine.checked == ["direct"]


def test_a_cache_that_cannot_be_written_does_no_harm(machine, monkeypatch):
    (machine.folder / "file").touch()
    monkeypatch.setenv("CUPY_CACHE_DIR", str(machine.folder / "file" / "cache"))
    with gl.options(algorithm="fused"):
        forward(DEPTHWISE), forward(dataclasses.replace(DEPTHWISE, batch=3))
    assert machine.checked == ["direct"]


def test_the_option_switches_it_off(machine):
    with gl.options(algorithm="fused", check_kernels=False):
        assert (forward(DEPTHWISE), machine.checked) == ("direct", [])


FAULTS = {
    "wrong tile": ("conv/tile_correlate.cu", "= bias[", "= -bias[", "implicit-gemm", "differs from the unfold"),
    "wrong packing": ("conv/tile_pack.cu", "bias ? Acc", "false ? Acc", "implicit-gemm", "differs from the unfold"),
    "wrong direct": ("conv/direct_conv.cu", "bias ?", "false ?", "direct", "differs from the unfold"),
    "no compile": ("conv/direct_conv.cu", "bias ?", "nothing ?", "direct", "could not run.*CompileException"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_kernel_is_never_used(machine, monkeypatch, fault):
    *damage, algorithm, reason = FAULTS[fault]
    machine.damage(*damage)
    other = "direct" if algorithm != "direct" else "implicit-gemm"
    for process in range(2):
        _, second = offer(monkeypatch, algorithm, other)
        with pytest.warns(RuntimeWarning, match=f"(?s)failed its check.*{reason}") as said:
            assert forward(DEPTHWISE) == forward(DEPTHWISE) == second
        assert (len(said), len(machine.checked)) == (1, 0 if process else 2)
        offer(monkeypatch, algorithm, "unfold")
        assert forward(DEPTHWISE) == "unfold"
        with gl.options(algorithm="fused"), pytest.raises(RuntimeError, match=f"(?s)failed its check.*{reason}"):
            forward(DEPTHWISE)
        machine.restart()
    assert machine.verdicts() == ["failed", "passed"]


def test_auto_says_once_that_no_tile_compiles_and_unfolds(device, machine, monkeypatch):
    machine.damage("conv/tile_correlate.cu", "__global__", "broken __global__")
    monkeypatch.setattr(planner, "_unfold_cost", lambda *_: 1e12)
    monkeypatch.setattr(planner, "_LEAST_SPECIALISED_FLOPS", 0)
    for others in ("halo_plans", "line_plans"):
        monkeypatch.setattr(planner, others, lambda *_: [])
    with warnings.catch_warnings(record=True, action="always") as said:
        assert forward(support.problem_of((2, 9, 77), (70, 9, 3))) == "unfold"
    assert (len(said), machine.verdicts()) == (1, ["failed"] * 3)


@pytest.mark.parametrize("algorithm", ["auto", "fused"])
def test_a_pass_goes_on_without_wgmma_if_that_fails(device, machine, monkeypatch, algorithm):
    problem = support.problem_of((2, 17, 24), (64, 17, 3))
    plans = support.narrowest_halo_plans(request := support.request_of(problem, "forward", "float16"), device)[:1]
    if not (broken := [plan for plan in planner.halo_plans(request, device) if plan.uses_wgmma]):
        pytest.skip("needs sm_90 and NVRTC 12.9")
    machine.damage("conv/halo_correlate.cu", '"r"(low + chunks)', '"r"(low)')
    monkeypatch.setattr(selection, "plans_for", lambda *_: iter(broken + plans))
    with gl.options(algorithm=algorithm), pytest.warns(RuntimeWarning, match="halo_correlate.*wgmma.*differs"):
        assert forward(problem) == plans[0].name
    assert machine.checked == [broken[0].name, plans[0].name]


@pytest.mark.parametrize(
    ("old", "new"), [("j + HALF, TAP", "j, TAP"), ("position < length) sum", "true) sum")], ids=["output", "moments"]
)
def test_the_check_covers_a_line_kernel(device, machine, monkeypatch, old, new):
    problem = support.problem_of((2, 5, 24), (7, 5, 3), padding=1)
    plans = planner.line_plans(support.request_of(problem, "forward", "float16"), device)[:1]
    machine.damage("conv/line_correlate.cu", old, new)
    monkeypatch.setattr(selection, "plans_for", lambda *_: iter(plans))
    with gl.options(algorithm="fused"), pytest.raises(RuntimeError, match=r"line_correlate.*differs"):
        forward(problem)


def test_a_folded_normalization_that_fails_its_check_is_computed_by_itself(device, machine):
    model = gl.Sequential(gl.Conv1d(4, 9, 3), gl.BatchNorm1d(9), gl.ReLU()).to(dtype="float16").eval()
    x = gl.asarray(np.random.default_rng(0).standard_normal((2, 4, 26)), "float16")
    with selection.forced(lambda *given: planner.line_plans(*given)[0]):
        expected = model(x).get()
        assert machine.verdicts() == ["passed"] * 2
        machine.damage("conv/line_correlate.cu", "first_row + own : 0", "0 : 0")
        with pytest.warns(RuntimeWarning, match="line_correlate.*differs.*folded"):
            np.testing.assert_array_equal(model(x).get(), expected)


def test_the_check_covers_the_moments_that_a_halo_kernel_takes(device, machine, monkeypatch):
    problem = support.problem_of((2, 17, 24), (16, 17, 3))
    plans = support.narrowest_halo_plans(support.request_of(problem, "forward", "float16"), device)[:1]
    machine.damage("conv/halo_correlate.cu", "lanes >> lane % 4 * 2", "lanes")
    monkeypatch.setattr(selection, "plans_for", lambda *_: iter(plans))
    with gl.options(algorithm="fused"), pytest.raises(RuntimeError, match=r"halo_correlate.*differs"):
        forward(problem)


def test_running_out_of_memory_is_no_verdict(cuda, machine, monkeypatch):
    monkeypatch.setattr("gpulayers.cuda.ops.conv.direct.Correlation.run", lambda *_: cuda.empty(2**50, "int8"))
    with gl.options(algorithm="fused"), pytest.raises(MemoryError):
        forward(DEPTHWISE)
    assert machine.verdicts() == []


@pytest.mark.parametrize("pass_name", planner.PASSES)
def test_skipped_launches_leave_no_verdict(machine, monkeypatch, pass_name):
    arrays = support.on_device(support.operands(DEPTHWISE, "float16"))
    monkeypatch.setattr("gpulayers.cuda.launch.enqueue", lambda *_, **__: None)
    with gl.options(algorithm="fused"), pytest.warns(RuntimeWarning, match="cannot be checked"):
        support.run_pass(DEPTHWISE, pass_name, arrays)
    assert machine.verdicts() == []


def test_it_changes_no_result_random_state_or_profile(machine):
    def step(check):
        gl.seed(1)
        layer, x = gl.Conv1d(9, 9, 3, dtype="float16"), support.on_device(support.operands(DENSE, "float16"))[0]
        with gl.options(algorithm="fused", check_kernels=check), gl.profile() as profile:
            arrays = [y := layer(x), layer.backward(x, y), *layer.parameters()[1]]
        states = repr(rng.generator().get_state()), repr(np.random.get_state())
        return [array.get().tobytes() for array in arrays], states, [(row.phase, row.calls) for row in profile.rows]

    assert step(True) == step(False)
    assert machine.verdicts() == ["passed"] * 2


def test_threads_wait_for_one_check(machine):
    def run(_):
        with gl.use_backend("cupy"), gl.options(algorithm="fused", check_kernels=True):
            return forward(DEPTHWISE)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(4))) == {"direct"}
    assert machine.checked == ["direct"]


@pytest.mark.parametrize("own_stream", [False, True])
def test_the_first_use_may_be_a_capture(cuda, machine, own_stream):
    layer, host = gl.Conv1d(9, 9, 3, dtype="float16").eval(), support.operands(DENSE, "float16")[0]
    x = gl.asarray(host)
    if own_stream:
        pool = cuda.cuda.MemoryPool()
        with gl.options(algorithm="fused"), cuda.cuda.Stream() as stream, cuda.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            y = layer(x)
            graph = stream.end_capture()
        x *= 2
        graph.launch()
    else:
        y = gl.capture(layer, x, model=layer)(2 * x)
    assert machine.verdicts() == ["passed"]
    assert_close(y, layer.to("numpy")(2 * host))


def launched(request, plan, device):
    return {launch.kernel for job in planner.jobs_of(request, plan, device) for launch in tile_schedule.launches(job)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_probes_are_small_and_run_the_kernels_of_full_sized_layers(device, case, precision):
    from gpulayers.cuda.ops.conv import passes, probes

    problem = support.problem_of(case.gpu_input, case.weight_shape(case.gpu_input), **case.settings)
    for pass_name in planner.PASSES:
        request = support.request_of(problem, pass_name, precision)
        plan = planner.choose(request, "fused", device)
        kernels = passes.prepared(request, plan, device, passes.result_shape(problem, pass_name)).kernels
        for small, steps in probes.of(request, plan, device):
            assert steps.kernels == kernels
            assert small.problem.flops < 2**27
        if plan.tile:
            probing = dataclasses.replace(device, multiprocessors=1)
            reached = [
                launched(dataclasses.replace(request, problem=small, pass_name=name), same_tile, probing)
                for small, name, same_tile in probes.tile_problems(plan.tile)
            ]
            assert launched(request, plan, device) <= set().union(*reached)


def test_probes_suit_every_halo_tile_and_have_several_bricks(device):
    from gpulayers.cuda.ops.conv import probes

    device = dataclasses.replace(device, multiprocessors=1, shared_bytes=227 * 1024)
    interleaving = [Run(taps, phases=2, first_phase=first) for taps in range(2, 8) for first in (0, 1)]
    for reduces, run in [
        (True, Run()),
        (True, SLIDING),
        *((False, run) for run in (*map(Run, range(1, 8)), SLIDING, *interleaving)),
    ]:
        for tile in tile_shapes.halo_tiles(reduces, tile_shapes.Math.HALF, 2, device, run):
            jobs = []
            for problem, pass_name, plan in probes.tile_problems(tile):
                assert tile_products.may_slide(tile_products.forward(problem)) == run.slides
                assert (tile_products.interleaving_run(problem.window) or Run()) == (run if run.phases > 1 else Run())
                jobs += planner._roomy_jobs(support.request_of(problem, pass_name, "float16"), plan, device)
            assert all(job.is_possible for job in jobs)
            assert jobs[0].brick(jobs[0].phases[0]).count(jobs[0].piece_shape) > 1


@pytest.mark.sweep
@pytest.mark.parametrize(("precision", "tile"), [*every_tile(), *list(every_halo_tile())[::4]])
def test_every_sound_tile_passes(device, precision, tile):
    from gpulayers.cuda.ops.conv import checking

    skip_unless_it_fits(tile, device)
    request = support.request_of(DENSE, "forward", precision)
    assert checking._fault(request, planner.Plan("implicit-gemm", tile), device) is None


@pytest.mark.parametrize(
    ("pass_name", "precision", "run", "chains"),
    [
        ("forward", "float32", Run(3), False),
        ("grad_input", "bfloat16", Run(3, phases=2, first_phase=1), True),
        ("grad_weight", "tf32", Run(), False),
    ],
)
def test_sound_halo_tiles_pass(device, pass_name, precision, run, chains):
    from gpulayers.cuda.ops.conv import checking

    problem = support.problem_of((2, 1500, 256), (1500, 1500, 3), run.phases, 1)
    request = support.request_of(problem, pass_name, precision)
    tiles = (plan.tile for plan in planner.halo_plans(request, device) if plan.tile.run == run)
    tile = dataclasses.replace(min(tiles, key=lambda tile: (tile.shape, tile.math)), chains=chains)
    assert checking._fault(request, planner.Plan("implicit-gemm", tile), device) is None


@pytest.mark.parametrize("pass_name", planner.PASSES)
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "precision"), [((3, 1), 1, 3, "float32"), ((3, 3), 2, 1, "bfloat16")]
)
def test_sound_unrolled_direct_kernels_pass(device, pass_name, kernel, stride, dilation, precision):
    from gpulayers.cuda.ops.conv import checking

    problem = support.problem_of((64, 32, 112, 112), (32, 1, *kernel), stride, dilation, dilation, 32)
    assert checking._fault(support.request_of(problem, pass_name, precision), planner.Plan("direct"), device) is None


def packed_values(dtype, is_gradient, rounds=False):
    """As the convolution packs them, and as the plain kernels give them."""
    from gpulayers.cuda.ops.conv import packing, term_checks

    term = term_of((2, 6, 8), dtype, (2, 3), is_gradient)
    packing.packed(value := fusion.described(term), 2, rounds, term_checks.is_sound)
    return gl.to_numpy(unpacked(value)), gl.to_numpy(fusion.described(term).array())


@pytest.mark.parametrize(("dtype", "is_gradient", "rounds"), [("bfloat16", False, False), ("float32", True, True)])
def test_a_sound_packing_of_pending_values_passes(machine, dtype, is_gradient, rounds):
    packed_values(dtype, is_gradient, rounds)
    assert machine.verdicts() == ["passed"]


@pytest.mark.parametrize(("new", "reason"), [("lines[0].at[p]; }", "differs"), ("nothing; }", "could not run")])
def test_a_broken_packing_of_pending_values_is_never_used(machine, new, reason):
    machine.damage("conv/pack_term.cu", "lines[c].at[p]; }", new)
    with pytest.warns(RuntimeWarning, match=f"pack_term failed its check.*{reason}") as said:
        pairs = [packed_values("float16", is_gradient) for is_gradient in (False, True)]
    assert len(said) == 1
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)
    with gl.options(algorithm="fused"), pytest.raises(RuntimeError, match="pack_term failed its check"):
        packed_values("float16", False)


def test_skipped_launches_leave_no_verdict_on_a_packing(machine, monkeypatch):
    monkeypatch.setattr("gpulayers.cuda.launch.enqueue", lambda *_, **__: None)
    with gl.options(algorithm="fused"), pytest.warns(RuntimeWarning, match="cannot be checked"):
        packed_values("float16", False)
    assert machine.verdicts() == []


def test_the_check_covers_the_totals_of_a_packing(machine):
    from gpulayers.cuda.ops.conv import packing, term_checks

    variant = packing.Variant(np.dtype("float16"), None, 0, 8, False, True)
    assert term_checks._packing_fault(variant) is None
    machine.damage("conv/pack_term.cu", "2 << step", "1 << step")
    assert "differs" in term_checks._packing_fault(variant)


def test_the_check_covers_the_sums_of_a_received_gradient(device, machine):
    from gpulayers.cuda.ops.conv import checking

    request = support.request_of(support.problem_of((1, 16, 256), (16, 16, 3), 1, 1), "grad_input", "float16")
    request = dataclasses.replace(request, receiving=Receiving(0, (1, 16), 1e-5, Function("leaky_relu", 0.25)))
    plan = support.narrowest_halo_plans(request, device)[0]
    assert checking._fault(request, plan, device) is None
    machine.damage("conv/halo_correlate.cu", "sum_of_row(own.plain)", "own.plain")
    assert "differs" in checking._fault(request, plan, device)


def test_a_broken_head_is_never_used(machine, monkeypatch):
    def output():
        term = term_of((2, 4, 8), "float32", (2, 2), False)
        problem, weight = support.problem_of((2, 4, 8), (1, 4, 1)), gl.asarray(np.ones((1, 4, 1), np.float32))
        return gl.to_numpy(convolution.convolve(problem, fusion.described(term), weight, None))

    monkeypatch.setattr("gpulayers.cuda.ops.conv.head._LEAST_POSITIONS", 0)
    expected = output()
    assert machine.verdicts() == ["passed"]
    machine.damage("conv/head.cu", "rows[c].value(lines[i / CHUNK].at[p], sets)", "lines[i / CHUNK].at[p]")
    with pytest.warns(RuntimeWarning, match="head_forward failed its check.*differs"):
        np.testing.assert_allclose(output(), expected, rtol=1e-5)
