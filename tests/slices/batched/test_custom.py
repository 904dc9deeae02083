"""Wrappers with a `step` of their own, which pause while the layers beneath step as a batch."""

import copy
import gc
import os
import pickle
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import timeless, twins
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, quick, record

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


@pytest.mark.parametrize("deed", users.Scripted.DEEDS)
def test_whatever_a_wrapper_does_the_layers_round_it_stay_batched(deed, batch_sizes):
    def factory():
        env = users.Scripted(w.RecordEpisodeStatistics(pendulum(), stats_key="raw"), {deed})
        return users.Scripted(users.cleanrl_mujoco(env), {"repeat"})

    with twins(factory, 4, MODES[len(deed) % 3]) as pair:
        pair.play(25)
        pair.assert_same_objects()
        assert max(batch_sizes) >= 3


@pytest.mark.parametrize(
    "env_id",
    [
        *("CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"),
        *("Hopper-v4", "Hopper-v5", "Walker2d-v5", "Ant-v4", "Ant-v5", "Humanoid-v5"),
        *("InvertedPendulum-v5", "InvertedDoublePendulum-v5", "Reacher-v5"),
    ],
)
def test_a_wrapper_gets_values_of_the_envs_own_types(env_id, batch_sizes):
    with twins(lambda: users.Scripted(gym.make(env_id, max_episode_steps=12), ()), 2) as pair:
        pair.play(14)
        pair.assert_same_objects()
        assert max(batch_sizes) == 2


class Planning(gym.Wrapper):
    def __init__(self, env, duplicate):
        super().__init__(env)
        self.duplicate = duplicate

    def step(self, action):
        assert type(self.env).__name__ == "PendulumEnv"
        imagined = self.duplicate(self.env).step(-action)[1]
        observation, reward, *rest = self.env.step(u=action)
        return observation, reward - imagined, *rest


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
def test_a_wrapper_may_step_a_copy_of_the_env_beneath(duplicate):
    with twins(lambda: Planning(pendulum().unwrapped, duplicate)) as pair:
        pair.play(6)
        pair.assert_same_objects()
        assert not any("step" in vars(env.unwrapped) for env, _ in pair.pairs)


class Faulty(gym.Wrapper):
    """An action of 1 to 5 sets off a fault after the step beneath."""

    finished = 0

    def step(self, action):
        try:
            *result, terminated, truncated, info = self.env.step(action)
            fault = action[0]
            if fault == 1:
                raise KeyError("one")
            if fault == 2:
                os.kill(os.getpid(), signal.SIGSEGV)
            if fault == 3:
                time.sleep(600)
            if fault == 4:
                raise KeyboardInterrupt
            return *result, np.zeros(2, bool) if fault == 5 else terminated, truncated, info
        finally:
            self.finished += 1


def faulty():
    return w.NormalizeObservation(Faulty(w.NormalizeReward(pendulum())))


def only_env_1(value):
    return np.array([[0.5], [value], [0.5]], np.float32)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("fault", [1, 5])
def test_a_wrapper_that_raises_fails_its_env_alone_as_on_the_plain_path(fault):
    runs = []
    for fast in (True, False):
        actions = iter([only_env_1(fault if step % 5 == 4 else 0) for step in range(14)])
        with vecenv.AsyncVectorEnv(
            [faulty] * 3, fast=fast, on_failure="restart", **quick(1)
        ) as envs:
            runs.append(record(envs, 14, policy=actions.__next__)[0])
    assert any("restarted" in result[-1] for result in runs[1])
    assert_same(*map(timeless, runs))


def crash_in_the_physics(env):
    import mujoco

    def control(model, data):
        if data.ctrl[0] == 9:
            os.kill(os.getpid(), signal.SIGSEGV)

    mujoco.set_mjcb_control(control)


def test_the_report_of_a_crash_beneath_a_wrapper_names_the_env_and_shows_the_wrapper():
    factories = [lambda: Faulty(gym.make("InvertedPendulum-v5"))] * 3
    with vecenv.AsyncVectorEnv(factories, **quick(1)) as envs:
        record(envs, 3, policy=partial(only_env_1, 0))
        envs.apply(crash_in_the_physics)
        with pytest.raises(vecenv.WorkerCrashed) as raised:
            envs.step(only_env_1(9))
    assert raised.value.env_id == 1
    assert "in together" in raised.value.stack and wrappers_frame(raised.value.stack)


@pytest.mark.parametrize(
    ("fault", "error"), [(1, KeyError), (2, vecenv.WorkerCrashed), (3, vecenv.StepTimeout)]
)
def test_the_report_of_a_wrappers_fault_names_the_env_and_shows_the_wrapper(fault, error):
    options = {"step_timeout": 2} if fault == 3 else {}
    with vecenv.AsyncVectorEnv([faulty] * 3, **options, **quick(1)) as envs:
        record(envs, 3)
        assert envs.workers[0].kind == "classic"
        with pytest.raises(error) as raised:
            envs.step(only_env_1(fault))
    assert raised.value.env_id == 1
    assert wrappers_frame(f"{raised.value}{raised.value.__cause__}")


def wrappers_frame(stack):
    return any("test_custom.py" in line and line.endswith("in step") for line in stack.splitlines())


def test_ctrl_c_unwinds_every_wrapper_and_a_reset_goes_on():
    with twins(faulty) as pair:
        pair.play(3)
        with pytest.raises(KeyboardInterrupt):
            pair.ours.step(only_env_1(4))
        for ours, _ in pair.pairs:
            assert ours.env.finished == 4 and "step" not in vars(ours.env.env)
        record(pair.ours, 3, policy=partial(only_env_1, 0))


def test_any_thread_may_step_and_its_numpy_settings_reach_the_wrappers():
    class Overflowing(gym.Wrapper):
        def step(self, action):
            np.float32(1e38) * action[0]
            return self.env.step(action)

    with twins(lambda: Overflowing(pendulum())) as pair:
        for _ in range(3):
            with ThreadPoolExecutor(1) as executor:
                executor.submit(pair.play, 2).result()
            pair.play(1)
        pair.reset(0)
        with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="env 1"):
            pair.ours.step(only_env_1(100))


def test_closed_envs_are_freed():
    with vecenv.AsyncVectorEnv([faulty] * 3, num_workers=0) as envs:
        record(envs, 4, policy=partial(only_env_1, 0))
        cores = [*map(weakref.ref, envs.get_attr("unwrapped"))]
    del envs
    for _ in range(3):  # One for the layers, and one for what each greenlet held.
        gc.collect()
    assert [core() for core in cores] == [None] * 3


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.03 * action.item())
        return self.env.step(action)


def test_a_slow_wrapper_is_charged_to_its_own_env():
    with vecenv.AsyncVectorEnv([lambda: Slow(pendulum())] * 3, num_workers=0) as envs:
        record(envs, 8, policy=lambda: np.array([[0], [1], [0]], np.float32))
        stats = envs.stats()
    assert stats.workers[0].kind == "classic" and stats.step_seconds[1] >= 0.03
