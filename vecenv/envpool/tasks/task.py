"""What EnvPool's API must know about a task."""

import copy
import difflib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

InfoSpec = dict[str, tuple[type, tuple[int, ...]]]
"""By info key, the dtype and shape of one env's value."""
MUJOCO_VIEW = {f"render_{name}": name for name in ("width", "height", "camera_id")}
"""The `Task.view_options` of an env that has all of MuJoCo's."""


class Task:
    """A task with its options: how to build its envs, and how their results become EnvPool's.

    Workers run the plain env. The conversions run in the parent, on whole batches.
    """

    info_spec: InfoSpec | None = None
    """The dtype and shape of each of EnvPool's info keys, or None to keep the env's own."""
    counts_steps = False
    """Whether the env gives `elapsed_step` itself, because it runs on after a lost life."""
    reset_options: dict[str, Any] | None = None
    """What an explicit reset passes to the env, and an automatic one doesn't."""
    view_options: Mapping[str, str] = {}
    """The env's names for those of EnvPool's `render_*` options that it has."""
    functions: Mapping[str, Callable] = {}
    """By name, the functions that EnvPool adds to this family's pools and specs."""

    def __init__(self, task_id: str, defaults: dict[str, Any], options: dict[str, Any]) -> None:
        for name in options:
            if name not in defaults:
                close = difflib.get_close_matches(name, defaults, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(defaults)}."
                raise TypeError(f"vecenv's {task_id} does not support the option {name!r}. {hint}")
        self.id = task_id
        self.options = defaults | options

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        """The factory of env `index`."""
        raise NotImplementedError

    def observation_space(self, space: gym.Space) -> gym.Space:
        """EnvPool's observation space, given that of the env."""
        return space

    def action_space(self, space: gym.Space) -> gym.Space:
        """EnvPool's action space, given that of the env."""
        return space

    def observations(self, observations: Any) -> Any:
        """EnvPool's batch of observations, given that of the envs."""
        return observations

    def infos(
        self, info: dict[str, Any], observations: Any, rewards: np.ndarray, first: np.ndarray
    ) -> dict[str, Any]:
        """EnvPool's info, from Gymnasium's batched one; `first` marks the rows just reset."""
        if self.info_spec is None:
            return info
        return {
            key: info[key].astype(dtype, copy=False)
            if key in info
            else np.zeros((len(first), *shape), dtype)
            for key, (dtype, shape) in self.info_spec.items()
        }

    def keeps_value(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        """Marks the rows whose discount is 1 in the dm_env flavour."""
        return ~(terminated | truncated)

    def _require(self, name: str, only: Any) -> None:
        if self.options[name] != only:
            raise ValueError(
                f"vecenv's {self.id} does not support {name}={self.options[name]!r}, only {only!r}."
            )


def gym_env_fn(env_id: str | EnvSpec, **kwargs: Any) -> Callable[[], gym.Env]:
    """A factory that calls `gym.make`, with no env checker and no warning of old versions."""
    return functools.partial(_make, env_id, **{"disable_env_checker": True, **kwargs})


def _make(env_id: str | EnvSpec, **kwargs: Any) -> gym.Env:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date", DeprecationWarning)
        # Box2D's import crashes where this warning is an error.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        return gym.make(env_id, **kwargs)


def stacked(env_fn: Callable[[], gym.Env], frame_stack: int) -> Callable[[], gym.Env]:
    """Give observations a leading axis of the last `frame_stack` steps, unless that is 1."""
    return env_fn if frame_stack == 1 else functools.partial(_stack, env_fn, frame_stack)


def _stack(env_fn: Callable[[], gym.Env], frame_stack: int) -> gym.Env:
    env = gym.wrappers.FrameStackObservation(env_fn(), frame_stack)
    env.observation_space = _in_order_of(env.env.observation_space, env.observation_space)
    return env


def _in_order_of(plain: gym.Space, stack: Any) -> gym.Space:
    """The stacked space with its keys in the plain one's order, since stacking sorts them."""
    if not isinstance(plain, gym.spaces.Dict):
        return stack
    return gym.spaces.Dict([(key, _in_order_of(part, stack[key])) for key, part in plain.items()])


def keyword_defaults(env_class: type, *hidden: str) -> dict[str, Any]:
    """The keyword arguments of one of our envs, as a task's options."""
    defaults = copy.deepcopy(env_class.__init__.__kwdefaults__)  # type: ignore[misc]
    return {k: v for k, v in defaults.items() if k not in ("render_mode", "_copy", *hidden)}


def camel_case(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in name.split("_"))
