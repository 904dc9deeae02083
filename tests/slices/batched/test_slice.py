"""Failures, users' code and the other fronts, on the batched path."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import state_of, timeless, twins
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, SAME_STEP, record
from vecenv.cli import main

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")

FORKED = {"num_workers": 1, "context": "fork"}


def pendulum(limit=7):
    return gym.make("Pendulum-v1", max_episode_steps=limit)


def cleanrl(env_id="Pendulum-v1"):
    return users.cleanrl_mujoco(gym.make(env_id, max_episode_steps=7))


def both_paths(factories, front=vecenv.AsyncVectorEnv, **options):
    return [front(factories, fast=fast, **options) for fast in (True, False)]


@pytest.mark.parametrize("mode", MODES)
def test_cleanrls_stack_runs_no_real_code_in_a_step(mode, fallbacks):
    with twins(partial(cleanrl, "HalfCheetah-v4"), 3, mode) as pair:
        pair.play(30)
        pair.assert_same_objects()
        assert_same(
            state_of(pair.ours.get_attr("obs_rms")), state_of(pair.theirs.get_attr("obs_rms"))
        )
        assert (pair.kind, fallbacks) == ("mujoco", [])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*WARN")
@pytest.mark.parametrize("value", [-0.0, np.inf, np.nan])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Swimmer-v5"])
def test_odd_numbers_pass_through_the_wrappers_as_they_do_alone(env_id, value):
    with twins(lambda: w.ClipReward(cleanrl(env_id), 0, 1)) as pair:
        pair.play(3)
        actions = pair.actions()
        actions[1] = value
        pair.step(actions)
        pair.play(2)
        pair.assert_same_objects()


class Faulty(gym.ActionWrapper):
    """Each of its faults is set off by an action."""

    def action(self, action):
        if action[0] == 5:
            raise KeyError("five")
        if action[0] == 6:
            os.kill(os.getpid(), signal.SIGSEGV)
        return action


class BadReset(gym.RewardWrapper):
    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        if self.resets == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.env.reset(**arguments)

    def reward(self, reward):
        return reward


def faulty():
    return w.NormalizeReward(w.RecordEpisodeStatistics(Faulty(pendulum())))


def spoiling(env, kind):
    """Spoils a result whenever the action was 5."""

    def spoil(value):
        return None if env.unwrapped.last_u == 2 else value

    wrap = (
        w.TransformReward
        if kind == "reward"
        else partial(w.TransformObservation, observation_space=None)
    )
    return wrap(env, spoil)


FAULTS = {
    "raises": faulty,
    "no reward": lambda: spoiling(pendulum(), "reward"),
    "no reward to count": lambda: w.RecordEpisodeStatistics(spoiling(pendulum(), "reward")),
    "no observation": lambda: spoiling(pendulum(), "observation"),
    "none to stack": lambda: w.FrameStackObservation(spoiling(pendulum(), "observation"), 2),
    "within a skip": lambda: w.MaxAndSkipObservation(faulty(), 2),
}


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize(
    ("factory", "mode"), [*zip(FAULTS.values(), MODES[:2] * 3, strict=True)], ids=FAULTS
)
def test_an_env_that_fails_is_restarted_alone_as_on_the_plain_path(factory, mode):
    runs = []
    for envs in both_paths([factory] * 3, on_failure="restart", autoreset_mode=mode, **FORKED):
        actions = np.full((20, 3, 1), 0.5, np.float32)
        actions[4, 0] = actions[6, 1] = actions[13] = 5
        with envs:
            runs.append(record(envs, 20, policy=iter(actions).__next__)[0])
    assert any("restarted" in result[-1] for result in runs[1])
    assert_same(*map(timeless, runs))


def test_an_error_names_its_env_and_the_others_have_stepped():
    with vecenv.AsyncVectorEnv([faulty] * 3, num_workers=0) as envs:
        record(envs, 3)
        with pytest.raises(KeyError, match="env 1"):
            envs.step(np.array([[0], [5], [0]], np.float32))
        assert envs.get_attr("episode_lengths") == (4, 3, 4)


def test_an_overflow_that_numpy_raises_fails_one_env():
    with vecenv.make_vec("Swimmer-v5", 3, num_workers=0) as envs:
        record(envs, 3)
        with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="env 2"):
            envs.step(np.array([[0, 0], [0, 0], [1e30, 0]], np.float32))
        assert envs.get_attr("_elapsed_steps") == (4, 4, 3)


@pytest.mark.parametrize(
    ("env_id", "name"), [("Swimmer-v5", "_ctrl_cost_weight"), ("CartPole-v1", "gravity")]
)
def test_a_senseless_setting_is_the_envs_error(env_id, name):
    with vecenv.make_vec(env_id, 3, **FORKED) as envs:
        record(envs, 3)
        envs.set_attr(name, None)
        with pytest.raises(TypeError, match="NoneType"):
            envs.step(envs.action_space.sample())


def test_a_reward_of_several_numbers_equals_the_plain_paths():
    def factory():
        return w.TransformReward(pendulum(), lambda reward: np.array([reward, 1.0]))

    fast, plain = both_paths([factory] * 3, num_workers=0)
    with fast, plain:
        assert_same(record(fast, 10), record(plain, 10))
        assert fast.stats().workers[0].kind == "classic"


def test_a_crash_names_its_env():
    with vecenv.AsyncVectorEnv([faulty] * 3, **FORKED) as envs:
        record(envs, 3)
        assert envs.workers[0].kind == "classic"
        with pytest.raises(vecenv.WorkerCrashed, match=r"env 1 .*SIGSEGV in step"):
            envs.step(np.array([[0], [6], [0]], np.float32))


def test_all_of_a_steps_endings_survive_a_crash_in_the_first_autoreset():
    options = {"autoreset_mode": SAME_STEP, "on_failure": "restart", **FORKED}
    with (
        vecenv.AsyncVectorEnv([lambda: BadReset(pendulum())] * 3, **options) as envs,
        vecenv.AsyncVectorEnv([pendulum] * 3, autoreset_mode=SAME_STEP, num_workers=0) as healthy,
    ):
        found, expected = (record(each, 7)[0][-1] for each in (envs, healthy))
        assert envs.workers[0].restarts == 1
    assert_same(found[1:4], expected[1:4])
    assert_same(found[4]["final_obs"], expected[4]["final_obs"])


def test_a_recording_holds_the_actions_that_the_caller_sent(tmp_path, capfd):
    def factory():
        return w.RescaleAction(faulty(), np.float32(-1), np.float32(1))

    with vecenv.AsyncVectorEnv([factory] * 2, record_dir=tmp_path, **FORKED) as envs:
        record(envs, 3)
        envs.step([[0.5], [0.5]])
        assert envs.workers[0].kind == "classic"
        with pytest.raises(KeyError, match="vecenv replay"):
            envs.step(np.array([[0], [2.5]], np.float32))
    assert main(["replay", str(*tmp_path.glob("*.vecenv"))]) == 1
    assert "raised in step 5" in capfd.readouterr().out


def test_a_users_function_is_called_once_for_each_env_and_step():
    def factory():
        env, calls = pendulum(100), []
        env = w.TransformReward(env, lambda reward: calls.append(reward) or reward)
        env.calls = calls
        return w.NormalizeReward(env)

    with twins(factory) as pair:
        pair.play(9)
        assert (pair.kind, [*map(len, pair.ours.get_attr("calls"))]) == ("classic", [9, 9, 9])


_BUFFER = np.zeros(3, np.float32)


def into_one_buffer(observation):
    _BUFFER[:] = observation
    return _BUFFER


def test_a_function_may_return_one_buffer_for_all_envs():
    with twins(lambda: w.TransformObservation(pendulum(), into_one_buffer, None)) as pair:
        pair.play(10)
        assert pair.kind == "classic"


class Curriculum(gym.RewardWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is None:
            self.env, seed = gym.make("Pendulum-v1", g=3.0, max_episode_steps=4), 0
        return self.env.reset(seed=seed)

    def reward(self, reward):
        return reward


def test_a_wrapper_may_build_a_new_env_beneath_it():
    with twins(lambda: w.NormalizeObservation(Curriculum(pendulum()))) as pair:
        pair.play(20)
        pair.assert_same_objects()


class Patching(gym.RewardWrapper):
    def reward(self, reward):
        self.env.action = np.negative
        return reward


def test_a_wrapper_may_replace_a_method_beneath_it():
    with twins(lambda: Patching(w.ClipAction(pendulum()))) as pair:
        pair.play(6)


def test_statistics_that_envs_share_are_updated_in_turn():
    with twins(lambda: w.NormalizeObservation(pendulum(100))) as pair:
        for side in zip(*pair.pairs, strict=True):
            for env in side:
                env.obs_rms = side[0].obs_rms
        pair.play(6)
        pair.assert_same_objects()


def test_a_pools_partial_steps_equal_the_plain_paths():
    rng = np.random.default_rng(0)
    options = {"front": vecenv.Pool, "batch_size": 3, "ordered": True, **FORKED}
    fast, plain = both_paths([cleanrl] * 7, **options)
    with fast, plain:
        fast.async_reset(seed=0), plain.async_reset(seed=0)
        for _ in range(60):
            found = fast.recv()
            assert_same(timeless(found), timeless(plain.recv()))
            actions, ids = rng.normal(size=(3, 1)), rng.permutation(found[4]["env_id"])
            fast.send(actions, ids), plain.send(actions, ids)
        assert (fast.workers[0].kind, plain.workers[0].kind) == ("classic", "plain")


def test_steps_are_timed():
    with vecenv.AsyncVectorEnv([cleanrl] * 3, **FORKED) as envs:
        record(envs, 200)
        stats = envs.stats()
    assert (stats.step_seconds > 0).all() and (stats.resets == 26).all()
