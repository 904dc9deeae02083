"""Highway, from the `highway-env` package.

What differs from EnvPool:

- Each episode's traffic is drawn anew. EnvPool starts from one scene, whatever the seed, in all but
  the highway, merge and parking tasks.
- `max_episode_steps` counts, and is by default `duration` times `policy_frequency`. EnvPool goes by
  those two alone, and its lane keeping does not end.
"""

import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.packaged import Conversion, PackagedTask
from vecenv.envpool.tasks.task import InfoSpec, camel_case

# `duration` and `policy_frequency`, by the package's id. EnvPool also has each in camel case.
_TIMES = {
    "exit-v0": (18, 1),
    "highway-v0": (40, 1),
    "highway-fast-v0": (30, 1),
    "intersection-v0": (13, 1),
    "intersection-v1": (13, 1),
    "lane-keeping-v0": (20, 10),
    "merge-v0": (200, 1),
    "parking-v0": (100, 5),
    "parking-ActionRepeat-v0": (20, 1),
    "parking-parked-v0": (100, 5),
    "racetrack-v0": (300, 5),
    "racetrack-large-v0": (300, 5),
    "racetrack-oval-v0": (300, 5),
    "roundabout-v0": (11, 1),
    "two-way-v0": (15, 1),
    "u-turn-v0": (10, 1),
}
# The package's own classes for these take no arguments.
_PARKING = {
    "parking-ActionRepeat-v0": {"policy_frequency": 1, "duration": 20},
    "parking-parked-v0": {"vehicles_count": 10},
}
_SAME_NAMES = "duration simulation_frequency policy_frequency screen_width screen_height"
_SAME_ON_STRAIGHT_ROADS = """
    lanes_count vehicles_count initial_lane_id ego_spacing vehicles_density collision_reward
    right_lane_reward high_speed_reward lane_change_reward normalize_reward offroad_terminal scaling
"""


def _both_ids(env_id: str) -> tuple[str, str]:
    name, version = env_id.rsplit("-", 1)
    return env_id, f"{camel_case(name.replace('-', '_'))}-{version}"


IDS = {task_id: env_id for env_id in _TIMES for task_id in _both_ids(env_id)}
REFUSED = {
    task_id: f"it has two players per env. 'highway_env:{env_id}' gives them as tuples."
    for env_id in ("intersection-multi-agent-v0", "intersection-multi-agent-v1")
    for task_id in _both_ids(env_id)
}


class HighwayTask(PackagedTask):
    needs = ("highway_env", "highway")

    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        self._name = name = IDS[task_id]
        env_id = "parking-v0" if name in _PARKING else name
        times = dict(zip(("duration", "policy_frequency"), _TIMES[name], strict=True))
        chosen = times | options.get("config", {}) | options
        # Some envs have no duration, and others overshoot it by a step as they add up fractions.
        steps = math.ceil(chosen["duration"] * chosen["policy_frequency"])
        defaults = {"max_episode_steps": steps, **times}
        super().__init__(task_id, f"highway_env:{env_id}", defaults, options)
        infos: InfoSpec = {"speed": (np.float32, ()), "crashed": (bool, ())}
        if name.startswith("parking"):
            infos["is_success"] = (bool, ())
        self.info_spec = {} if name == "lane-keeping-v0" else infos
        self.conversion = functools.partial(_Road, info_spec=self.info_spec)

    def _arguments(self) -> dict[str, Any]:
        """The keywords for `gym.make`. Only known options go into `config`: it ignores typos."""
        rest = dict(self._given)
        config: dict[str, Any] = {**_PARKING.get(self._name, {}), **rest.pop("config", {})}
        names = _SAME_NAMES.split()
        if self._name.startswith("highway"):
            names += _SAME_ON_STRAIGHT_ROADS.split()
            if rest.keys() & {"reward_speed_low", "reward_speed_high"}:
                low, high = rest.pop("reward_speed_low", 20), rest.pop("reward_speed_high", 30)
                config["reward_speed_range"] = [low, high]
            if (count := rest.pop("observation_vehicles_count", None)) is not None:
                config["observation"] = {"type": "Kinematics", "vehicles_count": count}
        config |= {name: rest.pop(name) for name in names if name in rest}
        if config.get("initial_lane_id") == -1:
            config["initial_lane_id"] = None
        return {"config": config, **rest}


class _Road(Conversion):
    def __init__(self, env: gym.Env, info_spec: InfoSpec) -> None:
        super().__init__(env)
        self._dtypes = {key: dtype for key, (dtype, _) in info_spec.items()}
        if "is_success" in info_spec:
            self._order_keys("observation", "achieved_goal", "desired_goal")
        elif not info_spec:
            self._order_keys("state", "derivative", "reference_state")

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {key: dtype(info[key]) for key, dtype in self._dtypes.items()}
