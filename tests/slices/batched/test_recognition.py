"""Which envs are batched, and the reason that is given for those that are not."""

import re
import subprocess
import sys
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


class MyLimit(w.TimeLimit):
    pass


class MyPole(CartPoleEnv):
    pass


class Stepping(gym.RewardWrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, 2 * reward, *rest


def with_attribute(name, value, core=False):
    env = cartpole()
    setattr(env.unwrapped if core else env, name, value(env))
    return env


def path_of(envs):
    (path,) = {(worker.kind, worker.reason) for worker in envs.stats().workers}
    assert {worker.kind for worker in envs.workers} == {path[0]}
    return path


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (lambda: w.ClipReward(Counting(cartpole()), 0, 1), "Counting has no batched form"),
        (lambda: MyLimit(cartpole(), 5), "MyLimit has no batched form"),
        (lambda: Stepping(cartpole()), "Stepping has no batched form"),
        (MyPole, "MyPole has no batched form"),
        (partial(gym.make, "Blackjack-v1"), "BlackjackEnv has no batched form"),
        (
            partial(with_attribute, "step", lambda env: env.env.step),
            "TimeLimit has had its step replaced",
        ),
        (
            partial(with_attribute, "reset", lambda env: env.unwrapped.reset, True),
            "CartPoleEnv has had its reset replaced",
        ),
        (
            partial(with_attribute, "gravity", lambda env: np.float32(9), True),
            "CartPoleEnv has a setting that is not",
        ),
        (
            [partial(cartpole, sutton_barto_reward=flag) for flag in (True, False)],
            "CartPoleEnv has settings that differ",
        ),
        (
            [cartpole, lambda: w.RecordEpisodeStatistics(cartpole())],
            "RecordEpisodeStatistics is not the same in all",
        ),
    ],
)
@pytest.mark.usefixtures("few_envs_are_batched")
def test_what_is_not_known_takes_the_plain_path_and_is_named(factory, reason):
    with twins(factory) as pair:
        pair.play(30)
        assert (pair.kind, pair.reason[: len(reason)]) == ("plain", reason)


def _forwarding(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords)


@pytest.mark.parametrize(
    ("owner", "name", "named"),
    [
        (w.TimeLimit, "step", "TimeLimit"),
        (gym.Wrapper, "step", "PassiveEnvChecker"),
        (acrobot.AcrobotEnv, "_dsdt", "AcrobotEnv"),
        (acrobot.AcrobotEnv, "reset", "AcrobotEnv"),
        (acrobot, "wrap", "AcrobotEnv"),
        (utils, "update_mean_var_count_from_moments", "NormalizeReward"),
    ],
)
@pytest.mark.usefixtures("few_envs_are_batched")
def test_a_patched_class_or_helper_is_noticed_at_the_next_call(owner, name, named):
    with twins(lambda: w.NormalizeReward(gym.make("Acrobot-v1"))) as pair:
        assert pair.kind == "classic"
        with mock.patch.object(owner, name, _forwarding(getattr(owner, name))):
            pair.assert_same_objects()
            assert (pair.kind, pair.reason.split()[0]) == ("plain", named)
        pair.assert_same_objects()
        assert (pair.kind, pair.reason) == ("classic", "")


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
    factories = [cartpole] * 16 + [lambda: Counting(cartpole())] * 16
    with vecenv.AsyncVectorEnv(factories, num_workers=2, context="fork") as envs:
        stats = envs.stats()
        assert [(worker.kind, worker.reason) for worker in stats.workers] == [
            ("classic", ""),
            ("plain", "Counting has no batched form"),
        ]
        assert re.search("classic\n.*plain\n(.|\n)*Counting has no batched form", repr(stats))
        envs.set_attr("gravity", [*range(32)])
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
    assert describe_path(Counting(cartpole())).endswith(": Counting has no batched form.")
    batched = r'It is batched as "classic" where a worker has \d+ or more\.'
    assert re.fullmatch(batched, describe_path(users.Noisy(cartpole())))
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
