"""Running a model with and without pending values."""

import collections
import contextlib
from unittest import mock

import numpy as np

import gpulayers as gl
from gpulayers.autodiff.tape import Sweep
from gpulayers.module.forward import ForwardPass
from gpulayers.specs.pending import GradientSums, Pending


def random(*shape, seed=0):
    return gl.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def shaken(model):
    """Weights of one and biases of zero would hide a mix-up of channels."""
    rng = np.random.default_rng(1)
    state = {key: gl.to_numpy(value) for key, value in model.state_dict().items()}
    changed = {key: value + rng.uniform(0, 0.5, value.shape) for key, value in state.items() if value.ndim == 1}
    return model.load_state_dict(state | changed)


def results(model, x):
    """The output, all gradients and the state after one step, which is then undone."""
    before = model.zero_grad_parameters().state_dict()
    y = model(x)
    dx = model.backward(x, random(*y.shape, seed=2).astype(y.dtype))
    found = [gl.to_numpy(each) for each in (y, dx, *model.parameters()[1], *model.state_dict().values())]
    model.load_state_dict(before)
    return found


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert np.isfinite(one.astype(float)).all()
        np.testing.assert_array_equal(one, other)


def unfused(work, *args):
    with (
        mock.patch.object(ForwardPass, "_may_fuse", return_value=False),
        mock.patch.object(Sweep, "take_addend", return_value=None),
    ):
        return work(*args)


@contextlib.contextmanager
def in_plain_order():
    """Sums that a kernel takes on its way add in another order. In this block, the plain kernels take them again."""
    with (
        mock.patch.object(ForwardPass, "measures", False),
        mock.patch.object(GradientSums, "taken_of", return_value=None),
        mock.patch.object(Pending, "wants_totals", property(lambda _: False, lambda *_: None)),
    ):
        yield


def launches(work, *args):
    """Our launches during the work, counted by their kernels' names."""
    from gpulayers.cuda import launch

    with mock.patch.object(launch, "enqueue", wraps=launch.enqueue) as enqueue:
        work(*args)
    return collections.Counter(call.args[0].name for call in enqueue.call_args_list)
