"""Action slots. An action reaches its env with the type that the caller gave it.

A slot has room for eight bytes an element whatever it holds, and a tag that says what that is, so
a change of dtype never reaches into a neighbouring slot that is in flight.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from vecenv.shm.segment import Layout
from vecenv.shm.spaces import Leaf, SpaceTree, from_tensor, same_but_for_unit_axes
from vecenv.shm.widths import TAG

_ELEMENT_BYTES = 8
_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]  # noqa: SIM905
_TAGS = {dtype: tag for tag, dtype in enumerate(_DTYPES)}
_PYTHON_DTYPES = {bool: np.dtype("?"), int: np.dtype("i8"), float: np.dtype("f8")}
_AS_PYTHON = 0x40  # Added to a dtype's tag: the env gets Python values.

Rows = slice | np.ndarray
OverflowActions = dict[int, Sequence[Any]]
"""For each leaf that doesn't fit its slots, one value per env."""


class ActionSlots:
    """The parent writes a slot while it owns the env; the worker reads it while it is in flight."""

    def __init__(self, space: spaces.Space, num_envs: int, layout: Layout) -> None:
        self._tree = SpaceTree(space)
        self._num_envs = num_envs
        self._regions = [
            (
                layout.add((num_envs,), TAG),
                layout.add((num_envs, math.prod(leaf.shape) * _ELEMENT_BYTES), np.uint8),
            )
            for leaf in self._tree.leaves
        ]

    def attach(self, memory: np.ndarray) -> None:
        self._tags = [tags.view(memory) for tags, _ in self._regions]
        self._views = [
            [_typed(slots.view(memory), dtype, leaf.shape) for dtype in _DTYPES]
            for leaf, (_, slots) in zip(self._tree.leaves, self._regions, strict=True)
        ]
        only = self._tree.leaves[0] if self._tree.is_leaf else None
        self._leaf_shape = only.shape if only and only.dtype is not None else None
        self._full_shape = None if self._leaf_shape is None else self._views[0][0].shape
        self._full_dtype: np.dtype | None = None
        self._full_view = np.empty(0)

    def rewrite(self, actions: Any) -> bool:
        """Fill all the slots and return True, if this array has the last one's shape and dtype."""
        if (
            type(actions) is np.ndarray
            and actions.dtype is self._full_dtype
            and actions.shape == self._full_shape
        ):
            self._full_view[...] = actions
            return True
        return False

    def write(self, actions: Any, rows: Rows, count: int, check_shape: bool) -> OverflowActions:
        """Check a whole batch, then fill the slots. Returns what must go by the side channel."""
        self._full_dtype = None
        # Most batches are one array of the right shape, and skip the general case.
        shape = self._leaf_shape
        if type(actions) is np.ndarray and shape is not None and actions.shape == (count, *shape):
            tag = _TAGS.get(actions.dtype)
            if tag is not None:
                self._views[0][tag][rows] = actions
                self._tags[0][rows] = tag
                if count == self._num_envs:
                    self._full_view, self._full_dtype = self._views[0][tag], actions.dtype
                return {}
        batches = [checked_batch(leaf, actions, count, check_shape) for leaf in self._tree.leaves]
        overflow: OverflowActions = {}
        for k, (leaf, batch) in enumerate(zip(self._tree.leaves, batches, strict=True)):
            packed = _pack(leaf, batch)
            if packed is None:
                overflow[k] = batch
            else:
                self._views[k][packed[0] & ~_AS_PYTHON][rows] = packed[1]
                self._tags[k][rows] = packed[0]
        return overflow

    def reader(self, envs: range) -> Callable[[], Sequence[Any]]:
        """A function that does `read` quickly, for all these envs and with no overflow."""
        rows, first = slice(envs.start, envs.stop), envs.start
        if self._leaf_shape is None:
            return lambda: self.read(rows, first, len(envs), {})
        tags = self._tags[0].data
        ways: dict[int, Callable[[], Any]] = {}
        for tag, view in enumerate(self._views[0]):
            ways[tag], ways[tag | _AS_PYTHON] = view[rows].copy, view[rows].tolist
        return lambda: ways[tags[first]]()

    def read(self, rows: Rows, first: int, count: int, overflow: OverflowActions) -> Sequence[Any]:
        """One action per env, each the env's to keep. The envs were sent in one batch."""
        columns = []
        for k, views in enumerate(self._views):
            if k in overflow:
                columns.append(overflow[k])
                continue
            tag = self._tags[k].item(first)
            column = views[tag & ~_AS_PYTHON][rows]
            columns.append(column.tolist() if tag & _AS_PYTHON else column.copy())
        if self._tree.is_leaf:
            return columns[0]
        return [self._tree.build([column[i] for column in columns]) for i in range(count)]


def _typed(slots: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return slots.view(dtype)[:, : math.prod(shape)].reshape(len(slots), *shape)


def checked_batch(leaf: Leaf, actions: Any, count: int, check_shape: bool) -> Any:
    """One leaf's part of the batch, as an array or a list with an item per env."""
    name = leaf.name("actions")
    try:
        batch = from_tensor(leaf.pick(actions))
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"{name} is missing. Actions are nested like the action space, with a batch at each "
            f"leaf; found a {type(actions).__name__}."
        ) from error
    if leaf.dtype is None:
        batched = batch_space(leaf.space, 1)
        if not isinstance(batched, spaces.Tuple):  # The space has a batched form of its own.
            batch = iterate(batched, batch)
    if not isinstance(batch, Iterable) or getattr(batch, "ndim", 1) == 0:
        raise TypeError(f"{name} must hold one action for each of {count} envs; found {batch!r}.")
    if not isinstance(batch, Sized):
        batch = list(itertools.islice(batch, 2 * count))  # It may be endless.
    if len(batch) != count:
        raise ValueError(f"{name} holds {len(batch)} actions for {count} envs. None was sent.")
    if type(batch) is not np.ndarray:
        batch = [item if leaf.dtype is None else _tensor_row(item) for item in batch]
    if check_shape and leaf.dtype is not None:
        for item in batch[:1] if type(batch) is np.ndarray and batch.dtype != object else batch:
            if not same_but_for_unit_axes(np.shape(item), leaf.shape):
                raise ValueError(
                    f"Each of {name} must have shape {leaf.shape}; found {np.shape(item)}. "
                    "None was sent."
                )
    return batch


def _tensor_row(item: Any) -> Any:
    array = from_tensor(item)
    return item if array is item else array[()]


def _pack(leaf: Leaf, batch: Any) -> tuple[int, np.ndarray] | None:
    """The tag and contents of the slots, if reading them gives back exactly these values."""
    if leaf.dtype is None:
        return None
    if type(batch) is not np.ndarray:
        kinds = set(map(type, batch))
        if kinds == {np.ndarray}:
            if not leaf.shape or len({(item.dtype, item.shape) for item in batch}) > 1:
                return None
        elif not (len(kinds) == 1 and issubclass(kinds.pop(), np.generic)):
            return _pack_python(leaf, batch)
        batch = np.array(batch)
    tag = _TAGS.get(batch.dtype)
    return None if tag is None or batch.shape[1:] != leaf.shape else (tag, batch)


def _pack_python(leaf: Leaf, batch: list[Any]) -> tuple[int, np.ndarray] | None:
    items = batch
    for length in leaf.shape:
        if not all(type(item) is list and len(item) == length for item in items):
            return None
        items = [element for item in items for element in item]
    kinds = set(map(type, items))
    dtype = _PYTHON_DTYPES.get(kinds.pop()) if len(kinds) == 1 else None
    if dtype is None:
        return None
    try:
        return _TAGS[dtype] | _AS_PYTHON, np.array(batch, dtype)
    except OverflowError:
        return None
