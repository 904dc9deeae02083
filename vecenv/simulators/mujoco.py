"""MuJoCo: its OpenGL contexts, and its timers."""

import contextlib
import ctypes
import functools
import sys
from typing import Any

from vecenv.simulators.base import Simulator


class MuJoCo(Simulator):
    device_variable = "MUJOCO_EGL_DEVICE_ID"

    def after_construction(self, in_worker: bool) -> None:
        _mend_viewer()
        if in_worker:
            _stop_timers()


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
