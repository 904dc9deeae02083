"""What a process has done with OpenGL, found without loading or starting it. For Linux."""

import contextlib
import ctypes
import glob
import os
import re

from vecenv.system.files import LINUX, text_of

_CURRENT_CONTEXT = {
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
}
_MESA_THREAD = re.compile(r"llvmpipe-|:disk\$|:gdrv|:gl\d")
_GPU_DRIVER = re.compile(r"/libnvidia-e?glcore|/dev/dri/")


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
    names = "".join(map(text_of, glob.glob("/proc/self/task/*/comm")))
    return bool(
        _MESA_THREAD.search(names)
        or current_contexts()
        or _GPU_DRIVER.search(text_of("/proc/self/maps"))
    )
