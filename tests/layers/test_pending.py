"""Pending values give the bits of one kernel for each layer, however the model is written and whoever reads them."""

import numpy as np
import pytest

import gpulayers as gl
from tests.support.fusion import assert_same, launches, random, results, shaken, unfused

pytestmark = pytest.mark.usefixtures("cuda")

NORMS = {
    "batch": gl.BatchNorm2d,
    "instance": lambda channels: gl.InstanceNorm2d(channels, affine=True),
    "group": lambda channels: gl.GroupNorm(2, channels),
}


class Block(gl.Module):
    def __init__(self, *layers):
        self.layers = list(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def graph(*layers):
    x = source = gl.Input()
    for layer in layers:
        x = layer(x)
    return gl.Graph(source, x)


@pytest.mark.parametrize(
    ("norm", "activation", "dtype", "training"),
    [
        ("batch", gl.ReLU, None, True),
        ("batch", gl.ReLU, None, False),
        ("instance", gl.LeakyReLU, "bfloat16", True),
        ("group", gl.SiLU, None, True),
        ("group", gl.Tanh, "bfloat16", True),
    ],
)
def test_a_normalization_and_its_activation_are_one_kernel(norm, activation, dtype, training):
    model = shaken(gl.Sequential(gl.Conv2d(2, 6, 1), NORMS[norm](6), activation())).train(training)
    x = random(3, 2, 5, 7)
    with gl.options(compute_dtype=dtype):
        assert_same(results(model, x), unfused(results, model, x))
        assert not launches(results, model, x).keys() & {"activate", "activation_gradient"}
        gl.testing.check_parity(model, x)


@pytest.mark.parametrize(("training", "dtype"), [(False, None), (True, "bfloat16")])
def test_a_sum_computes_its_two_terms_on_the_way(training, dtype):
    def normalized(value, norm=gl.BatchNorm2d):
        return norm(4)(gl.Conv2d(4, 4, 1)(value))

    source = gl.Input()
    value = gl.CAddTable()([normalized(source, NORMS["group"]), normalized(source)])
    model, x = gl.Graph(source, gl.CAddTable()([normalized(source), gl.ReLU()(value)])), random(3, 4, 5, 7)
    both = gl.Graph(source, gl.CAddTable()([gl.ReLU()(normalized(source)), gl.LeakyReLU()(normalized(source))]))
    with gl.options(compute_dtype=dtype):
        for each, computed in ((shaken(model).train(training), 0), (shaken(both).train(training), 1)):
            assert_same(results(each, x), unfused(results, each, x))
            assert launches(each, x)["normalize"] == computed


@pytest.mark.parametrize("form", [graph, Block])
def test_every_form_of_model_makes_the_same_launches(form):
    layers, x = [gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ReLU(), gl.Conv2d(4, 4, 1)], random(3, 2, 5, 7)
    assert launches(results, form(*layers), x) == launches(results, gl.Sequential(*layers), x)
    assert_same(results(form(*layers), x), results(gl.Sequential(*layers), x))


class Skipping(gl.Module):
    def __init__(self):
        self.conv, self.norm, self.up = gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ConvTranspose2d(4, 4, 1)
        self.idle = gl.Sequential(gl.Dropout(0.0), gl.Identity())

    def forward(self, x):
        skip = gl.functional.leaky_relu(self.idle(self.norm(self.conv(x))), 0.2)
        return np.concatenate([gl.functional.relu(self.up(skip)), skip, self.up(skip)], 1)


def test_functions_and_idle_layers_leave_a_value_pending():
    model, x = shaken(Skipping()), random(3, 2, 4, 6)
    assert_same(results(model, x), unfused(results, model, x))
    assert not launches(results, model, x).keys() & {"activate", "activation_gradient"}
    gl.testing.check_parity(model, x)


def test_a_module_that_is_recomputed_gives_the_same_bits():
    block, x = shaken(Block(gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ReLU(), gl.Conv2d(4, 4, 1))), random(3, 2, 5, 7)
    assert_same(results(gl.Recompute(block), x), results(block, x))


def test_a_profile_names_every_layer():
    model, x = gl.Sequential(gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ReLU(), gl.MaxPool2d(2)), random(3, 2, 4, 6)
    with gl.profile() as profile:
        results(model, x)
    rows = {(row.layer.removeprefix("Sequential."), row.phase, row.algorithm) for row in profile.rows}
    assert {layer for layer, _, _ in rows} >= {"0 (Conv2d)", "1 (BatchNorm2d)", "2 (ReLU)", "3 (MaxPool2d)"}
    deferred = {(layer, phase) for layer, phase, algorithm in rows if algorithm == "deferred"}
    assert deferred == {("2 (ReLU)", "forward"), ("1 (BatchNorm2d)", "backward")}


def test_values_with_several_uses_get_all_their_gradients():
    source = gl.Input()
    normalized = gl.BatchNorm2d(4)(gl.Conv2d(2, 4, 1)(source))
    active = gl.ReLU()(normalized)
    joined = gl.JoinTable(1)([active, gl.LeakyReLU(-2.0)(normalized), gl.ReLU()(active), normalized])
    model = shaken(gl.Graph(source, gl.JoinTable(1)([gl.GroupNorm(2, 16)(joined), active * 2, joined])))
    x = random(3, 2, 4, 6)
    assert_same(results(model, x), unfused(results, model, x))


@pytest.mark.parametrize("training", [True, False])
def test_watching_gives_each_layers_value_and_changes_nothing(training):
    layers, x = [gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ReLU(), gl.Conv2d(4, 4, 1)], random(3, 2, 5, 7)
    model = shaken(gl.Sequential(*layers)).train(training)
    with gl.watch(model, "1", "2") as seen:
        watched = results(model, x)
    assert_same(watched, results(model, x))
    normalized = gl.to_numpy(layers[1](layers[0](x)))
    assert_same([gl.to_numpy(seen[key]) for key in "12"], [normalized, np.maximum(normalized, 0)])


def test_a_users_code_gets_real_arrays_in_evaluation_and_may_write_into_them(cuda):
    class Overwriting(gl.Module):
        def __init__(self):
            self.block = gl.Sequential(gl.BatchNorm2d(2), gl.ReLU())

        def forward(self, x):
            y = self.block(x)
            assert type(x) is type(y) is cuda.ndarray
            x.fill(7)
            return y

    source = gl.Input()
    hidden = gl.ReLU()(gl.Conv2d(2, 2, 1)(source))
    model = shaken(gl.Graph(source, gl.JoinTable(1)([gl.BatchNorm2d(2)(hidden), Overwriting()(hidden)]))).eval()
    x = random(3, 2, 5, 7)
    assert_same([gl.to_numpy(model(x))], [gl.to_numpy(unfused(model, x))])


def test_a_buffer_that_is_filled_again_leaves_earlier_outputs_alone():
    norm, batches = shaken(gl.BatchNorm2d(2)), [random(3, 2, 5, 7, seed=seed) for seed in range(2)]

    def loss():
        buffer = batches[0].copy()
        first = norm(buffer)
        buffer[...] = batches[1]
        return first.sum(), first

    assert_same([gl.to_numpy(gl.backpropagate(loss)[1])], [gl.to_numpy(norm(batches[0]))])


@pytest.mark.parametrize("kind", [gl.BatchNorm2d, lambda channels: gl.Conv2d(channels, 2, 1)], ids=["norm", "conv"])
def test_a_buffer_that_an_idle_layer_passed_on_may_be_filled_again(kind):
    model = gl.Sequential(gl.Dropout(0), kind(2))

    def gradients(refills):
        def loss():
            output = model(buffer := random(3, 2, 5, 7))
            if refills:
                buffer[...] = random(3, 2, 5, 7, seed=1)
            return (output * random(3, 2, 5, 7, seed=2)).sum()

        model.zero_grad_parameters()
        gl.backpropagate(loss)
        return [gl.to_numpy(gradient) for gradient in model.parameters()[1]]

    assert_same(gradients(True), gradients(False))


def test_parameters_may_change_between_the_passes():
    model, x = shaken(gl.Sequential(gl.Conv2d(2, 4, 1), gl.BatchNorm2d(4), gl.ReLU())), random(3, 2, 5, 7)
    expected, y = results(model, x)[1], model(x)
    for value in model.parameters()[0]:
        value.fill(-3)
    assert_same([gl.to_numpy(model.backward(x, random(*y.shape, seed=2)))], [expected])


def test_a_subclass_with_its_own_arithmetic_gets_real_arrays(cuda):
    class Doubled(gl.ReLU):
        def compute(self, x):
            y, saved = super().compute(x)
            assert type(x) is type(y) is cuda.ndarray
            return 2 * y, saved

    norm, x = gl.InstanceNorm2d(2), random(3, 2, 5, 7)
    assert_same([gl.to_numpy(gl.Sequential(norm, Doubled())(x))], [2 * np.maximum(gl.to_numpy(norm(x)), 0)])


def test_all_weights_are_cast_and_all_gradients_added_in_a_launch_or_two():
    shared = gl.Linear(3, 3)
    shared.w_regularizer = gl.L2Regularizer(0.1)
    model, x = gl.Sequential(shared, *(gl.Linear(3, 3) for _ in range(51)), shared), random(2, 3)
    with gl.options(compute_dtype="bfloat16"):
        counts = launches(results, model, x)
    # Two launches for 103 plain gradients, one for the penalized weight, and one for the shared layer's second use.
    assert (counts["convert_all"], counts["convert"], counts["accumulate_gradients"]) == (2, 0, 4)
    gl.testing.check_parity(model, x)


def test_a_weight_that_is_assigned_during_the_forward_pass_is_cast_anew():
    class Assigning(gl.Module):
        def __init__(self):
            self.first, self.second = gl.Linear(3, 3), gl.Linear(3, 3, bias=False)

        def forward(self, x):
            x = self.first(x)
            self.second.weight = np.zeros((3, 3), np.float32)
            return self.second(x)

    assert not Assigning()(random(2, 3)).any()
