"""Chooses how a pass of a convolution is computed. Pure functions of the problem and a description of the device."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from ...core import dtypes
from ...core.dtypes import DType
from ...specs.pending import Receiving
from ...specs.windows import ConvProblem, ceil_div, round_up
from ..devices import Device
from . import direct_plan, line_choice, line_layout, line_shapes, tile_layout, tile_products, tile_shapes
from .line_shapes import LineTile
from .step_costs import SHUFFLED_RATE, memory_cost, overlapped
from .tile_costs import LAUNCH, job_cost, thrifty
from .tile_products import Product
from .tile_shapes import CHAIN_PRODUCTS, CHUNK_BYTES, SLIDING, UNIT_BYTES, Math, Run, Tile

PASSES = ("forward", "grad_input", "grad_weight")
LEAST_CAPABILITY = 80
# "auto" fuses only if that saves this share of the unfold path's cost, and this many clocks.
_CLEAR_SHARE, _CLEAR_CLOCKS = 0.15, 4 * LAUNCH
# Smaller passes take microseconds with any tile, so they keep to the usual ones and new sizes compile nothing.
_LEAST_SPECIALISED_FLOPS, _LEAST_SPECIALISED_ELEMENTS = 2**30, 2**24
# In shorter sums, the error of splitting float32 into TF32 halves would stand out against that of adding.
# Those are done in float64 or, where that is slow, in float32 without tensor cores.
_LEAST_SPLIT_TERMS = 192


@dataclasses.dataclass(frozen=True)
class Request:
    """One pass of a three-dimensional problem that is not empty, and the options that bear on it."""

    problem: ConvProblem
    pass_name: str
    dtype: DType
    allow_tf32: bool
    workspace_bytes: int
    arrives_packed: bool = False  # whether the caller packs x and the output gradient; see `packed_plans`
    measures: bool = False  # whether it would like the output's moments too
    receiving: Receiving | None = None  # what it would like done with a gradient
    seam: int = 0  # how many units of a packed x lie in an array of their own

    @property
    def takes_sums(self) -> bool:
        return bool(self.receiving and self.receiving.statistics_shape)

    @functools.cached_property
    def description(self) -> str:
        """Different for any two requests that tuning must tell apart."""
        problem, kind = self.problem, "tf32" if self.allow_tf32 else dtypes.name_of(self.dtype)
        sizes = " ".join(f"{name}={'x'.join(map(str, size))}" for name, size in vars(problem.window).items())
        counts = f"batch={problem.batch} channels={problem.channels} filters={problem.filters} groups={problem.groups}"
        fusing = " packed" * self.arrives_packed + " measured" * self.measures + " summed" * self.takes_sums
        return f"{self.pass_name} {kind} {counts} {sizes} workspace={self.workspace_bytes}{fusing}"


@dataclasses.dataclass(frozen=True)
class Plan:
    """The algorithm is "unfold", "direct", "implicit-gemm" on the tile engine or the line kernels, or plain "gemm"."""

    algorithm: str
    tile: Tile | None = None
    fold: int = 0  # trailing axes whose taps count as channels
    usual: bool = True  # whether the kernel is one that no batch or volume size had a say in
    arrives_packed: bool = False  # whether it takes packed arrays of the whole batch; see `packed_plans`
    cost: float = dataclasses.field(default=0, compare=False)
    line_tile: LineTile | None = None

    @functools.cached_property
    def name(self) -> str:
        """Unique among a request's candidates."""
        if lines := self.line_tile:
            return f"{self.algorithm} half {lines.filters}x{16 * lines.line_tiles or 8 * lines.stretch} lines"
        if not (tile := self.tile):
            return self.algorithm
        size = f"{tile.shape.rows}x{tile.shape.columns}" + ("" if tile.halo else f"x{tile.steps}")
        extras = {"halo": tile.halo, "phases2": tile.run.phases > 1, f"fold{self.fold}": self.fold}
        extras |= {"sliding": tile.run.slides, "packed": self.arrives_packed, "wgmma": tile.warpgroups}
        return " ".join([self.algorithm, tile.math.name.lower(), size, *filter(extras.get, extras)])

    @property
    def uses_wgmma(self) -> bool:
        return bool(self.tile and self.tile.warpgroups)


@functools.lru_cache(maxsize=4096)
def choose(request: Request, algorithm: str, device: Device) -> Plan:
    """The plan for the option `algorithm`: "auto", "unfold" or "fused"."""
    if request.arrives_packed:
        return packed_plans(request, device)[0]
    unfold = Plan("unfold", cost=_unfold_cost(request, device))
    if algorithm == "unfold" or (algorithm == "auto" and unfold.cost < _CLEAR_CLOCKS):
        return unfold
    fused = [plan for plan in candidates(request, device) if plan.algorithm != "unfold"]
    if algorithm == "fused":
        if not fused:
            raise ValueError(f'algorithm="fused" cannot be used: {_why_not_fused(request, device)}; use "auto"')
        return fused[0]
    gains = fused and unfold.cost - fused[0].cost > max(_CLEAR_SHARE * unfold.cost, _CLEAR_CLOCKS)
    return fused[0] if gains else unfold


@functools.lru_cache(maxsize=64)
def candidates(request: Request, device: Device) -> tuple[Plan, ...]:
    """Every plan that computes the pass correctly, the most promising first."""
    plans = [Plan("unfold", cost=_unfold_cost(request, device))]
    if request.arrives_packed:
        return (*halo_plans(request, device, arrives_packed=True), *plans)
    small = request.problem.flops < _LEAST_SPECIALISED_FLOPS and request.problem.elements < _LEAST_SPECIALISED_ELEMENTS
    if device.capability >= LEAST_CAPABILITY and dtypes.is_float(request.dtype):
        if direct_plan.applies(request.problem, request.dtype, request.pass_name):
            plans.append(Plan("direct", cost=_direct_cost(request, device)))
        plans += _fitting(request, _plain_drafts(request, device), device)
        plans += [] if small else halo_plans(request, device) + line_plans(request, device)
    return tuple(sorted(plans, key=lambda plan: (small and not plan.usual, plan.cost)))


def halo_plans(request: Request, device: Device, arrives_packed: bool = False) -> list[Plan]:
    """The cheapest first. Only large passes have them among their candidates."""
    plans = _fitting(request, _halo_drafts(request, device, arrives_packed), device)
    return sorted(plans, key=lambda plan: plan.cost)


def line_plans(request: Request, device: Device) -> list[Plan]:
    """The same for the line kernels, which serve narrow layers in the half types."""
    if not dtypes.is_half(request.dtype):
        return []
    found = line_choice.layouts(
        line_shapes.Geometry(request.problem, request.pass_name), request.workspace_bytes, device
    )
    plans = (Plan("implicit-gemm", usual=False, cost=layout.cost, line_tile=tile) for tile, layout in found.items())
    return sorted(plans, key=lambda plan: plan.cost)


def layout_of(request: Request, plan: Plan, device: Device) -> line_layout.Layout | None:
    assert plan.line_tile
    geometry = line_shapes.Geometry(request.problem, request.pass_name)
    return line_choice.of_tile(geometry, plan.line_tile, request.workspace_bytes, device)


@functools.lru_cache(maxsize=1024)
def packed_plans(request: Request, device: Device) -> tuple[Plan, ...]:
    """For a caller that packs x and the output gradient itself, as (units, N, D, H, W, channels of a unit).

    The best plan, and then the best without wgmma. There is none where packing would mostly add zeros.
    """
    problem, unit = request.problem, UNIT_BYTES // request.dtype.itemsize
    positions = problem.batch * max(math.prod(problem.window.input), problem.window.positions)
    if device.capability < LEAST_CAPABILITY or not dtypes.is_float(request.dtype) or positions >= 2**31:
        return ()
    if 2 * (problem.filters if request.pass_name == "grad_input" else problem.channels) < unit * problem.groups:
        return ()
    plans = halo_plans(request, device, arrives_packed=True)
    return tuple(dict.fromkeys([*plans[:1], *[plan for plan in plans if not plan.uses_wgmma][:1]]))


def product_of(request: Request, plan: Plan) -> Product:
    assert plan.tile
    if request.pass_name != "grad_input":
        # Padding times an infinite gradient is NaN, which strict arithmetic must not lose by dropping a tap.
        return tile_products.forward(request.problem, not (plan.tile.reduces and plan.tile.math.is_strict))
    if plan.algorithm == "gemm":
        return tile_products.grad_patches(request.problem)
    return tile_products.grad_input(request.problem, plan.tile.run.phases > 1)


def jobs_of(request: Request, plan: Plan, device: Device) -> list[tile_layout.Job]:
    layer_bytes = request.problem.elements * request.dtype.itemsize
    return [thrifty(job, layer_bytes) for job in _roomy_jobs(request, plan, device)]


def is_possible(request: Request, plan: Plan, device: Device) -> bool:
    return all(job.is_possible for job in _roomy_jobs(request, plan, device))


def _roomy_jobs(request: Request, plan: Plan, device: Device) -> list[tile_layout.Job]:
    """Plans are ranked by these: saving memory takes a search, and changes a cost little."""
    assert plan.tile
    product = product_of(request, plan)
    return tile_layout.jobs(product, plan.tile, plan.fold, request.workspace_bytes, device, plan.arrives_packed)


def _fitting(request: Request, drafts: Iterator[Plan], device: Device) -> list[Plan]:
    """Those that fit the workspace or, if it is too small for any, the usual ones that come closest."""
    sized = []
    for plan in drafts:
        jobs = _roomy_jobs(request, plan, device)
        if all(job.is_possible for job in jobs):
            scratch_bytes = max((job.scratch_bytes for job in jobs), default=0)
            sized.append((scratch_bytes, dataclasses.replace(plan, cost=sum(map(job_cost, jobs)))))
    room = max(request.workspace_bytes, min((size for size, plan in sized if plan.usual), default=0))
    return [plan for size, plan in sized if size <= room]


def _plain_drafts(request: Request, device: Device) -> Iterator[Plan]:
    reduces, itemsize = request.pass_name == "grad_weight", request.dtype.itemsize
    for algorithm, product, fold in _formulations(request):
        for rank, kind in enumerate(_arithmetic(request, product, device)):
            usual = None if rank else tile_shapes.usual_shape(kind, product.rows)
            for tile in tile_shapes.tiles(reduces, kind, itemsize, device, _chains(request, kind, product, fold)):
                if _suits_rows(tile, product):
                    yield Plan(algorithm, tile, fold, usual=tile.shape == usual)
                    usual = None if tile.shape == usual else usual


def _halo_drafts(request: Request, device: Device, arrives_packed: bool) -> Iterator[Plan]:
    problem, reduces, itemsize = request.problem, request.pass_name == "grad_weight", request.dtype.itemsize
    in_place = reduces and not arrives_packed and problem.window.output[2] * itemsize % CHUNK_BYTES == 0
    ways = []
    for algorithm, product, fold in _formulations(request):
        if arrives_packed and fold == 3 and algorithm == "gemm":  # packed patches are not folded
            algorithm, fold = "implicit-gemm", 0
        if not fold and (arrives_packed or algorithm != "gemm"):
            ways.append((algorithm, product, Run() if reduces else tile_products.unrolled_run(product)))
            ways += [(algorithm, product, SLIDING)] * tile_products.may_slide(product)
    if request.pass_name == "grad_input" and (run := tile_products.interleaving_run(problem.window)):
        ways.append(("implicit-gemm", tile_products.grad_input(problem, True), run))
    for algorithm, product, run in ways:
        for kind in _arithmetic(request, product, device):
            for tile in tile_shapes.halo_tiles(reduces, kind, itemsize, device, run):
                if _suits_rows(tile, product):
                    way = dataclasses.replace(tile, chains=_chains(request, kind, product, 0), in_place=in_place)
                    yield Plan(algorithm, way, usual=False, arrives_packed=arrives_packed)


def _suits_rows(tile: Tile, product: Product) -> bool:
    """Tiles much higher than the product waste work, and halo tiles much lower copy each halo too often."""
    least = min(product.rows, 64) // 2 if tile.halo else 0
    return least <= tile.shape.rows < 2 * max(product.rows, 64 if tile.warpgroups and not tile.halo else 16)


def _chains(request: Request, kind: Math, product: Product, fold: int) -> bool:
    is_long = _summed_products(product, fold, request.dtype.itemsize) > CHAIN_PRODUCTS
    return kind.cuts and is_long and request.pass_name != "grad_weight"


def _summed_products(product: Product, fold: int, itemsize: int) -> int:
    """In one output or input gradient, with the zeros that fill its units."""
    walked, folded = math.prod(product.most_taps[: 3 - fold]), math.prod(product.most_taps[3 - fold :])
    return round_up(product.channels * folded, UNIT_BYTES // itemsize) * walked


def _formulations(request: Request) -> Iterator[tuple[str, Product, int]]:
    problem, window = request.problem, request.problem.window
    patches = tile_products.has_patches(window)
    if request.pass_name == "grad_input":
        if patches:
            yield "gemm", tile_products.grad_patches(problem), 0
        if patches and window.taps > 8:  # it would have a phase for each tap
            return
        product = tile_products.grad_input(problem)
    else:
        strict = request.dtype.itemsize > 2 and not (request.allow_tf32 and request.dtype == dtypes.FLOAT32)
        product = tile_products.forward(problem, not (request.pass_name == "grad_weight" and strict))
        if patches:
            yield "gemm", product, 3
            if tile_products.has_unit_patches(product, UNIT_BYTES // request.dtype.itemsize):
                yield "gemm", product, 1
            return
    yield "implicit-gemm", product, 0
    # Folding serves few channels. Folding everything also bounds the packed copy, however far apart taps lie.
    folds = [fold for fold in (1, 2, 3) if window.kernel[-fold] > 1]
    for fold in folds if product.channels < 32 else folds[-1:]:
        yield "implicit-gemm", product, fold


def _arithmetic(request: Request, product: Product, device: Device) -> list[Math]:
    if request.dtype != dtypes.FLOAT32:
        return [Math.HALF if dtypes.is_half(request.dtype) else Math.DOUBLE]
    if request.allow_tf32:
        return [Math.TF32]
    terms = product.channels * math.prod(product.most_taps)
    if request.pass_name == "grad_weight":
        terms = product.batch * math.prod(product.target)
    if terms < _LEAST_SPLIT_TERMS:
        return [Math.DOUBLE if device.rates.double > SHUFFLED_RATE else Math.SINGLE]
    return [Math.SPLIT, Math.DOUBLE] if device.rates.double >= device.rates.single else [Math.SPLIT]


def _unfold_cost(request: Request, device: Device) -> float:
    """Writing the columns, then a product by cuBLAS that reads them; or the reverse for the input gradient."""
    problem, dtype, rates, window = request.problem, request.dtype, device.rates, request.problem.window
    filters, rows = problem.filters // problem.groups, math.prod(problem.weight_shape[1:])
    wide_size = dtypes.accumulator(dtype).itemsize
    columns = problem.batch * problem.groups * rows * window.positions * (not window.is_pointwise)
    columns *= wide_size if request.pass_name == "grad_input" else dtype.itemsize
    pieces = max(1, ceil_div(columns, request.workspace_bytes))

    rate = {2: rates.half, 4: rates.half / 2 if request.allow_tf32 else rates.single}.get(dtype.itemsize, rates.double)
    arithmetic = problem.flops / 2 / (0.75 * rate * device.multiprocessors) * round_up(filters, 32) / filters
    if rate > rates.single and window.positions * dtype.itemsize % 16:  # cuBLAS's best kernels need aligned rows
        arithmetic *= 2
    moved = columns + problem.elements * dtype.itemsize
    if request.pass_name == "forward":  # the bias is written first, and the product added to it
        moved += 2 * math.prod(problem.output_shape) * dtype.itemsize
    moving = memory_cost(device, moved)
    if request.pass_name == "grad_weight":  # one product for each sample, whose few tiles may leave the device idle
        moving += memory_cost(device, 2 * problem.batch * math.prod(problem.weight_shape) * wide_size)
        tiles = ceil_div(problem.batch, pieces) * problem.groups * ceil_div(filters, 64) * ceil_div(rows, 64)
        arithmetic *= max(1, device.multiprocessors / (4 * tiles))
        moving = max(moving, moved / (tiles * rates.cache))  # all operands pass through those few multiprocessors
    unfolding = memory_cost(device, 1.25 * columns)
    return (1 + 2 * pieces) * LAUNCH + unfolding + overlapped(arithmetic, moving)


def _direct_cost(request: Request, device: Device) -> float:
    rate = device.rates.single if request.dtype.itemsize < 8 else max(device.rates.double / 2, 2)
    arithmetic = request.problem.flops / 2 / (0.4 * rate * device.multiprocessors)
    return LAUNCH + overlapped(arithmetic, memory_cost(device, request.problem.elements * request.dtype.itemsize))


def _why_not_fused(request: Request, device: Device) -> str:
    if not dtypes.is_float(request.dtype):
        return f"there is no fused convolution of {request.dtype}"
    if device.capability < LEAST_CAPABILITY:
        return f"fused kernels need sm_{LEAST_CAPABILITY} or later, and {device.name} is sm_{device.capability}"
    return f"one filter of the weight {request.problem.weight_shape} is too large to pack (the limit is 1 GiB)"
