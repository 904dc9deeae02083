"""Reads a batched simulator that only resembles a Gymnasium `VectorEnv`, and its infos."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vecenv.shm.info_writer import item_of
from vecenv.shm.spaces import from_tensor
from vecenv.slices.old_gym import converted, takes

_SPACES = ("observation_space", "action_space")


def as_vector_env(simulator: Any, size: int) -> Any:
    missing = [name for name in ("num_envs", "reset", "step") if not hasattr(simulator, name)]
    missing += [name for name in _SPACES if _single(simulator, name) is None]
    if missing:
        raise TypeError(
            f"The factory must return a batched env, but {simulator!r} has no {', '.join(missing)}."
        )
    if simulator.num_envs != size:
        raise TypeError(
            f"The factory must return a VectorEnv of {size} envs, this worker's share; it gave one "
            f"with num_envs={simulator.num_envs}."
        )
    usual = isinstance(simulator, VectorEnv) and hasattr(simulator, "single_observation_space")
    return simulator if usual and _device(simulator) is None else ForeignVectorEnv(simulator)


class ForeignVectorEnv:
    """Takes and gives NumPy. Infos stay as they are: one batched dict, or a list of dicts."""

    def __init__(self, simulator: Any) -> None:
        self._simulator, self._device = simulator, _device(simulator)
        self.unwrapped = getattr(simulator, "unwrapped", simulator)
        self.single_observation_space, self.single_action_space = (
            converted(_single(simulator, name)) for name in _SPACES
        )
        self.observation_space = batch_space(self.single_observation_space, simulator.num_envs)
        self.render_mode = getattr(simulator, "render_mode", None)
        # One that lets its caller reset the envs that are done leaves that to its next step.
        late = hasattr(simulator, "reset_done")
        mode = AutoresetMode.NEXT_STEP if late else AutoresetMode.SAME_STEP
        self.metadata = {"autoreset_mode": mode, **getattr(simulator, "metadata", {})}

    def reset(self, *, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        simulator = self._simulator
        arguments: dict[str, Any] = {} if options is None else {"options": options}
        if takes(getattr(simulator.reset, "__func__", simulator.reset), "seed"):
            arguments["seed"] = seed
        elif seed is not None and hasattr(simulator, "seed"):
            simulator.seed(seed)
        result = simulator.reset(**arguments)
        pair = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict | list)
        return self._observed(*(result if pair else (result, {})))

    def step(self, actions: Any) -> tuple[Any, ...]:
        observations, *scalars, info = self._simulator.step(self._tensors(actions))
        observations, info = self._observed(observations, info)
        rewards, *flags = map(from_tensor, scalars)
        if len(flags) == 1:
            if isinstance(info, list):
                timed_out = [each.get("TimeLimit.truncated", False) for each in info]
            else:
                timed_out = info.get("time_outs", False)
            done, truncated = np.asarray(flags[0], bool), np.asarray(timed_out, bool)
            flags = [done & ~truncated, done & truncated]
        return observations, rewards, *flags, info

    def _observed(self, observations: Any, info: Any) -> tuple[Any, Any]:
        observations, info = _arrays(observations), _arrays(info)
        boxed = isinstance(observations, dict) and "obs" in observations
        if boxed and not isinstance(self.single_observation_space, spaces.Dict):
            return observations.pop("obs"), {**info, **observations}  # Such as a critic's states.
        return observations, list(info) if isinstance(info, tuple) else info

    def _tensors(self, actions: Any) -> Any:
        if self._device is None:
            return actions
        if isinstance(actions, dict):
            return {key: self._tensors(part) for key, part in actions.items()}
        return sys.modules["torch"].as_tensor(actions, device=self._device)

    def render(self) -> Any:
        return _arrays(self._simulator.render())

    def close(self) -> None:
        if hasattr(self._simulator, "close"):
            self._simulator.close()


def _single(simulator: Any, name: str) -> Any:
    """Where there is no `single_*` space, the other one describes one env."""
    single = getattr(simulator, f"single_{name}", None)
    return getattr(simulator, name, None) if single is None else single


def _device(simulator: Any) -> Any:
    """The torch device on which it takes its actions, if it has one."""
    torch = sys.modules.get("torch")
    device = getattr(getattr(simulator, "unwrapped", simulator), "device", None)
    return device if torch and isinstance(device, str | torch.device) else None


def _arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _arrays(part) for key, part in value.items()}
    return from_tensor(value)


def info_keys(info: dict) -> list[Any]:
    """The keys of a batched info that are not masks."""
    masks = {f"_{key}" for key in info}
    return [key for key in info if key not in masks]


def info_row(info: Any, k: int, size: int) -> dict:
    """One env's part of a batched info. A value that is no batch goes to every env."""
    if isinstance(info, list):
        return info[k]
    row = {}
    for key in info_keys(info):
        if f"_{key}" not in info or info[f"_{key}"][k]:
            value = from_tensor(info[key])
            if isinstance(value, dict):
                value = info_row(value, k, size)
            elif isinstance(value, np.ndarray) and value.shape[:1] == (size,):
                value = item_of(value, k)
            row[key] = value
    return row
