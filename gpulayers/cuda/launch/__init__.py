"""The one place where kernels are compiled and launched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cupy
from cupy import ndarray

from ...core.caching import cached
from ...core.dtypes import DType
from ...specs.windows import ceil_div
from .. import devices, sources
from . import signatures
from .graphs import Graph, recording

__all__ = ["BLOCK", "DEVICE_THREADS", "Graph", "Kernel", "Launch", "cached", "kernel"]

BLOCK = 256
# Enough resident threads to fill a large GPU. Fixed, so that the order of sums depends on shapes alone.
DEVICE_THREADS = 132 * 2048
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)

Extent: TypeAlias = int | tuple[int, ...]
Launch: TypeAlias = Callable[..., None]

# Every launch ends here.
enqueue = cupy.RawKernel.__call__
_current_device = cupy.cuda.runtime.getDevice


class Kernel:
    """One specialisation of a kernel, compiled at its first launch. Get it from `kernel`."""

    def __init__(self, file: str, name: str, constants: sources.Constants, flags: tuple[str, ...]) -> None:
        self.file, self.name, self.constants, self.flags = file, name, constants, (*sources.FLAGS, *flags)
        self._parameters = signatures.parse(sources.read(file), name, constants)
        self._functions: dict[int, cupy.RawKernel] = {}
        self._with_all_shared_memory: dict[int, cupy.RawKernel] = {}

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0) -> None:
        """Launches on the current device and stream. A struct is given as a mapping or an object with its members."""
        self.prepared(grid, block, shared_bytes=shared_bytes)(*arguments)

    def for_each(self, count: int, *arguments: Any) -> None:
        """Launches a kernel that goes over `count` items with FOR_EACH."""
        self.prepared_for_each(count)(*arguments)

    def prepared_for_each(self, count: int, *values: Any) -> Launch:
        """`for_each`, as a prepared launch."""
        return self.prepared(min(ceil_div(count, BLOCK), 8 * DEVICE_THREADS // BLOCK), BLOCK, *values)

    def prepared(self, grid: Extent, block: Extent, *values: Any, shared_bytes: int = 0) -> Launch:
        """A launch that lacks only its leading arguments, the arrays. It serves any device.

        The other `values` are converted once, since that takes longer than many kernels take to run.
        """
        blocks, threads = (extent if isinstance(extent, tuple) else (extent,) for extent in (grid, block))
        if any(extent > most for extent, most in zip(blocks, _MOST_BLOCKS, strict=False)):
            raise ValueError(f"{self.name} needs the grid {blocks}, beyond CUDA's limit of {_MOST_BLOCKS}")
        count = max(len(self._parameters) - len(values), 0)
        leading, last = self._parameters[:count], self._converted(self._parameters[count:], values, None)
        types = [parameter.dtype for parameter in leading]
        only_arrays = all(parameter.is_pointer for parameter in leading)
        is_empty = 0 in blocks  # CuPy would launch one block
        functions = self._with_all_shared_memory if shared_bytes else self._functions

        def launch(*arguments: Any) -> None:
            device = _current_device()
            # The usual case is recognised here. `_converted` knows all others, and what to say of a wrong argument.
            is_usual = only_arrays and len(arguments) == count and recording.get() is None
            for array, dtype in zip(arguments, types):  # noqa: B905  (the keyword costs as much as a check)
                if array is not None and not (
                    type(array) is ndarray
                    and (dtype is None or array.dtype == dtype)
                    and array._c_contiguous  # `flags` would build an object, and take longer than all the rest
                    and array.data.device_id == device
                ):
                    is_usual = False
            if not is_usual:
                arguments = self._converted(leading, arguments, device)
            if not is_empty:
                function = functions[device] if device in functions else self._loaded(device, shared_bytes)
                enqueue(function, blocks, threads, arguments + last, shared_mem=shared_bytes)

        return launch

    def compile(self) -> cupy.RawKernel:
        """Loads the kernel on the current device, from CuPy's disk cache if it is there."""
        device = _current_device()
        if device not in self._functions:
            module = _module(sources.specialized(self.file, self.constants), self.flags)
            self._functions[device] = module.get_function(self.name)
        return self._functions[device]

    def _loaded(self, device: int, shared_bytes: int) -> cupy.RawKernel:
        function = self.compile()
        if shared_bytes:
            # The limit reserves nothing. Set to each launch's need, it could fall just before another thread's launch.
            function.max_dynamic_shared_size_bytes = devices.current().shared_bytes - function.shared_size_bytes
            self._with_all_shared_memory[device] = function
        return function

    def _converted(
        self, parameters: Sequence[signatures.Parameter], values: Sequence[Any], device: int | None
    ) -> tuple[Any, ...]:
        if surplus := len(values) - len(parameters):
            wanted = len(self._parameters)
            raise TypeError(f"{self.name} takes {wanted} arguments, got {wanted + surplus}")
        converted = []
        try:
            for parameter, value in zip(parameters, values, strict=True):
                converted.append(parameter.argument(value, device))
        except (TypeError, ValueError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None
        return tuple(converted)


@functools.cache
def kernel(file: str, name: str, flags: tuple[str, ...] = (), /, **constants: int | DType) -> Kernel:
    """The kernel `name` of kernels/`file`, with each constant defined as a macro. `flags` go to NVRTC."""
    return Kernel(file, name, constants, flags)


@functools.cache
def _module(source: str, flags: tuple[str, ...]) -> cupy.RawModule:
    return cupy.RawModule(code=source, options=flags)
