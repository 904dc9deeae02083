"""Gym MuJoCo: Gymnasium's own envs, under EnvPool's ids, option names and info keys.

What differs from EnvPool:

- v2 and v3 ids run Gymnasium's v4, and `Ant-v3` adds contact forces. `Pusher-v2` and `Pusher-v4`
  run v5, because v4 needs a MuJoCo older than 3.
- Before v5, an option that Gymnasium's v4 lacks, such as `frame_skip`, must keep its default.
- Options that Gymnasium has in no version are absent: the switches between v4 and v5 behaviour,
  clipping bounds, the arms' reset ranges, the pendulums' `healthy_z_*`, and a few reward weights.
- The position infos of `Humanoid-v5` are the torso's, and EnvPool's are the centre of mass's.
- `xml_file` is a path, or the name of one of Gymnasium's models.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.mujoco_robots import ROBOTS
from vecenv.envpool.tasks.task import Task, gym_env_fn, stacked
from vecenv.validation import require

IDS = {
    f"{name}-v{version}": (name, version)
    for name, robot in ROBOTS.items()
    for version in (robot.oldest, 4, 5)
}

# What Gymnasium's v5 calls the info keys that EnvPool keeps from v4.
_V5_KEYS = {
    "reward_run": "reward_forward",
    "reward_fwd": "reward_forward",
    "reward_linvel": "reward_forward",
    "reward_quadctrl": "reward_ctrl",
    "reward_alive": "reward_survive",
    "reward_impact": "reward_contact",
}


class MujocoTask(Task):
    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        self._name, version = IDS[task_id]
        self._robot = robot = ROBOTS[self._name]
        # Gymnasium has dropped v2 and v3, and its Pusher-v4 needs a MuJoCo older than 3.
        self._version = 5 if version == 5 or self._name == "Pusher" else 4
        self._defaults = {"frame_skip": robot.frame_skip, "xml_file": robot.xml_file}
        self._defaults |= robot.options | robot.v5_options
        if self._version == 5 and robot.xml_file in ("pusher.xml", "walker2d.xml"):
            self._defaults["xml_file"] = robot.xml_file.replace(".", "_v5.")

        defaults = {
            "max_episode_steps": gym.spec(f"{self._name}-v5").max_episode_steps,
            "reward_threshold": robot.reward_threshold,
            "frame_stack": 1,
            "post_constraint": True,
        }
        if self._name == "Ant":
            defaults["use_contact_force"] = version != 4
        super().__init__(task_id, defaults | self._defaults, options)
        self._require("post_constraint", True)
        if self._version == 4:
            for name in self._defaults:
                if name not in robot.options and (self._name, name) != ("Ant", "xml_file"):
                    self._require(name, self._defaults[name])
        elif self._name == "Ant":
            self._require("use_contact_force", True)

        self.info_spec = dict.fromkeys(robot.info_keys.split(), (np.float64, ()))
        self.view_options = {f"render_{name}": name for name in ("width", "height", "camera_id")}
        self._ant_with_contacts = self._version == 4 and self.options.get("use_contact_force")

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        if importlib.util.find_spec("mujoco") is None:
            require("mujoco", "mujoco")
        env_fn = gym_env_fn(f"{self._name}-v{self._version}", **self._arguments(), **render)
        return stacked(env_fn, self.options["frame_stack"])

    def _arguments(self) -> dict[str, Any]:
        """The options that differ from their defaults, as arguments of `gym.make`."""
        options = self.options
        arguments = {"max_episode_steps": options["max_episode_steps"]}
        if self._ant_with_contacts:
            arguments["use_contact_forces"] = True
        for name, default in self._defaults.items():
            if options[name] == default:
                continue
            value = options[name]
            if name.endswith(("_min", "_max")):
                stem = name[:-4]
                low, high = options.get(f"{stem}_min", -np.inf), options.get(f"{stem}_max", np.inf)
                name, value = f"{stem}_range", (low, high)
            arguments[self._robot.renamed.get(name, name)] = value
        return arguments

    def action_space(self, space: gym.Space) -> gym.Space:
        assert isinstance(space, gym.spaces.Box)
        # By way of the decimal text, so that float32's 0.4 becomes float64's 0.4.
        low, high = (bound.astype(str).astype(np.float64) for bound in (space.low, space.high))
        return gym.spaces.Box(low, high, dtype=np.float64)

    def infos(
        self, info: dict[str, Any], observations: Any, rewards: np.ndarray, first: np.ndarray
    ) -> dict[str, Any]:
        if self._ant_with_contacts and "reward_ctrl" in info:
            # Gymnasium's Ant-v4 reports the contact cost in place of the control cost.
            info["reward_contact"] = contact = info["reward_ctrl"]
            info["reward_ctrl"] = (
                rewards - info["reward_forward"] - info["reward_survive"] - contact
            )
        elif self._name == "HumanoidStandup":
            info["reward_alive"] = np.ones(len(first))

        any_first, infos = first.any(), {}
        for key in self.info_spec or ():
            column = info.get(key)
            if column is None:
                column = info.get(_V5_KEYS.get(key, key))
            if column is None:
                column = np.zeros(len(first))
            infos[key] = column = column.astype(np.float64, copy=False)
            if any_first:
                column[first] = 0.0
        return infos
