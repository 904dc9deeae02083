"""A custom wrapper in a batch, together with workers, checkpoints, branching and evaluation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import timeless
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, oracle, quick, record

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")


def hopper():
    env = users.Randomised(gym.make("Hopper-v5", max_episode_steps=11))
    return users.Shaped(users.cleanrl_mujoco(users.Scripted(env, {"repeat", "change"})))


def pendulum():
    return users.Shaped(users.cleanrl_mujoco(gym.make("Pendulum-v1", max_episode_steps=11)))


def play(envs, steps):
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *envs.action_space.shape))
    return timeless([envs.step(each) for each in actions.astype(np.float32)])


@pytest.mark.parametrize(("factory", "mode"), [(hopper, MODES[0]), (pendulum, MODES[1])])
def test_a_checkpoint_and_a_branch_go_on_as_sync_does(factory, mode):
    with (
        vecenv.AsyncVectorEnv([factory] * 4, autoreset_mode=mode, **quick(2)) as envs,
        oracle([factory] * 4, mode) as sync,
    ):
        assert_same(timeless(record(envs, 7)), timeless(record(sync, 7)))
        checkpoint, states = envs.state_dict(), [envs.get_state(env) for env in range(4)]
        expected = play(sync, 15)
        assert_same(play(envs, 15), expected)
        envs.load_state_dict(checkpoint)
        assert_same(play(envs, 15), expected)
        for env, state in enumerate(states):
            envs.set_state(state, env)
        assert_same(play(envs, 15), expected)
        assert "plain" not in {worker.kind for worker in envs.workers}


def test_an_evaluation_and_the_training_after_it_equal_the_plain_paths():
    runs = []
    for fast in (True, False):
        with vecenv.AsyncVectorEnv([pendulum] * 3, fast=fast, **quick(1)) as envs:
            record(envs, 7)
            result = vecenv.evaluate(envs, lambda obs: obs[:, :1], episodes=5)
            runs.append((result.returns, result.lengths, timeless(record(envs, 7))))
    assert_same(*runs)


def test_envs_of_one_worker_each_draw_from_their_own_copy_of_a_captured_generator():
    generator = np.random.default_rng(0)

    def factory():
        return w.TransformReward(pendulum(), lambda reward: reward + generator.normal())

    with vecenv.AsyncVectorEnv([factory] * 3, **quick(1)) as envs:
        found = record(envs, 14)
        assert envs.workers[0].kind == "classic"
    with vecenv.AsyncVectorEnv([factory] * 3, fast=False, **quick(3)) as envs:
        assert_same(timeless(found), timeless(record(envs, 14)))
