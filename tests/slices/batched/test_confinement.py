"""The envs go unchecked only beneath wrappers that cannot change them."""

import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import twins
from vecenv.slices.batched.confinement import Confinement
from vecenv.slices.batched.forms import Recogniser

SCALE, ENVS = 2.0, [gym.Env()]


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=5)


def is_confined(env):
    return Confinement(Recogniser().chain(env)).holds()


def squash(value):
    return math.tanh(SCALE * value)


def rewarding(reward, **members):
    return type("Mine", (gym.RewardWrapper,), {"reward": reward, **members})


def holding(find):
    def wrap(env):
        wrapper = rewarding(lambda self, reward: reward + len(self.held.copy()))(env)
        wrapper.held = find(env)
        return wrapper

    return wrap


@pytest.mark.parametrize(
    "wrapper",
    [
        users.Shaped,
        users.InPlace,
        holding(lambda env: [np.ones(3), (1.0, "a")]),
        rewarding(lambda self, reward: max(squash(reward), self.floor), floor=-1),
        lambda env: w.TransformReward(env, squash),
    ],
)
def test_a_wrapper_that_only_computes_is_confined(wrapper):
    assert is_confined(wrapper(pendulum()))


@pytest.mark.parametrize(
    "wrapper",
    [
        users.Meddling,
        users.Noisy,
        users.Randomised,
        holding(lambda env: [env]),
        holding(lambda env: env.action_space.low[:1]),
        holding(lambda env: gym.make("Hopper-v5").unwrapped.data.cfrc_ext[1:]),
        lambda env: users.Scripted(env, ()),
        lambda env: w.TransformReward(env, lambda reward: env),
        lambda env: w.TransformReward(env, lambda reward, env=env: reward),
        rewarding(lambda self, reward: self.env),
        rewarding(lambda self, reward: self.unwrapped.g),
        rewarding(lambda self, reward: squash(self)),
        rewarding(lambda self, reward: [self.env.close() for _ in range(2)]),
        rewarding(lambda self, reward: ENVS[0]),
        rewarding(lambda self, reward: globals()),
        rewarding(lambda self, reward: self.core, core=property(lambda self: 1.0)),
        rewarding(lambda self, reward: self.g, __getattr__=lambda self, name: 1.0),
        rewarding(lambda *arguments: arguments[0].env),
    ],
)
def test_a_wrapper_that_may_reach_the_env_is_not_confined(wrapper):
    assert not is_confined(wrapper(pendulum()))


class Latecomer(gym.Wrapper):
    """Is confined until a call gives it the env, which its steps then change."""

    core = None

    def take_hold(self):
        self.core = self.unwrapped

    def step(self, action):
        if core := self.core:
            core.g = core.g * 1.1
        return self.env.step(action)


@pytest.mark.usefixtures("few_envs_are_batched")
def test_a_call_may_end_a_wrappers_confinement(batch_sizes):
    assert is_confined(Latecomer(pendulum()))
    with twins(lambda: Latecomer(pendulum())) as pair:
        pair.play(8)
        pair.ours.call("take_hold"), pair.theirs.call("take_hold")
        pair.play(8)
        pair.assert_same_objects()
    assert set(batch_sizes) == {3}
