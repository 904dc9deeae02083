"""EnvPool's task ids, a family a file."""

from collections.abc import Callable
from typing import Any

from vecenv.envpool.tasks import (
    atari,
    box2d,
    dm_control,
    doom,
    gymnasium,
    highway,
    metaworld,
    minigrid,
    mujoco,
    robotics,
    toy_text,
)
from vecenv.envpool.tasks.task import Task

__all__ = ["Task", "find_task", "list_all_envs"]

_TASKS: dict[str, Callable[[str, dict[str, Any]], Task]] = {
    **dict.fromkeys(atari.IDS, atari.AtariTask),
    **dict.fromkeys(gymnasium.IDS, gymnasium.ClassicTask),
    **dict.fromkeys(mujoco.IDS, mujoco.MujocoTask),
    **dict.fromkeys(dm_control.IDS, dm_control.DMControlTask),
    **dict.fromkeys(doom.IDS, doom.DoomTask),
    **dict.fromkeys(toy_text.IDS, toy_text.ToyTextTask),
    **dict.fromkeys(box2d.IDS, box2d.Box2DTask),
    **dict.fromkeys(minigrid.IDS, minigrid.MiniGridTask),
    **dict.fromkeys(robotics.IDS, robotics.RoboticsTask),
    **dict.fromkeys(metaworld.IDS, metaworld.MetaWorldTask),
    **dict.fromkeys(highway.IDS, highway.HighwayTask),
}
_REFUSED = minigrid.REFUSED | highway.REFUSED


def list_all_envs() -> list[str]:
    """The EnvPool ids that vecenv has. `make` also takes any id that Gymnasium knows."""
    return list(_TASKS)


def find_task(task_id: str, options: dict[str, Any]) -> Task:
    """The task with this id and these options. An id that EnvPool lacks is Gymnasium's."""
    if not isinstance(task_id, str):
        raise TypeError(f"task_id must be a string such as 'Pong-v5', not {task_id!r}.")
    if task_id in _REFUSED:
        raise ValueError(f"vecenv cannot give EnvPool's {task_id}: {_REFUSED[task_id]}")
    if task_id in _TASKS:
        return _TASKS[task_id](task_id, options)
    return gymnasium.GymnasiumTask(task_id, options, _TASKS)
