"""Which envs are batched, and the reason that is given for those that are not."""

import inspect
import re
import subprocess
import sys
import textwrap
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w
from gymnasium.envs.classic_control import CartPoleEnv, acrobot
from gymnasium.wrappers import utils

import vecenv
from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import twins
from vecenv.slices.batched.sources import digest_of
from vecenv.slices.batched.stack import describe_path
from vecenv.slices.batched.wrappers.formulas import is_formula

cartpole = partial(gym.make, "CartPole-v1")


class Counting(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)


class OnlyReset(gym.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.force_mag += 1.0
        return self.env.reset(**arguments)


class MyLimit(w.TimeLimit):
    pass


class MyPole(CartPoleEnv):
    NAME = "mine"

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.tau = self.np_random.uniform(0.01, 0.03)
        return result


class Windy(CartPoleEnv):
    def step(self, action):
        self.state[1] += 0.01
        return super().step(action)


class Sinking(CartPoleEnv):
    gravity = property(lambda env: 9.0 + env.np_random.random(), lambda env, value: None)


class Stepping(gym.RewardWrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest


def my_cheetah(**members):
    from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

    return w.TimeLimit(type("MyCheetah", (HalfCheetahEnv,), members)(), 9)


def with_attribute(name, value, core=False):
    env = cartpole()
    setattr(env.unwrapped if core else env, name, value(env))
    return env


def path_of(envs):
    (path,) = {(worker.kind, worker.reason) for worker in envs.stats().workers}
    assert {worker.kind for worker in envs.workers} == {path[0]}
    return path


STILL_BATCHED = {
    "an empty wrapper": lambda: gym.Wrapper(cartpole()),
    "only a reset": lambda: OnlyReset(cartpole()),
    "a step": lambda: w.ClipReward(Counting(cartpole()), 0, 1),
    "a step in place of the base's": lambda: Stepping(cartpole()),
    "TimeAwareObservation": lambda: w.TimeAwareObservation(cartpole()),
    "a subclass of a wrapper": lambda: MyLimit(cartpole(), 5),
    "a subclass of an env": MyPole,
    "a constant": partial(my_cheetah, GOAL=3.0),
    "a replaced step": partial(with_attribute, "step", lambda env: lambda a: env.env.step(a)),
    "a replaced reset": partial(with_attribute, "reset", lambda env: env.unwrapped.reset, True),
    "a wrapper on one env": [cartpole, lambda: Stepping(cartpole()), cartpole],
    "a known wrapper on one env": [
        lambda: w.RecordEpisodeStatistics(cartpole()),
        cartpole,
        cartpole,
    ],
}


@pytest.mark.parametrize("factory", STILL_BATCHED.values(), ids=STILL_BATCHED)
@pytest.mark.usefixtures("few_envs_are_batched")
def test_the_users_classes_leave_the_rest_batched(factory, batch_sizes):
    with twins(factory) as pair:
        pair.play(30)
        pair.assert_same_objects()
        assert sum(batch_sizes) >= 3 * 28 - pair.ends and max(batch_sizes) == 3


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (Windy, "Windy has its own step"),
        (Sinking, "Sinking has its own gravity"),
        (partial(my_cheetah, control_cost=lambda *_: 0.0), "MyCheetah has its own control_cost"),
        (partial(gym.make, "Blackjack-v1"), "BlackjackEnv has no batched form"),
        (
            partial(with_attribute, "step", lambda env: env.unwrapped.step, True),
            "CartPoleEnv has had its step replaced",
        ),
        (
            partial(with_attribute, "gravity", lambda env: np.float32(9), True),
            "CartPoleEnv has a setting that is not",
        ),
        (
            [partial(cartpole, sutton_barto_reward=flag) for flag in (True, False)],
            "CartPoleEnv has settings that differ",
        ),
    ],
)
@pytest.mark.usefixtures("few_envs_are_batched")
def test_what_is_not_known_takes_the_plain_path_and_is_named(factory, reason):
    with twins(factory) as pair:
        pair.play(30)
        assert (pair.kind, pair.reason[: len(reason)]) == ("plain", reason)


def _doubling(function):
    def doubled(*arguments):
        result = function(*arguments)
        return (result[0], 2 * result[1], *result[2:]) if type(result) is tuple else 2 * result

    return doubled


@pytest.mark.parametrize(
    ("owner", "name", "kind"),
    [
        (w.TimeLimit, "step", "classic"),
        (gym.Wrapper, "step", "classic"),
        (utils, "update_mean_var_count_from_moments", "classic"),
        (acrobot.AcrobotEnv, "_dsdt", "plain"),
        (acrobot, "wrap", "plain"),
    ],
)
@pytest.mark.usefixtures("few_envs_are_batched")
def test_a_patched_class_or_helper_counts_at_once(owner, name, kind, exposed):
    with twins(lambda: w.NormalizeReward(gym.make("Acrobot-v1"))) as pair:
        pair.play(4)
        with mock.patch.object(owner, name, _doubling(getattr(owner, name))):
            pair.play(4)
            assert pair.kind == kind
        pair.play(4)
        pair.assert_same_objects()
        assert (pair.kind, pair.reason) == ("classic", "")


@pytest.mark.usefixtures("few_envs_are_batched")
def test_a_release_that_renames_a_local_leaves_the_rest_batched_and_is_named(
    tmp_path, monkeypatch, caplog, batch_sizes
):
    text = textwrap.dedent(inspect.getsource(w.TimeLimit.step)).replace("reward", "gain")
    (tmp_path / "release.py").write_text(text)
    exec(compile(text, tmp_path / "release.py", "exec"), vars(w.common), found := {})
    monkeypatch.setattr(w.TimeLimit, "step", found["step"])
    monkeypatch.setattr(gym, "__version__", "1.99.0")
    for _ in range(2):
        with twins(partial(cartpole, max_episode_steps=5)) as pair:
            pair.play(12)
    assert max(batch_sizes) == 3
    (warning,) = caplog.messages
    assert "TimeLimit.step of gymnasium 1.99.0" in warning


@pytest.mark.usefixtures("few_envs_are_batched")
def test_in_a_worker_a_patched_reset_counts_from_the_next_call():
    def heavier(env, real=CartPoleEnv.reset, **arguments):
        env.gravity += 1.0
        return real(env, **arguments)

    with twins(partial(cartpole, max_episode_steps=4)) as pair:
        pair.play(3)
        with mock.patch.object(CartPoleEnv, "reset", heavier):
            pair.assert_same_objects()
            pair.play(12)
        assert pair.kind == "classic"


def test_a_digest_follows_the_code_and_not_its_words(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        exec(compile(text, tmp_path / name, "exec"), found := {})
        return digest_of(found["step"])

    first = digest("a.py", "def step(x):\n    return x * 2 + 1\n")
    reworded = 'def step(x: int) -> int:\n    """Doubles."""\n    return (x*2) + 1  # and adds\n'
    assert digest("b.py", reworded) == first
    assert digest("c.py", "def step(x):\n    return x * (2 + 1)\n") != first
    assert digest("d.py", "def step(x):\n    return x * 2.0 + 1\n") != first


def _scaled(factor):
    return lambda x: x * factor


def test_a_formula_is_told_from_a_function_that_may_do_more():
    formulas = [lambda x: np.clip(x, -10, 10), lambda x: -np.sign(x) / 2 + 1.5, _scaled(0.1)]
    others = [
        lambda x: x + np.random.normal(),
        lambda x: x - np.mean(x),
        lambda x: x - x.min(),
        lambda x: x[0],
        lambda x: x**2,
        lambda x: x if x > 0 else 0,
        lambda x: min(x, 1),
        lambda x, seen=[]: x,
        lambda x: mock.clip(x, 0, 1),
        _scaled(np.ones(3)),
        np.sign,
    ]
    assert [*map(is_formula, formulas + others)] == [True] * len(formulas) + [False] * len(others)


def test_stats_say_which_path_is_in_use_and_why():
    factories = [cartpole] * 16 + [Windy] * 16
    with vecenv.AsyncVectorEnv(factories, num_workers=2, context="fork") as envs:
        stats = envs.stats()
        assert [(worker.kind, worker.reason) for worker in stats.workers] == [
            ("classic", ""),
            ("plain", "Windy has its own step"),
        ]
        assert re.search("classic\n.*plain\n(.|\n)*Windy has its own step", repr(stats))
        envs.set_attr("kinematics_integrator", ["euler", "semi-implicit"] * 16)
        assert "CartPoleEnv has settings that differ" in envs.stats().workers[0].reason


@pytest.mark.parametrize(
    ("count", "options", "reason"), [(16, {"fast": False}, "fast=False"), (2, {}, "too few")]
)
def test_the_plain_path_is_taken_on_request_and_for_too_few_envs(count, options, reason):
    with vecenv.AsyncVectorEnv(
        [cartpole] * count, num_workers=1, context="fork", **options
    ) as envs:
        kind, found = path_of(envs)
        assert kind == "plain" and reason in found


def test_check_is_told_the_path_of_one_env():
    assert describe_path(Windy()).endswith(": Windy has its own step.")
    batched = r'It is batched as "classic" where a worker has \d+ or more\.'
    assert re.fullmatch(batched, describe_path(users.Noisy(gym.make("Acrobot-v1"))))
    assert describe_path(gym.make("Hopper-v5")) == 'It is batched as "mujoco".'


def test_batching_imports_no_simulator_or_framework():
    script = """if True:
        import sys, gymnasium as gym, vecenv
        with vecenv.AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 16, num_workers=0) as envs:
            envs.reset()
            for _ in range(5):
                envs.step(envs.action_space.sample())
        assert "vecenv.slices.batched.known" in sys.modules
        print({"mujoco", "ale_py", "cv2", "stable_baselines3", "torch"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
