"""Generated spaces, infos, actions and call orders, against `SyncVectorEnv`."""

import enum
import http
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted, Word
from tests.support.lockstep import DISABLED, MODES, oracle, quick


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"


DTYPES = [np.dtype(code) for code in ("i1", "i2", "i4", "i8", "u1", "u4", "f2", "f4", "f8")]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
array_spaces = st.one_of(
    st.builds(partial(spaces.Box, 0, 100), shapes, st.sampled_from(DTYPES)),
    st.builds(spaces.Discrete, st.integers(1, 300), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 500], [[2, 3], [4, 5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, (2, 3)])),
)
other_spaces = st.one_of(
    st.builds(spaces.Text, st.just(8)),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
    st.builds(spaces.Sequence, array_spaces, stack=st.booleans()),
    st.builds(spaces.OneOf, st.lists(array_spaces, min_size=1, max_size=2)),
    st.builds(Word),
)
any_spaces = st.recursive(
    array_spaces | array_spaces | other_spaces,
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(st.sampled_from("zab"), inner, min_size=1))
    ),
    max_leaves=4,
)

# A key keeps to one kind of value, since Gymnasium loses values where kinds are mixed.
VALUES = {
    "int": lambda n: n - 5,
    "wide": lambda n: 2**62 + n,
    "float": lambda n: n / 7,
    "nan": lambda n: float("nan") if n % 2 else float("inf"),
    "bool": lambda n: n % 2 == 0,
    "np.bool": lambda n: np.bool_(n % 2),
    "f2": lambda n: np.float16(n / 7),
    "f4": lambda n: np.float32(n / 7),
    "u8": lambda n: np.uint64(2**63 + n),
    "c8": lambda n: np.complex64(n + 1j),
    "complex": lambda n: n + 1j,
    "0-d": lambda n: np.array(n),
    "empty": lambda n: np.zeros((0, 2)),
    "matrix": lambda n: (np.arange(6, dtype=np.int16).reshape(2, 3) + n).T,
    "long": lambda n: np.full(300, n / 7),
    "swapped": lambda n: np.array([n, 1], ">i4"),
    "letters": lambda n: np.array(["abcdefghij"[n % 10]]),
    "text": lambda n: "x" * n,
    "none": lambda n: None,
    "list": lambda n: list(range(n % 4)),
    "enum": lambda n: list(Colour)[n % 2],
    "int enum": lambda n: list(http.HTTPStatus)[n],
    "dict": lambda n: {},
}
layouts = st.recursive(
    st.dictionaries(st.sampled_from(["a", "b", "c", 0]), st.sampled_from(list(VALUES)), max_size=4),
    lambda inner: st.builds(lambda a, b: {**a, "nested": b}, inner, inner),
    max_leaves=3,
)


class Generated(gym.Env):
    """Draws all that it returns from its seed, and keeps the actions that it got."""

    def __init__(self, observation_space, action_space, layout, sparse):
        self.observation_space, self.action_space = observation_space, action_space
        self.layout, self.sparse = layout, sparse
        self.actions, self.scale = [], 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), self._info(self.layout) | (options or {})

    def step(self, action):
        self.actions.append(action)
        kind = (float, int, np.float32, np.float64)[self.np_random.integers(4)]
        reward = kind(self.np_random.normal() * 10 * self.scale)
        terminated, truncated = self.np_random.random(2) < 0.2
        return self._observe(), reward, terminated, bool(truncated), self._info(self.layout)

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def _info(self, layout):
        items = list(layout.items())
        if self.sparse:
            order = self.np_random.permutation(len(items))
            items = [items[k] for k in order if self.np_random.random() < 0.6]
        number = int(self.np_random.integers(20))
        return {k: self._info(v) if isinstance(v, dict) else VALUES[v](number) for k, v in items}


def recast(batch, space, form):
    """The same batch of actions, with its arrays in another dtype or container."""
    if isinstance(space, spaces.Dict):
        return {key: recast(batch[key], space[key], form) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(recast(*pair, form) for pair in zip(batch, space, strict=True))
    if type(batch) is not np.ndarray or form is None:
        return batch
    return form(batch) if callable(form) else batch.astype(form)


def with_mixed_rows(batch):
    return [row.astype(DTYPES[k]) if k else row.tolist() for k, row in enumerate(batch)]


forms = st.sampled_from(
    [None, *DTYPES, "?", ">f8", "c16", "O", list, tuple, np.ndarray.tolist, with_mixed_rows]
)
calls = st.lists(
    st.one_of(
        *[st.tuples(st.sampled_from(["step", "split step"]), forms)] * 3,
        st.tuples(st.just("reset"), st.none() | st.integers(0, 2**40)),
        st.tuples(st.just("partial reset"), st.integers(1, 31)),
        st.tuples(st.just("set_attr"), st.integers(1, 5)),
    ),
    min_size=4,
    max_size=14,
)


def play(envs, order):
    n = envs.num_envs
    envs.action_space.seed(0)
    results = [envs.reset(seed=7)]
    for call, argument in order:
        if call == "reset":
            results.append(envs.reset(seed=argument, options={"option": 2.5}))
        elif call == "partial reset":
            mask = (argument >> np.arange(n)) % 2 == 1
            mask[argument % n] = True
            results.append(envs.reset(seed=argument, options={"reset_mask": mask}))
        elif call == "set_attr":
            envs.set_attr("scale", list(range(argument, argument + n)))
            results.append(envs.get_attr("scale"))
        else:
            actions = recast(envs.action_space.sample(), envs.single_action_space, argument)
            if call == "split step" and hasattr(envs, "step_async"):
                envs.step_async(actions)
                results.append(envs.step_wait())
            else:
                results.append(envs.step(actions))
            ended = np.logical_or(*results[-1][2:4])
            if ended.any() and envs.autoreset_mode is DISABLED:
                results.append(envs.reset(options={"reset_mask": ended}))
    return results, envs.get_attr("actions")


@pytest.mark.parametrize(("workers", "examples"), [([0], 100), ([1, 2, 3], 10)])
def test_any_env_and_call_order_equals_sync(workers, examples):
    @settings(max_examples=examples)
    @given(
        st.tuples(any_spaces, any_spaces, layouts, st.booleans()),
        st.integers(1, 5),
        st.sampled_from(workers),
        st.sampled_from(MODES),
        calls,
    )
    def check(arguments, num_envs, num_workers, mode, order):
        env_fns = [partial(Generated, *arguments)] * num_envs
        with oracle(env_fns, mode) as sync:
            expected = play(sync, order)
        with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=mode, **quick(num_workers)) as envs:
            assert envs.observation_space == sync.observation_space
            assert envs.action_space == sync.action_space
            found = play(envs, order)
        assert_same(found, expected)

    check()


mixed_values = st.one_of(
    st.integers(-(2**70), 2**70),
    st.integers(-3, 300),
    st.floats(),
    st.booleans(),
    st.sampled_from([None, "7", np.uint8(9), np.float32(0.5), np.int64(2**53 + 1), {"a": 1}]),
    st.builds(np.full, shapes, st.sampled_from([1, 2.5, "a", "abc", True])),
)


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@settings(max_examples=120)
@given(st.lists(mixed_values, min_size=2, max_size=4))
def test_no_mixture_of_info_values_loses_one(values):
    env_fns = [partial(Scripted, info={"key": value}) for value in values]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=0) as envs:
        envs.reset()
        info = envs.step([0] * len(values))[4]
    assert info["_key"].all()
    if all(isinstance(value, dict) for value in values):
        assert info["key"]["a"].tolist() == [1] * len(values)
        return
    for found, given_value in zip(map(plain, info["key"]), map(plain, values), strict=True):
        assert found == given_value or (found != found and given_value != given_value)
