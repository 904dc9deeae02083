"""Whoever reads or changes the envs, and whenever, finds and gets what `SyncVectorEnv` gives."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

from tests.slices.batched.twins import state_of, twins
from tests.support.compare import assert_same

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")


def test_with_no_workers_an_env_that_was_handed_out_can_be_changed():
    with twins(partial(gym.make, "CartPole-v1")) as pair:
        pair.play(3)
        for envs in (pair.ours, pair.theirs):
            for env in envs.get_attr("unwrapped"):
                env.gravity = 1.6
        pair.play(20)


def test_with_no_workers_the_envs_are_whole_between_steps():
    for env_id in ("CartPole-v1", "Hopper-v5"):
        with twins(partial(gym.make, env_id), 2) as pair:
            pair.play(3)
            kept = [[getattr(env.unwrapped, "state", None) for env in both] for both in pair.pairs]
            pair.play(3)
            for (ours, theirs), states in zip(pair.pairs, kept, strict=True):
                assert_same(state_of(ours), state_of(theirs))
                assert_same(*states)


class Reusing(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.buffer = np.zeros(env.observation_space.shape, np.float32)

    def observation(self, observation):
        self.buffer[:] = observation
        return self.buffer


@pytest.mark.parametrize("function", [lambda obs: obs, lambda obs: obs * 1])
def test_a_reused_buffer_reaches_a_frame_stack_as_it_does_alone(function):
    def factory():
        env = w.TransformObservation(Reusing(gym.make("Pendulum-v1")), function, None)
        return w.FrameStackObservation(env, 3)

    with twins(factory) as pair:
        pair.play(8)
        assert pair.kind == "classic"
