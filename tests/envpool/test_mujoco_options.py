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
    *((task_id, NO_FORCES) for task_id in ("Ant-v3", "Ant-v5", "Humanoid-v5", "Hopper-v5")),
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


@pytest.mark.parametrize("version", [4, 5])
def test_standing_up_without_forces_costs_no_impact(version):
    assert_lands_as_in_envpool(f"HumanoidStandup-v{version}", NO_FORCES, np.inf)
    with envpool.make_gym(f"HumanoidStandup-v{version}", **NO_FORCES, **IN_PROCESS) as envs:
        for actions in np.zeros((12, 1, 17)):
            _, rewards, _, _, info = envs.step(actions)
        assert rewards == pytest.approx(info["reward_linup"] + 1)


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
