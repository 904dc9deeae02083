"""The manual's edits to CleanRL's scripts, under loops that read the results as those do."""

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support.pages import ROOT, python_blocks

pytest.importorskip("ale_py")
pytest.importorskip("mujoco")


@pytest.fixture
def page(monkeypatch):
    """Runs the page's nth block after its first, and returns the names that they define."""
    blocks = python_blocks(ROOT / "docs" / "cleanrl.md")

    def run(index=0):
        names = {}
        exec(blocks[0].replace("envs.close()", ""), names)
        if index:
            names.pop("envs").close()
            exec(blocks[index].replace("envs.close()", ""), names)
        return names

    return run


def test_a_script_finds_each_episodes_return_and_last_observation(page):
    with page()["envs"] as envs:
        envs.single_observation_space.dtype = np.float32  # The off-policy scripts do this.
        alone = [gym.make("CartPole-v1") for _ in range(envs.num_envs)]
        for seed, env in enumerate(alone):
            env.reset(seed=seed)
        envs.reset(seed=0)
        returns, ends = np.zeros(envs.num_envs), 0
        for _ in range(30):
            observations, rewards, _, _, infos = envs.step(np.ones(envs.num_envs, int))
            returns += rewards
            for index, env in enumerate(alone):
                expected, _, ended, _, _ = env.step(1)
                if ended:
                    assert infos["final_info"][index]["episode"]["r"] == returns[index]
                    assert np.array_equal(infos["final_observation"][index], expected)
                    expected, returns[index], ends = env.reset()[0], 0, ends + 1
                elif "final_info" in infos:
                    assert infos["final_info"][index] is None
                assert np.array_equal(observations[index], expected)
        assert ends >= 8


@pytest.mark.parametrize(("index", "shape"), [(1, (17,)), (2, (4, 84, 84))])
def test_the_edited_wrappers_give_the_shape_that_the_network_takes(page, index, shape):
    env = page(index)["env"]
    with vecenv.AsyncVectorEnv([lambda: env], num_workers=0) as envs:
        envs.reset(seed=0)
        assert envs.step(envs.action_space.sample())[0].shape == (1, *shape)


def test_an_envpool_script_can_label_wrap_and_step_its_pool(page):
    with page(3)["envs"] as pool:
        pool.num_envs, pool.single_action_space = 2, pool.action_space
        envs = gym.Wrapper(pool)
        assert isinstance(envs.action_space, gym.spaces.Discrete)
        assert envs.reset().shape == (2, 4, 84, 84)
        for _ in range(100):
            _, _, done, info = envs.step(np.ones(2, int))
            if done[0]:
                break
        assert (info["lives"][0], info["terminated"][0], info["reward"][0]) == (4, 0, 0)
