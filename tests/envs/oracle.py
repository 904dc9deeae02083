"""Playing one of our envs beside real EnvPool."""

import warnings
from collections import Counter

import numpy as np
import pytest


def real_envpool(make, task_id, **options):
    """Call one of real EnvPool's `make*` functions, or skip the test.

    Ask for one ViZDoom env only: EnvPool sometimes crashes or hangs as it starts two at once.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its float32 spaces warn as they are built
        made = getattr(pytest.importorskip("envpool"), make)(task_id, **options)
        if make != "make_dm":
            _ = made.observation_space, made.action_space
    return made


def play_beside(env, oracle, seed, steps, choose, *, pixels=True):
    """Assert that `env` and a one-env EnvPool agree on every step; count what happened."""
    rng, seen = np.random.default_rng(seed), Counter()
    observation, info = env.reset(seed=seed)
    expected, expected_info = oracle.reset()
    ended = False
    for step in range(steps):
        if pixels:
            assert np.array_equal(observation, expected[0]), f"pixels differ at step {step}"
        assert set(info) == set(expected_info) - {"env_id", "players"}
        for key, value in info.items():
            assert np.array_equal(value, expected_info[key][0]), f"{key} differs at step {step}"

        action = choose(rng)
        expected, reward, terminated, truncated, expected_info = oracle.step(np.array([action]))
        if ended:
            (observation, info), outcome = env.reset(), [0.0, False, False]
        else:
            observation, *outcome, info = env.step(action)
        assert outcome[0] == pytest.approx(reward[0], abs=1e-6), f"step {step}"
        assert outcome[1:] == [terminated[0], truncated[0]], f"step {step}"
        ended = outcome[1] or outcome[2]
        seen.update(
            rewards=int(outcome[0] != 0),
            terminated=int(outcome[1]),
            truncated=int(outcome[2]),
            game_over=int(info.get("terminated", 0)),
        )
    return seen
