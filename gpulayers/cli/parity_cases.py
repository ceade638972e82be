"""Small CPU-against-GPU comparisons that between them run every family of kernels.

A layer with a kernel of its own needs no entry here: it states a `_parity_case` in its class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import gpulayers as gl

from ..core import trees
from ..cuda import planner
from ..cuda.devices import Device
from ..cuda.planner import selection
from ..distributed.replica import exchanges
from ..functional.casting import converted

Check = Callable[[], None]


class Case(NamedTuple):
    family: str
    variant: str
    run: Check


def cases(device: Device) -> Iterator[Case]:
    yield from _convolutions(device)
    for name in sorted(vars(gl)["__all__"]):
        if isinstance(kind := getattr(gl, name), type) and "_parity_case" in vars(kind):
            arguments, shapes = vars(kind)["_parity_case"]
            yield Case(name, "float32", functools.partial(_layer, functools.partial(kind, *arguments), shapes))
    for mode, border, rank in ("bilinear", "zeros", 3), ("bicubic", "reflection", 2):
        warp = functools.partial(gl.functional.grid_sample, mode=mode, padding_mode=border)
        shapes = [(2, 3, 4, 5, 6)[: rank + 2], (2, *(3, 2, 7)[-rank:], rank)]
        yield Case("grid_sample", f"{mode}, float32", functools.partial(_function, warp, shapes))
    yield Case("indexing", "float32", functools.partial(_function, lambda x: x[[0, 2, 0, 0]], [(3, 5)]))
    attention = functools.partial(gl.functional.scaled_dot_product_attention, is_causal=True)
    yield Case("attention", "float32", functools.partial(_function, attention, [(2, 5, 4), (2, 7, 4), (2, 7, 3)]))
    yield from _blocks(device)
    yield Case("casting", "float16", functools.partial(_on_both, _casting))
    yield Case("gradient of indexing", "float32", functools.partial(_on_both, _indexing))
    yield Case("int8 convolution", "", functools.partial(_on_both, _int8))
    for loss in (gl.CrossEntropyLoss, gl.DiceLoss, gl.MSELoss, gl.FocalLoss):
        yield Case(f"{loss.__name__} and Adam", "float32", functools.partial(_on_both, _step, loss))
    yield Case("packing for all-reduce", "float32", functools.partial(_on_both, _packing))


def _convolutions(device: Device) -> Iterator[Case]:
    def dense() -> gl.Module:
        return gl.VolumetricConvolution(32, 24, 3, 3, 3, pad_t=1, pad_w=1, pad_h=1)

    def dilated() -> gl.Module:
        return gl.SpatialDilatedConvolution(3, 20, 3, 3, 2, 2, 2, 2, 2, 3)

    def depthwise() -> gl.Module:
        return gl.Conv3d(3, 3, 3, padding=1, groups=3)

    def folded() -> gl.Module:
        return gl.Sequential(layer := dense(), gl.BatchNorm3d(len(layer.weight)), gl.SiLU()).eval()

    def strided() -> gl.Module:
        return gl.Conv2d(9, 10, 3, 2, 1)

    volume, image = (1, 32, 2, 3, 16), (2, 3, 9, 13)
    checks = [
        *(("unfold", "3-D", dense, volume, kind) for kind in ("float32", "float64", "float16", "bfloat16")),
        ("unfold", "dilated", dilated, image, "float32"),
    ]
    if device.capability >= planner.LEAST_CAPABILITY:
        checks += [
            *(("implicit-gemm", "3-D", dense, volume, kind) for kind in ("float32", "tf32", "float64", "bfloat16")),
            ("implicit-gemm", "dilated", dilated, image, "float16"),
            ("halo", "3-D", dense, (1, 32, 2, 3, 32), "float16"),
            ("halo", "two phases", strided, (2, 9, 5, 16), "float16"),
            ("lines", "3-D", dense, (1, 32, 2, 3, 32), "float16"),
            ("lines", "strided", strided, (2, 9, 5, 15), "bfloat16"),
            ("lines", "folding", folded, (1, 32, 2, 3, 32), "float16"),
            ("gemm", "patches", lambda: gl.Conv2d(3, 20, 4, 4), (2, 3, 8, 12), "float16"),
            ("direct", "depthwise", depthwise, (1, 3, 3, 5, 9), "float32"),
            ("direct", "unrolled", depthwise, (1, 3, 32, 64, 104), "float32"),
        ]
    for algorithm, name, make, shape, kind in checks:
        run = functools.partial(_convolution, algorithm, make, shape, kind)
        yield Case(f"{algorithm} convolution", f"{name}, {kind}", run)


def _convolution(algorithm: str, make: Callable[[], gl.Module], shape: tuple[int, ...], kind: str) -> None:
    def first_of_its_family(request: planner.Request, device: Device) -> planner.Plan:
        if algorithm == "halo":  # the planner keeps these for large layers
            plans = planner.halo_plans(request, device)
            return min(plans, key=lambda plan: (plan.fold, "phases2" not in plan.name))
        if algorithm == "lines":
            return planner.line_plans(request, device)[0]
        return next(plan for plan in planner.candidates(request, device) if plan.algorithm == algorithm)

    with selection.forced(first_of_its_family), gl.options(allow_tf32=kind == "tf32"):
        _layer(lambda: make().to(dtype=kind.replace("tf32", "float32")), shape)


def _blocks(device: Device) -> Iterator[Case]:
    """Normalizations and activations that are computed together, or while a convolution packs them."""

    def block(activation: Callable[[], gl.Module], kind: str) -> gl.Module:
        steps = [
            [gl.Conv2d(16, 16, 3, padding=1), norm, activation()] for norm in (gl.BatchNorm2d(16), gl.GroupNorm(2, 16))
        ]
        return gl.Sequential(*steps[0], *steps[1]).to(dtype=kind)

    def run(activation: Callable[[], gl.Module], kind: str, width: int) -> None:
        batch = 2 if kind == "float32" else 1  # the half types' kernels take sums only within one sample
        with selection.forced(lambda request, _: next(reversed(planner.packed_plans(request, device)), None)):
            _layer(functools.partial(block, activation, kind), (batch, 16, 3, width))

    for activation, kind, width in ((gl.ReLU, "float32", 5), (gl.LeakyReLU, "float32", 8), (gl.SiLU, "float16", 8)):
        yield Case("fused block", f"{activation.__name__}, {kind}", functools.partial(run, activation, kind, width))

    def skipping() -> gl.Module:
        source = gl.Input()
        skip = gl.Sequential(gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.SiLU())(source)
        return gl.Graph(source, gl.CAddTable()([gl.Upsample(scale_factor=2)(gl.MaxPool2d(2)(skip)), skip]))

    def head() -> gl.Module:
        return gl.Sequential(gl.Conv1d(3, 4, 1, bias=False), gl.BatchNorm1d(4), gl.SiLU(), gl.Conv1d(4, 2, 1))

    yield Case("fused pooling and sum", "float32", functools.partial(_layer, skipping, (1, 2, 8, 16)))
    yield Case("fused head", "float32", functools.partial(_layer, head, (1, 3, 2**16)))


def _random(shape: Any) -> Any:
    rng = np.random.default_rng(0)
    return trees.apply(lambda sizes: rng.standard_normal(sizes, np.float32), shape)


def _layer(make: Callable[[], gl.Module], shapes: Any) -> None:
    with gl.use_backend("numpy"):
        layer = make()
    gl.testing.check_parity(layer, _random(shapes))


def _function(function: Callable[..., Any], shapes: list[Any]) -> None:
    gl.testing.check_parity(function, *_random(shapes))


def _on_both(compute: Callable[..., list[Any]], *arguments: Any) -> None:
    results = []
    for backend in ("numpy", "cupy"):
        with gl.use_backend(backend):
            gl.seed(0)
            results.append(np.concatenate([gl.to_numpy(array).ravel() for array in compute(*arguments)]))
    np.testing.assert_allclose(results[1], results[0], rtol=1e-4, atol=1e-6, equal_nan=False)


def _casting() -> list[Any]:
    return [converted(gl.asarray(_random((3, 11))), np.dtype(np.float16))]


def _indexing() -> list[Any]:
    x, picks = gl.asarray(_random((3, 11))), gl.asarray(np.array([2, 0, 2, 2]))
    return [gl.vjp(lambda x: x[picks], x)[1](gl.asarray(_random((4, 11))))[0]]


def _int8() -> list[Any]:
    return [gl.Conv2d(3, 5, 3, padding=1).quantize()(gl.asarray(_random((2, 3, 4, 5))))]


def _step(make_loss: Callable[[], Any]) -> list[Any]:
    model, loss, x = gl.Conv1d(3, 3, 1), make_loss(), gl.asarray(_random((2, 3, 9)))
    target = abs(x) / 4 if isinstance(loss, gl.MSELoss | gl.FocalLoss) else gl.asarray(np.arange(18).reshape(2, 9) % 3)
    optimizer = gl.optim.Adam(model, lr=0.1, max_grad_norm=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model.backward(x, loss.backward(model(x), target))
        optimizer.step()
    return [loss(model(x), target), *model.parameters()[0], *model.parameters()[1]]


def _packing() -> list[Any]:
    arrays = [gl.asarray(array) for array in _random([(5,), (2, 3)])]
    flat = exchanges.of(arrays[0]).Flat([(array, True) for array in arrays], arrays[0].dtype, 0)
    flat.pack(3)
    packed = flat.buffer.copy()
    flat.unpack()
    return [packed, *arrays]
