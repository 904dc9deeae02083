"""What a process has done with OpenGL, found without loading or starting it. For Linux."""

import contextlib
import ctypes
import glob
import os
import re

from vecenv.system.files import LINUX

_CURRENT_CONTEXT = {
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
}
_MESA_THREAD = re.compile(rb"llvmpipe-|:disk\$|:gdrv|:gl\d")
_GPU_DRIVER = re.compile(rb"/libnvidia-e?glcore|/dev/dri/")


def current_contexts() -> list[int]:
    """The addresses of the contexts that are current in this thread."""
    contexts = []
    for library, name in _CURRENT_CONTEXT.items() if LINUX else ():
        with contextlib.suppress(OSError):  # It is not loaded.
            read = getattr(ctypes.CDLL(library, os.RTLD_NOLOAD), name)
            read.restype = ctypes.c_void_p
            contexts.append(read())
    return list(filter(None, contexts))


def has_started() -> bool:
    """Whether a driver has threads or a device, which a fork would lack. An import starts none."""
    names = b"".join(map(_contents, glob.glob("/proc/self/task/*/comm")))
    return bool(
        _MESA_THREAD.search(names)
        or current_contexts()
        or _GPU_DRIVER.search(_contents("/proc/self/maps"))
    )


def _contents(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:  # A thread may just have ended.
        return file.read()
    return b""
