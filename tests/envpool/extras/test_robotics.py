import gymnasium as gym
import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import (
    IN_PROCESS,
    assert_plays_as_envpool,
    assert_same,
    assert_same_space,
    assert_specified_as_in_envpool,
    each_id,
)
from tests.envs.oracle import real_envpool
from vecenv.envpool.settings import PoolSettings
from vecenv.envpool.tasks import robotics

pytest.importorskip("gymnasium_robotics")

USUAL = ["FetchPush-v1", "AdroitHandPen-v1", "PointMaze_UMazeDense-v3"]
GOALS = [task_id for task_id in robotics.IDS if not task_id.startswith(("Adroit", "Franka"))]


@pytest.mark.parametrize("task_id", each_id(robotics.IDS, USUAL))
def test_specs_and_results_have_envpools_form(task_id):
    assert_specified_as_in_envpool(task_id)
    assert_plays_as_envpool(task_id)


@pytest.mark.parametrize("task_id", each_id(GOALS, ["FetchSlide-v4", "HandManipulatePenDense-v1"]))
def test_envpools_goals_give_envpools_distances_and_rewards(task_id):
    oracle = real_envpool("make_gym", task_id)
    oracle.reset()
    observation, rewards, _, _, info = oracle.step(np.zeros((1, *oracle.action_space.shape)))
    goals = {key: part[0] for key, part in observation.items()}
    with PoolSettings(task_id, {}).env_fn(0)() as env:
        assert env.info(goals, {})["distance"] == pytest.approx(info["distance"][0])
        reward = env.unwrapped.compute_reward(goals["achieved_goal"], goals["desired_goal"], {})
    assert reward == pytest.approx(rewards[0], abs=1e-5)


@pytest.mark.parametrize("name", each_id(["Door", "Hammer", "Pen", "Relocate"], ["Hammer"]))
def test_adroits_distance_is_envpools(name):
    task_id = f"AdroitHand{name}-v1"
    oracle = real_envpool("make_gym", task_id)
    actions = np.zeros((1, *oracle.action_space.shape))
    observations, *_, expected = [oracle.step(actions) for _ in range(3)][-1]
    with PoolSettings(task_id, {}).env_fn(0)() as env:
        env.reset(seed=0)
        info = [env.step(actions[0]) for _ in range(2)][-1][4]
        # The nail is not observed, but it starts as far from its goal in every episode.
        found = info if name == "Hammer" else env.info(observations[0], info)
    assert found["distance"] == pytest.approx(expected["distance"][0], abs=1e-6)


@pytest.mark.slow
def test_a_kitchen_without_noise_is_envpools_whichever_its_chores():
    options = {"robot_noise_ratio": 0.0, "object_noise_ratio": 0.0, "frame_stack": 2}
    assert_plays_as_envpool("FrankaKitchen-v1", 0.1, tasks_to_complete=["kettle"], **options)


def test_the_gripper_moves_as_in_envpool():
    oracle = real_envpool("make_gym", "FetchReach-v4")
    with envpool.make_gym("FetchReach-v4", **IN_PROCESS) as envs:
        for actions in np.random.default_rng(0).uniform(-1, 1, (8, 1, 4)):
            found, expected = envs.step(actions)[0], oracle.step(actions)[0]
            assert_same(found["observation"], expected["observation"], 1e-3)


@pytest.mark.parametrize("task_id", each_id([*USUAL, "FrankaKitchen-v1"], USUAL[2:]))
def test_pixels_have_envpools_form(task_id):
    options = {"from_pixels": True, "frame_stack": 2, "render_width": 32}
    expected = real_envpool("make_spec", task_id, **options).observation_space
    with envpool.make_gym(task_id, **options, **IN_PROCESS) as envs:
        assert_same_space(envs.observation_space, expected)
        observations, _ = envs.reset()
    assert expected.contains(observations[0]) and observations.std() > 1


def test_fetchslide_starts_as_in_its_package():
    with (
        gym.make("gymnasium_robotics:FetchSlide-v4") as env,
        envpool.make_gym("FetchSlide-v4", seed=3, **IN_PROCESS) as envs,
    ):
        assert_same(envs.reset()[0]["observation"][0], env.reset(seed=3)[0]["observation"])
