"""The memory behind arrays, buffers and torch's storages: where it lies, and what owns it.

torch is used only if the program has imported it.
"""

import ctypes
import mmap
import sys
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)
"""The base classes of the ctypes objects that hold data."""


class Span(NamedTuple):
    """A range of addresses."""

    start: int
    stop: int


class Borrowed:
    """`np.asarray` of this object gives the bytes at `span`, and keeps their owner alive."""

    def __init__(self, owner: object, span: Span, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (span.stop - span.start,),
            "data": (span.start, not writable),
        }


def span_of(array: np.ndarray) -> Span:
    """The addresses from an array's lowest byte to just past its highest."""
    start = array.__array_interface__["data"][0]
    if array.flags.c_contiguous:
        return Span(start, start + array.nbytes)
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    start += sum(reach for reach in reaches if reach < 0)
    return Span(start, start + sum(map(abs, reaches)) + array.itemsize)


def bytes_of(value: object) -> np.ndarray | None:
    """All the memory that an array, a tensor or a buffer reaches. None for anything else."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or not value.size:
            return None
        return np.asarray(Borrowed(value, span_of(value), value.flags.writeable))
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.untyped_storage()
    if torch and isinstance(value, torch.UntypedStorage):
        if value.device.type != "cpu" or not value.nbytes():
            return None
        span = Span(value.data_ptr(), value.data_ptr() + value.nbytes())
        return np.asarray(Borrowed(value, span, True))
    if isinstance(value, SharedMemory):
        value = value.buf
    elif type(value).__module__ == "multiprocessing.sharedctypes" and hasattr(value, "get_obj"):
        value = value.get_obj()
    if isinstance(value, (*C_DATA, mmap.mmap, memoryview, bytearray)):
        buffer: Any = value
        return bytes_of(np.frombuffer(buffer, np.uint8)) if memoryview(buffer).contiguous else None
    return None


def owner_of(value: object) -> object:
    """The object for which an array's or a memoryview's memory was allocated."""
    while True:
        if isinstance(value, memoryview):
            value = value.obj
        elif isinstance(value, Borrowed):
            value = value.owner
        elif isinstance(value, np.ndarray) and value.base is not None:
            value = value.base
        else:
            return value


def borrows_memory(array: np.ndarray) -> bool:
    """Whether neither NumPy nor `bytes` owns an array's memory, which may then be shared."""
    return bool(array.size) and not isinstance(owner_of(array), np.ndarray | bytes)


def base_array(array: np.ndarray) -> np.ndarray:
    """The array of which `array` is a view, or else `array` itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def is_storage(value: object) -> bool:
    """Whether a value is a torch storage, typed or untyped."""
    return type(value).__module__ == "torch.storage" and hasattr(type(value), "data_ptr")


def untyped(storage: Any) -> Any:
    """The `UntypedStorage` behind a storage. torch's public method gives a deprecation warning."""
    return getattr(storage, "_untyped_storage", storage)


def dtype_of(storage: Any) -> object:
    """The torch dtype of a typed storage, and None for an untyped one."""
    return None if untyped(storage) is storage else storage.dtype


def storage_over(memory: np.ndarray, dtype: object) -> object:
    """A torch storage that shares these bytes. It is untyped if `dtype` is None."""
    import torch

    raw = torch.from_numpy(memory).untyped_storage()
    if dtype is None:
        return raw
    return torch.TypedStorage(wrap_storage=raw, dtype=dtype, _internal=True)
