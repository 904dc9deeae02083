"""Observations, rewards and flags are stored without damage, or refused."""

import itertools
from collections import OrderedDict
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted, Word
from tests.support.lockstep import SAME_STEP, assert_equals_sync, quick

IMAGE = spaces.Box(0, 255, (2, 3), np.uint8)
GOOD = np.arange(6, dtype=np.uint8).reshape(2, 3)


def step_once(space=None, num_workers=0, mode="NextStep", **script):
    """The results of two envs, of which env 1 follows the script."""
    env_fns = [partial(Scripted, space), partial(Scripted, space, **script)]
    with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=mode, **quick(num_workers)) as envs:
        envs.reset()
        return envs.step([0, 0])


@pytest.mark.parametrize(
    ("observation", "found"),
    [
        (None, "is None; expected Box"),
        (7, r"shape \(2, 3\); found int64 of shape \(\)"),
        (GOOD.T, r"shape \(2, 3\); found uint8 of shape \(3, 2\)"),
        (GOOD.ravel(), r"found uint8 of shape \(6,\)"),
        (GOOD[0], r"found uint8 of shape \(3,\)"),
        ([[1, 2, 3], [4]], "found the list"),
        ([[1, 2, 3], [4, 5, None]], "found the list"),
        (GOOD.astype(str), "found <U3 of shape"),
        (GOOD * 1j, "found complex128 of shape"),
        (np.full((2, 3), 300), "holds 300, which its space's dtype, uint8, cannot"),
        (np.full((2, 3), -1, np.int8), "holds -1"),
        (np.full((2, 3), 0.5), "holds 0.5"),
        (np.full((2, 3), np.nan), "holds nan"),
    ],
)
@pytest.mark.parametrize("ending", [False, True])
def test_a_bad_observation_is_an_error_that_names_env_and_key(observation, found, ending):
    with pytest.raises(
        ValueError, match=rf"observation\['eye'\]\[0\] .*{found}.*\n.*env 1 in step"
    ):
        step_once(
            spaces.Dict(eye=spaces.Tuple([IMAGE])),
            mode=SAME_STEP,
            observation={"eye": (observation,)},
            terminated=ending,
        )


@pytest.mark.parametrize(
    ("space", "script", "message"),
    [
        (IMAGE, {"observation": GOOD.T}, r"observation must be numbers of shape \(2, 3\)"),
        (spaces.Text(5), {"observation": None}, "observation is None"),
        (spaces.Dict(a=IMAGE), {"observation": {"b": 1}}, r"\['a'\] is missing.* keys \['b'\]"),
        (spaces.Dict(a=IMAGE), {"observation": None}, "the observation is None"),
        (spaces.Discrete(3), {"observation": 2**64}, "int64, cannot"),
        (IMAGE, {"reward": None}, "reward must be one number.* found None"),
        (IMAGE, {"reward": "1"}, "reward must be one number.* found the str '1'"),
        (IMAGE, {"terminated": np.ones(2)}, r"found float64 of shape \(2,\)"),
        (IMAGE, {"reward": np.ones(257)}, "the most is 256 numbers"),
        (IMAGE, {"terminated": None}, "terminated must be one number; found None"),
        (IMAGE, {"truncated": [True, False]}, "truncated must be one number"),
        (IMAGE, {"info": None}, "info must be a dict; found None"),
    ],
)
def test_a_bad_result_is_an_error_in_the_parent(space, script, message):
    with pytest.raises(vecenv.VecEnvError, match=message) as caught:
        step_once(space, num_workers=1, **script)
    assert caught.value.env_id == 1 and isinstance(caught.value, ValueError)


def test_a_bad_first_observation_is_an_error_too():
    env_fns = [partial(Scripted, IMAGE, first=GOOD.T)]
    with (
        vecenv.AsyncVectorEnv(env_fns, num_workers=0) as envs,
        pytest.raises(ValueError, match="env 0 in reset"),
    ):
        envs.reset()


@pytest.mark.parametrize(
    "observation",
    [
        GOOD.astype(np.int64),
        GOOD.astype(np.float32),
        GOOD.astype(object),
        GOOD.astype(">u2"),
        GOOD.tolist(),
        GOOD[None, :, :, None],
        np.asfortranarray(GOOD),
    ],
)
def test_an_observation_that_loses_nothing_is_cast_but_the_final_one_is_not(observation):
    assert_same(step_once(IMAGE, observation=observation)[0][1], GOOD)
    info = step_once(IMAGE, mode=SAME_STEP, observation=observation, truncated=True)[4]
    assert_same(info["final_obs"][1], observation)


def test_a_large_integer_among_others_is_not_rounded():
    space = spaces.Box(0, 9, (2,), np.uint64)
    assert step_once(space, observation=[2**63 - 1, 2**63])[0][1].tolist() == [2**63 - 1, 2**63]
    space = spaces.Box(0, 2**62, (2,), np.int64)
    assert step_once(space, observation=[2**53 + 1, 1.0])[0][1].tolist() == [2**53 + 1, 1]


def test_a_dict_comes_in_the_spaces_order_without_extra_keys():
    given = OrderedDict(extra=1, b=GOOD, a=2)
    observations = step_once(spaces.Dict(a=spaces.Discrete(3), b=IMAGE), observation=given)[0]
    assert type(observations) is dict and list(observations) == ["a", "b"]
    assert observations["a"][1] == 2


@pytest.mark.parametrize(
    "number", [np.array([2.0]), np.array([[2]]), [2], np.array(2), np.float16(2), Fraction(4, 2)]
)
def test_a_reward_or_flag_of_size_one_is_a_scalar(number):
    _, rewards, terminated, truncated, _ = step_once(reward=number, terminated=number)
    assert_same(rewards, np.array([0.0, 2.0]))
    assert_same((terminated, truncated), (np.array([False, True]), np.array([False, False])))


def test_tensors_from_an_env_are_stored():
    torch = pytest.importorskip("torch")
    reward = torch.tensor(1.5, requires_grad=True)
    observations, rewards, *_ = step_once(IMAGE, observation=torch.tensor(GOOD), reward=reward)
    assert_same(observations[1], GOOD)
    assert rewards[1] == 1.5


class Reuser(gym.Env):
    """Returns the same array and the same info every time."""

    observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,), np.int64), word=Word())
    action_space = spaces.Discrete(2)

    def __init__(self, space=None, extra=None):
        self.observation_space = space or self.observation_space
        self.counter = itertools.count()
        self.observation = {"count": np.zeros(1, np.int64), "word": {"word": ""}}
        self.info = {"count": self.observation["count"], **(extra or {})}

    def reset(self, *, seed=None, options=None):
        count = self.observation["count"][0] = next(self.counter)
        self.observation["word"]["word"] = "z" * count
        if isinstance(self.observation_space, spaces.Box):
            return self.observation["count"], self.info
        return self.observation, self.info

    def step(self, action):
        observation, info = self.reset()
        return observation, 0.0, bool(action), False, info


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("arguments", [(Reuser.observation_space["count"],), (None, {"a": "b"})])
def test_what_an_env_reuses_is_copied_before_the_reset(num_workers, arguments):
    env_fns = [partial(Reuser, *arguments)] * 2
    assert_equals_sync(env_fns, 10, SAME_STEP, **quick(num_workers))


class Sampler(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (160, 160, 3), np.uint8),
            graph=spaces.Graph(spaces.Box(0, 1, (2,)), None),
            sequence=spaces.Sequence(spaces.Discrete(5)),
            text=spaces.Text(20),
            either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
            word=Word(),
        )

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, bool(action), False, {}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_text_graphs_and_custom_spaces_beside_an_image_equal_sync(mode):
    assert_equals_sync([Sampler] * 3, 8, vecenv.AutoresetMode(mode), **quick(2))


def test_without_copy_text_is_still_updated():
    with vecenv.AsyncVectorEnv([Sampler] * 2, copy=False, **quick(2)) as envs:
        first, _ = envs.reset(seed=0)
        texts = first["text"]
        second = envs.step([0, 0])[0]
        assert second["image"] is first["image"]
        assert len({*texts, *second["text"]}) == 4
        assert envs.observations["text"] == second["text"]
