"""A row for each agent, as a Stable-Baselines3 `VecEnv`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from vecenv.fronts.base import StepResult
from vecenv.fronts.stack import SavesItsStack
from vecenv.pettingzoo.lives import Lives
from vecenv.pettingzoo.parallel import ParallelVectorEnv
from vecenv.pettingzoo.rows import AgentVectorEnv
from vecenv.slices.foreign import info_row
from vecenv.slices.joint import zeros
from vecenv.validation import require
from vecenv.workers import calls

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv

__all__ = ["AgentVecEnv"]

Indices = int | Iterable[int] | None
_GOES_ON = {"TimeLimit.truncated": False}


class AgentVecEnv(SavesItsStack, VecEnv):
    """A Stable-Baselines3 `VecEnv` in which agent `k` of env `i` is row `i * len(agents) + k`.

    Each life of an agent is one episode, with its return and length in `info["episode"]`. While an
    agent is dead its row is zero, and its `done` comes as its next life begins. A call such as
    `get_attr` reaches each env once, and gives the value for each of that env's rows.

    Args:
        envs: The envs, with `autoreset_mode="SameStep"` and the same spaces for all agents.

    Raises:
        ValueError: The envs have another autoreset mode, or their agents' spaces differ.
    """

    def __init__(self, envs: ParallelVectorEnv) -> None:
        if getattr(envs, "autoreset_mode", None) is not AutoresetMode.SAME_STEP:
            raise ValueError(
                "SB3 expects a reset in the step that ends an episode, so AgentVecEnv needs a "
                f'ParallelVectorEnv with autoreset_mode="SameStep"; found {envs!r}.'
            )
        self.envs, self._view = envs, AgentVectorEnv(envs)
        self._agents = len(envs.possible_agents)
        self._actions: Any = None
        view = self._view
        super().__init__(view.num_envs, view.single_observation_space, view.single_action_space)
        self.metadata = {**envs.metadata, **self.metadata}

    def reset(self) -> Any:
        """Reset all envs. After `seed(n)`, env `i` gets the seed `n + i`."""
        if any(options != self._options[0] for options in self._options):
            raise ValueError("set_options() takes one dict for all agents and envs here.")
        observations, info = self._view.reset(seed=self._seeds[0], options=self._options[0] or None)
        self.reset_infos = [info_row(info, row, self.num_envs) for row in range(self.num_envs)]
        self.envs._view_state.clear()
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        space = self.action_space
        if space.shape is None:  # SB3 gives one dict or tuple per row.
            empty: Any = create_empty_array(space, len(actions))
            actions = concatenate(space, actions, empty)
        self._actions = actions

    def step_wait(self) -> Any:
        active = np.array([*self.envs.active.values()])
        observations, rewards, terminated, truncated, info = self._step_rows(active)
        acted = active.T.flatten()
        lives = Lives(self.envs._view_state, self.num_envs)
        lives.count(acted, rewards)
        died = acted & (terminated | truncated)
        dones = info["active"] & (died | ~acted)
        infos: list[dict[str, Any]] = []
        for row in range(self.num_envs):
            row_info = info_row(info, row, self.num_envs)
            last, ending = row_info.pop("final_obs", None), row_info.pop("final_info", {})
            if died[row]:
                cut = {"TimeLimit.truncated": bool(truncated[row] and not terminated[row])}
                last = zeros(self.observation_space) if last is None else last
                lives.end(row, {**ending, "terminal_observation": last, **cut})
            if dones[row]:
                self.reset_infos[row] = row_info
                absent = {"terminal_observation": zeros(self.observation_space), **_GOES_ON}
                infos.append(lives.take(row, absent))
            else:
                infos.append({**ending, **row_info, **_GOES_ON})
        return observations, rewards.astype(np.float32), dones, infos

    def _step_rows(self, acted: np.ndarray) -> StepResult:
        """Step the envs. An agent that leaves with neither flag set counts as terminated."""
        envs, rows = self.envs, self._view._rows
        outcome = envs._outcome(*envs.step(rows.actions(self._actions, envs.num_envs)))
        left = acted & (~outcome.active | outcome.info.get("_final_obs", False))
        outcome.terminated[left & ~outcome.truncated] = True
        return rows.result(outcome, same_step=True)

    def latest_observations(self, observations: Any) -> Any:
        return observations

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._ask(indices, calls.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        envs = sorted(set(self._envs_of(indices)))
        self.envs.set_attr(attr_name, [value] * len(envs), envs)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._ask(indices, calls.call_method, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """False for each row: a PettingZoo env cannot have Gymnasium's wrappers."""
        return [False] * len(self._envs_of(indices))

    def get_images(self) -> list[Any]:
        """A frame for each env."""
        return list(self.envs.render())

    def close(self) -> None:
        self._view.close()

    def _envs_of(self, indices: Indices) -> list[int]:
        return [range(self.num_envs)[row] // self._agents for row in self._get_indices(indices)]

    def _ask(self, indices: Indices, function: Callable, *arguments: Any) -> list[Any]:
        envs = self._envs_of(indices)
        asked = dict.fromkeys(envs, (function, arguments))
        values = dict(zip(asked, self.envs._run("call", asked), strict=True))
        return [values[env] for env in envs]
