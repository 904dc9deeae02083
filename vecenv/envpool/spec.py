"""A task's configuration and spaces, in both of EnvPool's flavours."""

import re
from collections import namedtuple
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import DTypeLike

from vecenv.envpool.settings import PoolSettings
from vecenv.validation import require

Players = namedtuple("Players", "env_id")

_PLAYERS = -1


@dataclass
class ArraySpec:
    """One of EnvPool's arrays, for one env. A leading -1 stands for its players: here, one."""

    dtype: np.dtype
    shape: list[int]
    minimum: Any
    maximum: Any
    is_discrete: bool = False


class EnvSpec:
    """What `make_spec` returns, and a pool's `spec`. The spaces are those of one env."""

    def __init__(
        self,
        settings: PoolSettings,
        observation_space: gym.Space,
        action_space: gym.Space,
    ) -> None:
        task, config = settings.task, settings.config
        self.id = task.id
        self.config: Any = namedtuple("Config", config)(**config)
        self.reward_threshold: float | None = config.get("reward_threshold")
        self.observation_space = task.observation_space(observation_space)
        self.action_space = task.action_space(action_space)
        self.gymnasium_observation_space = self.observation_space
        self.gymnasium_action_space = self.action_space
        self._info_spec, self._from_pixels = settings.info_spec, settings.from_pixels
        vars(self).update(task.functions)
        self._is_envpools = task.info_spec is not None

    def observation_spec(self) -> Any:
        """A named tuple of `dm_env` specs: the ids, the observation or its parts, and the infos."""
        space, name = self.observation_space, "pixels" if self._from_pixels else "obs"
        named = space.spaces if isinstance(space, gym.spaces.Dict) else {name: space}
        parts = {name: _space_spec(name, part, self._is_envpools) for name, part in named.items()}
        infos = {name: _array_spec(name, *field) for name, field in self._info_spec.items()}
        env_id = _array_spec("env_id", np.int32, ())
        ids = {"env_id": env_id, "players": Players(env_id)}
        return _named_tuple("State", ids | (infos | parts if self._from_pixels else parts | infos))

    def action_spec(self) -> Any:
        """The `dm_env` spec of one env's action."""
        return _space_spec("action", self.action_space, self._is_envpools)

    @property
    def state_array_spec(self) -> dict[str, ArraySpec]:
        """Every array of a step's results, under EnvPool's flat names."""
        name = "obs:pixels" if self._from_pixels else "obs"
        parts = dict(_flattened(name, self.observation_space, self._is_envpools))
        infos = {
            f"info:{key}": _unbounded(dtype, shape or (_PLAYERS,))
            for key, (dtype, shape) in self._info_spec.items()
        }
        return {
            "info:env_id": _unbounded(np.int32),
            "info:players.env_id": _unbounded(np.int32, (_PLAYERS,)),
            "elapsed_step": _unbounded(np.int32),
            "done": _unbounded(bool),
            "reward": _unbounded(np.float32, (_PLAYERS,)),
            "discount": ArraySpec(np.dtype(np.float32), [_PLAYERS], 0.0, 1.0),
            "step_type": _unbounded(np.int32),
            "trunc": _unbounded(bool),
            **(infos | parts if self._from_pixels else parts | infos),
        }

    @property
    def action_array_spec(self) -> dict[str, ArraySpec]:
        """Every array that `send` takes."""
        specs = {
            "env_id": _unbounded(np.int32),
            "players.env_id": _unbounded(np.int32, (_PLAYERS,)),
        }
        for name, spec in _flattened("action", self.action_space, self._is_envpools):
            specs[name] = spec
            if spec.shape != [_PLAYERS]:
                spec.shape.insert(0, _PLAYERS)
        return specs

    def __repr__(self) -> str:
        return f"EnvSpec({self.id!r}, {self.config})"


def unpack_action(action: dict[str, Any], env_id: object) -> tuple[Any, Any]:
    """The actions and env ids in EnvPool's dict form of an action. A given `env_id` comes first."""
    if "action" not in action or set(action) - {"action", "env_id", "players"}:
        raise ValueError(f"A dict action has the keys 'action' and 'env_id'; found {list(action)}.")
    return action["action"], action.get("env_id") if env_id is None else env_id


def _named_tuple(name: str, fields: dict[str, Any]) -> Any:
    names = [re.sub(r"\W", "_", key) for key in fields]
    return namedtuple(name, names, rename=True)(*fields.values())


def _space_spec(name: str, space: gym.Space, is_envpools: bool) -> Any:
    specs = require("dm_env.specs", "dm-control")
    if isinstance(space, gym.spaces.Box):
        return specs.BoundedArray(space.shape, space.dtype, space.low, space.high, name)
    if isinstance(space, gym.spaces.Discrete) and space.start == 0:
        dtype = np.int32 if is_envpools or name == "action" else space.dtype
        return specs.DiscreteArray(int(space.n), dtype, name)
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_space_spec(name, part, is_envpools) for part in space)
    if isinstance(space, gym.spaces.Dict):
        parts = {key: _space_spec(key, part, is_envpools) for key, part in space.items()}
        return _named_tuple(name, parts) if is_envpools else parts
    if space.shape is None:
        raise TypeError(f"dm_env has no spec for {name}'s space, {space}. Use make_gymnasium.")
    return specs.Array(space.shape, space.dtype, name)


def _array_spec(name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> Any:
    specs = require("dm_env.specs", "dm-control")
    if dtype is bool:
        return specs.Array(shape, dtype, name)
    spec = _unbounded(dtype)
    return specs.BoundedArray(shape, dtype, spec.minimum, spec.maximum, name)


def _unbounded(dtype: Any, shape: tuple[int, ...] = ()) -> ArraySpec:
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return ArraySpec(dtype, list(shape), np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return ArraySpec(dtype, list(shape), low, high)


def _flattened(name: str, space: gym.Space, is_envpools: bool) -> Iterator[tuple[str, ArraySpec]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from _flattened(f"{name}:{key}", part, is_envpools)
    elif isinstance(space, gym.spaces.Discrete):
        dtype, low = np.dtype(np.int32 if is_envpools else space.dtype), int(space.start)
        yield name, ArraySpec(dtype, [_PLAYERS], low, low + int(space.n) - 1)
    elif isinstance(space, gym.spaces.Box):
        bounds = space.low, space.high
        if space.low.size and all((bound == bound.flat[0]).all() for bound in bounds):
            bounds = space.low.item(0), space.high.item(0)
        yield name, ArraySpec(np.dtype(space.dtype), list(space.shape), *bounds)
    elif space.shape is None:
        raise TypeError(f"{name} is no array: its space is {space}.")
    else:
        yield name, _unbounded(space.dtype, space.shape)
