"""`gpulayers check`, and that every kernel it reaches compiles on each kind of GPU."""

import re

import numpy as np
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


@pytest.mark.simulated
@pytest.mark.parametrize(
    "architecture", [75, *(pytest.param(newer, marks=pytest.mark.sweep) for newer in (80, 90, 120))]
)
def test_check_passes_and_its_kernels_assemble_on(architecture):
    output = run_python("-m", "tests.support.assembling", CUDASIM_ARCH=str(architecture)).stdout
    assert f"sm_{architecture}" in output
    assert ("implicit-gemm" in output) == (architecture >= 80)
    assert re.search(r"^assembled [1-9]", output, re.M)


def test_assembling_finds_an_instruction_that_the_gpu_lacks(cuda):
    from gpulayers.cuda.launch import kernel
    from tests.support.assembling import assembler_error

    rounding = kernel("conv/tile_pack.cu", "pack_lines", T=np.dtype("float32"), ROUNDS=True)
    assert "requires .target sm_80" in assembler_error(rounding, 75)
    assert not assembler_error(rounding, 80)
