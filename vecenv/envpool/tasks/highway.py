"""Highway, from the `highway-env` package.

What differs from EnvPool:

- Each episode's traffic is drawn anew. EnvPool starts from one scene, whatever the seed, in all but
  the highway, merge and parking tasks.
- EnvPool ignores `max_episode_steps`, and goes by `duration`. vecenv also applies it where it is
  given, and to the three tasks that have no duration. So lane keeping ends, and EnvPool's does not.
"""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.packaged import Conversion, PackagedTask
from vecenv.envpool.tasks.task import InfoSpec, camel_case

# `max_episode_steps`, by the package's id. EnvPool has that id, and the same in camel case.
_STEPS = {
    "exit-v0": 18,
    "highway-v0": 40,
    "highway-fast-v0": 30,
    "intersection-v0": 13,
    "intersection-v1": 13,
    "lane-keeping-v0": 200,
    "merge-v0": 200,
    "parking-v0": 500,
    "parking-ActionRepeat-v0": 20,
    "parking-parked-v0": 500,
    "racetrack-v0": 1500,
    "racetrack-large-v0": 1500,
    "racetrack-oval-v0": 1500,
    "roundabout-v0": 11,
    "two-way-v0": 15,
    "u-turn-v0": 10,
}
_NO_DURATION = ("lane-keeping-v0", "merge-v0", "two-way-v0")
# The package's own classes for these take no arguments.
_PARKING = {
    "parking-ActionRepeat-v0": {"policy_frequency": 1, "duration": 20},
    "parking-parked-v0": {"vehicles_count": 10},
}
_SAME_NAMES = "simulation_frequency policy_frequency screen_width screen_height"
_SAME_ON_STRAIGHT_ROADS = """
    lanes_count vehicles_count initial_lane_id ego_spacing vehicles_density collision_reward
    right_lane_reward high_speed_reward lane_change_reward normalize_reward offroad_terminal scaling
"""


def _both_ids(env_id: str) -> tuple[str, str]:
    name, version = env_id.rsplit("-", 1)
    return env_id, f"{camel_case(name.replace('-', '_'))}-{version}"


IDS = {task_id: env_id for env_id in _STEPS for task_id in _both_ids(env_id)}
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
        defaults = {"max_episode_steps": _STEPS[name]}
        super().__init__(task_id, f"highway_env:{env_id}", defaults, options)
        self._has_limit = "max_episode_steps" in options or name in _NO_DURATION
        infos: InfoSpec = {"speed": (np.float32, ()), "crashed": (bool, ())}
        if name.startswith("parking"):
            infos["is_success"] = (bool, ())
        self.info_spec = {} if name == "lane-keeping-v0" else infos
        self.conversion = functools.partial(_Road, info_spec=self.info_spec)

    def _arguments(self) -> dict[str, Any]:
        """Only options known to count go into `config`, where the env would ignore any other."""
        rest = dict(self._given)
        config: dict[str, Any] = {**_PARKING.get(self._name, {}), **rest.pop("config", {})}
        names = _SAME_NAMES.split()
        if self._name not in _NO_DURATION:
            names.append("duration")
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
        if not self._has_limit:
            rest["max_episode_steps"] = None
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
