"""Dropout of elements and of whole channels."""

from __future__ import annotations

import copy
import functools
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from ..core import checks, rng
from ..core.arrays import Array
from ..core.backend import to_numpy
from ..functional import dropout
from ..functional.dropout import Draw
from ..module.forward import ForwardPass, running
from ..module.layouts import Shape
from ..module.module import Module
from ..specs.pending import computed
from ..specs.reach import POINTWISE, Reach
from ..specs.windows import batched_shape

Model = TypeVar("Model", bound=Module)

_MOST_RANKS = 2**32
_SAME_MASKS = -1  # a key of deepcopy's memo that no object has as its identity


class Dropout(Module):
    """In training, zeroes each element with probability `p` and divides the others by 1 - p. Takes any shape.

    Equal seeds give equal masks on both backends and in every type. The first call after `gl.seed` restarts the masks.
    A pickle or a checkpoint continues them, while a `copy.deepcopy` draws masks of its own. `inplace` permits
    overwriting the input, which the layer never does.
    """

    random_state: Array  # int64 (key, calls so far)
    _adjustable: ClassVar = {"p": functools.partial(checks.real, least=0, most=1)}
    _seeded_by: np.random.RandomState | None  # the generator that `gl.seed` had made when the masks last started
    _key: int  # as in `random_state`, but on the host
    _copies = 0
    _takes_pending = _folds = True
    _parity_case = (0.2,), (2, 9, 5)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = p, checks.flag("inplace", inplace)
        self.add_buffer("random_state", np.zeros(2, np.int64), private=True, resets=False)
        self._restart()

    @property
    def _awaits_restart(self) -> bool:
        return self._seeded_by is not rng.generator()

    def _restart(self) -> None:
        self._use_key(int(rng.generator().randint(2**63, dtype=np.int64)))
        self._seeded_by = rng.generator()

    def _use_key(self, key: int) -> None:
        self.random_state, self._key, self._copies = np.array([key, 0], np.int64), key, 0

    def _adopt_random_state(self) -> None:
        """Continues from the state that was written into the buffer, whatever `gl.seed` calls came before."""
        self._seeded_by, self._key = rng.generator(), int(to_numpy(self.random_state)[0])

    @property
    def is_random(self) -> bool:
        return self.training and self.p > 0

    def _whole_axes(self, shape: Shape) -> int:
        """Checks the shape, and says over how many last axes the mask is constant."""
        return 0

    def compute(self, x: Array) -> tuple[Array, Draw | None]:
        whole_axes = self._whole_axes(x.shape)
        if not self.is_random:
            return x, None
        x, run = computed(x), running.get() or ForwardPass(None)
        if run.earlier_draws:
            run.draws.append(draw := next(run.earlier_draws))  # a Recompute inside another needs it a third time
            return dropout.drop(x, draw, whole_axes), draw
        if self._awaits_restart:
            run.undos.append(functools.partial(rng.generator().set_state, rng.generator().get_state()))
            run.undos.append(functools.partial(self._rewind, self.random_state.copy(), self._seeded_by, self._key))
            self._restart()
        # Layers that were loaded from one pickle or checkpoint have one key, but must not have one mask in a model.
        peers = run.layers_by_key.setdefault(self._key, {})
        draw = dropout.next_draw(self.random_state, rng.rank + _MOST_RANKS * peers.setdefault(self, len(peers)), self.p)
        run.undos.append(functools.partial(self._rewind, draw.ticket, self._seeded_by, self._key))
        run.draws.append(draw)
        return dropout.drop(x, draw, whole_axes), draw

    def _rewind(self, state: Array, seeded_by: np.random.RandomState | None, key: int) -> None:
        self.random_state[...], self._seeded_by, self._key = state, seeded_by, key

    def input_gradient(self, draw: Draw | None, grad_output: Array) -> Array:
        return (
            grad_output
            if draw is None
            else dropout.drop(computed(grad_output), draw, self._whole_axes(grad_output.shape))
        )

    def output_shape(self, shape: Shape) -> Shape:
        self._whole_axes(shape)
        return shape

    def reach(self, shape: Shape) -> Reach:
        return POINTWISE

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_seeded_by": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt_random_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        vars(duplicate).update(copy.deepcopy(self.__getstate__(), memo), _seeded_by=self._seeded_by)
        if _SAME_MASKS in memo:
            duplicate._seeded_by = rng.generator()
        else:  # the key is derived and not drawn, so that copying leaves later random numbers alone
            self._copies += 1
            duplicate._use_key(int(np.random.default_rng([self._key % 2**64, self._copies]).integers(2**63)))
        return duplicate


class ChannelDropout(Dropout):
    """The one implementation behind the channel dropouts; subclasses fix the rank."""

    _rank: ClassVar[int]

    def _whole_axes(self, shape: Shape) -> int:
        batched_shape(shape, self._rank)
        return self._rank


class Dropout1d(ChannelDropout):
    """`Dropout` of each sample's whole channels in (N, C, W), or the same without N."""

    _rank = 1
    _parity_case = (0.2,), (2, 9, 5)


class Dropout2d(ChannelDropout):
    """`Dropout` of each sample's whole channels in (N, C, H, W). As in PyTorch, three axes are taken as (N, C, W)."""

    _rank = 2

    def _whole_axes(self, shape: Shape) -> int:
        if len(shape) not in (3, 4):
            raise ValueError(f"expected an input (batch, channels, height, width), got shape {shape}")
        return len(shape) - 2


class Dropout3d(ChannelDropout):
    """`Dropout` of each sample's whole channels in (N, C, D, H, W), or the same without N."""

    _rank = 3


def twin_of(model: Model) -> Model:
    """A deep copy that draws the same masks as every other twin of `model`, and takes nothing from a generator."""
    return copy.deepcopy(model, {_SAME_MASKS: True})
