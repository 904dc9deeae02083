"""Generated tangles of state resume: each is compared with a twin that was never saved."""

import collections
import functools
import random
import types

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.resuming import assert_resumes

torch = pytest.importorskip("torch")


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def in_an_object_array(value):
    holder = np.empty(1, object)
    holder[0] = value
    return holder


def first(*values):
    return values[0]


# Ways to hold a value, each with the way to get it back.
HOLDERS = {
    "slot": (Slotted, lambda held: held.value),
    "object": (lambda value: types.SimpleNamespace(value=value), lambda held: held.value),
    "deque": (lambda value: collections.deque([value]), lambda held: held[0]),
    "dict": (lambda value: {(1, 2): value}, lambda held: held[1, 2]),
    "set": (lambda value: {Slotted(value)}, lambda held: next(iter(held)).value),
    "closure": (lambda value: lambda: value, lambda held: held()),
    "partial": (lambda value: functools.partial(first, value), lambda held: held()),
    "objects": (in_an_object_array, lambda held: held[0]),
}
NEW = {
    "small": lambda seed: np.arange(24.0).reshape(4, 6) + seed,
    "large": lambda seed: np.asfortranarray(np.random.default_rng(seed).random((40, 30))),
    "tensor": lambda seed: torch.arange(48.0).reshape(6, 8) + seed,
    "generator": np.random.default_rng,
    "legacy": np.random.RandomState,
    "python": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
VIEWS = {
    "alias": lambda value: value,
    "rows": lambda value: value[len(value) // 2 :],
    "strided": lambda value: value[::2],
    "transposed": lambda value: value.T,
    "reversed": lambda value: value[::-1] if isinstance(value, np.ndarray) else value,
    "subclass": lambda value: value.view(np.recarray) if isinstance(value, np.ndarray) else value,
    "to numpy": lambda value: value.numpy() if torch.is_tensor(value) else value,
    "to torch": lambda value: (
        torch.from_numpy(value) if type(value) is np.ndarray and min(value.strides) > 0 else value
    ),
}


class Tangle(gym.Env):
    """Each part is new, or a view of an earlier one. A step changes each, and observes all."""

    __slots__ = ("late",)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, plan, early):
        self.plan, self.early = plan, []
        self.late = []
        self._grow(self.early, plan[:early])

    def _grow(self, parts, plan):
        for new, source, view, holders in plan:
            known = self._values()
            value = known[source % len(known)] if known and view else NEW[new](source)
            if view and hasattr(value, "shape"):
                value = VIEWS[view](value)
            for name in holders:
                value = HOLDERS[name][0](value)
            parts.append((value, holders))

    def _values(self):
        return [
            functools.reduce(lambda held, name: HOLDERS[name][1](held), reversed(holders), value)
            for value, holders in self.early + self.late
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.late = []
        self._grow(self.late, self.plan[len(self.early) :])
        return np.zeros(8), {}

    def step(self, action):
        observation = np.zeros(8)
        for k, value in enumerate(self._values()):
            if isinstance(value, torch.Generator):
                observation[k] = torch.rand((), generator=value)
            elif hasattr(value, "shape"):
                value += float(action) + self.np_random.random()
                observation[k] = value.sum()
            else:
                observation[k] = value.random()
        return observation, 0.0, False, False, {}


PART = st.tuples(
    st.sampled_from(sorted(NEW)),
    st.integers(0, 7),
    st.sampled_from([None, None, None, *VIEWS]),
    st.lists(st.sampled_from(sorted(HOLDERS)), max_size=2).map(tuple),
)


@settings(max_examples=40)
@given(st.lists(PART, min_size=2, max_size=8).map(tuple), st.integers(0, 8), st.integers(1, 3))
def test_views_aliases_slots_tensors_and_generators_resume(plan, early, steps):
    assert_resumes(functools.partial(Tangle, plan, early), steps, 3, count=1)
