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
from vecenv.envpool.tasks import metaworld

pytest.importorskip("metaworld")


@pytest.mark.parametrize("task_id", each_id(metaworld.IDS, ["MetaWorld/DoorOpen-v3"]))
def test_specs_forms_and_the_hands_path_are_envpools(task_id):
    assert_specified_as_in_envpool(task_id)
    assert_plays_as_envpool(task_id)
    oracle = real_envpool("make_gym", task_id, max_episode_steps=3)
    with envpool.make_gym(task_id, max_episode_steps=3, **IN_PROCESS) as envs:
        for actions in np.random.default_rng(0).uniform(-1, 1, (5, 1, 4)):
            found, expected = envs.step(actions), oracle.step(actions)
            assert_same(found[0][:, :4], expected[0][:, :4], 0.01)
            assert_same(found[0][:, 36:], expected[0][:, 36:])
            assert_same(
                (*found[2:4], found[4]["task_id"]), (*expected[2:4], expected[4]["task_id"])
            )


def test_each_reset_draws_a_goal_from_the_envs_own_seed():
    options = {"num_envs": 3, "seed": [1, 1, 2], "partially_observable": False}
    with envpool.make_gym("MetaWorld/Reach-v3", num_threads=1, **options) as envs:
        first, second = (envs.reset()[0][:, 36:] for _ in range(2))
        assert_same(envs.step(np.zeros((3, 4)))[0][:, 36:], second)
    assert_same(first[0], first[1])
    assert (first[0] != first[2]).all() and (first != second).all()


def test_pixels_have_envpools_form_and_follow_the_hand():
    task_id = "MetaWorld/Reach-v3"
    options = {"from_pixels": True, "frame_stack": 2, "render_width": 48}
    expected = real_envpool("make_spec", task_id, **options).observation_space
    with envpool.make_gym(task_id, **options, **IN_PROCESS) as envs:
        assert_same_space(envs.observation_space, expected)
        first = envs.reset()[0][0]
        second, third = (envs.step(np.ones((1, 4)))[0][0] for _ in range(2))
    assert expected.contains(first) and first.std() > 1
    assert_same(third[:3], second[3:])
    assert (third[3:] != first[3:]).any()
