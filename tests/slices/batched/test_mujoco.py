"""The batched MuJoCo path against Gymnasium's own envs, to the bit."""

import contextlib
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import vecenv
import vecenv.envpool
from tests.support.compare import assert_same
from tests.support.lockstep import quick
from vecenv.cli import main

ROBOTS = ["HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer"]
ROBOTS += ["InvertedPendulum", "InvertedDoublePendulum", "Reacher"]
IDS = [f"{robot}-v{version}" for robot in ROBOTS for version in (4, 5)] + ["Pusher-v5"]
FORKED = {"num_workers": 1, "context": "fork"}
ALL_POSITIONS = {"exclude_current_positions_from_observation": False}
UNUSUAL = [
    ("HalfCheetah-v5", {"forward_reward_weight": 3, "frame_skip": 2, **ALL_POSITIONS}),
    ("HalfCheetah-v4", {"ctrl_cost_weight": np.float64(0.3), **ALL_POSITIONS}),
    ("Hopper-v5", {"healthy_state_range": (-3, 3), "healthy_reward": 2, **ALL_POSITIONS}),
    ("Hopper-v4", {"terminate_when_unhealthy": False, "healthy_reward": 2}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "healthy_z_range": [1.1, 1.3]}),
    ("Walker2d-v4", {"healthy_angle_range": (-0.3, 0.3), "ctrl_cost_weight": 2}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": 3, **ALL_POSITIONS}),
    ("Ant-v5", {"contact_force_range": (-0.5, 7.0), "forward_reward_weight": 0.7}),
    ("Ant-v4", {"use_contact_forces": True, "healthy_z_range": (0.45, 0.9)}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": (0.01, 0.1)}),
    ("Humanoid-v5", {"contact_cost_range": (None, 10.0)}),
    ("Ant-v5", {"contact_force_range": (None, None)}),
    ("Ant-v4", {"use_contact_forces": True, "contact_force_range": (-0.5, None)}),
    ("Humanoid-v4", {"terminate_when_unhealthy": False, **ALL_POSITIONS}),
    ("Swimmer-v5", {"forward_reward_weight": -1.5, **ALL_POSITIONS}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": -3}),
    ("Reacher-v5", {"reward_dist_weight": 0.3, "reward_control_weight": np.float64(2)}),
    ("Pusher-v5", {"reward_near_weight": 2, "reward_control_weight": 0.7}),
]


@contextlib.contextmanager
def pair(env_id, num_envs=3, mode="NextStep", engine=None, **kwargs):
    vector_kwargs = {"autoreset_mode": mode}
    ours = vecenv.make_vec(
        env_id, num_envs, None, vector_kwargs, **(engine or {"num_workers": 0}), **kwargs
    )
    with (
        ours,
        contextlib.closing(
            gym.make_vec(env_id, num_envs, "sync", vector_kwargs, **kwargs)
        ) as theirs,
    ):
        assert_same(ours.reset(seed=7), theirs.reset(seed=7))
        yield ours, theirs


def play(ours, theirs, steps, dtypes=(np.float32, np.float64)):
    """Step both alike, and return how many episodes ended."""
    rng, ends = np.random.default_rng(steps), 0
    for step in range(steps):
        actions = rng.uniform(-1, 1, ours.action_space.shape).astype(dtypes[step % len(dtypes)])
        found, expected = ours.step(actions), theirs.step(actions)
        assert_same(found, expected, f"step {step}")
        ended = expected[2] | expected[3]
        ends += ended.sum()
        if ended.any() and ours.autoreset_mode is vecenv.AutoresetMode.DISABLED:
            assert_same(
                ours.reset(options={"reset_mask": ended}),
                theirs.reset(options={"reset_mask": ended}),
            )
    return ends


def kinds(envs):
    return {worker.kind for worker in envs.workers or envs.stats().workers}


@pytest.mark.parametrize("limit", [45, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("env_id", IDS)
def test_whole_episodes_equal_gymnasiums(env_id, limit):
    with pair(env_id, 2, max_episode_steps=limit) as (ours, theirs):
        assert kinds(ours) == {"mujoco"}
        assert play(ours, theirs, limit + 10) >= 2


@pytest.mark.parametrize(("env_id", "kwargs"), UNUSUAL)
def test_unusual_arguments_equal_gymnasiums(env_id, kwargs):
    with pair(env_id, 2, max_episode_steps=30, **kwargs) as (ours, theirs):
        assert kinds(ours) == {"mujoco"}
        assert play(ours, theirs, 65) >= 4


@pytest.mark.parametrize("env_id", IDS)
def test_a_step_in_which_mujoco_resets_an_unstable_state_equals_gymnasiums(env_id):
    with pair(env_id, 2) as (ours, theirs):
        play(ours, theirs, 3)
        for data in (ours.get_attr("data")[0], theirs.get_attr("data")[0]):
            data.qvel[0] = 1e12
        play(ours, theirs, 2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(("env_id", "workers"), [("Hopper-v5", 2), ("Humanoid-v5", 0)])
def test_autoreset_modes_with_and_without_uneven_slices(env_id, workers, mode):
    engine = quick(workers)
    with pair(env_id, 5 if workers else 2, mode, engine, max_episode_steps=20) as (ours, theirs):
        assert play(ours, theirs, 44) >= 2 * ours.num_envs


def test_actions_of_other_types_take_the_plain_path():
    with pair("Hopper-v5") as (ours, theirs):
        play(ours, theirs, 40, (np.float32, np.float16, np.float64, np.int64))
        actions = [[0.1, 0.2, -0.3]] * 3
        assert_same(ours.step(actions), theirs.step(actions))
        with pytest.raises(ValueError, match="Action dimension mismatch"):
            ours.step(np.zeros((3, 4)))


def test_a_step_before_any_reset_is_refused():
    with vecenv.make_vec("Hopper-v5", 2, **FORKED) as envs, pytest.raises(gym.error.ResetNeeded):
        envs.step(envs.action_space.sample())


@pytest.mark.parametrize(
    "kwargs",
    [
        {"fast": False},
        {"ctrl_cost_weight": np.float32(0.1)},
        {"id": "HumanoidStandup-v5"},
    ],
)
def test_the_plain_path_is_used_where_the_batched_one_is_off_or_unknown(kwargs):
    with vecenv.make_vec(**{"id": "Hopper-v5", **kwargs}, num_envs=2, num_workers=0) as envs:
        assert kinds(envs) == {"plain"}


def test_an_unknown_gymnasium_gets_the_plain_path(monkeypatch):
    monkeypatch.setattr(gym, "__version__", "2.0.0")
    with vecenv.make_vec("Hopper-v5", 2, **FORKED) as envs:
        assert kinds(envs) == {"plain"}


def test_set_attr_keeps_its_meaning():
    changes = [
        ("_ctrl_cost_weight", 0.7, "mujoco"),
        ("_forward_reward_weight", [1.0, 2.0, 3.0], "mujoco"),
        ("_forward_reward_weight", [1.0, 2, 3.0], "plain"),
        ("_forward_reward_weight", 4.0, "mujoco"),
        ("frame_skip", 3, "mujoco"),
        ("_max_episode_steps", [3, 5, 7], "mujoco"),
        ("control_cost", np.sum, "plain"),
    ]
    with pair("HalfCheetah-v5", engine=FORKED) as (ours, theirs):
        for name, values, kind in changes:
            ours.set_attr(name, values)
            theirs.set_attr(name, values)
            assert kinds(ours) == {kind}
            play(ours, theirs, 10)


def test_calls_see_and_change_the_real_state():
    with pair("Hopper-v5") as (ours, theirs):
        for steps in range(5, 12):
            play(ours, theirs, steps)
            assert_same(ours.get_attr("_elapsed_steps"), theirs.get_attr("_elapsed_steps"))
            for found, env in zip(ours.get_attr("data"), theirs.envs, strict=True):
                assert_same(found.cfrc_ext, env.unwrapped.data.cfrc_ext)
        for envs in (ours, theirs):
            envs.call("set_state", np.array([5, 1.3, 0, 0, 0, 0.0]), np.ones(6))
        play(ours, theirs, 10)


def compare_renders():
    view = {"render_mode": "rgb_array", "width": 64, "height": 64, "num_workers": 0}
    with (
        vecenv.make_vec("Hopper-v5", 2, **view) as fast,
        vecenv.make_vec("Hopper-v5", 2, fast=False, **view) as plain,
    ):
        assert_same(fast.reset(seed=0), plain.reset(seed=0))
        before, _ = fast.render(), plain.render()
        play(fast, plain, 10)
        assert_same(fast.render(), plain.render())
        assert kinds(fast) == {"mujoco"}
        assert (fast.render()[0] != before[0]).any()


@pytest.mark.needs("OpenGL")
def test_render_shows_the_stepped_state():
    # Elsewhere, since later tests fork this process, which must not hold a GL context.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(compare_renders).result()


def test_a_restart_equals_one_on_the_plain_path():
    options = {"num_workers": 2, "context": "fork", "on_failure": "restart"}
    with (
        vecenv.make_vec("Hopper-v5", 4, **options) as fast,
        vecenv.make_vec("Hopper-v5", 4, fast=False, **options) as plain,
    ):
        for envs in (fast, plain):
            envs.reset(seed=0)
            envs.set_attr("_healthy_reward", 5.0)
        play(fast, plain, 3)
        for envs in (fast, plain):
            os.kill(envs.workers[0].pid, signal.SIGKILL)
        assert play(fast, plain, 1) == 2
        play(fast, plain, 40)
        assert (fast.workers[0].kind, fast.workers[0].restarts) == ("mujoco", 1)


def test_a_recording_of_batched_steps_replays(tmp_path, capfd):
    with vecenv.make_vec("Hopper-v5", 2, record_dir=tmp_path, **FORKED) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step(envs.action_space.sample())
        assert kinds(envs) == {"mujoco"}
        with pytest.raises(ValueError, match="vecenv replay"):
            envs.step(np.zeros((2, 4)))
    assert main(["replay", str(min(tmp_path.glob("*.vecenv")))]) == 1
    assert "raised in step 4" in capfd.readouterr().out


@pytest.mark.parametrize("batch_size", [2, 5])
def test_the_envpool_front_gives_the_same_with_and_without_it(batch_size):
    options = {"num_envs": 5, "batch_size": batch_size, "context": "fork", "num_threads": 2}
    options |= {"ordered": True} if batch_size < 5 else {}
    rng = np.random.default_rng(0)
    with (
        vecenv.envpool.make_gymnasium("Hopper-v5", **options) as fast,
        vecenv.envpool.make_gymnasium("Hopper-v5", fast=False, **options) as plain,
    ):
        assert (kinds(fast), kinds(plain)) == ({"mujoco"}, {"plain"})
        fast.async_reset(), plain.async_reset()
        for _ in range(100):
            found = fast.recv()
            assert_same(found, plain.recv())
            actions = rng.uniform(-1, 1, (batch_size, 3))
            fast.send(actions, found[4]["env_id"]), plain.send(actions, found[4]["env_id"])


class Timed(gym.Wrapper):
    def seconds(self):
        return sum(timer.duration for timer in self.unwrapped.data.timer)


@pytest.mark.parametrize("own_clock", [False, True])
def test_workers_stop_mujocos_timers_unless_the_user_set_a_clock(own_clock):
    def make():
        if own_clock:
            import mujoco

            mujoco.set_mjcb_time(time.perf_counter)
        return Timed(gym.make("Hopper-v5"))

    with vecenv.AsyncVectorEnv([make] * 2, **FORKED) as envs:
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
        assert [seconds > 0 for seconds in envs.call("seconds")] == [own_clock] * 2
