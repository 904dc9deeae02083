import importlib.util

import gymnasium as gym
import numpy as np
import pytest

from vecenv.envs import DMControlEnv

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="no dm_control")


@pytest.mark.parametrize(
    ("domain", "task", "steps"),
    [
        ("cheetah", "run", 1100),
        ("finger", "turn_hard", 50),
        ("humanoid", "walk", 50),
        ("lqr", "lqr_2_1", 50),
        ("point_mass", "hard", 50),
    ],
)
def test_episodes_equal_the_suites(domain, task, steps):
    with DMControlEnv(domain, task) as env:
        from dm_control import suite

        oracle = suite.load(domain, task, task_kwargs={"random": 3})
        (observation, _), expected = env.reset(seed=3), oracle.reset()
        for action in np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape)):
            assert observation in env.observation_space
            assert list(observation) == list(expected.observation)
            np.testing.assert_equal(observation, dict(expected.observation))
            if expected.last():
                (observation, _), expected = env.reset(), oracle.reset()
                continue
            (observation, *outcome, _), expected = env.step(action), oracle.step(action)
            assert outcome == [expected.reward, False, expected.last()]


def test_frame_skip_counts_physics_steps():
    with DMControlEnv("pendulum", "swingup", frame_skip=3, max_episode_steps=2) as env:
        env.reset(seed=0)
        assert [env.step([0.5])[3] for _ in range(2)] == [False, True]
        assert env.physics.time() == pytest.approx(6 * env.physics.timestep())


def test_a_task_that_ends_by_itself_terminates():
    with DMControlEnv("lqr", "lqr_2_1") as env:
        env.reset(seed=0)
        with env.physics.reset_context():
            env.physics.data.qpos[:] = 0
        assert env.step([0.0])[2:4] == (True, False)


def test_random_terrain_needs_no_graphics():
    with DMControlEnv("quadruped", "escape") as env:
        env.reset(seed=0)
        assert env.physics.model.hfield_data.std() > 0


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="sprint"):
        DMControlEnv("cheetah", "sprint")
    with DMControlEnv("reacher", "easy") as env:
        with pytest.raises(gym.error.ResetNeeded):
            env.step([0.0, 0.0])
        env.reset()
        with pytest.raises(ValueError, match=r"shape \(2,\), not \(\)"):
            env.step(0.0)
