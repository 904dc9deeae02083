"""Classic control, and any other id that Gymnasium knows."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.task import Task, gym_env_fn

IDS = {
    "CartPole-v0": "CartPole-v0",
    "CartPole-v1": "CartPole-v1",
    "Pendulum-v0": "Pendulum-v1",
    "Pendulum-v1": "Pendulum-v1",
    "MountainCar-v0": "MountainCar-v0",
    "MountainCarContinuous-v0": "MountainCarContinuous-v0",
    "Acrobot-v1": "Acrobot-v1",
    # In Gymnasium these three name JAX envs; in EnvPool they are aliases.
    "phys2d/CartPole-v0": "CartPole-v0",
    "phys2d/CartPole-v1": "CartPole-v1",
    "phys2d/Pendulum-v0": "Pendulum-v1",
}


class ClassicTask(Task):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        super().__init__(task_id, _limits(gym.spec(IDS[task_id])), options)
        self.info_spec = {"state": (np.float32, (2,))} if task_id == "Acrobot-v1" else {}

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        limit = self.options["max_episode_steps"]
        return gym_env_fn(IDS[self.id], max_episode_steps=limit, **render)

    def infos(
        self, info: dict[str, Any], observations: Any, rewards: np.ndarray, first: np.ndarray
    ) -> dict[str, Any]:
        if not self.info_spec:
            return {}
        # Acrobot observes the cosine and sine of each joint's angle.
        return {"state": np.arctan2(observations[:, 1:4:2], observations[:, 0:4:2])}


class GymnasiumTask(Task):
    """An id that EnvPool lacks. Its options go to `gym.make`, and its infos keep their masks."""

    def __init__(self, task_id: str, options: dict[str, Any], known_ids: Iterable[str]) -> None:
        # "module:Id" is looked up by the workers, which import the module.
        spec = gym.registry.get(task_id)
        if spec is None and ":" not in task_id:
            close = difflib.get_close_matches(task_id, [*known_ids, *gym.registry], n=1, cutoff=0.8)
            raise ValueError(
                f"{task_id!r} is neither in list_all_envs() nor registered with Gymnasium. "
                + (f"Did you mean {close[0]!r}? " if close else "")
                + "If a package registers it, import that first or write 'package:Id'."
            )
        defaults = _limits(spec) if spec else {"max_episode_steps": None}
        super().__init__(task_id, defaults | options, {})

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        options = {k: v for k, v in self.options.items() if k != "reward_threshold"}
        return gym_env_fn(self.id, **options, **render)


def _limits(spec: gym.envs.registration.EnvSpec) -> dict[str, Any]:
    return {"max_episode_steps": spec.max_episode_steps, "reward_threshold": spec.reward_threshold}
