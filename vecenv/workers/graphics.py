"""Lets envs with OpenGL contexts share a process."""

from __future__ import annotations

import functools
import sys
from typing import Any


def mend_mujoco_viewer() -> None:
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
