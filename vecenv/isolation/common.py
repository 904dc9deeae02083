"""Objects that forks have in common, and that envs in one process therefore share too."""

import contextlib
import ctypes
import io
import logging
import mmap
import socket
from typing import Any

import numpy as np

from vecenv.mirror.sharing import is_storage, untyped
from vecenv.system.mappings import Mappings

_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


def is_common_to_forks(value: Any, mappings: Mappings | None = None) -> bool:
    """Whether this is shared memory, an output file, a socket, a logger, a queue or the like."""
    kind = type(value)
    if is_storage(value):
        return bool(untyped(value).is_shared())
    if kind.__module__ == "torch" and kind.__name__ == "Tensor":
        return bool(value.is_shared())
    if issubclass(kind, (io.StringIO, io.BytesIO)):
        return False
    if issubclass(kind, io.IOBase):
        return bool(value.closed or value.writable())
    if address := _borrowed_address(value):
        return (mappings or Mappings()).at(address) is not None
    homes = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    return issubclass(kind, (socket.socket, logging.Logger)) or "multiprocessing" in homes


def outermost(array: np.ndarray) -> np.ndarray:
    """The array of which this one is a view, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _borrowed_address(value: Any) -> int | None:
    """Where a buffer lies that something else has allocated."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and outermost(value).base is not None:
        return int(value.ctypes.data)
    if issubclass(kind, _C_DATA) and not value._b_needsfree_:
        return ctypes.addressof(value)
    if kind is memoryview or kind is mmap.mmap:
        with contextlib.suppress(ValueError, BufferError):
            return int(np.frombuffer(value, np.uint8).ctypes.data)
    return None
