"""The most steps a second that the cores can give, whatever the vector env."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from vecenv.engine.placement import place
from vecenv.pickling import dumps
from vecenv.system.cpus import read_topology
from vecenv.tools.rounds import Round, random_actions, timed
from vecenv.vector import AsyncVectorEnv


@contextlib.contextmanager
def limit(env_fn: Callable, num_envs: int) -> Iterator[Round]:
    """Yield rounds of one bare, pinned loop per core, each over its own share of the envs."""
    shares = [assignment.envs for assignment in place(read_topology(), num_envs).assignments]
    loops = [functools.partial(_BareLoop, dumps(env_fn), share) for share in shares]
    # Workers only start and pin the loops. A whole round runs, and is timed, inside one call.
    with AsyncVectorEnv(loops, num_workers=len(loops)) as workers:
        workers.reset()
        yield lambda seconds: sum(workers.call("run", seconds))


class _BareLoop(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, pickled_env_fn: bytes, share: range) -> None:
        self._seeds, self._envs = share, [pickle.loads(pickled_env_fn)() for _ in share]

    def reset(self, **_: object) -> tuple[int, dict]:
        self.run = bare_loop(self._envs, self._seeds)
        return 0, {}

    def close(self) -> None:
        for env in self._envs:
            env.close()


def bare_loop(envs: list[Any], seeds: range) -> Round:
    """Steps envs in turn. A reset counts as a step, as it does under next-step autoreset."""
    ended = [False] * len(envs)
    for seed, env in zip(seeds, envs, strict=True):
        env.reset(seed=seed)
    if agents := getattr(envs[0], "possible_agents", None):
        joint = gymnasium.spaces.Dict([(agent, envs[0].action_space(agent)) for agent in agents])
        return timed(
            functools.partial(_advance_agents, envs, random_actions(joint, None)), len(envs)
        )
    actions = random_actions(envs[0].action_space, None)

    def advance() -> None:
        for i, env in enumerate(envs):
            if ended[i]:
                env.reset()
                ended[i] = False
            else:
                _, _, terminated, truncated, _ = env.step(next(actions))
                ended[i] = terminated or truncated

    return timed(advance, len(envs))


def _advance_agents(envs: list[Any], actions: Iterator[dict]) -> None:
    for env in envs:
        if env.agents:
            action = next(actions)
            env.step({agent: action[agent] for agent in env.agents})
        else:
            env.reset()
