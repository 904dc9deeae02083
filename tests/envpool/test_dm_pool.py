import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_same
from tests.envs.oracle import real_envpool


@pytest.mark.parametrize("option", ["episodic_life", "zero_discount_on_life_loss"])
def test_atari_equals_envpool(option):
    options = {"num_envs": 2, "noop_max": 1, "max_episode_steps": 80, option: True}
    oracle, zeros = real_envpool("make_dm", "Breakout-v5", **options), 0
    with envpool.make("Breakout-v5", "dm", **options, **IN_PROCESS) as envs:
        assert_same(envs.reset(), oracle.reset())
        for actions in np.random.default_rng(0).integers(4, size=(120, 2)):
            expected = oracle.step(actions)
            assert_same(envs.step(actions), expected)
            zeros += (expected.discount == 0).sum()
    assert zeros > 4


@pytest.mark.parametrize("task_id", ["CartPole-v1", "Reacher-v5", "FishUpright-v1"])
def test_step_types_and_discounts_at_a_time_limit_equal_envpools(task_id):
    oracle = real_envpool("make_dm", task_id, num_envs=2, max_episode_steps=2)
    with envpool.make_dm(task_id, num_envs=2, max_episode_steps=2, **IN_PROCESS) as envs:
        assert isinstance(envs, pytest.importorskip("dm_env").Environment)
        actions = np.zeros((2, *envs.action_spec().shape))
        for _ in range(5):
            found, expected = envs.step(actions), oracle.step(actions)
            assert_same(found, expected, np.inf)
            assert_same((found.step_type, found.discount), (expected.step_type, expected.discount))


def test_each_env_plays_the_suites_episode_when_asynchronous():
    pytest.importorskip("dm_control")
    with envpool.make_dm("ReacherEasy-v1", num_envs=3, batch_size=2, seed=9) as envs:
        envpool.make_spec("ReacherEasy-v1")  # imports the suite quietly, without a display too
        from dm_control import suite

        plain = [suite.load("reacher", "easy", task_kwargs={"random": 9 + i}) for i in range(3)]
        due = [env.reset() for env in plain]
        envs.async_reset()
        for actions in np.random.default_rng(0).uniform(-1, 1, (30, 2, 2)):
            step = envs.recv()
            for row, i in enumerate(step.observation.env_id):
                assert step.step_type[row] == due[i].step_type
                for key, value in due[i].observation.items():
                    np.testing.assert_array_equal(getattr(step.observation, key)[row], value)
                    getattr(envs.observation_spec(), key).validate(value)
                due[i] = plain[i].step(actions[row])
            envs.send(actions, step.observation.env_id)
