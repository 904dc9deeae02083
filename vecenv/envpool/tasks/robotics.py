"""Gymnasium-Robotics, from its package. As in EnvPool, an id of mujoco-py's runs its successor."""

from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.envpool.tasks.packaged import Conversion, PackagedTask

_TOUCH = ("_BooleanTouchSensors", "_ContinuousTouchSensors")
_HELD = "Block BlockRotateParallel BlockRotateXYZ BlockRotateZ Egg EggRotate Pen PenRotate"
_MANIPULATED = [
    *("BlockFull", "EggFull", "PenFull"),
    *(f"{name}{touch}" for name in _HELD.split() for touch in ("", *_TOUCH)),
]
_MAZES = {"UMaze": 300} | {
    f"{maze}{goals}": steps
    for maze, steps in {"Open": 300, "Medium": 600, "Large": 800}.items()
    for goals in ("", "_Diverse_G", "_Diverse_GR")
}
# The names, the suffix for the other kind of reward, the versions, and `max_episode_steps`.
_ROWS = [
    (["FetchReach", "FetchPush", "FetchPickAndPlace", "FetchSlide"], "Dense", (1, 4), 50),
    (["HandReach"], "Dense", (0, 3), 50),
    ([f"HandManipulate{name}" for name in _MANIPULATED], "Dense", (0, 1), 100),
    ([f"AdroitHand{name}" for name in ("Door", "Hammer", "Pen", "Relocate")], "Sparse", (1,), 200),
    *(([f"PointMaze_{maze}"], "Dense", (3,), steps) for maze, steps in _MAZES.items()),
    (["FrankaKitchen"], "", (1,), 280),
]
IDS = {
    f"{name}{reward}-v{version}": (f"{name}{reward}-v{versions[-1]}", steps)
    for names, suffix, versions, steps in _ROWS
    for name in names
    for reward in ("", suffix)
    for version in versions
}

_CHORES = "bottom burner,top burner,light switch,slide cabinet,hinge cabinet,microwave,kettle"
_CHORE_LISTS = ("tasks_to_complete", "step_task_completions", "episode_task_completions")


class RoboticsTask(PackagedTask):
    needs = ("gymnasium_robotics", "robotics")

    def __init__(self, task_id: str, options: dict[str, Any]) -> None:
        env_id, steps = IDS[task_id]
        defaults = {"max_episode_steps": steps, "reward_threshold": 0.0, "frame_stack": 1}
        super().__init__(task_id, f"gymnasium_robotics:{env_id}", defaults, options)
        views, success = ["width", "height", "camera_id"], "success"
        if task_id.startswith(("Fetch", "Hand")):
            views, success = views[:2], "is_success"
        self.view_options = {f"render_{name}": name for name in views}
        self.info_spec = dict.fromkeys((success, "distance"), (np.float64, ()))
        self.conversion = _Adroit if task_id.startswith("Adroit") else _Goal
        if task_id.startswith("Franka"):
            self.info_spec = dict.fromkeys(_CHORE_LISTS, (np.int32, (7,)))
            self.conversion = _Kitchen


class _Goal(Conversion):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._order_keys("observation", "achieved_goal", "desired_goal")

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        goals = observation["achieved_goal"], observation["desired_goal"]
        if pose_distances := getattr(self.unwrapped, "_goal_distance", None):
            distance = sum(pose_distances(*goals))  # Of the place, and of the angle.
        else:
            distance = np.linalg.norm(goals[0] - goals[1])
        return {key: float(value) for key, value in info.items()} | {"distance": float(distance)}


class _Adroit(Conversion):
    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        if not info:  # A reset.
            return {"success": 0.0, "distance": 0.0}
        return {"success": float(info["success"]), "distance": float(self._distance(observation))}

    def _distance(self, observation: np.ndarray) -> Any:
        env: Any = self.unwrapped
        name = type(env).__name__
        if "Door" in name:
            return observation[28]  # The hinge's angle.
        if "Hammer" in name:
            return np.linalg.norm(env.data.site("S_target").xpos - env.data.site("nail_goal").xpos)
        return np.linalg.norm(observation[39:42] if "Pen" in name else observation[36:39])


class _Kitchen(Conversion):
    """The goals of all seven chores are observed, whichever are to be done."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        from gymnasium_robotics.envs.franka_kitchen import kitchen_env

        self._goals = {name: kitchen_env.OBS_ELEMENT_GOALS[name] for name in _CHORES.split(",")}
        self._joints = {name: kitchen_env.OBS_ELEMENT_INDICES[name] for name in self._goals}
        goals = gym.spaces.Dict(
            [
                (name, gym.spaces.Box(-np.inf, np.inf, goal.shape, np.float64))
                for name, goal in self._goals.items()
            ]
        )
        state = env.observation_space["observation"]  # type: ignore[index]
        self.observation_space = gym.spaces.Dict(
            [("observation", state), ("desired_goal", goals), ("achieved_goal", goals)]
        )

    def observation(self, observation: Any) -> Any:
        positions = self.env.get_wrapper_attr("data").qpos
        achieved = {name: positions[joints] for name, joints in self._joints.items()}
        return observation | {"desired_goal": self._goals, "achieved_goal": achieved}

    def info(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        return {
            key: np.array([name in info[key] for name in self._goals], np.int32)
            for key in _CHORE_LISTS
        }
