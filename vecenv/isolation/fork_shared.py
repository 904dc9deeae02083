"""Recognises the objects that even forks share, and that envs in one process may so share too."""

import contextlib
import ctypes
import io
import logging
import mmap
import socket
from typing import Any

import numpy as np

from vecenv.arrays import C_DATA, base_array, is_storage, untyped
from vecenv.introspection import package_of
from vecenv.system.mappings import Mappings


def is_shared_by_forks(value: Any, mappings: Mappings | None = None) -> bool:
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
    homes = (package_of(base.__module__) for base in kind.__mro__)
    return issubclass(kind, (socket.socket, logging.Logger)) or "multiprocessing" in homes


def _borrowed_address(value: Any) -> int | None:
    """The address of a buffer whose memory another object owns, or None for any other value."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and base_array(value).base is not None:
        return int(value.ctypes.data)
    if issubclass(kind, C_DATA) and not value._b_needsfree_:
        return ctypes.addressof(value)
    if kind is memoryview or kind is mmap.mmap:
        with contextlib.suppress(ValueError, BufferError):
            return int(np.frombuffer(value, np.uint8).ctypes.data)
    return None
