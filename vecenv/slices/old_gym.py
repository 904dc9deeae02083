"""Runs envs written for the `gym` package: with its spaces, or with its API from before 0.26."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import spaces

_SPACES: dict[str, Callable[[Any], spaces.Space]] = {
    "Box": lambda old: spaces.Box(old.low, old.high, old.shape, old.dtype),
    "Discrete": lambda old: spaces.Discrete(old.n, start=getattr(old, "start", 0)),
    "MultiDiscrete": lambda old: spaces.MultiDiscrete(old.nvec, old.dtype),
    "MultiBinary": lambda old: spaces.MultiBinary(old.n),
    "Text": lambda old: spaces.Text(
        old.max_length, min_length=old.min_length, charset=old.characters
    ),
    "Tuple": lambda old: spaces.Tuple([converted(part) for part in old.spaces]),
    "Dict": lambda old: spaces.Dict([(key, converted(part)) for key, part in old.spaces.items()]),
}


def adapted(env: Any) -> Any:
    """The env itself, if it is a Gymnasium env through and through."""
    modern = (
        isinstance(env, gymnasium.Env)
        and isinstance(env.observation_space, spaces.Space)
        and isinstance(env.action_space, spaces.Space)
        and takes(type(env).reset, "seed")
    )
    return env if modern else OldGymEnv(env)


class OldGymEnv:
    """Any other attribute is read from the env, and set on it."""

    def __init__(self, env: Any) -> None:
        core = getattr(env, "unwrapped", env)
        modes = getattr(env, "metadata", {}).get("render.modes", ())
        vars(self).update(
            _env=env,
            _core=core,
            observation_space=converted(env.observation_space),
            action_space=converted(env.action_space),
            render_mode=getattr(env, "render_mode", "rgb_array" if "rgb_array" in modes else None),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        arguments = {} if options is None else {"options": options}
        # A wrapper of that time passes any keyword on, so the env beneath it decides.
        if all(takes(type(layer).reset, "seed") for layer in (self._env, self._core)):
            arguments["seed"] = seed  # type: ignore[assignment]
        elif seed is not None:
            self._env.seed(seed)
        result = self._env.reset(**arguments)
        pair = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)
        if pair and isinstance(self.observation_space, spaces.Tuple):
            pair = not self.observation_space.contains(result)
        return result if pair else (result, {})

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if len(result) != 4:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if self.render_mode and not hasattr(self._env, "render_mode"):
            return self._env.render(mode=self.render_mode)
        return self._env.render()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        layer = self._env
        while name not in vars(layer) and "env" in vars(layer):
            layer = layer.env
        setattr(layer if hasattr(layer, name) else self._env, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in ("_env", "_core") or name.startswith("__"):
            raise AttributeError(name)
        return self._core if name == "unwrapped" else getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)


def converted(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Space):
        return space
    for cls in type(space).__mro__:
        if cls.__module__.startswith("gym.spaces") and cls.__name__ in _SPACES:
            return _SPACES[cls.__name__](space)
    raise TypeError(
        f"A space must be Gymnasium's, or one of gym's {list(_SPACES)}; found {space!r}."
    )


@functools.lru_cache(64)
def takes(function: Callable, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)
