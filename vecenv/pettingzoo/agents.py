"""Turns the results of joint envs into dicts by agent, and such dicts into a row per agent.

A joint env, from `slices/joint.py`, is a PettingZoo env as a worker steps it: one Gymnasium env
whose observation also holds all its agents' rewards and flags.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecenv.fronts.arguments import factories
from vecenv.fronts.base import StepResult
from vecenv.fronts.infos import batched
from vecenv.shm.records import Infos
from vecenv.shm.spaces import SpaceTree, from_tensor
from vecenv.slices.foreign import info_row
from vecenv.slices.joint import ACTIVE, FLAGS, PRESENT, REWARDS, TERMINATED, TRUNCATED, make_joint

AgentId = Hashable
"""An entry of an env's `possible_agents`. Most are strings."""


class Outcome(NamedTuple):
    """A step's results by agent. The arrays have a row per agent, and a column per env."""

    observations: dict[Any, Any]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[Any, Any]
    active: np.ndarray


def joint_factories(env_fns: Iterable[Callable]) -> list[Callable]:
    """Factories of joint envs. One that is listed many times stays one, and is pickled once."""
    listed = factories(env_fns)
    joint = {id(env_fn): functools.partial(make_joint, env_fn) for env_fn in listed}
    return [joint[id(env_fn)] for env_fn in listed]


def agent_spaces(joint: Any) -> spaces.Dict:
    """The agents' observation spaces in a joint env's observation space."""
    return spaces.Dict([item for item in joint.items() if item[0] not in (REWARDS, FLAGS)])


def by_agent(agents: list[AgentId], result: StepResult) -> Outcome:
    """Take a batch of joint envs' results apart by agent."""
    joint, _, _, lost, info = result
    rewards, flags = joint[REWARDS].T.copy(), joint[FLAGS].transpose(1, 2, 0).copy()
    _mark_agents(info, agents, flags[PRESENT])
    active = flags[ACTIVE]
    if "final_obs" in info:  # Those envs have been reset, and their ending is in here.
        present = np.zeros_like(active)
        active = active.copy()
        for env in np.flatnonzero(info["_final_obs"]).tolist():
            final = info["final_obs"][env]
            rewards[:, env], flags[:, :, env] = final[REWARDS], final[FLAGS]
            present[:, env] = final[FLAGS][ACTIVE if lost[env] else PRESENT]
            info["final_obs"][env] = {a: final[a] for k, a in enumerate(agents) if present[k, env]}
        _mark_agents(info["final_info"], agents, present)
    if lost.any():  # Their last observation is repeated, with its reward and flags.
        rewards[:, lost], flags[TERMINATED][:, lost] = 0.0, False
        flags[TRUNCATED][:, lost] = flags[ACTIVE][:, lost]
        flags[ACTIVE][:, lost] = False
    observations = {agent: joint[agent] for agent in agents}
    return Outcome(observations, rewards, flags[TERMINATED], flags[TRUNCATED], info, active)


def _mark_agents(info: dict[Any, Any], agents: list[AgentId], present: np.ndarray) -> None:
    """Give each agent an info, with a mask of the envs in which it has an observation."""
    for agent, mask in zip(agents, present.copy(), strict=True):
        info.setdefault(agent, {})
        info[f"_{agent}"] = mask


class Rows:
    """Converts between dicts and rows. Agent `k` of env `i` is row `i * len(agents) + k`.

    Args:
        observation_spaces: The agents' spaces, which must all be equal.
        action_spaces: Likewise.
        *keys: Further info keys that the caller adds, and that an agent's info so must not have.
    """

    def __init__(self, observation_spaces: Any, action_spaces: Any, *keys: str) -> None:
        self._reserved = {"active", "final_obs", "final_info", *keys}
        self.agents = list(action_spaces)
        self.observation_space = _common("observation", agent_spaces(observation_spaces))
        self.action_space = _common("action", action_spaces)
        self._observations = SpaceTree(self.observation_space)
        self._actions = SpaceTree(self.action_space)

    def actions(self, actions: Any, num_envs: int) -> dict[Any, Any]:
        """By agent, the actions in a batch that has a row per agent of `num_envs` envs."""
        count, tree = len(self.agents), self._actions
        batches = [from_tensor(leaf.pick(actions)) for leaf in tree.leaves]
        for batch in batches:
            if len(batch) != num_envs * count:
                raise ValueError(
                    f"There are {len(batch)} actions for {num_envs} envs of {count} agents, which "
                    f"need {num_envs * count}. None was sent."
                )
        return {
            agent: tree.build(batch[k::count] for batch in batches)
            for k, agent in enumerate(self.agents)
        }

    def observations(self, by_agent: Mapping[AgentId, Any]) -> Any:
        """One batch with a row per agent, from a batch for each agent."""

        def interleaved(leaf: Any) -> Any:
            parts = [leaf.pick(by_agent[agent]) for agent in self.agents]
            if leaf.dtype is None:
                return tuple(item for items in zip(*parts, strict=True) for item in items)
            return np.stack(parts, 1).reshape(-1, *leaf.shape)

        return self._observations.build(map(interleaved, self._observations.leaves))

    def result(self, outcome: Outcome, same_step: bool) -> StepResult:
        """Gymnasium's five results, with a row per agent. `same_step` adds final observations."""
        by_agent, *columns, info, active = outcome
        rewards, terminated, truncated = (column.T.flatten() for column in columns)
        observations, size = self.observations(by_agent), len(rewards)
        infos = self._infos(info)
        ended = np.flatnonzero(terminated | truncated).tolist() if same_step else []
        endings = self._infos(info.get("final_info", {})) if ended else {}
        for row in ended:
            env, k = divmod(row, len(self.agents))
            if "final_obs" in info and info["_final_obs"][env]:
                last, ending = info["final_obs"][env].get(self.agents[k]), endings.get(row, {})
            else:  # It has left an episode that goes on.
                last, ending = self._take_row(observations, row), infos.pop(row, {})
            infos[row] = {"final_obs": last, "final_info": ending, **infos.get(row, {})}
        info = batched(Infos(size, [], dict(sorted(infos.items())))) if infos else {}
        info["active"], info["_active"] = active.T.flatten(), np.ones(size, bool)
        return observations, rewards, terminated, truncated, info

    def _infos(self, info: dict[Any, Any]) -> dict[int, dict]:
        """The infos by row. An env's own keys, such as "restarted", go to all its agents."""
        count, own = len(self.agents), {*self.agents, "final_obs", "final_info"}
        keys = [key for key in info if key not in own and f"_{key}" in info]
        shared = {name: info[name] for key in keys for name in (key, f"_{key}")}
        infos: dict[int, dict] = {}
        for k, agent in enumerate(self.agents):
            if info.get(agent) or shared:
                size = len(info[f"_{agent}"])
                for env in range(size):
                    if row := info_row(shared, env, size) | info_row(info[agent], env, size):
                        infos[env * count + k] = row
                        if clash := self._reserved & row.keys():
                            raise ValueError(
                                f"The info of {agent!r} in env {env} has the key {min(clash)!r}, "
                                "which a view with a row per agent needs for itself. Rename the "
                                "env's key, or use ParallelVectorEnv."
                            )
        return infos

    def _take_row(self, observations: Any, row: int) -> Any:
        """Return a copy of one row of a batch, and zero that row."""
        tree = self._observations
        taken = tree.build(np.copy(leaf.pick(observations)[row])[()] for leaf in tree.leaves)
        for leaf in tree.arrays:
            leaf.pick(observations)[row] = 0
        return taken


def _common(what: str, by_agent: Mapping[Any, Space]) -> Space:
    (first, space), *others = by_agent.items()
    for agent, own in others:
        if own != space:
            raise ValueError(
                f"A row per agent needs one {what} space for all, but {first!r} has {space} and "
                f"{agent!r} has {own}. Pad them, as SuperSuit can, or use ParallelVectorEnv."
            )
    return space
