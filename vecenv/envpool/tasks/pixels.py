"""`from_pixels=True`: a MuJoCo task, observed through its camera."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.task import Task


class PixelTask(Task):
    """Another `task`, with images for observations. That task must stack no frames itself."""

    def __init__(self, task: Task, frame_stack: int, view: dict[str, int]) -> None:
        if "render_width" not in task.view_options:
            raise ValueError(f"from_pixels=True is for MuJoCo tasks, and {task.id} is not one.")
        super().__init__(task.id, task.options | {"frame_stack": frame_stack} | view, {})
        self._task, self.info_spec, self.view_options = task, task.info_spec, task.view_options

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        shape = self.options["render_height"], self.options["render_width"]
        env_fn = self._task.env_fn(index, **render)
        return functools.partial(_observe_pixels, env_fn, self.options["frame_stack"], shape)

    def action_space(self, space: gym.Space) -> gym.Space:
        return self._task.action_space(space)

    def infos(
        self, info: dict[str, Any], observations: Any, rewards: np.ndarray, first: np.ndarray
    ) -> dict[str, Any]:
        return self._task.infos(info, observations, rewards, first)

    def keeps_value(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        return self._task.keeps_value(terminated, truncated)


class Pixels(gym.ObservationWrapper):
    """The red, green and blue planes of the last `frame_stack` frames, the oldest first."""

    def __init__(self, env: gym.Env, frame_stack: int, shape: tuple[int, int]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (3 * frame_stack, *shape), np.uint8)
        self._frame_stack = frame_stack
        self._planes: np.ndarray | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._planes = None
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> np.ndarray:
        frame = np.asarray(self.env.render()).transpose(2, 0, 1)
        parts = [frame] * self._frame_stack if self._planes is None else [self._planes[3:], frame]
        self._planes = np.concatenate(parts)
        return self._planes


def _observe_pixels(
    env_fn: Callable[[], gym.Env], frame_stack: int, shape: tuple[int, int]
) -> gym.Env:
    return Pixels(env_fn(), frame_stack, shape)
