"""Sorts `make`'s keywords into the pool's, the task's and the engine's, and checks them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.engine.options import ENGINE_KEYWORDS
from vecenv.envpool.tasks import Task, find_task
from vecenv.envpool.tasks.pixels import PixelTask
from vecenv.system.cpus import allowed_cpus, read_topology
from vecenv.validation import MOST_ENVS, MOST_IN_A_SIZE, flag, whole_number

_ENGINE_OPTIONS = ENGINE_KEYWORDS | {"ordered"}
_VIEW_DEFAULTS = {"render_width": 0, "render_height": 0, "render_camera_id": -1}
_PIXEL_DEFAULTS = _VIEW_DEFAULTS | {"render_width": 84, "render_height": 84}
_INT32 = (-(2**31), 2**31 - 1)


class PoolSettings:
    """Everything that `make` was asked for. `config` is what EnvPool shows under that name."""

    def __init__(self, task_id: str, keywords: dict[str, Any]) -> None:
        rest = dict(keywords)
        self.num_envs = num_envs = whole_number("num_envs", rest.pop("num_envs", 1), 1, MOST_ENVS)
        self.batch_size = (
            whole_number("batch_size", rest.pop("batch_size", 0), 0, num_envs) or num_envs
        )
        num_threads = whole_number("num_threads", rest.pop("num_threads", 0), 0)
        offset = whole_number("thread_affinity_offset", rest.pop("thread_affinity_offset", -1), -1)
        seed, env_seed = _seeds(rest.pop("seed", 42), rest.pop("env_seed", []), num_envs)
        # Gymnasium's seeds have no sign.
        self.seeds = [each % 2**32 for each in env_seed or range(seed, seed + num_envs)]
        if (players := rest.pop("max_num_players", 1)) != 1:
            raise ValueError(f"vecenv does not support max_num_players={players!r}, only 1.")
        self.legacy_api = flag("legacy_api", rest.pop("legacy_api", False))
        self.reset_returns_info = flag(
            "gym_reset_return_info", rest.pop("gym_reset_return_info", not self.legacy_api)
        )
        if not (self.reset_returns_info or self.legacy_api):
            raise ValueError("gym_reset_return_info=False needs EnvPool 0.8's legacy_api=True.")

        self.engine_options = {name: rest.pop(name) for name in _ENGINE_OPTIONS if name in rest}
        if num_threads:
            self._set_engine_option("num_workers", min(num_threads, num_envs), "num_threads")
        if offset >= 0:
            cpus = allowed_cpus()
            workers = self.engine_options.get("num_workers") or read_topology().usable_cores
            cpus = [cpus[(offset + k) % len(cpus)] for k in range(min(workers, num_envs))]
            self._set_engine_option("affinity", sorted(set(cpus)), "thread_affinity_offset")

        self.render_mode = rest.pop("render_mode", None)
        self.render_env_id = whole_number(
            "render_env_id", rest.pop("render_env_id", 0), 0, num_envs - 1
        )
        self.from_pixels = flag("from_pixels", rest.pop("from_pixels", False))
        defaults = _PIXEL_DEFAULTS if self.from_pixels else _VIEW_DEFAULTS
        view = {name: rest.pop(name, default) for name, default in defaults.items()}
        if self.from_pixels:
            frame_stack = whole_number("frame_stack", rest.pop("frame_stack", 1), 1, MOST_IN_A_SIZE)
            for name in ("render_width", "render_height"):
                whole_number(name, view[name], 1, MOST_IN_A_SIZE)
            self.task: Task = PixelTask(find_task(task_id, rest), frame_stack, view)
        else:
            self.task = find_task(task_id, rest)
        self.may_restart = self.engine_options.get("on_failure") == "restart"
        self.info_spec = dict(self.task.info_spec or {})
        if self.may_restart:
            self.info_spec["restarted"] = (bool, ())
        self._render = self._render_arguments(view)
        if self.task.info_spec is not None:
            whole_number("max_episode_steps", rest.get("max_episode_steps", 1), 1)
            for name in ("frame_skip", "frame_stack"):
                whole_number(name, rest.get(name, 1), 1, MOST_IN_A_SIZE)

        self.config = {
            "num_envs": num_envs,
            "batch_size": self.batch_size,
            "num_threads": num_threads,
            "max_num_players": 1,
            "thread_affinity_offset": offset,
            "seed": seed,
            "env_seed": env_seed,
            "gym_reset_return_info": self.reset_returns_info,
            **self.task.options,
        }

    def env_fn(self, index: int) -> Callable[[], gym.Env]:
        """The factory of env `index`."""
        return self.task.env_fn(index, **self._render)

    def _set_engine_option(self, name: str, value: object, envpool_name: str) -> None:
        if name in self.engine_options:
            raise ValueError(f"{envpool_name} and {name} set the same thing; pass only one.")
        self.engine_options[name] = value

    def _render_arguments(self, view: dict[str, Any]) -> dict[str, Any]:
        if self.render_mode not in (None, "rgb_array"):
            raise ValueError(
                f"vecenv does not support render_mode={self.render_mode!r}, only 'rgb_array'."
            )
        renders = self.render_mode or self.from_pixels
        arguments: dict[str, Any] = {"render_mode": "rgb_array"} if renders else {}
        for name, value in view.items():
            if value == _VIEW_DEFAULTS[name]:
                continue
            if name not in self.task.view_options:
                raise ValueError(f"vecenv's {self.task.id} does not support the option {name!r}.")
            if not renders:
                raise ValueError(f"{name} needs render_mode='rgb_array'.")
            arguments[self.task.view_options[name]] = whole_number(name, value, 0, MOST_IN_A_SIZE)
        return arguments


def _seeds(seed: Any, env_seed: Any, num_envs: int) -> tuple[int, list[int]]:
    name = "env_seed"
    if np.ndim(seed):
        if np.size(env_seed):
            raise ValueError("Pass a list of seeds as seed or as env_seed, not as both.")
        name, seed, env_seed = "seed", 0, seed
    if (name == "seed" or np.size(env_seed)) and np.shape(env_seed) != (num_envs,):
        raise ValueError(f"{name} must hold one seed for each of {num_envs} envs: {env_seed!r}.")
    return whole_number("seed", seed, *_INT32), [
        whole_number(name, each, *_INT32) for each in env_seed
    ]
