"""In evaluation, a line kernel applies the batch normalization and the activation that follow it."""

import numpy as np
import pytest

import gpulayers as gl
from gpulayers.cuda import planner
from gpulayers.cuda.planner import selection
from tests.support.fusion import assert_same, launches, random, results, shaken, unfused


@pytest.fixture(autouse=True)
def on_lines(device):
    with selection.forced(lambda request, device: planner.line_plans(request, device)[0]):
        yield


def conv(channels=4, filters=10, groups=1):
    return gl.Conv2d(channels, filters, 3, padding=1, groups=groups)


def evaluated(*layers):
    return shaken(gl.Sequential(*layers)).to(dtype="float16").eval()


def output(model, x):
    return [gl.to_numpy(model(x))]


@pytest.fixture
def x(device):
    return random(2, 4, 5, 24).astype("float16")


def test_a_chain_of_blocks_takes_one_launch_for_each_and_keeps_its_bits(x):
    model = evaluated(
        *(conv(groups=2), gl.BatchNorm2d(10), gl.Dropout(0.5), gl.LeakyReLU(0.25)),
        gl.Sequential(conv(10), gl.Identity(), gl.BatchNorm2d(10, affine=False)),
        *(conv(10), gl.LeakyReLU(0.5), conv(10)),
    )
    counts = launches(model, x)
    assert {name: count for name, count in counts.items() if not name.startswith("convert")} == {"line_correlate": 4}
    assert_same(output(model, x), unfused(output, model, x))


def both(first, second, joining):
    source = gl.Input()
    return gl.Graph(source, joining([first(source), second(source)]))


FOLLOWERS = {
    "a norm after the activation": lambda: [gl.LeakyReLU(0.25), gl.BatchNorm2d(10)],
    "two norms and two activations": lambda: [gl.BatchNorm2d(10), gl.BatchNorm2d(10), gl.LeakyReLU(0.25), gl.Tanh()],
    "a norm that measures": lambda: [gl.GroupNorm(2, 10), gl.LeakyReLU(0.25)],
    "instance norm with running statistics": lambda: [gl.InstanceNorm2d(10, track_running_stats=True)],
    "pooling": lambda: [gl.BatchNorm2d(10), gl.MaxPool2d(2)],
    "a transposed convolution": lambda: [gl.BatchNorm2d(10), gl.ConvTranspose2d(10, 4, 3, padding=1)],
    "a sum with the raw output": lambda: [both(gl.BatchNorm2d(10), gl.Identity(), gl.CAddTable())],
    "a join": lambda: [both(gl.Identity(), gl.LeakyReLU(0.25), gl.JoinTable(1))],
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_whatever_follows_gets_the_values_of_separate_layers(x, name):
    model = evaluated(conv(), *FOLLOWERS[name]())
    (found,), (expected,) = output(model, x), unfused(output, model, x)
    np.testing.assert_allclose(found, expected, rtol=0, atol=4e-3 * (name == "a norm that measures"))


def test_changed_statistics_watchers_and_gradients_see_the_layers_as_they_are(x):
    model = evaluated(conv(), norm := gl.BatchNorm2d(10), gl.LeakyReLU(0.25))
    before = output(model, x)
    norm.running_mean += 1
    assert not np.array_equal(before, output(model, x))
    assert_same(results(model, x), unfused(results, model, x))
    with gl.watch(model, "0") as seen:
        model(x)
    assert_same([gl.to_numpy(seen["0"])], output(model[0], x))


def test_a_profile_counts_the_work_under_the_convolution(x):
    model = evaluated(conv(), gl.BatchNorm2d(10), gl.LeakyReLU(0.25))
    with gl.profile() as profile:
        model(x)
    rows = [row for row in profile.rows if row.phase == "forward"]
    assert [(row.layer, row.flops) for row in rows if row.flops] == [("Sequential.0 (Conv2d)", model[0].flops(x.shape))]
    assert {"Sequential.1 (BatchNorm2d)", "Sequential.2 (LeakyReLU)"} <= {row.layer for row in rows}
