"""Ids, options, spaces and info keys, against real EnvPool's."""

import inspect

import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import (
    assert_same_space,
    assert_same_specs,
    assert_specified_as_in_envpool,
    each_id,
)
from tests.envs.oracle import real_envpool
from vecenv.envpool.settings import PoolSettings
from vecenv.envpool.tasks import (
    atari,
    box2d,
    dm_control,
    doom,
    gymnasium,
    highway,
    minigrid,
    mujoco,
    pusher,
    toy_text,
)

# One task of each kind. Every other id is in the slow form.
USUAL = [
    "Breakout-v5",
    "TicTacToe3d-v5",
    *gymnasium.IDS,
    *mujoco.IDS,
    *toy_text.IDS,
    *box2d.IDS,
    *("MiniGrid-Dynamic-Obstacles-5x5-v0", "MiniGrid-ObstructedMaze-1Q-v1", "BabyAI-GoToObjS6-v1"),
    *("CheetahRun-v1", "FingerSpin-v1", "FishSwim-v1", "FishUpright-v1", "HumanoidRun-v1"),
    *("HumanoidRunPureState-v1", "QuadrupedWalk-v1", "LqrLqr21-v1"),
    *(task_id for task_id in doom.IDS if task_id != "VizdoomCustom-v1"),
]
# tests/envpool/extras has the rest, whose packages are in an environment of their own.
FAMILIES = (atari, gymnasium, mujoco, dm_control, doom, toy_text, box2d, minigrid)
EVERY = [task_id for family in FAMILIES for task_id in family.IDS if task_id != "VizdoomCustom-v1"]


def test_the_ids_are_envpools_whole_families():
    registry = pytest.importorskip("envpool.registration").registry
    families = """
        atari box2d classic_control highway minigrid toy_text vizdoom
        dmc gym metaworld robotics
    """
    expected = [
        task_id
        for task_id, (module, *_) in registry.specs.items()
        if module.rpartition(".")[2] in families.split()
    ]
    assert sorted([*envpool.list_all_envs(), *highway.REFUSED, *minigrid.REFUSED]) == sorted(
        expected
    )
    assert (len(envpool.list_all_envs()), len(registry.specs)) == (640, 1651)


@pytest.mark.parametrize("task_id", each_id(EVERY, USUAL))
def test_spaces_specs_and_defaults_equal_envpools(task_id):
    assert_specified_as_in_envpool(task_id)


@pytest.mark.parametrize(
    ("task_id", "options"),
    [
        ("Hopper-v4", {"frame_stack": 3, "exclude_current_positions_from_observation": False}),
        ("Ant-v4", {"use_contact_force": True}),
        ("Ant-v5", {"use_contact_force": False}),
        ("Hopper-v4", {"from_pixels": True, "frame_stack": 3, "render_width": 32}),
        ("FingerSpin-v1", {"from_pixels": True}),
        ("FingerSpin-v1", {"frame_stack": 2}),
        ("Pong-v5", {"gray_scale": False, "img_width": 64, "full_action_space": True}),
        ("D3Battle-v1", {"use_combined_action": True, "stack_num": 2}),
    ],
)
def test_options_change_the_spaces_as_in_envpool(task_id, options):
    expected = real_envpool("make_spec", task_id, **options)
    spec = envpool.make_spec(task_id, **options)
    assert_same_space(spec.observation_space, expected.observation_space)
    assert_same_space(spec.action_space, expected.action_space)
    assert_same_specs(spec, expected)


@pytest.mark.parametrize("task_id", [name for name in mujoco.IDS if name[-1] in "45"])
def test_every_mujoco_option_reaches_gymnasiums_env(task_id):
    """Each is either refused by name, or is the one argument that Gymnasium's env is given."""
    config = envpool.make_spec(task_id).config._asdict()
    for name, default in list(config.items())[10:]:
        if name in (
            "frame_stack",
            "xml_file",
            "frame_skip",
            "post_constraint",
            "use_contact_force",
            *pusher.SWITCHES,
        ):
            continue
        value = not default if isinstance(default, bool) else default + 1
        try:
            settings = PoolSettings(task_id, {name: value})
        except ValueError as error:
            assert name in str(error)
            continue
        with settings.env_fn(0)() as env:
            arguments = {k: v for k, v in env.spec.kwargs.items() if k != "xml_file"}
            ((argument, given),) = arguments.items()
            assert argument in inspect.signature(type(env.unwrapped)).parameters
            assert value in np.ravel(given)


@pytest.mark.parametrize(
    ("task_id", "options", "error", "message"),
    [
        ("Breakot-v5", {}, ValueError, "Did you mean 'Breakout-v5'"),
        ("BigfishEasy-v0", {}, ValueError, "list_all_envs"),
        ("BabyAI-Unlock-v0", {}, ValueError, "'minigrid:BabyAI-Unlock-v1' is its new one"),
        ("IntersectionMultiAgent-v0", {}, ValueError, "two players"),
        ("FrozenLake-v1", {"size": 5}, ValueError, "size=5"),
        ("Catch-v0", {"height": 1}, ValueError, "height"),
        ("Taxi-v3", {"frame_stack": 2}, TypeError, "frame_stack"),
        ("MiniGrid-Empty-5x5-v0", {"env_name": "doorkey"}, TypeError, "env_name"),
        (None, {}, TypeError, "task_id"),
        ("Pong-v5", {"stack_nums": 2}, TypeError, "'stack_nums'. Did you mean 'stack_num'"),
        ("Pong-v5", {"base_path": "."}, TypeError, "base_path"),
        ("Pong-v5", {"autoreset_mode": "SameStep"}, TypeError, "autoreset_mode"),
        ("Pong-v5", {"render_mode": "rgb_array", "render_width": 64}, ValueError, "render_width"),
        ("Pong-v5", {"render_mode": "human"}, ValueError, "render_mode='human'"),
        ("Ant-v5", {"render_width": 64}, ValueError, "needs render_mode"),
        ("Ant-v5", {"legacy_healthy_reward": True}, TypeError, "legacy_healthy_reward"),
        ("Pong-v5", {"from_pixels": True}, ValueError, "from_pixels=True is for MuJoCo"),
        ("Ant-v5", {"from_pixels": True, "render_width": 0}, ValueError, "render_width"),
        ("Humanoid-v3", {"post_constraint": True}, ValueError, "use_contact_force=True"),
        ("Ant-v5", {"frame_stack": 0}, ValueError, "frame_stack"),
        ("Hopper-v4", {"xml_file": "ant.xml"}, ValueError, "xml_file='ant.xml'"),
        ("CartPole-v1", {"max_episode_steps": 0}, ValueError, "max_episode_steps"),
        ("CartPole-v1", {"num_envs": 0}, ValueError, "num_envs"),
        ("CartPole-v1", {"num_envs": 2, "batch_size": 3}, ValueError, "batch_size"),
        ("CartPole-v1", {"max_num_players": 2}, ValueError, "max_num_players"),
        ("CartPole-v1", {"gym_reset_return_info": False}, ValueError, "gym_reset_return_info"),
        ("CartPole-v1", {"seed": 2**31}, ValueError, "seed"),
        ("CartPole-v1", {"seed": None}, ValueError, "seed"),
        ("CartPole-v1", {"seed": [1, 2]}, ValueError, "one seed for each of 1"),
        ("CartPole-v1", {"seed": [1], "env_seed": [1]}, ValueError, "not as both"),
        ("CartPole-v1", {"num_threads": 1, "num_workers": 1}, ValueError, "only one"),
        ("CartPole-v1", {"thread_affinity_offset": 0, "affinity": None}, ValueError, "only one"),
        ("VizdoomCustom-v1", {}, ValueError, "cfg_path"),
    ],
)
def test_what_cannot_be_honoured_is_named(task_id, options, error, message):
    with pytest.raises(error, match=message):
        envpool.make_spec(task_id, **options)
