"""Saves arrays and tensors by their addresses, so that overlapping ones overlap after a load."""

import bisect
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv.arrays import Borrowed, Span, bytes_of, span_of, storage_over

_ALIGNMENT = 64  # torch's. Its kernels may add in another order at another address.
_MOST_GAPS = 16  # How many times its own size is saved to keep the strides of a lone view.


class Block:
    """A stretch of memory that is saved once, for all the arrays that lie in it."""

    def __init__(self, span: Span, members: list[np.ndarray], aligned: bool) -> None:
        self.span, self._members, self._aligned = span, members, aligned

    def __reduce__(self) -> tuple:
        writable = any(member.flags.writeable for member in self._members)
        memory: Any = np.asarray(Borrowed(self._members, self.span, writable))
        remainder = self.span.start % _ALIGNMENT if self._aligned else None
        return _block, (pickle.PickleBuffer(memory), remainder)


class Blocks:
    """The blocks of memory in which a pickle's arrays overlap.

    Args:
        arrays: The arrays that the pickle holds.
        storages: The bytes of the tensors that it holds.
        given: The arrays that the env was built with. A block holds the whole of such an array.
    """

    def __init__(
        self,
        arrays: Iterable[np.ndarray] = (),
        storages: Iterable[np.ndarray] = (),
        given: Iterable[np.ndarray] = (),
    ) -> None:
        kinds = {"array": arrays, "storage": storages, "given": given}
        members = [(span_of(each), kind, each) for kind, held in kinds.items() for each in held]
        groups: list[list[tuple[Span, str, np.ndarray]]] = []
        stop = 0
        for member in sorted(members, key=lambda member: member[0]):
            if member[0].start >= stop:
                groups.append([])
            groups[-1].append(member)
            stop = max(stop, member[0].stop)
        self._blocks = [block for group in groups if (block := _block_for(group))]
        self._starts = [block.span.start for block in self._blocks]

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def holding(self, span: Span) -> Block | None:
        """The block in which these addresses lie, if there is one."""
        at = bisect.bisect_right(self._starts, span.start) - 1
        return self._blocks[at] if at >= 0 and span.stop <= self._blocks[at].span.stop else None


def _block_for(group: list[tuple[Span, str, np.ndarray]]) -> Block | None:
    """The block for some overlapping arrays, or None if an ordinary pickle loses nothing."""
    span = Span(group[0][0].start, max(own.stop for own, _, _ in group))
    held = [array for _, kind, array in group if kind != "given"]
    has_tensors = any(kind == "storage" for _, kind, _ in group)
    if not held:
        return None
    if len(held) == 1 and not has_tensors:
        size, (array,) = span.stop - span.start, held
        if type(array) is np.ndarray and array.flags.forc and array.nbytes == size:
            return None
        if len(group) == 1 and size > max(_MOST_GAPS * array.nbytes, 1 << 16):
            return None
    if any(array.dtype.hasobject for array in held):
        if len(held) == 1:
            return None
        raise pickle.PicklingError("it has a view of an array of objects")
    return Block(span, [array for _, _, array in group], has_tensors)


def reduce_to_view(array: np.ndarray, owner: object, start: int) -> tuple:
    """How to pickle an array as a view of `owner`, whose memory begins at `start`."""
    offset = array.__array_interface__["data"][0] - start
    layout = array.shape, array.dtype, array.strides, array.flags.writeable
    own = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
    return _view, (type(array), owner, offset, *layout, own)


def reduce_to_storage(memory: np.ndarray, owner: object, start: int, dtype: object) -> tuple:
    """How to pickle a torch storage as a view of `owner`, whose memory begins at `start`."""
    return _storage, (owner, span_of(memory).start - start, memory.size, dtype)


# Checkpoints name the functions below.


def _block(buffer: Any, remainder: int | None) -> np.ndarray:
    memory = np.frombuffer(buffer, np.uint8)
    if remainder is None or isinstance(buffer, np.ndarray):  # That is memory that the env keeps.
        return memory
    roomier = np.empty(memory.size + _ALIGNMENT, np.uint8)
    start = (remainder - span_of(roomier).start) % _ALIGNMENT
    roomier[start : start + memory.size] = memory
    return roomier[start : start + memory.size]


def _view(cls: type[np.ndarray], owner: object, offset: int, *layout: Any) -> np.ndarray:
    shape, dtype, strides, writable, own = layout
    view = np.ndarray.__new__(cls, shape, dtype, bytes_of(owner), offset, strides)
    view.flags.writeable &= writable
    getattr(view, "__dict__", {}).update(own)
    return view


def _storage(owner: object, offset: int, size: int, dtype: object) -> object:
    memory: Any = bytes_of(owner)
    return storage_over(memory[offset : offset + size], dtype)
