"""EnvPool's task ids, a family a file."""

from collections.abc import Callable
from typing import Any

from vecenv.envpool.tasks import atari, dm_control, doom, gymnasium, mujoco
from vecenv.envpool.tasks.task import Task

__all__ = ["Task", "find_task", "list_all_envs"]

_TASKS: dict[str, Callable[[str, dict[str, Any]], Task]] = {
    **dict.fromkeys(atari.IDS, atari.AtariTask),
    **dict.fromkeys(gymnasium.IDS, gymnasium.ClassicTask),
    **dict.fromkeys(mujoco.IDS, mujoco.MujocoTask),
    **dict.fromkeys(dm_control.IDS, dm_control.DMControlTask),
    **dict.fromkeys(doom.IDS, doom.DoomTask),
}


def list_all_envs() -> list[str]:
    """The EnvPool ids that vecenv has. `make` also takes any id that Gymnasium knows."""
    return list(_TASKS)


def find_task(task_id: str, options: dict[str, Any]) -> Task:
    if not isinstance(task_id, str):
        raise TypeError(f"task_id must be a string such as 'Pong-v5', not {task_id!r}.")
    if task_id in _TASKS:
        return _TASKS[task_id](task_id, options)
    return gymnasium.GymnasiumTask(task_id, options, _TASKS)
