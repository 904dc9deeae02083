"""The examples' bookkeeping, against sums taken over whole episodes of a plain loop."""

import itertools
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.examples.scripts import load
from tests.support.training import Lottery

ppo, ppo_pool = load("ppo"), load("ppo_pool")
GAMMA, LAMBDA, SEED = 0.9, 0.8, 11


def choose(observations):
    return observations.sum(-1).astype(np.int64) % 3


def value(observations):
    return np.sin(observations @ np.array([1.0, 2.0, 3.0])) + 2


def by_definition(index, start, stop):
    """The advantages of one env's actions, from its `start`th to before its `stop`th.

    There is no autoreset here. Each action that a reset would use up only counts, and gives None.
    """
    env, played = Lottery(index), []
    observation, _ = env.reset(seed=SEED + index)
    while len(played) < stop:
        after, reward, terminated, truncated, _ = env.step(choose(observation))
        played.append(reward + (0 if terminated else GAMMA * value(after)) - value(observation))
        observation = after
        if terminated or truncated:
            played.append(None)
            observation, _ = env.reset()
    advantages = []
    for t in range(start, stop):
        errors = list(itertools.takewhile(lambda error: error is not None, played[t:stop]))
        total = sum((GAMMA * LAMBDA) ** k * error for k, error in enumerate(errors))
        advantages.append(total if errors else None)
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


@pytest.mark.parametrize("name", ["ppo", "ppo_pixels", "ppo_nethack"])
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


def test_ppo_learns_only_from_actions_that_were_played(monkeypatch):
    batches = []
    monkeypatch.setattr(ppo, "update", lambda _a, _o, _args, *batch: batches.append(batch))
    line = "--num-envs 3 --rollout 5 --steps 150"
    args = ppo.parse_arguments(line.split())
    played = []

    class Noting(Lottery):
        def step(self, action):
            played.append((*self._observe().tolist(), action))
            return super().step(action)

    with vecenv.AsyncVectorEnv([partial(Noting, i) for i in range(3)], num_workers=0) as envs:
        ppo.train(envs, args)
    learnt = [
        (*observation, action)
        for observations, actions, *_ in batches
        for observation, action in zip(observations.tolist(), actions.tolist(), strict=True)
    ]
    assert learnt == played and len(played) < 150


@pytest.mark.parametrize("ordered", [False, True])
def test_pool_advantages_equal_the_synchronous_ones_env_by_env(ordered):
    count = 5
    env_fns = [partial(Lottery, index, 0.002 * (index == 4)) for index in range(count)]
    (rewards, values, terminated, truncated), real = synchronous_rollout(count, 300)
    starts, unfinished = np.zeros(count, int), None

    def act(observations):
        return choose(observations), value(observations)

    with vecenv.Pool(env_fns, 2, ordered=ordered, num_workers=2) as pool:
        pool.async_reset(seed=SEED)
        for _ in range(4):
            rows = ppo_pool.collect(pool, act, 64, unfinished)
            advantages, usable, in_flight = ppo_pool.estimate_advantages(
                rows, value(rows.observation), GAMMA, LAMBDA
            )
            unfinished = ppo_pool.Rows(*(column[in_flight] for column in rows))
            assert rows.env_id.tolist() == rows.observation[:, 0].tolist()
            assert rows.action.tolist() == choose(rows.observation).tolist()
            for env in np.unique(rows.env_id).tolist():
                *own, last = np.flatnonzero(rows.env_id == env)
                assert in_flight[last] and not usable[last] and not in_flight[own].any()
                start, stop = starts[env], starts[env] + len(own)
                starts[env], span = stop, slice(start, stop)
                synchronous = ppo.estimate_advantages(
                    rewards[span, env],
                    values[start : stop + 1, env],
                    terminated[span, env],
                    truncated[span, env],
                    GAMMA,
                    LAMBDA,
                )
                expected = by_definition(env, start, stop)
                assert_matches(synchronous, real[span, env], expected)
                assert_matches(advantages[own], usable[own], expected)
    # Every row was used once: in its own rollout or, if it was in flight, in a later one.
    assert starts.sum() + len(unfinished.env_id) == 4 * 64


def test_the_pool_example_reports_each_envs_own_returns(monkeypatch):
    monkeypatch.setattr(ppo_pool, "update", lambda *_: None)
    returns = []

    class Counting(Lottery):
        total = 0.0

        def step(self, action):
            result = super().step(action)
            self.total += result[1]
            if result[2] or result[3]:
                returns.append(self.total)
                self.total = 0.0
            return result

    line = "--num-envs 3 --batch-size 2 --rollout 8 --steps 200"
    args = ppo_pool.parse_arguments(line.split())
    with vecenv.Pool([partial(Counting, i) for i in range(3)], 2, num_workers=0) as pool:
        reported = [total for _, total in ppo_pool.train(pool, args)]
    # Up to one episode an env ended in a step whose result was never received.
    assert set(reported) <= set(returns) and len(set(reported)) == len(reported) > 20
    assert len(returns) - len(reported) <= 3
