"""Runs every code block of the manual, today's and the released one, and follows its links."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpulayers as gl
from gpulayers.cuda.planner import selection
from profiling import loopback
from tests.support import device
from tests.support.commands import run_python
from tests.support.device import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RELEASED = (ROOT / "tests/data/examples-0.1.0.md").read_text(encoding="utf-8").split("\n## ")[1:]
FILE = re.compile(r"(?:#|//) ((?:gpulayers|kernels)/\S+)\n")  # opens a block that belongs in that file
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    text = page if isinstance(page, str) else page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's working folder, with the sample models and the examples."""
    shutil.copytree(ROOT / "tests/data/bigdl-models", tmp_path, dirs_exist_ok=True)
    for name in ("examples", "profiling", "tests", "Makefile", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def lacking(block):
    if block.startswith("# Needs a GPU") and device.prepare() == "none":
        return "a GPU"
    return "PyTorch" if "import torch" in block and not importlib.util.find_spec("torch") else None


def with_python(pages):
    """(id, blocks) pairs as parameters; those that reach a GPU stay out of `make quick`."""
    found = [(name, [block for block in blocks(page, "python") if not FILE.match(block)]) for name, page in pages]
    return [
        pytest.param(code, id=name, marks=[pytest.mark.slow] * any("# Needs a GPU" in block for block in code))
        for name, code in found
        if code
    ]


def run(code):
    namespace, options = {"__name__": "__main__"}, gl.get_options()
    try:
        for block in code:
            if not lacking(block):
                with gl.use_backend("cupy" if block.startswith("# Needs a GPU") else "numpy"):
                    exec(compile(block, "<example>", "exec"), namespace)
    finally:
        gl.set_options(**vars(options))
        selection.forget_tuning()
    if missing := set(map(lacking, code)) - {None}:
        pytest.skip(f"the other blocks passed, but some need {' and '.join(sorted(missing))}")


@pytest.mark.parametrize("code", with_python((page.name, page) for page in PAGES))
def test_python_blocks(code, folder):
    run(code)


@pytest.mark.parametrize("code", with_python((page.partition("\n")[0], page) for page in RELEASED))
def test_python_blocks_of_the_released_manual(code, folder):
    # That manual calls the planner internal and free to change. It still takes the same algorithm, with another tile.
    old_tile = '.name == "implicit-gemm half 32x256x2 run3"'
    run([block.replace(old_tile, '.name.startswith("implicit-gemm half ")') for block in code])


def test_a_layer_can_be_added_as_the_contributors_page_shows(cuda, tmp_path):
    for name in ("gpulayers", "kernels"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for block in blocks(ROOT / "CONTRIBUTING.md", "(?:python|cpp)"):
        with (tmp_path / FILE.match(block)[1]).open("a") as file:
            file.write(block)
    script = """if True:
        import numpy as np, gpulayers as gl
        from gpulayers.cli import parity_cases
        from gpulayers.cuda import devices
        x = np.random.default_rng(0).standard_normal((3, 11))
        for dtype in ("float32", "float16"):
            gl.testing.check_parity(gl.Cube(), x.astype(dtype))
        assert "Cube" in [case.family for case in parity_cases.cases(devices.H100)]
        with gl.use_backend("cupy"):
            gl.testing.check_gradients(gl.Cube(), gl.asarray(x[0]))
            print(gl.Cube()(gl.asarray([2.0, -3.0])).get().tolist())
    """
    assert run_python("-c", script, cwd=tmp_path).stdout == "[8.0, -27.0]\n"


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


# Commands that would install software or start the test suite again are checked instead of run.
STAND_INS = {
    "python": f'exec {shlex.quote(sys.executable)} "$@"',
    "gpulayers": 'exec python -m gpulayers "$@"',
    "make": f'exec {shutil.which("make")} --dry-run "$@"',
    "pip": 'for extra in $(echo "$2" | tr -s ".[]," " "); do grep -q "^$extra = " pyproject.toml || exit; done',
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "block",
    [pytest.param(block, id=f"{page.name}-{i}") for page in PAGES for i, block in enumerate(blocks(page, "sh"))],
)
def test_shell_blocks(block, folder):
    if missing := [tool for tool in re.findall(r"^(nsys|ncu|srun)\b", block, re.M) if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    (tools := folder / "bin").mkdir()
    for name, script in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = loopback.environment() | {"PATH": path, "GPULAYERS_BACKEND": "numpy"}
    result = subprocess.run(["bash", "-ec", block], env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_block_is_of_a_kind_that_is_not_run():
    fences = [re.findall(r"^ *```(\w*)$", page.read_text(encoding="utf-8"), re.M)[::2] for page in PAGES]
    assert {language for page in fences for language in page} <= {"cpp", "python", "sh", "text"}
