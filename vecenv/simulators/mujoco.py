"""MuJoCo: its OpenGL contexts, its timers, and the state of a model and its data."""

import contextlib
import ctypes
import functools
import pickle
import sys
from typing import Any

from vecenv.simulators.base import Simulator


class MuJoCo(Simulator):
    device_variable = "MUJOCO_EGL_DEVICE_ID"

    def after_construction(self, in_worker: bool) -> None:
        _mend_viewer()
        if in_worker:
            _stop_timers()

    def native_types(self) -> tuple[type, ...]:
        mujoco = sys.modules.get("mujoco")
        drawing = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
        renderers = getattr(mujoco, "Renderer", None), getattr(drawing, "MujocoRenderer", None)
        return (mujoco.MjModel, mujoco.MjData, *filter(None, renderers)) if mujoco else ()

    def save_native(self, native: Any) -> Any:
        """All of the data: rewards read what the last step left in it, beyond `mj_getState`."""
        return pickle.PickleBuffer(native.__getstate__()) if _is_struct(native) else None

    def load_native(self, native: Any, state: Any) -> None:
        if state is None or (state := bytes(state)) == native.__getstate__():
            return
        mujoco, saved = sys.modules["mujoco"], native.__new__(type(native))
        saved.__setstate__(state)
        is_data = isinstance(native, mujoco.MjData)
        ours, theirs = (native.model, saved.model) if is_data else (native, saved)
        if (ours.nbuffer, ours.narena, ours.names) != (theirs.nbuffer, theirs.narena, theirs.names):
            raise ValueError("its MuJoCo model has other parts than the saved one")
        if is_data:
            mujoco.mj_copyData(native, ours, saved)
        else:
            _copy_fields(native, saved)

    def arrays_of(self, native: Any) -> dict[str, Any]:
        fields = _fields(native) if _is_struct(native) else {}
        return {name: value for name, value in fields.items() if hasattr(value, "strides")}


def _is_struct(native: Any) -> bool:
    return isinstance(native, (sys.modules["mujoco"].MjModel, sys.modules["mujoco"].MjData))


def _fields(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def _copy_fields(target: Any, source: Any) -> None:
    """In place, since renderers and views point into a model. Python has no `mj_copyModel`."""
    for name, value in _fields(source).items():
        own = getattr(target, name)
        if hasattr(value, "strides"):
            own[...] = value
        elif not isinstance(value, int | float | bytes):
            _copy_fields(own, value)
        elif own != value and getattr(type(target), name).fset:
            setattr(target, name, value)


def _stop_timers() -> None:
    """Take away the clock by which MuJoCo times its own stages, unless it is the user's.

    Only its Python bindings install one, with an `MjData`, and reading it is up to a quarter of the
    physics. `set_mjcb_time(None)` may put the default back, so the C API's variable is cleared.
    """
    mujoco = sys.modules.get("mujoco")
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Another build: just slower.
        if mujoco and mujoco.get_mjcb_time() is None:
            bindings = ctypes.CDLL(mujoco._functions.__file__)
            ctypes.c_void_p.in_dll(bindings, "mjcb_time").value = None


def _mend_viewer() -> None:
    """Make Gymnasium's offscreen viewer, if it is loaded, keep to its own context.

    It draws in whichever context is current, which is that of the env built last. Closing it leaves
    none current, and later deletes its buffers, by number, from another env's.
    """
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    viewer: Any = getattr(module, "OffScreenViewer", None)
    if viewer is None or viewer.close is _close:
        return
    render = viewer.render

    @functools.wraps(render)
    def render_in_own_context(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.make_context_current()
        return render(self, *args, **kwargs)

    viewer.render, viewer.close = render_in_own_context, _close


def _close(viewer: Any) -> None:
    # Gymnasium's own also terminates GLFW, and with it the contexts of all the other envs.
    if not vars(viewer).get("_freed"):
        viewer._freed = True
        viewer.make_context_current()
        viewer.con.free()
        viewer.free()
