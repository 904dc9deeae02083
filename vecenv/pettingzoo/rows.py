"""Vector envs with a row for each agent, so that one policy can act for all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecenv.fronts.arguments import Seeds
from vecenv.fronts.base import StepResult
from vecenv.fronts.stack import SavesItsStack
from vecenv.pettingzoo.agents import Rows, by_agent, joint_factories
from vecenv.pettingzoo.parallel import ParallelVectorEnv
from vecenv.pool import Pool

if TYPE_CHECKING:
    from typing_extensions import Self


class AgentVectorEnv(SavesItsStack, VectorEnv):
    """A Gymnasium `VectorEnv` in which agent `k` of env `i` is row `i * len(agents) + k`.

    `info["active"]` says which rows' next actions count. Seeds are by env, and calls are on `envs`.

    Args:
        envs: The envs, whose agents must all have the same spaces. Closing this closes them.

    Raises:
        ValueError: The agents' spaces differ.
    """

    def __init__(self, envs: ParallelVectorEnv) -> None:
        if not isinstance(envs, ParallelVectorEnv):
            raise TypeError(f"AgentVectorEnv is a view of a ParallelVectorEnv; found {envs!r}.")
        self.envs = envs
        self._rows = rows = Rows(envs.single_observation_space, envs.single_action_space)
        self.num_envs = envs.num_envs * len(rows.agents)
        self.single_observation_space = rows.observation_space
        self.single_action_space = rows.action_space
        self.observation_space = batch_space(rows.observation_space, self.num_envs)
        self.action_space = batch_space(rows.action_space, self.num_envs)
        self.metadata, self.render_mode = dict(envs.metadata), envs.render_mode
        self._same_step = envs.autoreset_mode is AutoresetMode.SAME_STEP

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict]:
        """Reset the envs. A `reset_mask` in `options` must choose all an env's rows, or none."""
        if options and "reset_mask" in options:
            options = {**options, "reset_mask": self._env_mask(options["reset_mask"])}
        outcome = self.envs._outcome(*self.envs.reset(seed=seed, options=options))
        observations, *_, info = self._rows.result(outcome, False)
        return observations, info

    def _env_mask(self, mask: Any) -> np.ndarray:
        if np.shape(mask) != (self.num_envs,):
            raise ValueError(
                f"reset_mask must have shape ({self.num_envs},); found {np.shape(mask)}."
            )
        by_env = np.reshape(mask, (self.envs.num_envs, -1))
        if len(split := np.flatnonzero(by_env.any(1) != by_env.all(1))):
            raise ValueError(
                f"reset_mask chooses only some rows of env {split[0]}. An env is reset as a whole: "
                'choose all its rows, once none is in info["active"].'
            )
        return by_env[:, 0]

    def step(self, actions: Any) -> StepResult:
        """Step the envs, with an action for each row. Those of inactive rows are ignored."""
        result = self.envs.step(self._rows.actions(actions, self.envs.num_envs))
        return self._rows.result(self.envs._outcome(*result), self._same_step)

    def latest_observations(self, observations: Any) -> Any:
        """The observations of `envs` as rows, for `vecenv.load_state_dict` to return."""
        return self._rows.observations(observations)

    def render(self) -> tuple[Any, ...]:
        """A frame for each env."""
        return self.envs.render()

    def close_extras(self, **keywords: Any) -> None:
        if hasattr(self, "num_envs"):  # Gymnasium 1.2 also closes a view that was refused.
            self.envs.close(**keywords)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AgentPool(Pool):
    """A `Pool` of parallel envs, whose batches have a row for each agent of `batch_size` envs.

    `info["env_id"]` still has one id per env. `info["active"]` has a flag per row.

    Args:
        env_fns: A function for each env, which returns a PettingZoo `ParallelEnv`.
        batch_size: The envs, and not the rows, in a batch. The default is all.
        **options: As for `Pool`.
    """

    def __init__(
        self, env_fns: Iterable[Callable[[], Any]], batch_size: int | None = None, **options: Any
    ) -> None:
        super().__init__(joint_factories(env_fns), batch_size, **options)
        try:
            spaces = self.single_observation_space, self.single_action_space
            self._rows = rows = Rows(*spaces, "env_id")
        except ValueError:
            self.close()
            raise
        self.possible_agents = rows.agents
        self.single_observation_space = rows.observation_space
        self.single_action_space = rows.action_space
        size = self.batch_size * len(rows.agents)
        self.observation_space = batch_space(rows.observation_space, size)
        self.action_space = batch_space(rows.action_space, size)

    def send(self, actions: Any, env_id: Any) -> None:
        """Start a step of these envs, with an action for each agent of each."""
        super().send(self._rows.actions(actions, np.size(env_id)), env_id)

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        return self._rows.observations(super()._resume(own, observations))

    def _present(self, result: StepResult) -> StepResult:
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        return self._rows.result(by_agent(self.possible_agents, result), same_step)
