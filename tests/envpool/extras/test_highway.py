import gymnasium as gym
import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import (
    IN_PROCESS,
    assert_plays_as_envpool,
    assert_specified_as_in_envpool,
    each_id,
)
from vecenv.envpool.tasks import highway

pytest.importorskip("highway_env")

USUAL = ["LaneKeeping-v0", "ParkingActionRepeat-v0", "two-way-v0"]


@pytest.mark.parametrize("task_id", each_id(highway.IDS, USUAL))
def test_specs_and_results_have_envpools_form(task_id):
    assert_specified_as_in_envpool(task_id)
    assert_plays_as_envpool(task_id)


def test_an_empty_road_is_envpools():
    options = {"vehicles_count": 0, "lanes_count": 2, "initial_lane_id": 0, "policy_frequency": 5}
    options |= {"observation_vehicles_count": 3, "reward_speed_low": 10.0, "duration": 2}
    actions = np.random.default_rng(0).integers(5, size=14)
    assert_plays_as_envpool("HighwayFast-v0", 0.01, actions, **options)  # It starts at a random x.


def test_an_option_that_the_env_would_ignore_is_refused():
    with pytest.raises(TypeError, match="lanes_count"):
        envpool.make_spec("Merge-v0", lanes_count=2)


def test_lane_keeping_pays_as_in_its_package():
    with (
        gym.make("highway_env:lane-keeping-v0", disable_env_checker=True) as env,
        envpool.make_gym("LaneKeeping-v0", seed=3, **IN_PROCESS) as envs,
    ):
        env.reset(seed=3), envs.reset()
        for actions in np.full((5, 1, 1), 0.1, np.float32):
            assert envs.step(actions)[1][0] == pytest.approx(env.step(actions[0])[1], abs=1e-5)
