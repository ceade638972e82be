"""`gpulayers check`, and that every kernel it reaches also compiles for other GPUs."""

import re

import pytest

import gpulayers as gl
from gpulayers import cli
from gpulayers.cuda import devices, planner, sources
from tests.support.commands import run_python
from tests.support.launches import watch_kernels


@pytest.fixture
def launched(cuda, monkeypatch):
    """The specialisations that are launched during a test."""
    return watch_kernels(monkeypatch)


@pytest.mark.quick
def test_check_passes_and_runs_every_kernel_file(launched, capsys):
    assert cli.main(["check", "--require-gpu"]) == 0
    assert re.search(r"^(\d+) of \1 agree", capsys.readouterr().out, re.M)
    unused = set(sources.DIRECTORY.rglob("*.cu")) - {sources.DIRECTORY / kernel.file for kernel in launched()}
    assert not unused or devices.current().capability < planner.LEAST_CAPABILITY, "give its layer a `_parity_case`"


def test_check_reports_a_wrong_result(cuda, monkeypatch, capsys):
    from gpulayers.cli import parity_cases

    cases = parity_cases.cases
    monkeypatch.setattr(parity_cases, "cases", lambda device: (c for c in cases(device) if c.family in ("MV", "Pad")))
    monkeypatch.setattr("gpulayers.cuda.ops.padding._MODES", ("constant", "circular", "replicate", "reflect"))
    assert cli.main(["check"]) == 1
    assert re.search(r"MV .* ok\n  Pad .* FAILED: .*the output differs.*\n1 of 2 agree", capsys.readouterr().out)


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-gpu"], 1)])
def test_check_without_cupy_says_how_to_get_it(flags, status):
    script = "import sys; sys.modules['cupy'] = None; from gpulayers.cli import main; sys.exit(main(sys.argv[1:]))"
    output = run_python("-c", script, "check", *flags, status=status).stdout
    assert re.search(rf"{gl.__version__}.*numpy backend +works\ncupy backend +unavailable.*\[cuda12\]", output, re.S)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_every_kernel_file_compiles_for(architecture, cuda, launched):
    """One specialisation of each; the sweep below compiles and runs many more."""
    assert cli.main(["check"]) == 0
    nvrtc = cuda.cuda.nvrtc
    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip(f"this NVRTC does not know sm_{architecture}")
    for file, kernel in {kernel.file: kernel for kernel in launched()}.items():
        if architecture < planner.LEAST_CAPABILITY and '"conv/instructions.cuh"' in sources.read(file):
            continue  # older GPUs lack these instructions, and get the unfold path
        program = nvrtc.createProgram(sources.specialized(file, kernel.constants), file, (), ())
        try:
            nvrtc.compileProgram(program, [*sources.FLAGS, f"-arch=sm_{architecture}", "-default-device"])
        except nvrtc.NVRTCError:
            pytest.fail(f"{file}: {nvrtc.getProgramLog(program)}")
        finally:
            nvrtc.destroyProgram(program)


@pytest.mark.sweep
@pytest.mark.simulated
@pytest.mark.parametrize("architecture", [75, 80, 120])
def test_check_passes_on(architecture):
    output = run_python("-m", "gpulayers", "check", "--require-gpu", CUDASIM_ARCH=str(architecture)).stdout
    assert f"sm_{architecture}" in output
    assert ("implicit-gemm" in output) == (architecture >= 80)
