"""MuJoCo: its OpenGL contexts, its timers, and the state of a model and its data."""

import contextlib
import ctypes
import functools
import pickle
import sys
import threading
import weakref
from typing import Any, NamedTuple

from vecenv.simulators.base import Simulator

_shapes: weakref.WeakKeyDictionary[Any, tuple] = weakref.WeakKeyDictionary()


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
        """A whole model or data. Rewards read more of the data than `mj_getState` gives."""
        if not _is_struct(native):
            return None
        state = pickle.PickleBuffer(native.__getstate__())
        is_model = isinstance(native, sys.modules["mujoco"].MjModel)
        return (_shape_of(native), state) if is_model else state

    def held_by(self, native: Any) -> dict[str, Any]:
        """The model of an `MjData`, or the model and data that Gymnasium's renderer draws."""
        names = ("model", "data") if hasattr(native, "_viewers") else ("model",)
        is_holder = isinstance(native, sys.modules["mujoco"].MjData) or len(names) > 1
        return {name: getattr(native, name) for name in names if is_holder}

    def decode(self, cls: Any, state: Any) -> object:
        """Unpickle an `MjData`. A model stays in bytes: the env's is nearly always the same."""
        if isinstance(state, tuple):
            return _Model(cls, state[0], bytes(state[1]))
        if state is None:
            return None
        struct = _unpickled(cls, bytes(state))
        if isinstance(struct, sys.modules["mujoco"].MjModel):  # From a checkpoint of version 1.
            return _Model(cls, _shape_of(struct), bytes(state))
        return struct

    def is_model(self, decoded: Any) -> bool:
        return isinstance(decoded, _Model)

    def native_for(self, own: Any, decoded: Any, held: dict[str, Any]) -> object:
        """The env's model or data if the state fits it, or after a recompile a new one."""
        if isinstance(decoded, _Model):
            fits = own is not None and _shape_of(own) == decoded.shape
            return own if fits else _unpickled(decoded.cls, decoded.state)
        if decoded is None or (own is not None and own.model is held["model"]):
            return own
        return sys.modules["mujoco"].MjData(held["model"])

    def load_native(self, native: Any, decoded: Any, held: dict[str, Any]) -> None:
        if isinstance(decoded, _Model):
            if not decoded.state.endswith(_serialized(native)):
                _copy_fields(native, _unpickled(decoded.cls, decoded.state))
        elif decoded is not None:
            sys.modules["mujoco"].mj_copyData(native, held["model"], decoded)
        elif held and any(getattr(native, name) is not each for name, each in held.items()):
            native.close()
            vars(native).update(held, _viewers={}, viewer=None)

    def arrays_of(self, native: Any) -> dict[str, Any]:
        fields = _fields(native) if _is_struct(native) else {}
        return {name: value for name, value in fields.items() if hasattr(value, "strides")}


class _Model(NamedTuple):
    cls: Any
    shape: tuple
    state: bytes


def _unpickled(cls: Any, state: bytes) -> object:
    struct = cls.__new__(cls)
    struct.__setstate__(state)
    return struct


def _serialized(model: Any) -> memoryview:
    """The bytes that end a model's pickle, got far more cheaply. The next call overwrites them."""
    mujoco = sys.modules["mujoco"]
    buffer = _scratch(mujoco.mj_sizeModel(model), threading.get_ident())
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.data


@functools.lru_cache(1)
def _scratch(size: int, thread: int) -> Any:
    return sys.modules["numpy"].empty(size, "u1")


def _shape_of(model: Any) -> tuple:
    """A model's names and all its sizes, which nothing can change."""
    if model not in _shapes:
        names = _size_names(sys.modules["mujoco"].MjModel)
        _shapes[model] = tuple(getattr(model, name) for name in names)
    return _shapes[model]


@functools.cache
def _size_names(cls: Any) -> list[str]:
    empty = _fields(cls.from_xml_string("<mujoco/>"))
    sizes = [name for name, value in empty.items() if type(value) is int and name.startswith("n")]
    return ["names", *(name for name in sizes if not getattr(cls, name).fset)]


def _is_struct(native: Any) -> bool:
    return isinstance(native, (sys.modules["mujoco"].MjModel, sys.modules["mujoco"].MjData))


def _fields(struct: Any) -> dict[str, Any]:
    values = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def _copy_fields(target: Any, source: Any) -> None:
    """Copy a model in place, since views point into it. Python has no `mj_copyModel`."""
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
    """Make Gymnasium's offscreen viewer, if it is loaded, keep to its own OpenGL context.

    It draws in whichever context is current, which is that of the env built last. Closing it leaves
    none current, and later deletes its buffers, by number, from another env's.
    """
    module = sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering")
    viewer: Any = getattr(module, "OffScreenViewer", None)
    if viewer is None or viewer.close is _close:
        return
    render = viewer.render

    @functools.wraps(render)
    def render_in_own_context(self: Any, *args: Any, **kwargs: Any) -> object:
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
