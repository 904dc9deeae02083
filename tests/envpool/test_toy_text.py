"""Toy text and Box2D."""

from collections import Counter, defaultdict

import gymnasium as gym
import numpy as np
import pytest

import vecenv.envpool as envpool
from tests.envpool.compare import IN_PROCESS, assert_plays_as_envpool
from tests.envs.oracle import real_envpool

SLIPPERY = ["FrozenLake-v1", "CliffWalkingSlippery-v1", "NChain-v0", "Blackjack-v1"]


@pytest.mark.parametrize(
    "task_id",
    [*SLIPPERY, "Catch-v0", "Taxi-v3", "LunarLander-v2", "BipedalWalker-v3", "CarRacing-v2"],
)
def test_results_have_envpools_form(task_id):
    assert_plays_as_envpool(task_id)


def test_the_cliff_is_envpools_to_the_bit():
    actions = [1, 0, *[1] * 11, 2, 0, 0]  # A fall, the way to the goal, and a new episode.
    assert_plays_as_envpool("CliffWalking-v0", 0.0, actions)


def outcomes(envs, steps):
    """How often each reward, end and observation followed each observation and action."""
    seen, rng = defaultdict(Counter), np.random.default_rng(0)
    before, _ = envs.reset()
    for actions in rng.integers(envs.action_space.n, size=(steps, len(envs))):
        after, rewards, terminated, truncated, info = envs.step(actions)
        for row in np.flatnonzero((info["elapsed_step"] > 0) & ~truncated):
            outcome = rewards[row], terminated[row], after[row].tobytes()
            seen[before[row].tobytes(), actions[row]][outcome] += 1
        before = after
    return seen


@pytest.mark.parametrize(
    ("task_id", "options"),
    [
        *((task_id, {}) for task_id in SLIPPERY[:3]),
        ("FrozenLake-v1", {"size": 8}),
        ("Catch-v0", {"height": 4, "width": 3}),
        ("Taxi-v3", {}),
    ],
)
def test_transitions_have_envpools_odds(task_id, options):
    expected = outcomes(real_envpool("make_gym", task_id, num_envs=64, **options), 300)
    with envpool.make_gym(task_id, num_envs=16, **options, **IN_PROCESS) as envs:
        found = outcomes(envs, 400)
    compared = 0
    for situation, ours in found.items():
        theirs = expected[situation]
        if theirs.total() >= (1 if task_id in ("Taxi-v3", "Catch-v0") else 60):
            compared += 1
            assert ours.keys() <= theirs.keys()
            slack = 2.5 * (1 / ours.total() + 1 / theirs.total()) ** 0.5  # Five sigma at the most.
            for outcome, count in theirs.items():
                assert ours[outcome] / ours.total() == pytest.approx(
                    count / theirs.total(), abs=slack
                )
    assert compared >= 10


def test_blackjack_is_gymnasiums_as_one_array():
    plain = gym.make_vec("Blackjack-v1", 3, "sync", sab=False, natural=True)
    with envpool.make_gym(
        "Blackjack-v1", num_envs=3, sab=False, natural=True, **IN_PROCESS
    ) as envs:
        np.testing.assert_array_equal(envs.reset()[0].T, plain.reset(seed=42)[0])
        for actions in np.random.default_rng(0).integers(2, size=(200, 3)):
            found, expected = envs.step(actions), plain.step(actions)
            np.testing.assert_array_equal(found[0].T, expected[0])
            np.testing.assert_array_equal(found[1], expected[1])


def test_an_option_that_envpool_lacks_goes_to_gymnasiums_env():
    with envpool.make_gym("FrozenLake-v1", num_envs=2, is_slippery=False) as envs:
        envs.reset()
        assert envs.step([1, 2])[0].tolist() == [4, 1]


@pytest.mark.parametrize("task_id", ["Catch-v0", "NChain-v0"])
def test_an_action_out_of_range_is_refused(task_id):
    with (
        envpool.make_gym(task_id, **IN_PROCESS) as envs,
        pytest.raises(ValueError, match="found 3"),
    ):
        envs.reset()
        envs.step([3])


def test_taxis_starts_are_gymnasiums_and_not_envpools():
    env = gym.make("Taxi-v3" if "Taxi-v3" in gym.registry else "Taxi-v4")
    with envpool.make_gym("Taxi-v3", num_envs=20, seed=0, **IN_PROCESS) as envs:
        assert envs.reset()[0].tolist() == [env.reset(seed=seed)[0] for seed in range(20)]
    theirs, _ = real_envpool("make_gym", "Taxi-v3", num_envs=200).reset()
    assert not env.unwrapped.initial_state_distrib[theirs].all()
