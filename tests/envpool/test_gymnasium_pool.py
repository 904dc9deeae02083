import multiprocessing
import os
import signal
import warnings

import gymnasium as gym
import numpy as np
import psutil
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_same
from tests.envs.oracle import real_envpool
from vecenv.errors import SlotOwnershipError


@pytest.mark.parametrize("batch_size", [2, 5])
@pytest.mark.parametrize("task_id", ["CartPole-v1", "Hopper-v5"])
def test_each_env_plays_gymnasiums_episodes_from_seed_plus_its_id(task_id, batch_size):
    plain = [gym.make(task_id, max_episode_steps=20) for _ in range(5)]
    due = [(env.reset(seed=7 + i)[0], 0.0, False, False, 0) for i, env in enumerate(plain)]
    options = {"num_envs": 5, "batch_size": batch_size, "max_episode_steps": 20, "seed": 7}
    with envpool.make_gymnasium(task_id, **options) as envs:
        assert envs.is_async == (batch_size < 5)
        envs.action_space.seed(0)
        envs.async_reset()
        ends = 0
        for _ in range(150):
            *results, info = envs.recv()
            assert len(info["env_id"]) == batch_size
            actions = np.array([envs.action_space.sample() for _ in range(batch_size)])
            for row, i in enumerate(info["env_id"]):
                observation, reward, terminated, truncated, elapsed = due[i]
                np.testing.assert_array_equal(results[0][row], observation)
                assert results[1][row] == np.float32(reward)
                assert (results[2][row], results[3][row]) == (
                    terminated and not truncated,
                    truncated,
                )
                assert info["elapsed_step"][row] == elapsed
                if terminated or truncated:
                    due[i], ends = (plain[i].reset()[0], 0.0, False, False, 0), ends + 1
                else:
                    due[i] = (*plain[i].step(actions[row])[:4], elapsed + 1)
            envs.send(actions, info["env_id"])
    assert ends >= 5


def first_observation(seed):
    return gym.make("CartPole-v1").reset(seed=seed)[0]


@pytest.mark.parametrize("name", ["seed", "env_seed"])
def test_each_env_may_have_its_own_seed(name):
    with envpool.make_gym(
        "CartPole-v1", num_envs=3, **{name: np.array([5, 5, -1])}, **IN_PROCESS
    ) as envs:
        expected = [first_observation(seed) for seed in (5, 5, 2**32 - 1)]
        np.testing.assert_array_equal(envs.reset()[0], expected)
        assert not np.array_equal(envs.reset()[0], expected)


def test_a_step_before_any_reset_is_the_reset():
    with envpool.make_gym("CartPole-v1", num_envs=3) as envs:
        envs.reset([1])
        observations, rewards, _, _, info = envs.step([0, 0, 0], [2, 1, 0])
        assert info["elapsed_step"].tolist() == rewards.tolist() == [0, 1, 0]
        np.testing.assert_array_equal(observations[::2], [first_observation(s) for s in (44, 42)])


def test_sync_rows_come_in_the_order_sent():
    with envpool.make_gym("CartPole-v1", num_envs=4) as envs:
        envs.reset()
        ids = np.array([3, 0])
        envs.send([1, 1], ids)
        ids[:] = 1
        envs.send({"action": np.array([0.0]), "env_id": np.array([2])})
        observations, *_, info = envs.recv()
        assert info["env_id"].tolist() == info["players"]["env_id"].tolist() == [3, 0, 2]
        assert np.sign(observations[:, 1]).tolist() == [1, 1, -1]
        mask = [False, True, False, True]
        assert envs.reset(options={"reset_mask": mask})[1]["env_id"].tolist() == [1, 3]
        assert envs.step([0] * 4)[4]["elapsed_step"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_misuse_is_refused_and_steps_nothing(batch_size, started):
    with envpool.make_gym("CartPole-v1", num_envs=3, batch_size=batch_size, **IN_PROCESS) as envs:
        if started:
            envs.async_reset()
            for _ in range(3 // batch_size):
                envs.recv()
        with pytest.raises(SlotOwnershipError):
            envs.recv()
        for actions, ids, message in [
            ([0], [-1], "out of range"),
            ([0], [2**32], "out of range"),
            ([0, 0], [1, 1], "more than once"),
            ([0, 0], [1], "shape"),
            ([[0, 1]], [1], "shape"),
            (["left"], [1], "left"),
            ({"actions": [0]}, [1], "'action'"),
        ]:
            with pytest.raises(ValueError, match=message):
                envs.send(actions, ids)
        envs.send([0], [2])
        with pytest.raises(SlotOwnershipError):
            envs.send([0, 0], [0, 2])
        info = envs.recv()[4]
        assert (info["env_id"].tolist(), info["elapsed_step"].tolist()) == ([2], [started])
        with pytest.raises(SlotOwnershipError):
            envs.recv()


def test_it_has_envpools_attributes_and_warnings():
    with envpool.make_gym("CartPole-v1", num_envs=2, **IN_PROCESS) as envs:
        assert isinstance(envs, gym.vector.VectorEnv) and isinstance(envs, gym.Env)
        assert (len(envs), envs.num_envs, envs.all_env_ids.tolist()) == (2, 2, [0, 1])
        assert envs.action_space == envs.single_action_space == gym.spaces.Discrete(2)
        assert envs.config["max_episode_steps"] == envs.spec.config.max_episode_steps == 500
        assert "CartPole-v1" in repr(envs)
        with pytest.warns(UserWarning, match="ignored"):
            np.testing.assert_array_equal(envs.reset(seed=0)[0][0], first_observation(42))
        with pytest.warns(UserWarning, match="ignored"):
            envs.seed(0)
        for arguments in [{"options": {"low": 0}}, {"options": {"reset_mask": [False, False]}}]:
            with pytest.raises(ValueError, match="reset_mask"):
                envs.reset(**arguments)
    assert envs.closed
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()
    with pytest.raises(ValueError, match="env_type"):
        envpool.make("CartPole-v1", "jax")
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="zero_discount_on_life_loss"):
        warnings.simplefilter("error")
        envpool.make_gym("Pong-v5", zero_discount_on_life_loss=True)


def test_wrappers_of_both_kinds_accept_it():
    with envpool.make_gym("CartPole-v1", num_envs=2, max_episode_steps=3, **IN_PROCESS) as envs:
        assert gym.Wrapper(envs).reset()[0].shape == (2, 4)
        wrapped = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        wrapped.reset()
        infos = [wrapped.step(np.array([0, 1]))[4] for _ in range(3)]
        assert infos[-1]["episode"]["r"].tolist() == [3, 3]


def test_render_returns_the_chosen_envs_screens():
    options = {"num_envs": 3, "render_mode": "rgb_array", "render_env_id": 1}
    with envpool.make_gym("CartPole-v1", **options, **IN_PROCESS) as envs:
        envs.reset()
        env, expected = gym.make("CartPole-v1", render_mode="rgb_array"), []
        for seed in (44, 43):
            env.reset(seed=seed)
            expected.append(env.render())
        np.testing.assert_array_equal(envs.render([2, 1]), expected)
        np.testing.assert_array_equal(envs.render(), expected[1:])
        with pytest.raises(ValueError, match="render_camera_id"):
            envs.render(camera_id=1)
    with (
        envpool.make_gym("CartPole-v1", **IN_PROCESS) as envs,
        pytest.raises(RuntimeError, match="render_mode"),
    ):
        envs.render()


@pytest.mark.parametrize("num_threads", [1, 3])
def test_threads_are_workers_pinned_from_the_offset_within_the_allowed_cpus(num_threads):
    cpus = sorted(os.sched_getaffinity(0))
    offset = len(cpus) + 1
    options = {"num_envs": 4, "num_threads": num_threads, "thread_affinity_offset": offset}
    with envpool.make_gym("CartPole-v1", **options) as envs:
        pinned = [os.sched_getaffinity(worker.pid) for worker in envs.workers]
    assert len(pinned) == num_threads
    assert set().union(*pinned) == {cpus[(offset + k) % len(cpus)] for k in range(num_threads)}


def test_a_second_async_reset_follows_on_from_the_seeded_one():
    env = gym.make("CartPole-v1")
    env.reset(seed=42)
    with envpool.make_gym("CartPole-v1") as envs:
        envs.async_reset()
        envs.async_reset()
        np.testing.assert_array_equal(envs.recv()[0][0], env.reset()[0])


def test_ordered_batches_rotate():
    with envpool.make_gym("CartPole-v1", num_envs=3, batch_size=2, ordered=True) as envs:
        batches = [envs.reset()[1]["env_id"]]
        for _ in range(2):
            batches.append(envs.step([0, 0], batches[-1])[4]["env_id"])
    assert np.array(batches).tolist() == [[0, 1], [2, 0], [1, 2]]


def test_a_killed_worker_is_restarted_on_request():
    with envpool.make_gym("Pong-v5", num_envs=2, num_threads=2, on_failure="restart") as envs:
        envs.reset()
        assert not envs.step([0, 0])[4]["restarted"].any()
        os.kill(envs.workers[1].pid, signal.SIGKILL)
        *_, truncated, info = envs.step([0, 0])
        assert truncated.tolist() == info["restarted"].tolist() == [False, True]
        assert info["elapsed_step"].tolist() == [2, 2]
        assert envs.step([0, 0])[4]["elapsed_step"].tolist() == [3, 0]


def test_after_an_envs_error_a_reset_makes_the_pool_usable():
    with envpool.make_gym("Pong-v5", num_envs=2, **IN_PROCESS) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="from 0 to 5"):
            envs.step([0, 6])
        assert envs.reset([1])[1]["elapsed_step"].tolist() == [0]
        assert envs.recv()[4]["env_id"].tolist() == [0]
        assert envs.step([0, 0])[4]["elapsed_step"].tolist() == [2, 1]


def test_a_recv_that_times_out_loses_nothing():
    with envpool.make_gym("CartPole-v1", num_envs=2, num_threads=1) as envs:
        envs.reset()
        os.kill(envs.workers[0].pid, signal.SIGSTOP)
        status = psutil.Process(envs.workers[0].pid).status
        while status() != psutil.STATUS_STOPPED:
            os.sched_yield()
        envs.send([0, 1], [1, 0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(timeout=0.01)
        os.kill(envs.workers[0].pid, signal.SIGCONT)
        assert envs.recv()[4]["env_id"].tolist() == [1, 0]


@pytest.mark.parametrize("task_id", ["Pong-v5", "Acrobot-v1", "Ant-v3", "FingerSpin-v1"])
def test_a_reset_of_no_env_returns_no_rows_as_envpools_does(task_id):
    oracle, nobody = real_envpool("make_gym", task_id, num_envs=2), np.zeros(0, np.int64)
    oracle.reset()
    with envpool.make_gym(task_id, num_envs=2, **IN_PROCESS) as envs:
        envs.reset()
        envs.send(np.zeros((2, *envs.action_space.shape)))
        assert_same(envs.reset(nobody), oracle.reset(nobody))
        assert envs.recv()[4]["elapsed_step"].tolist() == [1, 1]
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset(nobody)


def test_resetting_the_ended_envs_after_each_step_gives_same_step_autoreset():
    """Sample Factory's loop."""
    plain = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": "SameStep"})
    with envpool.make_gym("CartPole-v1", num_envs=3) as envs:
        np.testing.assert_array_equal(envs.reset()[0], plain.reset(seed=42)[0])
        for actions in np.random.default_rng(0).integers(2, size=(80, 3)):
            observations, _, terminated, truncated, _ = envs.step(actions)
            (ended,) = np.nonzero(terminated | truncated)
            observations[ended], _ = envs.reset(ended)
            np.testing.assert_array_equal(observations, plain.step(actions)[0])


@pytest.mark.parametrize("return_info", [False, True])
@pytest.mark.parametrize("make", ["make_gym", "make_dm"])
def test_recv_takes_envpools_arguments(make, return_info):
    oracle = real_envpool(make, "CartPole-v1", num_envs=2)
    with getattr(envpool, make)("CartPole-v1", num_envs=2, **IN_PROCESS) as envs:
        for reset in (True, False):
            oracle.async_reset()
            envs.async_reset()
            with pytest.raises(TypeError, match="reset="):
                envs.recv(reset)
            found, expected = (
                pool.recv(reset=reset, return_info=return_info) for pool in (envs, oracle)
            )
            assert_same(found, expected, np.inf)


def test_the_version_is_that_of_the_envpool_that_the_tests_compare_with():
    assert envpool.__version__ == pytest.importorskip("envpool").__version__
