"""Makes one Gymnasium env of a PettingZoo parallel env, so that every slice and tool can run it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv.shm.spaces import SpaceTree

REWARDS, FLAGS = "(rewards)", "(flags)"
"""Further keys of the observation, with an item for each possible agent."""
TERMINATED, TRUNCATED, PRESENT, ACTIVE = range(4)
"""The rows of FLAGS. A present agent has an observation. An active one is in `env.agents`, and not
done."""
_MISSING = object()


class MultiAgentEnv(TypeError):
    """A parallel env was given to a single-agent front."""


def refuse_multi_agent(env: Any) -> None:
    if _is_parallel(env):
        raise MultiAgentEnv(
            f"This factory gave a PettingZoo env, {env}. Use vecenv.pettingzoo.ParallelVectorEnv."
        )


def make_joint(factory: Callable[[], Any], required: bool = True) -> Any:
    """Without `required`, an env of one agent is returned as it is."""
    env = factory()
    if _is_parallel(env):
        return JointEnv(env)
    if required:
        raise TypeError(
            "A factory must return a PettingZoo parallel env, with `possible_agents`; this one "
            f"gave {env!r}. For a Gymnasium env, use vecenv.AsyncVectorEnv."
        )
    return env


def _is_parallel(env: Any) -> bool:
    if isinstance(env, gymnasium.Env):
        return False
    if hasattr(env, "agent_iter"):
        raise TypeError(
            f"This factory gave a turn-based (AEC) env, {env}. Build its `parallel_env()`, or "
            "convert it with pettingzoo.utils.aec_to_parallel, and give that to "
            "vecenv.pettingzoo.ParallelVectorEnv."
        )
    return hasattr(env, "possible_agents")


class JointEnv(gymnasium.Env):
    """All the agents' results are in the observation, and so in shared memory.

    It terminates when no agent is active, and never truncates: that is left to mean a lost episode.
    """

    _done: frozenset[Any] = frozenset()
    """The agents that have terminated or were truncated, but are still in `env.agents`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._agents = agents = list(env.possible_agents)
        observed = [(agent, env.observation_space(agent)) for agent in agents]
        self._absent = {agent: zeros(space) for agent, space in observed}
        further: list[Any] = [
            (REWARDS, spaces.Box(-np.inf, np.inf, (len(agents),), np.float64)),
            (FLAGS, spaces.Box(0, 1, (4, len(agents)), np.bool_)),  # type: ignore[arg-type]
        ]
        self.observation_space = spaces.Dict([*observed, *further])
        self.action_space = spaces.Dict([(agent, env.action_space(agent)) for agent in agents])
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", getattr(self.unwrapped, "render_mode", None))

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        self._done = frozenset()
        return self._joined(observations, {}, {}, {}, infos)

    def step(self, action: dict[Any, Any]) -> Any:
        env, done = self.env, self._done
        results = env.step({agent: action[agent] for agent in env.agents})
        agents, terminated, truncated = env.agents, results[2], results[3]
        self._done = frozenset(
            agent
            for agent in agents
            if terminated.get(agent, agent in done) or truncated.get(agent)
        )
        observation, info = self._joined(*results)
        return observation, 0.0, self._done.issuperset(agents), False, info

    def _joined(
        self, observations: dict, rewards: dict, terminated: dict, truncated: dict, infos: dict
    ) -> tuple[dict, dict]:
        agents, active = self._agents, [a for a in self.env.agents if a not in self._done]
        joined = {agent: observations.get(agent, absent) for agent, absent in self._absent.items()}
        if strangers := [agent for agent in active if agent not in joined]:
            raise ValueError(f"The agent {strangers[0]!r} is not one of `possible_agents`.")
        joined[REWARDS] = np.array([float(rewards.get(agent, 0.0)) for agent in agents])
        flags = [
            [terminated.get(agent, False) for agent in agents],
            [truncated.get(agent, False) for agent in agents],
            [agent in observations for agent in agents],
            [agent in active for agent in agents],
        ]
        joined[FLAGS] = np.array(flags, bool)
        # Most envs give each agent an empty dict, which the front can put back for nothing.
        return joined, {key: info for key, info in infos.items() if type(info) is not dict or info}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        owner = self._owner(name)
        if settable := force or hasattr(owner, name):
            setattr(owner, name, value)
        return settable

    def _owner(self, name: str) -> Any:
        """The outermost layer that has an attribute of its own, or else the outermost of all.

        Most of PettingZoo's wrappers pass reads on, and none passes writes on.
        """
        for layer in self._layers():
            if inspect.getattr_static(layer, name, _MISSING) is not _MISSING:
                return layer
        return self.env

    def _layers(self) -> Iterator[Any]:
        """From the outermost wrapper to the env. Wrappers hold the next under various names."""
        layer, seen = self.env, set()
        while layer is not None and layer is not self.unwrapped:
            yield layer
            seen.add(id(layer))
            inner = (each for each in vars(layer).values() if id(each) not in seen)
            layer = next((each for each in inner if _is_layer(each)), None)
        yield self.unwrapped


def _is_layer(value: Any) -> bool:
    return hasattr(value, "possible_agents") and hasattr(value, "step")


def zeros(space: spaces.Space) -> Any:
    """An absent agent's observation. A leaf that has no zero is an empty string."""
    tree = SpaceTree(space)
    return tree.build("" if k.dtype is None else np.zeros(k.shape, k.dtype) for k in tree.leaves)
