"""A vector env of PettingZoo envs, whose results are dicts by agent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array

from vecenv.engine.options import EngineKeywords
from vecenv.fronts.arguments import EnvChoice
from vecenv.fronts.base import StepResult
from vecenv.pettingzoo.agents import Outcome, agent_spaces, by_agent, joint_factories
from vecenv.vector import AsyncVectorEnv
from vecenv.workers.calls import apply_beneath

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ParallelVectorEnv(AsyncVectorEnv):
    """Steps PettingZoo parallel envs. Each result is a dict by agent, with a row for each env.

    An absent agent's rows are zero. `active[agent]` says where its next action counts. An env's
    episode ends when all its agents have left or are done, and then the autoreset mode applies:

    - "NextStep": the step after that resets the env.
    - "SameStep": `infos["final_obs"][i]` is env i's last dict of observations, and
      `infos["final_info"]` has the last infos by agent.
    - "Disabled": pass a `reset_mask` for the envs in which no agent is active.

    A restart truncates the agents that were active.

    Args:
        env_fns: A function for each env, which returns a PettingZoo `ParallelEnv`.
        autoreset_mode: One of the modes above.
        context: As for `AsyncVectorEnv`.
        **engine_options: As for `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        *,
        context: str | None = None,
        **engine_options: Unpack[EngineKeywords],
    ) -> None:
        joint = joint_factories(env_fns)
        super().__init__(joint, context=context, autoreset_mode=autoreset_mode, **engine_options)
        self.single_observation_space = agent_spaces(self.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.possible_agents = list(self.single_observation_space.keys())
        self.active = {agent: np.zeros(self.num_envs, bool) for agent in self.possible_agents}
        """For each agent and env, whether it is in `env.agents`, and not done."""
        self._view_state: dict[str, Any] = {}
        """The state of an `AgentVecEnv` over these envs, which their checkpoints include."""

    @property
    def observations(self) -> Any:
        raise AttributeError("ParallelVectorEnv keeps no observations: use those that it returns.")

    def step_async(self, actions: Mapping[Any, Any]) -> None:
        """Start a step, with a batch of actions by agent. One that is nowhere active needs none."""
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must be a dict by agent; found a {type(actions).__name__}.")
        if actions.keys() != self.active.keys():
            actions = self._completed(actions)
        super().step_async(actions)

    def _completed(self, actions: Mapping[Any, Any]) -> dict[Any, Any]:
        if strangers := [agent for agent in actions if agent not in self.active]:
            raise ValueError(f"There is no agent {strangers[0]!r}, only {self.possible_agents}.")
        completed = dict(actions)
        for agent in self.active.keys() - actions.keys():
            if len(envs := np.flatnonzero(self.active[agent])):
                raise ValueError(f"{agent!r} is active in env {envs[0]}, and has no actions.")
            space = self.single_action_space[agent]  # type: ignore[index]
            completed[agent] = create_empty_array(space, self.num_envs)
        return completed

    def _present(self, result: StepResult) -> Any:
        agents = self.possible_agents
        observations, *columns, info, active = by_agent(agents, result)
        self.active = dict(zip(agents, active, strict=True))
        return observations, *(dict(zip(agents, each, strict=True)) for each in columns), info

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), "active": self.active, "view": self._view_state}

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        self.active, joint = own["active"], super()._resume(own, observations)
        self._view_state = own.get("view", {})
        return {agent: joint[agent] for agent in self.possible_agents}

    def _outcome(self, observations: Any, *others: Any) -> Outcome:
        """The results that `step` or `reset` has just returned, in the form that `Rows` takes."""
        *columns, info = others
        active = np.array([*self.active.values()])
        nothing = [np.zeros(active.shape), np.zeros_like(active), np.zeros_like(active)]
        arrays = [np.array([*column.values()]) for column in columns] or nothing
        return Outcome(observations, *arrays, info, active)  # type: ignore[call-arg, arg-type]

    def state(self) -> np.ndarray:
        """Each env's `state()`, for a centralised critic."""
        return np.stack(self.call("state"))

    def apply(self, function: Callable, /, *args: Any, env_id: EnvChoice = None) -> tuple[Any, ...]:
        """`function(env, *args)` in the workers, where `env` is the PettingZoo env."""
        return super().apply(functools.partial(apply_beneath, function), *args, env_id=env_id)

    def map(self, function: Callable, items: Iterable[Any], progress: bool = False) -> list[Any]:
        """`function(env, item)` for each item, where `env` is the PettingZoo env."""
        beneath = functools.partial(apply_beneath, function) if callable(function) else function
        return super().map(beneath, items, progress)
