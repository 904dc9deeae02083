"""dm_control's `Physics`, which holds MuJoCo's model and data and many views of them."""

import copy
import sys
from typing import Any

from vecenv.simulators.base import Simulator


class DMControl(Simulator):
    def save_state(self, core: Any) -> dict[str, Any]:
        """The state of the task's generator, from which it draws each episode's start."""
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
        """The plain attributes of a native. The model and data inside it are saved as MuJoCo's."""
        plain = bool | int | float | str
        return {name: value for name, value in vars(native).items() if isinstance(value, plain)}

    def held_by(self, native: Any) -> dict[str, Any]:
        if hasattr(type(native), "named"):  # A `Physics`.
            return {"data": native.data}
        return {"ptr": native.ptr}

    def decode(self, cls: type, state: Any) -> tuple[type, dict[str, Any]]:
        return cls, state

    def native_for(self, own: Any, decoded: Any, held: dict[str, Any]) -> object:
        if "ptr" in held and (own is None or own.ptr is not held["ptr"]):
            return decoded[0](held["ptr"])
        return own

    def load_native(self, native: Any, decoded: Any, held: dict[str, Any]) -> None:
        if (data := held.get("data")) is not None and data is not native.data:
            loaded = copy.copy(data.ptr)
            native._reload_from_data(data)  # That also runs the physics.
            sys.modules["mujoco"].mj_copyData(data.ptr, data.ptr.model, loaded)
        vars(native).update(decoded[1])
