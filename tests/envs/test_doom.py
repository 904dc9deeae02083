import os
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
import vizdoom

from tests.envs.oracle import play_beside, real_envpool
from vecenv.envs import DoomEnv

SCENARIOS = Path(vizdoom.scenarios_path)


def beside_envpool(task_id, steps, *, pixels=False, **options):
    oracle = real_envpool("make_gym", task_id, seed=5, **options)
    config = oracle.config
    iwad = os.path.join(config["base_path"], config["iwad_path"] + ".wad")
    with DoomEnv(config["cfg_path"], iwad_path=iwad, **options) as env:
        space = env.action_space
        assert env.observation_space == oracle.observation_space
        assert space.shape == oracle.action_space.shape
        assert space.shape or space == oracle.action_space

        def choose(rng):
            return rng.integers(2, size=space.shape) * 1.0 if space.shape else rng.integers(space.n)

        return play_beside(env, oracle, 5, steps, choose, pixels=pixels)


def test_pixels_rewards_and_infos_equal_envpool():
    seen = beside_envpool("Basic-v1", 150, pixels=True)
    assert seen["terminated"] and seen["rewards"]


def test_deaths_equal_envpool():
    seen = beside_envpool("D1Basic-v1", 200, episodic_life=True, reward_config={"HEALTH": (1, -2)})
    assert seen["terminated"] and seen["rewards"]


def test_combined_actions_and_time_limits_equal_envpool():
    options = {"use_combined_action": True, "force_speed": True, "max_episode_steps": 90}
    seen = beside_envpool("D3Battle-v1", 200, **options)
    assert seen["truncated"] and seen["rewards"]


def test_weapons_and_delta_buttons_equal_envpool():
    deltas = {"TURN_LEFT_RIGHT_DELTA": (3, -5, 5)}
    options = {"use_combined_action": True, "delta_button_config": deltas, "weapon_duration": 2}
    assert beside_envpool("Deathmatch-v1", 120, **options)["rewards"]


def test_a_frame_is_the_engines_screen_resized():
    with DoomEnv(SCENARIOS / "basic.cfg", stack_num=2, render_mode="rgb_array") as env:
        first, _ = env.reset(seed=0)
        second = env.step([1, 0, 0])[0]
        expected = cv2.resize(env.render(), (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(env.render(), env.game.get_state().screen_buffer)
        np.testing.assert_array_equal(second[3:], expected.transpose(2, 0, 1))
        np.testing.assert_array_equal(second[:3], first[3:])
        assert not np.array_equal(first, second)


def test_a_seed_gives_the_same_episodes_on_a_new_and_a_used_env():
    with DoomEnv(SCENARIOS / "basic.cfg") as env:

        def play(seed):
            return [env.reset(seed=seed)[0].tobytes(), env.reset()[0].tobytes()]

        assert play(1) == play(1) != play(2)


def test_episodes_are_recorded():
    with DoomEnv(SCENARIOS / "basic.cfg", lmp_prefix="demos/run_") as env:
        for _ in range(2):
            env.reset()
            env.step([0, 0, 1])
    assert sorted(path.name for path in Path("demos").iterdir()) == ["run_0.lmp", "run_1.lmp"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"wad_path": "missing.wad"}, FileNotFoundError, "wad_path"),
        ({"force_speed": True}, ValueError, "use_combined_action"),
        ({"reward_config": {"HELTH": (1, 1)}}, ValueError, "HELTH"),
        ({"use_combined_action": True, "delta_button_config": {"X": (3, 0, 1)}}, ValueError, "'X'"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        DoomEnv(SCENARIOS / "basic.cfg", **options)


def test_a_bad_call_is_refused():
    with DoomEnv(SCENARIOS / "basic.cfg", use_combined_action=True) as env:
        with pytest.raises(gym.error.ResetNeeded):
            env.step(0)
        with pytest.raises(ValueError, match=r"Discrete\(6\), not -1"):
            env.step(-1)
