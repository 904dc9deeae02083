"""The examples' bookkeeping, against sums taken over whole episodes of a plain loop."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import vecenv
from tests.examples.scripts import load
from tests.support.training import Lottery

ppo = load("ppo")
GAMMA, LAMBDA, SEED = 0.9, 0.8, 11


def choose(observations):
    return observations.sum(-1).astype(np.int64) % 3


def value(observations):
    return np.sin(observations @ np.array([1.0, 2.0, 3.0])) + 2


def by_definition(index, start, stop, resets_count=True):
    """The advantages of one env's actions, from its `start`th to before its `stop`th.

    There is no autoreset here. With `resets_count`, a reset uses up an action, which gives None.
    """
    env, played = Lottery(index), []
    observation, _ = env.reset(seed=SEED + index)
    while len(played) < stop:
        after, reward, terminated, truncated, _ = env.step(choose(observation))
        error = reward + (0 if terminated else GAMMA * value(after)) - value(observation)
        played.append((observation[1], error))  # With the episode's number.
        observation = after
        if terminated or truncated:
            played += [(None, None)] * resets_count
            observation, _ = env.reset()
    advantages = []
    for t in range(start, stop):
        episode = played[t][0]
        errors = [error for own, error in played[t:stop] if own == episode]
        terms = ((GAMMA * LAMBDA) ** k * error for k, error in enumerate(errors))
        advantages.append(None if episode is None else sum(terms))
    return advantages


def assert_matches(advantages, usable, expected):
    assert list(usable) == [advantage is not None for advantage in expected]
    kept = [advantage for advantage in expected if advantage is not None]
    np.testing.assert_allclose(advantages[usable], kept, atol=1e-4)


def synchronous_rollout(count, steps):
    with vecenv.AsyncVectorEnv([partial(Lottery, i) for i in range(count)], num_workers=0) as envs:
        observations, outcomes = [envs.reset(seed=SEED)[0]], []
        for _ in range(steps):
            observation, *outcome, _ = envs.step(choose(observations[-1]))
            observations.append(observation)
            outcomes.append(outcome)
    rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
    for kind in terminated & ~truncated, truncated & ~terminated, terminated & truncated:
        assert kind.any()
    real = np.vstack([np.ones(count, bool), ~(terminated | truncated)[:-1]])
    return (rewards, value(np.array(observations)), terminated, truncated), real


@pytest.mark.parametrize("name", ["ppo_pixels", "ppo_nethack"])
def test_synchronous_advantages_follow_the_definition(name):
    rollout, real = synchronous_rollout(4, 60)
    mask = [real] if name == "ppo_nethack" else []
    advantages = load(name).estimate_advantages(*rollout, *mask, GAMMA, LAMBDA)
    for env in range(4):
        assert_matches(advantages[:, env], real[:, env], by_definition(env, 0, 60))


def test_the_step_before_a_crash_is_bootstrapped():
    values = np.array([[1.0], [2.0], [2.0]])  # A crash repeats the last observation.
    crashed = np.array([[False], [True]])
    advantages = load("ppo_nethack").estimate_advantages(
        np.array([[5.0], [0.0]]), values, np.zeros((2, 1), bool), crashed, ~crashed, GAMMA, LAMBDA
    )
    np.testing.assert_allclose(advantages[:, 0], [5 + GAMMA * 2 - 1, 0])


def test_ppo_on_a_collector_gets_the_value_targets_of_the_definition():
    agent = SimpleNamespace(
        value=lambda observations: ppo.tensor(value(observations.numpy())),
        policy=lambda _: SimpleNamespace(log_prob=lambda actions: 0.0 * actions),
    )

    def policy(_, observations):
        return choose(observations), {"log_probs": np.zeros(len(observations))}

    env_fns, args = (
        [partial(Lottery, i) for i in range(4)],
        SimpleNamespace(gamma=GAMMA, lam=LAMBDA),
    )
    with vecenv.Collector(env_fns, policy, 30, seed=SEED, num_workers=0) as collector:
        for start in (0, 30):
            batch = collector.collect()
            assert batch.terminated.any() and (batch.truncated & ~batch.terminated).any()
            observations, *_, targets = ppo.prepare(agent, batch, args)
            advantages = (targets - agent.value(observations)).reshape(30, 4)
            expected = [by_definition(env, start, start + 30, False) for env in range(4)]
            np.testing.assert_allclose(advantages.T.numpy(), expected, atol=1e-4)
