"""The DeepMind Control Suite: `CheetahRun-v1` and the rest.

As in EnvPool, all tasks of a domain have the same observation keys, and those that the suite's task
lacks are zero, except for the quadruped's `origin`.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.task import MUJOCO_VIEW, Task, camel_case, stacked
from vecenv.envs.dm_control import DMControlEnv

# Each domain's physics steps a step, and its tasks.
_DOMAINS = {
    "acrobot": (1, "swingup swingup_sparse"),
    "ball_in_cup": (10, "catch"),
    "cartpole": (1, "balance balance_sparse swingup swingup_sparse three_poles two_poles"),
    "cheetah": (1, "run"),
    "dog": (3, "fetch run stand trot walk"),
    "finger": (2, "spin turn_easy turn_hard"),
    "fish": (10, "swim upright"),
    "hopper": (4, "hop stand"),
    "humanoid": (5, "run run_pure_state stand walk"),
    "humanoid_CMU": (10, "run stand walk"),
    "lqr": (1, "lqr_2_1 lqr_6_2"),
    "manipulator": (10, "bring_ball bring_peg insert_ball insert_peg"),
    "pendulum": (1, "swingup"),
    "point_mass": (1, "easy hard"),
    "quadruped": (4, "escape fetch run walk"),
    "reacher": (1, "easy hard"),
    "stacker": (10, "stack_2 stack_4"),
    "swimmer": (15, "swimmer6 swimmer15"),
    "walker": (10, "run stand walk"),
}
IDS = {
    f"{camel_case(domain)}{camel_case(task)}-v1": (domain, task)
    for domain, (_, tasks) in _DOMAINS.items()
    for task in tasks.split()
}

# Where a domain's tasks differ in their keys, these are its last keys, in order, with their shapes.
_LAST_KEYS: dict[str, dict[str, tuple[int, ...]]] = {
    "dog": {"ball_state": (6,), "target_position": (3,)},
    "finger": {"target_position": (2,), "dist_to_target": ()},
    "fish": {"target": (3,)},
    "humanoid": {
        "joint_angles": (21,),
        "head_height": (),
        "extremities": (12,),
        "torso_vertical": (3,),
        "com_velocity": (3,),
        "position": (28,),
        "velocity": (27,),
    },
    "quadruped": {
        "origin": (3,),
        "rangefinder": (20,),
        "ball_state": (9,),
        "target_position": (3,),
    },
}


class DMControlTask(Task):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        self._domain, task = IDS[task_id]
        defaults = {
            "max_episode_steps": 1000,
            "frame_skip": _DOMAINS[self._domain][0],
            "frame_stack": 1,
            "task_name": task,
        }
        super().__init__(task_id, defaults, options)
        self.info_spec = {}
        self.view_options = MUJOCO_VIEW
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.adds_origin = self._domain == "quadruped" and self.options["task_name"] != "escape"

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        options = dict(self.options)
        task, frame_stack = options.pop("task_name"), options.pop("frame_stack")
        bare = functools.partial(DMControlEnv, self._domain, task, **options, **render)
        env_fn = stacked(bare, frame_stack)
        return functools.partial(_with_origin, env_fn, frame_stack) if self.adds_origin else env_fn

    def observation_space(self, space: gym.Space) -> gym.Space:
        assert isinstance(space, gym.spaces.Dict)
        last = _LAST_KEYS.get(self._domain, {})
        stack = () if self.options["frame_stack"] == 1 else (self.options["frame_stack"],)
        self._shapes = {key: part.shape or () for key, part in space.items() if key not in last}
        self._shapes |= {key: (*stack, *shape) for key, shape in last.items()}
        return gym.spaces.Dict(
            [
                (key, gym.spaces.Box(-np.inf, np.inf, shape, np.float64))
                for key, shape in self._shapes.items()
            ]
        )

    def observations(self, observations: Any) -> Any:
        size = len(next(iter(observations.values())))
        return {
            key: observations[key] if key in observations else np.zeros((size, *shape))
            for key, shape in self._shapes.items()
        }

    def keeps_value(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        return ~terminated


class _Origin(gym.ObservationWrapper):
    """Adds where the origin lies for a quadruped, which the suite observes only in one task.

    It stacks its own frames, since checkpoints of version 1 hold a frame stack without them.
    """

    def __init__(self, env: gym.Env, frames: int) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, gym.spaces.Dict)
        self.origins = np.zeros((frames, 3))
        self._shape = (3,) if frames == 1 else (frames, 3)
        origin = "origin", gym.spaces.Box(-np.inf, np.inf, self._shape, np.float64)
        self.observation_space = gym.spaces.Dict([*env.observation_space.items(), origin])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.origins = np.full(self.origins.shape, self.get_wrapper_attr("physics").origin())
        return self.observation(observation), info

    def observation(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.origins = np.vstack([self.origins[1:], self.get_wrapper_attr("physics").origin()])
        return {**observation, "origin": self.origins.reshape(self._shape)}


def _with_origin(env_fn: Callable[[], gym.Env], frames: int) -> gym.Env:
    return _Origin(env_fn(), frames)
