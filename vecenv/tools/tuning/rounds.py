"""Runs one config, with the policy in the loop, for timed rounds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from gymnasium import Env

from vecenv.pool import Pool
from vecenv.tools.rounds import Round, random_actions, timed
from vecenv.tools.tuning.configs import Config
from vecenv.vector import AsyncVectorEnv

Policy = Callable[[Any], Any]
"""Maps a batch of observations to a batch of actions."""


@contextlib.contextmanager
def running(
    env_fn: Callable[[], Env],
    config: Config,
    policy: Policy | None = None,
    policy_seconds: float = 0.0,
) -> Iterator[Round]:
    front = Pool if config.batch_size else AsyncVectorEnv
    with front([env_fn] * config.num_envs, **config.keywords) as envs:
        if policy is None:
            actions = random_actions(envs.single_action_space, config.batch_size or config.num_envs)
            policy = _random_policy(actions, policy_seconds)
        yield _pooling(envs, policy) if isinstance(envs, Pool) else _stepping(envs, policy)


def _random_policy(actions: Iterator[Any], seconds: float) -> Policy:
    def think(_: Any) -> Any:
        # Not a sleep: a policy holds a core, even while it waits for a GPU.
        end = perf_counter() + seconds
        while perf_counter() < end:
            pass
        return next(actions)

    return think if seconds else lambda _: next(actions)


def _stepping(envs: Any, policy: Policy) -> Round:
    observations = envs.reset(seed=0)[0]

    def advance() -> None:
        nonlocal observations
        observations = envs.step(policy(observations))[0]

    return timed(advance, envs.num_envs)


def _pooling(pool: Pool, policy: Policy) -> Round:
    """Filling and draining the pool are not timed: a training run does them once."""
    batches = range(pool.num_envs // pool.batch_size)
    pool.async_reset(seed=0)
    held = [pool.recv() for _ in batches]

    def advance() -> None:
        for _ in batches:
            observations, _, _, _, info = pool.recv()
            pool.send(policy(observations), info["env_id"])

    def run(seconds: float) -> float:
        # All are decided before any is sent, so that no env gets a head start on the clock.
        for actions, ids in [(policy(batch[0]), batch[4]["env_id"]) for batch in held]:
            pool.send(actions, ids)
        rate = timed(advance, len(batches) * pool.batch_size)(seconds)
        held[:] = [pool.recv() for _ in batches]
        return rate

    return run
