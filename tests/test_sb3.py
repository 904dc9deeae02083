"""`vecenv.sb3.SubprocVecEnv`, against SB3's `DummyVecEnv`."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

pytest.importorskip("stable_baselines3")

from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.support.compare import assert_same
from tests.support.envs import echoes
from tests.support.training import Outer, Plain, Reusing, Special, Varied
from vecenv.sb3 import SubprocVecEnv


def plain(value):
    """Without what cannot match: `DummyVecEnv`'s OrderedDict, and the clock in episode infos."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != "t"}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def assert_same_run(found, expected, steps):
    for envs in found, expected:
        envs.seed(3)
    assert_same(plain(found.reset()), plain(expected.reset()))
    space, ends = expected.action_space, 0
    space.seed(0)
    for _ in range(steps):
        actions = np.array([space.sample() for _ in range(expected.num_envs)])
        result = expected.step(actions)
        assert_same(plain(found.step(actions)), plain(result))
        assert_same(found.unwrapped.reset_infos, expected.unwrapped.reset_infos)
        ends += result[2].sum()
    assert ends > 0


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "env_fn",
    [
        Varied,
        partial(gym.make, "Pendulum-v1", max_episode_steps=9),
        partial(gym.make, "CartPole-v1"),
    ],
    ids=["varied", "pendulum", "cartpole"],
)
def test_results_equal_those_of_dummy_vec_env(env_fn, num_workers):
    with SubprocVecEnv([env_fn] * 5, num_workers=num_workers) as envs:
        assert isinstance(envs, vec_env.VecEnv)
        assert_same_run(envs, DummyVecEnv([env_fn] * 5), 80)


def test_sb3s_wrappers_give_the_same_results_on_top():
    def wrapped(envs):
        return vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(envs), 3))

    env_fns = [partial(gym.make, "CartPole-v1", max_episode_steps=15)] * 3
    with SubprocVecEnv(env_fns) as envs:
        assert_same_run(wrapped(envs), wrapped(DummyVecEnv(env_fns)), 60)


@pytest.mark.parametrize(("env_id", "num_workers"), [("CartPole-v1", 2), ("Pendulum-v1", 0)])
def test_ppo_learns_the_same_weights_as_on_dummy_vec_env(env_id, num_workers):
    def learn(**choice):
        # Short episodes, so that truncations are bootstrapped from `terminal_observation`.
        envs = make_vec_env(env_id, 4, seed=1, env_kwargs={"max_episode_steps": 20}, **choice)
        with contextlib.closing(vec_env.VecNormalize(envs)) as envs:
            model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=2, seed=1, device="cpu")
            assert model.get_env() is envs
            start = model.policy.parameters_to_vector()
            weights = model.learn(512).policy.parameters_to_vector()
            assert not np.array_equal(start, weights)
            logged = [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]
            return weights, logged, evaluate_policy(model, envs, 8, return_episode_rewards=True)

    found = learn(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"num_workers": num_workers})
    assert_same(found, learn())


def test_fresh_workers_import_neither_sb3_nor_torch():
    with SubprocVecEnv([lambda: Outer(Plain())] * 2, "spawn") as envs:
        assert envs.env_is_wrapped(Monitor) == [False, False]
        envs.set_attr("level", 1)
        assert envs.has_attr("level") and envs.get_attr("level") == [1, 1]
        assert envs.env_method("imported") == [[], []]


def test_a_missing_sb3_names_the_extra():
    code = "import sys; sys.modules['stable_baselines3'] = None; import vecenv.sb3"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sb3]"' in run.stderr


def test_seeds_and_options_reach_each_env_at_the_next_reset_only():
    with SubprocVecEnv(echoes(3)) as envs:
        assert envs.seed(7) == [7, 8, 9]
        envs.set_options([{"level": 1}, {}, {"level": 3}])
        envs.reset()
        assert envs.reset_infos == [{"index": 0}, {"index": 1}, {"index": 2}]
        envs.reset()
        firsts = [(7, {"level": 1}), (8, None), (9, {"level": 3})]
        assert envs.get_attr("resets") == [[first, (None, None)] for first in firsts]
        envs.set_options([{}])
        with pytest.raises(ValueError, match="one dict for each of 3 envs; found 1"):
            envs.reset()


def test_an_env_whose_reset_takes_no_options_works():
    with SubprocVecEnv([Plain], num_workers=0) as envs:
        assert_same(envs.reset(), DummyVecEnv([Plain]).reset())


def test_dict_actions_come_as_one_dict_an_env():
    actions = [Plain.action_space.sample() for _ in range(3)]
    with SubprocVecEnv([Plain] * 3) as envs:
        envs.reset()
        assert_same([info["got"] for info in envs.step(actions)[3]], actions)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_ending_survives_an_env_that_reuses_its_arrays(num_workers):
    with SubprocVecEnv([partial(Reusing, 2), partial(Reusing, 3)], num_workers=num_workers) as envs:
        envs.reset()
        first = envs.step([0, 0])
        observations, _, dones, infos = envs.step([0, 0])
        assert dones.tolist() == [True, False]
        assert observations["count"].tolist() == [[0, 0], [2, 2]]
        assert infos[0]["terminal_observation"]["count"].tolist() == [2, 2]
        assert (infos[0]["count"], envs.reset_infos[0]) == (2, {"count": 0})
        assert first[0]["count"].tolist() == [[1, 1], [1, 1]]
        assert first[3] == [{"count": 1, "TimeLimit.truncated": False}] * 2


def test_attributes_methods_and_wrappers_answer_as_in_dummy_vec_env():
    class Local(gym.Wrapper):
        pass

    def ask(envs):
        envs.set_attr("bumps", [1, 2], indices=[0, 2])
        return [
            envs.get_attr("bumps"),
            envs.env_method("bump", by=2, indices=[1, 2, 1]),
            envs.env_method("bump", 5, indices=-1),
            envs.get_attr("bumps", range(2, 0, -1)),
            envs.get_attr("bumps", []),
            [envs.has_attr(name) for name in ("lock", "nothing")],
            [envs.env_is_wrapped(cls) for cls in (Outer, Special, Local, gym.Wrapper, Monitor)],
            envs.env_is_wrapped(Outer, 1),
        ]

    env_fns = [lambda: Outer(Plain()), Plain, lambda: Local(Special(Plain()))]
    with SubprocVecEnv(env_fns, num_workers=2) as envs:
        assert ask(envs) == ask(DummyVecEnv(env_fns))
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")
        with pytest.raises(IndexError, match="no env 3: there are 3"):
            envs.get_attr("bumps", 3)
        with pytest.raises(TypeError, match="indices must be"):
            envs.get_attr("bumps", "1")
        with pytest.raises(TypeError, match="must be a class"):
            envs.env_is_wrapped("Monitor")
        with pytest.raises(AttributeError, match="Use env_method"):
            _ = envs.remotes
        assert [process.pid for process in envs.processes] == [w.pid for w in envs.workers]


def test_get_attr_does_not_call_a_method():
    with SubprocVecEnv(echoes(2), num_workers=0) as envs:
        assert [add(1) for add in envs.get_attr("add")] == [1, 2]


def test_render_tiles_the_frames_of_dummy_vec_env():
    env_fns = [partial(gym.make, "CartPole-v1", render_mode="rgb_array")] * 3
    with SubprocVecEnv(env_fns) as envs, contextlib.closing(DummyVecEnv(env_fns)) as oracle:
        for each in envs, oracle:
            each.seed(0)
            each.reset()
        assert_same(envs.render(), oracle.render())
        assert envs.metadata["render_fps"] == oracle.metadata["render_fps"]
    with SubprocVecEnv(echoes(2), num_workers=0) as envs, pytest.warns(match="rgb_array"):
        assert envs.get_images() == [None, None]


def test_a_pending_step_outlasts_a_call_and_is_dropped_by_a_reset():
    with SubprocVecEnv(echoes(2)) as envs:
        envs.reset()
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        envs.step_async(np.array([4, 5]))
        assert envs.get_attr("steps") == [1, 1] and envs.waiting
        with pytest.raises(AlreadyPendingCallError):
            envs.step_async(np.array([6, 7]))
        assert envs.step_wait()[1].tolist() == [4, 5] and not envs.waiting
        envs.step_async(np.array([6, 7]))
        assert envs.reset().tolist() == [[0, 1, 0, -1], [1, 1, 0, -1]] and not envs.waiting
        envs.step_async(np.array([8, 9]))
    assert envs.closed
    envs.close()
    for use in envs.reset, envs.step_wait, lambda: envs.step([0, 0]), lambda: envs.has_attr("a"):
        with pytest.raises(ClosedEnvironmentError):
            use()


def test_the_envs_are_usable_after_ctrl_c_in_a_step(tmp_path):
    gate = tmp_path / "gate"
    with SubprocVecEnv(echoes(2)) as envs:
        envs.reset()
        envs.set_attr("gate", str(gate))
        envs.step_async(np.array([1, 2]))
        timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            envs.step_wait()
        timer.join()
        gate.touch()
        # What evaluate_policy does, in its order.
        assert envs.env_is_wrapped(Monitor) == [False, False]
        envs.reset()
        assert envs.step(np.array([3, 4]))[0].tolist() == [[0, 1, 1, 3], [1, 1, 1, 4]]


def test_an_envs_exception_comes_back_and_a_reset_recovers():
    with SubprocVecEnv(echoes(2)) as envs:
        envs.reset()
        with pytest.raises(ArithmeticError, match="no negative actions"):
            envs.step(np.array([1, -1]))
        envs.reset()
        assert envs.step(np.array([1, 2]))[1].tolist() == [1, 2]


def test_a_killed_worker_ends_its_episodes_as_truncations():
    with SubprocVecEnv(echoes(2), num_workers=2, on_failure="restart") as envs:
        envs.set_attr("length", 50)
        envs.reset()
        last = envs.step(np.array([1, 2]))[0]
        os.kill(envs.workers[1].pid, signal.SIGKILL)
        _, _, dones, infos = envs.step(np.array([3, 4]))
        assert dones.tolist() == [False, True]
        assert infos[1]["restarted"] and infos[1]["TimeLimit.truncated"]
        assert_same(infos[1]["terminal_observation"], last[1])
        assert envs.get_attr("length") == [50, 50]
        assert [worker.restarts for worker in envs.stats().workers] == [0, 1]


def test_start_method_is_the_context():
    # With a worker forked, what this process imported is there too.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # From Python 3.12.
        with SubprocVecEnv([Plain], "fork") as envs:
            assert envs.env_method("imported") == [["stable_baselines3", "torch"]]
    with pytest.raises(ValueError, match="found 'thread'"):
        SubprocVecEnv([Plain], "thread")
    with pytest.raises(TypeError, match="give one"):
        SubprocVecEnv([Plain], "spawn", context="fork")
    with pytest.raises(TypeError, match="Unknown option 'workers'"):
        SubprocVecEnv([Plain], workers=2)


def test_action_bounds_may_differ_between_envs_as_in_sb3():
    def pendulum(bound):
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *np.float32([-bound, bound]))

    env_fns, actions = [lambda: pendulum(1), lambda: pendulum(3)], np.ones((2, 1), np.float32)
    oracle = DummyVecEnv(env_fns)
    with SubprocVecEnv(env_fns, num_workers=0) as envs:
        assert envs.action_space == oracle.action_space
        envs.seed(0), oracle.seed(0), envs.reset(), oracle.reset()
        assert_same(envs.step(actions)[:3], oracle.step(actions)[:3])


def test_a_checkpoint_resumes_with_its_monitor_and_the_seeds_that_wait():
    def rest(envs):
        steps = [plain(envs.step(np.ones(2, int))) for _ in range(12)]
        return steps, envs.reset_infos, envs.reset()

    def make(name):
        return SubprocVecEnv([lambda: Monitor(gym.make("CartPole-v1"), name)] * 2, num_workers=0)

    with make("first") as envs, make("second") as resumed:
        envs.reset()
        latest, *_ = envs.step(np.ones(2, int))
        envs.seed(5)
        assert_same(resumed.load_state_dict(envs.state_dict()), latest)
        assert_same(rest(resumed), rest(envs))
        envs.step_async(np.ones(2, int))
        with pytest.raises(AlreadyPendingCallError, match="state_dict"):
            envs.state_dict()
