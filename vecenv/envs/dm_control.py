"""The DeepMind Control Suite as Gymnasium envs."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envs._checks import check_positive, check_render_mode
from vecenv.validation import require

Observation = dict[str, np.ndarray]


class DMControlEnv(gym.Env, gym.utils.EzPickle):
    """A task of `dm_control.suite`, such as `DMControlEnv("cheetah", "run")`.

    Observations are dicts of float64 arrays, in the suite's order. After `reset(seed=s)`, episodes
    equal those of `suite.load(domain, task, task_kwargs={"random": s})`.

    Args:
        frame_skip: Physics steps a step; None is the task's own number.
        max_episode_steps: Steps after which an episode is truncated.
        width, height, camera_id: What `render` shows; camera -1 is the free camera.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def __init__(
        self,
        domain: str,
        task: str,
        *,
        frame_skip: int | None = None,
        max_episode_steps: int = 1000,
        render_mode: str | None = None,
        width: int = 320,
        height: int = 240,
        camera_id: int = -1,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k != "self"}
        gym.utils.EzPickle.__init__(self, **arguments)
        check_positive(max_episode_steps=max_episode_steps, width=width, height=height)
        check_render_mode(render_mode)
        self.render_mode, self._view = render_mode, (height, width, camera_id)
        self._names, self._limit = (domain, task), max_episode_steps
        self._elapsed: int | None = None

        env = self._load(None)
        if frame_skip is None:
            frame_skip = round(env.control_timestep() / self.physics.timestep())
        check_positive(frame_skip=frame_skip)
        self._frame_skip = frame_skip
        fps = 1 / (frame_skip * self.physics.timestep())
        self.metadata = {**self.metadata, "render_fps": round(fps)}

        actions = env.action_spec()
        low, high = (np.broadcast_to(x, actions.shape) for x in (actions.minimum, actions.maximum))
        self.action_space = gym.spaces.Box(low, high, dtype=np.float64)
        self.observation_space = gym.spaces.Dict(
            [
                (key, gym.spaces.Box(-np.inf, np.inf, spec.shape, np.float64))
                for key, spec in env.observation_spec().items()
            ]
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        if options:
            raise ValueError(f"DMControlEnv has no reset options, but got {sorted(options)}.")
        super().reset(seed=seed)
        if seed is not None and self._names[0] == "lqr":  # its model is itself drawn at random
            self.physics.free()
            self._load(seed % 2**32)
        elif seed is not None:
            self.task.random.seed(seed % 2**32)
        with self.physics.reset_context():
            physics = self.physics if self.render_mode else _WithoutGraphics(self.physics)
            self.task.initialize_episode(physics)
        self._elapsed = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self._elapsed is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        if np.shape(action) != self.action_space.shape:
            raise ValueError(
                f"Expected an action of shape {self.action_space.shape}, not {np.shape(action)}."
            )
        task, physics = self.task, self.physics
        task.before_step(action, physics)
        physics.step(self._frame_skip)
        task.after_step(physics)
        self._elapsed += 1
        reward = float(task.get_reward(physics))
        terminated = task.get_termination(physics) is not None
        return self._observe(), reward, terminated, self._elapsed >= self._limit, {}

    def render(self) -> Any:
        return self.physics.render(*self._view) if self.render_mode else None

    def close(self) -> None:
        self.physics.free()

    def _observe(self) -> Observation:
        parts = self.task.get_observation(self.physics)
        return {key: np.array(value, np.float64) for key, value in parts.items()}

    def _load(self, seed: int | None) -> Any:
        with warnings.catch_warnings():
            # Without a display, the import warns as it tries GLFW and goes on to EGL.
            warnings.filterwarnings("ignore", module="glfw")
            suite = require("dm_control.suite", "dm-control")
        env = suite.load(*self._names, task_kwargs={"random": seed})
        self.physics, self.task = env.physics, env.task
        return env


class _WithoutGraphics:
    """A `Physics` with no OpenGL contexts: quadruped escape would create one to upload terrain."""

    contexts = None

    def __init__(self, physics: Any) -> None:
        self._physics = physics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._physics, name)
