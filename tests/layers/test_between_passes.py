"""Whatever happens between a forward call and its backward call, the gradient is that call's, or an error."""

import itertools

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.layers.dropout import twin_of
from tests.support.reference import assert_close, random_array


class Gain(gl.Module):
    """Reads its weight again going back, and hides what it saves in a closure."""

    def __init__(self):
        self.add_parameter("weight", (4,), gl.init.RandomNormal())

    def compute(self, x):
        y = x * self.weight
        return y, lambda: (x, y)

    def input_gradient(self, saved, grad_output):
        return grad_output * self.weight

    def parameter_gradients(self, saved, grad_output):
        x, y = saved()
        return {"weight": (grad_output * (x + y / self.weight) / 2).reshape(-1, 4).sum(0)}


def on_one_input(layer):
    source = gl.Input()
    return gl.Graph(source, layer([source, gl.Tanh()(source)]))


MODELS = {
    "conv": lambda: gl.Conv1d(3, 2, 3),
    "transposed": lambda: gl.ConvTranspose1d(3, 2, 3),
    "linear": lambda: gl.Linear(4, 2),
    "view then linear": lambda: gl.Sequential(gl.Flatten(), gl.Dropout(0), gl.Linear(12, 2), gl.Sigmoid()),
    "batch norm": lambda: gl.BatchNorm1d(3),
    "frozen statistics": lambda: frozen_statistics(),
    "group norm": lambda: gl.GroupNorm(1, 3),
    "gelu": gl.GELU,
    "softmax": lambda: gl.Softmax(1),
    "pooling": lambda: gl.MaxPool1d(2),
    "product": lambda: on_one_input(gl.CMulTable()),
    "matrices": lambda: on_one_input(gl.MM(trans_a=True)),
    "custom": Gain,
}
TRAINED = ["conv", "transposed", "linear", "batch norm", "frozen statistics", "group norm", "custom"]


def frozen_statistics():
    model = gl.Sequential(gl.BatchNorm1d(3))
    model[0].eval()
    return model


def case(rng, name):
    """A model, an input, and an output gradient with the gradients that it should give."""
    model, x = MODELS[name](), gl.asarray(random_array(rng, (2, 3, 4)))
    twin = twin_of(model)
    g = gl.asarray(random_array(rng, twin(x).shape))
    return model, x, g, [twin.backward(x, g), *twin.parameters()[1]]


def assert_gradients(model, x, g, expected):
    for found, wanted in zip([model.backward(x, g), *model.parameters()[1]], expected, strict=True):
        assert_close(found, wanted, 0)


@pytest.mark.parametrize("name", MODELS)
def test_the_caller_may_write_into_the_input_and_the_output(backend, rng, name):
    model, x, g, expected = case(rng, name)
    model(x).fill(3)
    x.fill(5)
    assert_gradients(model, x, g, expected)


def step(model):
    for gradient in model.parameters()[1]:
        gradient.fill(1)
    gl.optim.SGD(model, lr=1).step()
    model.zero_grad_parameters()


def write_in_place(model):
    for array in model._arrays(private=False).values():
        array += 1


@pytest.mark.parametrize("change", [step, write_in_place])
@pytest.mark.parametrize("name", TRAINED)
def test_backward_uses_the_weights_of_its_forward_call(backend, rng, name, change):
    model, x, g, expected = case(rng, name)
    model(x)
    change(model)
    assert_gradients(model, x, g, expected)


def load(model, path):
    gl.save(path / "other.safetensors", gl.Conv1d(3, 2, 3))
    gl.load(path / "other.safetensors", model)


CHANGES = {
    "step": lambda model, _: step(model),
    "load": load,
    "load_state_dict": lambda model, _: model.load_state_dict(gl.Conv1d(3, 2, 3).state_dict()),
    "reset": lambda model, _: model.reset(),
    "assignment": lambda model, _: setattr(model, "weight", np.ones((2, 3, 3))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("why", ["evaluation", "a later call", "a view"])
def test_a_call_is_not_recomputed_with_other_weights(backend, rng, tmp_path, change, why):
    model, x, g, _ = case(rng, "conv")
    model.train(why != "evaluation")(x[:] if why == "a view" else x)
    if why == "a later call":
        model(x.copy())
    change(model, tmp_path)
    with pytest.raises(RuntimeError, match=r"Conv1d: the model.* has changed since"):
        model.backward(x, g)
    assert not gl.to_numpy(model.grad_weight).any()
    model.backward(x, model(x))


def test_another_models_step_does_not_matter(rng):
    model, x, g, expected = case(rng, "conv")
    model.eval()(x)
    step(gl.Linear(2, 2))
    assert_gradients(model, x, g, expected)


def test_a_custom_layer_that_saves_its_weight_refuses_a_changed_one(rng):
    class Saving(Gain):
        def compute(self, x):
            return x * self.weight, self.weight[None]

        def gradients(self, weight, grad_output, for_input, for_parameters):
            return grad_output * weight, {"weight": weight[0]}

    layer, x = Saving(), random_array(rng, (2, 4))
    layer(x)
    step(layer)
    with pytest.raises(RuntimeError, match="Saving: it saved one of its own arrays"):
        layer.backward(x, x)


def test_validation_between_the_passes_leaves_batch_norm_in_its_mode(backend, rng):
    model, x, g, expected = case(rng, "batch norm")
    model(x)
    model.eval()(x + 1)
    with pytest.raises(RuntimeError, match="cannot tell which"):
        model.backward(x.copy(), g)
    assert_gradients(model, x, g, expected)
    assert not model.training


def test_validation_between_the_passes_cannot_bring_back_a_mask(backend):
    model, x = gl.Dropout(), gl.asarray(np.ones(8, "f4"))
    model(x)
    model.eval()(x + 1)
    with pytest.raises(RuntimeError, match="was random"):
        model.backward(x, x)


def test_an_evaluation_is_not_recomputed_with_later_statistics(backend, rng):
    model, x, g, _ = case(rng, "batch norm")
    model.eval()(x)
    model.train()(x + 1)
    with pytest.raises(RuntimeError, match="has changed since"):
        model.backward(x, g)


def test_inference_copies_nothing_and_remembers_no_dead_input():
    seen = []

    class Watcher(gl.Module):
        def compute(self, x):
            seen.append(id(x))
            return x + 1, None

    model, x = Watcher().eval(), np.ones(3, "f4")
    model(x)
    assert seen == [id(x)]
    for _ in range(10):
        model(x.copy())
    assert len(model._history._calls) == 1


def test_a_state_dict_is_a_snapshot(backend, rng):
    model, x, _, _ = case(rng, "batch norm")
    best, before = model.state_dict(), twin_of(model)
    model(x)
    step(model)
    assert not model.equals(before)
    assert model.load_state_dict(best).equals(before)


class Tempered(gl.Module):
    def __init__(self, noise=0):
        self.layer, self.temperature, self.noise = gl.Linear(40, 30), 1, noise

    def forward(self, x):
        noise = gl.asarray(np.random.default_rng(next(SEEDS)).normal(0, self.noise, x.shape), x.dtype)
        return np.tanh(self.layer(x + noise) / self.temperature)


SEEDS = itertools.count()
WRITES = {
    "input": lambda model, x: x.fill(1),
    "weights": lambda model, x: write_in_place(model),
    "attribute": lambda model, x: setattr(model, "temperature", 2),
    "noise": lambda model, x: setattr(model, "noise", 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("training", [True, False])
def test_a_repeated_call_must_give_the_same_output(backend, rng, write, training):
    model, x = Tempered().train(training), gl.asarray(random_array(rng, (20, 40)))
    g = model.zero_grad_parameters()(x)
    model(x + 1)
    write(model, x)
    with pytest.raises(RuntimeError, match=r"Tempered: .* another output"):
        model.backward(x, g)
    assert not gl.to_numpy(model.layer.grad_weight).any()


def test_recompute_notices_random_numbers_that_it_cannot_repeat(backend, rng):
    model, x = gl.Recompute(Tempered(noise=1)), gl.asarray(random_array(rng, (20, 40)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="another output"):
            gl.backpropagate(lambda: model(x).sum())


@pytest.mark.parametrize("victim", ["its input", "grad_output"])
def test_a_custom_layer_may_not_write_into_what_it_is_given(backend, rng, victim):
    class Rectifier(gl.Module):
        def compute(self, x):
            return (np.maximum(x, 0, out=x) if victim == "its input" else np.maximum(x, 0)), x > 0

        def input_gradient(self, is_open, grad_output):
            grad_output *= is_open
            return grad_output

    source, x = gl.Input(), gl.asarray(random_array(rng, (20, 40)))
    model = gl.Graph(source, gl.CAddTable()([Rectifier()(source), source]))
    with pytest.raises(RuntimeError, match=f"Rectifier.*wrote into {victim}"):
        model.backward(x, model(x))
