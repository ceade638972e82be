"""Runs `gpulayers check`, and then builds machine code for every kernel that it launched.

The simulator stops at PTX, so only this finds an instruction that the GPU lacks.
"""

import cupy
import pytest

from gpulayers import cli
from gpulayers.cuda import devices, sources
from tests.support.launches import watch_kernels


def assembler_error(kernel, capability):
    """What NVRTC objects to, or an empty text."""
    nvrtc, flags = cupy.cuda.nvrtc, [*kernel.flags, "-default-device"]
    if not any(flag.startswith("-arch") for flag in flags):
        flags.append(f"-arch=sm_{capability}")
    program = nvrtc.createProgram(sources.specialized(kernel.file, kernel.constants), kernel.file, (), ())
    try:
        nvrtc.compileProgram(program, flags)
    except nvrtc.NVRTCError:
        return f"{kernel.file} with {kernel.constants}: {nvrtc.getProgramLog(program)[:1000]}"
    finally:
        nvrtc.destroyProgram(program)
    return ""


if __name__ == "__main__":
    launched = watch_kernels(pytest.MonkeyPatch())
    assert cli.main(["check", "--require-gpu"]) == 0
    modules = {(sources.specialized(kernel.file, kernel.constants), kernel.flags): kernel for kernel in launched()}
    errors = [error for kernel in modules.values() if (error := assembler_error(kernel, devices.current().capability))]
    assert not errors, "\n".join(errors)
    print(f"assembled {len(modules)} modules")
