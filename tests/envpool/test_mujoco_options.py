"""The MuJoCo options that have no argument of the same meaning in Gymnasium."""

import os
import subprocess
import sys

import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_same
from tests.envs.oracle import real_envpool

NO_FORCES = {"post_constraint": False}
CASES = [
    ("Ant-v5", {"use_contact_force": False}),
    ("Humanoid-v5", {"use_contact_force": False}),
    ("Humanoid-v4", {"use_contact_force": True, **NO_FORCES}),
    ("Humanoid-v4", {"use_contact_force": False, "post_constraint": True}),
    *((task_id, NO_FORCES) for task_id in ("Ant-v5", "Humanoid-v5", "Hopper-v5")),
    *((task_id, {}) for task_id in ("Ant-v3", "Humanoid-v3", "Humanoid-v4")),
    ("Swimmer-v4", {"frame_skip": 10}),
    ("Ant-v4", {"frame_skip": 2}),
]


def assert_lands_as_in_envpool(task_id, options, tolerance):
    oracle = real_envpool("make_gym", task_id, **options)
    with envpool.make_gym(task_id, **options, **IN_PROCESS) as envs:
        # Long enough to touch the ground.
        for actions in np.full((12, 1, *envs.action_space.shape), 0.05):
            found, expected = envs.step(actions), oracle.step(actions)
            if task_id == "Humanoid-v5":  # Gymnasium's are the torso's, not the mass's
                for key in ("x_position", "y_position", "distance_from_origin"):
                    del found[4][key], expected[4][key]
            assert_same(found, expected, tolerance)
            assert_same(found[0][:, -78:].any(), expected[0][:, -78:].any())
            for key in {"reward_contact", "reward_impact"} & expected[4].keys():
                assert_same(found[4][key] == 0, expected[4][key] == 0)


@pytest.mark.parametrize(("task_id", "options"), CASES, ids=str)
def test_without_noise_an_episode_is_envpools(task_id, options):
    tolerance = (
        0.2 if task_id.startswith("Ant") else 1e-3
    )  # Its landing varies with MuJoCo's version.
    assert_lands_as_in_envpool(task_id, {"reset_noise_scale": 0.0, **options}, tolerance)


@pytest.mark.parametrize(("version", "options"), [(2, {}), (4, {}), (5, NO_FORCES)])
def test_standing_up_without_forces_costs_no_impact(version, options):
    task_id = f"HumanoidStandup-v{version}"
    assert_lands_as_in_envpool(task_id, options, np.inf)
    with envpool.make_gym(task_id, **options, **IN_PROCESS) as envs:
        assert_same(envs.reset()[1], real_envpool("make_gym", task_id, **options).reset()[1])
        for actions in np.zeros((12, 1, 17)):
            _, rewards, _, _, info = envs.step(actions)
        assert rewards == pytest.approx(info["reward_linup"] + 1)


@pytest.mark.parametrize(
    ("task_id", "switches"),
    [
        *((f"Pusher-v{version}", {}) for version in (2, 4, 5)),
        ("Pusher-v4", {"reward_after_step": True}),
        ("Pusher-v4", {"weighted_reward_info": True}),
    ],
    ids=str,
)
def test_from_envpools_start_a_pusher_gets_envpools_rewards(task_id, switches):
    weights = {"ctrl_cost_weight": 0.3, "dist_cost_weight": 2.0, "near_cost_weight": 0.7} | switches
    oracle = real_envpool("make_gym", task_id, **weights)
    (start,), _ = oracle.reset()

    def place(env):
        robot = env.unwrapped
        positions = robot.data.qpos.copy()
        positions[7:9] += (start[17:19] - robot.get_body_com("object")[:2])[::-1]
        robot.set_state(positions, np.r_[start[7:14], np.zeros(4)])

    with envpool.make_gym(task_id, **weights, **IN_PROCESS) as envs:
        envs.reset()
        envs._run("apply", {0: (place, ())})
        for each in (envs, oracle):  # Before v5, this step's reward is still of the old place.
            each.step(np.ones((1, 7)))
        for actions in np.ones((20, 1, 7)):
            assert_same(envs.step(actions), oracle.step(actions), 1e-6)


@pytest.mark.parametrize(("task_id", "options"), [*CASES[:3], *CASES[-2:]], ids=str)
def test_the_options_keep_the_batched_path(task_id, options):
    with envpool.make_gym(task_id, num_envs=4, num_threads=1, context="fork", **options) as envs:
        envs.reset()
        assert "mujoco" in envs.workers[0].kind


# EnvPool draws only if the system's EGL is loaded before its own, so it runs in another process.
ENVPOOLS_PIXELS = """if True:
    import sys, numpy as np
    import envpool
    envs = envpool.make_gym("Hopper-v4", **eval(sys.argv[1]))
    np.save("pixels", [envs.step(np.full((1, 3), 0.5))[0] for _ in range(6)])
"""


def test_pixels_are_envpools_through_steps_and_a_reset():
    pytest.importorskip("envpool")
    options = {"from_pixels": True, "frame_stack": 3, "render_width": 40, "render_height": 32}
    options |= {"reset_noise_scale": 0.0, "frame_skip": 12, "max_episode_steps": 3}
    command = [sys.executable, "-c", ENVPOOLS_PIXELS, repr(options)]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": "libEGL.so.1"})
    with envpool.make_gym("Hopper-v4", **options, **IN_PROCESS) as envs:
        found = np.array([envs.step(np.full((1, 3), 0.5))[0] for _ in range(6)])
    expected = np.load("pixels.npy")
    assert_same(found, expected, np.inf)
    # The two versions of MuJoCo shade the floor a little differently.
    differences = np.abs(found[:, None].astype(int) - expected).mean((2, 3, 4, 5))
    assert differences.argmin(1).tolist() == [0, 1, 2, 3, 0, 1] and differences.trace() < 6 * 2
    np.testing.assert_array_equal(found[3, :, :6], found[2, :, 3:])


def test_dm_controls_pixels_are_what_each_env_renders():
    pytest.importorskip("dm_control")
    options = {"num_envs": 2, "from_pixels": True, "frame_stack": 2, "render_camera_id": 0}
    oracle = real_envpool("make_spec", "ReacherEasy-v1", **options)
    with envpool.make_dm(
        "ReacherEasy-v1", **options, render_mode="rgb_array", **IN_PROCESS
    ) as envs:
        frames = []
        for actions in np.ones((3, 2, 2)):
            observation = envs.step(actions).observation
            frames.append(envs.render([0, 1]).transpose(0, 3, 1, 2))
    assert observation._fields == oracle.observation_spec()._fields
    np.testing.assert_array_equal(observation.pixels, np.concatenate(frames[1:], 1))
    assert not np.array_equal(*observation.pixels)
