import pickle
import subprocess
import sys

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.envs.oracle import play_beside, real_envpool
from vecenv.envpool import list_all_envs
from vecenv.envs import AtariEnv


def beside_envpool(game, steps, **options):
    task_id = "".join(word.capitalize() for word in game.split("_")) + "-v5"
    oracle = real_envpool("make_gym", task_id, noop_max=1, seed=7, **options)
    env = AtariEnv(game, noop_max=1, **options)
    assert env.observation_space == oracle.observation_space
    assert env.action_space == oracle.action_space
    return play_beside(env, oracle, 7, steps, lambda rng: rng.integers(env.action_space.n))


@pytest.mark.parametrize(
    ("game", "steps"),
    [
        ("breakout", 500),
        ("pong", 1100),
        pytest.param("space_invaders", 900, marks=pytest.mark.slow),
        pytest.param("qbert", 500, marks=pytest.mark.slow),
    ],
)
def test_whole_games_equal_envpool(game, steps):
    seen = beside_envpool(game, steps)
    assert seen["game_over"] and seen["rewards"]


@pytest.mark.parametrize(
    ("game", "steps"), [("breakout", 400), pytest.param("ms_pacman", 700, marks=pytest.mark.slow)]
)
def test_lost_lives_equal_envpool(game, steps):
    seen = beside_envpool(game, steps, episodic_life=True, reward_clip=True)
    assert seen["terminated"] > 2 * seen["game_over"] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"gray_scale": False, "stack_num": 2},
        {"img_height": 88, "img_width": 88, "stack_num": 1, "use_inter_area_resize": False},
        {"frame_skip": 1, "use_fire_reset": False},
        {"frame_skip": 7, "full_action_space": True, "img_height": 64, "img_width": 96},
        {"repeat_action_probability": 0.25, "episodic_life": True},
        {"mode": 8, "difficulty": 1, "frame_skip": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_and_time_limits_equal_envpool(options):
    assert beside_envpool("breakout", 220, max_episode_steps=90, **options)["truncated"]


def test_a_tall_screen_is_cut_as_envpool_cuts_it():
    assert AtariEnv("air_raid").ale.getScreenDims()[0] > 210
    assert beside_envpool("air_raid", 60, max_episode_steps=40)["truncated"]


@pytest.mark.slow
@pytest.mark.parametrize("task_id", list_all_envs()[:104])
def test_every_game_equals_envpool(task_id):
    game = real_envpool("make_spec", task_id).config.task
    seen = beside_envpool(game, 600, episodic_life=True, max_episode_steps=400)
    assert seen["terminated"] + seen["truncated"]


@pytest.mark.parametrize("game", ["seaquest", "enduro"])
def test_pixels_equal_a_plain_loop_on_the_emulator(game):
    env = AtariEnv(game, noop_max=1, use_fire_reset=False, full_action_space=True)
    ale = AtariEnv(game).ale
    env.reset(seed=0)
    ale.reset_game()
    ale.act(0)
    for action in np.random.default_rng(0).integers(18, size=200).tolist():
        screens = [(ale.act(action), ale.getScreenGrayscale())[1] for _ in range(4)]
        expected = cv2.resize(np.maximum(*screens[2:]), (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(env.step(action)[0][-1], expected)


def test_a_reset_plays_from_one_to_noop_max_frames():
    env = AtariEnv("breakout", noop_max=4)
    env.reset(seed=0)
    frames = set()
    for _ in range(30):
        env.reset()
        frames.add(env.ale.getEpisodeFrameNumber())
    assert frames == {1, 2, 3, 4}


@pytest.mark.parametrize("sticky", [0.0, 0.5])
def test_a_seed_gives_the_same_game_on_a_new_and_a_used_env(sticky):
    env = AtariEnv("space_invaders", repeat_action_probability=sticky)

    def play(seed):
        env.reset(seed=seed)
        return [env.step(step % 6)[4]["ram"].tobytes() for step in range(50)]

    assert play(1) == play(1) != play(2)


def test_only_a_plain_reset_after_a_lost_life_carries_on():
    env = AtariEnv("breakout", episodic_life=True)

    def lose_a_life():
        while not env.step(1)[2]:
            pass

    env.reset(seed=0)
    lose_a_life()
    assert env.reset()[1]["lives"] == 4
    assert env.reset()[1]["lives"] == 5
    lose_a_life()
    assert env.reset(options={"new_game": True})[1]["lives"] == 5


def test_results_never_change_afterwards():
    env = AtariEnv("breakout")
    observation, info = env.reset(seed=0)
    kept = observation.copy(), info["ram"].copy()
    for _ in range(5):
        env.step(2)
    np.testing.assert_array_equal(observation, kept[0])
    np.testing.assert_array_equal(info["ram"], kept[1])


def test_it_is_an_ordinary_gymnasium_env():
    env = pickle.loads(pickle.dumps(AtariEnv("pong", stack_num=2, render_mode="rgb_array")))
    check_env(env, skip_render_check=True, skip_close_check=True)
    assert env.observation_space.shape == (2, 84, 84)
    assert env.render().shape == (210, 160, 3)
    assert env.get_action_meanings()[:2] == ["NOOP", "FIRE"]


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("Breakout", {}, "Did you mean 'breakout'"),
        ("warlords", {}, "no one-player game"),
        ("pong", {"noop_max": 0}, "noop_max"),
        ("pong", {"stack_num": 1.5}, "stack_num"),
        ("pong", {"mode": 99}, "no mode 99"),
        ("pong", {"repeat_action_probability": 25}, "from 0 to 1"),
        ("pong", {"render_mode": "human"}, "render_mode"),
    ],
)
def test_a_bad_argument_is_named(game, options, message):
    with pytest.raises(ValueError, match=message):
        AtariEnv(game, **options)


def test_a_bad_call_is_refused():
    env = AtariEnv("breakout")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    with pytest.raises(ValueError, match="newgame"):
        env.reset(options={"newgame": True})
    env.reset()
    for action in (-1, 4, 1.0, None, np.array([1, 2])):
        with pytest.raises(ValueError, match="integer action from 0 to 3"):
            env.step(action)


def test_importing_loads_no_simulator():
    heavy = {"ale_py", "cv2", "mujoco", "dm_control", "dm_env", "vizdoom", "nle", "envpool"}
    program = (
        "import sys, vecenv.envs, vecenv.envpool; vecenv.envpool.list_all_envs();"
        f"print(sorted({heavy} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
