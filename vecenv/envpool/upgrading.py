"""Reads checkpoints of version 1 for the tasks whose envs have changed since it was written."""

import pickle
import zlib
from typing import Any

import numpy as np

from vecenv.envpool.tasks import Task
from vecenv.envpool.tasks.dm_control import DMControlTask
from vecenv.envpool.tasks.mujoco import IDS as ROBOT_IDS
from vecenv.pickling import dumps
from vecenv.storage.checkpoint import Record
from vecenv.workers.calls import set_attr

_FORMER_DEFAULTS: dict[str, dict[str, object]] = {
    "Humanoid": {"post_constraint": True, "use_contact_force": False},
    "HumanoidStandup": {"post_constraint": True},
    "Pusher": {
        "xml_file": "pusher_v5.xml",
        "reward_after_step": True,
        "weighted_reward_info": True,
    },
}
"""For a robot's ids before v5, the options that give the envs which version 1 saved by default."""


def advice(task: Task) -> str:
    """For a checkpoint of version 1 that does not fit: the options that may make it fit."""
    robot, version = ROBOT_IDS.get(task.id, ("", 5))
    former = _FORMER_DEFAULTS.get(robot, {}) if version < 5 else {}
    if former.items() <= task.options.items():
        return ""
    options = ", ".join(f"{name}={value!r}" for name, value in former.items())
    return f"\nThe vecenv that saved it had other defaults for {task.id}. Pass {options} to make."


def upgraded(task: Task, content: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """The content of a version 1 checkpoint, amended for a pool with this task and identity."""
    if not (isinstance(task, DMControlTask) and task.adds_origin):
        return content
    if content["of"]["class"] != identity["class"]:
        return content
    frames = task.options["frame_stack"]
    shape = (3,) if frames == 1 else (frames, 3)
    observations, actions = content["of"]["shapes and dtypes"]
    of = {**content["of"], "shapes and dtypes": [[*observations, f"float64{shape}"], actions]}
    records = [_with_zero_origin(record, frames, shape) for record in content["records"]]
    return {**content, "of": of, "records": records}


def _with_zero_origin(record: Record, frames: int, shape: tuple[int, ...]) -> Record:
    """Add the zeros that the saved run, which had no wrapper for it, returned as `origin`."""
    progress = pickle.loads(zlib.decompress(record.progress))
    for observation in progress["episode"]["last"]:
        observation["origin"] = np.zeros(shape)
    progress["settings"]["origins"] = dumps((set_attr, ("origins", np.zeros((frames, 3)))))
    return record._replace(progress=zlib.compress(dumps(progress)), added_layers=1)
