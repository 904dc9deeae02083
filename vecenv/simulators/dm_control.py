"""dm_control's `Physics`, which holds MuJoCo's model and data and many views of them."""

import sys
from typing import Any

from vecenv.simulators.base import Simulator


class DMControl(Simulator):
    def save_state(self, core: Any) -> dict[str, Any]:
        """A task draws each episode's start from a generator of its own."""
        base, task = sys.modules.get("dm_control.suite.base"), getattr(core, "task", None)
        if base is None or not isinstance(task, base.Task):
            return {}
        return {"task_generator": task.random.get_state()}

    def load_state(self, core: Any, state: dict[str, Any]) -> None:
        if "task_generator" in state:
            core.task.random.set_state(state["task_generator"])

    def native_types(self) -> tuple[type, ...]:
        engine = sys.modules.get("dm_control.mujoco.engine")
        return (engine.Physics, engine.wrapper.MjModel, engine.wrapper.MjData) if engine else ()

    def save_native(self, native: Any) -> dict[str, Any]:
        """Its flags. The model and the data inside it are saved as MuJoCo's."""
        plain = bool | int | float | str
        return {name: value for name, value in vars(native).items() if isinstance(value, plain)}

    def load_native(self, native: Any, state: dict[str, Any]) -> None:
        vars(native).update(state)
