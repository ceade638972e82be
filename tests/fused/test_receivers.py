"""Kernels that do a neighbour's work on their way: heads, pooling, and the epilogue of an input gradient."""

from unittest import mock

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.cuda import planner
from gpulayers.cuda.planner import selection, summing_order, tile_schedule
from gpulayers.functional import convolution, normalization
from gpulayers.specs.pending import GradientSums, Pending, Receiver
from tests.fused.support import on_device, operands, problem_of, request_of
from tests.fused.test_packing import packed_wherever_possible, term_of
from tests.support.fusion import assert_same, in_plain_order, launches, random, results, shaken, unfused

pytestmark = pytest.mark.usefixtures("device")


def assert_near(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        one, other = gl.to_numpy(one).astype(float), gl.to_numpy(other).astype(float)
        assert np.abs(one - other).max() <= tolerance * np.abs(other).max()


def block(channels, width, stride=1, norm=gl.BatchNorm2d):
    return gl.Sequential(gl.Conv2d(channels, width, 3, stride, 1, bias=False), norm(width), gl.LeakyReLU(0.25))


@pytest.mark.parametrize(
    ("stride", "groups", "sets", "workspace", "wgmma"),
    [
        (1, 1, (1, 40), 2**28, False),
        (1, 2, (3, 5), 2**28, True),
        (2, 1, (3, 40), 2**28, False),
        (1, 1, (3, 40), 2**13, False),
    ],
    ids=["batch", "groups", "phases", "parts"],
)
def test_an_input_gradient_includes_its_addend_and_leaves_its_sums(stride, groups, sets, workspace, wgmma):
    """The rows and bricks are ragged, and the addend is some channels of a larger array."""
    problem = problem_of((3, 40, 7, 264), (16 * groups, 40 // groups, 3, 3), stride, 1, groups=groups)
    _, weight, _, grad_output = on_device(operands(problem, "float16"))
    term = term_of(problem.input_shape, "float16", sets, False)._replace(sums=GradientSums())
    addend, found = random(3, 44, 7, 264).astype("float16")[:, 3:43], []

    def gradient(receiver):
        found.append(convolution.gradients(problem, Pending.of(grad_output), weight=weight, receiver=receiver)[0])
        found.append(normalization.gradient_sums(term._replace(grad=found[-1])))

    def plan(request, device):
        plans = sorted(
            planner.halo_plans(request, device, True), key=lambda plan: (plan.uses_wgmma != wgmma, plan.tile.shape)
        )
        return next(plan for plan in plans if tile_schedule.can_receive(planner.jobs_of(request, plan, device)[0]))

    with gl.options(workspace_bytes=workspace), selection.forced(plan):
        counts = launches(gradient, Receiver(addend, term))
        gradient(None)
    assert counts["halo_correlate_received"] >= 1 + (workspace < 2**28)
    assert not counts["gradient_sums"]
    assert_same([gl.to_numpy(found[0])], [gl.to_numpy(found[2] + addend)])
    assert_near(found[1], normalization.gradient_sums(term._replace(grad=found[0].copy())), 1e-5)


class Skipping(gl.Module):
    """The skip is the join's second half, and its activation is a function."""

    def __init__(self):
        self.conv, self.norm = gl.Conv2d(16, 16, 3, 1, 1, bias=False), gl.GroupNorm(4, 16)
        self.down, self.up, self.last = block(16, 16, 2), gl.ConvTranspose2d(16, 16, 2, 2), gl.Conv2d(32, 16, 3, 1, 1)

    def forward(self, x):
        skip = gl.functional.leaky_relu(self.norm(self.conv(x)), 0.25)
        return self.last(np.concatenate([self.up(self.down(skip)), skip], 1))


@pytest.mark.parametrize("frozen", ["", "down", "norm", "up", "last"])
def test_a_free_form_unet_has_no_pass_of_its_own_for_sums(frozen):
    model, x = shaken(Skipping()), random(1, 16, 8, 16)
    if frozen:
        getattr(model, frozen).freeze()
    with gl.options(compute_dtype="float16"), packed_wherever_possible():
        expected = unfused(results, model, x)
        with in_plain_order():
            assert_same(results(model, x), expected)
        counts = launches(results, model, x)
        assert_near(found := results(model, x), expected, 4e-3)
        assert_same(results(gl.Recompute(model), x), found)
    assert counts["halo_correlate_received"]
    assert not counts["gradient_sums"]


def test_sums_are_taken_anew_if_a_third_gradient_is_added():
    source = gl.Input()
    value = block(16, 16)(source)
    readers = [gl.Conv2d(16, 16, 3, 1, 1, bias=False)(value) for _ in range(3)]
    model, x = shaken(gl.Graph(source, gl.CAddTable()(readers))), random(1, 16, 8, 16)
    with gl.options(compute_dtype="float16"), packed_wherever_possible():
        assert launches(results, model, x)["gradient_sums"] == 1
        with mock.patch("gpulayers.module.forward.ForwardPass.measures", False):
            assert_same(results(model, x), unfused(results, model, x))


@pytest.mark.parametrize(
    "reader",
    [
        lambda: gl.Conv2d(4, 4, 3, 1, 1),
        lambda: gl.Conv2d(4, 4, 3, 1, 1, padding_mode="reflect"),
        lambda: gl.MaxPool2d(3, 1, 1),
    ],
    ids=["conv", "reflect", "pool"],
)
@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (4, 4, 8)])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_residual_gradient_is_added_whatever_the_kernels_can_do(reader, shape, dtype):
    source = gl.Input()
    value = gl.Conv2d(4, 4, 1)(source)
    model, x = gl.Graph(source, [gl.CAddTable()([reader()(value), value]), source]), random(*shape)
    model = gl.Sequential(model, gl.CAddTable())
    with gl.options(compute_dtype=dtype):
        assert_same(results(model, x), unfused(results, model, x))


def test_tuning_keeps_the_order_of_the_sums(device):
    problem = problem_of((2, 32, 64, 64, 64), (32, 32, 3, 3, 3), padding=1)
    plain = planner.Request(**vars(request_of(problem, "grad_input", "float16")) | {"arrives_packed": True})
    layout = Receiver(term=term_of((2, 32, 1), "float16", (2, 32), False)).layout()
    summed = planner.Request(**vars(plain) | {"receiving": layout})
    best = planner.packed_plans(plain, device)[-1]
    assert plain.description != summed.description
    assert len({plan.tile.shape.columns for plan in summing_order.alike(plain, best, device)}) > 1
    assert len({plan.tile.shape.columns for plan in summing_order.alike(summed, best, device)}) == 1


@pytest.mark.parametrize(
    ("dtype", "window"), [("float16", (2,)), pytest.param(None, (3, 2, 1), marks=pytest.mark.sweep)]
)
def test_pooling_reads_a_pending_skip_and_adds_its_other_gradient(dtype, window):
    """Six volumes leave a slab half empty, and the ReLU makes ties."""
    source = gl.Input()
    skip = gl.Sequential(gl.Conv2d(2, 3, 1), gl.InstanceNorm2d(3, affine=True), gl.ReLU())(source)
    low = gl.Upsample(scale_factor=2)(gl.MaxPool2d(*window)(skip))
    model, x = shaken(gl.Graph(source, gl.JoinTable(1)([low, skip]))), random(2, 2, 36, 44)
    with gl.options(compute_dtype=dtype):
        assert_same(results(model, x), unfused(results, model, x))
        pooled = gl.Graph(source, gl.MaxPool2d(*window)(skip))
        assert not launches(pooled, x)["normalize"]


@pytest.fixture
def small_heads(monkeypatch):
    monkeypatch.setattr("gpulayers.cuda.ops.conv.head._LEAST_POSITIONS", 0)


@pytest.mark.usefixtures("small_heads")
@pytest.mark.parametrize(
    ("before", "filters", "dtype", "frozen"),
    [
        (lambda: [gl.BatchNorm2d(12), gl.ReLU()], 3, None, None),
        (lambda: [gl.BatchNorm2d(12), gl.ReLU()], 3, None, -1),
        (lambda: [gl.ReLU()], 3, None, None),
        pytest.param(lambda: [gl.GroupNorm(2, 12), gl.GELU()], 1, None, None, marks=pytest.mark.sweep),
        (lambda: [gl.InstanceNorm2d(12, affine=True), gl.LeakyReLU()], 8, "float16", None),
    ],
)
def test_a_head_reads_its_input_in_place(before, filters, dtype, frozen):
    model = shaken(
        gl.Sequential(gl.Conv2d(2, 12, 1, bias=False), *before(), gl.Conv2d(12, filters, 1, bias=filters > 1))
    )
    x = random(2, 2, 52, 84)
    if frozen:
        model[frozen].freeze()
    with gl.options(compute_dtype=dtype):
        counts = launches(results, model, x)
        assert_near(found := results(model, x), unfused(results, model, x), 2e-3 if dtype else 2e-5)
        assert_same(results(model, x), found)
        assert launches(model.eval(), x)["head_forward"] == 1
    assert (counts["head_forward"], counts["head_gradients"]) == (1, not frozen)
    assert (counts["normalize"], counts["gradient_sums"]) == (0, bool(frozen))


@pytest.mark.usefixtures("small_heads")
def test_a_head_adds_the_gradient_of_deep_supervision_and_is_named_in_a_profile():
    source = gl.Input()
    value = gl.Sequential(gl.Conv2d(2, 4, 1, bias=False), gl.BatchNorm2d(4), gl.ReLU())(source)
    model = shaken(gl.Graph(source, gl.JoinTable(1)([gl.Conv2d(4, 3, 1).set_name("side")(value), value])))
    with gl.profile() as profile:
        found = results(model, x := random(2, 2, 4, 8))
    assert_near(found, unfused(results, model, x), 2e-5)
    rows = {(row.layer.removeprefix("Graph."), row.phase) for row in profile.rows if row.algorithm == "head"}
    assert rows >= {("side (Conv2d)", "forward/conv"), ("side (Conv2d)", "backward/conv_grad_weight")}


def unet_with_a_head():
    tail = gl.BatchNorm2d(16), gl.LeakyReLU(), gl.Conv2d(16, 8, 1)
    return shaken(gl.Sequential(Skipping(), *tail)), random(1, 16, 8, 16)


@pytest.mark.usefixtures("small_heads")
def test_a_captured_step_gives_the_same_bits_and_skips_an_overflow():
    def trained(captures):
        gl.seed(0)
        model, x = unet_with_a_head()
        optimizer = gl.optim.SGD(model, 0.1, loss_scale=gl.optim.DynamicLossScale(2.0**24, backoff_factor=2.0**-14))

        def step(x, target):
            return optimizer.minimize(lambda: gl.MSELoss()(model(x), target))

        batch = x, random(1, 8, 8, 16, seed=1)
        step = gl.capture(step, *batch, model=model, optimizer=optimizer) if captures else step
        step(*batch), step(*batch)
        assert optimizer.skipped_steps == 1
        return [gl.to_numpy(value) for value in model.state_dict().values()]

    with gl.options(compute_dtype="float16"), packed_wherever_possible():
        assert_same(trained(True), trained(False))


@pytest.mark.usefixtures("small_heads")
def test_tuning_tries_receivers_and_seams_and_keeps_the_bits(monkeypatch):
    monkeypatch.setattr(selection, "gains_by_packing", lambda *_: True)
    monkeypatch.setattr(selection, "tuned", {})
    model, x = unet_with_a_head()
    with gl.options(compute_dtype="float16", workspace_bytes=2**26):  # options for which no plan is remembered
        before = results(model, x)
        found = gl.autotune(model, x, candidates=1)
        assert any("summed" in description for _, description in selection.tuned)
        assert not any(each.discarded for each in found)
        assert_same(results(model, x), before)
    selection.forget_tuning()
