"""Gym MuJoCo: Gymnasium's own envs, under EnvPool's ids, option names and info keys.

v2 and v3 ids run Gymnasium's v4. Its Pusher-v4 needs a MuJoCo older than 3, so the older Pushers
run v5's class with v4's model and reward.

What differs from EnvPool:

- Before v5, an option that Gymnasium's v4 lacks must keep its default, `frame_skip` aside, and
  Humanoid has no contact cost.
- Options that Gymnasium has in no version are absent: the switches between v4 and v5 behaviour
  (except Pusher's), clipping bounds, the arms' reset ranges, the pendulums' `healthy_z_*`, and a
  few reward weights.
- The position infos of `Humanoid-v5` are the torso's, and EnvPool's are the centre of mass's.
- `xml_file` is a path, or the name of one of Gymnasium's models.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks import pusher
from vecenv.envpool.tasks.mujoco_robots import ROBOTS
from vecenv.envpool.tasks.task import MUJOCO_VIEW, Task, gym_env_fn, stacked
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
        self._version = 5 if version == 5 or self._name == "Pusher" else 4
        self._defaults = {"frame_skip": robot.frame_skip, "xml_file": robot.xml_file}
        self._defaults |= robot.options | robot.v5_options
        if self._version == 5 and robot.xml_file in ("pusher.xml", "walker2d.xml"):
            self._defaults["xml_file"] = robot.xml_file.replace(".", "_v5.")

        defaults: dict[str, Any] = {
            "max_episode_steps": gym.spec(f"{self._name}-v5").max_episode_steps,
            "reward_threshold": robot.reward_threshold,
            "frame_stack": 1,
            "post_constraint": version == 5,
        }
        if self._name in ("Ant", "Humanoid"):
            defaults["use_contact_force"] = version != 4
        defaults |= self._defaults
        if self._name == "Pusher":
            defaults |= dict.fromkeys(pusher.SWITCHES, version == 5)
            defaults |= {} if version == 5 else {"xml_file": robot.xml_file}
        super().__init__(task_id, defaults, options)
        if self._version == 4:
            self._refuse_what_v4_lacks()

        self.info_spec = dict.fromkeys(robot.info_keys.split(), (np.float64, ()))
        self.view_options = MUJOCO_VIEW
        self._ant_with_contacts = (self._name, self._version) == ("Ant", 4)
        self._ant_with_contacts &= bool(self.options.get("use_contact_force"))

    def _refuse_what_v4_lacks(self) -> None:
        allowed = {*self._robot.options, "frame_skip", *["xml_file"] * (self._name == "Ant")}
        for name in self._defaults.keys() - allowed:
            self._require(name, self._defaults[name])
        # Only with both does EnvPool's Humanoid pay for contacts, which Gymnasium's v4 never does.
        if self._name == "Humanoid" and self.options["post_constraint"]:
            self._require("use_contact_force", False)

    def env_fn(self, index: int, **render: Any) -> Callable[[], gym.Env]:
        if importlib.util.find_spec("mujoco") is None:
            require("mujoco", "mujoco")
        if render and "camera_id" not in render:
            render["camera_name"] = "track"  # EnvPool's default, but not every Gymnasium's.
        arguments = self._arguments() | self._contact_arguments()
        frame_skip = arguments.pop("frame_skip", None) if self._version == 4 else None
        env_fn = gym_env_fn(f"{self._name}-v{self._version}", **arguments, **render)
        if self._name == "Pusher":
            env_fn = functools.partial(pusher.with_reward, env_fn, self.options)
        if frame_skip:
            env_fn = functools.partial(_with_frame_skip, env_fn, frame_skip)
        if self._name.startswith("Humanoid") and not self.options["post_constraint"]:
            env_fn = functools.partial(_without_forces, env_fn, self._name, self._version)
        return stacked(env_fn, self.options["frame_stack"])

    def _arguments(self) -> dict[str, Any]:
        """The options that differ from their defaults, as arguments of `gym.make`."""
        options = self.options
        arguments = {"max_episode_steps": options["max_episode_steps"]}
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

    def _contact_arguments(self) -> dict[str, Any]:
        """`use_contact_force` and `post_constraint`, as far as Gymnasium's arguments go."""
        used, computed = self.options.get("use_contact_force"), self.options["post_constraint"]
        arguments: dict[str, Any] = {}
        if self._ant_with_contacts:
            arguments["use_contact_forces"] = True
        if self._version == 5 and used is not None and not (used and computed):
            arguments["contact_cost_weight"] = 0.0
        if self._name == "Ant" and self._version == 5 and not used:
            arguments["include_cfrc_ext_in_observation"] = False
        if self._name == "Ant" and not computed and (used or self._version == 5):
            arguments["contact_force_range"] = (0.0, 0.0)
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

        any_first, infos = 1 in first.tobytes(), {}
        for key in self.info_spec or ():
            column = info.get(key)
            if column is None:
                column = info.get(_V5_KEYS.get(key, key))
            if column is None:
                column = np.zeros(len(first))
            infos[key] = column = column.astype(np.float64, copy=False)
            if any_first:
                column[first] = 0.0
        if self._name == "HumanoidStandup":  # A constant, which EnvPool reports at a reset too.
            infos["reward_alive"] = np.ones(len(first))
        return infos


def _with_frame_skip(env_fn: Callable[[], gym.Env], frame_skip: int) -> gym.Env:
    """Build a v4 env and set its `frame_skip`, which it reads but takes no argument for."""
    env = env_fn()
    env.set_wrapper_attr("frame_skip", frame_skip)
    return env


class _ZeroForces(gym.ObservationWrapper):
    """Zeroes the contact forces that end a humanoid's observation, as if never computed."""

    def __init__(self, env: gym.Env, version: int) -> None:
        super().__init__(env)
        bodies = env.get_wrapper_attr("model").nbody - (version == 5)  # v5 leaves out the world.
        self._start = -6 * bodies

    def observation(self, observation: np.ndarray) -> np.ndarray:
        observation[self._start :] = 0.0
        return observation


class _NoImpactCost(gym.Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward, info["reward_impact"] = reward - info["reward_impact"], 0.0
        return observation, reward, terminated, truncated, info


def _without_forces(env_fn: Callable[[], gym.Env], name: str, version: int) -> gym.Env:
    env = env_fn()
    return _ZeroForces(_NoImpactCost(env) if name == "HumanoidStandup" else env, version)
