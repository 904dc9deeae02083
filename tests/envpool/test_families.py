"""Each family of tasks, played through a pool."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_same
from tests.envs.oracle import real_envpool


def test_atari_equals_envpool_through_partial_steps_and_resets():
    options = {"num_envs": 3, "noop_max": 1, "episodic_life": True, "max_episode_steps": 70}
    options |= {"repeat_action_probability": 0.25, "seed": 11}
    oracle, rng, ends = (
        real_envpool("make_gym", "Breakout-v5", **options),
        np.random.default_rng(0),
        0,
    )
    with envpool.make("Breakout-v5", env_type="gym", **options) as envs:
        assert_same(envs.reset(), oracle.reset())
        for step in range(300):
            ids = rng.permutation(3)[: rng.integers(1, 4)]
            actions = rng.integers(4, size=len(ids))
            expected = oracle.step(actions, ids)
            assert_same(envs.step(actions, ids), expected)
            ends += expected[2].sum()
            if expected[2].any() and step % 2:  # an explicit reset after a lost life starts anew
                assert_same(envs.reset(ids), oracle.reset(ids))
    assert ends > 6


@pytest.mark.parametrize(
    "task_id",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0"),
        *("Pusher-v2", "Reacher-v4", "InvertedPendulum-v5", "FingerSpin-v1", "D1Basic-v1"),
    ],
)
def test_results_have_envpools_keys_dtypes_and_time_limits(task_id):
    oracle = real_envpool("make_gym", task_id, max_episode_steps=2)
    with envpool.make_gym(task_id, max_episode_steps=2, **IN_PROCESS) as envs:
        assert_same(envs.reset(), oracle.reset(), np.inf)
        actions = np.zeros((1, *envs.action_space.shape))
        for _ in range(4):
            found, expected = envs.step(actions), oracle.step(actions)
            assert_same(found, expected, np.inf)
            assert_same(found[2:4], expected[2:4])
            assert_same(found[4]["elapsed_step"], expected[4]["elapsed_step"])


@pytest.mark.parametrize("version", [3, 4, 5])
@pytest.mark.parametrize(
    "robot", ["Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d"]
)
def test_mujoco_without_noise_starts_as_envpools_does(robot, version):
    options = {"reset_noise_scale": 0.0, "max_episode_steps": 3, "ctrl_cost_weight": 0.3}
    oracle = real_envpool("make_gym", f"{robot}-v{version}", **options)
    with envpool.make_gym(f"{robot}-v{version}", **options, **IN_PROCESS) as envs:
        for actions in np.random.default_rng(0).uniform(
            -0.1, 0.1, (6, 1, *envs.action_space.shape)
        ):
            found, expected = envs.step(actions), oracle.step(actions)
            if (robot, version) == ("Humanoid", 5):  # Gymnasium's are the torso's, not the mass's
                for key in ("x_position", "y_position", "distance_from_origin"):
                    del found[4][key], expected[4][key]
            assert_same(found[0][:, :20], expected[0][:, :20], 1e-3)
            assert_same(found[1:], expected[1:], 1e-3)


@pytest.mark.parametrize(
    ("task_id", "terms"),
    [
        ("Ant-v5", ["forward", "ctrl", "contact", "survive"]),
        ("Humanoid-v5", ["linvel", "quadctrl", "alive", "impact"]),
        ("Ant-v3", ["forward", "ctrl", "contact", "survive"]),
        ("HumanoidStandup-v2", ["linup", "quadctrl", "alive", "impact"]),
        ("HumanoidStandup-v5", ["linup", "quadctrl", "alive", "impact"]),
        ("Pusher-v5", ["dist", "ctrl", "near"]),
    ],
)
def test_the_reward_is_the_sum_of_its_terms(task_id, terms):
    with envpool.make_gym(task_id, num_envs=2, post_constraint=True, **IN_PROCESS) as envs:
        actions, used = np.full((2, *envs.action_space.shape), 0.2), set()
        envs.reset()
        for _ in range(40):
            _, rewards, _, _, info = envs.step(actions)
            assert rewards == pytest.approx(sum(info[f"reward_{term}"] for term in terms), abs=1e-4)
            used |= {term for term in terms if info[f"reward_{term}"].any()}
        assert used == set(terms)


@pytest.mark.parametrize("task_id", ["QuadrupedWalk-v1", "QuadrupedFetch-v1"])
def test_a_quadruped_observes_the_origin(task_id):
    pytest.importorskip("dm_control")
    oracle = real_envpool("make_gym", task_id, frame_stack=2)
    with envpool.make_gym(task_id, frame_stack=2, **IN_PROCESS) as envs:
        for actions in np.zeros((3, 1, 12)):
            found, expected = envs.step(actions)[0], oracle.step(actions)[0]
        (physics,) = envs._run("call", {0: (lambda env: env.unwrapped.physics, ())})
        assert_same(found["origin"][0, 1], physics.origin())
    assert_same(found, expected, np.inf)
    assert [part.any() for part in found.values()] == [part.any() for part in expected.values()]


def test_acrobots_state_is_its_joint_angles():
    env = gym.make("Acrobot-v1")
    env.reset(seed=42)
    with envpool.make_gym("Acrobot-v1", **IN_PROCESS) as envs:
        envs.reset()
        for action in [0, 0, 2, 2, 1]:
            env.step(action)
            assert envs.step([action])[4]["state"][0] == pytest.approx(env.unwrapped.state[:2])


def test_any_gymnasium_id_runs_with_its_own_options_and_infos():
    options = {"is_slippery": False, "max_episode_steps": 2}
    with envpool.make_gym("gymnasium:FrozenLake-v1", num_envs=2, **options) as envs:
        envs.reset()
        assert envs.step(np.array([1, 2]))[0].tolist() == [4, 1]
        observations, _, terminated, truncated, info = envs.step(np.array([2, 2]))
        assert observations.tolist() == [5, 2]  # the first is a hole, on the last allowed step
        assert not terminated.any() and truncated.all()
        assert info["prob"].tolist() == [1, 1] and info["_prob"].all()


@pytest.mark.parametrize(
    ("task_id", "package"),
    [
        ("Reacher-v5", "mujoco"),
        pytest.param("ReacherEasy-v1", "dm_control", marks=pytest.mark.slow),
    ],
)
def test_mujoco_envs_that_share_a_worker_render_their_own_scenes(task_id, package):
    pytest.importorskip(package)
    view = {"render_mode": "rgb_array", "render_width": 64, "render_height": 48}

    def frames(**options):
        with envpool.make_gym(task_id, num_envs=2, **view, **options) as envs:
            envs.reset()
            return [envs.render([0, 1]) for _ in range(2)][-1]

    shared = frames(num_threads=1)
    assert shared.shape == (2, 48, 64, 3)
    assert not np.array_equal(*shared)
    np.testing.assert_array_equal(shared, frames(num_threads=2))


def test_the_parent_loads_no_simulator():
    program = """if True:
        import sys, vecenv.envpool as envpool
        for task_id in ("Pong-v5", "Hopper-v4", "Basic-v1"):
            with envpool.make_gym(task_id) as envs:
                envs.reset()
        print(sorted({"ale_py", "cv2", "mujoco", "vizdoom"} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_each_doom_env_records_under_its_own_name():
    with envpool.make_gym("Basic-v1", num_envs=2, lmp_save_dir="demos") as envs:
        envs.reset()
        envs.step(np.ones((2, 3)))
    assert sorted(os.listdir("demos")) == ["env_0_0.lmp", "env_1_0.lmp"]


@pytest.mark.parametrize("task_id", ["Cig-v1", "MultiDuel-v1"])
def test_multiplayer_maps_run_alone(task_id):
    with envpool.make_gym(task_id, max_episode_steps=2) as envs:
        action = np.zeros((1, *envs.action_space.shape))
        assert [envs.step(action)[4]["elapsed_step"][0] for _ in range(5)] == [0, 1, 2, 0, 1]
